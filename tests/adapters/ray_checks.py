"""The tests that need a Ray cluster. Only test_ray.py runs them, in namespaces of their own."""

import contextlib
import copy
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import envserver
from envserver.adapters.ray import Servers
from tests.support import eventually, fixture_env, is_gone, trajectory

ENVS, STEPS = 101, 60
FLAGS = [f"--env={fixture_env('mirror')}"]
NODE = {
    "num_cpus": 2,
    "num_gpus": 1,
    "resources": {"simulator": 1},
    "object_store_memory": 80 << 20,
}


@pytest.fixture(scope="module")
def cluster():
    links = [name for name, link in psutil.net_if_stats().items() if link.isup]
    if links != ["lo"] or os.getpid() != 1 or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        pytest.exit("Ray must not start outside its namespaces; run test_ray.py", 1)
    cluster = Cluster(
        initialize_head=True,
        head_node_args=NODE
        | {
            "include_dashboard": False,
            "_system_config": {
                "enable_worker_prestart": False,
                "health_check_initial_delay_ms": 0,
                "health_check_period_ms": 500,
            },
        },
    )
    cluster.add_node(**NODE)
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture(scope="module")
def expected(embedded):
    with embedded.open(fixture_env("mirror"), ENVS) as pool:
        return trajectory(pool, STEPS)


@pytest.fixture(scope="class")
def servers(cluster):
    with Servers(cores=1, flags=FLAGS, resources={"GPU": 1, "simulator": 1}) as servers:
        yield servers


def play(servers):
    with servers.connect() as client:
        return trajectory(client.open("mirror", ENVS), STEPS)


def far_one(servers):
    [place] = [x for x in servers.locate() if x.node != ray.get_runtime_context().get_node_id()]
    return place


def process_of(place):
    with envserver.connect(place.address, place.key) as client:
        return psutil.Process(client.status()["pid"])


def free_cpus():
    return ray.available_resources().get("CPU", 0)


@contextlib.contextmanager
def losing(servers, place):
    """What the block does must fail a pool promptly, by name, and end all of that server."""
    with servers.connect() as client:
        pool = client.open("mirror", ENVS)
        pool.reset(seed=0)
        server = process_of(place)
        family = [server, *server.children(recursive=True)]
        yield server
        deadline = time.monotonic() + 30
        with pytest.raises(envserver.ServerUnavailable, match=place.address):
            while time.monotonic() < deadline:
                pool.step(np.zeros((ENVS, 2), int))
        assert time.monotonic() < deadline
    eventually(lambda: all(is_gone(each.pid) for each in family))


class TestTwoNodes:
    def test_each_node_has_a_server_with_its_cpus_and_its_own_key(self, servers):
        places = servers.locate()
        assert {x.node for x in places} == {node["NodeID"] for node in ray.nodes()}
        eventually(lambda: free_cpus() == 2)
        assert places[0].key not in repr(places)
        assert "OMP_NUM_THREADS" not in process_of(places[0]).environ()
        with pytest.raises(envserver.AccessDenied):
            envserver.connect(places[0].address, places[1].key)

    def test_a_server_sees_the_gpu_that_was_reserved_for_it(self, servers):
        for place in servers.locate():
            assert process_of(place).environ()["CUDA_VISIBLE_DEVICES"] == "0"

    def test_a_pool_over_both_is_bit_identical_to_one_server(self, servers, expected):
        with servers.connect() as client:
            pool = client.open("mirror", ENVS)
            assert pool.transport == "shm+tcp"
            assert sorted(x["num_envs"] for x in client.status()["pools"]) == [50, 51]
            assert trajectory(pool, STEPS) == expected

    def test_a_task_gets_shared_memory_on_its_own_node(self, servers):
        def train(servers):
            with servers.connect(nearest=True) as client:
                return client.address, client.open("mirror", 2).transport

        place = far_one(servers)
        there = NodeAffinitySchedulingStrategy(place.node, soft=False)
        task = ray.remote(train).options(scheduling_strategy=there).remote(servers)
        assert ray.get(task) == (f"ipc://{place.socket}", "shm")

    def test_steps_go_on_while_ray_is_suspended(self, servers, expected):
        actors = [process_of(place).parent().parent() for place in servers.locate()]
        raylets = [x for x in psutil.process_iter() if x.name() == "raylet"]
        assert len(raylets) == 2 and all("ServerActor" in x.cmdline()[0] for x in actors)
        with servers.connect() as client, contextlib.ExitStack() as stack:
            pool = client.open("mirror", ENVS)
            for process in actors + raylets:
                process.suspend()
                stack.callback(process.resume)
            assert trajectory(pool, STEPS) == expected

    def test_ray_replaces_a_server_that_is_killed(self, servers, expected):
        place = far_one(servers)
        with losing(servers, place) as server:
            server.kill()
        assert play(servers) == expected
        assert not Path(place.socket).parent.exists()

    def test_a_removed_node_raises_and_another_takes_its_server(self, cluster, servers, expected):
        place = far_one(servers)
        [node] = cluster.worker_nodes
        with losing(servers, place):
            cluster.remove_node(node, allow_graceful=False)
        new = cluster.add_node(**NODE)
        assert play(servers) == expected
        assert far_one(servers).node == new.node_id != place.node

    def test_closing_ends_the_servers_and_frees_the_cpus(self, servers):
        places = servers.locate()
        processes = [process_of(place) for place in places]
        elsewhere = copy.copy(servers)
        servers.close()
        assert all(is_gone(each.pid) for each in processes)
        assert not any(Path(place.socket).parent.exists() for place in places)
        eventually(lambda: free_cpus() == 4)
        with pytest.raises(envserver.CallOrderError, match="closed"):
            servers.connect()
        with pytest.raises(envserver.ServerUnavailable, match="closed"):
            elsewhere.connect()


CARELESS_DRIVER = """
import sys, ray
from envserver.adapters.ray import Servers
ray.init(address=sys.argv[1])
client = Servers(1, 1, state_dir=sys.argv[2]).connect()
client.create_replay("kept", 10).add([1.0], 0, 0.5, [2.0], 0.9)
print(client.status()["pid"], file=open(sys.argv[2] + ".txt", "w"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "ray.shutdown()"])
def test_a_driver_that_never_closes_leaves_only_its_saved_replay(cluster, tmp_path, ending):
    state_dir = tmp_path / "my runs"
    command = [sys.executable, "-c", CARELESS_DRIVER + ending, cluster.address, state_dir]
    subprocess.run(command, check=True)
    pid = state_dir.with_suffix(".txt").read_text()
    eventually(lambda: is_gone(int(pid)))
    with envserver.connect(state_dir=state_dir / "0") as client:
        assert client.replay("kept").sample(1).reward.tolist() == [0.5]


@pytest.mark.slow
def test_plaintext_on_a_given_port(cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Servers(1, 1, port=port, plaintext=True, timeout=None) as servers:
        [place] = servers.locate()
        assert place.address.endswith(f":{port}") and not place.key
        assert process_of(place).is_running()


def test_what_cannot_start_says_why_and_keeps_nothing(cluster):
    with pytest.raises(envserver.OutOfCapacity, match="no node"):
        Servers(cores=3)
    with pytest.raises(envserver.OutOfCapacity, match="no 3 nodes"):
        Servers(cores=1, nodes=3, timeout=1)
    with pytest.raises(envserver.ServerUnavailable, match="there is no file"):
        Servers(cores=1, nodes=1, flags=["--env=missing.c"])
    groups = ray.util.placement_group_table
    eventually(lambda: {group["state"] for group in groups().values()} == {"REMOVED"})
