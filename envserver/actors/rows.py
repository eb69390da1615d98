"""Cutting and copying by row: arrays on the host or a device, and dicts and tuples of them."""

from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from envserver.client.arguments import numeric_array
from envserver.client.batch import Batch, Ended


def on_host(name: str, value: Any) -> NDArray[Any]:
    """A NumPy array, fetched from the device if that is where it lies."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if hasattr(value, "__cuda_array_interface__"):
        import cupy

        value = cupy.asnumpy(cupy.from_dlpack(value) if hasattr(value, "__dlpack__") else value)
    return numeric_array(name, value)


def take(value: Any, rows: NDArray[np.intp] | None = None) -> Any:
    """A copy of some rows, or of all."""
    if value is None:
        return None
    if isinstance(value, dict):
        return {name: take(part, rows) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(take(part, rows) for part in value)
    return value.copy() if rows is None else value.take(rows, axis=0)


def assign(target: Any, rows: NDArray[np.intp], source: Any) -> None:
    """Overwrite some rows in place; with no source, with zeros."""
    if isinstance(target, dict | tuple):
        for key in target if isinstance(target, dict) else range(len(target)):
            assign(target[key], rows, None if source is None else source[key])
    elif target is not None:
        target[rows] = 0 if source is None else source


def cut_ended(ended: Ended, rows: NDArray[np.intp]) -> Ended:
    """The endings among `rows`, which ascend, as those of a batch that has only these rows."""
    places = np.searchsorted(rows, ended.rows)
    kept = np.flatnonzero(np.append(rows, -1)[places] == ended.rows)
    part = Ended(*(take(field, kept) for field in structs.astuple(ended)))
    part.rows = places[kept]
    return part


def cut_batch(batch: Batch, rows: NDArray[np.intp]) -> Batch:
    """A batch that has only `rows`, which ascend."""
    fields = structs.asdict(batch)
    buffer, ended = fields.pop("buffer"), fields.pop("ended")
    return Batch(buffer=buffer, ended=cut_ended(ended, rows), **take(fields, rows))
