"""What a pool returns. shm/columns.py says which column fills each field."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class Ended(Struct, eq=False):
    """One row for each episode that the step ended."""

    env_ids: NDArray[np.int64]
    """Pool-wide and ascending."""
    rows: NDArray[np.int64]
    """The same envs, as rows of the batch."""
    obs: Any
    """The final observations; None for an env that hides them."""
    terminated: NDArray[np.bool_]
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    mask: Any
    mask_bits: Any
    player: Any = None
    """The seat whose view the final observation is."""
    info: Any = None
    game_over: Any = None
    """For an env whose games span episodes: False where the game, and so its counts, go on."""
    env_over: Any = None
    """Where rows are agents that may leave: False where others play on in the agent's env."""


class Batch(Struct, eq=False):
    """One step's results, for one buffer or for the whole pool. What does not apply is None."""

    buffer: int | None
    """What `send` takes to step these envs; None for the whole pool."""
    env_ids: NDArray[np.int64]
    ended: Ended
    obs: Any
    """An array, or a dict or tuple of them, with one row per env."""
    reward: Any
    """float32, with a last axis by seat where there are several."""
    terminated: Any
    truncated: Any
    mask: Any
    mask_bits: Any
    player: Any
    """The seat that moves next, whose view `obs` is."""
    restarted: Any
    """Under on_crash="restart": the envs whose episodes were lost with their worker."""
    exact_reward: Any
    """The rewards as float64, from an env that has them so."""
    info: Any = None
    alive: Any = None
    """Where rows are agents: those that are in play, and so use their next actions."""


class LastEpisodes(Struct, eq=False):
    """Each env's latest finished episode. With none yet, its return is NaN and its length 0."""

    finished: NDArray[np.bool_]
    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
