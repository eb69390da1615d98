"""What the test envs must give, worked out in NumPy from the rules at the top of their files.

An observation of any of them is (index, episode, step).
"""

from types import SimpleNamespace

import numpy as np

from tests.soak.roles import CAPACITY, GAMMA, N_STEP, SIEVE_ACTIONS

_CHOICES = np.arange(SIEVE_ACTIONS)


class WrongResult(AssertionError):
    pass


def expect(name, got, wanted):
    if not np.array_equal(got, wanted):
        raise WrongResult(f"{name} is\n{got}\nand should be\n{wanted}")


def require(name, holds, got):
    if not np.all(holds):
        raise WrongResult(f"{name} does not hold in rows {np.flatnonzero(~holds)} of\n{got}")


def length(obs):
    return (obs[:, 0] + obs[:, 1]) % 4 + 1


def sieve_action(obs):
    """A legal action that follows from the observation, so that a replay's rows can be checked."""
    return _sieve_key(obs) % SIEVE_ACTIONS


def sieve_mask(obs):
    key = _sieve_key(obs)[:, None]
    return ((_CHOICES + key) % 3 == 0) | (key % SIEVE_ACTIONS == _CHOICES)


def _sieve_key(obs):
    return obs @ np.array([7, 5, 1])


class PoolLaw:
    """Follows one pool, and raises WrongResult at the first batch that differs."""

    def __init__(self, role):
        self._role = role
        self._limit = role.settings.get("max_episode_steps", np.inf)
        self._next_step = role.settings.get("autoreset") == "next_step"
        self._ids = np.arange(role.num_envs)
        self._obs = np.zeros((role.num_envs, 3), np.int32)
        self._obs[:, 1] = -1
        self._returns = np.zeros(role.num_envs)
        self._over = np.zeros(role.num_envs, bool)
        self._doubt = 0

    def actions(self, rows, rng):
        obs = self._obs[rows]
        return sieve_action(obs) if self._role.env == "sieve" else rng.integers(3, size=len(obs))

    def interrupted(self):
        """A call failed: any env may or may not have begun another episode, or be a new one."""
        self._doubt += 1

    def check_reset(self, batch):
        """Of `reset(seed=0)`."""
        index, episode, step = batch.obs.T
        lost = _lost(batch)
        if self._role.env == "python":  # A restart gives it another seed.
            require("index == env id", (index == self._ids) | lost, batch.obs)
        else:
            expect("index", index, self._ids)
        ahead = episode - self._obs[:, 1]
        follows = (ahead >= 1) & (ahead <= 1 + self._doubt)
        require(
            "a new episode",
            np.where(lost, episode == 0, follows) | (episode < self._doubt),
            batch.obs,
        )
        expect("step", step, np.zeros_like(step))
        require("no reward and no flags", (batch.reward == 0) & ~batch.terminated, batch.reward)
        require("not truncated", ~batch.truncated | lost, batch.truncated)
        expect("ended", batch.ended.env_ids, [])
        self._check_masks(batch, batch.obs)
        self._obs[:], self._returns[:], self._doubt = batch.obs, 0, 0
        self._over[:] = lost & self._next_step

    def check_step(self, rows, actions, batch):
        obs, returns, lost = self._obs[rows], self._returns[rows], _lost(batch)
        filler = self._over[rows].copy()
        played = ~filler & ~lost
        obs[:, 2] += 1
        reward = played * (actions if self._role.env == "sieve" else 10 * obs[:, 2] + actions)
        terminated = played & (obs[:, 2] == length(obs))
        truncated = played & (obs[:, 2] >= self._limit)
        over = terminated | truncated
        returns += reward
        expect("env_ids", batch.env_ids, self._ids[rows])
        expect("reward", batch.reward, reward)
        expect("terminated", batch.terminated, terminated)
        expect("truncated", batch.truncated, truncated | lost)
        expect("ended.env_ids", batch.ended.env_ids, self._ids[rows][over])
        expect("ended.rows", batch.ended.rows, np.flatnonzero(over))
        expect("ended.obs", batch.ended.obs, obs[over])
        expect("ended.terminated", batch.ended.terminated, terminated[over])
        expect("ended.returns", batch.ended.returns, returns[over])
        expect("ended.lengths", batch.ended.lengths, obs[over, 2])
        fresh = filler if self._next_step else over
        obs[fresh, 1] += 1
        obs[fresh, 2] = 0
        obs[lost, 1:] = 0
        if self._role.env == "python":
            obs[lost, 0] = batch.obs[lost, 0]
        returns[over | lost] = 0
        self._obs[rows], self._returns[rows] = obs, returns
        self._over[rows] = (over | lost) & self._next_step
        expect("obs", batch.obs, obs)
        self._check_masks(batch, obs)

    def check_rollout(self, steps, rollout):
        """Under same-step autoreset. Each of its steps must be a batch that obeys the law."""
        ended, lost = rollout.ended, rollout.restarted
        names = ("env_ids", "rows", "obs", "terminated", "returns", "lengths")
        self._obs[lost, 1:], self._returns[lost] = 0, 0
        expect("steps", len(rollout.obs), steps)
        expect("the first obs", rollout.obs[0], self._obs)
        for step, obs in enumerate([*rollout.obs[1:], rollout.next_obs]):
            now = ended.steps == step
            batch = SimpleNamespace(
                env_ids=self._ids,
                obs=obs,
                restarted=None,
                ended=SimpleNamespace(**{name: getattr(ended, name)[now] for name in names}),
                **{x: getattr(rollout, x)[step] for x in ("reward", "terminated", "truncated")},
            )
            self.check_step(slice(None), rollout.action[step], batch)

    def _check_masks(self, batch, obs):
        masks = self._role.settings.get("masks")
        if masks:
            bits = np.unpackbits(batch.mask_bits.view(np.uint8), axis=1, bitorder="little")
            expect("mask_bits", bits[:, :SIEVE_ACTIONS], sieve_mask(obs))
            require("no spare bits", ~bits[:, SIEVE_ACTIONS:].any(axis=1), batch.mask_bits)
        if masks == "both":
            expect("mask", batch.mask, sieve_mask(obs))


