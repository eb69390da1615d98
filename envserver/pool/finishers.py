"""What Python adds to a batch that the queue has built: nested observations, and infos."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from envserver.pool import spaces
from envserver.pool.batch import Batch
from envserver.pool.dispatcher import Dispatcher
from envserver.pool.infos import Info, InfoReader
from envserver.protocol import calls, values
from envserver.protocol.errors import WorkerCrashed
from envserver.protocol.spec import InfoField, Space

Finisher = Callable[[Batch], object]


def for_pool(dispatcher: Dispatcher) -> list[Finisher]:
    plan, trusted = dispatcher.layout.plan, dispatcher.trusted
    spec = plan.spec

    def assemble(batch: Batch) -> None:
        batch.obs = spaces.assemble(spec.observation, batch.obs)
        batch.ended.obs = spaces.assemble(spec.observation, batch.ended.obs)

    def fetch(first: int) -> bytes:
        return dispatcher.call(calls.FetchInfos(ids=np.int64(first).tobytes())).items[0]

    finishers: list[Finisher] = [] if spec.observation.is_leaf else [assemble]
    if spec.info:
        finishers.append(_DeclaredInfos(spec.info))
    if spec.traits:
        same_step = plan.autoreset == "same_step"
        read_infos = InfoReader(same_step, spec.traits.as_gymnasium, trusted, fetch)
        if spec.observation.has_objects:
            return [functools.partial(_add_objects, spec.observation, read_infos, trusted)]
        finishers.append(read_infos)
    return finishers


def _add_objects(space: Space, read_infos: InfoReader, trusted: bool, batch: Batch) -> None:
    """For observations whose objects come with the infos."""
    current: list[bytes] = []
    final: dict[int, bytes] = {}
    for entries in read_infos(batch):
        if entries.final:
            ids = np.frombuffer(entries.ids, np.int64).tolist()
            final.update(zip(ids, entries.objects, strict=True))
        else:
            current += entries.objects
    if len(current) != len(batch.env_ids):
        raise WorkerCrashed(
            "a worker died before it could hand over observations that had no room in shared "
            "memory. Call reset() to start the pool again."
        )
    ended = batch.ended
    endings = zip(ended.env_ids.tolist(), ended.rows.tolist(), strict=True)
    last = [final.get(env_id, current[row]) for env_id, row in endings]
    for owner, packed in ((batch, current), (ended, last)):
        by_env = [values.unpack(each, trusted=trusted) for each in packed]
        owner.obs = spaces.assemble(
            space, owner.obs, map(spaces.Objects, zip(*by_env, strict=True))
        )


class _DeclaredInfos:
    """A C env's info columns, then the one that says which rows stepped -> Gymnasium's form.

    Keys that the same rows have share one read-only `_key` array.
    """

    def __init__(self, fields: tuple[InfoField, ...]) -> None:
        self._names = [field.name for field in fields]
        self._step_only = [field.name for field in fields if field.step_only]
        self._marks = [f"_{name}" for name in self._step_only]
        every_mark = [f"_{field.name}" for field in fields if not field.step_only] + self._marks
        self._all_present = functools.lru_cache(64)(
            lambda count: dict.fromkeys(every_mark, np.frombuffer(b"\1" * count, bool))
        )

    def __call__(self, batch: Batch) -> None:
        batch.info = self._info(batch.info)
        batch.ended.info = self._info(batch.ended.info) if len(batch.ended.rows) else {}

    def _info(self, columns: tuple[Any, ...]) -> Info:
        stepped = columns[-1]
        info: Info = self._all_present(len(stepped)).copy()
        info.update(zip(self._names, columns, strict=False))
        if self._step_only and b"\0" in (flags := stepped.tobytes()):
            if b"\1" in flags:
                info.update(dict.fromkeys(self._marks, np.frombuffer(flags, bool)))
            else:
                for key in (*self._step_only, *self._marks):
                    del info[key]
        return info
