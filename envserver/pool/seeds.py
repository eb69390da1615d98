"""A reset's arguments -> the `reset` and `seed` columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from envserver._native.runner import hash_seeds
from envserver.pool.arguments import whole
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import EnvSpec, Plan


class Shares(Struct):
    """A seed for each of some equal shares of a pool, which start as pools of their own would."""

    seeds: Sequence[int]


Seed = int | Sequence[int | None] | NDArray[np.integer] | Shares | None

KEEP, CARRY_ON, RESEED = 0, 1, 2  # es_reset_flag
_MAX_SEED = 2**63 - 1


def plan_reset(
    seed: Seed, num_envs: int, spec: EnvSpec
) -> tuple[NDArray[np.uint8], NDArray[np.uint64]]:
    """Each env's flag and seed.

    Hashed seeds keep runs with neighbouring seeds from sharing a stream. The other rules are
    Gymnasium's and PufferLib's.
    """
    if isinstance(seed, Shares):
        plans = [plan_reset(each, num_envs // len(seed.seeds), spec) for each in seed.seeds]
        return np.concatenate([p[0] for p in plans]), np.concatenate([p[1] for p in plans])
    flags, seeds = np.empty(num_envs, np.uint8), np.zeros(num_envs, np.uint64)
    flags.fill(CARRY_ON if seed is None else RESEED)
    if seed is None:
        return flags, seeds
    if is_listed(seed):
        given, seeds = read_list(seed, num_envs)
        flags[~given] = CARRY_ON
        if spec.seeding == "hashed":
            hash_seeds(seeds, 0)
        return flags, seeds
    seeds.fill(whole("seed", seed, 0, _MAX_SEED))
    if spec.seeding == "hashed":
        hash_seeds(seeds, spec.row_multiple)
        return flags, seeds
    if spec.seeding == "strided":
        seeds *= np.uint64(num_envs // spec.row_multiple)
    return flags, seeds + np.arange(num_envs, dtype=np.uint64) // np.uint64(spec.row_multiple)


def is_listed(seed: Seed) -> bool:
    """Whether it has an entry for each env."""
    return isinstance(seed, (list, tuple, range)) or (
        isinstance(seed, np.ndarray) and seed.ndim > 0
    )


def read_list(seeds: Any, num_envs: int) -> tuple[NDArray[np.bool_], NDArray[np.uint64]]:
    """Which envs have a seed, and each one's; 0 for the others."""
    if len(seeds) != num_envs:
        raise InvalidRequest(f"a list of seeds needs {num_envs}, one per env, not {len(seeds)}")
    if type(seeds) is np.ndarray and seeds.ndim == 1 and seeds.dtype.kind in "iu":
        for end in (seeds.min(), seeds.max()):
            whole("a seed", int(end), 0, _MAX_SEED)
        return np.ones(num_envs, bool), seeds.astype(np.uint64)
    numbers = [0 if each is None else whole("a seed", each, 0, _MAX_SEED) for each in seeds]
    return np.array([each is not None for each in seeds]), np.array(numbers, np.uint64)


def check_partial_reset(flags: NDArray[np.uint8], plan: Plan) -> None:
    """An env's agents can only be reset together, and so can some vector envs."""
    agents, allowed = plan.spec.row_multiple, plan.spec.partial_resets
    if allowed == "none" and KEEP in flags and flags.any():
        raise InvalidRequest(
            f"{plan.env} can only reset all of its envs at once; leave out `where` or `reset_mask`"
        )
    if allowed == "unseeded" and KEEP in flags and RESEED in flags:
        raise InvalidRequest(
            f"{plan.env} takes seeds only as it makes its envs; seed them all, or reset some "
            "with no seed"
        )
    if agents == 1:
        return
    kept = (flags == KEEP).reshape(-1, agents)
    if len(split := np.flatnonzero(kept.any(axis=1) != kept.all(axis=1))):
        first = split[0] * agents
        raise InvalidRequest(
            f"rows {first} to {first + agents - 1} are the agents of one env; reset all or none"
        )
