"""Python envs that go wrong, and what the trainer is told."""

import functools
import os

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from envserver import InvalidRequest, WorkerCrashed
from envserver.pool.spaces import to_gymnasium
from envserver.worker.hosts.gymnasium import spaces as described
from envserver.worker.hosts.gymnasium.faults import Fault
from tests.python_envs import Flaky, Orchard, Scripted

pytestmark = pytest.mark.native
OBS = np.zeros(2, np.float32)


def test_an_exception_arrives_with_its_traceback(embedded):
    with embedded.open(Flaky, 3, workers=1) as pool:
        first = pool.reset(seed=0)
        with pytest.raises(WorkerCrashed, match="env 2 raised RuntimeError") as caught:
            pool.step([0, 0, 1])
        for part in ("python_envs.py", "in step", "in blow_a_gasket", "the gasket blew"):
            assert part in str(caught.value)
        assert (pool.reset(seed=0).obs == first.obs).all()
        with pytest.raises(InvalidRequest, match=r"(?s)in blow_a_gasket.*the gasket blew"):
            pool.call("blow_a_gasket")
        assert pool.step([0, 0, 0]).info["alive"].all()


@pytest.mark.parametrize(
    "result, complaint",
    [
        ((np.zeros(1, np.float32), 0, False, False, {}), r"shape \(1,\), but its space has \(2,\)"),
        ((OBS, np.nan, False, False, {}), "nan as its reward"),
        ((OBS, np.ones(2), False, False, {}), "as its reward, which must be one number"),
        ((OBS, 0, False, {}), r"not \(observation, reward, terminated, truncated, info\)"),
    ],
)
def test_a_wrong_result_is_an_error(embedded, result, complaint):
    with embedded.open(lambda: Scripted(lambda *_: result), workers=1) as pool:
        pool.reset()
        with pytest.raises(WorkerCrashed, match=f"env 0 returned.*{complaint}"):
            pool.step([0])


def test_loosely_typed_results_keep_their_values(embedded):
    results = [
        [[1, 2], np.array([0.1]), 0, 1, {}],
        (np.array([3.0, 4.0]), np.float32(0.5), np.True_, False, {}),
        (np.arange(4, dtype=">f4")[::2], True, False, np.False_, {}),
    ]
    with embedded.open(lambda: Scripted(lambda _, a: results[a]), 3, workers=1) as pool:
        pool.reset()
        batch = pool.step([0, 1, 2])
        assert [*batch.ended.obs.tolist(), batch.obs[2].tolist()] == [[1, 2], [3, 4], [0, 2]]
        assert batch.exact_reward.tolist() == [0.1, 0.5, 1]
        assert (batch.terminated.tolist(), batch.truncated.tolist()) == ([0, 1, 0], [1, 0, 0])


@pytest.mark.parametrize(
    "obs, complaint",
    [
        ({"x": 0.5}, r"0.5 in observation\['x'\], which its space's uint8 cannot hold"),
        ({"x": 256}, "256 in observation"),
        ({"x": [1]}, r"shape \(1,\)"),
        ({"x": None}, "no array of numbers"),
        ({"y": 1}, r"no observation\['x'\]"),
    ],
)
def test_an_observation_is_never_bent_to_fit(obs, complaint):
    space = described.observation_space(spaces.Dict(x=spaces.Box(0, 9, (), np.uint8)))
    with pytest.raises(Fault, match=complaint):
        described.leaves(space)[0].fit(obs)


@pytest.mark.parametrize(
    "space",
    [
        Orchard().observation_space,
        spaces.Box(-np.inf, np.inf, (2,), np.int64),
        spaces.Box(0, 2**64 - 1, (1,), np.uint64),
        spaces.Box(np.float32([0, -np.inf]), np.float32([0.1, 2])),
        spaces.MultiDiscrete([[2, 255]], np.uint8, start=[[0, 1]]),
        spaces.MultiBinary(3),
        spaces.Box(0, np.tile(np.uint8([9, 5, 7]), (2, 4, 1)), dtype=np.uint8),
        spaces.Box(0, np.uint8([[[1, 1]], [[2, 2]]]), dtype=np.uint8),
        spaces.MultiDiscrete([[2, 3], [2, 3]]),
    ],
)
def test_a_space_comes_back_equal(space):
    assert to_gymnasium(described.observation_space(space)) == space
    assert to_gymnasium(described.action_space(space)) == space


@pytest.mark.parametrize(
    "space",
    [
        spaces.Sequence(spaces.Tuple([])),
        spaces.Dict(),
        spaces.Dict({1: spaces.Discrete(2)}),
        None,
    ],
)
def test_a_space_with_no_fixed_arrays_is_refused(space):
    with pytest.raises(Fault, match="no fixed array"):
        described.observation_space(space)


