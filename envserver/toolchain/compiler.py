"""C source files -> a shared library that a worker can load."""

import codecs
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from envserver._native import library
from envserver.protocol.errors import InvalidRequest
from envserver.toolchain import pufferlib

NATIVE_DIRECTORY = Path(library.__file__).parent

_FLAGS = (
    *("-O3", "-g", "-fPIC"),
    # No contraction into fused multiply-adds: every CPU must give the same bits.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    "-fvisibility=hidden",  # Else a function named like one of libc's would lose to that.
)
_OWN_FLAGS: Sequence[str] = ("-Wall", "-Werror=implicit-function-declaration")
_OWN_INCLUDE = f"-I{NATIVE_DIRECTORY / 'include'}"
# With the time of day in its text, a source would never have the same key twice.
_NO_CLOCK = ("-Wno-builtin-macro-redefined", '-D__TIME__="00:00:00"')
_LINK_FLAGS = ("-shared", "-Wl,--no-undefined", "-Wl,-Bsymbolic")


def build(
    source: Path, output: Path, flags: Sequence[str] = (), others: Sequence[Path] = ()
) -> str:
    """Compile and link an env, and return the compiler's warnings.

    `others` are more sources, objects or archives. `output` is replaced in one move, so a failure
    leaves it as it was, and workers that have it loaded carry on.
    """
    source, inputs = source.absolute(), [str(other.absolute()) for other in others]
    if output.suffix != ".so" or output.resolve() in [path.resolve() for path in (source, *others)]:
        raise InvalidRequest(f"the output must be a new or earlier-built .so file, not {output}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".build-") as directory:
            built = Path(directory, "env.so").absolute()
            if version := pufferlib.version_of(source, _read(source)):
                main, kind = built.with_suffix(".i"), pufferlib.FLAGS
                flags = pufferlib.search_flags(NATIVE_DIRECTORY, flags, inputs)
                main.write_bytes(expanded := _preprocess(source, flags))
                pufferlib.require_real_headers(expanded, [*inputs, *flags])
            else:
                main, kind, flags = source, _OWN_FLAGS, [_OWN_INCLUDE, *flags]
            arguments = [*kind, *_LINK_FLAGS, "-o", str(built), str(main), *inputs, *flags, "-lm"]
            warnings = _run(source, arguments, version).stderr
            with built.open("rb") as file:
                os.fsync(file.fileno())
            built.replace(output)
    except OSError as error:
        raise InvalidRequest(f"{output} could not be written: {error.strerror}") from None
    return warnings.decode(errors="replace")


def cached_library(source: Path) -> Path:
    """Build `source` unless the cache has it, as it now stands with all that it includes."""
    source = source.absolute()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "envserver").absolute()
    key = _key(source)
    while not (cached := cache / f"{key}.so").exists():
        draft = cache / f"draft-{os.urandom(8).hex()}.so"
        build(source, draft)
        before, key = key, _key(source)
        if before == key:
            draft.replace(cached)
        else:  # A file was edited meanwhile, so the draft could be of either version.
            draft.unlink()
    return cached


def library_at(path: Path) -> Path:
    """The library itself, or the one that is built from a source."""
    return path if path.suffix == ".so" else cached_library(path)


def default_name(source: Path) -> str:
    """PufferLib calls every env's source binding.c, in a directory that has the env's name."""
    return source.resolve().parent.name if source.stem == "binding" else source.stem


def imported_names(path: Path) -> set[str]:
    """The functions that a library takes from others."""
    try:
        listing = subprocess.run(["nm", "-D", "-u", path.absolute()], capture_output=True).stdout
    except FileNotFoundError:
        raise InvalidRequest("nm was not found; install binutils") from None
    return {word.partition("@")[0] for word in listing.decode(errors="replace").split()}


def _key(source: Path) -> str:
    version = _run(source, ["--version"]).stdout, platform.machine(), platform.libc_ver()
    settings = _compiler(), _FLAGS, _OWN_FLAGS, _LINK_FLAGS, pufferlib.FLAGS
    hosted = pufferlib.version_of(source, _read(source))
    flags = pufferlib.search_flags(NATIVE_DIRECTORY) if hosted else [_OWN_INCLUDE]
    contents = repr((version, settings)).encode() + _preprocess(source, flags)
    return hashlib.sha256(contents).hexdigest()[:32]


def _preprocess(source: Path, flags: Sequence[str]) -> bytes:
    text = _read(source)
    arguments = ["-E", "-fno-working-directory", *_NO_CLOCK, *flags]
    if not (version := pufferlib.version_of(source, text)):
        return _run(source, [*arguments, str(source)]).stdout
    with tempfile.TemporaryDirectory() as directory:
        # Deep enough that a relative include finds nothing beside the copy.
        copy = Path(directory, "a", "b", "c", "binding.c")
        copy.parent.mkdir(parents=True)
        copy.write_bytes(pufferlib.redirect(text, source, default_name(source), version))
        arguments += [*pufferlib.FLAGS, *pufferlib.own_flags(source, version), str(copy)]
        expanded = _run(source, arguments, version).stdout
        if learnt := pufferlib.learnt_flags(expanded, source, version):
            expanded = _run(source, [*arguments, *learnt], version).stdout
    return pufferlib.mark_restarts(
        expanded.replace(os.fsencode(copy), b"binding.c"), source, version
    )


def _read(source: Path) -> bytes:
    try:
        text = source.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"{source} could not be read: {error.strerror}") from None
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidRequest(f"{source} is in UTF-16, which C compilers misread; save it as UTF-8")
    return text.removeprefix(codecs.BOM_UTF8)


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "")) or ["cc"]


def _run(
    source: Path, arguments: Sequence[str], pufferlib_version: int | None = None
) -> "subprocess.CompletedProcess[bytes]":
    command = [*_compiler(), *_FLAGS, *arguments]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise InvalidRequest(
            f"{command[0]} could not be run ({error.strerror}); install a C compiler, or set $CC"
        ) from None
    if result.returncode:
        errors = result.stderr.decode(errors="replace").rstrip()
        if pufferlib_version:
            errors += "\n" + pufferlib.hint(pufferlib_version, errors)
        raise InvalidRequest(f"{source} did not compile:\n{errors}")
    return result
