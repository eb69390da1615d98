"""Workers move off each other's cores, and are left free to move again."""

import os

import pytest

from tests.support import eventually, worker_pids

CORES = os.sched_getaffinity(0)


@pytest.mark.native
@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_a_worker_leaves_a_shared_core_without_being_pinned(client):
    with client.open("Acrobot-v1", 2, workers=2, buffers=1, label="placed") as pool:
        pool.reset()
        first, second = worker_pids(client, "placed")
        for pid in (first, second):
            os.sched_setaffinity(pid, {min(CORES)})
        pool.step([0, 0])
        os.sched_setaffinity(second, CORES)

        def has_moved():
            pool.step([0, 0])
            with open(f"/proc/{second}/stat") as stat:
                return int(stat.read().split()[38]) != min(CORES)

        eventually(has_moved)
        pool.log()  # Each worker answers after it has finished moving.
        assert [os.sched_getaffinity(pid) for pid in (first, second)] == [{min(CORES)}, CORES]
