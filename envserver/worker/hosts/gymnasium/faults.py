"""What to tell the trainer when a Python env goes wrong."""

import bdb
import traceback
from pathlib import Path

OLD_GYM = "an env written for the old Gym needs shimmy's GymV21CompatibilityV0"
NO_DEBUGGER = "a worker has no terminal; to debug an env, open it with workers=0, in the trainer"

_OURS = str(Path(__file__).parents[1])


class Fault(Exception):
    """The env did something that cannot be served. The text follows "env 3 ..." in a sentence."""


def explain(subject: str, error: BaseException) -> str:
    """A sentence about `subject`, with the traceback from the env's own code on."""
    if isinstance(error, Fault):
        message = f"{subject} {error}"
    else:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(_OURS):
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames)
        message = f"{subject} raised {type(error).__name__}:\n{''.join(lines).rstrip()}"
        if isinstance(error, bdb.BdbQuit):
            message += f"\nThe debugger quit. If it did so by itself: {NO_DEBUGGER}."
    return message.encode(errors="backslashreplace").decode().replace("\0", "\\0")
