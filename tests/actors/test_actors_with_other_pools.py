"""Actors on Python envs, and beside a replay."""

import gymnasium
import numpy as np
import pytest

from envserver import Actors, InvalidRequest, evaluate
from envserver.pool.infos import one_env
from tests.games import MODES
from tests.oracles import Countdown
from tests.support import fixture_env


class Chatty(Countdown):
    """Has a Tuple observation, and infos whose keys and kinds differ between reset and step."""

    observation_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(99)] * 3)

    def observe(self):
        return self.index, self.episode, self.t

    def info(self):
        if not self.t:
            return {"t": 0, "inner": {"first": self.index}, "mixed": "new"}
        return {"t": self.t + 0.5, "inner": {"later": self.t}, "mixed": self.t, "late": True}

    def reset(self, **_):
        return super().reset()[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()


@pytest.mark.parametrize("mode", MODES)
def test_infos_and_tuple_observations_stay_with_their_rows(client, mode):
    def info_at(index, t):
        env = Chatty(index)
        env.t = t
        return env.info()

    def policy(batch):
        for row, (index, _, t) in enumerate(zip(*batch.obs, strict=True)):
            assert one_env(batch.info, row) == info_at(index, t)
        return np.zeros(len(batch.env_ids), int)

    parts, factories = [], [lambda i=i: Chatty(i) for i in range(4)]
    with client.open(factories, workers=1, autoreset=mode) as pool:
        actors = Actors(pool, policy, 3, on_experience=parts.append).start()
        actors.join()
    assert actors.lengths.tolist() == (np.add.outer(range(4), range(3)) % 4 + 1).tolist()
    for part in parts:
        assert (np.subtract(part.next_obs, part.obs).T == [0, 0, 1]).all()
        for row in np.flatnonzero(~part.terminated):
            assert part.info["t"][row] == part.next_obs[2][row] + 0.5
        for row, length in enumerate(part.ended.lengths):
            assert part.ended.info["t"][row] == length + 0.5


def test_actors_feed_a_replay_and_evaluation_does_not(client):
    def policy(batch):
        return np.zeros(len(batch.env_ids), int)

    replay = client.create_replay("beside-actors", 10_000)
    with client.open(fixture_env("countdown"), 4, workers=1, replay=replay) as pool:
        evaluate(pool, policy, 5)
        pool.reset()
        assert len(replay) == 0
        actors = Actors(pool, policy, 5).start()
        actors.join()
        pool.reset()
        size = len(replay)
        assert size >= actors.steps > 0
        evaluate(pool, policy, 5)
    assert len(replay) == size
    replay.delete()


def test_first_ready_experience_has_each_action_whatever_the_first_ones_dtype(embedded):
    def policy(batch):
        return np.full((len(batch.env_ids), 1), 0.5 if actors.loops else 0)

    parts = []
    with embedded.open("Pendulum-v1", 4, workers=1, batch_size=2, max_episode_steps=5) as pool:
        actors = Actors(pool, policy, 1, on_experience=parts.append)
        actors.start().join()
    assert sorted(np.concatenate([part.action for part in parts]).flat) == [0] * 2 + [0.5] * 18


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_a_first_ready_loop_says_what_shape_its_actions_need(embedded, shape):
    def policy(batch):
        return np.zeros(shape if actors.loops else 2, int)

    with embedded.open("CartPole-v1", 4, workers=0, batch_size=2) as pool:
        actors = Actors(pool, policy, 1, on_experience=lambda _: None)
        with pytest.raises(InvalidRequest, match=r"must have shape \(2,\)"):
            actors.start().join()


class Listener(gymnasium.Env):
    """Shows its step's number as a sequence, and pays for a string that is Python's own."""

    observation_space = gymnasium.spaces.Sequence(gymnasium.spaces.Box(0, 9, ()), stack=True)
    action_space = gymnasium.spaces.Text(5)

    def reset(self, **_):
        self.t = 1
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(self.t, self.t, np.float32), type(action) is str, self.t == 4, False, {}


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("mode", MODES)
def test_experience_shares_no_object_with_the_policy(embedded, mode, batch_size):
    def wipe(*batches):
        for batch in batches:
            for sequence in batch:
                assert sequence[0] == len(sequence)
                sequence[:] = 0  # As code that normalises in place might.

    def policy(batch):
        wipe(batch.obs, batch.ended.obs if mode == "same_step" else ())
        return np.full(len(batch.env_ids), "hello")

    def learn(part):
        wipe(part.obs, part.next_obs, part.ended.obs)

    with embedded.open(Listener, 2, workers=0, autoreset=mode, batch_size=batch_size) as pool:
        actors = Actors(pool, policy, 2, on_experience=learn).start()
        actors.join()
    assert actors.returns.tolist() == [[3, 3]] * 2


class Diarist(Countdown):
    """Its infos hold lists, and a view of keys, which `copy.deepcopy` would refuse."""

    def reset(self, **_):
        return super().reset()[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()

    def info(self):
        return {"notes": [[self.t]], "inner": {"notes": [[self.t]]}, "keys": {1: 2}.keys()}


@pytest.mark.parametrize("mode", MODES)
def test_experience_shares_no_info_with_the_policy(embedded, mode):
    def wipe(holder):
        for info in filter(None, (holder.info, holder.ended.info)):
            for notes in filter(None, (*info["notes"], *info["inner"]["notes"])):
                notes[0].clear()

    def policy(batch):
        wipe(batch)
        return np.zeros(len(batch.env_ids), int)

    parts, factories = [], [lambda i=i: Diarist(i) for i in range(4)]
    with embedded.open(factories, workers=0, autoreset=mode) as pool:
        Actors(pool, policy, 3, on_experience=parts.append).start().join()
    for part in parts:
        steps = np.where(part.terminated & (mode == "same_step"), 0, part.next_obs[:, 2])
        for info, times in ((part.info, steps), (part.ended.info, part.ended.lengths)):
            for row, t in enumerate(times):
                assert info["notes"][row] == info["inner"]["notes"][row] == [[t]]
