"""Keys, and what a client can do with one and without."""

import pickle
import random
import socket
import stat
import threading
import time

import msgpack
import numpy as np
import psutil
import pytest
import zmq
from msgspec.structs import replace

import envserver
from envserver import AccessDenied, InvalidRequest, ServerUnavailable
from envserver.protocol.access import AccessKey
from envserver.server import keys
from tests.remote_support import RawClient, command, labels, listening_server
from tests.support import eventually, trajectory


def test_a_missing_or_wrong_key_is_denied_within_five_seconds(server, tmp_path):
    right, other = AccessKey.read(server.key), keys.load(tmp_path).access_key
    for key, message in [
        (None, "needs its access key"),
        ("secret", "not an access key"),
        (server.key[:-1], "not an access key"),
        (other.reveal(), "refused the access key"),
        (replace(right, client_secret=other.client_secret).reveal(), "refused the access key"),
        (replace(right, server_public=other.server_public).reveal(), "refused the access key"),
    ]:
        start = time.monotonic()
        with pytest.raises(AccessDenied, match=message) as caught:
            envserver.connect(server.tcp, key, timeout=30)
        assert time.monotonic() - start < 5
        assert server.key[4:20] not in str(caught.value)


def test_a_socket_without_curve_gets_no_reply(server):
    with zmq.Context.instance().socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.routing_id = 0, b"x" * 32
        dealer.connect(server.tcp)
        dealer.send(msgpack.packb([0, 0, {"type": "Hello", "version": 1}]))
        assert not dealer.poll(500)


def test_the_key_is_private_unlogged_and_unseen_on_the_wire(server, relay):
    assert command("key", "--state-dir", server.directory).stdout == server.key + "\n"
    assert stat.S_IMODE((server.directory / keys.FILE_NAME).stat().st_mode) == 0o600
    with envserver.connect(relay.address, server.key) as client:
        assert "CartPole-v1" in client.envs()
    gateway, secret = psutil.Process(server.gateway_pid), AccessKey.read(server.key).client_secret
    assert server.key not in f"{server.log()} {gateway.cmdline()} {gateway.environ()}"
    assert relay.heard and b"CartPole" not in relay.heard and secret not in relay.heard


def test_keys_and_addresses_work_as_files_and_shells_leave_them(server, monkeypatch):
    port = server.tcp.rpartition(":")[2]
    monkeypatch.setenv("ENVSERVER_ADDRESS", f" tcp://localhost:{port}/\r\n")
    monkeypatch.setenv("ENVSERVER_KEY", f'\ufeff"{server.key}"\r\n')
    for address in (None, server.tcp, [server.tcp]):
        with envserver.connect(address) as client:
            assert client.status()["pid"] == server.process.pid
    for address in ("tcp://localhost", "tcp://:1", "tcp://a:99999", "localhost:1", [], [5], 5):
        with pytest.raises(InvalidRequest, match="tcp://HOST:PORT"):
            envserver.connect(address)
    for address, meant in [("sim1:7557", "tcp://sim1:7557"), ("/run/socket", "ipc:///run/socket")]:
        with pytest.raises(InvalidRequest, match=f"try '{meant}'"):
            envserver.connect(address)


def test_a_key_file_that_was_copied_is_read_and_a_damaged_one_is_kept(tmp_path):
    first, path = keys.load(tmp_path), tmp_path / keys.FILE_NAME
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    path.chmod(0o644)
    assert keys.load(tmp_path) == first and stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_text("{")
    with pytest.raises(InvalidRequest, match="is damaged"):
        keys.load(tmp_path)
    assert path.read_text() == "{"


def test_plaintext_needs_no_key_and_a_client_with_one_is_never_downgraded(server):
    with listening_server("--plaintext") as open_server:
        with envserver.connect(open_server.tcp) as client:
            assert client.open("countdown", 2).reset().obs[:, 0].tolist() == [0, 1]
        with pytest.raises(AccessDenied, match="--plaintext"):
            envserver.connect(open_server.tcp, server.key)


