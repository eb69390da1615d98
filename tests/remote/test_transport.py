"""A remote pool gives what a local one does, whatever happens to the connection."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import envserver
from envserver import OutOfCapacity
from tests.remote_support import RawClient, labels, listening_server
from tests.support import HANG, eventually, plain, trajectory


@pytest.mark.parametrize(
    "env, num_envs",
    [
        ("CartPole-v1", 64),
        ("CartPole-v1", 5000),  # A buffer is just under 64 KiB, until many episodes end at once.
        ("CartPole-v1", 131_072),  # The actions alone are 64 KiB.
        ("Catch-v0", 40),
        ("ConnectFour-v0", 3000),
    ],
)
def test_trajectories_are_those_of_shared_memory(server, client, env, num_envs):
    with envserver.connect(server.address) as local:
        near, far = local.open(env, num_envs, workers=1), client.open(env, num_envs, workers=2)
        assert (near.transport, far.transport) == ("shm", "tcp")
        assert trajectory(far, 25) == trajectory(near, 25)


def test_a_client_written_from_the_specification_steps_a_pool(server):
    with RawClient(server) as raw:
        raw.start("countdown", 3, buffers=1)
        body, [frame] = raw.ask("Step", bytes([2, 1, 0]), buffers=[0])
        assert body == {"type": "Results", "buffers": [0], "contents": [[1, 0, 0b1000, 0]]}
        expected = [
            np.int32([[0, 1, 0], [1, 0, 1], [2, 0, 1]]),  # obs.0
            np.float32([12, 11, 10]),
            np.bool_([1, 0, 0]),
            np.bool_([0]),  # Column 3 is the same for all.
            np.int32([0]),  # ended.rows
            np.bool_([1]),
            np.float64([12]),
            np.int64([1]),
            np.int32([0, 0, 1]),
        ]
        assert frame == b"".join(array.tobytes() for array in expected)
        raw.send(raw.number, {"type": "Step", "buffers": [0]}, bytes(3))
        assert raw.receive() == (raw.number, body, [frame])
        _, [rows] = raw.ask("Get", name="step", ids=np.int64([2]).tobytes())
        assert rows == np.int32(1).tobytes()
        assert raw.manage("Bye") == {"type": "Done"}


def test_seats_and_masks_lie_in_a_frame_as_the_specification_says(server, embedded):
    """The first seat wins with its fourth disc in column 0."""
    with RawClient(server) as raw, embedded.open("ConnectFour-v0", 1, masks="both") as pool:
        raw.start("ConnectFour-v0", 1, masks="both")
        pool.reset(seed=0)
        for column in (0, 1, 0, 1, 0, 1, 0):
            batch, (body, [frame]) = (
                pool.step([column]),
                raw.ask("Step", bytes([column]), buffers=[0]),
            )
        raw.manage("Bye")
    end = batch.ended
    expected = [batch.obs, batch.mask_bits, batch.mask, batch.reward, batch.terminated]
    expected += [batch.truncated, batch.player, np.int32(end.rows), end.terminated, end.returns]
    expected += [end.lengths, end.player, end.obs, end.mask_bits, end.mask]
    assert body["contents"][0][0] == 1 and frame == b"".join(array.tobytes() for array in expected)


@pytest.mark.parametrize("spread", [False, True])
def test_spilled_infos_wait_for_no_other_buffer(server, tmp_path, spread):
    address, path = [server.address, server.tcp] if spread else server.tcp, tmp_path / "go"
    with envserver.connect(address, server.key) as client:
        pool = client.open("Spiller", 2, batch_size=1, workers=2, options={"path": str(path)})
        pool.async_reset()
        for action, batch in enumerate([pool.recv(), pool.recv()]):
            pool.send(batch.buffer, [action])
        quick = pool.recv()
        path.touch()
        slow = pool.recv()
    assert (quick.obs.tolist(), slow.obs.tolist()) == ([0], [1])
    for action, batch in enumerate([quick, slow]):
        assert np.array_equal(batch.info["frame"], np.full((1, 300_000), action))


def test_cuts_at_any_byte_lose_no_step_and_repeat_none(server, relay, embedded):
    rng, cuts = random.Random(0), []

    def plan_cut():
        cuts.append(None)
        relay.budget = rng.randrange(2000, 300_000)

    with envserver.connect(relay.address, server.key) as client:
        pool = client.open("CartPole-v1", 4000)
        replay = client.create_replay("cut", 100_000)
        len(replay)
        relay.on_cut = plan_cut
        plan_cut()
        with embedded.open("CartPole-v1", 4000) as reference:
            assert trajectory(pool, 20) == trajectory(reference, 20)
        after_steps, rows = len(cuts), np.zeros((1000, 8), np.float32)
        for _ in range(12):
            replay.add(rows, np.zeros(1000, int), rows[:, 0], rows, rows[:, 0])
        assert len(replay) == 12_000
        assert after_steps > 5 and len(cuts) > after_steps + 2
        relay.budget = float("inf")
        replay.delete()


def test_the_gateway_keeps_no_large_sample_and_a_lost_one_is_drawn_again(server, relay):
    def mappings():
        maps = psutil.Process(server.gateway_pid).memory_maps(grouped=False)
        return sum(each.anonymous >= 40 << 20 for each in maps)

    with envserver.connect(relay.address, server.key) as client:
        replay = client.create_replay("large", 2)
        replay.add(rows := np.ones((1, 1 << 16), np.float32), [0], [0.5], rows + 1, [0.9])
        before, connections, relay.budget = mappings(), relay.connections, 100_000
        sample = replay.sample(80)
        assert (sample.obs == 1).all() and (sample.next_obs == 2).all()
        assert relay.connections > connections
        eventually(lambda: mappings() <= before)
        replay.delete()


@pytest.mark.parametrize("spread", [False, True])
def test_ctrl_c_at_any_moment_loses_no_step_and_repeats_none(server, spread):
    armed = False

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    address = [server.address, server.tcp] if spread else server.tcp
    with envserver.connect(address, server.key) as client, contextlib.ExitStack() as stack:
        pool = client.open("countdown", 8, options={"period": 10**6}, workers=2)
        pool.put("bonus", 0)
        pool.reset()
        stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, interrupt))
        rng, stop, caught, seen = random.Random(0), threading.Event(), 0, 0

        def pester():
            while not stop.wait(rng.uniform(0, 0.03)):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

        stack.callback((thread := threading.Thread(target=pester)).join)
        stack.callback(stop.set)
        thread.start()
        while caught < 40:
            try:
                armed = True
                if not pool.in_flight:
                    pool.send(None, np.zeros(8, int))
                armed = False
                buffers = pool.in_flight
                armed = True
                pool._dispatcher.wait(None)
                armed = False
            except KeyboardInterrupt:
                armed, caught = False, caught + 1
            else:
                seen += 1
                batches = [pool.recv(buffer) for buffer in buffers]
                assert np.concatenate([b.obs for b in batches]).tolist() == [
                    countdown_after(env, seen) for env in range(8)
                ]


def countdown_after(env, steps):
    """While `period` is never reached, env i's episode e lasts i + e + 1 steps."""
    episode = 0
    while steps > env + episode:
        steps -= env + episode + 1
        episode += 1
    return [env, episode, steps]


