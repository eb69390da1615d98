"""What a trainer's own server adds: its functions and registrations, objects, and snapshots."""

import fractions
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils import EzPickle

import envserver
from envserver import InvalidRequest, sample_legal
from tests.python_envs import Orchard, Scripted, assert_same
from tests.support import plain, trajectory, worker_pids

pytestmark = pytest.mark.native

SCRIPT = """
import gymnasium, envserver, beside

print("started")

class Mine(beside.Base):
    name = "main"

gymnasium.register("Mine-v0", "__main__:Mine", max_episode_steps=1)
gymnasium.register("Beside-v0", beside.Base)
makers = [Mine, beside.Base, lambda: gymnasium.make("Mine-v0"), lambda: gymnasium.make("Beside-v0")]
with envserver.connect() as client:
    print(*client.open(makers, workers=1).get_attr("name"))
    pool = client.open("gym:Mine-v0", workers=1)
    pool.reset()
    print(pool.step([0]).truncated)
"""
BESIDE = """
from gymnasium.envs.classic_control import CartPoleEnv

class Base(CartPoleEnv):
    name = "beside"
"""


def test_a_script_needs_no_main_guard(tmp_path):
    (folder := tmp_path / "my project").mkdir()
    (folder / "train.py").write_text(SCRIPT)
    (folder / "beside.py").write_text(BESIDE)
    done = subprocess.run([sys.executable, folder / "train.py"], capture_output=True, text=True)
    assert done.stdout == "started\nmain beside main beside\n[ True]\n", done.stderr


def test_a_c_worker_loads_no_numpy(embedded):
    with embedded.open("CartPole-v1", workers=1, label="lean"):
        assert "numpy" not in Path(f"/proc/{worker_pids(embedded, 'lean')[0]}/maps").read_text()


def test_each_function_runs_once(embedded, tmp_path):
    def maker(number):
        def make():
            with (tmp_path / "made").open("a") as log:
                log.write(str(number))
            return Orchard()

        return make

    with embedded.open([maker(number) for number in range(3)], workers=3):
        assert sorted((tmp_path / "made").read_text()) == list("012")


def test_any_object_and_any_name_can_be_reached(embedded):
    with embedded.open(Orchard, 2, workers=1) as pool:
        pool.reset(seed=4)
        pool.set_attr("_rule", [lambda: fractions.Fraction(1, 3), lambda: {1, 2}])
        assert pool.call("_rule") == (fractions.Fraction(1, 3), {1, 2})
        assert pool.get_attr("observation_space")[1] == pool.observation_space
        assert isinstance(pool.get_attr("np_random")[0], np.random.Generator)


@pytest.mark.parametrize("env, steps", [("gym:Taxi-v4", 1000), (Orchard, 100)])
def test_a_snapshot_replays_in_a_pool_with_other_workers(embedded, env, steps):
    settings = {"autoreset": "next_step", "max_episode_steps": 30}
    with embedded.open(env, 3, workers=1, **settings) as pool:
        trajectory(pool, 40)
        blob = pool.snapshot()
        expected = _play(pool, steps)
    with embedded.open(env, 3, workers=2, **settings) as pool:
        pool.restore(blob)
        assert _play(pool, steps) == expected


def _play(pool, steps):
    rng, batches = np.random.default_rng(0), []
    for _ in range(steps):
        if pool.plan.shows_mask:
            actions = sample_legal(pool.action_masks(), rng=rng)[0]
        else:
            actions = rng.integers(-1, 2, size=3)
        batches.append(plain(pool.step(actions)))
    return batches


def test_pictures_match_and_survive_a_snapshot(embedded):
    theirs = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    theirs.reset(seed=1)
    picture = theirs.render()
    theirs.close()
    with embedded.open(
        "gym:CartPole-v1", 2, workers=1, options={"render_mode": "rgb_array"}
    ) as pool:
        pool.reset(seed=0)
        assert_same(pool.render(1), picture)
        blob = pool.snapshot()
        pool.reset(seed=9)
        assert (pool.render(1) != picture).any()
        pool.restore(blob)
        assert_same(pool.render(1), picture)


class Forgetful(Scripted, EzPickle):
    pass


@pytest.mark.parametrize(
    "kind, complaint", [(Forgetful, "its arguments and not its state"), (Scripted, "np.random")]
)
def test_a_snapshot_that_would_be_wrong_is_refused(embedded, kind, complaint):
    def script(env, action):
        return np.random.rand(2) if kind is Scripted else np.zeros(2), 0, False, False, {}

    with embedded.open(lambda: kind(script), workers=1) as pool:
        pool.reset()
        pool.step([0])
        with pytest.raises(InvalidRequest, match=complaint):
            pool.snapshot()
        pool.step([0])


def test_a_python_without_memfd_create(tmp_path, monkeypatch):
    """conda-forge's builds lack it. Choosing the workers times a C env in a fork."""
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with envserver.make_vec("CartPole-v1", 4096) as envs:
        assert envs.reset(seed=0)[0].shape == (4096, 4)


def test_a_class_may_be_named_as_a_gymnasium_id_is(embedded, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Orchard", gymnasium.spec("Taxi-v4"))
    with embedded.open(Orchard) as pool:
        assert pool.observation_space == Orchard().observation_space
