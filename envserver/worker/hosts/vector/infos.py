"""A vector env's batched info -> the entries of a record."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.protocol import values
from envserver.protocol.info_records import Entries, Form
from envserver.worker.hosts.whole_runs import Flags


def entries(
    info: Mapping[Any, Any],
    rows: Flags,
    first: int,
    final: bool,
    trusted: bool,
    outer: tuple[Any, ...] = (),
) -> Iterator[Entries]:
    """Of those `rows` of a run that starts at `first`. A key with no `_key` is every env's."""
    for key, column in info.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in info:
            continue
        present = rows & np.asarray(info.get(f"_{key}", True), bool)
        if not present.any():
            continue
        path = values.pack((*outer, key), "an info's key")
        ids = (np.flatnonzero(present) + first).tobytes()
        if isinstance(column, Mapping):
            yield Entries(path, "dict", "", (), final, ids)
            yield from entries(column, present, first, final, trusted, (*outer, key))
        elif (array := _by_env(column, len(rows))[present]).dtype.kind in "biufc":
            form: Form = "array" if array.ndim > 1 else "scalar"
            yield Entries(path, form, array.dtype.str, array.shape[1:], final, ids, array.tobytes())
        else:
            packed = tuple(values.pack(each, trusted=trusted, lenient=True) for each in array)
            yield Entries(path, "object", "", (), final, ids, objects=packed)


def _by_env(column: Any, count: int) -> NDArray[Any]:
    """What has no row for each env is the whole run's, and each of them gets it."""
    if isinstance(column, list | tuple):
        return np.fromiter(column if len(column) == count else [column] * count, object, count)
    array = np.asarray(column)
    return array if array.shape[:1] == (count,) else np.broadcast_to(array, (count, *array.shape))
