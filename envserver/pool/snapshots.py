"""The snapshot format: MAGIC, a version byte, the SHA-256 of the rest, then msgpack."""

import hashlib
from collections.abc import Sequence

import msgspec

from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import NOT_HOSTED, EnvSpec, Plan

MAGIC = b"envserver snapshot\n"
VERSION = 1
_BODY = len(MAGIC) + 1 + hashlib.sha256().digest_size


class _Snapshot(msgspec.Struct):
    identity: dict[str, str | int]
    entries: list[bytes]  # One per env, as native/runtime/snapshot.c writes them.


def pack(plan: Plan, entries: Sequence[bytes]) -> bytes:
    body = msgspec.msgpack.encode(_Snapshot(_identity(plan), list(entries)))
    return MAGIC + bytes([VERSION]) + hashlib.sha256(body).digest() + body


def unpack(plan: Plan, blob: object) -> list[bytes]:
    """The entries, if the blob is whole and from a pool like this one."""
    if not isinstance(blob, bytes | bytearray | memoryview) or blob[: len(MAGIC)] != MAGIC:
        raise InvalidRequest("this is not a snapshot; pass the bytes that snapshot() returned")
    header, body = bytes(blob[len(MAGIC) : _BODY]), memoryview(blob)[_BODY:]
    if header[1:] != hashlib.sha256(body).digest():
        raise InvalidRequest("the snapshot is damaged or cut short: its checksum does not match")
    if header[0] != VERSION:
        raise InvalidRequest(
            f"the snapshot has format {header[0]} and this envserver reads {VERSION}; upgrade it"
        )
    try:
        snapshot = msgspec.msgpack.decode(body, type=_Snapshot)
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"the snapshot is damaged: {error}") from None
    for name, ours in _identity(plan).items():
        if (theirs := snapshot.identity.get(name)) != ours:
            values = "" if name in ("options", "spaces") else f" ({theirs!r:.80}, not {ours!r})"
            raise InvalidRequest(
                f"the snapshot is from a pool that differs in its {name}{values}; restore it into "
                "one that was opened the same way"
            )
    if len(snapshot.entries) != plan.num_envs:
        raise InvalidRequest("the snapshot is damaged: it lacks an entry for each env")
    return snapshot.entries


def require_states(plan: Plan) -> None:
    spec = plan.spec
    if spec.states != "none":
        return
    if spec.has_attributes and not spec.why_no_states:
        raise InvalidRequest(
            "a Python env's state or snapshot is a pickle, which a shared server never takes from "
            "a client; connect with no address"
        )
    why = NOT_HOSTED if spec.resets_itself else "a C env needs .plain_state, or .save and .load"
    raise InvalidRequest(f"{plan.env} cannot be saved: {spec.why_no_states or why}")


def env_identity(spec: EnvSpec) -> dict[str, str | int]:
    """What two envs must share for one's state to fit the other."""
    leaves = [*spec.observation.leaves(), spec.action]
    return {
        "env": spec.name,
        "options": spec.options_digest,
        "spaces": " ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves),
        "seats": spec.seats,
        "state size": spec.state_bytes,
    }


def _identity(plan: Plan) -> dict[str, str | int]:
    return env_identity(plan.spec) | {
        "num_envs": plan.num_envs,
        "autoreset": plan.autoreset,
        "max_episode_steps": plan.max_episode_steps,
    }
