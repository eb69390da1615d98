"""A pool's batches on a CUDA device, and its actions back from there.

    workers -> pinned segment -> (copier, or this process) -> slab -> views, or owned copies

Two waits keep this right. A batch is handed over only once its copy has landed, so any stream
may read it. A buffer is sent again only once the kernels queued on its views have run.
"""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from envserver._native.queue import CommandQueue
from envserver.gpu.cuda import Device, Stream, is_on_device, stream_handle
from envserver.gpu.launch import Copier
from envserver.gpu.slabs import Arrays, Slabs
from envserver.gpu.staging import Uploader
from envserver.protocol.errors import EnvServerError, InvalidRequest, StepTimeout, WorkerCrashed
from envserver.protocol.timeouts import SLICE_NS, Timeout
from envserver.shm.layout import Layout

_REVIVE = "Call reset() to start the pool again."

_Wait = Callable[[tuple[int, ...]], None]  # Returns once the queue says that these are finished.
_Done = Callable[[int], Any]


class Stager:
    """docs/guides/gpu.md says which fields are on the device, and what `stream` promises.

    Given the segment's `descriptor`, a copier process uploads. Otherwise the trainer does.
    """

    def __init__(
        self,
        device: Device,
        layout: Layout,
        memory: mmap.mmap,
        queue: CommandQueue,
        copy: bool,
        descriptor: int | None,
        step_timeout: float,
    ) -> None:
        self.device, self._layout, self._queue = device, layout, queue
        self.staging = "trainer" if descriptor is None else "copier"
        self._owning = copy
        self._readers: dict[int, Stream] = {}  # The stream that each buffer was received for.
        self._slabs = slabs = Slabs(device, layout)
        self._fields: dict[tuple[bool, str], list[int]] = {}  # Their columns, in Ended or not.
        for index, column in enumerate(slabs.columns):
            self._fields.setdefault((column.role == "final", column.field), []).append(index)
        with device.active("making a stream"):
            self._download_stream = device.new_stream()
        self.uploads = (
            _TrainerUploads(Uploader(device, memory, layout, queue, slabs.pointer), queue, slabs)
            if descriptor is None
            else _CopierUploads(lambda: Copier(layout.plan, descriptor, slabs), queue, step_timeout)
        )
        self.watch, self.revive = self.uploads.watch, self.uploads.revive
        self.disown = self.uploads.disown

    def collect(self, buffers: Sequence[int], stream: Stream, wait: _Wait) -> Arrays:
        """These buffers' arrays. The queue gives the batch up later, so no error here loses it."""
        handle = stream_handle(stream := self.device.named(stream))
        self.uploads.stage(buffers, wait)
        ended = [sum(self._queue.ended_counts(buffer)) for buffer in buffers]
        if self._owning or len(buffers) > 1:
            arrays = self._slabs.copies(buffers, ended, handle)
        else:
            arrays = self._slabs.views(buffers[0], ended[0], handle)
            self._readers[buffers[0]] = stream
        if not self._owning and len(buffers) > 1:
            for buffer in buffers:
                self._readers.pop(buffer, None)
        self.uploads.stage_ahead()
        return arrays

    def fill(self, batch: Any, arrays: Arrays) -> None:
        """Several columns of one field make a tuple, as they do on the host."""
        for (is_final, field), columns in self._fields.items():
            value = arrays[columns[0]] if len(columns) == 1 else tuple(arrays[i] for i in columns)
            setattr(batch.ended if is_final else batch, field, value)

    def take_back(self, buffers: Sequence[int], actions: Any, stream: Stream) -> Any:
        """The actions on the host, once the buffers may be sent again."""
        handle = stream_handle(self.device.named(stream))
        if is_on_device(actions):
            rows = sum(map(self._slabs.rows.__getitem__, buffers))
            if actions.shape != (shape := (rows, *self._layout.plan.spec.action.shape)):
                raise InvalidRequest(  # Before it is fetched, since it may be huge.
                    f"actions must have shape {shape}, one row for each env, not "
                    f"{tuple(actions.shape)}"
                )
            with self.device.active("reading actions"):
                actions = self.device.fetch("actions", actions, handle, self._download_stream)
        elif type(actions) is not np.ndarray:
            actions = self.to_host(actions, stream, "actions")
        self.release(buffers, stream)
        return actions

    def release(self, buffers: Sequence[int], stream: Stream) -> None:
        """Let the kernels that read these buffers' views finish, before a copy overwrites them."""
        if readers := [self._readers[each] for each in buffers if each in self._readers]:
            handles = {stream_handle(each) for each in (self.device.named(stream), *readers)}
            with self.device.active("waiting for the kernels that read a batch"):
                for handle in [None] if None in handles else handles:
                    self.device.wait(handle)
        self.uploads.forget(buffers)

    def to_host(self, value: Any, stream: Stream, name: str) -> Any:
        if isinstance(value, Mapping):
            return {key: self.to_host(value[key], stream, name) for key in value}
        if isinstance(value, tuple):  # One that needs no change keeps its type, as a graph must.
            parts = tuple(self.to_host(part, stream, name) for part in value)
            return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
        if not is_on_device(value):
            return value
        handle = stream_handle(self.device.named(stream))
        with self.device.active(f"reading {name}"):
            return self.device.fetch(name, value, handle, self._download_stream)

    def to_device(self, array: Any) -> Any:
        return self._slabs.upload(array)

    def close(self) -> None:
        self.uploads.close()
        with contextlib.suppress(EnvServerError), self.device.active("freeing memory"):
            self.device.free_dropped_blocks()


