"""Where a gateway is, and the key that opens it."""

import base64
import re
from typing import Self
from urllib.parse import urlsplit

from msgspec import Struct

from envserver.protocol.errors import AccessDenied, InvalidRequest

KEY_BYTES = 32
_KEY = re.compile(r"es1_([\w-]{86})", re.ASCII)


class Endpoint(Struct, frozen=True):
    host: str
    port: int

    @classmethod
    def read(cls, address: str) -> Self:
        try:
            parts = urlsplit(address)
            extras = parts.path.rstrip("/") or parts.query or parts.fragment or "@" in address
            if parts.scheme == "tcp" and parts.hostname and parts.port is not None and not extras:
                return cls(parts.hostname.encode("idna").decode(), parts.port)
        except ValueError:
            pass
        raise InvalidRequest(
            f"{address!r:.200} is not tcp://HOST:PORT, such as tcp://127.0.0.1:7557"
        )

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"


class AccessKey(Struct, frozen=True):
    """Two CURVE keys. Its holder can recognise the server, and cannot pose as it."""

    server_public: bytes
    client_secret: bytes

    @classmethod
    def read(cls, text: str) -> Self:
        """The error never repeats the text, which may be most of a key."""
        if not (found := _KEY.fullmatch(text)):
            raise AccessDenied(
                "this is not an access key: one has 90 characters and starts with es1_; pass what "
                "`envserver key` prints on the server"
            )
        raw = base64.urlsafe_b64decode(found[1] + "==")
        return cls(raw[:KEY_BYTES], raw[KEY_BYTES:])

    def reveal(self) -> str:
        raw = self.server_public + self.client_secret
        return "es1_" + base64.urlsafe_b64encode(raw).decode().rstrip("=")

    def __repr__(self) -> str:
        return "<AccessKey>"
