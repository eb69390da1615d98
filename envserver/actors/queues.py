"""Lets a loop stop while its callback is the `put` of a full queue."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from typing import Any

from envserver.actors.experience import Experience
from envserver.actors.gate import Gate

_POLL_SECONDS = 0.02


def unblocked_by_stop(
    callback: Callable[[Experience], object], gate: Gate
) -> Callable[[Experience], object]:
    """The queue's reader may be the thread that waits in stop(), so the last steps overfill it."""
    inbox = getattr(callback, "__self__", None)
    if not isinstance(inbox, queue.Queue) or callback != inbox.put:
        return callback

    def put(experience: Experience) -> None:
        while not gate.stopping:
            with contextlib.suppress(queue.Full):
                return inbox.put(experience, timeout=_POLL_SECONDS)
        while True:  # Another producer may take the extra place first.
            with contextlib.suppress(queue.Full), _one_free_place(inbox):
                return inbox.put(experience, block=False)

    return put


@contextlib.contextmanager
def _one_free_place(inbox: "queue.Queue[Any]") -> Iterator[None]:
    held = inbox.qsize()
    with inbox.mutex:
        extra = max(0, held + 1 - inbox.maxsize) if inbox.maxsize > 0 else 0
        inbox.maxsize += extra
    try:
        yield
    finally:
        with inbox.mutex:
            inbox.maxsize -= extra