def _lost(batch):
    return np.zeros(len(batch.obs), bool) if batch.restarted is None else batch.restarted


def sieve_rows(obs, steps):
    """The replay's rows that start at `obs` and span `steps`, as the arguments of `add`."""
    reward = sum(
        (ahead < steps) * GAMMA**ahead * sieve_action(obs + np.array([0, 0, ahead]))
        for ahead in range(N_STEP)
    )
    next_obs = obs.copy()
    next_obs[:, 2] += steps
    over = next_obs[:, 2] == length(obs)
    return {
        "obs": obs,
        "action": sieve_action(obs),
        "reward": reward,
        "next_obs": next_obs,
        "discount": ~over * GAMMA**steps,
        "next_mask": sieve_mask(next_obs) | over[:, None],
    }


def most_steps(obs):
    return np.minimum(N_STEP, length(obs) - obs[:, 2])


def check_sequences(runs):
    """Each is consecutive steps of one episode, then zeros. A reset or a close cuts one short."""
    first, steps, ahead = runs.obs[:, 0], runs.valid.sum(axis=1), np.arange(runs.valid.shape[1])
    require("a run's span", (steps >= 1) & (steps <= length(first) - first[:, 2]), first)
    valid = ahead < steps[:, None]
    obs = first[:, None] + ahead[:, None] * [0, 0, 1]
    flat = obs.reshape(-1, 3)
    action = sieve_action(flat).reshape(valid.shape)
    wanted = {
        "valid": valid,
        "obs": obs * valid[..., None],
        "action": action * valid,
        "reward": action * valid,
        "terminated": valid & (obs[..., 2] + 1 == length(first)[:, None]),
        "next_obs": first + steps[:, None] * [0, 0, 1],
        "first": first[:, 2] == 0,
    }
    for name, value in wanted.items():
        expect(f"runs.{name}", getattr(runs, name), value)


class ReplayLaw:
    """Follows the samples of one replay."""

    def __init__(self):
        self._ids = np.full(CAPACITY, -1)
        self._obs = np.zeros((CAPACITY, 3), np.int32)

    def check(self, sample):
        obs, slots = sample.obs, sample.ids % CAPACITY
        steps = sample.next_obs[:, 2] - obs[:, 2]  # A reset or a close cuts rows short.
        require("a row's span", (steps >= 1) & (steps <= most_steps(obs)) & (obs >= 0).all(1), obs)
        for name, wanted in sieve_rows(obs, steps).items():
            expect(f"sample.{name}", getattr(sample, name), wanted)
        require("0 < weight <= 1", (sample.weights > 0) & (sample.weights <= 1), sample.weights)
        seen = self._ids[slots] == sample.ids
        expect("the rows of ids that were drawn before", obs[seen], self._obs[slots[seen]])
        self._ids[slots], self._obs[slots] = sample.ids, obs
