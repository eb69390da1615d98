"""A pool beside a learner, another device and JAX."""

import gc
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

import envserver
from envserver import Actors, InvalidRequest
from envserver.gpu import cuda
from tests.gpu.rigs import checksum
from tests.python_envs import Scripted
from tests.support import eventually

# ---- Another device. ----


def play_on_the_second_device(client, staging):
    def policy(batch):
        return envserver.sample_legal(batch.mask)[0]

    with client.open("ConnectFour-v0", 4, workers=1, device="cuda:1", staging=staging) as pool:
        envserver.evaluate(pool, [policy, policy], 1)
        Actors(pool, policy, 1, on_experience=lambda _: None).start().join()
    del pool
    gc.collect()


@pytest.mark.parametrize("staging", ["copier", "trainer"])
@pytest.mark.parametrize("own", [0, 1], ids=["a new thread", "a thread on cuda:0"])
def test_no_context_is_made_on_another_device(embedded, simulated, monkeypatch, staging, own):
    def play():
        cupy.ctxSetCurrent(own)
        play_on_the_second_device(embedded, staging)
        return cupy.ctxGetCurrent()

    cupy = simulated.cupy
    gc.collect()
    cupy.contexts.clear()
    monkeypatch.setenv("SIMULATED_BUSY_DEVICE", "0")  # For the copier too.
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(play).result() == own
    assert cupy.contexts == {1}


@pytest.mark.gpu
def test_no_context_is_made_on_another_real_device(real):
    if real.torch.cuda.device_count() < 2:
        pytest.skip("it takes two devices")
    program = (
        "import envserver, torch, tests.gpu.test_neighbours as here\n"
        "here.play_on_the_second_device(envserver.connect(), 'copier')\n"
        "print(*map(torch._C._cuda_hasPrimaryContext, (0, 1)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"False", b"True"]


# ---- A learner. ----


@pytest.mark.alone
@pytest.mark.parametrize("staging, copy", [("copier", False), ("trainer", True)])
def test_a_named_stream_waits_for_no_learner(embedded, rig, staging, copy):
    def play():
        for _ in range(20):
            batch, truth = pool.recv(stream=stream), twin.recv()
            pool.send(batch.buffer, rig.lean(batch.obs, stream), stream=stream)
            twin.send(truth.buffer, truth.obs[:, 2] > 0)

    settings, stream = {"device": rig.device, "staging": staging, "copy": copy}, rig.stream()
    with (
        embedded.open("CartPole-v1", 8, workers=1, **settings) as pool,
        embedded.open("CartPole-v1", 8, workers=0) as twin,
    ):
        for each in (pool, twin):
            each.async_reset(seed=0)
        play()  # Loading a kernel waits for the device.
        has_finished = rig.start_learner()
        play()
        assert not has_finished()
        assert pool.recv().obs.get().tolist() == twin.recv().obs.tolist()


@pytest.mark.alone
@pytest.mark.parametrize("mode, copy", [("next_step", False), ("disabled", True)])
def test_actors_with_a_stream_wait_for_a_learner_only_to_resume(embedded, rig, mode, copy):
    settings = {"device": rig.device, "staging": "trainer", "copy": copy, "autoreset": mode}
    seen, policy = [], lambda batch: rig.lean(batch.obs)
    with (
        embedded.open("CartPole-v1", 8, workers=1, max_episode_steps=4, **settings) as pool,
        Actors(pool, policy, on_experience=seen.append, stream=rig.stream()) as actors,
    ):
        eventually(lambda: actors.loops > 25 or not actors.running, 90)
        has_finished, before = rig.start_learner(), actors.loops
        eventually(lambda: actors.loops > before + 20 or not actors.running)
        actors.pause()
        assert not has_finished()
        actors.resume()
        assert has_finished()
    for each in seen[: before + 20]:
        assert each.action.tolist() == (each.obs.get()[:, 2] > 0).tolist()


def test_actors_refuse_what_is_no_stream_and_a_stream_without_a_device(embedded, rig):
    with embedded.open("CartPole-v1", 2, workers=0) as pool:
        for stream, message in [(7, "stream must be"), (rig.stream(), "for a pool on a device")]:
            with pytest.raises(InvalidRequest, match=message):
                Actors(pool, print, stream=stream)


def wrong_experiences(client, rig, monkeypatch, named):
    """A learner queues a slow kernel on each experience, and drops it at once."""
    monkeypatch.setattr(cuda, "_BYTES_BETWEEN_WAITS", 4 << 20)
    count, learner, inbox = 60, rig.stream(), queue.Queue(2)
    results, expected = rig.results(count), []
    if not rig.real:
        rig.cupy.slow_streams.add(learner.ptr)
    settings = {"on_experience": inbox.put, "stream": rig.stream() if named else None}
    with (
        client.open("CartPole-v1", 8, workers=0, device=rig.device) as pool,
        Actors(pool, lambda batch: np.zeros(4, int), **settings),
    ):
        for index in range(count):
            arrays = (experience := inbox.get(timeout=90)).obs, experience.next_obs
            expected.append(checksum([each.get() for each in arrays]))
            rig.checksum_late(arrays, learner, results, index)
            del experience, arrays
    assert len(set(expected)) == count
    return sum(a != b for a, b in zip(rig.collect(results), expected, strict=True))


@pytest.mark.parametrize("named", [False, True])
def test_a_dropped_experience_is_not_reused_under_a_kernel(embedded, rig, monkeypatch, named):
    assert wrong_experiences(embedded, rig, monkeypatch, named) == 0


def test_removing_the_wait_for_its_readers_gives_wrong_experience(embedded, simulated, monkeypatch):
    monkeypatch.setenv("SIMULATED_NO_WAIT_IN", "_let_go")
    assert wrong_experiences(embedded, simulated, monkeypatch, named=True) > 0


# ---- JAX. ----

_JAX = """
def from_dlpack(array):
    return array.__dlpack__(stream=None).get().astype(canonicalize_dtype(array.dtype))

def asarray(array):
    array.__cuda_array_interface__
    return array.get().astype(canonicalize_dtype(array.dtype))
"""


@pytest.fixture
def jax(rig, monkeypatch):
    """Its two ways of reading a device array, and a function that turns 64 bits on."""
    if rig.real:
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        jax = pytest.importorskip("jax")
        readers = [jax.numpy.from_dlpack, jax.numpy.asarray]
        yield readers, lambda: jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_enable_x64", False)
        return
    narrow = {"uint64": "uint32", "int64": "int32", "float64": "float32"}
    names = {"canonicalize_dtype": lambda dtype: np.dtype(narrow.get(dtype.name, dtype))}
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(dtypes=SimpleNamespace(**names)))
    exec(_JAX, names := names | {"__name__": "jax._src.dlpack"})
    yield [names["from_dlpack"], names["asarray"]], narrow.clear


