"""PettingZoo envs, and C envs that have agents, against plain loops."""

import functools
import importlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_tag_v4
from pettingzoo import AECEnv
from pettingzoo.utils import BaseParallelWrapper

import envserver
from envserver import CallOrderError, InvalidRequest, WorkerCrashed
from tests.multi_agent import Flock, Patrol, assert_matches_parallel, assert_matches_turns
from tests.support import fixture_env, worker_pids

pytestmark = pytest.mark.native

MODES = ["same_step", "next_step", "disabled"]
both_flocks = pytest.mark.parametrize("flock", [Flock, fixture_env("flock")], ids=["python", "c"])


@both_flocks
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("agents, envs, limit", [(3, 23, 0), (2, 3, 2), (70, 2, 4)])
def test_agents_that_join_and_leave(embedded, flock, mode, agents, envs, limit):
    settings = {"autoreset": mode, "options": {"agents": agents}}
    settings["max_episode_steps"] = limit or None
    with embedded.open(
        flock, envs * agents, buffers=1 + limit % 4 // 2, workers=0, **settings
    ) as pool:
        assert pool.agents == agents
        assert assert_matches_parallel(pool, functools.partial(Flock, agents), 20, limit) > 20


@pytest.mark.parametrize(
    "name, options, mode",
    [
        ("simple_spread_v4", {}, "same_step"),
        ("simple_adversary_v3", {}, "next_step"),
        ("simple_speaker_listener_v4", {}, "disabled"),
        ("simple_speaker_listener_v4", {"continuous_actions": True}, "same_step"),
        ("simple_v3", {}, "next_step"),
    ],
)
def test_mpe2(embedded, name, options, mode):
    make = importlib.import_module(f"mpe2.{name}").parallel_env
    options = {"max_cycles": 5, **options}
    rows = 2 * len(make().possible_agents)
    with embedded.open(make, rows, autoreset=mode, options=options, workers=0) as pool:
        assert assert_matches_parallel(pool, functools.partial(make, **options), 13) >= rows


@both_flocks
@pytest.mark.parametrize("mode", MODES)
def test_the_reward_for_joining_comes_with_the_agents_first_step(embedded, flock, mode):
    env, paid = Flock(70, welcome=0.25), np.zeros(70)
    env.reset(seed=0)
    settings = {"options": {"agents": 70, "welcome": 0.25}, "autoreset": mode, "masks": "off"}
    with embedded.open(flock, 70, workers=0, **settings) as pool:
        pool.reset(seed=0)
        pool.step(np.zeros(70, int))  # What is owed now must not outlast the reset.
        batch, rewards = pool.reset(seed=0), []
        while env.agents:
            for agent, reward in env.step(dict.fromkeys(env.agents, 0))[1].items():
                paid[agent] += reward
            idle, batch = ~batch.alive, pool.step(np.zeros(70, int))
            rewards.append(batch.reward)
            assert not batch.reward[idle].any()
            assert flock is not Flock or (batch.exact_reward == batch.reward).all()
    assert np.sum(rewards, axis=0).tolist() == batch.ended.returns.tolist() == paid.tolist()
    assert rewards[1][:3].tolist() == [20, 20.25, 0]


class Caught(BaseParallelWrapper):
    """mpe2's agents all end together. Here one leaves once it nears another, and stands."""

    def __init__(self):
        super().__init__(simple_tag_v4.parallel_env(num_good=2, max_cycles=8))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.env.reset(seed=seed)

    def step(self, actions):
        result = self.env.step(dict.fromkeys(self.env.agents, 0) | actions)
        obs, rewards, _, truncations, infos = ({a: each[a] for a in actions} for each in result)
        places = {agent.name: agent.state.p_pos for agent in self.unwrapped.world.agents}
        caught = {
            name: any(np.hypot(*places[name] - places[b]) < 0.4 for b in actions if b < name)
            for name in actions
        }
        self.agents = [name for name in actions if not (caught[name] or truncations[name])]
        return obs, rewards, caught, truncations, infos


@pytest.mark.parametrize("mode", MODES)
def test_mpe2_with_agents_that_leave(embedded, mode):
    with embedded.open(Caught, 15, autoreset=mode, workers=0) as pool:
        assert assert_matches_parallel(pool, Caught, 20) > 15
        pool.reset(seed=5)
        assert not pool.step(np.zeros(15, int)).alive.all()


