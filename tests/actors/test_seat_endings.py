"""Each policy in a list learns that an episode is over before it moves in the next."""

import itertools
import os
import signal

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv

from envserver import Actors, evaluate
from envserver.pool.infos import one_env
from tests.games import MODES, roundtable_episode
from tests.support import eventually, fixture_env, is_gone, worker_pids

ENVS, LIMIT = 6, 5


def choose(seat, step):
    return (seat * seat + step) % 4


class Player:
    """Notes, by env, each move that it makes and each ending that it is shown."""

    def __init__(self, mode):
        self.mode, self.notes = mode, [[] for _ in range(ENVS)]

    def act(self, batch):
        ended, over = batch.ended, batch.terminated | batch.truncated
        assert ended.env_ids.tolist() == batch.env_ids[ended.rows].tolist()
        for row, (env, episode, step) in enumerate(batch.obs["clock"].tolist()):
            notes = self.notes[env]
            for at in np.flatnonzero(ended.rows == row):
                last = ended.obs["clock"][at].tolist(), ended.returns[at].tolist()
                flags = batch.terminated[row], batch.truncated[row]
                notes.append((*last, batch.reward[row].tolist(), *flags))
            if over[row] and row not in ended.rows:
                assert batch.restarted[row]
                notes.append("lost")
            if not (over[row] and self.mode == "next_step"):
                notes.append((episode, step))
        return choose(batch.player, batch.obs["clock"][:, 2])


def expected_notes(env, seats, mode):
    unseen = []
    for episode in itertools.count():
        whole = roundtable_episode(env, episode, choose)
        steps = whole[:LIMIT]
        for step, (seat, *_) in enumerate(steps):
            if seat in seats:
                yield from (*unseen[:1], (episode, step))
                unseen = []
        rewards = [step[2] for step in steps]
        last = [env, episode, len(steps)], np.sum(rewards, axis=0).tolist()
        ending = (*last, rewards[-1], steps == whole, len(steps) == LIMIT)
        if mode == "next_step":
            yield ending
        else:
            unseen.append(ending)


@pytest.mark.parametrize("settings", [{"copy": False}, {"batch_size": 2}])
@pytest.mark.parametrize("teams", [[0, 1, 2, 3], [0, 1, 0, 0]])
@pytest.mark.parametrize("mode", MODES)
def test_each_policy_is_shown_the_end_of_every_episode_it_moved_in(embedded, mode, teams, settings):
    players = {team: Player(mode) for team in teams}
    settings = settings | {"workers": 0, "autoreset": mode, "max_episode_steps": LIMIT}
    with embedded.open(fixture_env("roundtable"), ENVS, **settings) as pool:
        Actors(pool, [players[team].act for team in teams], 12).start().join()
    for team, player in players.items():
        seats = [seat for seat in range(4) if teams[seat] == team]
        for env, notes in enumerate(player.notes):
            expected = itertools.islice(expected_notes(env, seats, mode), max(len(notes), 6))
            assert notes == list(expected)


@pytest.mark.parametrize("mode", MODES)
def test_each_policy_is_told_of_an_episode_that_a_crash_took(embedded, mode):
    players, killed = [Player(mode) for _ in range(4)], []

    def second(batch):
        if not killed and [0, 0, 1] in batch.obs["clock"].tolist():  # Seat 0 has moved in env 0.
            killed.extend(worker_pids(embedded, "table"))
            os.kill(killed[0], signal.SIGKILL)
            eventually(lambda: is_gone(killed[0]))
        return players[1].act(batch)

    settings = {"workers": 1, "autoreset": mode, "on_crash": "restart", "label": "table"}
    with embedded.open(fixture_env("roundtable"), ENVS, **settings) as pool:
        evaluate(pool, [players[0].act, second, players[2].act, players[3].act], 4)
    assert [player.notes[0][:2] for player in players[:2]] == [[(0, 0), "lost"], [(0, 1), "lost"]]


class Debate(AECEnv):
    """The seats alternate for `length` moves. The last one's view and info are objects."""

    metadata = {"name": "debate"}  # noqa: RUF012
    possible_agents = (0, 1)
    length = 9

    def observation_space(self, agent):
        return spaces.Text(9)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return f"move{self.t}"

    def reset(self, seed=None, options=None):
        self.agents, self.t = [0, 1], -1
        self.rewards, self._cumulative_rewards = {0: 0, 1: 0}, {0: 0, 1: 0}
        self.truncations = {0: False, 1: False}
        self.step(0)

    def step(self, action):
        if action is None:
            return self._was_dead_step(action)
        self.t += 1
        self.agent_selection = self.t % 2
        self.terminations = dict.fromkeys(self.agents, self.t == self.length)
        self.infos = {agent: debate_info(self.t) for agent in self.agents}


def debate_info(t):
    return {"t": t, "said": ["word"] * t, f"only{t}": {"t": t}}


def test_an_ending_that_waits_for_its_seat_keeps_its_info_and_objects(embedded):
    def policy_for(seat):
        def policy(batch):
            ended = batch.ended
            for at, env in enumerate(ended.env_ids):
                assert ended.obs[at] == f"move{env + 2}"
                assert one_env(ended.info, at) == debate_info(env + 2)
                ended.info["said"][at].clear()
                seen[seat, env] += 1
            return np.zeros(len(batch.env_ids), int)

        return policy

    seen = np.zeros((2, 3), int)
    with embedded.open(Debate, 3, workers=0) as pool:
        for env in range(3):
            pool.set_attr("length", env + 2, env_ids=[env])
        evaluate(pool, [policy_for(0), policy_for(1)], 4)
    assert seen.tolist() == [[7, 5, 3], [7, 4, 3]]  # In the first 15 batches after the reset.
