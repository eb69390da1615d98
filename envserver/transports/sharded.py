"""Several servers that act as one: each takes a run of every buffer, in proportion to its cores."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NoReturn, TypeVar

import msgspec
from msgspec.structs import replace

from envserver.pool.transport import Backend
from envserver.protocol import messages as m
from envserver.protocol import planning
from envserver.protocol.errors import EnvServerError, InvalidRequest
from envserver.protocol.spec import Plan
from envserver.protocol.status import Status
from envserver.transports.local import LocalBackend
from envserver.transports.mirror import MirrorTransport
from envserver.transports.remote.backend import RemoteBackend
from envserver.transports.sessions import LocalSession, Session

Server = LocalBackend | RemoteBackend
_Result = TypeVar("_Result")

_ADDED_UP = ("cores", "memory_budget", "memory_used")


class ShardedBackend(Backend):
    def __init__(self, servers: Sequence[Server]) -> None:
        self._servers = servers
        self.address = ",".join(server.address for server in servers)

    def open(self, request: m.Open) -> MirrorTransport:
        if request.replay:
            self.replay_channel()
        cores = [status.cores for status in self._ask_each(m.GetStatus(), Status)]
        try:
            return self._open(request, cores, 1)
        except InvalidRequest as error:
            # An env of several agents has a row for each. Only a server that loaded it can tell.
            if (unit := error.row_multiple) == 1 or request.num_envs % unit:
                raise
            return self._open(request, cores, unit)

    def ask(self, request: m.GetStatus | m.ListEnvs) -> m.Reply:
        if isinstance(request, m.ListEnvs):
            first, *others = (each.names for each in self._ask_each(request, m.Envs))
            return m.Envs(tuple(name for name in first if all(name in each for each in others)))
        reports = [msgspec.structs.asdict(each) for each in self._ask_each(request, Status)]
        for server, report in zip(self._servers, reports, strict=True):
            for each in (*report["pools"], *report["replays"]):
                each.server = server.address
        merged = reports[0]
        for report, name in itertools.product(reports[1:], merged):
            if name in _ADDED_UP or isinstance(merged[name], list):
                merged[name] += report[name]
        return Status(**merged)

    def replay_channel(self) -> NoReturn:
        raise InvalidRequest(
            "a replay lives on one server and cannot span several; connect to one address to use "
            "it, or keep a replay on each server through a client of its own"
        )

    def _ask_each(self, request: m.GetStatus | m.ListEnvs, kind: type[_Result]) -> list[_Result]:
        asked = side_by_side([partial(server.ask, request) for server in self._servers])
        return [m.expect(each.result(), kind) for each in asked]

    def _open(self, request: m.Open, cores: list[int], unit: int) -> MirrorTransport:
        shares = [
            (server, share)
            for server, share in zip(self._servers, split(request, cores, unit), strict=True)
            if share
        ]
        leases: list[tuple[Session, Plan]] = []
        asked = side_by_side([partial(_lease, *each) for each in shares])
        try:
            leases = [each.result() for each in asked if not each.exception()]
            sessions, plans = zip(*[each.result() for each in asked], strict=True)
            for session, plan in leases:
                if m.encode(plan.spec) != m.encode(plans[0].spec):
                    raise InvalidRequest(
                        f"{request.env} differs between {sessions[0].address} and "
                        f"{session.address}; serve the same version of it on both"
                    )
            return MirrorTransport(sessions, plans)
        except BaseException:
            asked.clear()  # The error's traceback holds this frame, and would keep segments mapped.
            while leases:
                leases.pop()[0].close()
            raise


def side_by_side(works: Sequence[Callable[[], _Result]]) -> list[Future[_Result]]:
    """Start each on a thread of its own."""
    threads = ThreadPoolExecutor(len(works))
    try:
        return [threads.submit(work) for work in works]
    finally:
        threads.shutdown(wait=False)


def split(request: m.Open, cores: Sequence[int], unit: int) -> Iterator[m.Open | None]:
    """Each server's request, or None if it gets no env. Buffers are as one server would make them.

    An env is `unit` rows. Each buffer is shared by what the servers are still owed of the whole.
    """
    whole = planning.split_buffers(request, request.workers or sum(cores), unit)
    unit = whole.sizes[0] if request.batch_size else unit  # A small buffer stays in one piece.
    owed, counts = _apportion(request.num_envs // unit, cores), []
    for size in whole.sizes:
        counts.append(_apportion(size // unit, owed))
        owed = [left - taken for left, taken in zip(owed, counts[-1], strict=True)]
    totals = [sum(column) for column in zip(*counts, strict=True)]
    workers = _apportion(request.workers or 0, totals)
    for server, total in enumerate(totals):
        shard = m.Shard(
            tuple(row[server] * unit for row in counts),
            tuple(whole.first_ids[b] + sum(row[:server]) * unit for b, row in enumerate(counts)),
            request.num_envs,
        )
        share = replace(
            request,
            num_envs=total * unit,
            workers=request.workers and max(workers[server], 1),
            shard=shard,
        )
        yield share if total else None


def _apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Whole shares that add up to `total`, by largest remainder."""
    shares, remainders = zip(*(divmod(total * each, sum(weights)) for each in weights), strict=True)
    favoured = sorted(range(len(weights)), key=lambda each: -remainders[each])[
        : total - sum(shares)
    ]
    return [share + (each in favoured) for each, share in enumerate(shares)]


def _lease(server: Server, request: m.Open) -> tuple[Session, Plan]:
    try:
        if isinstance(server, RemoteBackend):
            return server.lease(request)
        transport = server.open(request)
        return LocalSession(transport, server.address), transport.layout.plan
    except EnvServerError as error:
        if server.address not in str(error):
            error.args = (f"on {server.address}: {error}",)
        raise