class _Uploads:
    """What the two ways of staging differ in.

    Their `stage` returns once some buffers, which are in flight, are whole in the slab.
    """

    def stage_ahead(self) -> None:
        """Have the other finished buffers travel while the trainer thinks."""

    def forget(self, buffers: Sequence[int]) -> None:
        """They are about to be sent again."""

    def watch(self, done: _Done) -> _Done:
        return done

    def revive(self) -> None:
        pass


class _CopierUploads(_Uploads):
    """A process of its own copies each buffer as soon as the workers finish it."""

    def __init__(self, start: Callable[[], Copier], queue: CommandQueue, seconds: float) -> None:
        self._start, self._queue, self._seconds = start, queue, seconds
        queue.want_news()
        queue.awaits_copier = True
        self.copier = start()

    def stage(self, buffers: Sequence[int], wait: _Wait) -> None:
        if not self._queue.wait(which := tuple(buffers), SLICE_NS):
            wait(which)

    def watch(self, done: _Done) -> _Done:
        """The transport watches the workers. The copier's time runs while it has all to do."""
        timeout = None

        def watched(timeout_ns: int) -> Any:
            nonlocal timeout
            if result := done(timeout_ns):
                return result
            if not self.copier.alive:
                raise WorkerCrashed(f"{self.copier} {self.copier.describe_death()}\n{_REVIVE}")
            timeout = None if self._queue.late(None) else timeout or Timeout(self._seconds)
            if timeout and timeout.is_spent():
                self.copier.kill()
                raise StepTimeout(
                    f"{self.copier} did not finish within step_timeout={self._seconds:g} s, so it "
                    f"was killed. {_REVIVE}"
                )
            return result

        return watched

    def revive(self) -> None:
        if not self.copier.alive:
            self.copier.close()
            self.copier = self._start()

    def close(self) -> None:
        self.copier.close()

    def disown(self) -> None:
        self.copier.disown()


class _TrainerUploads(_Uploads):
    """The trainer makes the copies, from a segment or a remote pool's mirror that it has pinned."""

    def __init__(self, uploader: Uploader, queue: CommandQueue, slabs: Slabs) -> None:
        self._uploader, self._queue, self._device = uploader, queue, slabs.device
        self._finalizer = weakref.finalize(self, _unpin, uploader, slabs)
        self._started: set[int] = set()  # Those whose latest results are on their way.
        self._uploading = threading.Lock()  # Against `close` from another thread.

    def stage(self, buffers: Sequence[int], wait: _Wait) -> None:
        for buffer in buffers:
            if not self._queue.wait((buffer,), 0):
                wait((buffer,))
            self._start(buffer)
        with self._device.active("copying a batch"):
            for buffer in buffers:
                self._uploader.finish(buffer)

    def stage_ahead(self) -> None:
        for buffer in self._queue.in_flight():
            if buffer not in self._started and self._queue.wait((buffer,), 0):
                self._start(buffer)

    def forget(self, buffers: Sequence[int]) -> None:
        self._started.difference_update(buffers)

    def close(self) -> None:
        with self._uploading:
            self._finalizer()

    def disown(self) -> None:
        self._finalizer.detach()

    def _start(self, buffer: int) -> None:
        with self._uploading:
            if buffer not in self._started and self._finalizer.alive:
                with self._device.active("copying a batch"):
                    self._uploader.start(buffer)
                self._started.add(buffer)


def _unpin(uploader: Uploader, _slabs: Slabs) -> None:
    """Holds the slab until the last copy has landed. A device that has failed pins nothing."""
    with contextlib.suppress(EnvServerError):
        uploader.close()
