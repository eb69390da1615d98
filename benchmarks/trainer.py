"""A trainer that acts at random: `python -m benchmarks.trainer ADDRESS ENV NUM_ENVS`."""

import sys

import gymnasium

import envserver
from benchmarks.child import answer_requests
from benchmarks.timing import random_actions
from envserver.cli._bench_loop import PoolLoop


def random_loop(pool: envserver.Pool) -> PoolLoop:
    """Drive a pool of discrete actions from the same source as every peer."""
    assert isinstance(pool.action_space, gymnasium.spaces.Discrete)
    choices = int(pool.action_space.n)
    actions = [random_actions(choices, rows.stop - rows.start) for rows in pool.buffer_slices]
    return PoolLoop(pool, lambda batch: next(actions[batch.buffer]))


def main(address: str, env: str, num_envs: str) -> None:
    """Step until each deadline that the parent sends, and answer with the steps taken."""
    with envserver.connect(address) as client:
        answer_requests(random_loop(client.open(env, num_envs=int(num_envs))).run_until)


if __name__ == "__main__":
    main(*sys.argv[1:])
