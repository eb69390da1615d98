"""`Vectorized` and `envpool:`, against the vector envs within them."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import envserver
from envserver import InvalidRequest, Vectorized
from tests.python_envs import Orchard, assert_matches_sync, assert_same, graphs

pytestmark = pytest.mark.native

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
MODES = ["same_step", "next_step", "disabled"]
POSSIBLE = [(NEXT, NEXT), (NEXT, SAME), (NEXT, DISABLED), (SAME, SAME), (DISABLED, SAME)]


class Plain(gymnasium.Wrapper):
    """Without what depends on its neighbours or its kind of reset: options, and a dtype."""

    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(seed=seed)
        return obs, info | {"level": float(info["level"])}


def orchard():
    return Plain(Orchard())


def taxi():
    return gymnasium.make("Taxi-v4", 4)


def in_sync(make, mode):
    return Vectorized(lambda count: SyncVectorEnv([make] * count, autoreset_mode=mode))


@pytest.mark.parametrize("own, wanted", [*POSSIBLE, (DISABLED, DISABLED)])
@pytest.mark.parametrize("make", [orchard, graphs])
def test_each_mode_that_a_vector_env_allows(make_vec, make, own, wanted):
    with make_vec(in_sync(make, own), 5, autoreset_mode=wanted, workers=0, buffers=2) as ours:
        assert assert_matches_sync(ours, [make] * 5, 25 if make is orchard else 6, resets=0.05) > 3


@pytest.mark.parametrize("own", AutoresetMode)
def test_a_time_limit_and_masks(embedded, own):
    theirs = SyncVectorEnv([lambda: wrappers.TimeLimit(taxi(), 3)] * 3, autoreset_mode=SAME)
    with embedded.open(
        in_sync(taxi, own), 3, workers=0, max_episode_steps=3, masks="dense"
    ) as pool:
        batch, (obs, info) = pool.reset(seed=1), theirs.reset(seed=1)
        for _ in range(6):
            assert_same((batch.obs, batch.mask), (obs, info["action_mask"] == 1))
            actions = batch.mask.argmax(1)
            batch, (obs, *_, info) = pool.step(actions), theirs.step(actions)
        assert batch.ended.obs.tolist() == info["final_obs"].tolist()
        assert_same(batch.ended.mask, info["final_info"]["action_mask"] == 1)
        assert batch.ended.lengths.tolist() == [3] * 3


def cartpoles(count, **options):
    return gymnasium.make_vec("CartPole-v1", count, "vector_entry_point", **options)


def test_a_numpy_vector_env_in_a_worker(embedded):
    options, returns = {"sutton_barto_reward": True}, []
    theirs = [cartpoles(count, **options) for count in (70, 69)]
    settings = {"workers": 1, "autoreset": "next_step", "options": options}
    with embedded.open(Vectorized(cartpoles), 139, **settings) as pool:
        starts = [each.reset(seed=seed)[0] for each, seed in zip(theirs, (3, 73), strict=True)]
        assert_same(pool.reset(seed=3).obs, np.concatenate(starts))
        for actions in np.random.default_rng(0).integers(2, size=(40, 139)):
            batch = pool.step(actions)
            parts = theirs[0].step(actions[:70])[:4], theirs[1].step(actions[70:])[:4]
            expected = list(map(np.concatenate, zip(*parts, strict=True)))
            assert_same([batch.obs, batch.reward, batch.terminated, batch.truncated], expected)
            returns += batch.ended.returns.tolist()
        with pytest.raises(InvalidRequest, match="only reset all of its envs at once"):
            pool.reset(where=np.arange(139) < 5)
    assert len(returns) > 100 and set(returns) == {-1}


@pytest.mark.parametrize(
    "env, settings, complaint",
    [
        (Vectorized(cartpoles), {}, "same_step cannot be made; .* 'next_step'"),
        (in_sync(orchard, SAME), {"autoreset": "disabled"}, "disabled cannot be made"),
        (in_sync(orchard, DISABLED), {"autoreset": "next_step"}, "'disabled' or 'same_step'"),
        (in_sync(orchard, NEXT), {"autoreset": "next_step", "max_episode_steps": 3}, "own limit"),
        (in_sync(taxi, NEXT), {"max_episode_steps": 5}, "after 4 steps, .* can only shorten"),
        (Vectorized(cartpoles), {"autoreset": "next_step", "max_episode_steps": 0}, "after 500"),
        (Vectorized(lambda count: cartpoles(3)), {}, "needs a VectorEnv of 1 envs"),
        (lambda: cartpoles(2), {}, r"open it as envserver.Vectorized"),
    ],
)
def test_what_a_vector_env_cannot_do_is_refused(embedded, env, settings, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        embedded.open(env, 4, workers=0, **settings)


@pytest.fixture(scope="module")
def envpool():
    return pytest.importorskip("envpool")


def assert_equal_values(ours, theirs, name=""):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_equal_values(ours[key], theirs[key])
    else:
        np.testing.assert_array_equal(ours, np.reshape(theirs, ours.shape), name)


def rows_of(value, rows):
    return (
        {k: rows_of(v, rows) for k, v in value.items()} if isinstance(value, dict) else value[rows]
    )


def assert_matches_envpool(envpool, client, name, mode, count, steps, limit=None):
    """Each env against a pool of EnvPool's that has just that one. Returns the episodes."""
    own = {} if limit is None else {"max_episode_steps": limit}
    theirs = [
        envpool.make_gymnasium(name, num_threads=1, seed=[7 + i], **own) for i in range(count)
    ]
    agents = (
        1 if "info:current_player" in theirs[0]._state_keys else theirs[0].config["max_num_players"]
    )
    rng, episodes, lengths = np.random.default_rng(0), 0, dict.fromkeys(theirs, 0)

    def check(shown, at, obs, info):
        if pool.seats > 1:
            assert shown.player[at] == info["current_player"]
            obs = obs[info["current_player"]]
        assert_equal_values(rows_of(shown.obs, at), obs)
        for key in info.keys() - {"env_id", "players"}:
            if not isinstance(info[key], dict):
                assert_equal_values(shown.info[key][at][: len(info[key])], info[key], key)
        if shown.mask is not None:
            assert_equal_values(shown.mask[at], info["legal_action_mask"])

    settings = {"autoreset": mode, "max_episode_steps": limit, "workers": 0, "buffers": 1}
    with client.open(f"envpool:{name}", count * agents, **settings) as pool:
        spans = [np.arange(agents) + i * agents for i in range(count)]
        batch = pool.reset(seed=7)
        pool.action_space.seed(0)
        for rows, env in zip(spans, theirs, strict=True):
            check(batch, rows, *env.reset())
        for _ in range(steps):
            actions = np.array([pool.action_space.sample() for _ in range(pool.num_envs)])
            if batch.mask is not None:
                actions = envserver.sample_legal(batch.mask, rng=rng)[0]
            batch = pool.step(actions)
            episodes += len(batch.ended.rows)
            for rows, env in zip(spans, theirs, strict=True):
                if lengths[env] == limit:  # Some envs ignore it, and so do not reset.
                    (obs, info), reward = env.reset(), np.zeros_like(batch.reward[rows])
                    terminated = truncated = np.zeros(1, bool)
                else:
                    obs, reward, terminated, truncated, info = env.step(actions[rows])
                lengths[env] = info["elapsed_step"][0]
                if not lengths[env]:  # Some envs give a reward for a step that only resets.
                    reward = np.zeros_like(reward)
                truncated = truncated | (lengths[env] == limit)
                assert_equal_values(batch.reward[rows], reward)
                assert (batch.terminated[rows] == terminated).all()
                assert (batch.truncated[rows] == truncated).all()
                if terminated[0] or truncated[0]:
                    check(batch.ended, np.searchsorted(batch.ended.rows, rows), obs, info)
                    if mode == "same_step":
                        (obs, info), lengths[env] = env.reset(), 0
                check(batch, rows, obs, info)
            if mode == "disabled" and (over := batch.terminated | batch.truncated).any():
                batch = pool.reset(where=over)
                for rows, env in zip(spans, theirs, strict=True):
                    if over[rows[0]]:
                        check(batch, rows, *env.reset())
                        lengths[env] = 0
    return episodes


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name, count", [("CartPole-v1", 3), ("TicTacToe-v1", 3)])
def test_envpools_transitions(envpool, embedded, name, count, mode):
    assert assert_matches_envpool(envpool, embedded, name, mode, count, 40) > count


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name, steps",
    [
        ("Pong-v5", 1300),
        ("LunarLander-v3", 200),
        ("Pendulum-v1", 200),
        ("gfootball/academy_empty_goal_close-v1", 400),
        ("Highway-v0", 40),
        ("IntersectionMultiAgent-v0", 13),
        ("Game2048-v1", 300),
        ("MiniGrid-DoorKey-5x5-v0", 250),
        ("CartpoleBalance-v1", 1000),
        ("Hopper-v5", 100),
        ("MetaWorld/Reach-v3", 500),
        ("myoElbowPose1D6MRandom-v0", 100),
        ("AlohaHandOver-v1", 250),
        ("FetchReach-v4", 50),
        ("Go9x9-v1", 162),
        ("CoinrunEasy-v0", 1000),
        ("Taxi-v3", 200),
        ("D1Basic-v1", 525),
    ],
)
def test_each_of_envpools_families(envpool, embedded, name, steps, mode, tmp_path, monkeypatch):
    """Across the pool's time limit, and across the env's own endings, which come within `steps`."""
    monkeypatch.chdir(tmp_path)  # ViZDoom leaves files.
    try:
        envpool.make_spec(name)
    except ImportError as error:
        pytest.skip(str(error))
    count = 33 if name == "Go9x9-v1" else 2  # More than one of its batches.
    assert assert_matches_envpool(envpool, embedded, name, mode, count, 12, limit=5) >= 2 * count
    assert assert_matches_envpool(envpool, embedded, name, mode, 2, steps + 10) >= 2


