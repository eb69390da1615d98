"""A rollout's call -> its models, and the native loop that fills the call's rows."""

import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver._native.rollout import Loop
from envserver._native.runner import Runner
from envserver.protocol import calls, policies
from envserver.protocol import messages as m
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.policies import Output, Signature
from envserver.protocol.timeouts import SLICE_NS
from envserver.shm import trajectories
from envserver.shm.arrays import column_arrays
from envserver.shm.layout import Layout
from envserver.worker.rollouts.model import Model, explaining


class Collector:
    """Each call brings its models, so all that lasts between two is the recurrent state."""

    def __init__(self, runner: Runner, memory: mmap.mmap, layout: Layout, slot: int) -> None:
        self._runner, self._layout, self._slot = runner, layout, slot
        self._columns = column_arrays(memory, layout)
        self._loaded: dict[bytes, Model] = {}  # Those of the latest call.
        self._states: tuple[object, NDArray[np.float32] | None] = None, None  # And whose they are.

    def check(self, call: calls.LoadPolicy) -> m.Answer:
        for model in (models := self._load(call)):
            model.require_independent_rows()
            self._runner.tick()
        return m.Answer(payloads=(m.encode(_signature(models)),))

    def start(self, call: calls.Rollout, rows: memoryview) -> Callable[[], m.Answer | None]:
        """A function that works for a slice of time, and gives the answer once there is one."""
        layout, models = self._layout, self._load(call)
        signature = _signature(models)
        blocks = trajectories.blocks(layout, signature, call.steps)
        size = sum(block.planes * block.row_bytes for block in blocks)
        if (trajectories.outline(blocks), size, None) != (call.outline, call.env_bytes, call.ids):
            raise InvalidRequest("the policy's outputs have changed shape since set_policy()")
        table = trajectories.arrays(blocks, rows, layout.num_envs)
        loop = Loop(
            self._runner.capsule,
            layout,
            call.steps,
            table,
            [(self._columns[each.name], table[each.name]) for each in trajectories.results(layout)],
            [self._columns[each.name] for each in trajectories.finals(layout)],
            [(each.name, table[trajectories.OUTPUT + each.name]) for each in signature.outputs],
            self._states_for(call.serial, table.get("state")),
            models,
            call.seats,
        )

        def advance() -> m.Answer | None:
            with explaining("failed"):
                endings = loop.advance(SLICE_NS)
            return None if endings is None else m.Answer(payloads=(endings,))

        return advance

    def _load(self, call: calls.LoadPolicy) -> list[Model]:
        plan = self._layout.plan
        if plan.autoreset == "disabled":
            raise InvalidRequest(
                'a rollout plays on past endings; open the pool with autoreset="same_step"'
            )
        if plan.spec.observation.has_objects:
            raise InvalidRequest(
                f"rollouts need observations of arrays, and {plan.env}'s hold more; "
                f"{policies.ONLY_ARRAYS}"
            )
        if plan.spec.action.is_packed:
            raise InvalidRequest(
                f"a model takes and gives arrays, and {plan.env} has other spaces; use step()"
            )
        leaves = (plan.spec.action.stands_for or plan.spec.action).leaves()
        if len({leaf.dtype.startswith("float") for leaf in leaves}) > 1:
            raise InvalidRequest(
                f"{plan.env}'s actions mix whole numbers and floats, which no rollout draws; use "
                "step()"
            )
        if len(call.seats) != plan.spec.seats or set(call.seats) != set(range(len(call.models))):
            raise InvalidRequest("each seat must name one of the models, and each model be named")
        policies.require_size(sum(map(len, call.models)))
        self._loaded = {data: each for data, each in self._loaded.items() if data in call.models}
        for data in call.models:
            if data not in self._loaded:
                self._loaded[data] = Model(data, self._layout, self._slot)
                self._runner.tick()
        return [self._loaded[data] for data in call.models]

    def _states_for(self, serial: int, block: NDArray[Any] | None) -> NDArray[np.float32] | None:
        """It has a row for every env of the pool. Those of other workers are never paged in."""
        if block is None:  # Episodes will begin unseen, so any state that is kept would be stale.
            self._states = None, None
        elif self._states[0] != (owner := (serial, block.shape)):
            self._states = owner, np.zeros(block.shape[1:], np.float32)
        return self._states[1]


def _signature(models: list[Model]) -> Signature:
    outputs: dict[str, Output] = {}
    for output in (each for model in models for each in model.outputs):
        if outputs.setdefault(output.name, output) != output:
            raise InvalidRequest(
                f"the seats' policies return {output.name!r:.80} in different shapes or dtypes; "
                "make them alike, or name them apart"
            )
    shapes = {model.state.shape[1:] for model in models if model.state is not None}
    if len(shapes) > 1:
        raise InvalidRequest(f"the seats' policies need states of one shape, not {sorted(shapes)}")
    return Signature(tuple(outputs.values()), shapes.pop() if shapes else None)
