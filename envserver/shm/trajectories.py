"""Where everything lies in a rollout: the rows of its call, and the records of its endings.

The rows are blocks, end to end, each an array shaped (planes, envs, ...). A column of the pool's
results has one plane more than there are steps: plane 0 is how the envs stood at the start.
"""

import math
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from envserver.protocol.policies import Signature
from envserver.protocol.spec import ITEM_BYTES
from envserver.shm.columns import Column
from envserver.shm.layout import Layout

SEEN = ("obs", "mask", "mask_bits", "player", "alive")  # The fields that an action is chosen on,
OUTCOME = ("reward", "terminated", "truncated")  # and those that follow from it.
OUTPUT = "outputs."  # Before the name of a policy's own.


class Block(Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int, ...]  # Of one env's row in one plane.
    planes: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def results(layout: Layout) -> list[Column]:
    """The result columns that a rollout records."""
    return [column for column in layout.of_role("result") if column.field in SEEN + OUTCOME]


def finals(layout: Layout) -> list[Column]:
    """The columns of the ended table that it records."""
    return [column for column in layout.of_role("final") if column.field not in ("", "info")]


def blocks(layout: Layout, signature: Signature, steps: int) -> list[Block]:
    """Those with the widest items come first, so that all are aligned without padding."""
    plan, action = layout.plan, layout.columns["action"]
    found = [Block(each.name, each.dtype, each.shape, steps + 1) for each in results(layout)]
    found += [Block("action", action.dtype, action.shape, steps)]
    found += [Block("log_prob", "float32", (), steps)]
    found += [Block(OUTPUT + o.name, o.dtype, o.shape, steps) for o in signature.outputs]
    if signature.state_shape is not None:  # At the start and at the end.
        per_seat = (plan.spec.seats,) if plan.spec.seats > 1 else ()
        found.append(Block("state", "float32", (*per_seat, *signature.state_shape), 2))
    if plan.autoreset == "next_step" or plan.spec.agents_may_leave:
        found.append(Block("valid", "bool", (), steps))
    if plan.on_crash == "restart":
        found.append(Block("restarted", "bool", (), 1))
    return sorted(found, key=lambda block: -ITEM_BYTES[block.dtype])


def outline(blocks: list[Block]) -> tuple[tuple[int, int], ...]:
    """As a call has it."""
    return tuple((block.planes, block.row_bytes) for block in blocks)


def arrays(blocks: list[Block], rows: Any, envs: int) -> dict[str, NDArray[Any]]:
    """Views of a call's rows."""
    found: dict[str, NDArray[Any]] = {}
    offset = 0
    for block in blocks:
        shape = (block.planes, envs, *block.shape)
        found[block.name] = array = np.ndarray(shape, block.dtype, rows, offset)
        offset += array.nbytes
    return found


def ending(layout: Layout) -> np.dtype[Any]:
    """One record of a worker's payload. native/binding/rollout.cpp writes them."""
    kept = [(column.name, column.dtype, column.shape) for column in finals(layout)]
    return np.dtype([("step", "int64", ()), ("env_id", "int64", ()), *kept])
