"""One policy, or one for each seat -> one function from a batch to its actions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.actors import rows
from envserver.pool.batch import Batch
from envserver.pool.pool import Pool
from envserver.pool.spaces import map_arrays
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Space

Policy = Callable[[Batch], Any]
Policies = Policy | Sequence[Policy]


def split(decided: Any, space: Space) -> tuple[Any, Mapping[str, Any] | None]:
    """A policy returns its actions, or its actions and a dict of extras."""
    if type(decided) is not tuple or len(decided) != 2 or not isinstance(decided[1], Mapping):
        return decided, None
    is_pair = space.kind == "tuple" and len(space.parts) == 2
    if is_pair and space.parts[1].names and set(space.parts[1].names) == set(decided[1]):
        return decided, None  # Actions whose own second part is a Dict.
    return decided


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
    space = pool.plan.spec.action.stands_for or pool.plan.spec.action
    return policies[0] if pool.seats == 1 else functools.partial(_by_seat, list(policies), space)


def _by_seat(policies: list[Policy], space: Space, batch: Batch) -> Any:
    player = rows.on_host("player", batch.player)
    places, decided = [], []
    for seat, policy in enumerate(policies):
        if not len(own := np.flatnonzero(player == seat)):
            continue
        actions, given = split(policy(rows.cut_batch(batch, own)), space)
        # Two seats may share a policy that reuses its array.
        actions = rows.copy_actions(f"seat {seat}'s actions", actions, space, len(own))
        extras = {key: rows.on_host(key, each).copy() for key, each in (given or {}).items()}
        places.append(own)
        decided.append((actions, extras))
        wanted = {key: (len(own), *each.shape[1:]) for key, each in decided[0][1].items()}
        if wanted != {key: each.shape for key, each in extras.items()}:
            raise InvalidRequest(
                "every seat's policy must return the same extras, with a row for each env in its "
                "batch"
            )
    actions, extras = map_arrays(functools.partial(_merge, places), *decided)
    return (actions, extras) if extras else actions


def _merge(places: list[NDArray[np.intp]], *parts: NDArray[Any]) -> NDArray[Any]:
    merged = np.empty((sum(map(len, places)), *parts[0].shape[1:]), np.result_type(*parts))
    for own, part in zip(places, parts, strict=True):
        merged[own] = part
    return merged