def test_a_limit_that_envpool_ignores_is_the_pools(envpool, embedded):
    settings = {"autoreset": "next_step", "max_episode_steps": 2, "workers": 0, "buffers": 1}
    with embedded.open("envpool:ConnectFour-v1", 2, **settings) as pool:
        pool.reset(seed=0)
        pool.step([0, 1])
        pool.reset(where=np.array([False, True]))
        stones = [(pool.step([0, 1]).info["board"] >= 0).sum((1, 2)).tolist() for _ in range(4)]
        assert stones == [[2, 1], [0, 2], [1, 0], [2, 1]]


def test_envpool_is_seeded_by_reset(envpool, embedded):
    with embedded.open("envpool:CartPole-v1", 4, workers=0) as pool:
        assert len(np.unique(pool.reset().obs, axis=0)) == 4
        assert_same(pool.reset(seed=1).obs[1:], pool.reset(seed=2).obs[:-1])
        with pytest.raises(InvalidRequest, match="takes seeds only as it makes"):
            pool.reset(seed=1, where=np.arange(4) < 1)
    for name, options, complaint in [
        ("CartPol-v1", {}, "did you mean 'CartPole-v1'"),
        ("CartPole-v1", {"seed": 1}, r"use the pool's reset\(seed"),
        ("CartPole-v1", {"colour": 1}, "colour"),
    ]:
        with pytest.raises(InvalidRequest, match=complaint):
            embedded.open(f"envpool:{name}", 4, workers=0, options=options)
