"""Imports what rollouts need, when the first policy arrives."""

import mmap
import os
import threading
from typing import TYPE_CHECKING

from envserver._native.runner import Runner
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.policies import INSTALL
from envserver.shm.layout import Layout

if TYPE_CHECKING:
    from envserver.worker.rollouts.collector import Collector

_IMPORT_SECONDS = 60.0  # A short step_timeout is no reason to cut imports short.


def load_collector(runner: Runner, memory: mmap.mmap, layout: Layout, slot: int) -> "Collector":
    from envserver._native.rollout import tick_until

    # ONNX Runtime reports to its makers over the network, unless this is set as it starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    done = bytearray(4)
    ticker = threading.Thread(target=tick_until, args=(runner.capsule, done, _IMPORT_SECONDS))
    try:
        ticker.start()
        from envserver.worker.rollouts.collector import Collector
    except ImportError as error:
        raise InvalidRequest(f"{INSTALL} where the envs run ({error})") from None
    finally:
        done[0] = 1
        if ticker.is_alive():
            ticker.join()
    return Collector(runner, memory, layout, slot)
