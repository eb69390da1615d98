"""Pictures cross the wire short, and arrive exactly."""

import ctypes
import mmap
import resource
import subprocess
import sys

import lz4.block
import numpy as np
import pytest

from envserver import OutOfCapacity, WorkerCrashed, connect
from envserver.shm import results
from tests.remote_support import RawClient, listening_server
from tests.support import eventually, fixture_env, plain


@pytest.mark.native
def test_stacks_arrive_exactly_whatever_the_env_does_to_them(client, embedded):
    rng = np.random.default_rng(0)
    with client.open("stacker", 5, workers=2) as far:
        near = embedded.open(fixture_env("stacker"), 5, workers=0)
        for seed in range(2):
            assert plain(far.reset(seed=seed)) == plain(near.reset(seed=seed))
            for choices in [[0]] * 5 + [[1]] * 5 + [[0, 0, 1, 2, 3]] * 50:
                actions = rng.choice(choices, 5)
                assert plain(far.step(actions)) == plain(near.step(actions))
            states = near.get_state()[::-1]
            assert plain(far.set_state(states)) == plain(near.set_state(states))
            with pytest.raises(WorkerCrashed):  # The other buffer's results are then dropped.
                far.send(None, [4, 0, 0, 0, 0])
                far.drain()


@pytest.mark.parametrize("env", ["stacker", "Catch-v0"])
def test_no_write_reaches_the_pictures_that_later_ones_are_built_on(client, embedded, env):
    source = fixture_env(env) if env == "stacker" else env
    with client.open(env, 4, copy=False) as far, embedded.open(source, 4, workers=0) as near:
        view, _ = far.reset(seed=0).obs, near.reset(seed=0)
        # As torch does, this ignores NumPy's flag. A write by the kernel fails with no signal.
        raw = (ctypes.c_char * view.nbytes).from_address(view.ctypes.data)
        with open("/dev/urandom", "rb", 0) as noise, pytest.raises(OSError, match="Bad address"):
            noise.readinto(raw)
        last = far.step([0] * 4)
        assert plain(last) == plain(expected := near.step([0] * 4))
        assert np.shares_memory(last.obs, view)
    del far, raw, view
    assert np.array_equal(last.obs, expected.obs)


def test_a_mirror_past_the_limit_on_files_is_refused_and_holds_no_lease(client, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OutOfCapacity) as refusal:
        patch.setattr(resource, "getrlimit", lambda _: (1 << 20, -1))  # A real one hits pytest.
        client.open("Catch-v0", 1024, workers=1, label="large")
    eventually(lambda: all(pool["label"] != "large" for pool in client.status()["pools"]))
    refusal.match("ulimit -f")


