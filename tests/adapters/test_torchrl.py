"""TorchRL's GymWrapper around make_vec, against the same around Gymnasium's SyncVectorEnv."""

import contextlib

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, check_env_specs

import envserver
from tests.oracles import sync_countdown
from tests.support import fixture_env

torch.set_num_threads(1)

MODES = ["Disabled", "SameStep"]


def collect(envs, steps=12):
    """Two batches under seeded random actions, as plain lists."""
    env = GymWrapper(envs, categorical_action_encoding=True)
    env.set_seed(3)
    torch.manual_seed(0)
    frames = steps * envs.num_envs
    collector = Collector(env, None, frames_per_batch=frames // 2, total_frames=frames)
    data = torch.cat([each.clone() for each in collector], 1)
    collector.shutdown()
    assert data.shape == (envs.num_envs, steps) and data["next", "done"].any()
    return data


def assert_same(ours, theirs):
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key, value in theirs.items(True, True):
        assert (ours[key].dtype, ours[key].tolist()) == (value.dtype, value.tolist()), key


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_a_collector_gets_from_a_c_env_what_its_python_twin_gives(mode, copy):
    settings = {"autoreset_mode": mode, "max_episode_steps": 3, "workers": 0, "copy": copy}
    ours = collect(envserver.make_vec(fixture_env("countdown"), 5, **settings))
    assert_same(ours, collect(sync_countdown(5, mode, limit=3)))
    before, after = ours["observation"], ours["next", "observation"]
    assert (after - before == torch.tensor([0, 0, 1])).all()  # An ending has its own last state.


@pytest.mark.parametrize(("name", "mode"), [("Pendulum-v1", "SameStep"), ("Taxi-v4", "Disabled")])
def test_a_collector_gets_from_a_python_env_what_sync_vector_env_gives(name, mode):
    limit = {"max_episode_steps": 9}
    ours = envserver.make_vec(f"gym:{name}", 3, autoreset_mode=mode, workers=0, **limit)
    theirs = gymnasium.make_vec(name, 3, "sync", {"autoreset_mode": mode}, **limit)
    assert_same(collect(ours), collect(theirs))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "mode"),
    [("Catch-v0", "Disabled"), ("Hopper-v5", "SameStep"), (fixture_env("mirror"), "Disabled")],
)
def test_pictures_infos_and_dicts_meet_torchrls_specs(name, mode):
    with envserver.make_vec(name, 3, autoreset_mode=mode, max_episode_steps=4, workers=0) as envs:
        env = GymWrapper(envs, categorical_action_encoding=True)
        check_env_specs(env)
        assert env.rollout(6, break_when_any_done=False)["next", "done"].any()


class Counter(gymnasium.Env):
    observation_space = spaces.Dict(t=spaces.Box(0, 9, (1,)), parity=spaces.Discrete(2))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.t += 1
        return (
            {"t": np.float32([self.t]), "parity": self.t % 2},
            0.0,
            action and self.t > 2,
            self.t == 9,
            {},
        )


def test_each_mode_gives_a_dicts_final_observations_or_is_refused():
    data = collect(envserver.make_vec(Counter, 4, autoreset_mode="disabled", workers=0))
    assert (data["next", "t"] == data["t"] + 1).all()
    assert (data["next", "parity"] != data["parity"]).all()
    with envserver.make_vec(Counter, 4, autoreset_mode="same_step", workers=0) as envs:
        assert envs.autoreset_mode is gymnasium.vector.AutoresetMode.SAME_STEP
        with pytest.raises(envserver.InvalidRequest, match='autoreset_mode="disabled"'):
            GymWrapper(envs)
    for envs in (
        envserver.make_vec(Counter, 4, workers=0),
        gymnasium.vector.SyncVectorEnv([Counter]),
    ):
        with contextlib.closing(envs), pytest.raises(RuntimeError, match="SAME_STEP or DISABLED"):
            GymWrapper(envs)
