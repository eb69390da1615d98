"""A pool -> the schema of the rows that it records."""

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


def leaf_order(observation: Space, start: int = 0) -> list[int]:
    """Where each of a pool's leaves comes in a stored observation, whose dicts are sorted."""
    if observation.is_leaf:
        return [start]
    starts = {}
    for index in _stored_order(observation):
        starts[index] = start
        start += len(list(observation.parts[index].leaves()))
    parts = enumerate(observation.parts)
    return [place for index, part in parts for place in leaf_order(part, starts[index])]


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
