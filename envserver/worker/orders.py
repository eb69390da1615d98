"""Carries out one order on a worker's envs."""

import math

from envserver._native.runner import EnvFailed, Runner
from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.messages import Answer, Order
from envserver.protocol.spec import EnvSpec
from envserver.worker.host import Host


def carry_out(order: Order, host: Host, runner: Runner) -> Answer:
    """A refusal by the env is an InvalidRequest, and the worker lives on."""
    ids, spec = order.ids or b"", host.spec
    try:
        match order.verb:
            case "pass":
                return Answer()
            case "get":
                return Answer(runner.get(ids, *_find_value(spec, order)))
            case "put":
                number, size = _find_value(spec, order)
                if len(order.data) != size * len(ids) // 8:
                    raise InvalidRequest(f"{order.name!r} takes {size} bytes for each env")
                runner.put(ids, number, order.data)
                return Answer()
            case "last_episodes":
                return Answer(runner.last_episodes(ids))
            case "render" if spec.render_shape:
                return Answer(runner.render(ids, math.prod(spec.render_shape) * 3))
            case "snapshot":
                return Answer(items=tuple(runner.save(ids)))
            case "restore":
                runner.load(ids, list(order.items))
                return Answer()
            case _:
                return host.carry_out(order, runner)
    except (EnvFailed, IndexError) as error:
        raise InvalidRequest(f"{order.verb} failed on {spec.name}: {error}") from None


def _find_value(spec: EnvSpec, order: Order) -> tuple[int, int]:
    if order.name not in spec.values:
        raise text.unknown("value", order.name, spec.values)
    value = spec.values[order.name]
    if not (value.writable if order.verb == "put" else value.readable):
        raise InvalidRequest(f"{spec.name} has no {order.verb} for {order.name!r}")
    return list(spec.values).index(order.name), value.space.nbytes
