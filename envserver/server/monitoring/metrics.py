"""A server's status -> Prometheus metrics, on a port that the operator asked for."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from envserver.protocol import text
from envserver.protocol.access import Endpoint
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.status import Status
from envserver.server.gateway.supervisor import Supervisor
from envserver.server.settings import Settings

_log = logging.getLogger("envserver")

_Row = dict[str, Any]
_Figure = tuple[str, str, Callable[[_Row], float | None]]  # Names that end in _total are counters.

_SERVER: list[_Figure] = [
    ("uptime_seconds", "Since the server started.", lambda s: s["uptime_seconds"]),
    ("cores", "Cores that the server shares out.", lambda s: s["cores"]),
    ("memory_budget_bytes", "For all pools and replays.", lambda s: s["memory_budget"]),
    ("memory_used_bytes", "Of the budget.", lambda s: s["memory_used"]),
    ("pools", "Open pools.", lambda s: len(s["pools"])),
    ("gateway_restarts_total", "Gateways that died.", lambda s: s["gateway_restarts"]),
]
_POOL: list[_Figure] = [
    ("pool_envs", "Envs in the pool.", lambda p: p["num_envs"]),
    ("pool_steps_total", "Env steps taken.", lambda p: p["steps"]),
    ("pool_episodes_total", "Episodes finished.", lambda p: p["episodes"]),
    ("pool_mean_return", "Of the latest episodes.", lambda p: p["mean_return"]),
    ("pool_workers", "Living workers.", lambda p: sum(w["alive"] for w in p["workers"])),
    (
        "pool_cpu_cores",
        "Cores that its workers use.",
        lambda p: sum(w["cpu"] for w in p["workers"]),
    ),
    ("pool_shared_bytes", "Its shared memory.", lambda p: p["shared_bytes"]),
    ("pool_memory_bytes", "That and its workers' memory.", lambda p: p["memory_bytes"]),
    ("pool_restarts_total", "Workers that were replaced.", lambda p: p["restarts"]),
    ("pool_failed", "1 while it awaits a reset after a failure.", lambda p: bool(p["failure"])),
]
_REPLAY: list[_Figure] = [
    ("replay_rows", "Rows that it holds.", lambda r: r["size"]),
    ("replay_capacity_rows", "Rows that it has room for.", lambda r: r["capacity"]),
    ("replay_added_total", "Rows added.", lambda r: r["added"]),
    ("replay_sampled_total", "Rows sampled.", lambda r: r["sampled"]),
    ("replay_updated_total", "Priorities updated.", lambda r: r["updated"]),
    ("replay_dropped_updates_total", "For overwritten rows.", lambda r: r["dropped_updates"]),
    ("replay_evicted_total", "Rows dropped early, for lack of memory.", lambda r: r["evicted"]),
    ("replay_saved_timestamp_seconds", "When its last save began.", lambda r: r["saved_at"] or 0),
    ("replay_shared_bytes", "Its shared memory.", lambda r: r["shared_bytes"]),
    ("replay_restarts_total", "Of its process.", lambda r: r["restarts"]),
    ("replay_failed", "1 if its file could not be restored.", lambda r: bool(r["failure"])),
]


class _StatusCollector(Collector):
    """The HTTP server's threads call it, and it has the status read on the coordinator's loop."""

    def __init__(self, status: Callable[[], Status], gateway: Supervisor) -> None:
        self._status, self._gateway = status, gateway
        self._loop = asyncio.get_running_loop()

    async def _report(self) -> _Row:
        return {**msgspec.to_builtins(self._status()), "gateway_restarts": self._gateway.restarts}

    def collect(self) -> Iterator[Metric]:
        status = asyncio.run_coroutine_threadsafe(self._report(), self._loop).result(10)
        yield from _families(_SERVER, [], [status])
        yield from _families(_POOL, ["id", "env", "label"], status["pools"])
        yield from _families(_REPLAY, ["name"], status["replays"])


def _families(figures: list[_Figure], labels: list[str], rows: list[_Row]) -> Iterator[Metric]:
    for name, meaning, read in figures:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"envserver_{name}", meaning, labels=labels)
        for row in rows:
            if (value := read(row)) is not None:
                family.add_metric([text.plain(str(row[each] or "")) for each in labels], value)
        yield family


@contextlib.contextmanager
def serving(
    settings: Settings, status: Callable[[], Status], gateway: Supervisor
) -> Iterator[None]:
    host, port = settings.metrics_host, settings.metrics_port or 0
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status, gateway))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise InvalidRequest(
            f"cannot serve metrics on {host}:{port}: {error.strerror}; change --metrics-port"
        ) from None
    url = str(Endpoint(host, server.server_port)).replace("tcp", "http", 1)
    _log.info("metrics are at %s/metrics", url)
    with server:
        try:
            yield
        finally:
            server.shutdown()
