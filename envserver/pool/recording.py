"""What a pool tells its workers about its replay: which steps to record, and with what extras."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

from envserver.pool.dispatcher import Dispatcher
from envserver.protocol import calls
from envserver.protocol.errors import InvalidRequest


class Extras(Protocol):
    """What a pool that feeds a replay does with the `extras` of a recorded step."""

    def write(self, dispatcher: Dispatcher, buffers: Sequence[int], extras: object) -> bool:
        """Check them, and put them where the workers look. False if no step need have any."""


class Recording:
    """`extras` is None if the pool feeds no replay."""

    def __init__(self, dispatcher: Dispatcher, extras: Extras | None) -> None:
        self.expects_extras = extras is not None
        self._dispatcher: Dispatcher | None = dispatcher
        self._extras = extras
        self._pauses = 0
        self._is_on: bool | None = True  # As the workers were last told, if that is known.

    def writer(self) -> Extras | None:
        """For a step's extras; None while steps are not recorded."""
        if not self._extras:
            raise InvalidRequest("extras are kept by a replay; open the pool with replay=")
        return None if self._pauses else self._extras

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """See Pool.unrecorded."""
        self._pauses += 1
        try:
            with self._abandoned_if_interrupted():
                self.update()
                yield
        finally:
            self._pauses -= 1
            with self._abandoned_if_interrupted():
                if self._dispatcher and self._dispatcher.queue.playing:  # Or its reset tells them.
                    self.update()

    def update(self) -> None:
        """A pool that has failed is told once it is revived."""
        wanted, dispatcher = not self._pauses, self._dispatcher
        if wanted is not self._is_on and dispatcher and not dispatcher.failure:
            self._is_on = None
            dispatcher.call(calls.Record(wanted))
            self._is_on = wanted

    def close(self) -> None:
        """A pause may end after its pool has."""
        self._dispatcher = self._extras = None

    @contextlib.contextmanager
    def _abandoned_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if self._dispatcher:
                self._dispatcher.queue.abandon()
            raise
