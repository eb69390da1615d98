"""Saved files: what they restore, and what a damaged one or a failed save leaves."""

import contextlib
import hashlib
import io
import re
import resource
import shutil
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import numpy as np
import pytest
from rich.console import Console

import envserver
from envserver import (
    EnvServerError,
    InvalidRequest,
    ServerUnavailable,
)
from envserver.cli._status_view import view
from envserver.replay import directory, files
from envserver.transports.remote.backend import RemoteChannel
from tests.remote_support import listening_server
from tests.replay_oracle import (
    Journal,
    add_numbered,
    kill,
    numbers_of,
    process_pid,
    rows_of,
    status_of,
    stored,
    stored_sequences,
)
from tests.support import eventually, fixture_env, is_gone, plain, running_server

pytestmark = pytest.mark.native

# Saved by version 1 of the format. Never make it again: every later version must open it.
VERSION_1 = Path(__file__).parent / "version-1.replay"


def shown(client):
    """By `envserver status` and `envserver top`."""
    console = Console(width=500, file=io.StringIO())
    console.print(view(client.status()))
    return console.file.getvalue()


def test_a_clean_stop_saves_rows_priorities_beta_and_the_random_stream(tmp_path):
    state_dir, twins = tmp_path / "my run", ["stopped", "running"]
    with envserver.connect(state_dir=state_dir) as client:
        for name in twins:
            replay = client.create_replay(name, 37, beta_increment=0.01, seed=5)
            add_numbered(replay, 0, 100, errors=np.arange(100))
            replay.update(replay.sample(10).ids, np.arange(10))
        expected = plain(replay.sample(20))
        replay.save()
        replay.delete()
        before = status_of(client, "stopped")
        client.create_replay("unused", 9, n_step=4)
        fed = client.create_replay("fed", 1000, n_step=3)
        journal = Journal(client.open(fixture_env("melee"), 5, replay=fed), 3, 0.99).play(20).cut()
        with pytest.raises(ServerUnavailable, match="another server is using"):
            envserver.connect(state_dir=state_dir)
    assert {path.stat().st_mode & 0o777 for path in state_dir.glob("*/*.replay")} == {0o600}

    with envserver.connect(state_dir=state_dir) as client:
        assert [each["name"] for each in client.status()["replays"]] == ["fed", "stopped", "unused"]
        replay = client.create_replay("stopped", 37, beta_increment=0.01, seed=5, exist_ok=True)
        new = {"pid": 0, "saved_at": 0}
        assert status_of(client, "stopped") | new == before | new
        assert re.search(r"stopped +- +37 +37 +100 +10 ", shown(client))
        assert plain(replay.sample(20)) == expected
        assert stored(client.replay("fed")) == journal.rows
        assert client.replay("unused").parameters.n_step == 4
        add_numbered(client.replay("unused"), 0, 1)


def test_a_remote_learner_carries_on_after_a_restart(tmp_path):
    flags = "--plaintext", f"--state-dir={tmp_path}"
    with contextlib.ExitStack() as stack:
        with listening_server(*flags) as server:
            address = server.tcp
            client = stack.enter_context(envserver.connect(address, key=""))
            add_numbered(replay := client.create_replay("r", 100), 0, 10)
            ids = replay.sample(5).ids
        with listening_server(*flags, listen=address) as server:
            assert replay.update(ids, np.ones(5)) == 0
            assert len(replay) == 10
            assert "replay 'r' restored with 10 rows" in server.log()


def test_a_remote_add_is_stored_once_across_a_restart(tmp_path, monkeypatch):
    """The first add finds its connection stale. The second is stored, and its answer is lost."""
    flags, call = ("--plaintext", f"--state-dir={tmp_path}"), RemoteChannel.call
    with contextlib.ExitStack() as running, contextlib.ExitStack() as stack:
        address = running.enter_context(listening_server(*flags)).tcp
        client = stack.enter_context(envserver.connect(address, key=""))

        def restart():
            running.close()
            running.enter_context(listening_server(*flags, listen=address))

        def lose_the_answer(*arguments):
            monkeypatch.undo()
            call(*arguments)
            restart()
            raise ServerUnavailable("it has stopped")

        add_numbered(replay := client.create_replay("r", 100), 0, 10)
        restart()
        add_numbered(replay, 10, 10)
        monkeypatch.setattr(RemoteChannel, "call", lose_the_answer)
        add_numbered(replay, 20, 10)
        assert numbers_of(replay.sample(len(replay))).tolist() == list(range(30))


