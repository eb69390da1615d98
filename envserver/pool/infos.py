"""A batch's info records -> `batch.info` and `batch.ended.info`, batched as Gymnasium does it.

Each key holds an array with a row per env, and `_key` says which rows mean anything.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from envserver.pool.batch import Batch
from envserver.protocol import info_records, values
from envserver.protocol.info_records import OBSERVATION, Entries, Spill

Info = dict[Any, Any]
_ByPath = dict[bytes, list[Entries]]
_Part = tuple[NDArray[np.int64], Entries]  # With the rows that the entries go to.


class InfoReader(Struct):
    """Fills in a batch's infos, and returns the entries that hold its observations' objects."""

    same_step: bool
    as_gymnasium: bool
    trusted: bool
    fetch: Callable[[int], bytes]  # Given a run's first env, its record that had no room.

    def __call__(self, batch: Batch) -> list[Entries]:
        ended = batch.ended
        observed: list[Entries] = []
        if not batch.info:
            batch.info, ended.info = {}, {}
            return observed
        current: _ByPath = {}
        final: _ByPath = {}
        for entries in self._read(batch.info):
            if entries.path == OBSERVATION:
                observed.append(entries)
            else:
                (final if entries.final else current).setdefault(entries.path, []).append(entries)
        batch.info = self._gather(current, batch.env_ids)
        if self.same_step:
            ended.info = self._gather(final, ended.env_ids) if final else {}
        else:
            ended.info = _select(batch.info, ended.rows) if len(ended.rows) else {}
        return observed

    def _read(self, data: bytes) -> list[Entries]:
        found: list[Entries] = []
        for record in info_records.read(data):
            if not isinstance(record, Spill):
                found += record
            elif spilled := self.fetch(record.first):
                found += self._read(spilled)
            else:  # The worker has died since, and been replaced.
                ids = np.arange(record.first, record.first + record.count).tobytes()
                path, marks = values.pack(("info_lost",)), b"\1" * record.count
                found.append(Entries(path, "number", "|b1", (), False, ids, marks))
        return found

    def _gather(self, by_path: _ByPath, env_ids: NDArray[np.int64]) -> Info:
        """A dict's own entries come before those within it."""
        dicts: dict[tuple[Any, ...], Info] = {(): {}}
        mixed, count, every_id = [], len(env_ids), env_ids.tobytes()
        for packed, found in by_path.items():
            path, mark = _unpack_path(packed)
            outer = dicts[path[:-1]]
            if (whole := _whole_column(found, every_id)) is not None:
                outer[path[-1]], outer[mark] = whole, _every_row(count).copy()
                continue
            parts = [(_rows_of(entries, env_ids), entries) for entries in found]
            present = np.zeros(count, bool)
            for rows, _ in parts:
                present[rows] = True
            plain = [part for part in parts if part[1].form != "dict"]
            if len(plain) == len(parts):
                column: Any = self._column(plain, count)
            else:
                column = dicts[path] = {}
                if plain:
                    mixed.append((path, parts, plain))
            outer[path[-1]], outer[mark] = column, present
        for path, parts, plain in reversed(mixed):  # A dict in some envs, and not in others.
            column = dicts[path[:-1]][path[-1]] = self._objects(plain, count)
            for row in np.concatenate([rows for rows, each in parts if each.form == "dict"]):
                column[row] = one_env(dicts[path], row)
        return dicts[()]

    def _column(self, parts: list[_Part], count: int) -> NDArray[Any]:
        lead = parts[0][1]
        dtypes = {entries.dtype for _, entries in parts}
        if "" in dtypes or any(entries.shape != lead.shape for _, entries in parts):
            return self._objects(parts, count)
        dtype: Any = lead.dtype
        if len(dtypes) > 1:
            if len({np.dtype(each).kind in "SU" for each in dtypes}) > 1:
                return self._objects(parts, count)
            if self.as_gymnasium:  # The first env decides, even if that rounds the others.
                dtype = min(parts, key=lambda part: part[0][0])[1].dtype
            elif any(_is_huge(_array(entries, len(rows))) for rows, entries in parts):
                return self._objects(parts, count)
            else:
                dtype = np.result_type(*dtypes)
        column = np.zeros((count, *lead.shape), dtype)
        for rows, entries in parts:
            column[rows] = _array(entries, len(rows))
        return column

    def _objects(self, parts: list[_Part], count: int) -> NDArray[np.object_]:
        column = np.empty(count, object)
        for rows, entries in parts:
            items: Any
            if entries.form == "object":
                items = [values.unpack(each, trusted=self.trusted) for each in entries.objects]
            else:
                array = _array(entries, len(rows))
                items = array.tolist() if entries.form == "number" else array.copy()
            column[rows] = np.fromiter(items, object, len(rows))
        return column


