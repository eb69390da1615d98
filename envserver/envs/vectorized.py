"""How a user says that a function makes many envs at once."""

import functools
from collections.abc import Callable
from typing import Any

from envserver.protocol.errors import InvalidRequest


class Vectorized:
    """`function(count, **options)` makes a Gymnasium VectorEnv of `count` envs.

    A worker makes one for each of its runs of envs, and steps that in one call.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InvalidRequest(
                "Vectorized takes a function that makes a vector env, such as `lambda count: "
                f"gym.make_vec(ID, count)`, not {function!r:.60}"
            )
        self.function = function
        self.__name__ = "Vectorized"

    def __call__(self, /, **options: Any) -> "Vectorized":
        """As any env's factory, it is called with the pool's options."""
        return Vectorized(functools.partial(self.function, **options))
