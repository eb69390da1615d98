"""What remote trainers exchange with the gateway. docs/reference/protocol.md is the specification.

A message is a msgpack header, then raw frames. A session is a ZeroMQ routing id, its token, and
numbers its requests from 1. Number 0 is about the session itself.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from envserver.protocol import calls
from envserver.protocol import messages as m
from envserver.protocol.spec import MAX_SMALL_BUFFERS, Natural
from envserver.protocol.status import Status

VERSION = 2
TOKEN_BYTES = 32
WINDOW = 32  # Requests that a session may have sent and not yet acknowledged.
MAX_FRAMES = 512  # After the header.

_Buffer = Annotated[int, Meta(ge=0, lt=MAX_SMALL_BUFFERS)]
_BufferCount = Annotated[int, Meta(ge=1, le=MAX_SMALL_BUFFERS)]

# Of a frame of results: ended episodes, bytes of infos, a bit for each column in its short form,
# and if it is compressed, its size before that.
Contents = tuple[Natural, Natural, Natural, Natural]


# ---- Number 0. ----


class Hello(msgspec.Struct, tag=True):
    """Answered by `Welcome`. Any version may add fields, so that a mismatch can be explained."""

    version: int


class Welcome(m.Message):
    version: int
    grace_seconds: float
    max_frame_bytes: int


class Pulse(m.Message):
    """Sent to a quiet session. `answered` is the number of the gateway's latest reply."""

    answered: int


class Bye(m.Message):
    """Ends the session at once. Answered by `Done` when its pool is free."""


# ---- Numbered. ----


class Step(m.Message):
    """A frame of actions for these buffers, which ascend, and after `RecordExtras` one of extras.

    Answered as `Collect` is.
    """

    buffers: Annotated[tuple[_Buffer, ...], Meta(max_length=MAX_SMALL_BUFFERS)]

    @property
    def count(self) -> int:
        return len(self.buffers)


class Collect(m.Message):
    """Answered by `Results` for the first `count` buffers in flight to be ready."""

    count: _BufferCount = MAX_SMALL_BUFFERS


class Reset(m.Message):
    """Two frames: each env's flag, and its seed. Answered as `Collect` is."""

    count: _BufferCount = MAX_SMALL_BUFFERS


class Look(m.Message):
    """Answered by `Results` for every buffer, as they stand: a call may have changed them."""


class Drop(m.Message):
    """Stops the rollout of this `number` as soon as it arrives. Answered in its turn, by `Done`."""

    number: Natural


class Results(m.Message, omit_defaults=True):
    """One frame for each buffer. `spills` has the infos that had no room, by their first env."""

    buffers: list[_Buffer]
    contents: list[Contents]
    spills: tuple[tuple[int, bytes], ...] = ()


class Tunnel(m.Message):
    """A replay's request or reply, unread: the first frame is its header."""


_AboutPools = Step | Collect | Reset | Look | Drop | m.Open | m.Revive
Request = Hello | Bye | _AboutPools | calls.Call | Tunnel | m.GetStatus | m.ListEnvs
Reply = (
    Welcome | Pulse | Results | Tunnel | m.Done | m.Failure | m.Opened | m.Answer | Status | m.Envs
)


class _Asking(msgspec.Struct, array_like=True):
    number: Natural
    acknowledged: Natural
    body: msgspec.Raw  # Read apart, so that a malformed request can be refused by its number.


encode = msgspec.msgpack.encode  # Of (number, acknowledged, request), or of (number, reply).
decode_envelope = msgspec.msgpack.Decoder(_Asking).decode
decode_request = msgspec.msgpack.Decoder(Request | calls.AnyCall).decode
decode_reply = msgspec.msgpack.Decoder(tuple[int, Reply]).decode
MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)  # What decoding can raise.
