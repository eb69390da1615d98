"""Opens and closes pools, and fails if anything grew: `python -m tests.soak.churn COUNT`.

It is a process of its own, so that the census covers this trainer and its server and nothing else.
"""

import itertools
import sys

import numpy as np
import psutil

import envserver
from tests.remote_support import listening_server
from tests.soak.census import steady_census
from tests.soak.laws import expect

_WAYS = 8


def churn(server, count):
    """By each transport, with a new client or a kept one, and with a replay or without."""
    places = [{"address": server.address}, server.where]
    with envserver.connect(**places[0]) as near, envserver.connect(**places[1]) as far:
        ways = itertools.product((0, 1), (True, False), (None, "kept"))
        for place, fresh, replay in itertools.islice(itertools.cycle(ways), count):
            client = envserver.connect(**places[place]) if fresh else (near, far)[place]
            with client.open("countdown", 64, workers=1, replay=replay) as pool:
                pool.reset(seed=0)
                expect("reward", pool.step(np.ones(64, int)).reward, np.full(64, 11))
                pool.send(0, np.ones(32, int))  # It closes with a step in flight.
            if fresh:
                client.close()


def main(count):
    with listening_server() as server, envserver.connect(server.address) as client:
        client.create_replay("kept", 1000)
        churn(server, max(_WAYS, count // 20))
        before, used = steady_census(psutil.Process()), client.status()["memory_used"]
        churn(server, count)
        after, status = steady_census(psutil.Process()), client.status()
    print(f"Before: {before}\nAfter {count:,} pools: {after}")
    assert not (growth := after.growth_since(before)), "\n".join(growth)
    assert (status["pools"], status["memory_used"]) == ([], used)


if __name__ == "__main__":
    main(int(sys.argv[1]))
