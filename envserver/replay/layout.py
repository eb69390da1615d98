"""A schema -> where each array lies in a stored row and in a sample, and the segment's size."""

import functools
import math
from typing import NamedTuple

from envserver._native.replay import Store, overhead
from envserver.protocol.replay_messages import Description
from envserver.protocol.replay_spec import Contents, Parameters, Schema
from envserver.protocol.spec import Space
from envserver.replay.stats import ReplayStats
from envserver.shm.layout import round_up

LOCK_SECONDS = 5.0

# A byte each for obs, action and next_obs.
LEAST_SCHEMA = Schema(Space("box", "uint8"), Space("box", "int64"), 0, False, byte_actions=True)

_ALIGNMENT = 64
_SMALL_BYTES = 32  # A frame up to this size takes about as little room in the rows as in the log.
_LEAST_LOG_BYTES = 4 << 20
_MOST_CHUNK_SHIFT = 24
NUMBER = Space("box", "float32")


class Column(NamedTuple):
    """es_column in native/runtime/replay/row.h."""

    at: int
    bytes: int
    frames: int = 0
    pixels: int = 1
    narrow: bool = False

    @property
    def stored_bytes(self) -> int:
        return 8 * self.frames or (self.bytes // 8 if self.narrow else self.bytes)


class Field(NamedTuple):
    """One array of an add or a sample. The leaves of a structure share its name."""

    name: str
    space: Space
    column: Column


class Output(NamedTuple):
    column: Column
    later: bool  # There is one for each draw, and not for each step.
    start: int
    name: str
    dtype: str
    shape: tuple[int, ...]


class StoreLayout:
    """A row is a view, the action, the extras and the flags; then another view, and numbers."""

    def __init__(self, schema: Schema, parameters: Parameters) -> None:
        self.schema = schema
        self.capacity = parameters.capacity
        self.row_bytes = 0
        self._place_columns(parameters.n_step)
        self._size_frame_log()

        obs, action = self._view("obs", 0), Field("action", schema.action, self.action)
        player = [Field("player", Space("box", "int32"), self.player)] * schema.has_player
        # What an add or a sample has for each row; and a sequence, for each step and at its end.
        self.fields = [
            *obs,
            action,
            *self._view("next_obs", self.next_at),
            Field("reward", NUMBER, self.reward),
            Field("discount", NUMBER, self.discount),
            *player,
            *self._mask("next_mask", self.next_at),
            *self._extras,
        ]
        self.step_fields = [*obs, action, Field("reward", NUMBER, self.step_reward), self._flags]
        self.step_fields += player + self._mask("mask", 0) + self._extras
        self.end_fields = self._view("next_obs", 0) + self._mask("next_mask", 0)
        self.future_fields = self._view("future_obs", 0)

        self.columns = [field.column for field in self.fields]
        self.added_bytes = sum(column.bytes for column in self.columns)
        self.sample = functools.lru_cache(16)(functools.partial(SampleLayout, self))

    @property
    def segment_bytes(self) -> int:
        """Before any growth."""
        frames = self.least_chunks << self.chunk_shift
        return overhead(self) + round_up(self.capacity * self.row_bytes, _ALIGNMENT) + frames

    def _place_columns(self, n_step: int) -> None:
        schema = self.schema
        leaves = [_leaf_column(leaf, schema.frame_stack) for leaf in schema.observation.leaves()]
        for index in sorted(range(len(leaves)), key=lambda index: not leaves[index].frames):
            leaves[index] = self._place(leaves[index])
        self.leaves = leaves
        self.mask = self._place(Column(0, (schema.mask_size + 7) // 8))
        view_bytes = self.row_bytes
        self.action = self._place(Column(0, schema.action.nbytes, narrow=schema.byte_actions))
        self.extras = Column(self.row_bytes, schema.extras.nbytes)
        self._extras = [
            Field("extras", part, self._place(Column(0, part.nbytes)))
            for part in schema.extras.parts
        ]
        self._flags = Field("flags", Space("box", "uint8"), self._place(Column(0, 1)))
        self.next_at = self._place(Column(0, view_bytes)).at
        self.reward = self._place(Column(0, 4))
        self.discount = self._place(Column(0, 4))
        self.step_reward = self._place(Column(0, 4)) if n_step > 1 else self.reward
        self.player = self._place(Column(0, 4 * schema.has_player))

    def _place(self, column: Column) -> Column:
        placed = column._replace(at=self.row_bytes)
        self.row_bytes += column.stored_bytes
        return placed

    def _size_frame_log(self) -> None:
        """It starts with room for one new frame a step and a sixteenth more, for the ends of
        episodes and for slow writers. It may grow until no row need share a frame."""
        logged = [leaf for leaf in self.leaves if leaf.frames]
        self.frame_bytes = [
            leaf.bytes // leaf.frames for leaf in logged for _ in range(leaf.frames)
        ]
        self.step_bytes = sum(leaf.bytes // leaf.frames for leaf in logged)
        self.chunk_shift = self.least_chunks = self.most_chunks = 0
        if most := 2 * sum(self.frame_bytes):
            size = max(self.capacity * self.step_bytes * 17 // 16, 3 * most, _LEAST_LOG_BYTES)
            self.chunk_shift = min((size // 256).bit_length() - 1, _MOST_CHUNK_SHIFT)
            self.least_chunks = (size >> self.chunk_shift) + 1
            self.most_chunks = self.least_chunks + (self.capacity * most >> self.chunk_shift) + 2

    def _view(self, name: str, at: int) -> list[Field]:
        pairs = zip(self.schema.observation.leaves(), self.leaves, strict=True)
        return [Field(name, leaf, each._replace(at=at + each.at)) for leaf, each in pairs]

    def _mask(self, name: str, at: int) -> list[Field]:
        column = self.mask._replace(at=at + self.mask.at)
        return [Field(name, Space("box", "uint8", (column.bytes,)), column)] * bool(column.bytes)


class SampleLayout:
    """The ids, the weights, and then each output, all aligned.

    A `length` of 0 means rows, not sequences. With `positions`, frames are left in the log, and
    their positions take their place.
    """

    def __init__(
        self, rows: StoreLayout, count: int, length: int, future: bool, positions: bool
    ) -> None:
        self.schema = schema = rows.schema
        self.count, self.length, self.future, self.positions = count, length, future, positions
        self.weights_at = round_up(8 * count, _ALIGNMENT)
        self.size = self.weights_at + round_up(4 * count, _ALIGNMENT)
        self.outputs: list[Output] = []
        fields = rows.step_fields if length else rows.fields
        later_fields = rows.end_fields if length else rows.future_fields * future
        for later, some in ((False, fields), (True, later_fields)):
            axes = (count, length) if length and not later else (count,)
            for name, space, column in some:
                shape = (*axes, *space.shape)
                self.outputs.append(Output(column, later, self.size, name, space.dtype, shape))
                width = 8 * column.frames if positions and column.frames else column.bytes
                self.size += round_up(math.prod(axes) * width, _ALIGNMENT)
        self.masks = [each.name for each in self.outputs if each.name.endswith("mask")]
        views = ["obs", "next_obs", *["future_obs"] * future] * (not schema.observation.is_leaf)
        self.structures = dict.fromkeys(views, schema.observation)  # Fields of several arrays.
        if schema.extras.parts:
            self.structures["extras"] = schema.extras


class OpenStore(Store):
    """A segment, mapped with a layout. The descriptor stays the caller's."""

    def __init__(
        self, descriptor: int, layout: StoreLayout, told: Contents | Description, seconds: float
    ) -> None:
        """It waits so many seconds for the lock, or with 0 for ever."""
        super().__init__(descriptor, layout, told.parameters, told.entropy, int(seconds * 1e9))
        self.layout = layout

    def stats(self) -> ReplayStats:
        return ReplayStats(*self.counts())


def stack_axis(leaf: Space, frame_stack: int) -> int | None:
    """The shorter of its first and last axes, of those that hold a whole number of frames."""
    if frame_stack < 2 or not leaf.shape or not leaf.size:
        return None
    fitting = [axis for axis in (0, len(leaf.shape) - 1) if not leaf.shape[axis] % frame_stack]
    return min(fitting, key=leaf.shape.__getitem__, default=None)


def _leaf_column(leaf: Space, frame_stack: int) -> Column:
    axis = stack_axis(leaf, frame_stack)
    if axis is not None and leaf.nbytes // frame_stack > _SMALL_BYTES:
        return Column(0, leaf.nbytes, frame_stack, math.prod(leaf.shape[:axis]))
    return Column(0, leaf.nbytes, frames=int(leaf.nbytes > _SMALL_BYTES))
