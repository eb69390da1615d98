"""A C env's declarations -> an EnvSpec. A fault in them is a ValueError that names the field."""

import math
from typing import Any

from envserver._native.runner import entry_bytes
from envserver.protocol.spec import ITEM_BYTES, MAX_SEATS, EnvSpec, InfoField, Space, Value
from envserver.shm.layout import round_up

_Declared = dict[str, Any]
_MAX_AGENTS = 65536


def read_spec(name: str, declared: _Declared, options_digest: str) -> EnvSpec:
    """`declared` is what Library.setup returns."""
    action = _action_space(declared["actions"])
    if not name:
        raise ValueError("ES_EXPORT needs a .name")
    if not 0 <= declared["seats"] <= MAX_SEATS:
        raise ValueError(f".seats must be from 1 to {MAX_SEATS}")
    if not 0 <= (agents := declared["agents"]) <= _MAX_AGENTS:
        raise ValueError(f".agents must be from 1 to {_MAX_AGENTS}")
    if not 0 <= declared["max_episode_steps"] <= 2**60:
        raise ValueError(".max_episode_steps must be from 0 (no limit) to 2**60")
    if declared["has_mask"] and action.kind == "box":
        raise ValueError(".mask needs discrete or multi-discrete actions")
    if declared["has_render"] and min(declared["render_shape"]) < 1:
        raise ValueError(".render needs .render_height and .render_width")
    stack = declared["frame_stack"]
    if stack and declared["obs"] and declared["obs"][0]["shape"][:1] != [stack]:
        raise ValueError(".frame_stack must be the length of the first axis of .obs[0]")
    observation = _observation_space(declared["obs"])
    return EnvSpec(
        name=name,
        observation=observation,
        action=action,
        seats=declared["seats"] or 1,
        max_episode_steps=declared["max_episode_steps"],
        has_mask=declared["has_mask"],
        values={
            field["name"]: Value(
                _box(field), declared["has_get"], declared["has_put"] and not field["read_only"]
            )
            for field in _distinct(declared["values"])
        },
        tables=tuple(declared["tables"]),
        render_shape=declared["render_shape"] if declared["has_render"] else None,
        states="bytes" if declared["has_save"] else "none",
        state_row_bytes=_state_row_bytes(declared, observation) if declared["plain_state"] else 0,
        seeding="consecutive" if declared["plain_seeds"] else "hashed",
        exact_rewards=declared["exact_rewards"],
        keeps_score=declared["keeps_score"],
        info=tuple(
            InfoField(each["name"], each["dtype"], tuple(each["shape"]), each["step_only"])
            for each in _distinct(declared["info"])
        ),
        options_digest=options_digest,
        state_bytes=declared["state_size"],
        frame_stack=stack,
        row_multiple=agents or 1,
        has_agents=agents > 1,
        why_no_states="a state is one row's, and its agents share theirs" * (agents > 1),
    )


def _state_row_bytes(declared: _Declared, observation: Space) -> int:
    """A tag, then the runner's entry. That has the info, and with it a byte for `stepped`."""
    info = sum(_box(field).nbytes for field in declared["info"]) + bool(declared["info"])
    size = declared["state_size"] + observation.nbytes + info
    return 8 + round_up(entry_bytes(size, declared["seats"] or 1), 8)


def _distinct(fields: list[_Declared]) -> list[_Declared]:
    names = [field["name"] for field in fields]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two fields are named {name!r}")
    return fields


def _observation_space(fields: list[_Declared]) -> Space:
    if not fields:
        raise ValueError(".obs needs at least one field with a .name")
    boxes = tuple(_box(field) for field in _distinct(fields))
    names = tuple(field["name"] for field in fields)
    return boxes[0] if len(boxes) == 1 else Space("dict", parts=boxes, names=names)


def _action_space(actions: _Declared) -> Space:
    n, nvec, size = actions["n"], actions["nvec"], actions["size"]
    if n > 0 and not size:
        return Space("discrete", "int64", (), (0,), (n - 1,))
    if n or size < 1 or min(nvec, default=1) < 1:
        raise ValueError(".actions needs .n, or .nvec and .size, or .size alone; all above zero")
    if nvec:
        return Space("multi_discrete", "int64", (size,), (0,), tuple(n - 1 for n in nvec))
    return _box(actions | {"name": "the actions", "dtype": "float32", "shape": [size]})


def whole_range(dtype: str) -> tuple[float, float]:
    """The least and the greatest value of a dtype."""
    if dtype.startswith("float"):
        return -math.inf, math.inf
    count = 2 if dtype == "bool" else 256 ** ITEM_BYTES[dtype]
    return (-count // 2, count // 2 - 1) if dtype.startswith("int") else (0, count - 1)


def _box(field: _Declared) -> Space:
    dtype = field["dtype"]
    least, most = whole_range(dtype)
    low, high = (field["low"], field["high"]) if field["low"] or field["high"] else (least, most)
    lows, highs = field["lows"] or [low], field["highs"] or [high]
    count = max(len(lows), len(highs))
    pairs = zip(lows * (count // len(lows)), highs * (count // len(highs)), strict=True)
    if not all(low <= high and low <= most and high >= least for low, high in pairs):
        raise ValueError(f"the bounds of {field['name']} leave no {dtype} value between them")
    if not dtype.startswith("float"):
        lows = [math.ceil(max(low, least)) for low in lows]
        highs = [math.floor(min(high, most)) for high in highs]
    return Space("box", dtype, tuple(field["shape"]), tuple(lows), tuple(highs))
