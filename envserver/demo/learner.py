"""Natural policy gradient for CartPole: a logistic policy and a least-squares critic."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]

_DISCOUNT = 0.99
_TRACE_DECAY = 0.95
_STEP_KL = 0.004  # How far one update may move the policy, in nats a decision.
_RIDGE = 1e-6


@dataclass(frozen=True)
class Rollout:
    """Consecutive steps of some envs; each array's first two axes are (step, env)."""

    obs: Floats
    action: Flags
    reward: Floats
    next_obs: Floats  # Where an episode ended, its final observation.
    terminated: Flags
    ended: Flags


class Learner:
    """Starts out pushing left or right at random, and knows nothing of the physics."""

    def __init__(self, obs_size: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self._weights = np.zeros(obs_size)
        self._critic = np.zeros(_features(np.zeros(obs_size)).shape)

    def sample(self, obs: Floats) -> Flags:
        """Draw an action for each row: whether to push right."""
        return self._rng.logistic(size=len(obs)) < obs @ self._weights

    def best(self, obs: Floats) -> Flags:
        """The likelier action for each row."""
        return obs @ self._weights > 0

    def update(self, rollout: Rollout) -> None:
        """Refit the critic, and take one step of fixed KL divergence up the policy gradient."""
        features = _features(rollout.obs)
        values = features @ self._critic
        advantages = self._advantages(rollout, values)
        rows = features.reshape(values.size, -1)
        self._critic = _solve(rows.T @ rows, rows.T @ (values + advantages).ravel())

        obs = rollout.obs.reshape(values.size, -1)
        right = 0.5 + 0.5 * np.tanh(0.5 * obs @ self._weights)
        scores = obs * (rollout.action.ravel() - right)[:, None]
        gradient = scores.T @ (advantages - advantages.mean()).ravel() / len(obs)
        direction = _solve(scores.T @ scores / len(obs), gradient)
        self._weights += direction * np.sqrt(2 * _STEP_KL / max(gradient @ direction, 1e-12))

    def _advantages(self, rollout: Rollout, values: Floats) -> Floats:
        """Generalised advantage estimates; an episode cut by the time limit still bootstraps."""
        next_values = _features(rollout.next_obs) @ self._critic * ~rollout.terminated
        advantages: Floats = rollout.reward + _DISCOUNT * next_values - values
        carry = _DISCOUNT * _TRACE_DECAY * ~rollout.ended
        for step in reversed(range(len(advantages) - 1)):
            advantages[step] += carry[step] * advantages[step + 1]
        return advantages


def _features(obs: Floats) -> Floats:
    """A constant, and the product of each pair of coordinates."""
    first, second = np.triu_indices(obs.shape[-1])
    return np.concatenate([np.ones((*obs.shape[:-1], 1)), obs[..., first] * obs[..., second]], -1)


def _solve(matrix: Floats, vector: Floats) -> NDArray[np.float64]:
    ridge = _RIDGE * np.diag(np.diag(matrix))
    return np.linalg.solve(matrix + ridge, vector).astype(np.float64)
