"""One policy, or one for each seat -> one function from a batch to its actions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.actors import rows
from envserver.pool.batch import Batch
from envserver.pool.pool import Pool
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
    return policies[0] if pool.seats == 1 else _by_seat(list(policies), pool.plan.spec.action)


def _by_seat(policies: list[Policy], action: Space) -> Policy:
    space = action.stands_for or action

    def act(batch: Batch) -> Any:
        player = rows.on_host("player", batch.player)
        places, chosen, extras = [], [], []
        for seat, policy in enumerate(policies):
            if not len(own := np.flatnonzero(player == seat)):
                continue
            actions, given = split(policy(rows.cut_batch(batch, own)), space)
            places.append(own)
            # Two seats may share a policy that reuses its array.
            chosen.append(_copied(f"seat {seat}'s actions", actions, space, len(own)))
            extras.append(
                {key: rows.on_host(key, each).copy() for key, each in (given or {}).items()}
            )
        wanted = {key: each.shape[1:] for key, each in extras[0].items()}
        for own, given in zip(places, extras, strict=True):
            if {key: (len(own), *rest) for key, rest in wanted.items()} != {
                key: each.shape for key, each in given.items()
            }:
                raise InvalidRequest(
                    "every seat's policy must return the same extras, with a row for each env in "
                    "its batch"
                )
        merged = {key: _merge(places, [each[key] for each in extras]) for key in wanted}
        return (_merge(places, chosen), merged) if merged else _merge(places, chosen)

    return act


def _copied(name: str, actions: Any, space: Space, count: int) -> Any:
    if space.parts:
        return rows.map_parts(functools.partial(_copied, count=count), name, actions, space)
    actions = rows.copy_actions(name, actions, space)
    if (shape := getattr(actions, "shape", ())) != (count, *space.shape):
        raise InvalidRequest(
            f"{name} must have shape {(count, *space.shape)}, a row for each in its batch, not "
            f"{shape}"
        )
    return actions


def _merge(places: list[NDArray[np.intp]], parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _merge(places, [part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(_merge(places, list(each)) for each in zip(*parts, strict=True))
    merged = np.empty((sum(map(len, places)), *parts[0].shape[1:]), np.result_type(*parts))
    for own, part in zip(places, parts, strict=True):
        merged[own] = part
    return merged
