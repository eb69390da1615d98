"""A server on another machine, or in another container: pools over TCP."""

import contextlib
from collections.abc import Sequence

from envserver.pool.transport import Backend, Frame
from envserver.protocol import messages as m
from envserver.protocol import wire
from envserver.protocol.access import AccessKey, Endpoint
from envserver.protocol.spec import Plan
from envserver.protocol.status import Status
from envserver.shm.layout import Layout
from envserver.transports.mirror import MirrorTransport
from envserver.transports.remote.session import RemoteSession
from envserver.transports.sessions import Request, Session, complete


class RemoteBackend(Backend):
    """It keeps no session of its own, so it outlives a restart of the server."""

    def __init__(self, endpoint: Endpoint, key: AccessKey | None, timeout: float) -> None:
        self.address = str(endpoint)
        self._way = endpoint, key, timeout
        RemoteSession(*self._way).close()

    def open(self, request: m.Open) -> MirrorTransport:
        session, plan = self.lease(request)
        try:
            return MirrorTransport([session], [plan])
        except BaseException:
            session.close()
            raise

    def lease(self, request: m.Open) -> tuple[Session, Plan]:
        """A pool, or one server's part of it."""
        session = RemoteSession(*self._way)
        try:
            session.hold()
            plan = m.expect(complete(session, Request(request))[0], m.Opened).plan
            columns = Layout(plan).columns
            row_bytes = max(columns["action"].row_bytes, columns["seed"].row_bytes)
            session.require_frame(plan.num_envs * row_bytes, "a step or a reset of this pool")
        except BaseException:
            session.close()
            raise
        return session, plan

    def ask(self, request: m.GetStatus | m.ListEnvs) -> m.Reply:
        with contextlib.closing(RemoteSession(*self._way)) as session:
            reply = complete(session, Request(request))[0]
        return reply if isinstance(reply, Status) else m.expect(reply, m.Envs)

    def replay_channel(self) -> "RemoteChannel":
        return RemoteChannel(RemoteSession(*self._way))


class RemoteChannel:
    """See Channel."""

    def __init__(self, session: RemoteSession) -> None:
        self._session = session
        session.hold()

    def call(self, header: bytes, frames: Sequence[Frame]) -> tuple[bytes, list[Frame]]:
        reply, returned = complete(
            self._session, Request(wire.Tunnel(), (header, *map(bytes, frames)))
        )
        m.expect(reply, wire.Tunnel)
        return bytes(returned[0]), [frame.buffer for frame in returned[1:]]

    def map(self, request: object) -> None:
        return None

    def close(self) -> None:
        self._session.close()
