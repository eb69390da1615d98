"""When a replay is saved: in the background, when a client asks, and at the end."""

import concurrent.futures
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from envserver._native.replay import Outdated, Store
from envserver.protocol import replay_messages as r
from envserver.protocol.errors import EnvServerError
from envserver.protocol.replay_spec import Contents
from envserver.replay.service import saving
from envserver.replay.stats import ReplayStats

_REMEMBERED_SAVES = 256


class Saver:
    """Saves take turns on one thread. `held` gives the latest contents and their store."""

    def __init__(
        self, path: Path, interval: float, held: Callable[[], tuple[Contents, Store | None]]
    ) -> None:
        self._path = path
        self._held = held
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._asked: dict[str, concurrent.futures.Future[None]] = {}
        self._lock = threading.Lock()
        self._saved: object = None  # What the replay was like as its last save began.
        threading.Thread(target=self._keep_saving, args=(interval,), daemon=True).start()

    def save(self) -> None:
        self._thread.submit(self._write).result()

    def is_saved(self, token: str) -> bool:
        """Start a save for a token that is new, and wait for it a little."""
        with self._lock:
            if token not in self._asked:
                latest = next(reversed(self._asked.values()), None)
                if not latest or latest.running() or latest.done():  # One that waits will do.
                    latest = self._thread.submit(self._write)
                self._asked[token] = latest
            save = self._asked[token]
            if len(self._asked) > _REMEMBERED_SAVES:
                del self._asked[next(iter(self._asked))]
        if concurrent.futures.wait([save], r.SLICE_SECONDS).not_done:
            return False
        save.result()
        return True

    def _keep_saving(self, interval: float) -> None:
        """A new replay's first save is at once, so that a crash cannot leave it unknown."""
        began = time.monotonic() - (0 if self._path.exists() else interval)
        while True:
            time.sleep(max(0, began + interval - time.monotonic()))
            began = time.monotonic()
            if error := self._thread.submit(self._write, if_changed=True).exception():
                print(f"a background save failed: {error}", file=sys.stderr, flush=True)

    def _write(self, if_changed: bool = False) -> None:
        contents, store = self._held()
        try:
            state = contents, store and replace(ReplayStats(*store.counts()), saved_ns=0)
            is_due = not if_changed or state != self._saved
            if is_due and (short := saving.save(self._path, contents, store)):
                print(
                    f"{self._path} is {short:,} rows short of full: its pools overwrite rows "
                    "faster than they can be saved",
                    file=sys.stderr,
                    flush=True,
                )
            self._saved = state
        except (OSError, Outdated) as error:
            raise EnvServerError(
                f"{self._path} could not be written: {error}. Any earlier save is as it was."
            ) from None
