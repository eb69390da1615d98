"""A C source file -> a shared library that a worker can load."""

import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from envserver._native import library
from envserver.protocol.errors import InvalidRequest

NATIVE_DIRECTORY = Path(library.__file__).parent

# No contraction into fused multiply-adds: every CPU must give the same bits.
_FLAGS = ("-O3", "-g", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")


def build(source: Path, output: Path, flags: Sequence[str] = ()) -> str:
    """Compile and link, and return the compiler's warnings."""
    return _run(source, "-shared", "-Wall", "-o", str(output), *flags, "-lm").decode(
        errors="replace"
    )


def cached_library(source: Path) -> Path:
    """Build `source` unless the cache has it, as it now stands with all that it includes."""
    digest = hashlib.sha256(_run(source, "-E")).hexdigest()[:24]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "envserver")
    cached = cache / f"{digest}.so"
    if not cached.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as directory:
            build(source, Path(directory, "env.so"))
            Path(directory, "env.so").replace(cached)
    return cached


def _run(source: Path, *arguments: str) -> bytes:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    include = f"-I{NATIVE_DIRECTORY / 'include'}"
    command = [*compiler, *_FLAGS, include, str(source.absolute()), *arguments]
    try:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except FileNotFoundError:
        raise InvalidRequest(
            f"{compiler[0]} was not found; install a C compiler, or set $CC"
        ) from None
    if result.returncode:
        raise InvalidRequest(f"{source} did not compile:\n{result.stdout.decode(errors='replace')}")
    return result.stdout
