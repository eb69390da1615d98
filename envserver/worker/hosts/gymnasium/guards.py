"""What a shared server lets a client say to a Python env.

Code and files are reached by name, and names are text. So a client may send numbers freely, and
text only where the operator has allowed it, or as a bare word that names no file.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from envserver.protocol import values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import EnvSpec

OPEN_NAMES = "open_to_clients"  # The key in an env's metadata.

_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,255}")
_REFLECTIVE = ("get_wrapper_attr", "set_wrapper_attr", "has_wrapper_attr")


def check_gym_options(options: object) -> None:
    """For `gym:ID` and `envpool:ID`, whose keywords no operator has looked at."""
    for text in _texts(options):
        if not _is_word(text) or os.path.lexists(text) or text == "human":
            raise InvalidRequest(
                f"a shared server takes only numbers and bare words as a gym: env's options, not "
                f"{text!r:.80}, which could reach a file, a module or its screen; serve the env "
                "with `--env NAME=module:factory`, or connect with no address"
            )


def open_names(spec: EnvSpec) -> list[str]:
    """From the metadata as it was at first, since a client may be able to set it later."""
    assert spec.traits
    names = values.unpack(spec.traits.description)["metadata"].get(OPEN_NAMES, [])
    return list(names) if isinstance(names, list | tuple) else [names]


def check_access(env: Any, name: str, sent: object, setting: bool) -> None:
    """For call, get_attr and set_attr, on a name that is not open."""
    if not name.isidentifier() or name.startswith("_") or name in _REFLECTIVE:
        fault = "only public attributes can be reached"
    elif any(True for _ in _texts(sent)):
        fault = "only numbers and arrays can be sent"
    elif setting and not _holds_numbers(env, name):
        fault = "only an attribute that already holds numbers, or None, can be set"
    else:
        return
    raise InvalidRequest(
        f"{name!r} is refused, since on a shared server {fault}; list the name in the env's "
        f'metadata["{OPEN_NAMES}"], or connect with no address'
    )


def _holds_numbers(env: Any, name: str) -> bool:
    try:
        return not any(True for _ in _texts(env.get_wrapper_attr(name)))
    except AttributeError:
        return False


def _is_word(text: object) -> bool:
    return isinstance(text, str) and _WORD.fullmatch(text) is not None


def _texts(value: object) -> Iterator[Any]:
    """Everything in it that is not a number, but for keys that are words."""
    pending = [value]
    while pending:
        part = pending.pop()
        if isinstance(part, dict):
            pending += [key for key in part if not _is_word(key)] + list(part.values())
        elif isinstance(part, list | tuple):
            pending += part
        elif isinstance(part, np.ndarray | np.generic):
            yield from () if part.dtype.kind in "biufc" else np.ravel(part).tolist()
        elif not isinstance(part, int | float | None):
            yield part
