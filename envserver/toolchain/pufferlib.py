"""What a PufferLib env needs on its way to the compiler. Its files stay as they are."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from envserver.protocol.errors import InvalidRequest
from envserver.toolchain import pufferlib_ini

FLAGS: Sequence[str] = (
    *("-D_GNU_SOURCE", "-DNDEBUG", "-fwrapv", "-fno-plt"),  # As PufferLib, but for the last.
    # Drawing code calls raylib, which is neither declared in full nor linked: it is dropped.
    *("-std=gnu17", "-w", "-Wno-implicit-function-declaration", "-Wno-int-conversion"),
    *("-Wno-incompatible-pointer-types", "-ffunction-sections", "-fdata-sections"),
    "-Wl,--gc-sections",
)
_LINK_HINT = (
    "If those are raylib's, the env uses it for more than drawing. Give the real one: "
    "envserver build FILE RAYLIB/lib/libraylib.a -I RAYLIB/include"
)

_HOSTED = "envserver hosts the CPU envs of PufferLib 3.0, 4.0 and 5.0"

_HOST_INCLUDE = re.compile(
    rb'^[ \t]*#[ \t]*include[ \t]*["<](?:[^">\n]*/)?(env_binding|vecenv|pufferenv)\.h[">]',
    re.MULTILINE,
)
_STAND_IN = re.compile(rb'^# \d+ ".*/stand_ins/(raylib|raymath|rlgl)\.h"', re.MULTILINE)
_REAL_RAYLIB = re.compile(r"-l:?(lib)?raylib\b|(^|/)libraylib[^/]*\.(a|so)[.\d]*$")
_OPENING = rb"\b%s\s*\([^(){};]*\)\s*(?:^#.*\s*)*\{"
_EARLY_4 = re.compile(rb"#\s*include.*static_envbinding|\bmy_vec_init\s*\([^,()]*,\s*Dict\b")
_ON_GPU = re.compile(rb"^\s*#\s*define\s+PUF_BACKEND\s+PUF_GPU", re.MULTILINE)
# What the host headers need to know of an env's code, and C gives them no way to ask.
_SIGNS = {
    "-DES_PUFFER_HAS_RNG": re.compile(rb"(->|\.)\s*rng\b|\brng\s*;"),
    "-DES_PUFFER_USES_MASK": re.compile(
        rb"(->|\.)\s*action_mask\b(?!\s*=[\s(]*(void\s*\*\s*\))?\s*0[\s)]*;)"
    ),
}


def version_of(source: Path, text: bytes) -> int | None:
    """The version of PufferLib that a source is written for, if any. Some are refused."""
    host = _HOST_INCLUDE.search(text)
    if source.suffix == ".cu" or _ON_GPU.search(text):
        raise _unsupported(source, "a GPU env of PufferLib 5.0")
    if source.suffix == ".pyx":
        raise _unsupported(source, "a Cython env of PufferLib 2.0 or earlier")
    if _EARLY_4.search(text):
        raise _unsupported(source, "for a pre-release of PufferLib 4.0")
    if not host or host[1] == b"pufferenv":
        return 5 if host or source.suffix == ".h" else None
    # The first bindings for 4.0 kept the name of 3.0's header.
    return 4 if host[1] == b"vecenv" or re.search(rb"my_init\s*\([^()]*\bDict\b", text) else 3


def hint(version: int, errors: str = "") -> str:
    """What to add to the compiler's errors."""
    if "undefined reference" in errors:
        return _LINK_HINT
    return f"It was taken for an env of PufferLib {version}.0; {_HOSTED}."


def redirect(text: bytes, source: Path, name: str, version: int) -> bytes:
    """Have an env include our host header, even where PufferLib's own lies beside it."""
    opening = b"#include <es_min_max.h>\n#define ES_PUFFER_NAME %s\n" % _quoted(name)
    header = {3: b"env_binding", 4: b"vecenv", 5: b"pufferenv"}[version]
    text = b"#line 1 %s\n" % _quoted(str(source)) + _HOST_INCLUDE.sub(
        b"#include <%s.h>" % header, text
    )
    if version < 5:
        return opening + text
    opening += b"#undef NDEBUG\n#define PUFFER_ENV_NAME ES_PUFFER_NAME\n"  # As 5.0 builds them.
    defaults = b"#define ES_PUFFER_DEFAULTS %s\n" % _quoted(pufferlib_ini.defaults(source))
    return opening + defaults + text + b"\n\n#include <es_agents.h>\n"