def test_a_request_past_the_frame_limit_is_refused_and_the_pool_goes_on(client):
    with pytest.raises(OutOfCapacity, match=r"a step or a reset of this pool .* --max-frame"):
        client.open("countdown", 200_000, label="wide")
    assert "wide" not in labels(client)
    with pytest.raises(OutOfCapacity, match="--max-frame"):
        client.open("mirror", 1, options={"weights": np.zeros(1 << 20, np.int32)})
    pool = client.open("countdown", 30_000)
    first = pool.reset()
    with pytest.raises(OutOfCapacity, match=r"accepts 1 MiB at a time.*--max-frame"):
        pool.restore(pool.snapshot())
    assert plain(pool.reset().obs[:, 0]) == plain(first.obs[:, 0])


def test_a_client_that_stops_reading_delays_nobody(server, client):
    pool = client.open("CartPole-v1", 64)
    with RawClient(server) as deaf:
        deaf.socket.rcvhwm = 1
        deaf.start("Catch-v0", 64, buffers=1)
        for number in range(deaf.number + 1, 600):  # Over 200 MB of replies.
            deaf.send(number, {"type": "Step", "buffers": [0]}, bytes(64), acknowledged=number - 1)
            deaf.send(number, {"type": "Look"})
            if number % 100 == 0:
                start = time.monotonic()
                trajectory(pool, 20)
                assert time.monotonic() - start < 5
        deaf.send(0, {"type": "Bye"})
        eventually(lambda: len(labels(client)) == 1)


