"""The extras given to a pool's send or step -> its replay's schema, and its extras column."""

from collections.abc import Sequence

import numpy as np

from envserver.pool.dispatcher import Dispatcher
from envserver.protocol import calls, text
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Space
from envserver.replay.client import adding
from envserver.replay.client.replay import Replay
from envserver.replay.schemas import describe
from envserver.shm.extras import extras_rows

_POOL_BYTES = 8 << 20
_LEAST_ROOM, _MOST_ROOM = 16, 64 << 10


def room_for_extras(replay: Replay, num_envs: int, asked: int | None) -> int:
    """For each env: enough for the replay's extras, if they are fixed yet."""
    share = min(max(_POOL_BYTES // num_envs, _LEAST_ROOM), _MOST_ROOM)
    if fixed := replay.fixed_extras:
        return fixed.nbytes
    return share if asked is None else asked


class ExtrasWriter:
    """See Extras in pool/pool.py. The pool's first recorded step settles what each must have."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._space: Space | None = None

    def write(self, dispatcher: Dispatcher, buffers: Sequence[int], extras: object) -> bool:
        count = dispatcher.layout.size_of(buffers)
        space = self._space or self._agree(dispatcher, extras, count)
        if extras is None and space.parts:
            raise InvalidRequest(
                f"each step in replay {self._replay.name!r} has the extras {describe(space):.400}; "
                "pass extras=, or step within pool.unrecorded(), as a rollout must"
            )
        arrays = adding.extras_arrays(extras, space, (count,))
        if not self._space and space.parts:
            dispatcher.call(calls.RecordExtras(space.nbytes))
        self._space = space
        if not arrays:
            return False
        parts = [np.ascontiguousarray(each).reshape(count, -1).view(np.uint8) for each in arrays]
        first, width = 0, sum(part.shape[1] for part in parts)
        for buffer in buffers:
            room = extras_rows(dispatcher.transport.memory, dispatcher.layout, buffer, width)
            rows = np.frombuffer(room, np.uint8).reshape(-1, width)
            np.concatenate([part[first : first + len(rows)] for part in parts], axis=1, out=rows)
            first += len(rows)
        return True

    def _agree(self, dispatcher: Dispatcher, extras: object, count: int) -> Space:
        """The replay's extras, which are these if it is still free to take them."""
        if not self._replay.fixed_extras:
            self._replay.refresh()
        if not (fixed := self._replay.fixed_extras):
            offered = adding.infer_extras(extras, 1)
            adding.extras_arrays(extras, offered, (count,))  # Refused extras must bind nothing.
            fixed = self._replay.fix_extras(_require_room(offered, dispatcher))
        return _require_room(fixed, dispatcher)


def _require_room(space: Space, dispatcher: Dispatcher) -> Space:
    if space.nbytes > (room := dispatcher.layout.plan.extras_bytes):
        raise InvalidRequest(
            f"the extras take {text.size(space.nbytes)} for each env, and this pool has room for "
            f"{text.size(room)}; open it with extras_bytes={space.nbytes}"
        )
    return space