def test_the_first_format_still_opens_and_is_as_documented(tmp_path):
    data = VERSION_1.read_bytes()
    magic, version, length = struct.unpack_from("<17sIQ", data)
    header, records = msgpack.unpackb(data[29 : 29 + length]), data[61 + length : -32]
    assert (magic, version) == (b"envserver replay\n", 1)
    assert data[29 + length : 61 + length] == hashlib.sha256(data[: 29 + length]).digest()
    assert data[-32:] == hashlib.sha256(records).digest()
    obs = [("graph", "<i4"), ("picked", "u1", (5,))]
    fields = [("obs", obs), ("action", "<i8"), ("next_obs", obs), ("reward", "<f4")]
    rows = np.frombuffer(records, [("p", "<f8"), *fields, ("discount", "<f4"), ("mask", "u1")])
    assert (header["counts"]["written"], len(rows)) == (12, 7)

    (tmp_path / "replays").mkdir()
    shutil.copy(VERSION_1, tmp_path / "replays" / "old.replay")
    with envserver.connect(state_dir=tmp_path) as client:
        replay = client.replay("old")
        sample = replay.sample(500)
        assert [each.tolist() for each in replay.get("graphs")] == [
            [[0, 1], [1, 2], [2, 3], [3, 4]]
        ]
    assert set(sample.ids) == set(range(5, 12))
    saved = rows[sample.ids - 5]
    assert (replay.parameters.n_step, replay.parameters.gamma) == (2, 0.5)
    assert np.array_equal(sample.obs["picked"], saved["obs"]["picked"])
    assert np.array_equal(sample.next_obs["picked"], saved["next_obs"]["picked"])
    assert np.array_equal(sample.action, saved["action"])
    assert np.array_equal(sample.reward, saved["reward"])
    assert np.array_equal(sample.discount, saved["discount"])
    assert np.array_equal(sample.next_mask @ (1 << np.arange(5)), saved["mask"])
    assert sample.weights == pytest.approx((saved["p"] / rows["p"].min()) ** -0.5)

    assert (tmp_path / "replays" / "old.replay").read_bytes()[17] == 2
    with envserver.connect(state_dir=tmp_path) as client:
        again = client.replay("old").sample(500)
    assert dict(zip(again.ids, rows_of(again), strict=True)) == dict(
        zip(sample.ids, rows_of(sample), strict=True)
    )


def test_a_first_format_file_of_large_observations_and_voided_rows_opens_whole(short_path):
    """No two of its observations are alike, so the frame log must grow to hold them."""
    count, rng, path = 900, np.random.default_rng(0), short_path / "replays" / "old.replay"
    fields = [("obs", "u1", 7056), ("action", "<i8"), ("next_obs", "u1", 7056), ("reward", "<f4")]
    rows = np.zeros(count, [("p", "<f8"), *fields, ("discount", "<f4")])
    for name in ("obs", "action", "next_obs", "reward"):
        rows[name] = rng.integers(256, size=rows[name].shape)
    rows["p"] = np.arange(count) % 100 > 0
    box = {"kind": "box", "dtype": "uint8", "shape": [7056]}
    schema = {"observation": box, "action": {"kind": "box", "dtype": "int64"}}
    schema |= {"mask_size": 0, "has_player": False}
    contents = {"uid": "u", "parameters": {"capacity": count}, "entropy": 1, "schema": schema}
    body = msgpack.packb({"contents": contents, "counts": {"written": 2000, "first_id": 5}})
    head = struct.pack("<17sIQ", b"envserver replay\n", 1, len(body)) + body
    data = b"".join(part + hashlib.sha256(part).digest() for part in (head, rows.tobytes()))
    path.parent.mkdir()
    path.write_bytes(data)
    with (
        running_server(f"--state-dir={short_path}", "--memory=34M"),
        envserver.connect(f"ipc://{short_path}/socket") as client,
        pytest.raises(InvalidRequest, match="more memory than is free"),
    ):
        client.replay("old")
    assert path.read_bytes() == data
    for _ in range(2):  # As version 1, and as what it was then saved as.
        with envserver.connect(state_dir=short_path) as client:
            sample = client.replay("old").sample(len(client.replay("old")))
        order = sample.ids.argsort()
        assert np.array_equal(sample.ids[order], 1105 + np.flatnonzero(rows["p"]))
        for name in rows.dtype.names[1:]:
            assert np.array_equal(getattr(sample, name)[order], rows[name][rows["p"] > 0])


