"""What a trainer does on a device, on the simulated one and on a real one alike."""

import contextlib

import msgspec
import numpy as np

import envserver
from tests.support import plain

_WEIGHTS = np.random.default_rng(0).integers(1, 1 << 20, 1 << 22)
_SLOW_CYCLES = 400_000  # About 0.2 ms: longer than the workers and the copier take to answer.
_LEARNER_CYCLES = 4_000_000_000  # About 2 s.


def device_fields(batch):
    """Every array of a batch that belongs on the device, in a fixed order."""
    ended = batch.ended
    fields = [batch.obs, batch.reward, batch.terminated, batch.truncated, batch.mask]
    fields += [batch.mask_bits, batch.player, batch.exact_reward]
    return list(_leaves((*fields, ended.obs, ended.mask, ended.mask_bits)))


def _leaves(value):
    if isinstance(value, dict | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif value is not None:
        yield value


def checksum(arrays):
    data = np.frombuffer(b"".join(array.tobytes() for array in arrays), np.uint8)
    return int(data @ _WEIGHTS[: len(data)])


def fetched(value, writeable=True):
    """A batch, an info or an array with all that was on the device brought to the host."""
    if isinstance(value, msgspec.Struct):
        return type(value)(**fetched(msgspec.structs.asdict(value), writeable))
    if isinstance(value, dict):
        return {name: fetched(each, writeable) for name, each in value.items()}
    if isinstance(value, tuple):
        return tuple(fetched(each, writeable) for each in value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.fromiter((fetched(each) for each in value), object, len(value))
    if hasattr(value, "__cuda_array_interface__"):
        value = value.get()
        value.flags.writeable = writeable
    return value


def legal_actions(rng, batch, space):
    if batch.mask is None and batch.mask_bits is None:
        return rng.integers(2, size=(len(batch.env_ids), *space.shape))
    masks = batch.mask_bits if batch.mask is None else batch.mask
    return envserver.sample_legal(masks, rng=rng)[0]


def assert_same_batches(pool, twin, rig):
    """Whole steps, single buffers in any order, orders between them, and partial resets."""
    rng = np.random.default_rng(0)

    def same(batch, truth):
        assert all(isinstance(each, rig.cupy.ndarray) for each in device_fields(batch))
        assert isinstance(batch.ended.returns, np.ndarray)
        assert plain(fetched(batch)) == plain(truth)
        return truth

    last, endings = same(pool.reset(seed=3), twin.reset(seed=3)), 0
    for _ in range(25):
        actions = legal_actions(rng, last, pool.action_space)
        last = same(pool.step(rig.put(actions)), twin.step(actions))
        endings += len(last.ended.rows)
        actions = legal_actions(rng, last, pool.action_space)
        for buffer in rng.permutation(len(pool.buffer_slices)):
            for each in (pool, twin):
                each.send(buffer, actions[pool.buffer_slices[buffer]])
        assert plain(pool.last_episodes().lengths) == plain(twin.last_episodes().lengths)
        for buffer in rng.permutation(len(pool.buffer_slices)):
            same(pool.recv(buffer), twin.recv(buffer))
        where = rng.random(pool.num_envs) < 0.02
        last = same(pool.reset(where=rig.put(where)), twin.reset(where=where))
    assert endings


class _Tensor:
    """As torch's, it is exported after the work on torch's current stream."""

    record_stream = None

    def __init__(self, cupy, array, current_stream):
        self._cupy, self._array, self._current, self.shape = (
            cupy,
            array,
            current_stream,
            array.shape,
        )

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, *, stream):
        if stream != -1:
            self._cupy.order(stream, self._current)
        return self._array


class SimulatedRig:
    real = False
    device = "cuda:1"  # Not the thread's own, so that a call outside `active()` is refused.

    def __init__(self, cupy):
        self.cupy = cupy

    @contextlib.contextmanager
    def on_device(self):
        before = self.cupy.ctxGetCurrent()
        self.cupy.setDevice(1)
        yield
        self.cupy.ctxSetCurrent(before)

    def stream(self):
        with self.on_device():
            return self.cupy.cuda.Stream(non_blocking=True)

    def put(self, array):
        with self.on_device():
            return self.cupy.asarray(array)

    def put_late(self, array, stream):
        """An array that holds 99s until a slow kernel on `stream` has run."""
        late, values = self.put(np.full_like(array, 99)), array.copy()
        self.cupy.launch(stream.ptr, lambda: np.copyto(late.as_kernels_see_it(), values))
        return late

    def start_learner(self):
        """Queue long work on the default stream. The result says whether it has finished."""
        finished, stream = [], self.cupy.default_stream(1)
        self.cupy.slow_streams.add(stream)
        self.cupy.launch(stream, lambda: finished.append(True))
        return lambda: bool(finished)

    def lean(self, obs, stream=None):
        """CartPole's actions, as torch would compute them on `stream` or the thread's own."""
        cupy = self.cupy
        with self.on_device():
            handle = (stream or cupy.get_current_stream()).ptr
            seen = obs.__dlpack__(stream=handle or 1).as_kernels_see_it()
            actions = cupy.asarray(np.full(len(obs), 99))
            cupy.launch(handle, lambda: np.copyto(actions.as_kernels_see_it(), seen[:, 2] > 0))
        return _Tensor(cupy, actions, handle if stream is None else 0)

    def results(self, count):
        return np.zeros(count, np.int64)

    def checksum_late(self, arrays, stream, results, index):
        """Queue a slow kernel that reads the arrays. As a real one, it does not keep them alive."""
        seen = [array.as_kernels_see_it() for array in arrays]
        self.cupy.launch(stream.ptr, lambda: results.put(index, checksum(seen)))

    def collect(self, results):
        self.cupy.finish_everything()
        return results.tolist()


class CudaRig:
    real = True
    device = "cuda:0"

    def __init__(self, cupy, torch):
        self.cupy, self.torch = cupy, torch
        self._weights = self.put(_WEIGHTS)

    def stream(self):
        return self.torch.cuda.Stream(self.device)

    def put(self, array):
        tensor = self.torch.from_numpy(array.copy()).to(self.device)
        self.torch.cuda.synchronize(self.device)
        return tensor

    def put_late(self, array, stream):
        values, late = self.put(array), self.put(np.full_like(array, 99))
        with self.torch.cuda.stream(stream):
            self.torch.cuda._sleep(10 * _SLOW_CYCLES)
            late.copy_(values)
        values.record_stream(stream)
        return late

    def start_learner(self):
        self.torch.cuda._sleep(_LEARNER_CYCLES)
        return self.torch.cuda.default_stream(self.device).query

    def lean(self, obs, stream=None):
        with self.torch.cuda.stream(stream):
            return (self.torch.from_dlpack(obs)[:, 2] > 0).long()

    def results(self, count):
        return self.put(np.zeros(count, np.int64))

    def checksum_late(self, arrays, stream, results, index):
        torch = self.torch
        with torch.cuda.stream(stream):
            tensors = [torch.from_dlpack(array).reshape(-1) for array in arrays]
            parts = [tensor.view(torch.uint8) for tensor in tensors if len(tensor)]
            torch.cuda._sleep(_SLOW_CYCLES)
            data = torch.cat(parts)
            results[index] = (data * self._weights[: len(data)]).sum()

    def collect(self, results):
        self.torch.cuda.synchronize(self.device)
        return results.tolist()
