"""Pools whose batches arrive on a CUDA device.

    workers -> pinned segment -> (copier, or this process) -> slab -> views, or owned copies

Two waits keep this right. A batch is handed over only once its copy has landed, so any stream
may read it. A buffer is sent again only once the kernels queued on its views have run.
"""

import contextlib
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envserver._native.board import CommandQueue
from envserver.gpu.cuda import Device, Stream, is_on_device, stream_handle
from envserver.gpu.launch import Copier
from envserver.gpu.slabs import Arrays, Slabs
from envserver.gpu.staging import Uploader, ended_runs
from envserver.pool import actions as action_checks
from envserver.pool import arguments, seeds, spaces
from envserver.pool.batch import Batch, Ended
from envserver.pool.pool import Pool
from envserver.pool.transport import SLICE_NS, Backend, Timeout, Transport
from envserver.protocol import messages as m
from envserver.protocol.errors import EnvServerError, InvalidRequest, StepTimeout, WorkerCrashed
from envserver.transports.local import LocalTransport

_REVIVE = "Call reset() to start the pool again."


def open_on_device(
    backend: Backend, request: m.Open, device: object, copy: bool, staging: str | None
) -> Pool:
    """`device` is a name, or a torch.device. It is checked before anything is leased."""
    if staging is not None:
        arguments.choice("staging", staging, ("copier", "trainer"))
    if str(device) == "cpu":
        return Pool(backend.open(request), copy, backend)
    cuda = Device(str(device))
    link = backend.open(request)
    try:
        if isinstance(link, LocalTransport) and staging != "trainer":
            return CopierPool(link, copy, backend, Slabs(cuda, link.layout), request.step_timeout)
        if staging == "copier":
            raise InvalidRequest(
                'staging="copier" needs a pool in shared memory, from one server on this machine; '
                "leave staging out"
            )
        return PinnedPool(link, copy, backend, Slabs(cuda, link.layout))
    except BaseException:
        link.close()
        raise