def test_a_limit_past_the_envs_own_is_refused_or_reported(embedded):
    for make, limit in [(simple_tag_v4.parallel_env, 26), (simple_tag_v4.env, 101), (Caught, 0)]:
        with pytest.raises(InvalidRequest, match=r"after (25|100|8) steps, .* can only shorten"):
            embedded.open(make, 20, workers=0, max_episode_steps=limit)
    with embedded.open(Flock, 3, workers=0, max_episode_steps=9, masks="off") as pool:
        pool.reset()
        with pytest.warns(UserWarning, match="flock truncated an episode"):
            for _ in range(7):
                pool.step([0, 0, 0])


@pytest.mark.parametrize(
    "name, envs, steps",
    [
        ("tictactoe_v3", 3, 30),
        ("connect_four_v3", 2, 45),
        ("chess_v6", 2, 6),
        pytest.param("chess_v6", 1, 600, marks=pytest.mark.slow),
    ],
)
def test_classics(embedded, name, envs, steps):
    make = importlib.import_module(f"pettingzoo.classic.{name}").env
    with embedded.open(make, envs, workers=0) as pool:
        assert pool.seats == 2
        assert assert_matches_turns(pool, make, steps) or steps < 10


def test_a_seat_that_leaves_is_passed_over(embedded):
    from pettingzoo.utils import parallel_to_aec

    class Trio(Flock):
        def reset(self, seed=None, options=None):
            super().reset()
            self.agents, self.t = [0, 1, 2], 3
            return self._observe(self.agents)

    with embedded.open(lambda: parallel_to_aec(Trio()), 1, workers=0, masks="off") as pool:
        movers, batch = [], pool.reset()
        for action in (0, 2, 1, 2, 0, 2):
            movers.append(batch.player[0])
            batch = pool.step([action])
        assert movers == [0, 1, 2, 0, 2, 2]
        assert batch.ended.returns.tolist() == [[40 + 52, 42, 41 + 50 + 62]]


class Relay(AECEnv):
    """Each of two agents ends with its first move: 0 terminates it, and 1 truncates it."""

    metadata, possible_agents = {}, [0, 1]

    def __init__(self, leaves):
        self.leaves = leaves

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def observe(self, agent):
        return agent

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.infos = [0, 1], 0, {0: {}, 1: {}}
        self.rewards, self._cumulative_rewards = {0: 0, 1: 0}, {0: 0, 1: 0}
        self.terminations, self.truncations = {0: False, 1: False}, {0: False, 1: False}

    def step(self, action):
        if action is None:
            return self._was_dead_step(action)
        (self.terminations, self.truncations)[action][self.agent_selection] = True
        if self.leaves == "with no step":
            self.agents.remove(self.agent_selection)
        self.agent_selection = 1
        if self.leaves == "at once":
            self._deads_step_first()


@pytest.mark.parametrize("leaves", ["at once", "in its turn", "with no step"])
def test_a_games_flags_are_those_of_the_seats_that_played_to_its_end(embedded, leaves):
    with embedded.open(Relay, 4, workers=0, options={"leaves": leaves}) as pool:
        pool.reset()
        for last in ([0, 1, 0, 1], [1, 0, 1, 0]):
            assert not len(pool.step([0, 0, 1, 1]).ended.rows)
            batch = pool.step(last)
            assert batch.truncated.tolist() == (~batch.terminated).tolist() == last


def test_a_game_is_terminated_once_its_agents_are_dropped_with_no_flag(embedded):
    class Sudden(Relay):
        def step(self, action):
            self.agents = []

    with embedded.open(Sudden, 1, workers=0, options={"leaves": None}) as pool:
        pool.reset()
        batch = pool.step([0])
    assert batch.terminated[0] and not batch.truncated[0]


def test_a_seeded_reset_leaves_nothing_of_earlier_episodes_in_rows_out_of_play(embedded):
    with embedded.open(Flock, 6, workers=0) as pool:
        batch = first = pool.reset(seed=0)
        for _ in range(3):
            batch = pool.step(batch.mask.argmax(axis=1))
        again = pool.reset(seed=0)
    assert not first.alive.all()
    for name in ("obs", "mask", "alive"):
        assert np.array_equal(getattr(again, name), getattr(first, name))


