"""Gymnasium's MuJoCo tasks: a library for each id, none of which needs MuJoCo."""

import re

from envserver.protocol import values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Source
from envserver.toolchain.compiler import NATIVE_DIRECTORY

_FOLDER = NATIVE_DIRECTORY / "envs" / "mujoco"
_ID = re.compile(r"(\w+)-v[2-5]")
_CAMERA_OPTIONS = ("width", "height", "camera_id", "camera_name", "default_camera_config")


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.so"))


def find(name: str, options: bytes) -> Source | None:
    built_in = names()
    instead = f"open 'gym:{name}', which runs MuJoCo itself and needs gymnasium[mujoco] installed"
    if name in built_in:
        if "xml_file" in values.entries(options):
            raise InvalidRequest(f"{name} is compiled for its own model; for xml_file, {instead}")
        if given := [each for each in _CAMERA_OPTIONS if each in values.entries(options)]:
            raise InvalidRequest(f"{name} draws one fixed picture; for {given[0]}, {instead}")
        return Source("c", str(_FOLDER / f"{name}.so"))
    if parts := _ID.fullmatch(name):
        if name in ("Pusher-v4", "Pusher-v5"):
            raise InvalidRequest(f"{name} is not built in; {instead}")
        if (newer := f"{parts[1]}-v5") in built_in:
            others = f"; or {instead}" if name.endswith("4") else ""  # Gymnasium has no older one.
            raise InvalidRequest(f"{name} is not built in, but {newer} is{others}")
    return None
