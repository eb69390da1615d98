"""Saved files: what they restore, and what a damaged one or a failed save leaves."""

import contextlib
import hashlib
import io
import os
import re
import shutil
import struct
import threading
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
from envserver.replay import files
from tests.remote_support import listening_server
from tests.replay_oracle import (
    Journal,
    add_numbered,
    keeper_pid,
    kill,
    numbers_of,
    status_of,
    stored,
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
        assert status_of(client, "stopped") | {"pid": 0} == before | {"pid": 0}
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
            assert "replay 'r' restored" in server.log()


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


def test_damaged_files_are_reported_and_kept(tmp_path):
    good, directory = VERSION_1.read_bytes(), tmp_path / "replays"
    end = 29 + struct.unpack_from("<Q", good, 21)[0]
    newer = good[:17] + struct.pack("<I", 2) + good[21:end]
    bad = {
        "empty": (b"", "does not begin"),
        "short": (good[:-1], "should have"),
        "long": (good + b"\n", "should have"),
        "header": (good[:99] + bytes([good[99] ^ 1]) + good[100:], "header"),
        "length": (good[:21] + b"\xff" * 8 + good[29:], "header"),
        "row": (good[:-40] + bytes([good[-40] ^ 1]) + good[-39:], "rows do not match"),
        "newer": (newer + hashlib.sha256(newer).digest() + good[end + 32 :], "upgrade"),
    }
    directory.mkdir()
    for name, (data, _) in bad.items():
        (directory / f"{name}.replay").write_bytes(data)
    with envserver.connect(state_dir=tmp_path) as client:
        for name, (_, reason) in bad.items():
            with pytest.raises(InvalidRequest, match=f"{name}.replay: .*{reason}"):
                client.replay(name)
            with pytest.raises(InvalidRequest, match=reason):
                client.create_replay(name, 10, exist_ok=True)
            assert reason in status_of(client, name)["failure"]
        eventually(lambda: client.status()["memory_used"] == 0)
        assert "rows do not match" in shown(client)
        (directory / "long.replay").rename(tmp_path / "aside")
        del bad["long"]
        assert len(client.create_replay("long", 10)) == 0
    for name, (data, _) in bad.items():
        assert (directory / f"{name}.replay").read_bytes() == data


def test_a_kill_during_a_save_leaves_the_last_one_whole(tmp_path):
    path, count = tmp_path / "replays" / "big.replay", 1_000_000
    with envserver.connect(state_dir=tmp_path) as client, ThreadPoolExecutor(1) as threads:
        replay = client.create_replay("big", count)
        add_numbered(replay, 0, 10)
        replay.save()
        server, keeper = client.status()["pid"], keeper_pid(client, "big")
        add_numbered(replay, 10, count)
        given_out = replay.sample(1000).ids
        os.mkfifo(files.draft(path))  # It holds the save still, part of the way through.
        saving = threads.submit(replay.save)
        with files.draft(path).open("rb") as draft:
            part = draft.read(1 << 20)
            kill(server)
            eventually(lambda: is_gone(keeper))
        with pytest.raises(ServerUnavailable):
            saving.result(60)
        shutil.rmtree(Path(client.address.removeprefix("ipc://")).parent)
        with pytest.raises(envserver.EnvServerError, match="may not have been saved"):
            client.close()
    files.draft(path).unlink()
    files.draft(path).write_bytes(part)

    with envserver.connect(state_dir=tmp_path) as client:
        replay = client.replay("big")
        assert numbers_of(replay.sample(10)).tolist() == list(range(10))
        assert not files.draft(path).exists()
        add_numbered(replay, 10, 5000)
        assert replay.sample(5010).ids.min() > given_out.max()
        assert replay.update(given_out, np.ones(1000)) == 1000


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


def test_a_schema_that_died_with_the_server_is_not_trusted(tmp_path):
    """It was saved before its first rows, so after a crash others may give it another."""
    state_dir, after = tmp_path / "state", tmp_path / "after a crash"
    with envserver.connect(state_dir=state_dir) as client:
        (old := client.create_replay("r", 10)).save()
        add_numbered(old, 0, 5)
        shutil.copytree(state_dir, after)
    with envserver.connect(state_dir=after) as client:
        client.replay("r").add(np.int32([1, 2]), 0, 0, np.int32([3, 4]), 1)
        old._caller = client._caller  # As when a server comes back at the same address.
        with pytest.raises(InvalidRequest, match="restart"):
            old.sample(1)


def test_a_save_that_fails_keeps_the_last_one(tmp_path):
    path = tmp_path / "replays" / "r.replay"
    with envserver.connect(state_dir=tmp_path) as client:
        add_numbered(replay := client.create_replay("r", 100), 0, 10)
        replay.save()
        last = path.read_bytes()
        add_numbered(replay, 10, 10)
        files.draft(path).symlink_to("/dev/full")
        with pytest.raises(EnvServerError, match="No space left"):
            replay.save()
        assert path.read_bytes() == last
        kill(keeper_pid(client, "r"))  # The stop must start another, to save.
    assert files.read_header(path).counts.size == 20

    with (
        running_server(f"--state-dir={tmp_path}") as server,
        envserver.connect(server.address.replace(str(server.directory), str(tmp_path))) as client,
    ):
        add_numbered(client.replay("r"), 20, 10)
        files.draft(path).symlink_to("/dev/full")
        server.process.terminate()
        assert server.process.wait(30) == 1
        assert "No space left" in server.log()
    assert files.read_header(path).counts.size == 20
    assert files.running_mark(path).exists()  # So that the lost rows' ids are not given again.
