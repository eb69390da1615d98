"""What a PufferLib env needs on its way to the compiler. Its files stay as they are."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from envserver.protocol.errors import InvalidRequest

FLAGS: Sequence[str] = (
    *("-D_GNU_SOURCE", "-DNDEBUG", "-fwrapv", "-fno-plt"),  # As PufferLib, but for the last.
    # Drawing code calls raylib, which is neither declared in full nor linked: it is dropped.
    *("-std=gnu17", "-w", "-Wno-implicit-function-declaration", "-Wno-int-conversion"),
    *("-Wno-incompatible-pointer-types", "-ffunction-sections", "-fdata-sections"),
    "-Wl,--gc-sections",
)
LINK_HINT = (
    "If those are raylib's, the env uses it for more than drawing. Give the real one: "
    "envserver build binding.c RAYLIB/lib/libraylib.a -I RAYLIB/include"
)

_HOST_INCLUDE = re.compile(
    rb'^[ \t]*#[ \t]*include[ \t]*["<](?:[^">\n]*/)?(env_binding|vecenv)\.h[">]', re.MULTILINE
)
_STAND_IN = re.compile(rb'^# \d+ ".*/stand_ins/(raylib|raymath|rlgl)\.h"', re.MULTILINE)
_REAL_RAYLIB = re.compile(r"-l:?(lib)?raylib\b|(^|/)libraylib[^/]*\.(a|so)[.\d]*$")
_RESET_OPENING = re.compile(rb"\bc_reset\s*\([^(){};]*\)\s*(?:^#.*\s*)*\{", re.MULTILINE)


def is_binding(text: bytes) -> bool:
    return bool(_HOST_INCLUDE.search(text))


def redirect(text: bytes, source: Path, name: str) -> bytes:
    """Have a binding include our host header, even where PufferLib's own lies beside it."""
    opening = b"#define ES_PUFFER_NAME %s\n#line 1 %s\n" % (_quoted(name), _quoted(str(source)))
    return b"#include <es_min_max.h>\n" + opening + _HOST_INCLUDE.sub(rb"#include <\1.h>", text)


def mark_restarts(expanded: bytes, source: Path) -> bytes:
    """Have c_reset tell the host, since an env may call it without setting its terminal."""
    marked, count = _RESET_OPENING.subn(
        rb"\g<0> { extern _Bool es_puffer_restarted; es_puffer_restarted = 1; }", expanded
    )
    if not count:
        raise InvalidRequest(f"{source} must define c_reset, itself or in a file that it includes")
    return marked


def search_flags(native: Path, flags: Sequence[str] = (), inputs: Sequence[str] = ()) -> list[str]:
    """Our host headers come before PufferLib's own, and the stand-ins after the user's raylib.

    The system's raylib comes before them only if it is linked.
    """
    option = "-idirafter" if any(map(_REAL_RAYLIB.search, [*flags, *inputs])) else "-I"
    return [f"-I{native / 'pufferlib'}", *flags, option, str(native / "pufferlib" / "stand_ins")]


def require_real_headers(expanded: bytes, inputs: Sequence[str]) -> None:
    """The stand-ins have no prototypes, so raylib would get doubles where it reads floats."""
    if (found := _STAND_IN.search(expanded)) and any(map(_REAL_RAYLIB.search, inputs)):
        raise InvalidRequest(
            f"raylib is linked, so its own {found[1].decode()}.h is needed too; add -I with that "
            "header's directory"
        )


def _quoted(text: str) -> bytes:
    escaped = re.sub(rb"[^\w/. -]", lambda found: b"\\%03o" % found[0][0], os.fsencode(text))
    return b'"%s"' % escaped
