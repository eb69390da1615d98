"""Runs of an env in the runner's own loop. Each is made in a fork, which loads the env afresh."""

import hashlib
import mmap
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from envserver._native.runner import EnvFailed, Runner
from envserver.pool.seeds import RESEED
from envserver.protocol.errors import EnvServerError
from envserver.protocol.spec import Plan, Source, Space
from envserver.shm.arrays import column_arrays
from envserver.shm.layout import Layout
from envserver.worker.forked import run_forked
from envserver.worker.host import Host
from envserver.worker.hosts.c.host import CHost
from envserver.worker.hosts.loading import load_host

_Result = TypeVar("_Result")

_MARGIN_BYTES = 16384
_PATTERN = 0xA5
_stage = mmap.mmap(-1, 64)  # Shared with each fork, so that it outlasts a crash.


def doing(stage: str) -> None:
    """Say which of the env's code is about to run."""
    _stage[:] = stage.encode().ljust(len(_stage))


class Subject(Struct, frozen=True):
    """The env to check, and how hard."""

    source: Source
    options: bytes
    steps: int
    timeout: float

    def attempt(self, work: Callable[[Host], _Result]) -> _Result:
        """`work` gets the loaded env. An EnvFailed says in plain words why there is no result."""

        def run(out: int) -> None:
            doing("setup")
            try:
                os.write(out, pickle.dumps(work(load_host(self.source, self.options))))
            except (EnvFailed, EnvServerError) as error:
                os.write(out, pickle.dumps(EnvFailed(str(error))))

        outcome = run_forked(run, self.timeout)
        if outcome.death.startswith("did not finish"):
            outcome.death += " (if it is only slow, raise --timeout or lower --steps)"
        if outcome.death:
            raise EnvFailed(f"in {_stage[:].decode().strip()}, it {outcome.describe_death()}")
        result: _Result | EnvFailed = pickle.loads(outcome.written)
        if isinstance(result, EnvFailed):
            raise result
        return result


class Bench:
    """Envs `first` to `first + count` of a pool, with unused rows on both sides."""

    def __init__(self, host: Host, first: int, count: int, guarded: bool = False) -> None:
        self.spec = host.spec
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
        self.ids = np.arange(first * unit, (first + count) * unit)
        self.leaves: dict[str, NDArray[Any]] = {}  # By the words that name each in a finding.
        self._margins: dict[str, NDArray[np.uint8]] = {}
        for number, key in enumerate(spec.observation.names or [""]):
            name = f"its observation {key!r}" if spec.observation.names else "its observation"
            self.leaves[name], column = self.rows[f"obs.{number}"], whole[f"obs.{number}"]
            if guarded:
                self._margins[f"before the start of {name}"] = column[:margin].view(np.uint8)
                self._margins[f"past the end of {name}"] = column[-margin:].view(np.uint8)
        for margin_bytes in self._margins.values():
            margin_bytes[:] = _PATTERN
        driver = host.driver(memory, layout)
        if guarded and isinstance(host, CHost):
            driver = host.library.guarded_driver()
        self.runner = Runner(memory, layout, 1, driver, int.from_bytes(os.urandom(8)))
        self.seconds = 0.0  # Spent in the envs.
        doing("init")
        self._timed(self.runner.initialise)

    def play(self, steps: int) -> Iterator[int]:
        """Reset, then step; yield after each. An env's seed and actions follow from its id."""
        self.rows["reset"][:], self.rows["seed"][:] = RESEED, self.ids + 1
        doing("reset")
        self._timed(self.runner.execute, "reset")
        yield 0
        doing("a step, or the reset after one")
        for step in range(1, steps + 1):
            self._act(step)
            self._timed(self.runner.execute, "step")
            yield step

    def trace(self, steps: int) -> list[list[bytes]]:
        return [self.digests() for _ in self.play(steps)]

    def digests(self) -> list[bytes]:
        """Of what each row shows now."""
        names = ("reward", "terminated", "truncated", "player", "mask")
        columns = [*self.leaves.values(), *(self.rows[name] for name in names if name in self.rows)]
        return [
            hashlib.sha1(b"".join(column[row].tobytes() for column in columns)).digest()[:8]
            for row in range(len(self.ids))
        ]

    def stray_writes(self) -> list[str]:
        """Where the envs have written outside their observation rows."""
        return [place for place, each in self._margins.items() if (each != _PATTERN).any()]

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


def _finite_bounds(space: Space) -> tuple[NDArray[Any], NDArray[Any]]:
    low, high = np.array(space.low, float), np.array(space.high, float)
    low = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
    return low, np.where(np.isfinite(high), high, np.maximum(low, -1) + 2)


def _uniform(ids: NDArray[np.int64], step: int, width: int) -> NDArray[np.float64]:
    """A row for each id, which does not depend on the other ids."""
    stream = np.random.PCG64(step)
    stream.advance(int(ids[0]) * width)
    return np.random.Generator(stream).random((len(ids), width))
