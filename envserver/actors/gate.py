"""How other threads hold or end a loop."""

import threading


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
