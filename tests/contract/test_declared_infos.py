"""A C env's info, exact rewards and integer seeds, against its twin under SyncVectorEnv."""

import gymnasium
import numpy as np
import pytest

from tests.support import plain

pytestmark = pytest.mark.native


class Informer(gymnasium.Env):
    """The twin of fixtures/informer.c."""

    observation_space = gymnasium.spaces.Box(-(2**31), 2**31 - 1, (1,), np.int32)
    action_space = gymnasium.spaces.Discrete(3)

    def observe(self):
        return np.int32([self.t]), {"doubled": np.int16([self.t] * 2), "seed": self.given}

    def reset(self, *, seed=None, options=None):
        self.t, self.given = 0, self.given if seed is None else seed
        return self.observe()

    def step(self, action):
        self.t += 1
        obs, info = self.observe()
        over = self.t == 3 or action == 2
        return obs, self.t + 1 / 3, bool(over), False, info | {"action": float(action)}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_env_equals_its_twins(make_vec, mode):
    twins = gymnasium.vector.SyncVectorEnv([Informer] * 5, autoreset_mode=mode)
    with make_vec("informer", 5, autoreset_mode=mode, workers=2) as envs:
        assert plain(envs.reset(seed=40)) == plain(twins.reset(seed=40))
        for actions in [*np.random.default_rng(0).integers(3, size=(30, 5)), *[np.full(5, 2)] * 4]:
            assert plain(envs.step(actions)) == plain(twins.step(actions))


def test_a_vector_envs_infos_outlast_the_next_step_without_copies(make_vec):
    twins = gymnasium.vector.SyncVectorEnv([Informer] * 2, copy=False)
    with make_vec("informer", 2, workers=1, copy=False) as envs:
        ours, theirs = (
            [each.reset(seed=4)[1], each.step([1, 1])[4], each.step([0, 0])[4]]
            for each in (envs, twins)
        )
    assert plain(ours) == plain(theirs)


def test_an_ending_has_its_last_steps_info(client):
    with client.open("informer", 3) as pool:
        pool.reset(seed=7)
        batch = pool.step([0, 2, 1])
    assert batch.info["_action"].tolist() == [True, False, True]
    assert (batch.ended.info["action"], batch.ended.info["seed"]) == ([2], [8])
    assert batch.ended.returns.tolist() == [1 + 1 / 3]
