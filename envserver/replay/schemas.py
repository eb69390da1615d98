"""A pool -> the schema of the rows that it records."""

from typing import Any

from envserver.protocol.replay_spec import MAX_FRAME_STACK, Origin, Schema
from envserver.protocol.spec import Space
from envserver.shm.layout import Layout


def pool_schema(layout: Layout) -> Schema:
    """Whole-number actions come back as int64, and others as the env gets them."""
    spec, low, high = layout.plan.spec, layout.action_low, layout.action_high
    return Schema(
        _bare(spec.observation),
        Space("box", "int64" if low else layout.columns["action"].dtype, spec.action.shape),
        layout.mask_size,
        has_player=spec.seats > 1,
        frame_stack=spec.frame_stack if spec.frame_stack <= MAX_FRAME_STACK else 0,
        byte_actions=bool(low) and min(low) >= 0 and max(high) <= 255,
    )


def pool_origin(layout: Layout, tables: tuple[bytes, ...]) -> Origin:
    spec, bounds = layout.plan.spec, (tuple(layout.action_low), tuple(layout.action_high))
    return Origin(spec.name, spec.seats, *bounds, dict(zip(spec.tables, tables, strict=True)))


def leaf_order(observation: Space) -> list[int]:
    """Where each of a pool's leaves comes in a stored observation, whose dicts are sorted."""
    paths = _paths(observation)
    return list(map(sorted(paths).index, paths))


def keyed_parts(space: Space) -> dict[Any, Space]:
    """A dict's parts by name, or a tuple's by place."""
    return dict(zip(space.names or range(len(space.parts)), space.parts, strict=True))


def describe(space: Space) -> str:
    """Such as "{'graph': int32[], 'picked': uint8[100]}"."""
    if space.is_leaf:
        return f"{space.dtype}{list(space.shape)}"
    if space.kind == "tuple":
        return f"({', '.join(map(describe, space.parts))})"
    pairs = (f"{name!r}: {describe(part)}" for name, part in keyed_parts(space).items())
    return f"{{{', '.join(pairs)}}}"


def _bare(space: Space) -> Space:
    if space.is_leaf:
        return Space("box", space.dtype, space.shape)
    parts = tuple(_bare(part) for _, part in sorted(keyed_parts(space).items()))
    return Space(space.kind, parts=parts, names=tuple(sorted(space.names)))


def _paths(space: Space) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf."""
    within = [(key, *path) for key, part in keyed_parts(space).items() for path in _paths(part)]
    return [()] if space.is_leaf else within
