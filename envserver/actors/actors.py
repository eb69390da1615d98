"""`Actors`: the loop on a thread of its own."""

import atexit
import threading
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from envserver.actors.loop import Loop, OnExperience, log
from envserver.actors.quota import Quota
from envserver.actors.seats import Policies, combine
from envserver.gpu.cuda import Device, Stream, stream_handle
from envserver.pool import arguments
from envserver.pool.pool import Pool
from envserver.protocol.errors import CallOrderError, InvalidRequest

_EXIT_SECONDS = 5.0

_taken: "weakref.WeakSet[Pool]" = weakref.WeakSet()  # The pools that a loop is running.
_lock = threading.Lock()


def require_free(pool: Pool) -> None:
    if not isinstance(pool, Pool):
        raise InvalidRequest(
            f"pool must come from client.open(), or be a vector env's .pool, not {pool!r:.60}"
        )
    if pool in _taken:
        raise CallOrderError("Actors are running this pool; stop() them, or open another pool")


class Actors:
    """Plays a pool in the background, calling `policy(batch) -> actions` on each buffer in turn.

    A policy may return `(actions, extras)` instead, to send a dict of arrays to the pool's replay.
    With a list of policies, each seat's gets only its own rows. With `episodes_per_env`, an env
    stops counting at that many, and the loop ends once all have. `on_experience` is called with
    each `Experience`. Any thread may call any method; an exception in the loop is raised by the
    next `pause`, `resume` or `stop`, and by every `join`.

    With a device, `stream` becomes the loop's current one, and the only one that it waits for.
    """

    def __init__(
        self,
        pool: Pool,
        policy: Policies,
        episodes_per_env: int | None = None,
        *,
        on_experience: OnExperience | None = None,
        stream: Stream = None,
    ) -> None:
        require_free(pool)
        if on_experience is not None and not callable(on_experience):
            raise InvalidRequest(f"on_experience must be a function, not {on_experience!r:.60}")
        if stream_handle(stream) is not None and not pool.device:
            raise InvalidRequest('stream is for a pool on a device; open it with device="cuda:0"')
        self.pool = pool
        self._device, self._stream = Device(pool.device) if pool.device else None, stream
        self._quota = None if episodes_per_env is None else Quota(pool, episodes_per_env)
        self._loop = Loop(pool, combine(pool, policy), self._quota, on_experience)
        self._gate = self._loop.gate
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._told = False

    def start(self) -> Self:
        """Carry on from where the pool stands; one that was never reset is reset first."""
        self._await_weights()
        with _lock:
            if self._gate.runner or self._gate.stopping:
                raise CallOrderError("Actors run once; resume() a pause, or else make new ones")
            require_free(self.pool)
            thread = threading.Thread(target=self._run, name="envserver-actors", daemon=True)
            self._gate.runner = thread
            _taken.add(self.pool)
        atexit.register(self._stop_at_exit)
        thread.start()
        return self

    def pause(self) -> None:
        """Return once no policy call is running. The loop goes on when every pause is lifted."""
        self._gate.pause()
        self._raise_new_error()

    def resume(self) -> None:
        """Lift one pause: this thread's own if it has one, or else the oldest."""
        try:
            self._await_weights()
        finally:
            self._gate.resume()
        self._raise_new_error()

    def stop(self, timeout: float | None = None) -> bool:
        """End the loop, and wait as `join` does. The steps in flight are seen through first."""
        self._gate.stop()
        ended = self._wait(timeout)
        self._raise_new_error()
        return ended

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the loop to end, and say whether it has.

        The thread that paused the loop would wait for itself, so it gets its answer at once.
        """
        holding = threading.current_thread() in self._gate.pauses and not self._gate.stopping
        ended = self._wait(0 if holding and timeout is None else timeout)
        self._told = False
        self._raise_new_error()
        return ended

    @property
    def running(self) -> bool:
        """Started and not ended, whether paused or not."""
        return self._gate.runner is not None and not self._ended.is_set()

    @property
    def loops(self) -> int:
        """Batches acted on."""
        return self._loop.loops

    @property
    def steps(self) -> int:
        """Real transitions, within the quota."""
        return self._loop.steps

    @property
    def episodes(self) -> int:
        """Finished episodes, within the quota. Where rows are agents, each one's own."""
        return self._loop.episodes

    @property
    def returns(self) -> NDArray[np.float64]:
        """Shaped (envs, episodes), and by seat where there are several; NaN until played."""
        return self._scores().returns.copy()

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Shaped (envs, episodes); 0 until played."""
        return self._scores().lengths.copy()

    def __enter__(self) -> Self:
        return self if self._gate.runner else self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _run(self) -> None:
        try:
            if self._device:
                self._device.use(self._stream)
            self._loop.run()
        except BaseException as error:
            self._error = error
            # The trainer may be waiting on a queue or a replay, and never ask.
            log.error("the actors of %s stopped: %r", self.pool.plan.env, error)
        finally:
            _taken.discard(self.pool)
            atexit.unregister(self._stop_at_exit)
            self._ended.set()

    def _await_weights(self) -> None:
        """The loop's stream would not wait for the kernels that are writing them."""
        if self._device and self._stream is not None:
            with self._device.active("waiting for the policy's weights"):
                self._device.wait(None)

    def _stop_at_exit(self) -> None:
        """A thread that is still inside native code as the interpreter ends would abort it."""
        self._gate.stop()
        if self._gate.runner and self._gate.runner.is_alive():  # Not so in a forked child.
            self._wait(_EXIT_SECONDS)

    def _wait(self, timeout: Any) -> bool:
        seconds = 0 if timeout == 0 else arguments.seconds("timeout", timeout)
        if self._gate.runner not in (None, threading.current_thread()):
            self._ended.wait(min(seconds, threading.TIMEOUT_MAX))
        return not self.running

    def _raise_new_error(self) -> None:
        if self._error and not self._told:
            self._told = True
            raise self._error

    def _scores(self) -> Quota:
        if self._quota is None:
            raise CallOrderError(
                "scores are kept only with episodes_per_env; otherwise read experience.ended"
            )
        return self._quota