class DevicePool(Pool):
    """docs/gpu.md says which fields are on the device, and what `stream` promises."""

    staging: str

    def __init__(self, link: Transport, copy: bool, keeper: object, slabs: Slabs) -> None:
        link.board.copies_final_obs = False
        self._cuda = cuda = slabs.device
        self._slabs = slabs
        with cuda.active("making a stream"):
            self._download_stream = cuda.new_stream()
        self._owning = copy
        self._readers: dict[int, Stream] = {}  # The stream that each buffer was received for.
        super().__init__(link, False, keeper)
        self.device = cuda.name

    def async_reset(self, seed: seeds.Seed = None, where: Any = None) -> None:
        super().async_reset(seed, self.to_host(where, name="where"))

    def step(self, actions: Any, *, stream: Stream = None) -> Batch:
        self.send(None, actions, stream=stream)
        return self._deliver(None, stream)

    def send(self, buffer: int | None, actions: Any, *, stream: Stream = None) -> None:
        """`stream` is the one that computes `actions` and reads this buffer's views."""
        stream_handle(stream)
        if buffer is not None:
            buffer = arguments.whole("buffer", buffer, 0, len(self.buffer_slices) - 1)
        self._require_playing("stepping")
        if is_on_device(actions):
            self._check_shape(buffer, tuple(actions.shape))
        actions = self.to_host(actions, stream=stream, name="actions")
        self._release(self._buffers(buffer), stream)
        super().send(buffer, actions)

    def recv(self, buffer: int | None = None, *, stream: Stream = None) -> Batch:
        """`stream` is the only one that will read the batch; without it, any may."""
        return self._deliver(self._in_flight(buffer), stream)

    def to_host(self, value: Any, *, stream: Stream = None, name: str = "the array") -> Any:
        """Device arrays as NumPy's, in dicts and tuples too, once `stream` has computed them."""
        if isinstance(value, Mapping):
            return {key: self.to_host(value[key], stream=stream, name=name) for key in value}
        if isinstance(value, tuple):
            return tuple(self.to_host(part, stream=stream, name=name) for part in value)
        if not is_on_device(value):
            return value
        with self._cuda.active(f"reading {name}"):
            array = self._cuda.borrow(name, value, self._download_stream)
            self._await_writers(stream_handle(stream))
            return self._cuda.download(array, self._download_stream.ptr)

    def close(self) -> None:
        if self.closed:  # Or a forked child's, which must not touch CUDA.
            return
        try:
            super().close()
        finally:
            self._stop_staging()
            self._slabs = self._board  # type: ignore[assignment]  # It says "closed" when used.
            with contextlib.suppress(EnvServerError), self._cuda.active("freeing memory"):
                self._cuda.free_dropped_blocks()

    # ---- What the two ways of staging differ in. ----

    def _stage(self, buffers: Sequence[int]) -> None:
        """Return once these buffers, which are in flight, are whole in their slabs."""
        raise NotImplementedError

    def _stage_ahead(self) -> None:
        """Have the other finished buffers travel while the trainer thinks, as a copier does."""

    def _stop_staging(self) -> None:
        raise NotImplementedError

    # ---- Handing a batch over. ----

    def _receive(self, buffer: int | None) -> Batch:
        return self._deliver(buffer, None)

    def _deliver(self, buffer: int | None, stream: Stream) -> Batch:
        """The board gives the batch up last, so that Ctrl-C or a full device does not lose it."""
        handle, buffers = stream_handle(stream), self._buffers(buffer)
        self._stage(buffers)
        ended = [sum(n for _, n in ended_runs(self._board, self._layout, b)) for b in buffers]
        if self._owning or len(buffers) > 1:
            arrays = self._slabs.copies(buffers, ended, handle)
        else:
            arrays = self._slabs.views(buffers[0], ended[0])
            self._readers[buffers[0]] = stream
        self._stage_ahead()
        obs, final_obs = (self._observation(arrays, prefix) for prefix in ("obs", "ended.obs"))
        batch = super()._receive(buffer)
        try:
            batch.obs, batch.ended.obs = obs, final_obs
            for name, array in arrays.items():
                owner, _, field = name.rpartition(".")
                setattr(batch.ended if owner else batch, field, array)
            if batch.restarted is not None:
                batch.restarted = batch.restarted.copy()
        except KeyboardInterrupt:
            self._board.put_back(buffer)
            raise
        return batch

    def _observation(self, arrays: Arrays, prefix: str) -> Any:
        """Takes its leaves out of `arrays`."""
        if f"{prefix}.0" not in arrays:
            return None
        leaves = tuple(arrays.pop(f"{prefix}.{leaf}") for leaf in range(self._layout.leaves))
        return spaces.assemble(self.plan.spec.observation, leaves)

    # ---- Taking a buffer back. ----

    def _ring_reset(self, flags: Any, values: Any) -> None:
        self._release(self._buffers(None), None)
        super()._ring_reset(flags, values)

    def _release(self, buffers: Sequence[int], stream: Stream) -> None:
        """Let the kernels that read these buffers' views finish, before a copy overwrites them."""
        if readers := [self._readers[each] for each in buffers if each in self._readers]:
            handles = {stream_handle(each) for each in (stream, *readers)}
            with self._cuda.active("waiting for the kernels that read a batch"):
                for handle in [None] if None in handles else handles:
                    self._cuda.wait(handle)

    def _await_writers(self, stream: int | None) -> None:
        """DLPack orders a read after its producer's current stream only, and there are others."""
        self._cuda.wait(stream)

    def _check_shape(self, buffer: int | None, shape: tuple[int, ...]) -> None:
        """Before the download, since an array passed by mistake may be huge."""
        rows = slice(0, self.num_envs) if buffer is None else self.buffer_slices[buffer]
        if shape != (rows.stop - rows.start, *self.plan.spec.action.shape):
            action_checks.conform(np.broadcast_to(0, shape), self._layout, rows)

    def _buffers(self, buffer: int | None) -> Sequence[int]:
        return range(len(self.buffer_slices)) if buffer is None else (buffer,)