def test_damaged_files_are_reported_and_kept(tmp_path):
    good, folder = VERSION_1.read_bytes(), tmp_path / "replays"
    with envserver.connect(state_dir=tmp_path / "second") as client:
        frames = np.full((3, 50), 0xAB, np.uint8), np.full((3, 50), 0xCD, np.uint8)
        client.create_replay("r", 10).add(frames[0], [0x1234567] * 3, [0] * 3, frames[1], 1)
    second = (tmp_path / "second" / "replays" / "r.replay").read_bytes()

    def flipped(data, *places):
        return bytes(byte ^ (at in places) for at, byte in enumerate(data))

    end = 29 + struct.unpack_from("<Q", good, 21)[0]
    newer = good[:17] + struct.pack("<I", 3) + good[21:end]
    bad = {
        "empty": (b"", "does not begin"),
        "short": (good[:-1], "should have"),
        "long": (good + b"\n", "should have"),
        "header": (good[:99] + bytes([good[99] ^ 1]) + good[100:], "header"),
        "length": (good[:21] + b"\xff" * 8 + good[29:], "header"),
        "row": (good[:-40] + bytes([good[-40] ^ 1]) + good[-39:], "rows do not match"),
        "newer": (newer + hashlib.sha256(newer).digest() + good[end + 32 :], "upgrade"),
        "cut": (second[:-1], "should have"),
        "roots": (flipped(second, 4096, 8200), "neither of its roots"),
        "index": (flipped(second, len(second) - 1), "its index is wrong"),
        "frames": (flipped(second, second.index(b"\xcd" * 50)), "its frames is wrong"),
        "rows": (flipped(second, second.index(b"\x67\x45\x23\x01")), "its rows is wrong"),
    }
    folder.mkdir()
    for root in (4096, 8192):
        (folder / f"root-{root}.replay").write_bytes(flipped(second, root))
    for name, (data, _) in bad.items():
        (folder / f"{name}.replay").write_bytes(data)
    with envserver.connect(state_dir=tmp_path) as client:
        for name, (_, reason) in bad.items():
            with pytest.raises(InvalidRequest, match=f"{name}.replay: .*{reason}"):
                client.replay(name)
            with pytest.raises(InvalidRequest, match=reason):
                client.create_replay(name, 10, exist_ok=True)
            assert reason in status_of(client, name)["failure"]
        for root in (4096, 8192):  # The other is its copy.
            replay = client.replay(f"root-{root}")
            assert len(replay) == 3
            replay.delete()
        eventually(lambda: client.status()["memory_used"] == 0)
        assert "rows do not match" in shown(client)
        (folder / "long.replay").rename(tmp_path / "aside")
        del bad["long"]
        assert len(client.create_replay("long", 10)) == 0
    for name, (data, _) in bad.items():
        assert (folder / f"{name}.replay").read_bytes() == data


