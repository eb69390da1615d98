"""A trainer's options -> the spaces that a 3.0 binding leaves to Python, and the env's kwargs."""

import contextlib
import json
import math
from typing import Any, NamedTuple

from msgspec import Struct

from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Space
from envserver.worker.hosts.c.spec import whole_range

NAMES = {
    3: ("observation_shape", "actions", "box_actions", "action_bounds", "agents", "seed"),
    4: ("observation_shape", "agents", "seed"),
    5: ("observation_shape", "agents", "seed"),
}
_MOST = 1 << 24  # Actions reach the env by way of a float.
_SPACES_NEEDED = (
    "a PufferLib 3.0 binding does not hold its spaces, so copy them from its Python class into the "
    "options (in a command, --option): observation_shape=[118], and actions=3 (Discrete), "
    "actions=[9,5] (MultiDiscrete) or box_actions=2 (Box)"
)


class Option(NamedTuple):
    """As a 5.0 env sees it. Earlier ones see only the number."""

    number: float
    text: str = ""
    several: tuple[float, ...] = ()


class Settings(Struct, frozen=True):
    observation: Space
    action: Space
    agents: int  # 0 where the env is to say.
    clip: tuple[float, float]
    kwargs: dict[str, Option]


def read_options(declared: dict[str, Any], given: dict[str, Any]) -> Settings:
    """`declared` is what the binding's Hosted.declared returns."""
    contract, ini = declared["contract"], json.loads(declared["defaults"])
    defaults = ini.get("shared", {}) | ini.get("own", {})
    kwargs = {name: _parsed(text, 0.0) for name, text in defaults.items()}
    for name, value in given.items():
        if name == "seed" or name not in NAMES[contract]:
            kwargs[name] = _option(name, value) if contract == 5 else Option(_number(name, value))
    _whole("seed", kwargs.get("seed", Option(0)).number, 0, 2**31 - 1)
    clip, size = (-math.inf, math.inf), declared["observation_size"]
    if contract == 3:
        if "observation_shape" not in given or ("actions" in given) == ("box_actions" in given):
            raise InvalidRequest(_SPACES_NEEDED)
        action = _given_actions(given)
        clip = (action.low[0], action.high[0]) if action.kind == "box" else clip
        agents = _whole("agents", given.get("agents", given.get("num_agents", 1)))
    else:
        sizes = declared["action_sizes"]
        if min(sizes) < 1:
            raise InvalidRequest("ACT_SIZES needs a size of at least 1 for each of NUM_ATNS")
        action = _box(len(sizes), -1, 1) if max(sizes) == 1 else _choices(sizes, len(sizes) == 1)
        agents = _whole("agents", given["agents"]) if "agents" in given else 0
    if action.kind == "box" and not declared["action_dtype"].startswith("float"):
        raise InvalidRequest(f"its actions are {declared['action_dtype']}, which cannot be a Box")
    shape = _wholes("observation_shape", given.get("observation_shape", size))
    if size not in (0, math.prod(shape)) or math.prod(shape) >= 2**31:
        wanted = f"OBS_SIZE = {size}" if size else "fewer than 2**31"
        raise InvalidRequest(f"option 'observation_shape' must have {wanted} elements")
    # Many envs stray from the bounds in their Python class, so the space claims none.
    low, high = whole_range(dtype := declared["observation_dtype"])
    observation = Space("box", dtype, shape, (low,), (high,))
    return Settings(observation, action, agents, clip, dict(sorted(kwargs.items())))


def _option(name: str, value: object) -> Option:
    """A number, a text or a list of numbers."""
    plain = _plain(value)
    if isinstance(plain, str) and plain.isprintable():
        _number(name, 0)
        return _parsed(plain, math.nan)
    several = isinstance(plain, list | tuple) and plain
    numbers = tuple(_number(name, each) for each in (plain if several else [plain]))
    text = ",".join(repr(number).removesuffix(".0") for number in numbers)
    return Option(numbers[0], text, numbers if several else ())


def _parsed(text: str, otherwise: float) -> Option:
    """A value as an .ini file has it. A list's number is its first."""
    bare = "".join(text.lower().replace("_", "").split())
    with contextlib.suppress(ValueError):
        words = {"true": "1", "false": "0"}.get(bare, bare).removesuffix(",").split(",")
        numbers = tuple(float.fromhex(word) if "0x" in word else float(word) for word in words)
        return Option(numbers[0], text, numbers if "," in text else ())
    return Option(otherwise, text)


def _given_actions(given: dict[str, Any]) -> Space:
    if "actions" in given:
        if "action_bounds" in given:
            raise InvalidRequest("option 'action_bounds' goes with box_actions, not with actions")
        single = not isinstance(_plain(given["actions"]), list | tuple)
        return _choices(_wholes("actions", given["actions"]), single)
    bounds = _plain(given.get("action_bounds", (-1, 1)))
    pair = isinstance(bounds, list | tuple) and [type(x) in (int, float) for x in bounds] == [1, 1]
    if not (pair and bounds[0] < bounds[1]):
        raise InvalidRequest(f"option 'action_bounds' must be (low, high), not {bounds!r:.60}")
    return _box(_whole("box_actions", given["box_actions"]), *bounds)


def _choices(sizes: tuple[int, ...], single: bool) -> Space:
    highs = tuple(size - 1 for size in sizes)
    if single:
        return Space("discrete", "int64", (), (0,), highs)
    return Space("multi_discrete", "int64", (len(sizes),), (0,), highs)


def _box(size: int, low: float, high: float) -> Space:
    return Space("box", "float32", (size,), (float(low),), (float(high),))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _number(name: object, value: object) -> float:
    number = _plain(value)
    if not isinstance(name, str) or not name.isprintable():
        raise InvalidRequest(f"{name!r:.60} cannot be the name of an option")
    if not isinstance(number, int | float) or math.isnan(number):
        raise InvalidRequest(f"option {name!r} must be a number, not {value!r:.60}")
    return float(number)


def _whole(name: str, value: object, least: int = 1, most: int = _MOST) -> int:
    number = _number(name, value)
    if not (number.is_integer() and least <= number <= most):
        raise InvalidRequest(
            f"option {name!r} must be a whole number from {least} to {most}, not {value!r:.60}"
        )
    return int(number)


def _wholes(name: str, value: object) -> tuple[int, ...]:
    plain = _plain(value)
    several = isinstance(plain, list | tuple) and plain
    return tuple(_whole(name, each) for each in (plain if several else [plain]))