class CopierPool(DevicePool):
    """A process of its own copies each buffer as soon as the workers finish it."""

    staging = "copier"

    def __init__(
        self, link: LocalTransport, copy: bool, keeper: object, slabs: Slabs, step_timeout: float
    ) -> None:
        self._step_timeout = step_timeout
        self._descriptor = link.descriptor
        # The link's own board leaves the copier out, so that its waits blame only workers.
        self._followed = CommandQueue(link.memory, link.layout, Batch, Ended)
        self._followed.followed = True
        self._copier: Copier | None = None
        super().__init__(link, copy, keeper, slabs)
        self._start_copier()

    def disown(self) -> None:
        super().disown()
        if self._copier:
            self._copier.disown()

    def _start_copier(self) -> None:
        self._copier = Copier(self._cuda.name, self.plan, self._descriptor, self._slabs)

    def _stop_staging(self) -> None:
        if self._copier:
            self._copier.close()
        self._followed = self._board

    def _stage(self, buffers: Sequence[int]) -> None:
        self._wait(self._board.ticket_of(buffers[-1]))

    def _wait(self, ticket: int) -> None:
        if not self._followed.wait(ticket, SLICE_NS):
            self._guarded(lambda: self._await_copier(ticket))

    def _await_copier(self, ticket: int) -> None:
        self._link.wait(ticket, self._check_copier)
        patience = Timeout(self._step_timeout)
        while not self._followed.wait(ticket, SLICE_NS):
            self._check_copier()
            if patience.is_spent() and self._copier:
                self._copier.kill()
                raise StepTimeout(
                    f"the copier for {self.device} did not finish within step_timeout="
                    f"{self._step_timeout:g} s, so it was killed. {_REVIVE}"
                )

    def _check_copier(self) -> None:
        if self._copier and not self._copier.alive:
            story = self._copier.obituary()
            raise WorkerCrashed(f"the copier for {self.device} {story}\n{_REVIVE}")

    def _perform(self, order: m.Order) -> m.Answer:
        self._require_alive()
        self._wait(self._board.ticket)  # Or a run of orders could lap the copier on the ring.
        return super()._perform(order)

    def _start_over(self) -> None:
        if self._copier and not self._copier.alive and not self.closed:
            self._board.abandon()  # The new copier knows nothing of what was in flight.
            self._copier.close()
            self._start_copier()
        super()._start_over()


class PinnedPool(DevicePool):
    """The trainer makes the copies, from a segment or a remote pool's mirror that it has pinned."""

    staging = "trainer"

    def __init__(self, link: Transport, copy: bool, keeper: object, slabs: Slabs) -> None:
        self._uploader = Uploader(
            slabs.device, link.memory, link.layout, link.board, slabs.pointers
        )
        self._finalizer = weakref.finalize(self, _unpin, self._uploader, slabs)
        self._started: dict[int, int] = {}  # The ticket that each buffer's last copy was for.
        self._uploading = threading.Lock()  # Against `close` from another thread.
        super().__init__(link, copy, keeper, slabs)

    def disown(self) -> None:
        super().disown()
        self._finalizer.detach()
        self._uploading = threading.Lock()

    def _stop_staging(self) -> None:
        with self._uploading:
            self._finalizer()
            self._uploader = self._board  # type: ignore[assignment]

    def _stage(self, buffers: Sequence[int]) -> None:
        for buffer in buffers:
            self._wait(self._board.ticket_of(buffer))
            self._start_copy(buffer)
        for buffer in buffers:
            self._uploader.finish(buffer)

    def _stage_ahead(self) -> None:
        for buffer in self.in_flight:
            if self._board.wait(self._board.ticket_of(buffer), 0):
                self._start_copy(buffer)

    def _start_copy(self, buffer: int) -> None:
        with self._uploading:
            if self._started.get(buffer) != (ticket := self._board.ticket_of(buffer)):
                self._uploader.start(buffer)
                self._started[buffer] = ticket


def _unpin(uploader: Uploader, _slabs: Slabs) -> None:
    """Holds the slabs until the last copy has landed. A device that has failed pins nothing."""
    with contextlib.suppress(EnvServerError):
        uploader.close()
