"""An id -> the built-in env behind it."""

from collections.abc import Sequence

from envserver.envs import atari, mujoco
from envserver.protocol import text, values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Source
from envserver.toolchain.compiler import NATIVE_DIRECTORY

_BASIC = NATIVE_DIRECTORY / "envs"  # A library for each id. A large family has a folder there.


def basic_names() -> list[str]:
    return sorted(path.stem for path in _BASIC.glob("*.so"))


def families() -> dict[str, list[str]]:
    """The ids under each title."""
    basic = {"Classic control and games": basic_names()}
    return basic | {"MuJoCo tasks": mujoco.names(), "Atari": atari.names()}


def names() -> list[str]:
    return [name for family in families().values() for name in family]


def find(name: str, options: bytes = b"\x80") -> Source | None:
    """`options` are the trainer's, as values.pack makes them.

    It may raise an InvalidRequest that says what to install, or which id to use instead.
    """
    source = Source("c", str(_BASIC / f"{name}.so")) if name in basic_names() else None
    source = source or mujoco.find(name, options) or atari.find(name, options)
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
        return only_in_gymnasium(name, [name])
    return text.unknown("env", name, known, "For a Gymnasium env, write gym:ID.")


def only_in_gymnasium(name: str, ids: Sequence[str]) -> InvalidRequest:
    """The error for a name that may mean one of these Gymnasium ids."""
    theirs = [f"gym:{each}" for each in ids]
    return text.unknown("env", name, theirs, "It is not built in, but Gymnasium has it.")
