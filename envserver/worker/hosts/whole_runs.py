"""What the Python envs share that step a whole run in one call. See es_driver's step_run."""

import abc
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver._native.python_driver import PythonDriver
from envserver.pool.seeds import RESEED
from envserver.protocol.spec import Plan
from envserver.worker.hosts.gymnasium.envs import PythonEnvs
from envserver.worker.hosts.gymnasium.faults import Fault
from envserver.worker.hosts.gymnasium.making import Maker

Flags = NDArray[np.bool_]
Columns = dict[str, NDArray[Any]]

_ONLY_SHORTER = (
    "max_episode_steps can only shorten the episodes of a PettingZoo env or a vector env; for "
    "longer ones, raise the env's own limit, in its function or with options="
)


@dataclass
class Run:
    """One worker's rows in one buffer. The last five are the runner's es_moves."""

    first: int  # The id of its first row.
    rows: Columns  # Its part of each column.
    reward: NDArray[np.float32]
    terminated: Flags
    truncated: Flags
    idle: Flags
    reset: NDArray[np.uint8]

    @property
    def count(self) -> int:
        return len(self.terminated)

    def seeds(self) -> list[int | None]:
        """For each env, the one that its reset was given."""
        given = self.rows["seed"][:: self.count // len(self.reset)].tolist()
        flags = self.reset.tolist()
        return [seed if flag == RESEED else None for seed, flag in zip(given, flags, strict=True)]

    def ended(self) -> Flags:
        """Once the runner has taken in a step, and applied its time limit."""
        ended: Flags = self.rows["terminated"] | self.rows["truncated"]
        return ended

    def show_masks(self, allowed: NDArray[Any], rows: Any) -> None:
        packed = np.packbits(allowed, axis=1, bitorder="little")
        self.rows["mask_bits"].view(np.uint8)[rows, : packed.shape[1]] = packed


class WholeRuns(PythonEnvs, abc.ABC):
    """`envs` has each Python object under the id of its first row."""

    steps_whole_runs = True

    def __init__(self, maker: Maker, plan: Plan, columns: Columns) -> None:
        super().__init__(maker, plan)
        self._columns, self._same_step = columns, plan.autoreset == "same_step"
        self._runs: dict[int, Run] = {}
        self._running = 0  # The id to blame.
        self._may_hide_a_limit = False

    def add_run(self, first: int, row: int, replacing: bool, *moves: Any) -> None:
        span = slice(row, row + len(moves[1]))
        rows = {name: column[span] for name, column in self._columns.items()}
        self._runs[first], self._running = Run(first, rows, *moves), first
        self._make_run(self._runs[first], replacing)

    def step_run(self, driver: PythonDriver, first: int) -> None:
        self._running, run = first, self._runs[first]
        self._step(driver, run)
        if self._may_hide_a_limit and run.truncated.any():
            self._may_hide_a_limit = False
            warnings.warn(f"{self._spec.name} truncated an episode. {_ONLY_SHORTER}", stacklevel=1)

    def reset_run(self, driver: PythonDriver, first: int, is_autoreset: bool) -> None:
        self._running, run = first, self._runs[first]
        if self.objects and is_autoreset:
            for row in np.flatnonzero(run.reset.repeat(self._spec.row_multiple)).tolist():
                self.objects.end_episode(first + row)
        self._reset(driver, run, is_autoreset)

    def explain(self, env_id: int, error: BaseException) -> str:
        return super().explain(self._running, error)

    def _check_limit(self, own_limit: Callable[[], object]) -> None:
        """The pool cannot lift an env's own. Where that is no number, its first use is reported."""
        if (wanted := self._maker.source.max_episode_steps) is None:
            return
        if not isinstance(own := own_limit(), int | np.integer) or own <= 0:
            self._may_hide_a_limit = True
        elif not 0 < wanted <= own:
            raise Fault(f"ends its episodes after {own} steps, and {_ONLY_SHORTER}")

    @abc.abstractmethod
    def _make_run(self, run: Run, replacing: bool) -> None: ...

    @abc.abstractmethod
    def _step(self, driver: PythonDriver, run: Run) -> None:
        """Every env that is not idle."""

    @abc.abstractmethod
    def _reset(self, driver: PythonDriver, run: Run, is_autoreset: bool) -> None:
        """The envs that `run.reset` names."""
