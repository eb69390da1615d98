"""The Python half of native/binding/info_columns.h, which sorts a run's infos into columns."""

import functools
from typing import Any

import numpy as np

from envserver._native.python_driver import InfoColumns
from envserver.protocol import values
from envserver.protocol.info_records import Entries, Form


def make_columns(trusted: bool) -> InfoColumns:
    """If `trusted`, an object that is not plain data travels as a pickle."""
    return InfoColumns(functools.partial(values.pack, trusted=trusted, lenient=True), _entries)


def _entries(
    final: bool,
    path: tuple[Any, ...],
    ids: bytes,
    form: Form,
    dtype: np.dtype[Any] | None,
    shape: tuple[int, ...],
    data: bytes,
    objects: tuple[bytes, ...],
) -> Entries:
    name = "" if dtype is None else dtype.str
    return Entries(final, _pack_path(path), ids, form, name, shape, data, objects)


@functools.lru_cache(4096)
def _pack_path(path: tuple[Any, ...]) -> bytes:
    return values.pack(path, "an info's key")
