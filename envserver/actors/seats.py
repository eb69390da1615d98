"""One policy, or one for each seat -> one function from a batch to its actions."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.actors import rows
from envserver.actors.endings import UnseenEndings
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
    return policies[0] if pool.seats == 1 else _BySeat(pool, list(policies))


class _BySeat:
    """Calls each seat's policy on its own rows, and shows it its endings as the pool would.

    A function that plays several seats is shown each ending once.
    """

    def __init__(self, pool: Pool, policies: list[Policy]) -> None:
        self._policies = policies
        self._space = pool.plan.spec.action.stands_for or pool.plan.spec.action
        # Each lookup of a method makes a new object, which equals the others.
        keys = [each if inspect.ismethod(each) else id(each) for each in policies]
        self._first_seats = [keys.index(key) for key in keys]  # Of each seat's policy.
        self._has_fillers = pool.plan.autoreset == "next_step"
        waiting = () if self._has_fillers else set(self._first_seats)
        self._unseen = {seat: UnseenEndings(pool.num_envs) for seat in waiting}

    def __call__(self, batch: Batch) -> Any:
        places, decided = [], []
        for seat, own, part in self._batches(batch):
            actions, given = split(self._policies[seat](part), self._space)
            # Two seats may share a policy that reuses its array.
            actions = rows.copy_actions(f"seat {seat}'s actions", actions, self._space, len(own))
            extras = {key: rows.on_host(key, each).copy() for key, each in (given or {}).items()}
            places.append(own)
            decided.append((actions, extras))
            wanted = {key: (len(own), *each.shape[1:]) for key, each in decided[0][1].items()}
            if wanted != {key: each.shape for key, each in extras.items()}:
                raise InvalidRequest(
                    "every seat's policy must return the same extras, with a row for each env in "
                    "its batch"
                )
        merge = functools.partial(_merge, len(batch.env_ids), places)
        actions, extras = map_arrays(merge, *decided)
        return (actions, extras) if extras else actions

    def _batches(self, batch: Batch) -> Iterator[tuple[int, NDArray[np.intp], Batch]]:
        """Each seat that has rows, those rows, and a batch of them."""
        player, finished = rows.on_host("player", batch.player), rows.finished(batch)
        for unseen in self._unseen.values():
            unseen.keep(batch, finished)
        for seat, first in enumerate(self._first_seats):
            shown = player == seat
            if self._has_fillers and seat == first:  # No seat moves there, so all may see the end.
                shown |= finished & (np.take(self._first_seats, player) != seat)
            if not len(own := np.flatnonzero(shown)):
                continue
            if self._has_fillers:
                yield seat, own, rows.cut_batch(batch, own, rows.cut_ended(batch.ended, own))
            else:
                yield seat, own, self._unseen[first].cut(batch, own)


def _merge(count: int, places: list[NDArray[np.intp]], *parts: NDArray[Any]) -> NDArray[Any]:
    """Only a filler's row is in several parts, and the pool ignores it."""
    merged = np.empty((count, *parts[0].shape[1:]), np.result_type(*parts))
    for own, part in zip(places, parts, strict=True):
        merged[own] = part
    return merged