def test_jax_never_halves_a_packed_mask(embedded, rig, jax):
    (readers, enable_x64), seen = jax, []
    settings = {"workers": 0, "masks": "both", "device": rig.device, "max_episode_steps": 1}
    with embedded.open("MinVertexCover-v0", 4, **settings) as pool:
        batch = pool.step(pool.reset(seed=0).mask.get().argmax(1))
        Actors(pool, lambda b: b.mask.get().argmax(1), 1, on_experience=seen.append).start().join()
    for each in (batch, batch.ended, seen[0]):
        dense = each.mask.get()
        assert dense[:, 32:64].any()
        for read in readers:
            with pytest.raises(InvalidRequest, match=r"uint64 array down to uint32.*X64"):
                read(each.mask_bits)
            words, action = (
                np.asarray(read(each.mask_bits.view("uint32"))),
                np.arange(len(dense[0])),
            )
            np.testing.assert_array_equal(words[:, action // 32] >> action % 32 & 1, dense)
    enable_x64()
    np.testing.assert_array_equal(readers[0](batch.mask_bits), batch.mask_bits.get())


def test_jax_narrows_an_observation_only_if_it_fits(embedded, rig, jax):
    def grow(env, action):
        return np.array([2**40 + 1 if action else -5]), 0, False, False, {}

    space, read = spaces.Box(-(2**62), 2**62, (1,), np.int64), jax[0][0]
    with embedded.open(lambda: Scripted(grow, space), 1, workers=0, device=rig.device) as pool:
        pool.reset()
        assert np.asarray(read(pool.step([0]).obs)).tolist() == [[-5]]
        with pytest.raises(InvalidRequest, match="int64 array down to int32"):
            read(pool.step([1]).obs)


@pytest.mark.gpu
@pytest.mark.parametrize("rig", ["real"], indirect=True)
def test_jax_computes_the_actions(embedded, rig, jax):
    with (
        embedded.open("CartPole-v1", 64, workers=1, device=rig.device) as pool,
        embedded.open("CartPole-v1", 64, workers=0) as twin,
    ):
        batch, truth = pool.reset(seed=0), twin.reset(seed=0)
        for _ in range(100):
            batch = pool.step((jax[0][0](batch.obs)[:, 2] > 0).astype("int32"))
            truth = twin.step(truth.obs[:, 2] > 0)
        assert batch.obs.get().tolist() == truth.obs.tolist()
