"""An id -> the built-in env behind it."""

from envserver.envs import atari, basic, mujoco
from envserver.envs.family import Family
from envserver.protocol import text
from envserver.protocol.spec import Source

FAMILIES: tuple[Family, ...] = (basic, mujoco, atari)


def names() -> list[str]:
    return [name for family in FAMILIES for name in family.names()]


def find(name: str, options: bytes = b"\x80") -> Source | None:
    """`options` are the trainer's, as values.pack makes them."""
    return next(filter(None, (family.find(name, options) for family in FAMILIES)), None)


def require(name: str, options: bytes) -> Source:
    if source := find(name, options):
        return source
    raise text.unknown("env", name, names(), "For a Gymnasium env, write gym:ID.")
