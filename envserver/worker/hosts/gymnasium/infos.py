"""The Python half of native/binding/info_columns.h, which sorts a run's infos into columns."""

import functools
from typing import Any

import msgspec
import numpy as np

from envserver._native.python_driver import InfoColumns
from envserver.protocol import values
from envserver.protocol.info_records import Form


def make_columns(trusted: bool) -> InfoColumns:
    """If `trusted`, an object that is not plain data travels as a pickle."""
    return InfoColumns(functools.partial(values.pack, trusted=trusted, lenient=True), _describe)


def _describe(
    path: tuple[Any, ...], form: Form, dtype: np.dtype[Any] | None, shape: list[int]
) -> bytes:
    """The first four fields of an Entries, encoded end to end. They are the same at every step."""
    fields = values.pack(path, "an info's key"), form, "" if dtype is None else dtype.str, shape
    return b"".join(map(msgspec.msgpack.encode, fields))