def test_a_killed_server_restores_its_background_save_and_says_so(short_path):
    flags = f"--state-dir={short_path}", "--save-interval=0.1"
    address = f"ipc://{short_path}/socket"
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(running_server(*flags))
        client = stack.enter_context(envserver.connect(address, timeout=60))
        replay = client.create_replay("r", 10_000, n_step=3)
        pool = client.open("film", 5, options={"side": 9}, replay=replay)
        (journal := Journal(pool, 3, 0.99)).play(30).close()
        played, given_out = time.time(), replay.sample(100).ids
        eventually(lambda: (status_of(client, "r")["saved_at"] or 0) > played)
        process = process_pid(client, "r")
        server.process.kill()
        eventually(lambda: is_gone(process))
        with ThreadPoolExecutor(1) as threads:
            waiting = threads.submit(stored, replay)  # It waits for the server to be back.
            server = stack.enter_context(running_server(*flags))
            assert waiting.result(60) == journal.rows
            assert stored_sequences(replay, 5) == journal.sequences(5)
            assert re.search("'r' restored with 150 rows, as saved on .* not stop", server.log())
            assert replay.sample(150).ids.min() > given_out.max()
            assert replay.update(given_out, np.ones(100)) == 100


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_hundred_servers_killed_amid_saves_each_leave_a_replay_that_loads(short_path):
    flags, rng = (f"--state-dir={short_path}", "--save-interval=0.01"), np.random.default_rng(0)
    address, added = f"ipc://{short_path}/socket", 0
    for _ in range(101):
        with running_server(*flags) as server, envserver.connect(address) as client:
            replay = client.create_replay("r", 1500, exist_ok=True)
            assert len(replay) >= min(added, 1000)
            assert status_of(client, "r")["added"] >= added
            if added:
                runs = replay.sample_sequences(300, 3)
                labels = runs.obs.reshape(300, 3, 4, -1)[..., :12].copy().view(np.int32)
                steps = labels[:, :1, 3:, 2] + np.arange(3)[:, None] + np.arange(-3, 1)
                assert np.array_equal(labels[..., 2][runs.valid], steps.clip(0)[runs.valid])
                assert (labels[..., :2] == labels[:, :1, :1, :2])[runs.valid].all()
            pool = client.open("film", 16, workers=1, replay=replay)
            process = process_pid(client, "r")
            pool.reset()
            pool.step([0] * 16)
            added, now = status_of(client, "r")["added"], time.time()
            while (status_of(client, "r")["saved_at"] or 0) < now or rng.random() < 0.8:
                pool.step([0] * 16)
            server.process.kill()
            eventually(lambda process=process: is_gone(process))


def test_no_episode_goes_on_into_rows_that_came_after_a_restart(tmp_path):
    """Each save is taken while the episodes are open, and each start numbers rows on from it."""
    expected = set()
    for life in range(3):
        with envserver.connect(state_dir=tmp_path / str(life)) as client:
            replay = client.create_replay("r", 1000, exist_ok=True)
            options = {"side": 9, "period": 50}
            pool = client.open(fixture_env("film"), 7, options=options, replay=replay)
            journal = Journal(pool, 1, 0.99, seed=life).play(3)
            replay.save()
            journal.play(2)
            replay.save()
            shutil.copytree(tmp_path / str(life), tmp_path / str(life + 1))
            journal.lose(range(7))
            expected |= journal.sequences(9)
            assert stored_sequences(replay, 9) == expected


def test_a_save_amid_writers_holds_whole_rows_with_their_own_priorities(tmp_path):
    capacity, done = 200_001, threading.Event()
    with envserver.connect(state_dir=tmp_path) as client, ThreadPoolExecutor(1) as threads:
        replay = client.create_replay("live", capacity, alpha=1, epsilon=1e-300, beta=1)

        def write(first, count):
            numbers = np.arange(first, first + count)
            add_numbered(replay, first, count, errors=1 + numbers % 2)

        def keep_writing():
            for first in range(capacity, 2**24 - 5000, 5000):  # A float32 holds these exactly.
                if not done.is_set():
                    write(first, 5000)

        write(0, capacity)
        writing = threads.submit(keep_writing)
        eventually(lambda: status_of(client, "live")["added"] > capacity)
        replay.save()
        done.set()
        writing.result(60)
        shutil.copy(tmp_path / "replays" / "live.replay", tmp_path / "replays" / "copy.replay")
        sample = client.replay("copy").sample(3 * capacity)
    numbers = numbers_of(sample)
    assert len(np.unique(numbers)) == capacity
    assert np.array_equal(sample.weights, 1 / (1 + numbers % 2))


