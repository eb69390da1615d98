"""Experience from an env that resets itself, and so hides its final observations."""

import numpy as np

from envserver import Batch, Ended
from envserver.actors.experience import VIEW, outcome


def batch_of(obs, terminated, truncated):
    terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
    rows = np.flatnonzero(terminated | truncated)
    ended = Ended(rows, rows, None, terminated[rows], 1.0 * rows, rows, None, None)
    fields = np.array(obs), np.ones(4, np.float32), terminated, truncated
    return Batch(0, np.arange(4), ended, *fields, *[None] * 5)


def test_the_next_episodes_observation_never_stands_in_for_a_hidden_one():
    decision = dict.fromkeys(VIEW) | {"obs": np.array([1, 2, 3, 4]), "action": np.arange(4)}
    result = batch_of([5, 6, 7, 8], terminated=[0, 1, 1, 0], truncated=[0, 1, 0, 0])
    experience = outcome(decision, result, None)
    assert (experience.obs.tolist(), experience.next_obs.tolist()) == ([1, 2, 3, 4], [5, 0, 0, 8])
    assert result.obs.tolist() == [5, 6, 7, 8]