def columns(info: Info) -> list[tuple[Any, Any, NDArray[np.bool_]]]:
    """Each key of a batched info, its values, and the rows that have one."""
    return [(key, column, info[f"_{key}"]) for key, column in info.items() if f"_{key}" in info]


def one_env(info: Info, row: int) -> Info:
    """One row of a batched info, as the dict that its env returned."""
    return {
        key: one_env(column, row) if isinstance(column, dict) else column[row]
        for key, column, present in columns(info)
        if present[row]
    }


def spread(info: Info, rows: NDArray[np.int64], count: int) -> Info:
    """An info with a row for each of `rows` -> one with `count` rows."""
    wide: Info = {}
    for key, column in info.items():
        if isinstance(column, dict):
            wide[key] = spread(column, rows, count)
        else:
            blank = np.empty if column.dtype == object else np.zeros
            wide[key] = blank((count, *column.shape[1:]), column.dtype)
            wide[key][rows] = column
    return wide


def _select(info: Info, rows: NDArray[np.int64]) -> Info:
    chosen: Info = {}
    for key, column, present in columns(info):
        if b"\1" in (marks := present[rows]).tobytes():  # Far quicker than any().
            chosen[key] = _select(column, rows) if isinstance(column, dict) else column[rows]
            chosen[f"_{key}"] = marks
    return chosen


def _whole_column(found: list[Entries], every_id: bytes) -> NDArray[Any] | None:
    """The usual case: numbers of one dtype and shape, from every env in order."""
    lead, ids, data = found[0], bytearray(), bytearray()
    for entries in found:
        if not entries.dtype or entries.dtype != lead.dtype or entries.shape != lead.shape:
            return None
        ids += entries.ids
        data += entries.data
    if ids != every_id:
        return None
    column = np.frombuffer(data, lead.dtype)
    return (column.reshape(len(ids) // 8, *lead.shape) if lead.shape else column).copy()


def _rows_of(entries: Entries, env_ids: NDArray[np.int64]) -> NDArray[np.int64]:
    ids, first = np.frombuffer(entries.ids, np.int64), int(env_ids[0])
    if int(env_ids[-1]) - first >= len(env_ids):
        return env_ids.searchsorted(ids)
    return ids - first if first else ids


@functools.lru_cache(64)
def _every_row(count: int) -> NDArray[np.bool_]:
    return np.ones(count, bool)


def _array(entries: Entries, count: int) -> NDArray[Any]:
    return np.frombuffer(entries.data, entries.dtype).reshape(count, *entries.shape)


def _is_huge(array: NDArray[Any]) -> bool:
    """Whether a float64 might round it."""
    return array.dtype.kind in "iu" and bool((np.abs(array.astype(float)) >= 2**53).any())


@functools.lru_cache(4096)
def _unpack_path(packed: bytes) -> tuple[tuple[Any, ...], str]:
    """With the key that says which rows have it."""
    path = tuple(values.unpack(packed))
    return path, f"_{path[-1]}"
