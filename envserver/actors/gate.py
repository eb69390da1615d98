"""How other threads hold or end a loop."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

_POLL_SECONDS = 0.02


class Gate:
    """The loop is inside while it may call the policy or use the pool.

    It reads `attention` without the lock, and so pays one attribute a turn while left alone.
    """

    def __init__(self) -> None:
        self.attention = False  # Paused or stopping.
        self.stopping = False
        self.pauses: list[threading.Thread] = []  # The thread behind each, oldest first.
        self.runner: threading.Thread | None = None
        self._inside = False
        self._changed = threading.Condition()

    def enter(self) -> None:
        """For the loop: come in, once it is not paused."""
        with self._changed:
            self._changed.wait_for(lambda: not self.pauses or self.stopping)
            self._inside = True

    def leave(self) -> None:
        """For the loop."""
        with self._changed:
            self._inside = False
            self._changed.notify_all()

    def pause(self) -> None:
        with self._changed:
            self.pauses.append(thread := threading.current_thread())
            self.attention = True
            try:
                if thread is not self.runner:
                    self._changed.wait_for(lambda: not self._inside or not self.pauses)
            except BaseException:  # Ctrl-C. The caller has no pause, and will not lift one.
                self.resume()
                raise

    def resume(self) -> None:
        with self._changed:
            thread = threading.current_thread()
            if self.pauses:
                self.pauses.remove(thread if thread in self.pauses else self.pauses[0])
            self.attention = self.stopping or bool(self.pauses)
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self.stopping = self.attention = True
            self._changed.notify_all()

    def unblocking(self, callback: Callable[[Any], object]) -> Callable[[Any], object]:
        """The same callback, except that a full queue's `put` cannot keep the loop from ending."""
        inbox = getattr(callback, "__self__", None)
        if isinstance(inbox, queue.Queue) and callback == inbox.put:
            return functools.partial(self._put, inbox)
        return callback

    def _put(self, inbox: queue.Queue[Any], item: object) -> None:
        """The queue's reader may be the thread that waits in stop(), so last steps overfill it."""
        while not self.stopping:
            with contextlib.suppress(queue.Full):
                return inbox.put(item, timeout=_POLL_SECONDS)
        while True:  # Another producer may take the extra place first.
            held = inbox.qsize()
            with inbox.mutex:
                extra = max(0, held + 1 - inbox.maxsize) if inbox.maxsize > 0 else 0
                inbox.maxsize += extra
            try:
                with contextlib.suppress(queue.Full):
                    return inbox.put(item, block=False)
            finally:
                with inbox.mutex:
                    inbox.maxsize -= extra
