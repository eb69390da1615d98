"""Pieces of messages for people."""

import difflib
from collections.abc import Iterable

from envserver.protocol.errors import InvalidRequest

_LISTED = 20


def unknown(kind: str, name: object, known: Iterable[str], remedy: str = "") -> InvalidRequest:
    """The error for a name that does not exist, with the nearest one that does."""
    by_folded = {each.casefold(): each for each in known}
    nearest = difflib.get_close_matches(str(name)[:200].casefold(), by_folded, n=1)
    if nearest:
        hint = f"did you mean {by_folded[nearest[0]]!r}?"
    elif by_folded:
        more = ", ..." if len(by_folded) > _LISTED else "."
        hint = "choose from " + ", ".join(list(by_folded.values())[:_LISTED]) + more
    else:
        hint = "there are none."
    return InvalidRequest(f"unknown {kind} {name!r:.200}; {hint} {remedy}".rstrip())


def plain(text: str, keep: str = "") -> str:
    """Escape what a terminal or a log would act on, except the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def size(count: float) -> str:
    """A number of bytes, in a unit that suits it."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"
