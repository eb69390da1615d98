"""An action that has objects in it, as a row of bytes: a uint32 length, then its packed value.

A length of 0 says that it had no room there, and went ahead of the step in a `HoldActions` call.
"""

LENGTH_BYTES = 4


def write(packed: bytes, row_bytes: int) -> bytes:
    body = packed if fits(packed, row_bytes) else b""
    return (len(body).to_bytes(LENGTH_BYTES, "little") + body).ljust(row_bytes, b"\0")


def fits(packed: bytes, row_bytes: int) -> bool:
    return LENGTH_BYTES + len(packed) <= row_bytes


def read(row: bytes) -> bytes:
    return row[LENGTH_BYTES : LENGTH_BYTES + int.from_bytes(row[:LENGTH_BYTES], "little")]
