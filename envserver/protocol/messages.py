"""What trainers and workers exchange with the coordinator.

Each has a lifeline, a Unix socket that carries `Hello`, descriptors and news of a death, and a
ZeroMQ DEALER on which a message is two frames: a request number, then one of these as msgpack.
"""

from typing import Annotated, Self, TypeVar

import msgspec
from msgspec import Meta

from envserver.protocol.errors import BY_NAME, EnvServerError, InvalidRequest
from envserver.protocol.replay_spec import MAX_ROW_BYTES, Contents, Origin, Schema
from envserver.protocol.spec import (
    MAX_BUFFERS,
    MAX_SMALL_BUFFERS,
    Autoreset,
    EnvSpec,
    Masks,
    Natural,
    OnCrash,
    Plan,
    Source,
)
from envserver.protocol.status import Status

VERSION = 2
LIFELINE_SUFFIX = ".life"

_Count = Annotated[int, Meta(ge=1, le=2**62)]
_Name = Annotated[str, Meta(max_length=200)]


class Message(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    """Its class name travels in the field `type`."""


class Hello(msgspec.Struct, frozen=True):
    """First on every lifeline. `token` is the routing id that the peer's DEALER must take."""

    version: int
    token: bytes
    socket: str = ""
    pid: int = 0


class Done(Message):
    """Success, with nothing to add."""


class Later(Message):
    """Not done yet: send the same request again. `lost` if the process that had it died."""

    lost: bool = False


class Failure(Message, omit_defaults=True):
    """An error, on its way to be raised in another process."""

    kind: str
    message: str
    row_multiple: _Count = 1  # These two are as an InvalidRequest has them.
    accepted: tuple[int, ...] = ()

    @classmethod
    def of(cls, error: EnvServerError) -> Self:
        details = (
            (error.row_multiple, error.accepted) if isinstance(error, InvalidRequest) else (1, ())
        )
        return cls(type(error).__name__, str(error).encode(errors="replace").decode(), *details)

    def error(self) -> EnvServerError:
        error = BY_NAME.get(self.kind, EnvServerError)(self.message)
        if isinstance(error, InvalidRequest):
            error.row_multiple = self.row_multiple
        return error


class Answer(Message):
    """To a call from calls.py. `items` go by env. Each worker may add to `payloads`."""

    items: tuple[bytes, ...] = ()
    payloads: tuple[bytes, ...] = ()


# ---- From a trainer. A connection holds one pool at most. ----


class Shard(msgspec.Struct, frozen=True):
    """One server's part of a pool that spans several: a run of ids in each buffer."""

    sizes: Annotated[tuple[Natural, ...], Meta(min_length=1, max_length=MAX_SMALL_BUFFERS)]
    first_ids: Annotated[tuple[Natural, ...], Meta(min_length=1, max_length=MAX_SMALL_BUFFERS)]
    total: _Count | None = None  # The num_envs of the whole pool.


class Open(Message, kw_only=True):
    """Answered by `Opened`, after the segment's and the mailbox's descriptors on the lifeline."""

    env: Annotated[str, Meta(max_length=4096)]
    num_envs: _Count
    buffers: Annotated[int, Meta(ge=1, le=MAX_BUFFERS)] = 2
    batch_size: _Count | None = None  # In place of `buffers`.
    workers: _Count | None = None
    autoreset: Autoreset = "same_step"
    max_episode_steps: Annotated[int, Meta(ge=0, le=2**60)] | None = None
    options: bytes = b"\x80"  # A dict, as values.pack makes it.
    masks: Masks | None = None
    replay: _Name | None = None
    extras_bytes: Annotated[int, Meta(ge=0, le=MAX_ROW_BYTES)] = 0
    on_crash: OnCrash = "raise"
    step_timeout: Annotated[float, Meta(gt=0)] = 300.0
    label: _Name | None = None
    trainer: _Name = ""
    shard: Shard | None = None
    source: Source | None = None  # Only an embedded server takes it.


class Opened(Message):
    plan: Plan


class Feed(Message):
    """From a trainer that steps its envs itself. Answered by `Feeding`, after the descriptor."""

    replay: _Name
    schema: Schema
    origin: Origin


class Feeding(Message):
    contents: Contents


class Check(Message):
    """Sent when the lifeline stirs. Answered by the pool's `Failure`, or `Done`."""


class Abort(Message):
    """Kill these late workers. Answered by a `Failure`, or by `Done` if they are starting."""

    slots: tuple[int, ...]


class Reserve(Message):
    """Set aside this much beside the pool's own, in place of the last. Answered by `Done`."""

    size: Annotated[int, Meta(ge=0)]
    purpose: _Name  # For the refusal.


class Revive(Message):
    """Replace the pool's dead workers."""


class Close(Message):
    """Answered by `Later` until the envs have closed, the workers are gone and memory is free."""


class GetStatus(Message):
    """Answered by `Status`."""


class ListEnvs(Message):
    """Answered by `Envs`."""


class Envs(Message):
    names: tuple[str, ...]


class ReplayCall(Message):
    """A header from replay_messages.py, answered by `ReplayAnswer`."""

    header: bytes


class ReplayAnswer(Message):
    header: bytes


class ReplayConnect(Message):
    """Answered by `Later`, or by `Done` after a stream to the replay's process on the lifeline."""

    name: _Name
    uid: _Name


# ---- Between the coordinator and a worker. ----


class Ready(Message):
    """A worker's first message, after which the ROUTER can reach it."""


class Load(Message):
    """Answered by `Loaded`."""

    source: Source
    options: bytes
    measure: bool


class Loaded(Message):
    spec: EnvSpec
    cost_ns: float  # Of one env's step; 0 if it was not measured.


class Attach(Message):
    """Sent after the segment's and the mailbox's descriptors. The worker then follows its ring."""

    plan: Plan
    slot: int
    death: str | None  # Of a worker whose commands this one takes up, rather than skips.
    records: bool = False  # Wait for `Record` before following the ring.


class ReadTables(Message):
    """May come between `Attach` and `Record`. Answered by an `Answer` with a payload for each."""


class Record(Message):
    """Sent after the replay's descriptor on the lifeline."""

    contents: Contents


class Heartbeat(Message):
    """A worker's totals since it started."""

    steps: int
    episodes: int
    returns: float
    cpu_seconds: float


# ---- From the coordinator to a replay's process, which it runs as it does a worker. ----


class Hold(Message):
    """Sent at the start and on each change; after the segment's descriptor, if it has a schema."""

    name: str
    contents: Contents
    path: str | None
    restore: bool  # Fill a new segment from the file.
    renumber: bool  # Give out no id that was given out before.
    save_interval: float
    shares_lock: bool  # Local clients may write to the segment.


class Serve(Message):
    """Sent after a client's stream on the lifeline."""


class Finish(Message):
    """Take no more changes, and save."""


_AboutPools = Open | Feed | Check | Abort | Reserve | Revive | Close
Request = _AboutPools | GetStatus | ListEnvs | ReplayCall | ReplayConnect
Reply = Done | Later | Failure | Opened | Feeding | Status | Envs | ReplayAnswer
ToWorker = Load | Attach | ReadTables | Record | Hold | Serve | Finish
FromWorker = Ready | Done | Failure | Loaded | Answer | Heartbeat

encode = msgspec.msgpack.encode
decode_hello = msgspec.msgpack.Decoder(Hello).decode
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
decode_to_worker = msgspec.msgpack.Decoder(ToWorker).decode
decode_from_worker = msgspec.msgpack.Decoder(FromWorker).decode

_Expected = TypeVar("_Expected")


def expect(reply: object, kind: type[_Expected]) -> _Expected:
    """Return a reply of that kind, or raise the error that came instead."""
    if isinstance(reply, Failure):
        raise reply.error()
    if not isinstance(reply, kind):
        raise EnvServerError(f"expected {kind.__name__} in reply, not {type(reply).__name__}")
    return reply
