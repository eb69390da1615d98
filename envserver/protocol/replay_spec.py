"""What a replay is. Saved files hold these structs, so a change needs a new file version."""

import math
import re
from typing import Annotated

from msgspec import Meta, Struct

from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import ITEM_BYTES, MAX_LEAVES, MAX_MASK_SIZE, Space

MAX_CAPACITY = 2**50
MAX_N_STEP = 1000
MAX_ALPHA = 10.0
MAX_ROW_BYTES = 1 << 28
MAX_FRAME_STACK = 256
NO_EXTRAS = Space("dict")

_MAX_AXES = 30
_MAX_DEPTH = 32
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Positive = Annotated[float, Meta(gt=0, le=1e308)]


class Parameters(Struct, frozen=True, kw_only=True):
    """create_replay's arguments."""

    capacity: Annotated[int, Meta(ge=1, le=MAX_CAPACITY)]
    n_step: Annotated[int, Meta(ge=1, le=MAX_N_STEP)] = 1
    gamma: _Fraction = 0.99
    alpha: Annotated[float, Meta(ge=0, le=MAX_ALPHA)] = 0.6
    beta: _Fraction = 0.4
    beta_increment: _Fraction = 0.001
    epsilon: _Positive = 1e-7
    max_error: _Positive | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    frame_stack: Annotated[int, Meta(ge=1, le=MAX_FRAME_STACK)] | None = None

    def beta_after(self, batches: int) -> float:
        return min(self.beta + self.beta_increment * batches, 1.0)


class Schema(Struct, frozen=True):
    """What a row holds. Every leaf is a box with no bounds, and a dict's names are sorted."""

    observation: Space
    action: Space
    mask_size: Annotated[int, Meta(ge=0, le=MAX_MASK_SIZE)]
    has_player: bool
    extras: Space = NO_EXTRAS  # A dict of boxes.
    # These two save memory, and change no row.
    frame_stack: Annotated[int, Meta(ge=0, le=MAX_FRAME_STACK)] = 0
    byte_actions: bool = False  # Every part of an action is a whole number from 0 to 255.


class Origin(Struct, frozen=True):
    """What gives the rows their meaning, as the first pool to feed the replay had it."""

    env: str
    seats: int
    action_low: tuple[int, ...]  # For each part of a whole-number action.
    action_high: tuple[int, ...]
    tables: dict[str, bytes]  # Each as msgpack: a list of [dtype, shape, bytes].


class Contents(Struct, frozen=True):
    """All of a replay but its rows and counts."""

    uid: str  # Tells it from any other that has had its name.
    parameters: Parameters
    entropy: int  # The seed, given or drawn.
    schema: Schema | None = None
    origin: Origin | None = None
    extras_fixed: bool = False  # By the first step or add, even as none. A pool's opening does not.


def check_name(name: object) -> str:
    """A replay's name is also that of its file."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidRequest(
            "a replay's name must be 1 to 100 ASCII letters, digits, '_', '-' and '.', and not "
            f"start with either of the last two; {name!r:.120} is not"
        )
    return name


def check_schema(schema: Schema) -> None:
    """Refuse one that is malformed or past the limits."""
    if not (_is_sound(schema.observation, 0) and _is_sound(schema.action, _MAX_DEPTH)):
        raise InvalidRequest("a replay cannot store observations or actions of this form")
    if schema.byte_actions and schema.action.dtype != "int64":
        raise InvalidRequest("only int64 actions can be stored as bytes")
    if schema.extras.kind != "dict" or not _is_sound(schema.extras, _MAX_DEPTH - 1):
        raise InvalidRequest("extras must be a dict of arrays")
    if not all(part.size for part in schema.extras.parts):
        raise InvalidRequest("each of the extras must have some values for each row")
    if max(len(list(each.leaves())) for each in (schema.observation, schema.extras)) > MAX_LEAVES:
        raise InvalidRequest(f"an observation, or the extras, may have at most {MAX_LEAVES} arrays")
    if 2 * schema.observation.nbytes + schema.action.nbytes + schema.extras.nbytes > MAX_ROW_BYTES:
        raise InvalidRequest(f"a replay's row may have at most {MAX_ROW_BYTES:,} bytes")


def _is_sound(space: Space, depth: int) -> bool:
    if space.is_leaf:
        return (
            space == Space("box", space.dtype, space.shape)
            and space.dtype in ITEM_BYTES
            and len(space.shape) <= _MAX_AXES
            and min(space.shape, default=0) >= 0
            and math.prod(max(axis, 1) for axis in space.shape) < 2**32
        )
    names = tuple(sorted(set(space.names))) if space.kind == "dict" else ()
    return (
        depth < _MAX_DEPTH
        and space == Space(space.kind, parts=space.parts, names=names)
        and (space.kind == "tuple" or len(names) == len(space.parts))
        and all(_is_sound(part, depth + 1) for part in space.parts)
    )
