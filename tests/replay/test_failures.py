"""The death or suspension of each process that touches a replay."""

import asyncio
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest

import envserver
from envserver import (
    OutOfCapacity,
    ServerUnavailable,
    WorkerCrashed,
)
from envserver.protocol import messages, replay_messages
from envserver.protocol.messages import encode
from envserver.protocol.replay_messages import Bind, Create
from envserver.protocol.replay_spec import Parameters, Schema
from envserver.protocol.spec import Space
from envserver.replay import wire
from envserver.server.budget import Budget
from envserver.server.replays.registry import Replays
from envserver.server.replays.served_replay import ServedReplay
from envserver.server.settings import Settings
from envserver.transports.replay_channel import LocalChannel
from tests.replay_oracle import (
    add_numbered,
    by_id,
    kill,
    numbers_of,
    process_pid,
    status_of,
)
from tests.support import eventually, fixture_env, running_server, worker_pids

pytestmark = pytest.mark.native


@pytest.fixture(scope="module")
def shared():
    """A client of a shared server, whose calls all go through the replay's process."""
    with running_server() as server, envserver.connect(server.address) as client:
        yield client


def test_its_process_is_restarted_with_the_rows_intact(client, make_replay):
    add_numbered(replay := make_replay(), 0, 100)
    rows = by_id(replay)
    kill(process_pid(client, replay.name))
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


def test_a_suspended_process_is_an_error_and_no_reply_goes_astray(shared):
    client = shared
    add_numbered(replay := client.create_replay("suspended", 1000), 0, 100)
    pid = process_pid(client, replay.name)
    with envserver.connect(client.address, timeout=1) as impatient:
        replay = impatient.replay(replay.name)
        os.kill(pid, signal.SIGSTOP)
        try:
            with pytest.raises(ServerUnavailable, match="suspended"):
                replay.sample(3)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert numbers_of(replay.sample(100)).tolist() == list(range(100))


def test_an_add_that_fails_midway_says_what_was_stored(shared, monkeypatch):
    client = shared
    add_numbered(replay := client.create_replay("midway", 1000), 0, 1)
    pid, send, sent = process_pid(client, replay.name), wire.send, []

    def suspend_at_the_third(*message):
        sent.append(bool(message[2]))  # Only an add has arrays.
        if sent[-1] and sum(sent) == 3:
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


@pytest.mark.parametrize("count", [1, 500, 600, 3000, 300_000])
def test_adds_of_any_size_and_memory_order_reach_a_shared_server(shared, count):
    replay = shared.create_replay(f"sized-{count}", 2 * count)
    add_numbered(replay, 0, count)
    numbers = np.arange(count, 2 * count).repeat(2)[::2]
    obs = np.stack([numbers, -numbers]).astype(np.float32).T
    replay.add(obs, (numbers % 5).repeat(2)[::2], numbers / 2, obs + 1, np.full(count, 0.5))
    assert np.array_equal(np.sort(numbers_of(replay.sample(2 * count))), np.arange(2 * count))
    replay.delete()


def test_large_samples_wait_for_the_memory_of_those_in_flight():
    size = wire.SMALL_BYTES + 1
    memory = wire.ReplyMemory(0.01, 2 * size)
    held = [memory.take(size), memory.take(size)]
    with pytest.raises(wire.MemoryBusy):
        memory.take(size)
    assert len(memory.take(size - 1)) == size - 1
    held.pop()
    with pytest.raises(wire.MemoryBusy):
        memory.take(size + 1)
    assert len(memory.take(size)) == size


def test_a_channel_with_no_memory_for_a_sample_says_later(shared):
    replay = shared.create_replay("large", 2)
    replay.add(rows := np.ones((1, 1 << 18), np.float32), [0], [0.5], rows, [0.9])
    memory = wire.ReplyMemory(0.01, 2 * wire.SMALL_BYTES)
    channel = LocalChannel(shared.address.removeprefix("ipc://"), 30, memory)
    described = channel.call(messages.encode(replay_messages.Describe("large", None)), [])[0]
    uid = replay_messages.decode_reply(described).uid
    draw = messages.encode(replay_messages.Draw("large", uid, 5, 0))
    done, held = channel.call(draw, [])
    assert channel.call(draw, []) == (messages.encode(messages.Later()), [])
    size = len(held.pop())
    header, [sample] = channel.call(draw, [])
    assert header == done and len(sample) == size > wire.SMALL_BYTES
    channel.close()
    replay.delete()