NAMESPACES = """
    ip link set lo up
    ip link add near type veth peer name far
    sh -c 'exec unshare --net sleep 120' & holder=$!
    trap 'kill $holder' EXIT
    while [ "$(readlink /proc/$holder/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep .01; done
    ip link set far netns $holder
    ip address add 192.0.2.1/30 dev near
    ip link set near up
    nsenter -t $holder -n sh -c 'ip address add 192.0.2.2/30 dev far; ip link set far up'
    "$0" -c 'from tests.remote.test_transport import across; across('$holder', '$1')'
"""


def across(holder, seconds):
    """Runs in the trainer's namespace, with the server in `holder`'s."""

    def link(state):
        subprocess.run(["ip", "link", "set", "near", state], check=True)

    class Cutting:
        """A pool whose tenth step is on its way when the link goes down."""

        def __init__(self, pool):
            self.pool, self.steps = pool, 0

        def __getattr__(self, name):
            return getattr(self.pool, name)

        def step(self, actions):
            self.steps += 1
            if self.steps == 10:
                slow.send(0, [4])  # Its reply comes half a second later, into the cut.
                link("down")
                threading.Timer(seconds, link, ["up"]).start()
            return self.pool.step(actions)

    inside = ["nsenter", "-t", str(holder), "-n"]
    with (
        listening_server(listen="tcp://192.0.2.2:7557", prefix=inside) as server,
        envserver.connect(**server.where) as client,
        envserver.connect(server.address) as local,
    ):
        slow = client.open("faulty", 1)
        slow.reset()
        pool, start = Cutting(client.open("CartPole-v1", 8192)), time.monotonic()
        assert trajectory(pool, 30) == trajectory(local.open("CartPole-v1", 8192), 30)
        assert time.monotonic() - start > seconds
        assert (slow.recv().obs[0, 0], slow.step([0]).obs[0, 0]) == (1, 2)
        assert ("out of reach" in server.log()) == (seconds > 30)


@pytest.mark.parametrize("seconds", [1.5, pytest.param(40, marks=pytest.mark.slow)])
def test_a_link_between_namespaces_is_cut_mid_step_and_restored(seconds):
    """The short cut is TCP's to mend; the long one ends the connection."""
    unshare = ["unshare", "--map-root-user", "--net"]
    if (probe := subprocess.run([*unshare, "sh", "-c", "ip link add near type veth"])).returncode:
        pytest.skip(f"needs network namespaces, veth and `ip` (status {probe.returncode})")
    done = subprocess.run(
        [*unshare, "sh", "-ec", NAMESPACES, sys.executable, str(seconds)],
        capture_output=True,
        text=True,
        cwd=os.path.join(os.path.dirname(__file__), "..", ".."),
    )
    assert not done.returncode, done.stderr


def test_a_signal_handler_may_close_a_pool_that_is_waiting(client):
    pool = client.open("faulty", 1, label="signalled")
    pool.reset()
    before = signal.signal(signal.SIGUSR1, lambda *_: pool.close())
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
    with pytest.raises(envserver.CallOrderError, match="closed"):
        pool.step([HANG])
    signal.signal(signal.SIGUSR1, before)
    eventually(lambda: "signalled" not in labels(client))
