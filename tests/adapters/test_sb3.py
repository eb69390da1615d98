"""The Stable-Baselines3 adapter, against SB3's own DummyVecEnv and its trainers."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics, TimeLimit
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3 import PPO
from stable_baselines3.common import env_util
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import envserver
from envserver import InvalidRequest
from envserver.adapters.sb3 import make_vec_env
from tests.games import sieve_masks
from tests.oracles import Countdown
from tests.python_envs import Scripted
from tests.support import FINE, SEGFAULT, fixture_env, plain, running_server

torch.set_num_threads(1)


@pytest.fixture
def make():
    made = []
    yield lambda *args, **kwargs: made.append(make_vec_env(*args, **kwargs)) or made[-1]
    for envs in made:
        envs.close()


def loose(value):
    """Infos as plain values, without the time of day."""
    if isinstance(value, dict):
        return {key: loose(each) for key, each in value.items() if key != "t"}
    return (
        [loose(each) for each in value]
        if isinstance(value, list | tuple)
        else np.asarray(value).tolist()
    )


def assert_alike(ours, theirs, steps=40):
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    assert plain(ours.reset()) == plain(theirs.reset())
    theirs.action_space.seed(0)
    results = []
    for _ in range(steps):
        assert loose(ours.unwrapped.reset_infos) == loose(theirs.unwrapped.reset_infos)
        actions = np.array([theirs.action_space.sample() for _ in range(ours.num_envs)])
        results.append((ours.step(actions), theirs.step(actions)))
    for got, wanted in results:  # Afterwards, since SB3 keeps what it is given.
        assert plain(got[:3]) == plain(wanted[:3])
        assert loose(got[3]) == loose(wanted[3])
    assert any(got[2].any() for got, _ in results)


def test_a_c_env_gives_what_dummy_vec_env_gives(make, tmp_path):
    ours = make(fixture_env("countdown"), 5, max_episode_steps=3, monitor_dir=tmp_path / "a b")
    theirs = DummyVecEnv([lambda i=i: Monitor(TimeLimit(Countdown(i), 3)) for i in range(5)])
    assert_alike(ours, theirs)
    scores = [each for own in theirs.env_method("get_episode_rewards") for each in own]
    logged = np.loadtxt(tmp_path / "a b" / "0.monitor.csv", delimiter=",", skiprows=2)
    assert sorted(logged[:, 0]) == sorted(scores)
    assert_alike(*(VecFrameStack(VecNormalize(envs), 2) for envs in (ours, theirs)))


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("Taxi-v4", {"env_kwargs": {"max_episode_steps": 9}}),
        ("Blackjack-v1", {}),
        ("CartPole-v1", {"wrapper_class": ClipReward, "wrapper_kwargs": {"max_reward": 0.5}}),
    ],
)
def test_a_python_env_gives_what_sb3s_own_function_gives(make, name, keywords):
    ours = make(f"gym:{name}", 3, seed=7, workers=1, **keywords)
    assert_alike(ours, env_util.make_vec_env(name, 3, seed=7, **keywords))
    assert ours.env_is_wrapped(ClipReward, 0) == ["wrapper_class" in keywords]
    assert is_masking_supported(ours) == (name == "Taxi-v4")


def test_a_c_envs_declared_infos_reach_each_envs_dict(make):
    envs = make(fixture_env("informer"), 2, seed=5, workers=0)
    envs.reset()
    for _ in range(4):  # Nothing is kept, so the dicts are used again.
        for t in (1, 2):
            assert loose(envs.step(np.array([0, 1]))[3]) == [
                {"doubled": [t, t], "seed": 5 + i, "action": i, "TimeLimit.truncated": False}
                for i in (0, 1)
            ]
        assert loose(envs.step(np.array([0, 1]))[3][1]) == {
            "doubled": [3, 3],
            "seed": 6,
            "action": 1,
            "TimeLimit.truncated": False,
            "terminal_observation": [3],
            "episode": {"r": 7, "l": 3},
        }
        assert loose(envs.reset_infos) == [{"doubled": [0, 0], "seed": seed} for seed in (5, 6)]


def test_reset_options_go_to_their_own_envs_once(make):
    ours = make("gym:CartPole-v1", 3, seed=1, workers=1)
    theirs = env_util.make_vec_env("CartPole-v1", 3, seed=1)
    for envs in (ours, theirs):
        envs.set_options([{"low": 0.1, "high": 0.2}, {}, {"low": -0.2, "high": -0.1}])
    assert_alike(ours, theirs)
    assert_alike(ours, theirs)


def test_an_env_never_sees_a_neighbours_reset_options(make):
    class Sticky(Countdown):
        level = resets = 0

        def reset(self, *, seed=None, options=None):
            self.resets += 1
            self.level = (options or {}).get("level", self.level)
            return super().reset(seed=seed)

    envs = make(lambda: Sticky(0), 3, workers=1)
    envs.set_options([{"level": 5}, {}, {"level": 7}])
    envs.reset()
    assert envs.get_attr("level") == [5, 0, 7]
    assert envs.get_attr("resets") == [1, 1, 1]


@pytest.mark.parametrize("own_monitor", [False, True])
def test_an_episode_that_the_pool_cuts_short_is_scored(make, own_monitor):
    def endless():
        env = Scripted(lambda *_: (np.zeros(2), 2.0, False, False, {}))
        return RecordEpisodeStatistics(env) if own_monitor else env

    clipped = {"wrapper_class": ClipReward, "wrapper_kwargs": {"max_reward": 0.5}}
    envs = make(endless, 1, workers=1, max_episode_steps=3, **({} if own_monitor else clipped))
    envs.reset()
    infos = [envs.step(np.zeros(1))[3][0] for _ in range(3)]
    assert loose(infos[2]["episode"]) == {"r": 6, "l": 3}


def test_a_wrapped_atari_id_needs_no_import(make, monkeypatch):
    monkeypatch.delitem(gymnasium.registry, "ALE/Pong-v5", raising=False)
    wrapping = {"wrapper_class": TimeLimit, "wrapper_kwargs": {"max_episode_steps": 9}}
    assert make("gym:ALE/Pong-v5", 1, workers=1, **wrapping).reset().shape == (1, 210, 160, 3)


def test_looking_at_a_method_on_a_shared_server_does_not_run_it(make):
    with running_server() as server:
        envs = make("gym:CartPole-v1", 2, workers=1, address=server.address)
        with pytest.raises(InvalidRequest, match="cannot be sent"):
            envs.get_attr("render")  # Before a reset, running it would raise ResetNeeded.
        assert envs.has_attr("step") and envs.has_attr("gravity") and not envs.has_attr("nothing")
        assert envs.get_attr("gravity") == [9.8, 9.8]
        assert (
            envs.env_is_wrapped(TimeLimit) == envs.env_is_wrapped(gymnasium.Wrapper) == [True] * 2
        )
        assert envs.env_is_wrapped(ClipReward) == [False] * 2
        envs.close()


def test_a_c_envs_values_are_its_attributes(make):
    envs = make("CartPole-v1", 3, seed=4)
    with envserver.make_vec("CartPole-v1", 3) as twin:
        assert plain(envs.reset()) == plain(twin.reset(seed=4)[0])
    envs.set_attr("state", [1, 0, 0, 0], indices=[0, -1])
    assert [state[0] == 1 for state in envs.get_attr("state")] == [True, False, True]
    assert envs.has_attr("state") and not envs.has_attr("mass") and not is_masking_supported(envs)
    with pytest.raises(AttributeError, match="mass"):
        envs.get_attr("mass")
    assert envs.render().shape == (800, 1200, 3)


def test_a_python_envs_attributes_methods_and_own_masks_are_reached(make):
    class Gated(Countdown):
        calls = 0

        def add(self, a, b=0):
            self.calls += 1
            return self.index + a + b

        def action_masks(self):
            return np.arange(3) != self.index

    envs = make([lambda i=i: Gated(i) for i in range(3)], workers=1)
    envs.reset()
    assert envs.has_attr("add") and callable(envs.get_attr("add", 0)[0])
    assert envs.env_method("add", 10, b=5, indices=[2, 1]) == [17, 16]
    assert envs.get_attr("calls") == [0, 1, 1]
    envs.set_attr("period", [1, 2], 1)
    assert envs.get_attr("period") == [4, [1, 2], 4]
    assert is_masking_supported(envs) and (get_action_masks(envs) != np.eye(3)).all()
    with pytest.raises(AttributeError):
        envs.get_attr("nothing")


def test_a_lost_episode_is_bootstrapped_and_not_scored(make):
    envs = make(fixture_env("faulty"), 2, workers=2, on_crash="restart")
    before = envs.reset()
    _, rewards, dones, infos = envs.step(np.array([FINE, SEGFAULT]))
    assert (rewards.tolist(), dones.tolist()) == ([1, 0], [False, True])
    assert loose(infos[1]) == {
        "restarted": True,
        "TimeLimit.truncated": True,
        "terminal_observation": before[1].tolist(),
    }


@pytest.mark.parametrize(
    ("env", "policy", "options"),
    [
        ("MinVertexCover-v0", "MultiInputPolicy", {"min_nodes": 8, "max_nodes": 12}),
        (fixture_env("sieve"), "MlpPolicy", {"multi": True}),
        ("gym:Taxi-v4", "MlpPolicy", {"max_episode_steps": 20}),
    ],
    ids=["dict", "multi-discrete", "info"],
)
def test_maskable_ppo_trains_with_no_illegal_action(make, env, policy, options):
    envs = make(env, 4, seed=0, env_kwargs=options, workers=1)
    model = MaskablePPO(policy, envs, n_steps=32, n_epochs=1, seed=0).learn(256)
    assert len(model.ep_info_buffer) > 4
    rollout = model.rollout_buffer  # A C env's pool would have refused an illegal action.
    if "multi" in options:
        assert (rollout.action_masks == sieve_masks(rollout.observations, [5, 3, 70])).all()
    elif env.startswith("gym:"):
        taxi = gymnasium.make("Taxi-v4").unwrapped
        for state, action in zip(rollout.observations.flat, rollout.actions.flat, strict=True):
            assert taxi.action_mask(int(state))[int(action)]


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        ("ConnectFour-v0", {}, "2 seats.*Actors"),
        ("CartPole-v1", {"copy": False}, "leave out copy="),
        ("CartPole-v1", {"n_env": 2}, "did you mean 'n_envs'"),
        ("CartPole-v1", {"wrapper_class": ClipReward}, "VecEnvWrapper"),
        ("CartPole-v1", {"monitor_kwargs": {"info_keyword": ()}}, "did you mean 'info_keywords'"),
        ("CartPole-v1", {"vec_env_cls": VecNormalize}, "no other class"),
        ("CartPole-v1", {"env_kwargs": {}, "options": {}}, "one of them"),
    ],
)
def test_what_sb3_cannot_use_is_refused(env, keywords, message):
    with pytest.raises(InvalidRequest, match=message):
        make_vec_env(env, **keywords)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("error:.*Monitor")
def test_ppo_solves_cartpole(make):
    model = PPO("MlpPolicy", make("CartPole-v1", 16), n_steps=128, batch_size=256, seed=0)
    model.learn(100_000)
    assert evaluate_policy(model, make("CartPole-v1", 20, seed=1000), 100)[0] >= 475


def test_a_grey_picture_suits_the_cnn_policy():
    envs = make_vec_env("Catch-v0", 2, seed=0)
    model = PPO("CnnPolicy", envs, n_steps=21, batch_size=42, n_epochs=1).learn(42)
    assert (envs.reset().shape, len(model.ep_info_buffer)) == ((2, 1, 84, 84), 2)
    envs.close()


@pytest.mark.parametrize(
    "shape, obs", [((1,), 2.0), ((3,), np.ones((1, 3))), ((2, 2), [1, 2]), ((2,), np.float32(3))]
)
def test_an_observation_is_broadcast_as_in_dummy_vec_env(make, shape, obs):
    class Loose(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 9, shape)
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, seed=None):
            return obs, {}

        def step(self, action):
            return obs, 0.0, False, False, {}

    ours, theirs = make(Loose, 2, workers=1), DummyVecEnv([Loose] * 2)
    assert plain(ours.reset()) == plain(theirs.reset())
    assert plain(ours.step(np.zeros(2))[0]) == plain(theirs.step(np.zeros(2))[0])


@pytest.mark.parametrize("wrapper", [None, gymnasium.Wrapper])
def test_sb3s_other_keywords_mean_the_same(make, tmp_path, wrapper):
    keywords = {
        "seed": 2,
        "start_index": 5,
        "wrapper_class": wrapper,
        "vec_env_cls": DummyVecEnv,
        "monitor_kwargs": {"info_keywords": ("prob",), "allow_early_resets": False},
    }
    ours = make("gym:FrozenLake-v1", 1, monitor_dir=tmp_path / "ours", **keywords)
    theirs = env_util.make_vec_env("FrozenLake-v1", 1, monitor_dir=tmp_path / "theirs", **keywords)
    samples = [[envs.action_space.sample() for _ in range(9)] for envs in (ours, theirs)]
    assert samples[0] == samples[1]
    assert_alike(ours, theirs)
    logs = [
        np.loadtxt(tmp_path / name / "5.monitor.csv", delimiter=",", skiprows=2, usecols=(0, 1, 3))
        for name in ("ours", "theirs")
    ]
    assert logs[0].tolist() == logs[1].tolist()
    with pytest.raises(envserver.CallOrderError, match="allow_early_resets"):
        ours.reset()


@pytest.mark.parametrize(
    ("env", "fps"), [("ALE/Pong-v5", 30), ("Hopper-v5", 125), ("gym:CartPole-v1", 50)]
)
def test_metadata_has_the_frame_rate_that_gymnasiums_env_has(make, env, fps):
    assert make(env, 1, workers=0).metadata["render_fps"] == fps