class Unlike(Flock):
    """Each agent observes the action that it got."""

    def __init__(self, *own):
        super().__init__(len(own))
        self.observation_space = self.action_space = own.__getitem__

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        return {agent: self.action_space(agent).sample() for agent in self.agents}, {}

    def step(self, actions):
        return actions, {}, {}, {}, {}


def test_unlike_choices_are_padded_and_masked(embedded):
    own = spaces.MultiDiscrete([2, 2], start=[0, 1]), spaces.MultiDiscrete([3])
    with embedded.open(lambda: Unlike(*own), 2, workers=0) as pool:
        assert pool.action_space == pool.observation_space == spaces.MultiDiscrete([3, 3])
        assert pool.reset().mask.tolist() == [[1, 1, 0, 0, 1, 1], [1, 1, 1, 1, 0, 0]]
        assert pool.step([[1, 2], [2, 0]]).obs.tolist() == [[1, 2], [2, 0]]
        with pytest.raises(InvalidRequest, match="is illegal now"):
            pool.step([[2, 2], [2, 0]])


def test_agents_may_speak(embedded):
    with embedded.open(
        lambda: Unlike(*[spaces.Text(9)] * 2), 2, workers=0, max_episode_steps=1
    ) as pool:
        pool.reset()
        assert pool.step(["hello", "there"]).ended.obs == ("hello", "there")


def test_each_seats_policy_may_speak(embedded):
    from pettingzoo.utils import parallel_to_aec

    space, seen = spaces.Dict(say=spaces.Text(9), n=spaces.Discrete(9)), []

    def speaker(word):
        return lambda batch: {"say": [word] * len(batch.env_ids), "n": batch.env_ids}

    class Talk(Unlike):
        def reset(self, seed=None, options=None):
            return super().reset()[0], {0: {}, 1: {}}

        def step(self, actions):
            no = dict.fromkeys(actions, False)
            return actions, dict.fromkeys(actions, 0), no, no.copy(), {0: {}, 1: {}}

    settings = {"workers": 0, "buffers": 1, "max_episode_steps": 4}
    with embedded.open(lambda: parallel_to_aec(Talk(space, space)), 3, **settings) as pool:
        pool.reset()
        pool.step({"say": ["yes"] * 3, "n": [0, 1, 2]})
        pool.reset(where=np.array([False, True, False]))  # So that both seats move in one batch.
        policies = [speaker("yes"), speaker("no")]
        assert envserver.Actors(pool, policies, 1, on_experience=seen.append).start().join()
        with pytest.raises(InvalidRequest, match=r"seat 0's actions.* must have shape \(3,\)"):
            envserver.evaluate(pool, [lambda batch: {"say": ["a"], "n": [0] * 3}] * 2, 1)
    assert seen[0].player.tolist() == [1, 0, 1]
    for each in seen:
        assert list(each.action["say"]) == [("yes", "no")[seat] for seat in each.player]
        assert list(each.action["n"]) == list(each.env_ids)


def test_spaces_that_cannot_be_padded_are_refused(embedded):
    with pytest.raises(InvalidRequest, match=r"cannot be padded into one: Discrete\(2\), Box"):
        embedded.open(lambda: Unlike(spaces.Discrete(2), spaces.Box(0, 1)), 2, workers=0)


@pytest.mark.parametrize(
    "agents, complaint",
    [([0], "dropped 1 from its agents"), ([0, 1, 5], "not in its possible_agents")],
)
def test_an_env_that_miscounts_its_agents_is_told(embedded, agents, complaint):
    class Sloppy(Unlike):
        def step(self, actions):
            self.agents = agents
            return super().step(actions)

    with embedded.open(lambda: Sloppy(*[spaces.Discrete(2)] * 2), 2, workers=0) as pool:
        pool.reset()
        with pytest.raises(WorkerCrashed, match=complaint):
            pool.step([0, 0])


def test_an_env_is_asked_once_for_all_of_its_rows(embedded):
    with embedded.open(Flock, 6, workers=0) as pool:
        pool.reset()
        pool.set_attr("episodes", 9, env_ids=[4])
        assert [each.tolist() for each in pool.call("state")] == [[1, 0]] * 3 + [[9, 0]] * 3
        assert pool.get_attr("wind") == (1,) * 6


