"""One policy, or one for each seat -> one function from a batch to its actions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envserver.actors import rows
from envserver.pool.batch import Batch
from envserver.pool.pool import Pool
from envserver.protocol.errors import InvalidRequest

Policy = Callable[[Batch], Any]
Policies = Policy | Sequence[Policy]


def combine(pool: Pool, policies: Policies) -> Policy:
    if not isinstance(policies, Sequence) and callable(policies):
        return policies
    if not isinstance(policies, Sequence) or not all(map(callable, policies)):
        raise InvalidRequest(
            "policy must be a function from a batch to its actions, or a list with one for each "
            f"seat, not {policies!r:.60}"
        )
    if len(policies) != pool.seats:
        raise InvalidRequest(
            f"{pool.plan.env} takes one policy, or a list of {pool.seats}, one for each seat; "
            f"this list has {len(policies)}"
        )
    return policies[0] if pool.seats == 1 else _by_seat(list(policies), pool.plan.spec.action.shape)


def _by_seat(policies: list[Policy], shape: tuple[int, ...]) -> Policy:
    def act(batch: Batch) -> Any:
        player = rows.on_host("player", batch.player)
        places, chosen = [], []
        for seat, policy in enumerate(policies):
            if not len(own := np.flatnonzero(player == seat)):
                continue
            actions = rows.on_host(f"seat {seat}'s actions", policy(rows.cut_batch(batch, own)))
            if actions.shape != (len(own), *shape):
                raise InvalidRequest(
                    f"seat {seat}'s actions must have shape {(len(own), *shape)}, a row for each "
                    f"in its batch, not {actions.shape}"
                )
            places.append(own)
            chosen.append(actions.copy())  # Two seats may share a policy that reuses its array.
        merged = np.empty((len(player), *shape), np.result_type(*chosen))
        for own, actions in zip(places, chosen, strict=True):
            merged[own] = actions
        return merged

    return act
