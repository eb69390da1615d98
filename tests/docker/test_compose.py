"""The real image and docker-compose.yml, on a real engine: `pytest -m docker`."""

import json
import os
import secrets
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import envserver
from tests.support import FIXTURES, trajectory

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
STEP_ONCE = "import envserver; print(envserver.connect().open({!r}, {}).reset().obs.shape)"


def run(*command, check=True, **variables):
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=os.environ | variables
    )
    assert not check or not done.returncode, done.stdout + done.stderr
    return done


class Project:
    """docker-compose.yml under a name of its own, on a free port."""

    def __init__(self, directory):
        self.name = f"envserver-test-{secrets.token_hex(4)}"
        self.variables = {"ENVSERVER_PUBLISH": "127.0.0.1:", "ENVSERVER_PACKAGES": "ale-py"}
        self.override = directory / "override.json"
        self.override.write_text('{"services": {}}')

    def __call__(self, *arguments, check=True):
        files = ["-f", "docker-compose.yml", "-f", str(self.override)]
        command = ["docker", "compose", "-p", self.name, *files, *arguments]
        return run(*command, check=check, **self.variables)

    def up(self, **server):
        self.override.write_text(json.dumps({"services": {"server": server}}))
        self("up", "--wait")

    def in_server(self, *command):
        return self("exec", "-T", "server", *command).stdout.strip()

    def connect(self):
        port = self("port", "server", "7557").stdout.strip()
        return envserver.connect(f"tcp://{port}", self.in_server("envserver", "key"))

    def inspect(self, service):
        container = self("ps", "--all", "--quiet", service).stdout.strip()
        return json.loads(run("docker", "inspect", container).stdout)[0]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    for probe in (["info"], ["compose", "version"]):
        if not shutil.which("docker") or run("docker", *probe, check=False).returncode:
            pytest.skip(f"`docker {' '.join(probe)}` fails: this needs an engine with Compose")
    project = Project(tmp_path_factory.mktemp("compose"))
    project("--profile", "demo", "build")
    yield project
    project("--profile", "demo", "down", "--volumes", "--rmi", "local")


def test_by_default_the_port_is_published_on_loopback_only(project):
    config = json.loads(run("docker", "compose", "config", "--format", "json").stdout)
    assert list(config["services"]) == ["server"]
    [port] = config["services"]["server"]["ports"]
    assert (port["host_ip"], port["published"]) == ("127.0.0.1", "7557")


def test_it_turns_healthy_serves_the_host_keeps_its_key_and_stops_quickly(project, embedded):
    project.up()
    server = project.inspect("server")
    assert server["State"]["Health"]["Status"] == "healthy" and server["HostConfig"]["Init"]
    assert project.in_server("id", "-u") == "10001"
    key = project.in_server("envserver", "key")
    with project.connect() as client, embedded.open("CartPole-v1", 500) as reference:
        pool = client.open("CartPole-v1", 500)
        assert trajectory(pool, 50) == trajectory(reference, 50)
        assert key not in project("logs").stdout
        start = time.monotonic()
        project("down")
        assert time.monotonic() - start < 3
        with pytest.raises(envserver.ServerUnavailable):
            pool.reset()
    project.up()
    assert project.in_server("envserver", "key") == key


@pytest.mark.parametrize("env", ["ALE/Pong-v5", "Hopper-v5"])
def test_it_serves_atari_and_mujoco(project, embedded, env):
    project.up()
    with project.connect() as client, embedded.open(env, 4) as reference:
        assert trajectory(client.open(env, 4), 20) == trajectory(reference, 20)


def test_both_demo_trainers_learn(project):
    project.up()
    project("--profile", "demo", "up", "--detach")
    for trainer in ("shm-trainer", "tcp-trainer"):
        container = project.inspect(trainer)["Id"]
        assert run("docker", "wait", container).stdout.strip() == "0", project("logs").stdout
        assert "learned" in run("docker", "logs", container).stdout.lower()


def test_a_trainer_of_another_user_needs_the_group(project):
    project.up()
    command = ["--rm", "--no-deps", "-T", "shm-trainer", "python", "-c"]
    command.append(STEP_ONCE.format("CartPole-v1", 3))
    assert "(3, 4)" in project("run", "--user", "1234:10001", *command).stdout
    assert "AccessDenied" in project("run", "--user", "1234:1234", *command, check=False).stderr


def test_a_quota_of_one_cpu_is_a_budget_of_one_core(project):
    project.up(cpus=1)
    assert json.loads(project.in_server("envserver", "status", "--json"))["cores"] == 1


def test_too_little_shared_memory_is_a_clear_error(project):
    project.up(shm_size="8mb")
    with project.connect() as client:
        with pytest.raises(envserver.OutOfCapacity, match=r"/dev/shm has 8 MiB free.*shm_size"):
            client.open("Catch-v0", 4096)
        assert client.open("Catch-v0", 8).reset().obs.shape == (8, 84, 84)


def test_mounted_envs_are_served(project, tmp_path):
    tmp_path.chmod(0o755)
    shutil.copy(FIXTURES / "countdown.c", tmp_path)
    shutil.copy(ROOT / "tests" / "oracles.py", tmp_path)
    builder = f"{project.name}-builder"
    stage = ["--target", "build", "--build-arg", "PACKAGES=ale-py"]  # It is in the cache.
    run("docker", "build", *stage, "-t", builder, "-f", "docker/Dockerfile", ".")
    place = ["--user", f"{os.getuid()}", "-v", f"{tmp_path}:/envs", "-w", "/envs"]
    run("docker", "run", "--rm", *place, builder, "envserver", "build", "countdown.c")
    run("docker", "rmi", "--no-prune", builder)
    project.up(
        volumes=[f"{tmp_path}:/envs:ro"],
        working_dir="/envs",
        environment={"ENVSERVER_ENV": "countdown.so, twin=oracles:Countdown"},
    )
    with project.connect() as client:
        for name in ("countdown", "twin"):
            assert client.open(name).reset().obs.tolist() == [[0, 0, 0]]
