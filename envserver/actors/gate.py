"""How other threads hold or end a loop."""

import threading


class Gate:
    """The loop is inside while it may call the policy or use the pool.

    It reads `attention` without the lock, and so pays one attribute a turn while left alone.
    """

    def __init__(self) -> None:
        self.attention = False  # Paused or stopping.
        self.stopping = False
        self.pauser: threading.Thread | None = None
        self.runner: threading.Thread | None = None
        self._inside = False
        self._changed = threading.Condition()

    def enter(self) -> None:
        """For the loop: come in, once it is not paused."""
        with self._changed:
            self._changed.wait_for(lambda: self.pauser is None or self.stopping)
            self._inside = True

    def leave(self) -> None:
        """For the loop."""
        with self._changed:
            self._inside = False
            self._changed.notify_all()

    def pause(self) -> None:
        with self._changed:
            self.pauser, self.attention = threading.current_thread(), True
            if self.pauser is not self.runner:
                self._changed.wait_for(lambda: not self._inside or self.pauser is None)

    def resume(self) -> None:
        with self._changed:
            self.pauser, self.attention = None, self.stopping
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self.stopping = self.attention = True
            self._changed.notify_all()
