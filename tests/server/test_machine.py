"""The default budget, from cgroup trees laid out as the kernel does."""

import os

import pytest

from envserver.server.machine import core_budget, memory_budget

V1 = "5:memory:/docker/c\n4:cpu,cpuacct:/docker/c\n3:cpuset:/\n0::/\n"
V2 = "0::/a/b\n"


def tree(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def v1_quota(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    "membership, files, cores",
    [
        (V2, {"a/b/cpu.max": "max 100000\n"}, 16),
        (V2, {"a/b/cpu.max": "350000 100000\n"}, 3),
        (V2, {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "200000 100000\n"}, 2),
        (V2, {"cpu.max": "20000 100000\n"}, 1),
        (V2, {"a/b/cpu.max": "9900000 100000\n"}, 16),
        (V1, v1_quota("cpu,cpuacct/docker/c", "400000\n"), 4),
        (V1, v1_quota("cpu,cpuacct", "500000\n"), 5),
        (V1, v1_quota("cpu,cpuacct", "-1\n"), 16),
        ("", {}, 16),
    ],
)
def test_cores_are_the_smaller_of_affinity_and_quota(
    tmp_path, monkeypatch, membership, files, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert core_budget(tree(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    "membership, name", [(V2, "a/memory.max"), (V1, "memory/memory.limit_in_bytes")]
)
def test_memory_is_most_of_the_limit(tmp_path, membership, name):
    assert memory_budget(tree(tmp_path, membership, {name: "1000000\n"})) == 800_000
