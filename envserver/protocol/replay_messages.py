"""The headers on a replay channel. Any request may be answered by `Later` or a `Failure`."""

from typing import Annotated

import msgspec
from msgspec import Meta

from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest, OutOfCapacity
from envserver.protocol.messages import Done, Failure, Later, Message
from envserver.protocol.replay_spec import Parameters, Schema
from envserver.protocol.spec import Natural

MAX_HEADER_BYTES = 1 << 16
MAX_SAMPLE_ROWS = 1 << 24
MAX_FUTURE_ROWS = 1 << 16  # Each follows its episode while writers wait.
MAX_PAYLOAD_BYTES = 1 << 30  # Of all the frames of one call.
PART_BYTES = 1 << 23  # Rows, updates and tables travel in parts of about this size.
SLICE_SECONDS = 0.25  # The longest that a request is held before `Later`.

_Name = Annotated[str, Meta(max_length=200)]
_Token = Annotated[int, Meta(ge=0, le=2**63 - 1)]


# ---- For the coordinator. ----


class Create(Message):
    """Answered by `Description`."""

    name: _Name
    parameters: Parameters
    exist_ok: bool


class Describe(Message):
    """Answered by `Description`. With no `uid`, it is about whichever replay has the name."""

    name: _Name
    uid: _Name | None


class Bind(Message):
    """Give the replay this schema if it has none, and these extras unless it has fixed its own.

    Answered by `Description`.
    """

    name: _Name
    uid: _Name
    schema: Schema


class Delete(Message):
    name: _Name
    uid: _Name


class Description(Message):
    uid: str
    parameters: Parameters
    schema: Schema | None
    action_low: tuple[int, ...]
    action_high: tuple[int, ...]
    entropy: int
    extras_fixed: bool


# ---- For the replay's own process. ----


class Direct(Message):
    name: _Name
    uid: _Name


class Count(Direct):
    """Answered by `Counted`."""


class Draw(Direct):
    """Answered by `Done` with a frame, or by `Counted` if there are too few rows."""

    count: Annotated[int, Meta(ge=1, le=MAX_SAMPLE_ROWS)]
    min_size: Natural
    length: Annotated[int, Meta(ge=0, le=MAX_SAMPLE_ROWS)] = 0  # Above 0: sequences.
    future: bool = False
    extras_bytes: Natural = 0  # Of one row, as the client knows the schema.
    positions: bool = False  # The client maps the segment, and copies the frames itself.
    again: bool = False  # It takes the place of a sample whose frames were overwritten.


class Map(Direct):
    """Answered, on this machine only, by one byte with the segment's descriptor."""


class Update(Direct):
    """Its frames are int64 ids, then float64 errors. Answered by `Counted`: those dropped."""


class Add(Direct):
    """Its frames are an array for each field, then a float64 error for each row or for none."""

    count: Annotated[int, Meta(ge=1, le=MAX_PAYLOAD_BYTES)]
    extras_bytes: Natural = 0  # As in a `Draw`.
    bounded: bool = True  # Its actions were checked against the replay's bounds.
    sender: _Token = 0  # Unless it is 0, a token that is not above the sender's last is a repeat.
    token: _Token = 0


class Outdated(Message):
    """The replay has gained extras, or bounds for an `Add` that had none. Nothing was done."""


class Save(Direct):
    """Sent again with the same token until it is answered by `Done`."""

    token: _Name


class ReadTable(Direct):
    """Answered by `Counted`, its whole size in bytes, with a part of it as a frame."""

    table: _Name
    offset: Natural


class Counted(Message):
    count: int


Request = Create | Describe | Bind | Delete | Count | Draw | Map | Update | Add | Save | ReadTable
Reply = Done | Failure | Later | Description | Counted | Outdated

decode_reply = msgspec.msgpack.Decoder(Reply).decode
_requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)


def decode_request(header: bytes | bytearray) -> Request:
    """Whatever is wrong with it is an InvalidRequest."""
    if len(header) > MAX_HEADER_BYTES:
        raise InvalidRequest(f"a replay request's header may have {MAX_HEADER_BYTES:,} bytes")
    try:
        return _requests.decode(header)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"the replay request is malformed: {error}") from None


def check_sample(count: int, length: int, future: bool, size: int) -> None:
    if future and count > MAX_FUTURE_ROWS:
        raise InvalidRequest(f"with future=True, k must be at most {MAX_FUTURE_ROWS:,}")
    if size > MAX_PAYLOAD_BYTES:
        what = f"sequences of {length:,} steps" if length else "rows"
        raise OutOfCapacity(
            f"{count:,} {what} take {text.size(size)}, and a sample may take "
            f"{text.size(MAX_PAYLOAD_BYTES)}; ask for fewer"
        )
