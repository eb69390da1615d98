"""Pictures cross the wire short, and arrive exactly."""

import lz4.block
import numpy as np
import pytest

from envserver import WorkerCrashed
from tests.remote_support import RawClient
from tests.support import fixture_env, plain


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


def test_a_stack_that_moved_on_travels_as_one_compressed_frame(server):
    with RawClient(server) as raw:
        raw.start("stacker", 2, buffers=1)
        body, [frame] = raw.ask("Step", bytes([0, 2]), buffers=[0])
        raw.manage("Bye")
    data = lz4.block.decompress(frame, body["contents"][0][3])
    assert len(frame) < 200 and data[:2] == b"\1\0"
    assert len(data) == 2 + (1 + 3) * 35 * 31 + 4 + 1 + 1  # With one reward, and one of each flag.
