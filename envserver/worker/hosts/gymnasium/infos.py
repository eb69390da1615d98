"""What travels in a run's record: infos, and the parts of observations that have no fixed size.

native/binding/info_columns.h sorts the infos into columns.
"""

import functools
from typing import Any

import msgspec
import numpy as np

from envserver._native.python_driver import InfoColumns
from envserver.protocol import info_records, values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.info_records import Entries, Form
from envserver.protocol.spec import Plan
from envserver.worker.hosts.gymnasium import spaces
from envserver.worker.hosts.gymnasium.faults import Fault


def make_columns(trusted: bool) -> InfoColumns:
    """If `trusted`, an object that is not plain data travels as a pickle."""
    return InfoColumns(functools.partial(values.pack, trusted=trusted, lenient=True), _describe)


def _describe(
    path: tuple[Any, ...], form: Form, dtype: np.dtype[Any] | None, shape: list[int]
) -> bytes:
    """The first four fields of an Entries, encoded end to end. They are the same at every step."""
    fields = values.pack(path, "an info's key"), form, "" if dtype is None else dtype.str, shape
    return b"".join(map(msgspec.msgpack.encode, fields))


class ObservedObjects:
    """They are packed as they come, since an env may go on to change them."""

    def __init__(self, plan: Plan, trusted: bool) -> None:
        self.current: dict[int, bytes] = {}  # By env id. A batch shows envs that did not step too.
        self._paths = [path for path, end in spaces.ends(plan.spec.observation) if end.is_object]
        self._trusted = trusted
        self._same_step = plan.autoreset == "same_step"
        self._blank = values.pack([None] * len(self._paths))
        self._final: dict[int, bytes] = {}

    def keep(self, env_id: int, obs: Any, row: int | None = None) -> None:
        """With a `row`, `obs` is a batch."""
        parts = [spaces.part_at(obs, path) for path in self._paths]
        if row is not None:
            parts = [part[row] for part in parts]
        try:
            self.current[env_id] = values.pack(parts, "an observation", trusted=self._trusted)
        except InvalidRequest as error:
            raise Fault(f"returned what cannot reach the trainer: {error}") from None

    def end_episode(self, env_id: int) -> None:
        """An autoreset is about to replace the env's."""
        if self._same_step and env_id in self.current:
            self._final[env_id] = self.current[env_id]

    def take(self, first: int, count: int) -> bytes:
        """A record for a run that has just been stepped or reset."""
        shown = {each: self.current.get(each, self._blank) for each in range(first, first + count)}
        final, self._final = self._final, {}
        return info_records.write([_entries(shown, False), _entries(final, True)])


def _entries(packed: dict[int, bytes], final: bool) -> Entries:
    ids, items = np.fromiter(packed, np.int64).tobytes(), tuple(packed.values())
    return Entries(info_records.OBSERVATION, "object", "", (), final, ids, b"", items)