def test_pools_and_adds_wait_for_a_save_that_they_would_overtake_and_lose_no_row(tmp_path):
    with envserver.connect(state_dir=tmp_path) as client, ThreadPoolExecutor(2) as threads:
        replay = client.create_replay("r", 10)
        pool = client.open(fixture_env("countdown"), 4, workers=1, replay=replay)
        pool.reset()
        obs = np.zeros((4, 3), np.int32)
        for _ in range(3):
            replay.add(obs, [0] * 4, [0] * 4, obs, 1)
        replay.save()
        store = replay._mapping.store()
        store.keep(2, 60 * 10**9)  # As a save does that has yet to copy the oldest row.
        writing = [threads.submit(pool.step, [1] * 4)]
        writing += [threads.submit(replay.add, obs, [0] * 4, [0] * 4, obs, 1)]
        time.sleep(0.6)  # The add is refused here, and then by the replay's process.
        assert status_of(client, "r")["added"] == 12
        assert not any(each.done() for each in writing)
        assert len(replay.sample(5).ids) == 5
        kill(process_pid(client, "r"))  # Its successor lets them go on.
        for each in writing:
            each.result(30)
        assert status_of(client, "r")["added"] == 20


def test_a_wait_for_a_save_counts_against_neither_a_step_nor_a_close(tmp_path):
    with envserver.connect(state_dir=tmp_path) as client, ThreadPoolExecutor(2) as threads:
        replay = client.create_replay("r", 2, n_step=2)
        settings = {"workers": 1, "replay": replay, "step_timeout": 1}
        stepping, closing = pools = [client.open("CartPole-v1", 2, **settings) for _ in range(2)]
        for pool in pools:
            pool.reset()
            pool.step([0, 0])
            pool.step([1, 1])
        replay.save()
        replay.refresh()
        (store := replay._mapping.store()).keep(0, 60 * 10**9)
        waiting = threads.submit(stepping.step, [0, 0]), threads.submit(closing.close)
        time.sleep(1.5)
        store.keep(0, 0)
        for each in waiting:
            each.result(30)
        assert status_of(client, "r")["added"] == 8


def test_a_schema_that_died_with_the_server_is_not_trusted(tmp_path):
    """It was saved before its first rows, so after a crash others may give it another."""
    state_dir, after = tmp_path / "state", tmp_path / "after a crash"
    with envserver.connect(state_dir=state_dir) as client:
        (old := client.create_replay("r", 10)).save()
        add_numbered(old, 0, 5)
        shutil.copytree(state_dir, after)
    with envserver.connect(state_dir=after) as client:
        client.replay("r").add(np.int32([1, 2]), 0, 0, np.int32([3, 4]), 1)
        # As when a server comes back at the same address:
        old._caller = old._mapping._caller = client._caller
        with pytest.raises(InvalidRequest, match="restart"):
            old.sample(1)


def test_a_save_that_fails_keeps_the_last_one(tmp_path):
    path = tmp_path / "replays" / "r.replay"

    def fill_the_disk(client):
        resource.prlimit(process_pid(client, "r"), resource.RLIMIT_FSIZE, (files.FIRST_EXTENT,) * 2)

    with envserver.connect(state_dir=tmp_path) as client:
        add_numbered(replay := client.create_replay("r", 100), 0, 10)
        replay.save()
        last = path.read_bytes()
        add_numbered(replay, 10, 10)
        fill_the_disk(client)
        with pytest.raises(EnvServerError, match="too large"):
            replay.save()
        assert path.read_bytes() == last
        kill(process_pid(client, "r"))  # The stop must start another, to save.
    with files.reading(path) as saved:
        assert saved.counts.size == 20

    with (
        running_server(f"--state-dir={tmp_path}") as server,
        envserver.connect(server.address.replace(str(server.directory), str(tmp_path))) as client,
    ):
        add_numbered(client.replay("r"), 20, 10)
        fill_the_disk(client)
        server.process.terminate()
        assert server.process.wait(30) == 1
        assert "too large" in server.log()
    with files.reading(path) as saved:
        assert saved.counts.size == 20
    assert directory.running_mark(path).exists()  # So that the lost rows' ids are not given again.
