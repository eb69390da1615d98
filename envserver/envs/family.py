"""What the catalog needs to know of a family of built-in envs."""

from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from envserver.protocol.spec import Source
from envserver.toolchain.compiler import NATIVE_DIRECTORY

LIBRARIES: Path = NATIVE_DIRECTORY / "envs"  # A large family has a folder of its own there.


class Family(Protocol):
    """A module of this package."""

    TITLE: str

    def names(self) -> Collection[str]:
        """Its ids."""

    def find(self, name: str, options: bytes) -> Source | None:
        """The code behind an id, or None if the id is not of this family.

        It may raise an InvalidRequest that says what to install, or which id to use instead.
        """
