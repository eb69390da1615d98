"""The state directory's lock, and the files that lie beside a replay's own."""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from envserver.protocol.errors import InvalidRequest, ServerUnavailable

SUFFIX = ".replay"


def lock_directory(state_dir: Path) -> BinaryIO:
    """Keep other servers out of `state_dir` until the returned file is closed."""
    with contextlib.ExitStack() as stack:
        try:
            state_dir.mkdir(0o700, parents=True, exist_ok=True)
            (state_dir / "replays").mkdir(0o700, exist_ok=True)
            lock = stack.enter_context((state_dir / "replays" / ".lock").open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ServerUnavailable(
                f"another server is using the state directory {state_dir}; stop it, or choose "
                "another directory"
            ) from None
        except OSError as error:
            raise InvalidRequest(
                f"cannot use {state_dir} as the state directory: {error}; choose another"
            ) from None
        stack.pop_all()
    return lock


def running_mark(path: Path) -> Path:
    """It exists while ids may have been given out that the file does not know of."""
    return path.with_name(f".{path.name}.running")


def draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def sync_directory(path: Path) -> None:
    """Make the creation, renaming or removal of `path` outlast a power cut."""
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def remove_leftovers(replays: Path) -> None:
    """What a killed server left: drafts, and the marks of replays that it never saved."""
    marks = replays.glob(f".*{SUFFIX}.running")
    orphans = [mark for mark in marks if not os.path.lexists(mark.with_name(mark.stem[1:]))]
    for each in [*replays.glob(f".*{SUFFIX}.draft"), *orphans]:
        with contextlib.suppress(OSError):
            each.unlink()
