"""The table of a pool's columns, each of which has one row per env.

The segment's layout, C's pointers, a Batch's fields, the wire's frames and what goes to a device
all follow from `declare`. To add a column, declare it here, and give Batch or Ended a field of its
name. If C reads or writes it, list it in ES_COLUMNS too.
"""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from envserver.protocol.spec import ITEM_BYTES, Plan

Role = Literal[
    "action",  # The pool's owner writes it for a step, while the buffer is idle.
    "reset",  # The same, for a reset.
    "extras",  # The same, for a step that is recorded; see extras.py.
    "result",  # The row's worker writes it in each step and reset.
    "final",  # The ended table. A run's episodes are packed from its first row on.
    "statistic",  # The worker keeps it from step to step, and only a call reads it.
    "packed",  # A run's rows hold a uint32 length, then that many bytes.
]


class Column(Struct, frozen=True):
    name: str
    role: Role
    dtype: str
    shape: tuple[int, ...] = ()  # Of one row.
    field: str = ""  # Of Batch or Ended. Several columns that share one make a tuple.
    on_device: bool = False  # In a pool that has a device.
    keeps: str = ""  # The result whose row the runner copies here as an episode ends.
    offset: int = 0  # In the segment; the layout sets it.

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def span(self, row: int, count: int) -> slice:
        """Where some of its rows lie in the segment."""
        start = self.offset + row * self.row_bytes
        return slice(start, start + count * self.row_bytes)


def declare(plan: Plan) -> Iterator[Column]:
    """In the order in which they lie in the segment, and travel."""
    spec, mask_size = plan.spec, plan.mask_size
    per_seat = (spec.seats,) if spec.seats > 1 else ()
    yield Column("action", "action", _action_dtype(plan), spec.action.shape)
    yield Column("reset", "reset", "uint8")
    yield Column("seed", "reset", "uint64")
    if plan.extras_bytes:
        yield Column("extras", "extras", "uint8", (plan.extras_bytes,))

    seen = [  # What is shown of a state, and so of a final one too.
        _result(f"obs.{number}", leaf.dtype, leaf.shape)
        for number, leaf in enumerate(spec.observation.leaves())
    ]
    if mask_size:
        bits = _result("mask_bits", "uint64", (math.ceil(mask_size / 64),))
        seen.append(replace(bits, field="", on_device=False) if plan.masks == "dense" else bits)
    if plan.shows_mask:
        seen.append(_result("mask", "bool", (mask_size,)))
    for number, info in enumerate(spec.info):
        seen.append(_result(f"info.{number}", info.dtype, info.shape, on_device=False))
    if spec.info:  # False where the info is a reset's.
        seen.append(Column("stepped", "result", "bool", field="info"))
    yield from seen
    yield _result("reward", "float32", per_seat)
    yield _result("terminated", "bool")
    yield _result("truncated", "bool")
    if plan.on_crash == "restart":
        yield _result("restarted", "bool", on_device=False)
    if spec.seats > 1:
        yield _result("player", "int32")
    if spec.has_agents:
        yield _result("alive", "bool")
    if spec.exact_rewards:
        yield _result("exact_reward", "float64")

    yield Column("ended.rows", "final", "int32")
    yield _final("terminated", "bool")
    yield _final("returns", "float64", per_seat)
    yield _final("lengths", "int64")
    if spec.keeps_score:
        yield _final("game_over", "bool")
    if spec.agents_may_leave:
        yield _final("env_over", "bool")
    if spec.seats > 1:
        yield replace(_final("player", "int32"), on_device=True)
    for each in seen:
        if each.field and not spec.resets_itself:
            yield replace(each, name=f"ended.{each.name}", role="final", keeps=each.name)

    yield Column("last.returns", "statistic", "float64", per_seat)
    yield Column("last.lengths", "statistic", "int64")
    if spec.packed_infos_bytes:
        yield Column("packed_infos", "packed", "uint8", (spec.packed_infos_bytes,))


def _result(name: str, dtype: str, shape: tuple[int, ...] = (), on_device: bool = True) -> Column:
    return Column(name, "result", dtype, shape, name.partition(".")[0], on_device)


def _final(field: str, dtype: str, shape: tuple[int, ...] = ()) -> Column:
    return Column(f"ended.{field}", "final", dtype, shape, field)


def _action_dtype(plan: Plan) -> str:
    low, high = plan.spec.action.whole_bounds()
    if not low:
        return "float64" if plan.spec.action.dtype == "float64" else "float32"
    return "uint8" if min(low) >= 0 and max(high) < 256 else "int32"
