"""make_vec against Gymnasium's SyncVectorEnv, and under its wrappers."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers import vector as wrappers

from envserver import InvalidRequest
from tests.oracles import sync_countdown
from tests.support import FINE, FINISH, SEGFAULT, needs_a_shared_server, needs_one_server, plain


@pytest.mark.parametrize("limit", [0, 1, 3])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_field_matches_sync_vector_env(make_vec, mode, limit):
    theirs, rng = sync_countdown(7, mode, limit=limit), np.random.default_rng(0)
    with make_vec("countdown", 7, autoreset_mode=mode, max_episode_steps=limit, workers=2) as ours:
        assert isinstance(ours, VectorEnv) and ours.metadata["autoreset_mode"] is mode
        assert (ours.observation_space, ours.action_space) == (
            theirs.observation_space,
            theirs.action_space,
        )
        assert plain(ours.reset(seed=0)) == plain(theirs.reset(seed=0))
        for _ in range(50):
            actions = rng.integers(3, size=7)
            result = ours.step(actions)
            assert plain(result) == plain(theirs.step(actions))
            mask = (rng.random(7) < 0.1) | (result[2] | result[3]) & (
                mode is AutoresetMode.DISABLED
            )
            if mask.any():
                options = {"reset_mask": mask}
                assert plain(ours.reset(options=options)) == plain(theirs.reset(options=options))


@needs_a_shared_server
@needs_one_server
@pytest.mark.parametrize("others", [FINE, FINISH])
def test_a_restarted_env_has_a_final_obs_like_any_that_is_truncated(make_vec, others):
    settings = {"autoreset_mode": "same_step", "on_crash": "restart", "copy": False}
    with make_vec("faulty", 3, workers=3, **settings) as envs:
        envs.reset(seed=0)
        obs, _, terminated, truncated, info = envs.step([others, SEGFAULT, FINE])
        ended, first = [others == FINISH, True, False], obs[1].tolist()
        assert (terminated | truncated).tolist() == ended
        assert info["_final_obs"].tolist() == ended
        assert ("final_info" in info) == ended[0]  # Programs count episodes by it.
        assert not ended[0] or info["_final_info"].tolist() == [True, False, False]
        assert [each is not None for each in info["final_obs"]] == ended
        assert "final_obs" not in envs.step([FINE] * 3)[-1]
        assert info["final_obs"][1].tolist() == first


def test_gymnasium_wrappers_give_the_same_results(make_vec):
    def wrap(envs):
        envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))
        return wrappers.NormalizeReward(envs)

    ours = wrap(make_vec("countdown", 5))
    theirs = wrap(sync_countdown(5, AutoresetMode.NEXT_STEP))
    assert plain(ours.reset(seed=0)) == plain(theirs.reset(seed=0))
    episodes = 0
    for step in range(30):
        results = [envs.step(np.full(5, step % 3)) for envs in (ours, theirs)]
        for result in results:
            result[4].get("episode", {}).pop("t", None)
        assert plain(results[0]) == plain(results[1])
        episodes += np.sum(results[0][4].get("_episode", 0))
    assert episodes > 30
    ours.close()
    assert ours.unwrapped.pool.closed


def test_final_observations_of_a_dict_space_are_dicts(make_vec):
    with make_vec("mirror", 3, autoreset_mode="same_step", max_episode_steps=1) as envs:
        envs.reset(seed=0)
        info = envs.step([[0, 1], [1, 2], [2, 3]])[4]
        assert [obs["seen"].tolist() for obs in info["final_obs"]] == [[0, 1], [1, 2], [2, 3]]


def test_mistaken_keywords_are_named(make_vec):
    with pytest.raises(InvalidRequest, match="did you mean 'workers'"):
        make_vec("countdown", 2, num_workers=2)
    with pytest.raises(InvalidRequest, match="autoreset_mode="):
        make_vec("countdown", 2, autoreset="same_step")
    with pytest.raises(InvalidRequest, match="no wrappers=; give it a function"):
        make_vec("countdown", 2, wrappers=[])
    with make_vec("countdown", 2) as envs, pytest.raises(InvalidRequest, match="option 'low'"):
        envs.reset(options={"low": 1})


def test_render_gives_each_envs_own_picture(make_vec):
    with make_vec("Catch-v0", 29, workers=2) as envs:  # Too many for one call.
        envs.reset(seed=0)
        pictures = envs.render()
        assert np.array_equal(pictures, [envs.pool.render(env) for env in range(29)])
        assert len({picture.tobytes() for picture in pictures}) > 10


def test_every_form_of_seed_is_taken_and_remembered(make_vec):
    with make_vec("CartPole-v1", 3) as envs:
        assert envs.np_random_seed == (-1, -1, -1)
        envs.reset(seed=[4, None, 2**63 - 1])
        assert envs.np_random_seed == (4, -1, 2**63 - 1)
        envs.reset(seed=10, options={"reset_mask": np.array([False, True, False])})
        assert envs.np_random_seed == (4, 11, 2**63 - 1)
        listed = envs.reset(seed=[1, 2, 3])[0]
        assert np.array_equal(envs.reset(seed=np.array([1, 2, 3], np.int8))[0], listed)
        for wrong in (np.array([1, -2, 3]), np.array([1, 2**63, 3], np.uint64), np.ones(3)):
            with pytest.raises(InvalidRequest, match="a seed must be"):
                envs.reset(seed=wrong)
        assert envs.np_random_seed == (1, 2, 3)
