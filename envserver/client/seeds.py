"""A reset's arguments -> the `reset` and `seed` columns."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from envserver.client.arguments import whole
from envserver.protocol.errors import InvalidRequest

Seed = int | Sequence[int | None] | NDArray[np.integer] | None

KEEP, CARRY_ON, RESEED = 0, 1, 2  # es_reset_flag
_MAX_SEED = 2**63 - 1


def plan_reset(
    seed: Seed, num_envs: int, python: bool
) -> tuple[NDArray[np.uint8], NDArray[np.uint64]]:
    """Each env's flag and seed.

    A Python env gets `seed + i`, as in Gymnasium. A C env gets a hash of both, so that runs with
    neighbouring seeds share no stream.
    """
    flags = np.full(num_envs, CARRY_ON if seed is None else RESEED, np.uint8)
    seeds, offsets = np.zeros(num_envs, np.uint64), np.zeros(num_envs, np.uint64)
    if isinstance(seed, list | tuple | range) or (isinstance(seed, np.ndarray) and seed.ndim):
        if len(seed) != num_envs:
            raise InvalidRequest(f"a list of seeds needs {num_envs}, one per env, not {len(seed)}")
        flags[:] = [CARRY_ON if each is None else RESEED for each in seed]
        seeds[:] = [0 if each is None else whole("a seed", each, 0, _MAX_SEED) for each in seed]
    elif seed is not None:
        seeds[:] = whole("seed", seed, 0, _MAX_SEED)
        offsets = np.arange(num_envs, dtype=np.uint64)
    return flags, seeds + offsets if python else _hash(_hash(seeds) + offsets)


def _hash(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """es_hash."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
