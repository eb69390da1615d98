"""A trainer that acts at random: `python -m benchmarks.trainer ADDRESS ENV NUM_ENVS`."""

import sys

import gymnasium

import envserver
from benchmarks.child import answer_requests
from benchmarks.timing import random_actions
from envserver.cli._bench_loop import PoolLoop, random_policy


def random_loop(pool: envserver.Pool) -> PoolLoop:
    """Drive a pool at random. Discrete actions come from the same source as every peer's."""
    if not isinstance(pool.action_space, gymnasium.spaces.Discrete):
        return PoolLoop(pool, random_policy(pool))
    choices = int(pool.action_space.n)
    actions = [random_actions(choices, rows.stop - rows.start) for rows in pool.buffer_slices]
    return PoolLoop(pool, lambda batch: next(actions[batch.buffer]))


def main(address: str, env: str, num_envs: str) -> None:
    """Step until each deadline that the parent sends, and answer with the steps taken."""
    with envserver.connect(address) as client:
        answer_requests(random_loop(client.open(env, num_envs=int(num_envs))).run_until)


if __name__ == "__main__":
    main(*sys.argv[1:])