def own_flags(source: Path, version: int) -> list[str]:
    """Where the env finds its other files. In a checkout, 5.0 searches more of it."""
    flags, root = ["-iquote", str(source.parent)], source.parent.parent.parent
    if version == 5 and source.parent.parent.name == "ocean":
        for directory in (source.parent, root, root / "src", root / "vendor"):
            flags += ["-idirafter", str(directory)]
    return flags


def learnt_flags(expanded: bytes, source: Path, version: int) -> list[str]:
    """The macros to preprocess the env with once more."""
    code = re.sub(rb"(?m)^#.*", b"", expanded)
    if version == 5:
        _require_release_5(code, source)
    return [flag for flag, sign in _SIGNS.items() if version > 3 and sign.search(code)]


def mark_restarts(expanded: bytes, source: Path, version: int) -> bytes:
    """Have the env's reset tell the host, since a step may call it without setting its terminal."""
    name = "puf_reset" if version == 5 else "c_reset"
    marked, count = re.subn(
        _OPENING % (b"(?:puf|c)_reset" if version == 5 else b"c_reset"),
        rb"\g<0> { extern _Bool es_puffer_restarted; es_puffer_restarted = 1; }",
        expanded,
        flags=re.MULTILINE,
    )
    if not count:
        raise InvalidRequest(
            f"{source} must define {name}, itself or in a file that it includes. " + hint(version)
        )
    return marked


def search_flags(native: Path, flags: Sequence[str] = (), inputs: Sequence[str] = ()) -> list[str]:
    """Our host headers come before PufferLib's own, and the stand-ins after the user's raylib.

    The system's raylib comes before them only if it is linked.
    """
    option = "-idirafter" if any(map(_REAL_RAYLIB.search, [*flags, *inputs])) else "-I"
    if not all(map(_REAL_RAYLIB.search, inputs)):  # Code that is not seen may write the masks.
        flags = [*flags, "-DES_PUFFER_USES_MASK"]
    return [f"-I{native / 'pufferlib'}", *flags, option, str(native / "pufferlib" / "stand_ins")]


def require_real_headers(expanded: bytes, inputs: Sequence[str]) -> None:
    """The stand-ins have no prototypes, so raylib would get doubles where it reads floats."""
    if (found := _STAND_IN.search(expanded)) and any(map(_REAL_RAYLIB.search, inputs)):
        raise InvalidRequest(
            f"raylib is linked, so its own {found[1].decode()}.h is needed too; add -I with that "
            "header's directory"
        )


def _require_release_5(code: bytes, source: Path) -> None:
    before, included, _ = code.partition(b"typedef struct Agent {\n    obs_t *observations;")
    if included and not re.search(rb"\bobs_t\s*;", before):
        raise _unsupported(
            source, "for a pre-release of PufferLib 5.0, with obs_t after pufferenv.h"
        )
    if included:
        return
    if source.with_name("binding.c").is_file():
        raise InvalidRequest(f"{source} is part of a PufferLib 3.0 or 4.0 env; give its binding.c")
    if any(source.parent.glob("*.pyx")):
        raise _unsupported(source, "part of a Cython env of PufferLib 2.0 or earlier")
    if source.with_name("binding.h").is_file():
        raise _unsupported(source, "for a pre-release of PufferLib 4.0")
    raise InvalidRequest(
        f"{source} does not include pufferenv.h, so it is no PufferLib 5.0 env; give any other env "
        "as a .c file"
    )


def _unsupported(source: Path, what: str) -> InvalidRequest:
    return InvalidRequest(f"{source} is {what}; {_HOSTED}")


def _quoted(text: str) -> bytes:
    escaped = re.sub(rb"[^\w/. -]", lambda found: b"\\%03o" % found[0][0], os.fsencode(text))
    return b'"%s"' % escaped
