"""The soak's Python env."""

from tests.oracles import Countdown

MOST_INDEX = 1 << 20


class SeededCountdown(Countdown):
    """A server makes every env alike, so this one takes its index from its seed."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.index = seed % MOST_INDEX
        return super().reset()
