"""Time limits on waits."""

import time

SLICE_NS = 50_000_000  # A wait looks up this often, for signals and deaths.


class Timeout:
    """A time limit that does not run while this process is suspended."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._looked_at = time.monotonic()

    def is_spent(self) -> bool:
        """Call it after each slice of a wait."""
        before, self._looked_at = self._looked_at, time.monotonic()
        self._left -= min(self._looked_at - before, 1.0)
        return self._left <= 0
