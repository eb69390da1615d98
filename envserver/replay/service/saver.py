"""When a replay is saved: in the background, when a client asks, and at the end."""

import functools
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from envserver._native.replay import Outdated
from envserver.protocol import replay_messages as r
from envserver.protocol.errors import EnvServerError
from envserver.protocol.replay_spec import Contents
from envserver.replay.layout import OpenStore
from envserver.replay.service import saving

_REMEMBERED_SAVES = 256

Held = tuple[Contents, OpenStore | None]  # It has a store once it has a schema.


class Saver:
    """Saves take turns on one thread. Each is of what `held` has as it begins."""

    def __init__(self, path: Path, interval: float, held: Held) -> None:
        self.held = held
        self._path = path
        self._thread = ThreadPoolExecutor(1)
        self._latest: Future[None] | None = None
        self._save_for = functools.lru_cache(_REMEMBERED_SAVES)(lambda token: self.start())
        self._saved: object = None  # What the replay was like as its last save began.
        threading.Thread(target=self._keep_saving, args=(interval,), daemon=True).start()

    def start(self) -> Future[None]:
        """A save that has not begun before this call."""
        latest = self._latest
        if not latest or latest.running() or latest.done():
            self._latest = latest = self._thread.submit(self._write)
        return latest

    def is_saved(self, token: str) -> bool:
        """Start a save for a token that is new, and wait for it a little."""
        try:
            self._save_for(token).result(r.SLICE_SECONDS)
        except TimeoutError:
            return False
        return True

    def _keep_saving(self, interval: float) -> None:
        """A new replay's first save is at once, so that a crash cannot leave it unknown."""
        began = time.monotonic() - (0 if self._path.exists() else interval)
        while True:
            time.sleep(max(0, began + interval - time.monotonic()))
            began = time.monotonic()
            if error := self._thread.submit(self._write, if_changed=True).exception():
                print(f"a background save failed: {error}", file=sys.stderr)

    def _write(self, if_changed: bool = False) -> None:
        contents, store = self.held
        try:
            state = contents, store and replace(store.stats(), saved_ns=0)
            if not if_changed or state != self._saved:
                saving.save(self._path, contents, store)
            self._saved = state
        except (OSError, Outdated) as error:
            raise EnvServerError(
                f"{self._path} could not be written: {error}. Any earlier save is as it was."
            ) from None