def test_check_passes_a_c_env_that_has_agents():
    command = [sys.executable, "-m", "envserver", "check", fixture_env("flock"), "--steps=50"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "3 agents to an env" in result.stdout, result.stdout


def test_a_put_reaches_every_agents_mask(embedded):
    with embedded.open(fixture_env("flock"), 8, workers=0, options={"agents": 4}) as pool:
        before = pool.reset().mask
        pool.put("t", 1, env_ids=[5])
        assert pool.get("t").tolist() == [0] * 4 + [1] * 4
        assert (pool.action_masks() != before).any(axis=1).tolist() == [False] * 4 + [True] * 4


@both_flocks
def test_what_agents_cannot_do_is_refused_with_the_reason(embedded, make_vec, flock):
    with pytest.raises(InvalidRequest, match="must be a multiple of 3"):
        embedded.open(flock, 4, workers=0)
    with pytest.raises(InvalidRequest, match="batches have `alive`"):
        make_vec(flock, 3, workers=0)
    with embedded.open(flock, 3, workers=0, autoreset="disabled", masks="off") as pool:
        pool.reset()
        with pytest.raises(InvalidRequest, match="reset all or none"):
            pool.reset(where=np.array([True, False, False]))
        with pytest.raises(InvalidRequest, match=r"cannot be saved: .*state"):
            pool.snapshot()
        assert [pool.step([2, 2, 2]).alive.sum() for _ in range(3)] == [1, 1, 0]
        with pytest.raises(CallOrderError, match="episode is over"):
            pool.step([2, 2, 2])


@both_flocks
@pytest.mark.parametrize("mode", MODES)
def test_actors_and_a_replay_get_only_real_steps(embedded, flock, mode):
    replay, seen, rng = (
        embedded.create_replay("flock", 9000, gamma=0.5),
        [],
        np.random.default_rng(0),
    )

    def policy(batch):
        return envserver.sample_legal(batch.mask, rng=rng)[0]

    with embedded.open(flock, 66, buffers=1, workers=0, autoreset=mode, replay=replay) as pool:
        actors = envserver.Actors(pool, policy, 2, on_experience=seen.append).start()
        assert actors.join() and actors.steps == actors.lengths.sum()
        seen.append(replay.sample(2000, min_size=100))
    replay.delete()
    for each in seen:
        assert (each.next_obs == each.obs + np.array([0, 0, 1])).all()
        assert (each.reward == 10 * each.next_obs[:, 2] + each.action).all()
    assert (seen[-1].discount == np.where(seen[-1].action == 2, 0, 0.5)).all()


PATROL_RETURNS = [[1, 4, 1], [6, 6, 6], [3, np.nan, 3], [np.nan] * 3] * 2
PATROL_LENGTHS = [[1, 2, 1], [2, 2, 2], [1, 0, 1], [0, 0, 0]] * 2


@pytest.mark.parametrize("mode", MODES)
def test_scores_are_by_the_envs_episodes_whoever_joins_them(embedded, mode):
    def policy(batch):
        return np.zeros(len(batch.env_ids), int)

    with embedded.open(Patrol, 8, workers=0, autoreset=mode, masks="off") as pool:
        scores = envserver.evaluate(pool, policy, 3, seed=0)
        pool.async_reset(seed=0)
        actors = envserver.Actors(pool, policy, 3).start()
        assert actors.join(20) and actors.steps == actors.episodes == 24
    for each in (scores, actors):
        np.testing.assert_array_equal(each.returns, PATROL_RETURNS)
        assert each.lengths.tolist() == PATROL_LENGTHS
    assert scores.mean == 60 / 16


def test_an_episodes_agents_are_one_sample():
    alone = envserver.Evaluation(np.array([[1.0, 2], [4, 8]]), np.ones((2, 2), int))
    sharing = envserver.Evaluation(alone.returns.repeat(3, 0), np.ones((6, 2), int), agents=3)
    assert sharing.interval() == pytest.approx(alone.interval())


def test_a_crash_drops_the_scores_of_agents_that_had_left(embedded):
    def policy(batch):
        if not killed and batch.obs[1, 2] == 3:
            killed.append(*worker_pids(embedded, "patrol"))
            os.kill(killed[0], signal.SIGKILL)
        return np.zeros(4, int)

    killed, settings = [], {"on_crash": "restart", "masks": "off", "label": "patrol"}
    with embedded.open(Patrol, 4, workers=1, **settings) as pool:
        scores = envserver.evaluate(pool, policy, 1, seed=0)
    assert scores.lost and scores.lengths.tolist() == [[1], [2], [1], [0]]
