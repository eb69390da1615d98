"""`envserver bench`, and the loops that it times."""

import json
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from typer.testing import CliRunner

import envserver
from envserver.cli._bench_loop import PoolLoop, action_windows, rate, vector_env_loop
from envserver.cli.main import app


@pytest.fixture(scope="module")
def client():
    with envserver.connect() as client:
        yield client


@pytest.fixture
def bench(client):
    def invoke(*arguments):
        common = ["bench", "--address", client.address, "--seconds", "0.05"]
        return CliRunner().invoke(app, [*common, *arguments], catch_exceptions=False)

    return invoke


@pytest.mark.parametrize(
    ("env", "peer"),
    [
        ("CartPole-v1", ("CartPoleVectorEnv", 101)),
        ("Pendulum-v1", ("SyncVectorEnv", 64)),
        ("Catch-v0", None),
        ("ConnectFour-v0", None),
    ],
)
def test_json_has_the_rate_and_gymnasiums_where_it_has_the_env(bench, env, peer):
    done = bench(env, "--num-envs", "101", "--buffers", "3", "--workers", "2", "--json")
    assert done.exit_code == 0, done.output
    result = json.loads(done.stdout)
    assert (result["env"], result["num_envs"], result["buffers"]) == (env, 101, 3)
    assert result["steps_per_second"] > 0
    if peer is None:
        assert result["gymnasium"] is None
    else:
        assert (result["gymnasium"]["vector_env"], result["gymnasium"]["num_envs"]) == peer
        assert result["gymnasium"]["steps_per_second"] > 0


def test_one_env_is_timed_with_one_buffer(bench):
    done = bench("--num-envs", "1")
    assert done.exit_code == 0, done.output
    assert "num_envs=1, buffers=1" in done.stdout
    names = [line.split()[0] for line in done.stdout.splitlines()[1:]]
    assert names == ["envserver", "Gymnasium", "ratio"]


@pytest.mark.parametrize(
    "arguments",
    [("--seconds", "0"), ("--seconds", "nan"), ("--num-envs", "0"), ("--device", "cuda:99")],
)
def test_a_bad_option_is_refused_by_name(bench, arguments):
    done = bench(*arguments)
    assert done.exit_code == 2
    assert arguments[0] in done.output


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(5),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 7]),
        spaces.Box(-2, 2, (3,)),
        spaces.Box(-np.inf, np.inf, (2, 2)),
    ],
    ids=str,
)
def test_actions_lie_in_the_space_and_change_between_steps(space):
    windows = action_windows(space, 50)
    batches = [next(windows) for _ in range(20)]
    assert all(len(batch) == 50 and all(row in space for row in batch) for batch in batches)
    assert len({batch.tobytes() for batch in batches}) > 10


def test_actions_may_be_dicts_and_tuples():
    space = spaces.Dict(aim=spaces.Box(-1, 1, (2,)), keys=spaces.Tuple([spaces.Discrete(4)] * 2))
    assert next(action_windows(space, 50)) in gymnasium.vector.utils.batch_space(space, 50)


def test_counted_steps_are_the_steps_that_the_envs_took(client):
    pool = client.open("Pendulum-v1", num_envs=7, buffers=3, max_episode_steps=1)
    ended = []

    def policy(batch):
        ended.append(batch.ended.lengths.sum())
        return np.zeros((len(batch.obs), 1))

    loop = PoolLoop(pool, policy)
    steps = loop.run_until(time.monotonic() + 0.02) + loop.run_until(0)
    loop.run_until(0)  # Shows the policy the last batches of the runs above.
    assert steps == sum(ended) >= 14


def test_vector_env_rate_is_steps_over_time(monkeypatch):
    now = [0.0]

    class TakesASecond(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            now[0] += 1
            return self.env.step(actions)

    loop = vector_env_loop(TakesASecond(gymnasium.make_vec("CartPole-v1", 6)))
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now[0])
        assert rate(loop, 2.5) == 6
    assert now == [3]


def test_options_reach_the_env_and_rule_out_the_comparison(bench):
    done = bench("Pendulum-v1", "--num-envs", "4", "--option", "g=9.8", "--json")
    assert json.loads(done.stdout)["gymnasium"] is None
    with pytest.raises(envserver.InvalidRequest, match="option 'g'"):
        bench("Pendulum-v1", "--option", "g=heavy")
