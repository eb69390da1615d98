"""A schema -> where each field lies in a row and in a sample; a pool -> its schema."""

import functools
import itertools
import mmap

from envserver._native.replay import Store, overhead
from envserver.protocol.replay_spec import Contents, Origin, Schema
from envserver.protocol.spec import Space
from envserver.shm.layout import Layout, round_up

LEAST_ROW_BYTES = 11  # A byte each for obs, action and next_obs; the reward and the discount.

_ALIGNMENT = 64


class RowLayout:
    """Fields lie end to end with no padding, as native/runtime/replay/folder.c writes them."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        leaves = list(schema.observation.leaves())
        self.leaves = len(leaves)
        number = Space("box", "float32")
        self.fields = [*leaves, schema.action, *leaves, number, number]
        if schema.has_player:
            self.fields.append(Space("box", "int32"))
        if schema.mask_size:
            self.fields.append(Space("box", "uint8", ((schema.mask_size + 7) // 8,)))
        self.widths = [field.nbytes for field in self.fields]
        *self.offsets, self.row_bytes = itertools.accumulate(self.widths, initial=0)
        self.sample_starts = functools.lru_cache(8)(self._sample_starts)

    def _sample_starts(self, count: int) -> tuple[list[int], int]:
        """Where a sample's ids, weights and fields each start, and its size."""
        sizes = (round_up(count * width, _ALIGNMENT) for width in (8, 4, *self.widths))
        *starts, size = itertools.accumulate(sizes, initial=0)
        return starts, size


def segment_bytes(capacity: int, row_bytes: int) -> int:
    return overhead(capacity) + capacity * row_bytes


def open_store(memory: mmap.mmap, contents: Contents, patience_ns: int = 0) -> Store:
    """`patience_ns` is for the store's lock; zero waits for ever."""
    assert contents.schema
    widths = RowLayout(contents.schema).widths
    return Store(memory, contents.parameters, widths, contents.entropy, patience_ns)


def pool_schema(layout: Layout) -> Schema:
    """Whole-number actions are stored as int64, and others as the env gets them."""
    spec = layout.plan.spec
    dtype = "int64" if layout.action_low else layout.columns["action"].dtype
    action = Space("box", dtype, spec.action.shape)
    return Schema(_bare(spec.observation), action, layout.mask_size, spec.seats > 1)


def pool_origin(layout: Layout, tables: tuple[bytes, ...]) -> Origin:
    spec, bounds = layout.plan.spec, (tuple(layout.action_low), tuple(layout.action_high))
    return Origin(spec.name, spec.seats, *bounds, dict(zip(spec.tables, tables, strict=True)))


def leaf_offsets(observation: Space, start: int = 0) -> list[int]:
    """Where each of a pool's leaves lies in a stored observation, whose dicts are sorted."""
    if observation.is_leaf:
        return [start]
    starts = {}
    for index in _stored_order(observation):
        starts[index] = start
        start += observation.parts[index].nbytes
    parts = enumerate(observation.parts)
    return [offset for index, part in parts for offset in leaf_offsets(part, starts[index])]


def describe(space: Space) -> str:
    """Such as "{'graph': int32[], 'picked': uint8[100]}"."""
    if space.is_leaf:
        return f"{space.dtype}{list(space.shape)}"
    parts = [describe(part) for part in space.parts]
    if space.kind == "tuple":
        return f"({', '.join(parts)})"
    pairs = (f"{name!r}: {part}" for name, part in zip(space.names, parts, strict=True))
    return f"{{{', '.join(pairs)}}}"


def _bare(space: Space) -> Space:
    if space.is_leaf:
        return Space("box", space.dtype, space.shape)
    parts = tuple(_bare(space.parts[index]) for index in _stored_order(space))
    return Space(space.kind, parts=parts, names=tuple(sorted(space.names)))


def _stored_order(space: Space) -> list[int]:
    order = range(len(space.parts))
    return sorted(order, key=space.names.__getitem__) if space.kind == "dict" else list(order)
