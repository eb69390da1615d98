"""A hosted env under Actors and evaluate, on other servers, and through a crash."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import envserver
from tests.remote_support import listening_server
from tests.support import eventually, is_gone, plain, worker_pids

pytestmark = pytest.mark.native

RELAY = Path(__file__).parent / "envs" / "relay" / "binding.c"
OPTIONS = {"players": 3, "horizon": 4}
TOTAL, TICK, NOISE = range(3)


def policy(batch):
    """Each step pays 1. Every other env wins at its second; the rest restart at the horizon."""
    wins = (batch.env_ids // 3 % 2 == 0) & (batch.obs[:, TICK] == 1)
    return np.stack([np.ones(len(wins), int), wins], axis=1)


def play(pool, steps=9):
    batches = [pool.reset(seed=1)]
    for _ in range(steps):
        batches.append(pool.step(policy(batches[-1])))
    return plain(batches)


def test_actors_lose_no_reward_to_a_silent_restart_and_show_no_wrong_outcome(embedded):
    lengths, seen = [[2, 2]] * 3 + [[4, 4]] * 3, []
    with embedded.open(RELAY, 12, workers=2, buffers=2, options=OPTIONS) as pool:
        scores = envserver.evaluate(pool, policy, 2, seed=0)
        assert scores.returns.tolist() == scores.lengths.tolist() == lengths * 2
        pool.reset(seed=0)
        with envserver.Actors(pool, policy, 2, on_experience=seen.append) as actors:
            assert actors.join(60)
        assert actors.lengths.tolist() == lengths * 2
    assert sum(each.reward.sum() for each in seen) == 6 * 2 * 2 + 6 * 2 * 4
    for each in seen:
        going = ~each.terminated
        assert not each.truncated[going].any()
        assert (each.next_obs[going, TICK] == each.obs[going, TICK] + 1).all()
        assert not each.next_obs[each.terminated].any()


def test_sb3_is_never_told_to_bootstrap_from_a_hidden_observation():
    from envserver.adapters.sb3 import make_vec_env

    envs = make_vec_env(RELAY, 3, seed=0, env_kwargs=OPTIONS)
    envs.reset()
    *_, dones, infos = [envs.step(np.tile([1, 0], (3, 1))) for _ in range(4)][-1]
    envs.close()
    assert dones.all()
    assert [(info["TimeLimit.truncated"], info["episode"]["r"]) for info in infos] == [(0, 4)] * 3


def test_a_remote_pool_and_one_on_two_servers_equal_a_local_one(embedded):
    with embedded.open(RELAY, 15, options=OPTIONS) as pool:
        expected = play(pool)
    with listening_server(f"--env=relay={RELAY}") as server:
        for address in (server.tcp, [server.address, server.tcp]):
            with envserver.connect(address, server.key) as client:
                pool = client.open("relay", 15, workers=2, options=OPTIONS)
                assert play(pool) == expected
                assert pool.log() == pytest.approx({"length": 2.5, "total": 2.5})


def test_a_lost_worker_restarts_whole_envs_on_fresh_streams(embedded):
    settings = {"workers": 2, "buffers": 1, "on_crash": "restart", "label": "relay"}
    with embedded.open(RELAY, 6, options=OPTIONS, **settings) as pool:
        first, actions = pool.reset(seed=0), np.tile([1, 0], (6, 1))
        pool.step(actions)
        os.kill(pid := worker_pids(embedded, "relay")[1], signal.SIGKILL)
        eventually(lambda: is_gone(pid))
        batch = pool.step(actions)
        assert batch.restarted.tolist() == batch.truncated.tolist() == [False] * 3 + [True] * 3
        assert batch.obs[:, TICK].tolist() == [2] * 3 + [0] * 3
        assert batch.obs[3:, NOISE].tolist() != first.obs[3:, NOISE].tolist()
        ended = [pool.step(actions).ended for _ in range(4)]
        assert [each.returns.tolist() for each in ended] == [[], [4] * 3, [], [4] * 3]
        assert [each.env_ids.tolist() for each in ended] == [[], [0, 1, 2], [], [3, 4, 5]]
