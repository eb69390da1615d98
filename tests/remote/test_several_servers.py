"""One pool over several servers."""

import gc
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import envserver
from envserver import InvalidRequest, OutOfCapacity, ServerUnavailable, WorkerCrashed
from envserver.protocol import messages as m
from envserver.protocol import planning
from envserver.transports import sharded as multi
from tests.multi_agent import assert_matches_turns
from tests.remote_support import labels, listening_server
from tests.support import FINE, SEGFAULT, SLOW, eventually, plain, trajectory

PUFFERLIB = Path(__file__).parents[1] / "pufferlib" / "envs"
HOSTED = {name: PUFFERLIB / name / "binding.c" for name in ("relay", "tally")}


@pytest.fixture(scope="module")
def servers():
    envs = [f"--env={name}={path}" for name, path in HOSTED.items()]
    envs.append("--env=tictactoe=pettingzoo.classic.tictactoe_v3:env")
    with (
        listening_server("--cores=1", *envs) as small,
        listening_server("--cores=3", *envs) as large,
    ):
        yield small, large


@pytest.fixture
def client(servers):
    small, large = servers
    with envserver.connect([small.address, large.tcp], [None, large.key]) as client:
        yield client


@pytest.mark.parametrize(
    "env, num_envs, more",
    [
        ("CartPole-v1", 9001, {"buffers": 3}),
        ("ConnectFour-v0", 5, {"buffers": 4, "masks": "both"}),  # Some runs are empty.
        ("Pendulum-v1", 1, {"max_episode_steps": 7}),  # So is a server.
        ("gym:Taxi-v4", 6, {"max_episode_steps": 9, "workers": 2}),
        pytest.param("envpool:TicTacToe-v1", 9, {"workers": 2}, marks=pytest.mark.slow),
        pytest.param(
            "envpool:MiniGrid-Empty-5x5-v0",
            9,
            {"workers": 2, "max_episode_steps": 9},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_trajectory_is_that_of_one_server(client, embedded, env, num_envs, more):
    with client.open(env, num_envs, **more) as pool, embedded.open(env, num_envs, **more) as one:
        assert pool.buffer_slices == one.buffer_slices
        assert trajectory(pool, 40) == trajectory(one, 40)
        assert plain(pool.last_episodes().lengths) == plain(one.last_episodes().lengths)


def test_seats_on_several_servers_match_plain_loops(client):
    from pettingzoo.classic import tictactoe_v3

    with client.open("tictactoe", 5, workers=2) as pool:
        assert pool.transport == "shm+tcp"
        assert assert_matches_turns(pool, tictactoe_v3.env, 20) > 5


def test_a_pufferlib_envs_agents_stay_together(client, embedded):
    more = {"options": {"players": 3, "horizon": 7}, "workers": 2}
    with (
        client.open("relay", 15, **more) as pool,
        embedded.open(HOSTED["relay"], 15, **more) as one,
    ):
        assert pool.transport == "shm+tcp" and pool.buffer_slices == one.buffer_slices
        assert plain(pool.reset(seed=1)) == plain(one.reset(seed=1))
        for actions in np.random.default_rng(0).integers((3, 2), size=(20, 15, 2)):
            assert plain(pool.step(actions)) == plain(one.step(actions))
        assert pool.log() == pytest.approx(one.log())
    with pytest.raises(InvalidRequest, match="must be a multiple of 3"):
        client.open("relay", 16, **more)


def test_a_pufferlib_env_is_made_with_the_seed_of_its_place_in_the_whole_pool(client):
    options = {"observation_shape": 5, "actions": 3, "length": 4, "seed": 2}
    with client.open("tally", 8, options=options, workers=2) as pool:
        assert pool.reset().obs[:, 3].tolist() == list(range(2 * 8, 3 * 8))


def test_buffers_go_in_turn_though_a_server_has_no_env_in_some(client, embedded):
    def play(pool):
        pool.async_reset(seed=0)
        for _ in range(20):
            yield plain(batch := pool.recv())
            pool.send(batch.buffer, batch.mask.argmax(axis=1))

    arguments = {"env": "ConnectFour-v0", "num_envs": 5, "buffers": 4, "workers": 2}
    with client.open(**arguments) as pool, embedded.open(**arguments) as one:
        assert list(play(pool)) == list(play(one))


def test_envs_are_split_by_cores_and_orders_reach_their_owners(client, servers):
    pool = client.open("countdown", 16, label="split")
    status = client.status()
    assert (pool.transport, status["cores"]) == ("shm+tcp", 4)
    shares = [(each["num_envs"], each["workers"][0]["envs"]) for each in status["pools"]]
    assert shares == [(4, "0-1, 8-9"), (12, "2-7, 10-15")]
    assert [each["server"] for each in status["pools"]] == [servers[0].address, servers[1].tcp]
    pool.put("bonus", np.arange(16))
    assert pool.get("bonus", [15, 0, 9, 2]).tolist() == [15, 0, 9, 2]
    pool.reset()
    blob = pool.snapshot()
    first = pool.step([0] * 16)
    assert first.reward.tolist() == list(range(10, 26))
    pool.restore(blob)
    assert plain(pool.step([0] * 16)) == plain(first)


def test_addresses_and_keys_may_be_lists_in_variables(servers, monkeypatch):
    monkeypatch.setenv("ENVSERVER_ADDRESS", ", ".join(server.tcp for server in servers))
    monkeypatch.setenv("ENVSERVER_KEY", ", ".join(server.key for server in servers))
    with envserver.connect() as client:
        assert client.open("countdown", 4).transport == "tcp" and "countdown" in client.envs()
    with pytest.raises(InvalidRequest, match="3 keys for 2 addresses"):
        envserver.connect(key=["", "", ""])
    with pytest.raises(InvalidRequest, match="1 keys for 2 addresses"):
        envserver.connect(key=[servers[0].key])


def test_a_refusal_names_its_server_and_leaves_no_part_open(client, servers):
    with pytest.raises(OutOfCapacity, match=f"on {servers[1].tcp}: .*--max-workers-per-pool"):
        client.open("countdown", 100, workers=24, label="refused")
    assert "refused" not in labels(client)
    for call in (lambda: client.create_replay("r", 10), lambda: client.replay("r")):
        with pytest.raises(InvalidRequest, match="cannot span several"):
            call()


def test_a_refusal_unmaps_the_other_parts_without_the_garbage_collector(servers):
    def mapped():
        return Path("/proc/self/maps").read_text().count("/dev/shm/")

    with listening_server("--max-envs-per-pool=1") as full:
        gc.collect()
        before = mapped()
        gc.disable()
        try:
            with envserver.connect([servers[0].address, full.tcp], full.key) as client:
                with pytest.raises(OutOfCapacity):
                    client.open("countdown", 1000)
                assert mapped() == before
        finally:
            gc.enable()


def test_a_reset_may_be_repeated_after_ctrl_c_while_a_local_worker_is_replaced(client):
    settings = {"buffers": 1, "options": {"in_init": SLOW}, "workers": 2, "step_timeout": 10}
    with client.open("faulty", 3, **settings) as pool:
        first = plain(pool.reset(seed=0)), plain(pool.step([FINE] * 3))
        with pytest.raises(WorkerCrashed, match="on ipc://"):
            pool.step([SEGFAULT, FINE, FINE])
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            pool.reset(seed=0)
        assert (plain(pool.reset(seed=0)), plain(pool.step([FINE] * 3))) == first


def test_a_crash_and_a_lost_server_are_named(client, servers):
    small, large = servers
    pool = client.open("faulty", 4, buffers=1)
    for env, address in ((0, small.address), (3, large.tcp)):
        pool.reset()
        with pytest.raises(WorkerCrashed, match=f"on {address}: the worker for envs"):
            pool.step(np.where(np.arange(4) == env, SEGFAULT, FINE))
    pool.reset()
    assert pool.step([FINE] * 4).obs[:, 0].tolist() == [1] * 4
    os.kill(large.gateway_pid, signal.SIGKILL)
    with pytest.raises(ServerUnavailable, match=large.tcp):
        eventually(lambda: not pool.step([FINE] * 4))
    pool.close()
    eventually(lambda: not labels(client))


@settings(max_examples=200)
@given(
    envs=st.integers(1, 300),
    buffers=st.integers(1, 16),
    unit=st.integers(1, 4),
    cores=st.lists(st.integers(1, 64), min_size=2, max_size=6),
)
def test_every_env_has_one_server_and_each_server_its_share(envs, buffers, unit, cores):
    request = m.Open(env="x", num_envs=envs * unit, buffers=buffers)
    shares = list(multi.split(request, cores, unit))
    for share, count in zip(shares, cores, strict=True):
        assert abs((share.num_envs if share else 0) / unit - envs * count / sum(cores)) < 1
    whole = planning.split_buffers(request, 1, unit)
    for buffer, (size, at) in enumerate(zip(whole.sizes, whole.first_ids, strict=True)):
        for share in filter(None, shares):
            assert share.shard.first_ids[buffer] == at and share.shard.sizes[buffer] % unit == 0
            at += share.shard.sizes[buffer]
        assert at == whole.first_ids[buffer] + size
