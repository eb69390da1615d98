"""An id -> the built-in env behind it."""

from collections.abc import Sequence

from envserver.envs import atari, basic, mujoco
from envserver.envs.family import Family
from envserver.protocol import text, values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Source

FAMILIES: tuple[Family, ...] = (basic, mujoco, atari)


def names() -> list[str]:
    return [name for family in FAMILIES for name in family.names()]


def find(name: str, options: bytes = b"\x80") -> Source | None:
    """`options` are the trainer's, as values.pack makes them."""
    source = next(filter(None, (family.find(name, options) for family in FAMILIES)), None)
    if source and "render_mode" in values.entries(options):
        raise InvalidRequest(
            f'render_mode is not an option of {name}; give render_mode="rgb_array" to make_vec '
            "itself, or leave it out and call render()"
        )
    return source


def require(name: str, options: bytes) -> Source:
    if source := find(name, options):
        return source
    raise unknown(name, names())


def unknown(name: str, known: Sequence[str]) -> InvalidRequest:
    """The error for a name that is none of those `known`."""
    import gymnasium

    if name in gymnasium.registry:
        return text.unknown(
            "env", name, [f"gym:{name}"], "It is not built in, but Gymnasium has it."
        )
    return text.unknown("env", name, known, "For a Gymnasium env, write gym:ID.")
