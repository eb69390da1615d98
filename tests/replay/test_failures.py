"""The death or suspension of each process that touches a replay."""

import asyncio
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import envserver
from envserver import (
    OutOfCapacity,
    ServerUnavailable,
    WorkerCrashed,
)
from envserver.protocol import replay_messages
from envserver.protocol.messages import encode
from envserver.protocol.replay_messages import Bind, Create
from envserver.protocol.replay_spec import Parameters, Schema
from envserver.protocol.spec import Space
from envserver.replay import wire
from envserver.server.budget import Budget
from envserver.server.replays.registry import Replays
from envserver.server.replays.served_replay import ServedReplay
from envserver.server.settings import Settings
from tests.replay_oracle import (
    add_numbered,
    by_id,
    keeper_pid,
    kill,
    numbers_of,
    status_of,
)
from tests.support import eventually, fixture_env, worker_pids

pytestmark = pytest.mark.native


def test_its_process_is_restarted_with_the_rows_intact(client, make_replay):
    add_numbered(replay := make_replay(), 0, 100)
    rows = by_id(replay)
    kill(keeper_pid(client, replay.name))
    add_numbered(replay, 100, 1)
    assert rows.items() < by_id(replay).items()
    assert (len(replay), status_of(client, replay.name)["restarts"]) == (101, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_its_parent_both_get_their_own_replies(make_replay):
    add_numbered(replay := make_replay(), 0, 100)
    if not (child := os.fork()):
        try:
            os._exit(not all(len(numbers_of(replay.sample(7))) == 7 for _ in range(200)))
        finally:
            os._exit(2)
    for _ in range(200):
        assert numbers_of(replay.sample(100)).tolist() == list(range(100))
    assert os.waitpid(child, 0)[1] == 0


def test_a_suspended_process_is_an_error_and_no_reply_goes_astray(client, make_replay):
    add_numbered(replay := make_replay(), 0, 100)
    pid = keeper_pid(client, replay.name)
    with envserver.connect(client.address, timeout=1) as impatient:
        replay = impatient.replay(replay.name)
        os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(ServerUnavailable, match="suspended"):
                replay.sample(3)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert numbers_of(replay.sample(100)).tolist() == list(range(100))


def test_an_add_that_fails_midway_says_what_was_stored(client, make_replay, monkeypatch):
    add_numbered(replay := make_replay(), 0, 1)
    pid, send, sent = keeper_pid(client, replay.name), wire.send, []

    def suspend_at_the_third(*message):
        sent.append(message)
        if len(sent) == 3:
            os.kill(pid, signal.SIGSTOP)
            eventually(lambda: "stopped" in Path(f"/proc/{pid}/status").read_text())
        send(*message)

    monkeypatch.setattr(replay_messages, "PART_BYTES", 399)  # Ten rows.
    monkeypatch.setattr(wire, "send", suspend_at_the_third)
    with envserver.connect(client.address, timeout=1) as impatient:
        try:
            with pytest.raises(ServerUnavailable, match="first 20 are stored, and the next 10 may"):
                add_numbered(impatient.replay(replay.name), 1, 45)
        finally:
            os.kill(pid, signal.SIGCONT)
    eventually(lambda: len(replay) == 31)


def test_a_first_add_hears_of_a_failure_that_takes_many_slices(monkeypatch):
    async def fail_slowly(*_):
        await asyncio.sleep(0.1)
        raise OutOfCapacity("no room")

    async def ready(_):
        pass

    async def ask():
        replays = Replays(None, Budget(Settings(socket="unused")), None)
        made = await replays.answer(encode(Create("r", Parameters(capacity=9), False)))
        schema = Schema(Space("box", "int8"), Space("box", "int64"), 0, False)
        for _ in range(100):
            await replays.answer(encode(Bind("r", made.uid, schema)))

    monkeypatch.setattr(replay_messages, "SLICE_SECONDS", 0.03)
    monkeypatch.setattr(ServedReplay, "start", lambda _: None)
    monkeypatch.setattr(ServedReplay, "ready", ready)
    monkeypatch.setattr(ServedReplay, "_create_segment", fail_slowly)
    with pytest.raises(OutOfCapacity, match="no room"):
        asyncio.run(ask())


@pytest.mark.parametrize("kills", [4, pytest.param(134, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
def test_random_kills_tear_no_row_and_hang_no_one(client, make_replay, kills):
    """Three in four fall on a worker, and the rest on the replay's process."""
    replay, rng, done = (
        make_replay(50_001, n_step=2, gamma=0.5),
        random.Random(4),
        threading.Event(),
    )
    settings = {"workers": 2, "on_crash": "restart", "label": replay.name, "replay": replay}
    pool = client.open(fixture_env("countdown"), 8192, options={"period": 9}, **settings)

    def act():
        batch = pool.reset()
        while not done.is_set():
            try:
                batch = pool.step(batch.obs[:, 0] % 3)
            except WorkerCrashed:  # Too many crashes in quick succession.
                batch = pool.reset()

    def check(sample):
        env, episode, step = sample.obs.T
        left = (env + episode) % 9 + 1 - step
        taken = sample.next_obs[:, 2] - step  # A reset or the close may cut a window short.
        first, second = (10 * (step + t) + env % 3 for t in (1, 2))
        assert np.array_equal(sample.action, env % 3)
        assert np.array_equal(sample.next_obs[:, :2], sample.obs[:, :2])
        assert ((taken >= 1) & (taken <= np.minimum(left, 2))).all()
        assert np.array_equal(sample.reward, first + 0.5 * second * (taken > 1))
        assert np.array_equal(sample.discount, 0.5**taken * (left > taken))

    def learn():
        while not done.is_set():
            check(sample := replay.sample(4096, min_size=1))
            replay.update(sample.ids, sample.reward)

    def added():
        return status_of(client, replay.name)["added"]

    with pool, ThreadPoolExecutor(2) as threads:
        loops = [threads.submit(act), threads.submit(learn)]
        try:
            for turn in range(kills):
                goal = added() + 100_000
                eventually(lambda goal=goal: added() > goal or any(f.done() for f in loops), 60)
                time.sleep(rng.uniform(0, 0.01))
                workers = worker_pids(client, replay.name)
                kill(rng.choice(workers) if turn % 4 else keeper_pid(client, replay.name))
                if not turn % 4:
                    len(replay)
        finally:
            done.set()
        for loop in loops:
            loop.result(60)
    check(replay.sample(200_000))