def apply_changes(data, stacks):
    """As docs/reference/protocol.md says. Returns the bytes that they took."""
    envs, frames, size = stacks.shape
    data, groups = np.frombuffer(data, np.uint8), envs * frames * -(-size // 512)
    at = envs if frames > 1 else 0
    moved = np.flatnonzero(data[:at])
    stacks[moved, :-1] = stacks[moved, 1:]
    changed = np.arange(groups)
    for _ in ("blocks", "words"):
        bits = np.unpackbits(data[at : (at := at + len(changed))], bitorder="little")
        changed = (8 * changed[:, None] + np.arange(8)).ravel()[bits == 1]
    padded = np.pad(stacks, [(0, 0), (0, 0), (0, -size % 512)])
    padded.reshape(-1, 8)[changed] = data[at : (at := at + 8 * len(changed))].reshape(-1, 8)
    stacks[...] = padded[..., :size]
    return at


@pytest.mark.parametrize(
    "env, frames, most_bytes", [("stacker", 3, 1085 + 60), ("Catch-v0", 1, 250)]
)
def test_pictures_travel_as_their_changes(server, embedded, env, frames, most_bytes):
    """Before compression, a stack that moved on takes little more than its newest frame."""
    source = fixture_env(env) if env == "stacker" else env
    with RawClient(server) as raw, embedded.open(source, 2, workers=0) as near:
        raw.start(env, 2, buffers=1)
        stacks = near.reset(seed=0).obs.reshape(2, frames, -1)
        raw.ask("SetState", near.get_state().tobytes())
        raw.ask("Revive")
        body, [frame] = raw.ask("Reset", bytes(2), bytes(16))
        assert lz4.block.decompress(frame, body["contents"][0][3]).startswith(stacks.tobytes())
        for _ in range(10):
            body, [frame] = raw.ask("Step", bytes(2), buffers=[0])
            *_, short, size = body["contents"][0]
            data = lz4.block.decompress(frame, size) if size else frame
            assert short & 1 and apply_changes(data, stacks) < 2 * most_bytes
            assert len(frame) < 400 and stacks.tobytes() == near.step([0, 0]).obs.tobytes()
        raw.manage("Bye")


def test_the_gateways_copy_of_the_pictures_counts_in_the_memory_budget():
    with listening_server("--memory=80M") as server, connect(**server.where) as client:
        with connect(server.address) as local, local.open("Catch-v0", 1000, workers=1) as pool:
            near, pictures = client.status()["memory_used"], pool.reset().obs.nbytes
            envs = 1000 * (50 << 20) // pool._dispatcher.layout.size
        with client.open("Catch-v0", 1000, workers=1):
            assert 0.8 < (client.status()["memory_used"] - near) / pictures < 1.2
        with pytest.raises(OutOfCapacity, match="the gateway's copy of the pictures needs"):
            client.open("Catch-v0", envs, workers=1)
        assert client.status()["memory_used"] == 0


def test_a_program_ends_cleanly_while_a_daemon_thread_is_in_lz4():
    program = """
import mmap, sys, threading, time
import envserver
from envserver._native.results import Unpacker

class SlowToEnd:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)

def decompress(frame, size):
    while True:
        time.sleep(0.001)

with envserver.connect() as client, client.open("CartPole-v1", 1, workers=0, buffers=1) as pool:
    layout = pool._dispatcher.layout
unpacker = Unpacker(mmap.mmap(-1, layout.size), layout, 0, [0], decompress)
threading.Thread(target=unpacker.unpack, args=([0], [(0, 0, 0, 1)], [b""]), daemon=True).start()
sys.slow = SlowToEnd()
time.sleep(0.01)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


@pytest.fixture
def layout(embedded):
    with embedded.open(fixture_env("stacker"), 3, workers=0, buffers=1) as pool:
        return pool._dispatcher.layout


def stacks_in(memory, layout):
    return np.ndarray((3, 3, 35 * 31), np.uint8, memory, layout.columns["obs.0"].offset)


@pytest.mark.native
@pytest.mark.parametrize("width", ["baseline", "avx2", "avx512"])
def test_a_change_to_any_byte_arrives_once_at_every_vector_width(layout, monkeypatch, width):
    monkeypatch.setenv("ENVSERVER_VECTOR_WIDTH", width)
    near, far = mmap.mmap(-1, layout.size), mmap.mmap(-1, layout.size)
    packer, unpacker = results.packer(near, layout, True), results.unpacker(far, layout, 0, layout)
    stacks, rng = stacks_in(near, layout), np.random.default_rng(0)
    stacks[...] = rng.integers(256, size=stacks.shape)
    for place in range(stacks[0].size):
        stacks[1, :-1] = stacks[1, 1:]
        stacks[1, -1, place // 3] ^= 1
        stacks[place % 2 * 2].reshape(-1)[place] ^= 1
        packed = packer.pack([0])
        for _ in range(2):  # As after Ctrl-C.
            unpacker.unpack([0], *packed)
        assert near[:] == far[:]


@pytest.mark.native
def test_a_damaged_frame_is_refused_or_stays_within_its_rows(layout):
    near, far = mmap.mmap(-1, layout.size), mmap.mmap(-1, layout.size)
    packer, unpacker = results.packer(near, layout, True), results.unpacker(far, layout, 0, layout)
    rng, outside = np.random.default_rng(0), np.ones(layout.size, bool)
    for column in layout.of_role("result") + layout.of_role("final"):
        outside[column.span(0, 3)] = False
    for _ in range(2):
        stacks_in(near, layout)[:, :, ::50] += 1
        [(_, _, short, size)], [frame] = packer.pack([0])
    data, good = lz4.block.decompress(frame, size) if size else frame, (0, 0, short, 0)
    misfits = [([0], [good], [data[:length]]) for length in range(len(data))]
    misfits += [([0], [good], [data + b"\0"]), ([1], [good], [data]), ([0], [good], [])]
    for contents in [(2**62, 0, short, 0), (0, 1, short, 0), (0, 0, 0, 0), (0, 0, short, 99)]:
        misfits += [([0], [contents], [data]), ([0], [contents], [data + b"\0"])]
    rest = bytes(results.frame_bytes(layout, 0, 1) - 4)
    for row in (-1, 3):  # An episode of an env that the buffer lacks.
        misfits += [([0], [(1, 0, short, 0)], [data + np.int32(row).tobytes() + rest])]
    for misfit in misfits:
        with pytest.raises(ValueError):
            unpacker.unpack(*misfit)
    assert not any(far[:])
    for _ in range(200):  # Of the right length, but with marks in the padding too.
        groups = rng.integers(256, size=3 * 3 * 3, dtype=np.uint8)
        blocks = rng.integers(256, size=np.bitwise_count(groups).sum(), dtype=np.uint8)
        words = b"\xff" * (8 * int(np.bitwise_count(blocks).sum()))
        frame = b"".join([rng.bytes(3), groups, blocks, words, data[-6:]])
        unpacker.unpack([0], [good], [frame])
    assert stacks_in(far, layout).all() and not np.frombuffer(far, np.uint8)[outside].any()