def test_a_port_with_no_gateway_is_named():
    def answer():
        with listener.accept()[0] as peer:
            peer.recv(64)
            peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(ServerUnavailable, match=f"no server is running at {address}"):
            envserver.connect(address, timeout=0.2)
        listener.listen()
        threading.Thread(target=answer).start()
        with pytest.raises(ServerUnavailable, match="is not an envserver"):
            envserver.connect(address)
        with pytest.raises(ServerUnavailable, match=r"did not answer within 0\.2 s"):
            envserver.connect(address, timeout=0.2)


def test_a_version_mismatch_says_what_to_upgrade(server):
    with RawClient(server) as raw:
        assert "upgrade envserver on the client" in raw.manage("Hello", version=1)["message"]
        assert "upgrade envserver on the server" in raw.manage("Hello", version=3, new=1)["message"]


class Toucher:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_key_holder_cannot_have_code_run(server, tmp_path):
    payload = pickle.dumps(Toucher(tmp_path / "ran"))
    with RawClient(server) as raw:
        raw.manage("Hello", version=2)
        source = {"kind": "pickled", "target": "x", "payload": [payload], "trusted": True}
        assert (
            "never its source" in raw.ask("Open", env="x", num_envs=1, source=source)[0]["message"]
        )
        raw.start("gym:CartPole-v1", 1)
        wrapped = msgpack.packb(msgpack.ExtType(5, payload))
        loads = [{"items": [bytes(pad) + payload], "statistics": True} for pad in range(0, 128, 4)]
        for kind, fields, complaint in [
            *(("Load", fields, "no hook") for fields in loads),
            ("SetAttr", {"name": "gravity", "value": wrapped}, "extension is unknown"),
            ("ResetOptions", {"options": wrapped}, "extension is unknown"),
            ("Save", {"statistics": True}, "no hook"),
        ]:
            assert complaint in raw.ask(kind, **fields)[0]["message"]
        raw.manage("Bye")
    assert not (tmp_path / "ran").exists()


def test_the_gateway_checks_what_a_client_should_have(server):
    with RawClient(server) as raw:
        raw.start("ConnectFour-v0", 1)
        for _ in range(6):
            raw.ask("Step", b"\0", buffers=[0])
        many = {"ids": bytes(8 * 50_000)}
        for kind, frames, fields, message in [
            ("Step", [b"\0"], {"buffers": [0]}, "is illegal now"),
            ("Step", [b"\7"], {"buffers": [0]}, "from 0 to 6"),
            ("Step", [b"\1\1"], {"buffers": [0]}, "must have 1 bytes"),
            ("Step", [b"\1"], {"buffers": [1]}, "names the pool's buffers"),
            ("Reset", [b"\3", bytes(8)], {}, "flags are 0, 1 or 2"),
            ("Save", [], {"statistics": True, "ids": np.int64(1).tobytes()}, "not in this pool"),
            ("Render", [], many, "--max-frame"),
            ("Open", [], {"env": "countdown", "num_envs": 1}, "one pool, once"),
        ]:
            assert message in raw.ask(kind, *frames, **fields)[0]["message"]
        assert raw.ask("Step", b"\1", buffers=[0])[0]["type"] == "Results"
        raw.manage("Bye")


ODD = [None, True, -1, 0, 1, 2**31, 2**62, 2**64 - 1, 1.5, float("nan"), "", "x" * 300, b"\xff" * 9]
ODD += [[], [[]] * 40, {}, {"type": 5}, msgpack.ExtType(5, b"x"), bytes(8 * 1000)]
CALLS = ["Get", "Put", "Render", "Save", "Load", "ReadTable", "SetState", "GetAttr", "Record"]