def test_an_add_whose_answer_is_lost_is_stored_once(shared, monkeypatch):
    add_numbered(replay := shared.create_replay("unanswered", 1000), 0, 10)
    receive, pid = wire.receive, process_pid(shared, replay.name)

    def lose_the_first(stream, allocate):
        monkeypatch.undo()
        receive(stream)
        kill(pid)
        raise ConnectionError

    monkeypatch.setattr(wire, "receive", lose_the_first)
    add_numbered(replay, 10, 10)
    assert numbers_of(replay.sample(len(replay))).tolist() == list(range(20))
    assert status_of(shared, replay.name)["restarts"] == 1


@pytest.mark.parametrize("server", ["client", "shared"])
def test_an_idle_client_lets_go_of_a_replay_that_is_deleted(server, request):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in lines if " /dev/shm/" in line}

    client, before = request.getfixturevalue(server), mapped()
    (replay := client.create_replay("mapped", 10)).add(np.ones(99), 0, 0, np.zeros(99), 1)
    assert replay.sample(3).obs.all()
    (line,) = mapped() - before
    assert line.split()[1] == ("r--s" if server == "shared" else "rw-s")
    client.replay("mapped").delete()
    eventually(lambda: line not in mapped())
    with pytest.raises(envserver.InvalidRequest, match="deleted"):
        replay.sample(3)


def test_a_client_that_deletes_a_replay_unmaps_the_room_for_its_adds(shared):
    def rooms():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in lines if "memfd:envserver-replay" in line}

    before = rooms()
    add_numbered(replay := shared.create_replay("roomy", 10), 0, 1)
    (room,) = rooms() - before
    replay.delete()
    assert room not in rooms()


def test_the_segment_is_asked_for_as_every_client_of_this_protocol_does(shared):
    """One that is refused would say nothing, and sample several times more slowly."""
    add_numbered(replay := shared.create_replay("asked", 10), 0, 1)
    channel = LocalChannel(shared.address.removeprefix("ipc://"), 30)
    request = {"type": "Map", "name": replay.name, "uid": replay.uid}
    with channel._connect(replay_messages.Count(replay.name, replay.uid)) as stream:
        wire.accept_room(stream)
        wire.send(stream, msgspec.msgpack.encode(request), [])
        [descriptor] = socket.recv_fds(stream, 1, 1)[1]
    with open(descriptor, "rb"):
        assert os.fstat(descriptor).st_size == status_of(shared, "asked")["shared_bytes"]
    replay.delete()


@pytest.mark.parametrize("server", ["client", "shared"])
def test_no_sample_has_a_frame_that_a_pool_overwrote(server, request):
    """The pool laps the frame log several times while one sample's frames are copied."""
    client, done = request.getfixturevalue(server), threading.Event()
    replay, env = client.create_replay("lapped", 16, n_step=2), fixture_env("film")
    options = {"side": 300, "stack": 2, "period": 5}
    pool = client.open(env if server == "client" else "film", 8, options=options, replay=replay)

    def act():
        pool.reset()
        while not done.is_set():
            pool.step([0] * 8)

    with pool, ThreadPoolExecutor(1) as threads:
        acting = threads.submit(act)
        try:
            for _ in range(12):
                sample = replay.sample(100, min_size=1)
                now, after = (
                    obs.reshape(100, 2, -1)[..., :12].copy().view(np.int32)
                    for obs in (sample.obs, sample.next_obs)
                )
                assert (np.stack([now, after])[..., :2] == now[:, :1, :2]).all()
                assert np.array_equal(now[:, 0, 2], np.maximum(now[:, 1, 2] - 1, 0))
                assert np.isin(after[:, 1, 2] - now[:, 1, 2], [1, 2]).all()
        finally:
            done.set()
        acting.result(60)
    assert status_of(client, "lapped")["sampled"] == 1200
    replay.delete()


def test_a_first_add_hears_of_a_failure_that_takes_many_slices(monkeypatch):
    async def fail_slowly(*_):
        await asyncio.sleep(0.1)
        raise OutOfCapacity("no room")

    async def ready(_):
        pass

    async def ask():
        replays = Replays(settings := Settings(socket="unused"), Budget(settings), None)
        made = await replays.answer(encode(Create("r", Parameters(capacity=9), False)))
        schema = Schema(Space("box", "int8"), Space("box", "int64"), 0, False)
        for _ in range(100):
            await replays.answer(encode(Bind("r", made.uid, schema)))

    monkeypatch.setattr(replay_messages, "SLICE_SECONDS", 0.03)
    monkeypatch.setattr(ServedReplay, "start", lambda _: None)
    monkeypatch.setattr(ServedReplay, "ready", ready)
    monkeypatch.setattr(ServedReplay, "_provide_segment", fail_slowly)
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
                kill(rng.choice(workers) if turn % 4 else process_pid(client, replay.name))
                if not turn % 4:
                    len(replay)
        finally:
            done.set()
        for loop in loops:
            loop.result(60)
    check(replay.sample(200_000))
