"""The soak's Python envs."""

import os
import time
from pathlib import Path

import gymnasium

import envserver
from tests.oracles import Countdown

MOST_INDEX = 1 << 20
_CLOSE_SECONDS = 0.3  # A worker's envs take over a second together.

CARTPOLES = envserver.Vectorized(lambda count: gymnasium.make_vec("CartPole-v1", count, "sync"))


class SeededCountdown(Countdown):
    """A server makes every env alike, so this one takes its index from its seed.

    From its first step to the end of its slow close, it has a file in $UNCLOSED.
    """

    _file = None

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.index = seed % MOST_INDEX
        return super().reset()

    def step(self, action):
        if not self._file:
            self._file = Path(os.environ["UNCLOSED"], f"{os.getpid()}-{id(self)}")
            self._file.touch()
        return super().step(action)

    def close(self):
        if self._file:
            time.sleep(_CLOSE_SECONDS)
            self._file.unlink()
