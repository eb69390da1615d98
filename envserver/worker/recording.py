"""Connects a worker's runner to the replay that its pool feeds."""

import os
import weakref

from msgspec.structs import replace

from envserver._native.replay import Recorder
from envserver._native.runner import Runner
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.replay_spec import Contents, Schema
from envserver.protocol.spec import Space
from envserver.replay.layout import OpenStore, StoreLayout
from envserver.replay.schemas import leaf_order
from envserver.shm.layout import Layout


class Recording:
    """It starts switched off, and must outlive the runner's use of it."""

    def __init__(
        self, runner: Runner, layout: Layout, slot: int, descriptor: int, contents: Contents
    ) -> None:
        """`descriptor` is that of the replay's segment, and stays the caller's."""
        assert contents.schema
        self._runner, self._layout, self._slot = runner, layout, slot
        self._contents, self._schema = contents, contents.schema
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._on = False
        self._recorder = self._make_recorder(self._schema)

    def switch(self, on: bool) -> None:
        """Switching off stores the open windows, as a truncation does."""
        if on != self._on:
            self._runner.set_recorder(self._recorder.capsule if on else None)
            self._on = on

    def take_extras(self, width: int) -> None:
        """The replay may have gained them since the pool opened. Only their size matters here."""
        if width != self._schema.extras.nbytes:
            extras = Space("dict", parts=(Space("box", "uint8", (width,)),), names=("all",))
            schema, was_on = replace(self._schema, extras=extras), self._on
            recorder = self._make_recorder(schema)
            self.switch(False)
            self._recorder, self._schema = recorder, schema
            self.switch(was_on)

    def _make_recorder(self, schema: Schema) -> Recorder:
        plan, parameters = self._layout.plan, self._contents.parameters
        if (width := schema.extras.nbytes) > plan.extras_bytes:
            raise InvalidRequest(f"the replay's rows have extras; open with extras_bytes={width}")
        rows = StoreLayout(schema, parameters)
        try:
            store = OpenStore(self._descriptor, rows, self._contents, seconds=0)
        except ValueError as error:
            raise InvalidRequest(f"the replay has no such extras: {error}") from None
        # A frame is in use from the step that shows it until it leaves the oldest open decision.
        steps = (parameters.n_step + schema.frame_stack + 1) * plan.spec.seats
        return Recorder(
            store,
            rows,
            [rows.leaves[place] for place in leaf_order(plan.spec.observation)],
            parameters.n_step,
            parameters.gamma,
            plan.spec.seats,
            plan.mask_size,
            2 * steps * plan.num_envs * rows.step_bytes,
            [run.count for run in self._layout.runs_of(self._slot)],
        )
