"""The state that all of a worker's envs share. None of this is touched in a trainer's process."""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import sys
import warnings
from typing import NoReturn

import gymnasium
import numpy as np

from envserver.protocol.spec import Source
from envserver.worker.hosts.gymnasium import script
from envserver.worker.hosts.gymnasium.faults import NO_DEBUGGER, Fault


def prepare(source: Source) -> None:
    """Make this worker look to an env as the trainer's process would. Call it before env code."""
    _give_forks_default_signals()
    if not os.environ.get("PYTHONBREAKPOINT"):  # It may name a remote debugger, or be 0.
        sys.breakpointhook = _refuse_breakpoint
    multiprocessing.set_start_method(source.start_method, force=True)
    sys.path[:] = dict.fromkeys([*source.search_path, *sys.path])
    # The trainer's registrations are made again as their packages are imported.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    for pickled in source.registry:
        with contextlib.suppress(Exception):  # It need not be this pool's env.
            spec = script.load(pickled)
            gymnasium.registry[spec.id] = spec


def _refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    caller = sys._getframe(1)
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    raise Fault(f"hit breakpoint() at {place}, but {NO_DEBUGGER}")


def _give_forks_default_signals() -> None:
    """A fork would inherit the worker's handlers, and so ignore its parent's terminate()."""
    ours = {
        number: handler
        for number in signal.valid_signals()
        if callable(handler := signal.getsignal(number))
        and handler is not signal.default_int_handler
    }

    def restore_defaults() -> None:
        if ours:
            signal.set_wakeup_fd(-1)
        for number, handler in ours.items():
            if signal.getsignal(number) is handler:  # Otherwise the env has set its own.
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ours)
        ours.clear()

    # They are blocked during the fork, so that one that is sent at once is not lost.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, ours),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, ours),
        after_in_child=restore_defaults,
    )


class GlobalGenerators:
    """`random`, `np.random` and PyTorch's. A snapshot cannot hold them, so their use is watched."""

    def __init__(self) -> None:
        self._baseline = b""
        self._used = False

    def seed(self, seed: int, env_id: int) -> None:
        """From one env's seed and id, so that no two workers, and no env, share a stream."""
        self._used = self.were_used()
        first, second, third = np.random.SeedSequence(seed, spawn_key=[env_id]).generate_state(3)
        random.seed(int(first))
        np.random.seed(second)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(int(third))
        self._baseline = _state()

    def watch(self) -> None:
        """Draws count from the first call on."""
        self._baseline = self._baseline or _state()

    def stop_watching(self) -> None:
        """An env may draw while it is made: the result is then part of its state."""
        self._used, self._baseline = self.were_used(), b""

    def were_used(self) -> bool:
        return self._used or (bool(self._baseline) and self._baseline != _state())


def _state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
