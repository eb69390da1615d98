"""The access key and the server's own secret, in one private file of the state directory."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import zmq
from zmq.utils import z85

from envserver.protocol.access import KEY_BYTES, AccessKey
from envserver.protocol.errors import InvalidRequest

FILE_NAME = "keys.json"

_Secret = Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]


class Keys(msgspec.Struct, frozen=True):
    """The secret halves of two CURVE key pairs."""

    version: Literal[1]
    server_secret: _Secret
    client_secret: _Secret

    @property
    def access_key(self) -> AccessKey:
        return AccessKey(_public(self.server_secret), self.client_secret)

    @property
    def client_public(self) -> bytes:
        return _public(self.client_secret)

    def __repr__(self) -> str:
        return "<Keys>"


def load(state_dir: Path) -> Keys:
    """Make them if there are none. Processes that race to do so all get the same."""
    path = state_dir / FILE_NAME
    try:
        if not path.exists():
            _create(path)
        if path.stat().st_mode & 0o077:  # As a copy or a restored backup may leave it.
            path.chmod(0o600)
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Keys)
    except OSError as error:
        raise InvalidRequest(
            f"cannot use {path}: {error.strerror}; run as the server's user, or choose another "
            "--state-dir"
        ) from None
    except (msgspec.DecodeError, UnicodeError):
        raise InvalidRequest(
            f"{path} is damaged, or from a later envserver; restore it, or delete it to get a new "
            "access key"
        ) from None


def _create(path: Path) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
        made = Keys(1, secrets.token_bytes(KEY_BYTES), secrets.token_bytes(KEY_BYTES))
        draft.write(msgspec.json.encode(made) + b"\n")
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _public(secret: bytes) -> bytes:
    return bytes(z85.decode(zmq.curve_public(z85.encode(secret))))
