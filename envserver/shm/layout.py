"""Where each field lies in a pool's segment: the control area, then one column per field.

A column has one row per env. native/runtime/rows.h says who writes which.
"""

import math
import mmap
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

from msgspec import Struct

from envserver.protocol.spec import ITEM_BYTES, Plan

TICKETS = 1 << 31  # A bell holds tickets modulo this.

_CONTROL_BYTES = 640  # sizeof(es_control)
_LINE = 128  # ES_LINE

_Field = tuple[str, str, tuple[int, ...]]


class Column(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]  # Of one row.
    offset: int
    row_bytes: int


class Run(Struct, frozen=True):
    """One slot's envs in one buffer."""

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
        self.mask_size = 0 if plan.masks == "off" else plan.spec.mask_size

        self.runs: list[list[Run]] = []  # By buffer, then by slot.
        self.buffer_slices: list[slice] = []
        row = 0
        for counts, first_id in zip(plan.runs, plan.first_ids, strict=True):
            start = row
            self.runs.append([])
            for count in counts:
                self.runs[-1].append(Run(row, count, first_id + row - start))
                row += count
            self.buffer_slices.append(slice(start, row))

        self.columns: dict[str, Column] = {}
        offset = _CONTROL_BYTES + _LINE * (plan.slots + 1)  # The last slot is a follower's.
        for name, dtype, shape in self._fields():
            row_bytes = math.prod(shape) * ITEM_BYTES[dtype]
            self.columns[name] = Column(dtype, shape, offset, row_bytes)
            offset = round_up(offset + row_bytes * self.num_envs, _LINE)
        self.size = round_up(offset, mmap.PAGESIZE)

    def describe_slot(self, slot: int) -> str:
        """A slot's env ids, such as "0-63, 128-191"."""
        spans: list[range] = []
        for run in (runs[slot] for runs in self.runs if runs[slot].count):
            start = spans.pop().start if spans and spans[-1].stop == run.index else run.index
            spans.append(range(start, run.index + run.count))
        return ", ".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)

    def _action_dtype(self) -> str:
        if not self.action_low:
            return "float64" if self.plan.spec.action.dtype == "float64" else "float32"
        return "uint8" if min(self.action_low) >= 0 and max(self.action_high) < 256 else "int32"

    def _fields(self) -> Iterator[_Field]:
        plan, spec = self.plan, self.plan.spec
        per_seat = (spec.seats,) if spec.seats > 1 else ()
        words = (math.ceil(self.mask_size / 64),)
        yield "action", self._action_dtype(), spec.action.shape
        yield "reset", "uint8", ()
        yield "seed", "uint64", ()
        for number, leaf in enumerate(spec.observation.leaves()):
            yield f"obs.{number}", leaf.dtype, leaf.shape
        yield "reward", "float32", per_seat
        yield "terminated", "bool", ()
        yield "truncated", "bool", ()
        if plan.on_crash == "restart":
            yield "restarted", "bool", ()
        if spec.seats > 1:
            yield "player", "int32", ()
        if self.mask_size:
            yield "mask_bits", "uint64", words
        if plan.shows_mask:
            yield "mask", "bool", (self.mask_size,)
        if spec.python:
            yield "exact_reward", "float64", ()
        if spec.notes_bytes:
            yield "notes", "uint8", (spec.notes_bytes,)
        yield "last.returns", "float64", per_seat
        yield "last.lengths", "int64", ()
        yield "ended.rows", "int32", ()
        yield "ended.terminated", "bool", ()
        yield "ended.returns", "float64", per_seat
        yield "ended.lengths", "int64", ()
        if spec.seats > 1:
            yield "ended.player", "int32", ()
        if spec.resets_itself:
            return
        for number, leaf in enumerate(spec.observation.leaves()):
            yield f"ended.obs.{number}", leaf.dtype, leaf.shape
        if plan.shows_mask:
            yield "ended.mask", "bool", (self.mask_size,)
        if plan.shows_mask_bits:
            yield "ended.mask_bits", "uint64", words


def completed_ticket(segment: BinaryIO, slot: int) -> int:
    """The last command that a dead worker finished, read without mapping the segment."""
    bell = os.pread(segment.fileno(), 4, _CONTROL_BYTES + _LINE * slot)
    return int.from_bytes(bell, sys.byteorder) >> 1


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
