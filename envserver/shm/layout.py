"""Where everything lies in a pool's segment: the control area, then each column."""

import mmap
import os
import struct
from collections.abc import Iterable
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from envserver._native.runner import LINE, control_bytes
from envserver.protocol.spec import Plan
from envserver.shm.columns import Column, Role, declare

COUNTS = 1 << 31  # A bell counts modulo this.
_PROGRESS = struct.Struct("I4xIi")  # Of an es_progress: `completed`, `rolled` and `ticks`.


class Run(Struct, frozen=True):
    """One slot's envs in one buffer."""

    number: int  # Among all of the segment's runs.
    slot: int
    row: int
    count: int
    index: int  # The first one's id in the trainer's pool.


class Layout:
    """Every process computes the same one from the plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.num_envs = plan.num_envs
        self.leaves = len(list(plan.spec.observation.leaves()))
        self.action_size = plan.spec.action.size
        self.action_low, self.action_high = plan.spec.action.whole_bounds()
        self.mask_size = plan.mask_size

        self.runs: list[list[Run]] = []  # By buffer. None is empty.
        self.buffer_slices: list[slice] = []
        self.run_count = row = 0
        for counts, first_id in zip(plan.runs, plan.first_ids, strict=True):
            start = row
            self.runs.append([])
            for slot, count in enumerate(counts):
                if count:
                    index = first_id + row - start
                    self.runs[-1].append(Run(self.run_count, slot, row, count, index))
                    self.run_count, row = self.run_count + 1, row + count
            self.buffer_slices.append(slice(start, row))

        self.columns: dict[str, Column] = {}
        offset = control_bytes(self.run_count, len(self.runs), plan.slots)
        for column in declare(plan):
            self.columns[column.name] = replace(column, offset=offset)
            offset = round_up(offset + column.row_bytes * self.num_envs, LINE)
        self.size = round_up(offset, mmap.PAGESIZE)

    def of_role(self, role: Role) -> list[Column]:
        return [column for column in self.columns.values() if column.role == role]

    def runs_of(self, slot: int) -> list[Run]:
        return [run for runs in self.runs for run in runs if run.slot == slot]

    def size_of(self, buffers: Iterable[int]) -> int:
        """Their envs."""
        return sum(self.buffer_slices[b].stop - self.buffer_slices[b].start for b in buffers)

    def describe_slot(self, slot: int) -> str:
        """A slot's env ids, such as "0-63, 128-191"."""
        spans: list[range] = []
        for run in self.runs_of(slot):
            start = spans.pop().start if spans and spans[-1].stop == run.index else run.index
            spans.append(range(start, run.index + run.count))
        return ", ".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)


def completed_commands(segment: BinaryIO, runs: Iterable[Run]) -> int:
    """The steps and resets that these runs have had, read without mapping the segment."""
    lines = (_read_progress(segment, run) for run in runs)
    return sum((bell >> 1) + rolled for bell, rolled, _ in lines)


def read_ticks(segment: BinaryIO, first_run: Run) -> int:
    """A number that changes while the run's worker is busy for long, but is not stuck."""
    _, _, ticks = _read_progress(segment, first_run)
    return ticks


def _read_progress(segment: BinaryIO, run: Run) -> tuple[int, ...]:
    return _PROGRESS.unpack(os.pread(segment.fileno(), _PROGRESS.size, LINE * run.number))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