def malformed(rng, number, victim):
    """The frames of one message, and whether its number can be read from it."""
    body, frames = rng.choice(
        [
            ({"type": "Step", "buffers": [0]}, [bytes(2)]),
            ({"type": "Reset"}, [bytes(4), bytes(32)]),
            ({"type": "Look"}, []),
            ({"type": rng.choice(CALLS), "name": "bonus", "ids": bytes(8)}, []),
            ({"type": "Open", "env": "countdown", "num_envs": 2**40, "workers": 1}, []),
            ({"type": "Tunnel"}, [msgpack.packb({"type": "Draw", "count": 2**40})]),
            (
                {"type": rng.choice(["Close", "Abort", "Feed", "Collect", "Attach"]), "slots": [0]},
                [],
            ),
        ]
    )
    fault = rng.randrange(8)
    if fault == 0:
        body[rng.choice([*body, "data", "items", "payload"])] = rng.choice(ODD)
    elif fault == 1:
        body[rng.choice(["pool", "id", "token", "session"])] = victim
    elif fault == 2:
        frames = [rng.randbytes(rng.choice([0, 1, 2, 4, 32, 999])) for _ in range(rng.randrange(4))]
    elif fault == 3:
        body = rng.choice(ODD)
    header = msgpack.packb([number, number - 1, body])
    if fault == 4:
        header = header[: rng.randrange(len(header))]
    elif fault == 5:  # An array, a map, bytes or text that claims 4 GiB; or deep nesting.
        claim = rng.choice([bytes([code]) + b"\xff" * 4 for code in b"\xdd\xdf\xc6\xdb"])
        header = b"\x93\x01\x00" + rng.choice([claim, b"\x91" * 20_000])
    elif fault == 6:
        header = msgpack.packb([rng.choice([-1, "1", None, 2**64 - 1]), rng.choice(ODD), body])
    elif fault == 7:
        header = b"\xc1" + rng.randbytes(rng.randrange(60))
    return [header, *frames], fault < 4


def test_ten_thousand_malformed_messages_harm_nobody(server, client, embedded):
    pool, rng = client.open("CartPole-v1", 100, label="good"), random.Random(0)
    [victim] = [each["id"] for each in client.status()["pools"] if each["label"] == "good"]
    gateway, reference = psutil.Process(server.gateway_pid), embedded.open("CartPole-v1", 100)
    ours, theirs = pool.reset(seed=0), reference.reset(seed=0)
    with RawClient(server) as raw, RawClient(server) as stranger, reference:
        raw.start("countdown", 4, label="bad")
        memory, refused = gateway.memory_info().rss, 0
        for burst in range(500):
            expected = []
            for _ in range(20):
                message, numbered = malformed(rng, raw.number + 1, victim)
                raw.number += numbered
                expected.append(raw.number * numbered)
                raw.socket.send_multipart(message)
            replies = [raw.receive() for _ in expected]
            assert sorted(number for number, *_ in replies) == sorted(expected)
            refused += sum(body["type"] == "Failure" for _, body, _ in replies)
            stranger.socket.send_multipart(message)
            assert stranger.receive()[1]["type"] == "Failure"
            assert trajectory(pool, 1, burst, ours) == trajectory(reference, 1, burst, theirs)
        raw.socket.send(bytes(2 << 20))  # Past --max-frame: its connection is dropped.
        assert trajectory(pool, 20) == trajectory(reference, 20)
    assert refused > 9000
    assert gateway.is_running() and gateway.memory_info().rss < memory + (30 << 20)
    with RawClient(server, raw.token) as again:
        assert again.manage("Bye") == {"type": "Done"}
    eventually(lambda: labels(client) == ["good"])


def test_a_forged_value_or_state_never_reaches_a_step(server):
    with RawClient(server) as raw:
        raw.start("MinVertexCover-v0", 1)
        assert (
            "values from" in raw.ask("Put", np.int32(2**30).tobytes(), name="graph")[0]["message"]
        )
        raw.manage("Bye")
    with RawClient(server) as raw:
        raw.start("ConnectFour-v0", 1)
        row = np.frombuffer(raw.ask("GetState")[1][0], np.int32).copy()
        row[14] = 2**30  # The player, after the tag, the counts, the stream and two returns.
        assert "seat that it does not have" in raw.ask("SetState", row.tobytes())[0]["message"]
        assert raw.ask("Step", b"\0", buffers=[0])[0]["type"] == "Results"
        raw.manage("Bye")
