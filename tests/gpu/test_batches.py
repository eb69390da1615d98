"""A device pool gives what a host pool gives, with each field where the docs say."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

import envserver
from envserver import InvalidRequest
from tests.gpu.rigs import assert_same_batches, device_fields, fetched
from tests.remote_support import listening_server
from tests.support import fixture_env, plain

COUNTDOWN = fixture_env("countdown")


@pytest.mark.parametrize(
    "env, settings, staging, copy",
    [
        ("ConnectFour-v0", {"masks": "both", "buffers": 3}, "copier", True),
        ("ConnectFour-v0", {"masks": "packed", "autoreset": "next_step"}, "trainer", False),
        (fixture_env("mirror"), {"buffers": 1, "on_crash": "restart"}, "copier", False),
        (fixture_env("mirror"), {"buffers": 4}, "trainer", True),
    ],
)
def test_every_field_matches_a_host_pool(embedded, rig, env, settings, staging, copy):
    with (
        embedded.open(
            env, 23, workers=2, device=rig.device, staging=staging, copy=copy, **settings
        ) as pool,
        embedded.open(env, 23, workers=1, **settings) as twin,
    ):
        assert (pool.device, pool.staging, twin.device) == (rig.device, staging, None)
        assert_same_batches(pool, twin, rig)


def test_remote_and_spread_pools_stage_in_the_trainer(embedded, rig):
    with listening_server() as server:
        for address, copy in [(server.tcp, False), ([server.address, server.tcp], True)]:
            with (
                envserver.connect(address, server.key) as client,
                embedded.open("ConnectFour-v0", 23, workers=1) as twin,
            ):
                with pytest.raises(InvalidRequest, match="needs a pool in shared memory"):
                    client.open("ConnectFour-v0", 23, device=rig.device, staging="copier")
                pool = client.open("ConnectFour-v0", 23, device=rig.device, copy=copy)
                assert pool.staging == "trainer"
                assert_same_batches(pool, twin, rig)


def test_a_vector_env_matches_the_hosts_but_for_float32_rewards(rig):
    settings = {"autoreset_mode": "same_step", "workers": 1, "max_episode_steps": 3}
    rng, mask = np.random.default_rng(0), np.arange(6) % 2 == 0
    with (
        envserver.make_vec("MinVertexCover-v0", 6, device=rig.device, **settings) as ours,
        envserver.make_vec("MinVertexCover-v0", 6, **settings) as theirs,
    ):
        expected = theirs.reset(seed=0)
        assert plain(fetched(ours.reset(seed=0))) == plain(expected)
        for _ in range(6):
            actions = envserver.sample_legal(expected[-1]["action_mask"], rng=rng)[0]
            result, expected = ours.step(rig.put(actions)), list(theirs.step(actions))
            assert all(isinstance(each, rig.cupy.ndarray) for each in result[1:4])
            expected[1] = np.float32(expected[1])
            assert plain(fetched(result)) == plain(expected)
        assert expected[-1]["final_info"]["action_mask"].any()
        assert plain(fetched(ours.reset(options={"reset_mask": rig.put(mask)}))) == plain(
            theirs.reset(options={"reset_mask": mask})
        )


def test_a_restored_pool_shows_the_snapshot(embedded, rig):
    with embedded.open("CartPole-v1", 5, device=rig.device) as pool:
        first = fetched(pool.reset(seed=0))
        blob = pool.snapshot()
        pool.step([1] * 5)
        assert plain(fetched(pool.restore(blob))) == plain(first)


@pytest.mark.parametrize("staging", ["copier", "trainer"])
@pytest.mark.parametrize("copy", [False, True])
def test_arrays_are_aligned_and_outlive_the_pool(embedded, rig, staging, copy):
    pool = embedded.open(COUNTDOWN, 7, workers=1, device=rig.device, staging=staging, copy=copy)
    pool.async_reset()
    batches = pool.drain()
    if copy:
        pool.step([0] * 7)
    if rig.real or not copy:  # The simulated heap is NumPy's.
        assert not any(each.data.ptr % 256 for each in device_fields(batches[1]))
    pool.close()
    del pool
    gc.collect()
    assert batches[1].obs.get().tolist() == [[4, 0, 0], [5, 0, 0], [6, 0, 0]]


def test_device_actions_may_be_strided_and_get_the_usual_checks(embedded, rig):
    settings = {"device": rig.device, "staging": "trainer", "options": {"period": 9}}
    with embedded.open(COUNTDOWN, 3, **settings) as pool:
        pool.reset()
        for actions, message in [
            (np.array([0, 3, 0]), "action 3 for env 1"),
            (np.float32([0, 0, np.nan]), "action nan for env 2"),
            (np.float16([0.5, 0, 0]), "action 0.5 for env 0"),
            (np.zeros((3, 1)), r"must have shape \(3,\).* not \(3, 1\)"),
            (np.zeros(0), r"must have shape \(3,\)"),
            (np.zeros(3, np.complex64), "must be real numbers"),
        ]:
            with pytest.raises(InvalidRequest, match=message):
                pool.step(rig.put(actions))
        for call in (lambda: pool.step([0] * 3, stream=7), lambda: pool.step([0] * 3, stream="0")):
            with pytest.raises(InvalidRequest, match="stream must be"):
                call()
        assert pool.get("step").tolist() == [0] * 3
        table = rig.put(np.array([[9, 2], [9, 0], [9, 1]]))
        assert pool.step(table[:, 1]).reward.get().tolist() == [12, 10, 11]
        backwards = rig.cupy.from_dlpack(table)[::-1, 1]
        assert pool.step(backwards).reward.get().tolist() == [11, 20, 22]


def test_another_librarys_actions_are_read_on_the_stream_that_it_was_given(embedded, simulated):
    """As JAX does, this library queues its work only once asked for the array."""

    class Foreign:
        shape, refusal = (2,), None

        def __dlpack_device__(self):
            return 2, 1

        def __dlpack__(self, *, stream):
            if self.refusal:
                raise self.refusal
            return simulated.put_late(np.array([2, 1]), SimpleNamespace(ptr=stream))

    with embedded.open(COUNTDOWN, 2, device=simulated.device, staging="trainer") as pool:
        pool.reset()
        with simulated.cupy.cuda.Device(1):
            (own := simulated.stream()).use()
            assert pool.step(Foreign(), stream=simulated.stream()).reward.tolist() == [12, 11]
            assert simulated.cupy.cuda.get_current_stream() is own
        Foreign.refusal = BufferError("use tensor.detach()")
        with pytest.raises(InvalidRequest, match=r"actions cannot be read .*detach"):
            pool.step(Foreign())


def test_actions_on_another_device_are_refused(embedded, simulated):
    with embedded.open(COUNTDOWN, 2, device="cuda:0", staging="trainer") as pool:
        pool.reset()
        with pytest.raises(InvalidRequest, match="must be on cuda:0 or the host, not cuda:1"):
            pool.step(simulated.put(np.zeros(2)))


def test_plain_cuda_is_the_current_device_and_cpu_is_a_host_pool(embedded, simulated):
    with (
        simulated.cupy.cuda.Device(1),
        embedded.open(COUNTDOWN, 2, device="cuda", staging="trainer") as pool,
    ):
        assert pool.device == "cuda:1"
    with embedded.open(COUNTDOWN, 2, device="cpu") as pool:
        assert pool.device is None and isinstance(pool.reset().obs, np.ndarray)


@pytest.mark.parametrize("mode", ["same_step", "disabled"])
def test_evaluate_and_actors_play_as_on_the_host(embedded, rig, mode):
    """On a real device these run CuPy's kernels, which the pool itself never does."""

    def play(**device):
        rng, seen = np.random.default_rng(0), []

        def policy(batch):
            actions = envserver.sample_legal(batch.mask, rng=rng)[0]
            return rig.put(actions) if device else actions

        with embedded.open("ConnectFour-v0", 6, workers=1, autoreset=mode, **device) as pool:
            scores = envserver.evaluate(pool, [policy, policy], 2, seed=0)
            pool.reset(seed=1)
            envserver.Actors(pool, policy, 1, on_experience=seen.append).start().join()
        return plain(scores), [plain(fetched(each)) for each in seen]

    assert play(device=rig.device, staging="trainer", copy=False) == play()


@pytest.mark.gpu
def test_torch_takes_every_field_without_a_copy(embedded, real):
    torch = real.torch
    with embedded.open("ConnectFour-v0", 9, masks="both", device=torch.device("cuda", 0)) as pool:
        for array in device_fields(pool.reset(seed=0)):
            tensor = torch.from_dlpack(array)
            assert (tensor.device, tensor.shape) == (torch.device("cuda", 0), array.shape)
            assert not array.size or tensor.data_ptr() == array.data.ptr
        with pytest.raises(InvalidRequest, match="detach"):
            pool.step(torch.zeros(9, device="cuda:0", requires_grad=True))
        pool.step(torch.zeros(9, dtype=torch.int64).pin_memory())
        pool.step(torch.zeros((), device="cuda:0").expand(9), stream=torch.cuda.current_stream())
