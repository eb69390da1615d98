"""A reset's arguments -> the `reset` and `seed` columns."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from envserver.pool.arguments import whole
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import EnvSpec

Seed = int | Sequence[int | None] | NDArray[np.integer] | None

KEEP, CARRY_ON, RESEED = 0, 1, 2  # es_reset_flag
_MAX_SEED = 2**63 - 1


def plan_reset(
    seed: Seed, num_envs: int, spec: EnvSpec
) -> tuple[NDArray[np.uint8], NDArray[np.uint64]]:
    """Each env's flag and seed.

    A Python env gets `seed + i`, as in Gymnasium. A C env gets a hash of both, so that runs with
    neighbouring seeds share no stream. A PufferLib env gets `seed * envs + i`, as it does there.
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
        offsets = np.arange(num_envs, dtype=np.uint64) // np.uint64(spec.row_multiple)
        if spec.resets_itself:
            seeds *= np.uint64(num_envs // spec.row_multiple)
    as_given = spec.python or spec.resets_itself
    return flags, seeds + offsets if as_given else _hash(_hash(seeds) + offsets)


def require_whole_envs(flags: NDArray[np.uint8], agents: int) -> None:
    """An env's agents can only be reset together."""
    kept = (flags == KEEP).reshape(-1, agents)
    if len(split := np.flatnonzero(kept.any(axis=1) != kept.all(axis=1))):
        first = split[0] * agents
        raise InvalidRequest(
            f"rows {first} to {first + agents - 1} are the agents of one env; reset all or none"
        )


def _hash(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """es_hash."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