@pytest.mark.parametrize(
    "env, complaint",
    [
        ("gym:CartPol-v1", "not a registered Gymnasium env.*CartPole.*gym:MODULE:ID"),
        (lambda: None, "must be a gymnasium.Env"),
        (lambda: 1 / 0, r"(?s)test_faults.py.*ZeroDivisionError"),
        (lambda: Scripted(None, "text"), r"'text' in its observation space"),
        ([Orchard, functools.partial(Orchard, 4)], "(?s)env 1 has the spaces.*differ"),
    ],
)
def test_an_env_that_cannot_be_made_says_why(embedded, env, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        embedded.open(env, workers=1)


def test_bad_parts_of_a_dict_action_are_named(embedded):
    space = spaces.Dict(go=spaces.Box(-1, 1, (1,)), use=spaces.Discrete(2))
    with embedded.open(lambda: Scripted(None, None, space), 2, workers=1) as pool:
        pool.reset()
        for actions, complaint in [
            ({"go": [[0], [0]], "use": [0, 2]}, r"\['use'\] must be whole.*not 2 for env 1"),
            ({"go": [[0], [0]], "use": [0.5, 0]}, r"not 0.5 for env 0"),
            ({"go": [[0], [np.nan]], "use": [0, 0]}, r"\['go'\] must be finite"),
            ({"go": [0, 0], "use": [0, 0]}, r"\['go'\] must have shape \(2, 1\)"),
            ({"go": [[0], [0]]}, "must be a dict of"),
        ]:
            with pytest.raises(InvalidRequest, match=complaint):
                pool.step(actions)


def test_a_restart_begins_a_fresh_stream_though_the_env_seeds_itself(embedded):
    with embedded.open(Flaky, 2, buffers=1, workers=2, on_crash="restart") as pool:
        seen = [pool.reset().obs[1, 0]]
        for fatal in (1, 2):
            batch = pool.step([0, fatal])
            assert batch.restarted.tolist() == batch.truncated.tolist() == [False, True]
            assert (batch.info["_alive"].tolist(), len(batch.ended.rows)) == ([True, False], 0)
            seen.append(batch.obs[1, 0])
        assert len(set(seen)) == 3
        assert pool.step([0, 0]).info["alive"].all()


def test_a_restarted_envs_final_obs_has_the_form_of_any_other(make_vec):
    class Dies(gymnasium.Env):
        parts = {"n": spaces.Discrete(3), "say": spaces.Text(9), "at": spaces.Box(0, 1, (2,))}  # noqa: RUF012
        observation_space, action_space = spaces.Dict(parts), spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            return {"n": 2, "say": "hello", "at": OBS}, {}

        def step(self, action):
            return os._exit(1) if action else (self.reset()[0], 0, True, False, {})

    with make_vec(Dies, 2, workers=2, autoreset_mode="same_step", on_crash="restart") as envs:
        envs.reset()
        info = envs.step([0, 1])[-1]
    assert info["restarted"].tolist() == [False, True]
    assert repr(info["final_obs"][1]) == repr(info["final_obs"][0])


def test_reaching_a_restarted_env_leaves_waiting_results_alone(embedded):
    with embedded.open(Flaky, 2, workers=1, on_crash="restart") as pool:
        pool.reset()
        pool.send(0, [0])
        pool.send(1, [2])
        assert pool.get_attr("render_mode") == (None, None)
        first, second = pool.drain()
        assert first.obs > 0 and not first.restarted and second.restarted
        assert pool.step([0, 0]).restarted.tolist() == [True, False]


def test_a_worker_that_dies_in_a_reset_is_replaced_by_one_with_its_options(embedded, tmp_path):
    class Fused(Flaky):
        def reset(self, *, seed=None, options=None):
            self.options = options
            return super().reset(seed=seed, options=options)

    (fuse := tmp_path / "fuse").touch()
    with embedded.open(Fused, workers=1, on_crash="restart") as pool:
        pool.reset(options={"fuse": str(fuse)})
        assert not fuse.exists() and pool.get_attr("options") == ({"fuse": str(fuse)},)
        assert pool.step([2]).restarted.all() and pool.get_attr("options") == (None,)


@pytest.mark.parametrize("stop", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_a_breakpoint_says_how_to_debug(embedded, stop):
    with embedded.open(lambda: Scripted(lambda *_: exec(stop + "\npass")), workers=1) as pool:
        pool.reset()
        with pytest.raises(WorkerCrashed, match="open it with workers=0"):
            pool.step([0])


def test_pictures_need_a_render_mode(embedded):
    with (
        embedded.open(lambda: gymnasium.make("FrozenLake-v1"), workers=1) as pool,
        pytest.raises(InvalidRequest, match='"render_mode": "rgb_array"'),
    ):
        pool.reset()
        pool.render()


def test_a_reset_with_no_seed_is_refused_at_open(client):
    def make():
        env = gymnasium.make("CartPole-v1").unwrapped
        env.__class__ = type("Old", (type(env),), {"reset": lambda self: None})
        return env

    with pytest.raises(InvalidRequest, match=r"takes no seed.*shimmy"):
        client.open(make, 1)


def test_a_replacement_does_not_replay_the_global_random_stream(embedded):
    class Global(Flaky):
        def reset(self, *, seed=None, options=None):
            self.drawn = np.random.rand()
            return super().reset(seed=seed, options=options)

    with embedded.open(Global, workers=1, on_crash="restart") as pool:
        pool.reset(seed=0)
        first = pool.get_attr("drawn")
        assert pool.step([2]).restarted.all() and pool.get_attr("drawn") != first


@pytest.mark.parametrize("workers", [0, 1])
def test_a_value_that_crashes_every_reset_can_be_replaced(embedded, workers):
    class Levelled(Flaky):
        level = 0

        def reset(self, *, seed=None, options=None):
            assert self.level < 2
            return super().reset(seed=seed, options=options)

    with embedded.open(Levelled, workers=workers) as pool:
        pool.set_attr("level", 9)
        with pytest.raises(WorkerCrashed, match="set it anew"):
            pool.reset()
        pool.set_attr("level", 1)
        pool.reset()
        assert pool.get_attr("level") == (1,)
