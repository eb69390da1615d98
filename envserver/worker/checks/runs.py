"""Runs of an env in the runner's own loop. Each is made in a fork, which loads the env afresh."""

import hashlib
import mmap
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from envserver._native.runner import EnvFailed, Runner
from envserver.protocol.errors import EnvServerError
from envserver.protocol.spec import EnvSpec, Plan, Source, Space
from envserver.shm.arrays import column_arrays
from envserver.shm.layout import Layout
from envserver.worker.forked import run_forked
from envserver.worker.hosts.c.host import CHost, OwnLibrary

_Result = TypeVar("_Result")

RESEED = 2  # es_reset_flag
_MARGIN_BYTES = 16384
_PATTERN = 0xA5


class Subject(Struct, frozen=True):
    """The env to check, and how hard."""

    source: Source
    options: bytes
    steps: int
    timeout: float


class Attempt(Struct, Generic[_Result]):
    """A run's result, or in plain words why it has none."""

    result: _Result | None = None
    fault: str = ""


class Bench:
    """Envs `first` to `first + count` of a pool, with unused rows on both sides."""

    def __init__(
        self, host: CHost, first: int, count: int, doing: Callable[[str], None], guarded: bool
    ) -> None:
        self.spec, self.doing = host.spec, doing
        spec, unit = host.spec, host.spec.row_multiple
        smallest = min(leaf.nbytes for leaf in spec.observation.leaves())
        margin = unit * -(-_MARGIN_BYTES // smallest // unit) if guarded else 0
        plan = Plan(
            env=spec.name,
            spec=spec,
            runs=((margin, count * unit, margin),),
            first_ids=(first * unit - margin,),
            # With next-step autoreset, final observations too appear in the rows.
            autoreset="same_step" if spec.resets_itself else "next_step",
            max_episode_steps=spec.max_episode_steps,
            masks="dense" if spec.has_mask else "off",
        )
        layout = Layout(plan)
        memory = mmap.mmap(-1, layout.size)
        whole = column_arrays(memory, layout)
        self.rows = {name: each[margin : margin + count * unit] for name, each in whole.items()}
        self.leaves = [self.rows[f"obs.{number}"] for number in range(layout.leaves)]
        self.ids = np.arange(first * unit, (first + count) * unit)
        self._margins = [
            (number, side, part.reshape(-1).view(np.uint8))
            for number in range(layout.leaves if guarded else 0)
            for side, part in (
                ("before the start", whole[f"obs.{number}"][:margin]),
                ("past the end", whole[f"obs.{number}"][-margin:]),
            )
        ]
        for _, _, margin_bytes in self._margins:
            margin_bytes[:] = _PATTERN
        driver = host.driver(memory, layout, 1)
        if guarded and isinstance(host.env, OwnLibrary):
            driver = host.env.library.guarded_driver()
        self.runner = Runner(memory, layout, 1, driver, int.from_bytes(os.urandom(8)))
        self.seconds = 0.0  # Spent in the envs.
        doing("init")
        self._timed(self.runner.initialise)

    def play(self, steps: int) -> Iterator[int]:
        """Reset, then step; yield after each. An env's seed and actions follow from its id."""
        self.rows["reset"][:], self.rows["seed"][:] = RESEED, self.ids + 1
        self.doing("reset")
        self._timed(self.runner.execute, "reset")
        yield 0
        self.doing("a step, or the reset after one")
        for step in range(1, steps + 1):
            self._act(step)
            self._timed(self.runner.execute, "step")
            yield step

    def digests(self) -> list[bytes]:
        """Of what each row shows now."""
        names = ("reward", "terminated", "truncated", "player", "mask")
        columns = [*self.leaves, *(self.rows[name] for name in names if name in self.rows)]
        return [
            hashlib.sha1(b"".join(column[row].tobytes() for column in columns)).digest()[:8]
            for row in range(len(self.ids))
        ]

    def stray_writes(self) -> Iterator[str]:
        """Where the envs have written outside their observation rows."""
        for number, side, margin_bytes in self._margins:
            if (margin_bytes != _PATTERN).any():
                yield f"{side} of {leaf_name(self.spec, number)}"

    def _timed(self, work: Callable[..., object], *arguments: object) -> None:
        start = time.perf_counter()
        work(*arguments)
        self.seconds += time.perf_counter() - start

    def _act(self, step: int) -> None:
        space, actions = self.spec.action, self.rows["action"]
        if "mask" in self.rows:
            scores = self.rows["mask"] * (1 + _uniform(self.ids, step, self.spec.mask_size))
            starts = np.cumsum([high + 1 for high in space.high])[:-1]
            chosen = np.stack([part.argmax(1) for part in np.split(scores, starts, 1)], 1)
        elif space.kind == "box":
            low, high = _finite_bounds(space)
            chosen = low + (high - low) * _uniform(self.ids, step, space.size)
        else:
            chosen = _uniform(self.ids, step, space.size) * (np.array(space.high) + 1) // 1
        actions[...] = chosen.reshape(actions.shape)


def attempt(
    subject: Subject, work: Callable[[CHost, Callable[[str], None]], _Result]
) -> Attempt[_Result]:
    """`work` gets the loaded env, and a function by which to say what it is about to run."""

    def run(out: int) -> None:
        def doing(stage: str) -> None:
            os.pwrite(out, stage.encode().ljust(64), 0)

        doing("setup")
        try:
            made = Attempt(work(CHost(subject.source, subject.options), doing))
        except (EnvFailed, EnvServerError) as error:
            made = Attempt(fault=str(error))
        os.pwrite(out, pickle.dumps(made), 64)

    outcome = run_forked(run, subject.timeout)
    if outcome.death:
        if outcome.death.startswith("did not finish"):
            outcome.death += " (if it is only slow, raise --timeout or lower --steps)"
        stage = outcome.written[:64].decode().strip()
        return Attempt(fault=f"in {stage}, it {outcome.describe_death()}")
    made: Attempt[_Result] = pickle.loads(outcome.written[64:])
    return made


def leaf_name(spec: EnvSpec, number: int) -> str:
    names = spec.observation.names
    return f"its observation {names[number]!r}" if names else "its observation"


def _finite_bounds(space: Space) -> tuple[NDArray[Any], NDArray[Any]]:
    low, high = np.array(space.low, float), np.array(space.high, float)
    low = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
    return low, np.where(np.isfinite(high), high, np.maximum(low, -1) + 2)


def _uniform(ids: NDArray[np.int64], step: int, width: int) -> NDArray[np.float64]:
    """A row for each id, which does not depend on the other ids."""
    first = int(ids[0])
    stream = np.random.PCG64(step)
    stream.advance(first * width)
    return np.random.Generator(stream).random((len(ids), width))
