"""Statistics are of whole games, unclipped, whatever the options."""

import numpy as np
import pytest

import envserver
from envserver.adapters.sb3 import make_vec_env

GAME = "ALE/SpaceInvaders-v5"  # Three lives, and rewards from 5 to 30.
FAST = {"obs_type": "ram", "frameskip": 8}


def fire(batch):
    return np.ones(len(batch.env_ids), np.int64)


@pytest.fixture(scope="module")
def first_game(embedded):
    """Its score and length, from the unclipped rewards."""
    with embedded.open(GAME, 1, workers=0, options=FAST | {"reward_clipping": False}) as pool:
        batch, rewards = pool.reset(seed=0), []
        while not batch.terminated[0]:
            rewards.append((batch := pool.step([1])).reward[0])
    assert max(rewards) > 1
    return sum(rewards), len(rewards)


@pytest.mark.native
@pytest.mark.parametrize("autoreset", ["same_step", "next_step", "disabled"])
def test_a_lost_life_ends_an_episode_but_not_the_score(embedded, first_game, autoreset):
    options, endings, raw = FAST | {"life_loss_info": True}, [], 0
    with embedded.open(GAME, 1, workers=0, options=options, autoreset=autoreset) as pool:
        pool.reset(seed=0)
        for _ in range(first_game[1]):
            assert not pool.last_episodes().finished[0]
            batch = pool.step([1])
            assert batch.reward[0] in (0, 1)
            info = batch.ended.info if batch.terminated[0] else batch.info
            raw += info["raw_reward"][0]
            if batch.terminated[0]:
                endings.append((batch.ended.game_over[0], info["game_over"][0]))
                if autoreset == "disabled":
                    pool.reset(where=batch.terminated)
        latest = pool.last_episodes()
    assert endings == [(False, False), (False, False), (True, True)]
    assert (latest.returns[0], latest.lengths[0]) == first_game == (raw, first_game[1])


@pytest.mark.parametrize("autoreset", ["same_step", "next_step", "disabled"])
@pytest.mark.parametrize("option", ["reward_clipping", "life_loss_info", "episodic_life"])
def test_evaluate_plays_whole_games(embedded, first_game, option, autoreset):
    options = FAST | {option: True}
    with embedded.open(GAME, 1, workers=0, options=options, autoreset=autoreset) as pool:
        scores = envserver.evaluate(pool, fire, 1, seed=0)
        assert (scores.returns.item(), scores.lengths.item()) == first_game
        if option == "episodic_life":
            assert not pool.get("whole_games").any()


def test_actors_count_every_step_and_only_whole_games(embedded, first_game):
    options, seen = FAST | {"life_loss_info": True}, []
    with embedded.open(GAME, 1, options=options, autoreset="next_step") as pool:
        pool.reset(seed=0)
        with envserver.Actors(pool, fire, on_experience=seen.append, episodes_per_env=1) as actors:
            actors.join()
        assert (actors.returns.item(), actors.lengths.item()) == first_game
    assert len(seen) == first_game[1]
    assert sum(each.terminated.item() for each in seen) == 3


def test_sb3_reports_an_episode_only_for_a_whole_game(first_game):
    envs = make_vec_env(GAME, 1, seed=0, env_kwargs=FAST | {"life_loss_info": True})
    try:
        envs.reset()
        steps = [envs.step(np.ones(1, np.int64)) for _ in range(first_game[1])]
    finally:
        envs.close()
    episodes = [infos[0].get("episode") for _, _, done, infos in steps if done[0]]
    assert episodes[:2] == [None, None]
    assert (episodes[2]["r"], episodes[2]["l"]) == first_game


def play_to_a_lost_life(pool):
    pool.reset(seed=0)
    while not (batch := pool.step([1])).terminated[0]:
        pass
    return batch


def test_a_game_that_episodic_life_abandons_has_no_score(embedded):
    with embedded.open(GAME, 1, workers=0, options=FAST | {"episodic_life": True}) as pool:
        assert np.isnan(play_to_a_lost_life(pool).ended.returns[0])
        assert not pool.last_episodes().finished[0]
        pool.put("whole_games", True)
        envserver.evaluate(pool, fire, 1)
        assert pool.get("whole_games").all()


def test_a_game_that_goes_on_is_neither_inherited_nor_dropped(embedded):
    settings = {"workers": 0, "options": FAST | {"life_loss_info": True}}
    with embedded.open(GAME, 1, autoreset="disabled", **settings) as pool:
        assert play_to_a_lost_life(pool).ended.returns[0] > 0
        state = pool.get_state()
        assert envserver.evaluate(pool, lambda batch: [0], 1).returns.item() == 0
    with embedded.open(GAME, 1, autoreset="next_step", **settings) as pool:
        pool.reset()
        pool.set_state(state)
        assert pool.step([0]).info["lives"][0] == 2


def test_a_replay_takes_a_lost_life_as_an_ending(embedded):
    replay = embedded.create_replay("lives", 1000)
    options = FAST | {"life_loss_info": True}
    with embedded.open(GAME, 1, workers=1, options=options, replay=replay) as pool:
        after = play_to_a_lost_life(pool).obs[0]
        pool.step([1])
    runs = replay.sample_sequences(3000, 1, min_size=1)
    assert runs.terminated.any()
    assert any(np.array_equal(obs[0], after) for obs in runs.obs[runs.first])
