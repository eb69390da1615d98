"""Independent Python versions of the test envs."""

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit


class Countdown(gymnasium.Env):
    """The twin of fixtures/countdown.c."""

    observation_space = gymnasium.spaces.Box(0, 2**31 - 1, (3,), np.int32)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, index=0, period=4):
        self.index, self.period, self.episode, self.t = index, period, -1, 0

    def observe(self):
        return np.array([self.index, self.episode, self.t], np.int32)

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        over = self.t == (self.index + self.episode) % self.period + 1
        return self.observe(), 10.0 * self.t + action, over, False, {}


def sync_countdown(num_envs, mode, period=4, limit=0):
    def make(index):
        env = Countdown(index, period)
        return TimeLimit(env, limit) if limit else env

    return SyncVectorEnv([lambda i=i: make(i) for i in range(num_envs)], autoreset_mode=mode)


def countdown_advantages(index, actions, worth, gamma, decay, limit=3):
    """GAE for one Countdown env under a time limit, where a state's value is `obs @ worth`."""
    env, errors, advantages = Countdown(index), [], [0]
    obs, _ = env.reset()
    for action in actions:
        following, reward, terminated, _, _ = env.step(action)
        over = terminated or env.t == limit
        errors.append((reward + gamma * (following @ worth) * (not terminated) - obs @ worth, over))
        obs = env.reset()[0] if over else following
    for error, over in reversed(errors):
        advantages.insert(0, error + gamma * decay * advantages[0] * (not over))
    return advantages[:-1]
