"""A PufferLib 5.0 env's .ini files -> the defaults that are built into its library."""

import json
import re
from pathlib import Path

from envserver.protocol.errors import InvalidRequest

_BEFORE_COMMENT = re.compile(r"""(?:\\['"]|'(?:\\'|[^'])*'?|"(?:\\"|[^"])*"?|[^#;])*""")


def defaults(source: Path) -> str:
    """JSON: the [env] section that all envs share, and the env's own.

    In a checkout the env is ocean/NAME/NAME.h, and its file config/NAME.ini.
    """
    config = source.parent.parent.parent / "config"
    own = source.with_suffix(".ini")
    own = own if own.is_file() else config / own.name
    return json.dumps({"shared": _env_section(config / "default.ini"), "own": _env_section(own)})


def _env_section(path: Path) -> dict[str, str]:
    """Python's configparser differs on comments, quotes and indented lines."""
    try:
        lines = path.read_text("utf-8-sig", "replace").split("\n") if path.is_file() else []
    except OSError as error:
        raise InvalidRequest(f"{path} could not be read: {error.strerror}") from None
    section, found = "", {}
    for number, whole in enumerate(lines, 1):
        line = _BEFORE_COMMENT.findall(whole)[0].strip()
        if line.startswith("[") and line.endswith("]"):
            section = line[1:-1].strip()
        elif line and section == "env":
            key, equals, value = (part.strip() for part in line.partition("="))
            if not (key and equals):
                raise InvalidRequest(f"{path}, line {number}: expected KEY = VALUE")
            found[key] = re.sub(r"""^(['"])(.*)\1$""", r"\2", value)
    return found
