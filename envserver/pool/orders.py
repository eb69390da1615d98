"""One order -> a share of it for each slot -> one answer."""

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from envserver.pool.transport import Transport
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.messages import Answer, Order
from envserver.shm.layout import Layout


def perform(link: Transport, order: Order) -> Answer:
    """The answer's `data` and `items` are in the order of the ids."""
    slots = link.layout.plan.slots
    if order.ids is None:
        answers = link.order([order] * slots)
        return Answer(payloads=tuple(each for answer in answers for each in answer.payloads))
    count = len(order.ids) // 8
    if len(order.ids) % 8 or len(order.items) not in (0, count) or len(order.data) % (count or 1):
        raise InvalidRequest("an order needs int64 ids, and an equal share of its data for each")
    if not count:
        return Answer()
    ids = np.frombuffer(order.ids, np.int64)
    owners = _owners(link.layout, ids)
    shares = [np.flatnonzero(owners == slot) for slot in range(slots)]
    answers = link.order([_share(order, ids, places) for places in shares])
    back = np.argsort(np.concatenate(shares))
    data = np.frombuffer(b"".join(answer.data for answer in answers), np.uint8)
    items = [item for answer in answers for item in answer.items]
    return Answer(
        data.reshape(count, len(data) // count)[back].tobytes(),
        tuple(items[place] for place in back.tolist()) if items else (),
        tuple(each for answer in answers for each in answer.payloads),
    )


def _share(order: Order, ids: NDArray[np.int64], places: NDArray[np.intp]) -> Order:
    if not len(places):
        return Order("pass")
    data = np.frombuffer(order.data, np.uint8).reshape(len(ids), len(order.data) // len(ids))
    items = tuple(order.items[place] for place in places.tolist()) if order.items else ()
    return replace(order, ids=ids[places].tobytes(), data=data[places].tobytes(), items=items)


def _owners(layout: Layout, ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """The slot of each id."""
    spans = sorted(
        (run.index, run.index + run.count, slot)
        for runs in layout.runs
        for slot, run in enumerate(runs)
        if run.count
    )
    starts, stops, slots = np.array(spans, np.int64).T
    found = np.searchsorted(starts, ids, side="right") - 1
    if (strays := ids[(found < 0) | (ids >= stops[found])]).size:
        raise InvalidRequest(f"env {strays[0]} is not in this pool")
    owners: NDArray[np.int64] = slots[found]
    return owners
