"""What an operator types and sees."""

import json
import re
import urllib.request

import psutil
import pytest
import typer.main
from prometheus_client.parser import text_string_to_metric_families

import envserver
from envserver import OutOfCapacity
from envserver.cli.main import app
from tests.remote_support import command
from tests.support import eventually, running_server

LABEL = 'a "b"\n\x1b[2J[red]\\'


def scrape(server):
    url = re.search(r"metrics are at (\S+)", server.log())[1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {sample.name: sample for family in families for sample in family.samples}


def test_metrics_top_and_status_show_a_pool_and_its_replay(server, client):
    replay = client.create_replay("watched", 1000)
    settings = {"label": LABEL, "replay": replay, "workers": 1}
    with client.open("countdown", 4, options={"period": 1}, **settings) as pool:
        pool.reset()
        for _ in range(5):
            pool.step([1] * 4)
        eventually(lambda: scrape(server)["envserver_pool_steps_total"].value == 20)
        metrics = scrape(server)
        assert metrics["envserver_pool_mean_return"].value == 11
        assert metrics["envserver_pool_envs"].labels["label"] == r'a "b"\n\x1b[2J[red]' + "\\"
        assert metrics["envserver_replay_rows"][1:3] == ({"name": "watched"}, 20)
        remote = {"ENVSERVER_ADDRESS": server.tcp, "ENVSERVER_KEY": server.key, "COLUMNS": "150"}
        shown = command("top", "--count=2", "--interval=0.1", **remote).stdout
        [described] = json.loads(command("status", "--json", **remote).stdout)["pools"]
    replay.delete()
    assert described["trainer"].startswith("127.0.0.1 pid ")
    assert shown.count(r"\x1b[2J[red]") == 2 and "\x1b" not in shown + server.log()
    assert re.search(r"watched +\d+ +20 +1,000", shown)
    assert re.search(rf"0-3 +{described['workers'][0]['pid']} +\d+%", shown)


def test_every_flag_has_a_variable():
    for option in typer.main.get_command(app).commands["serve"].params:
        variable = "ENVSERVER_" + option.opts[0][2:].upper().replace("-", "_")
        assert variable == option.envvar or variable in option.help


def test_variables_set_limits_and_nothing_listens_unasked():
    prefix = ["env", "ENVSERVER_MAX_POOLS=1", "ENVSERVER_CORES=3", "ENVSERVER_MEMORY=1 GiB"]
    with running_server(prefix=prefix) as server, envserver.connect(server.address) as client:
        assert (client.status()["cores"], client.status()["memory_budget"]) == (3, 1 << 30)
        process = psutil.Process(server.process.pid)
        assert not process.net_connections() and not process.children()
        with client.open("countdown"), pytest.raises(OutOfCapacity, match="--max-pools"):
            client.open("countdown")


def test_a_flag_that_cannot_work_is_one_line(server, short_path):
    for flags, message in [
        (["--listen", server.tcp], "cannot listen on tcp://127.0.0.1"),
        (["--listen", "7557"], "is not tcp://HOST:PORT"),
        (["--plaintext"], "add --listen"),
        (["--memory", "8"], "add a unit"),
        (["--env", "nomod.envs:make"], "no module named 'nomod'"),
    ]:
        done = command("serve", "--state-dir", short_path, *flags)
        assert done.returncode == 1 and message in done.stderr
        assert len(done.stderr.splitlines()) == 1


def test_a_start_that_fails_leaves_the_saved_replays_as_they_were(server, short_path):
    with envserver.connect(state_dir=short_path) as client:
        client.create_replay("kept", 10).add([1.0], 0, 0.5, [2.0], 0.9)
    before = sorted((short_path / "replays").iterdir())
    (short_path / "keys.json").write_text("{")
    for flag, message in (
        (f"--listen={server.tcp}", "in use"),
        (f"--metrics-port={server.tcp.rpartition(':')[2]}", "in use"),
        ("--listen=tcp://127.0.0.1:0", "is damaged"),
    ):
        assert message in command("serve", "--state-dir", short_path, flag).stderr
        assert sorted((short_path / "replays").iterdir()) == before  # With no mark of a crash.
