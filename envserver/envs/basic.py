"""Classic control and small games: a library for each id."""

from envserver.envs.family import LIBRARIES
from envserver.protocol.spec import Source

TITLE = "Classic control and games"


def names() -> list[str]:
    return sorted(path.stem for path in LIBRARIES.glob("*.so"))


def find(name: str, options: bytes) -> Source | None:
    return Source("c", str(LIBRARIES / f"{name}.so")) if name in names() else None
