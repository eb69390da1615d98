"""One run's infos -> columns of like values, so that the trainer's work is per key, not per env."""

import functools
from array import array
from typing import Any

import numpy as np

from envserver.protocol import notes, values

_NUMBERS = {float: "<f8", bool: "|b1", int: "<i8"}
_INT64 = range(-(2**63), 2**63)
_MAX_DEPTH = 16  # A dict that lies deeper, or within itself, is sent as one object.

_Path = tuple[Any, ...]
_Entry = tuple[tuple[_Path, Any], Any]  # A path and what its values have in common; one value.


class Infos:
    """Values are copied as they come: an env may hand out the same dict or array every time."""

    def __init__(self, trusted: bool) -> None:
        self._trusted = trusted
        self._current: dict[int, list[_Entry]] = {}
        self._final: dict[int, list[_Entry]] = {}

    def add(self, env_id: int, info: dict[Any, Any]) -> None:
        entries = self._current[env_id] = []
        self._flatten(info, (), entries)

    def end_episode(self, env_id: int) -> None:
        """A reset follows within the step, so what the env has just said is its final info."""
        if env_id in self._current:
            self._final[env_id] = self._current.pop(env_id)

    def take(self) -> bytes:
        """All that was added since the last call, as a record."""
        if not (self._current or self._final):
            return b""
        record = []
        for final, by_env in ((False, self._current), (True, self._final)):
            columns: dict[tuple[_Path, Any], tuple[array[int], list[Any]]] = {}
            for env_id in sorted(by_env):
                for key, value in by_env[env_id]:
                    if (column := columns.get(key)) is None:
                        column = columns[key] = array("q"), []
                    column[0].append(env_id)
                    column[1].append(value)
            for (path, kind), (ids, items) in columns.items():
                record.append(_entries(final, _pack_path(path), ids.tobytes(), kind, items))
            by_env.clear()
        return notes.write(record)

    def _flatten(self, info: dict[Any, Any], outer: _Path, entries: list[_Entry]) -> None:
        for key, value in info.items():
            path, kind = (*outer, key), type(value)
            if kind is float or kind is bool or (kind is int and value in _INT64):
                entries.append(((path, kind), value))
            elif kind is np.ndarray and value.dtype.kind in "biufcSU" and value.itemsize:
                entries.append(((path, (value.dtype, value.shape)), value.tobytes()))
            elif isinstance(value, np.number) and value.dtype.kind != "m":
                entries.append(((path, kind), value))
            elif isinstance(value, dict) and len(path) < _MAX_DEPTH:
                entries.append(((path, dict), None))
                self._flatten(value, path, entries)
            else:
                packed = values.pack(value, trusted=self._trusted, lenient=True)
                entries.append(((path, object), packed))


@functools.lru_cache(4096)
def _pack_path(path: _Path) -> bytes:
    return values.pack(path, "an info's key")


def _entries(final: bool, path: bytes, ids: bytes, kind: Any, items: list[Any]) -> notes.Entries:
    if kind is dict:
        return notes.Entries(final, path, ids, "dict")
    if kind is object:
        return notes.Entries(final, path, ids, "object", objects=tuple(items))
    if isinstance(kind, tuple):
        return notes.Entries(final, path, ids, "array", kind[0].str, kind[1], b"".join(items))
    column = np.array(items, _NUMBERS.get(kind, kind))
    form: Any = "number" if kind in _NUMBERS else "scalar"
    return notes.Entries(final, path, ids, form, column.dtype.str, (), column.tobytes())
