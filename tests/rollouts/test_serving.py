"""Rollouts on a shared server: its limits, and a link that fails."""

import numpy as np
import pytest

import envserver
from envserver import OutOfCapacity, StepTimeout
from tests.policies import assert_twin_agrees, linear, policy
from tests.remote_support import Relay, listening_server
from tests.support import eventually, plain


@pytest.fixture(scope="module")
def server():
    with listening_server("--memory", "600MB") as server:
        yield server


def test_a_cut_link_loses_and_repeats_nothing_and_limits_change_nothing(server, embedded):
    relay = Relay(server.tcp)
    with (
        envserver.connect(relay.address, key=server.key) as client,
        client.open("CartPole-v1", 50, workers=1) as pool,
        embedded.open("CartPole-v1", 50, workers=0) as twin,
    ):
        pool.set_policy(linear(pool))
        pool.reset(seed=0)
        batch = assert_twin_agrees(pool.rollout(30), twin, twin.reset(seed=0))
        for budget in (100, 20_000):  # Within the request, then within the reply.
            before, relay.budget = relay.connections, budget
            batch = assert_twin_agrees(pool.rollout(30), twin, batch)
            assert relay.connections > before

        with pytest.raises(OutOfCapacity, match=r"policy and its rollout needs .*--memory"):
            pool.rollout(300_000)
        with pytest.raises(OutOfCapacity, match="sends over the network is 1 GiB"):
            pool.rollout(3_000_000)
        assert_twin_agrees(pool.rollout(2), twin, batch)
        used = client.status()["memory_used"]
        pool.rollout(10_000)
        assert client.status()["memory_used"] > used + 10_000 * 50 * 4 * 4
        pool.close()
        eventually(lambda: client.status()["memory_used"] == 0)
    relay.close()


def test_a_remote_step_after_a_rollout_has_its_whole_frame_stack(server, embedded):
    """A step travels as its changes since the last, and the trainer saw no step of the rollout."""
    with (
        envserver.connect(server.tcp, key=server.key) as client,
        client.open("ALE/Pong-v5", 2, workers=1) as pool,
        embedded.open("ALE/Pong-v5", 2, workers=0) as twin,
    ):
        pool.set_policy(linear(pool))
        pool.reset(seed=0)
        batch = twin.reset(seed=0)
        for steps in (1, 3):
            assert_twin_agrees(pool.rollout(steps), twin, batch)
            for _ in range(2):
                batch = twin.step([2, 3])
                assert plain(pool.step([2, 3])) == plain(batch)


def test_a_model_that_never_returns_runs_into_step_timeout(server):
    body = """logits = Loop<body = again (int64 i, bool go, float[envs, 4] x) => (bool on, y) {
                  on = Identity(go) y = Neg(x) }>("", yes, obs)"""
    with envserver.connect(server.address) as client:
        pool = client.open("CartPole-v1", 1, step_timeout=0.5)
        with pytest.raises(StepTimeout):
            pool.set_policy(policy("float[envs, 4] obs", "logits", body, yes=np.True_))
        assert pool.reset().obs.shape == (1, 4)
