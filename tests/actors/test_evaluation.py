"""What `evaluate` makes of its scores. tests/contract/test_actors.py checks the episodes."""

import os
import signal

import numpy as np
import pytest
from scipy import stats

from envserver import Evaluation, InvalidRequest, evaluate
from tests.support import eventually, fixture_env, is_gone, worker_pids


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
@pytest.mark.parametrize("shape", [(2, 1), (1, 3), (5, 6, 2), (1000, 100)])
def test_the_interval_is_students(shape, confidence):
    returns = np.random.default_rng(0).normal(size=shape)
    scores, flat = Evaluation(returns, np.ones(shape[:2])), returns.reshape(-1, *shape[2:])
    expected = stats.t.interval(confidence, len(flat) - 1, flat.mean(axis=0), stats.sem(flat))
    np.testing.assert_allclose(scores.interval(confidence), expected, rtol=1e-4)
    np.testing.assert_allclose(scores.mean, flat.mean(axis=0))


def test_scores_print_as_their_mean_and_interval():
    lone = Evaluation(np.array([[3.0]]), np.ones((1, 1)))
    assert repr(lone) == "<mean return 3 (95% CI -inf to inf); episodes: 1>"
    pair = Evaluation(np.array([[[1.0, -1.0]] * 2]), np.ones((1, 2)))
    assert "seat 0: 1 (95% CI 1 to 1), for seat 1: -1 (95% CI -1 to -1)" in repr(pair)
    with pytest.raises(InvalidRequest, match=r"such as 0\.95"):
        pair.interval(95)


def test_a_bar_is_drawn_on_request_but_never_into_a_log(client, capsys):
    with client.open("CartPole-v1", 4, workers=1) as pool:
        first = evaluate(pool, lambda batch: [0] * 4, 3, seed=1)
        assert capsys.readouterr() == ("", "")
        pool.async_reset()
        again = evaluate(pool, lambda batch: [0] * 4, 3, seed=1, progress=True)
    assert f"12/12 episodes, {first.lengths.sum()} steps" in capsys.readouterr().err
    assert first.returns.tolist() == again.returns.tolist()


def test_an_env_of_several_agents_plays_and_loses_one_episode_at_a_time(embedded, capsys):
    def policy(batch):
        if not killed:
            killed.extend(worker_pids(embedded, "flocks"))
            os.kill(killed[0], signal.SIGKILL)
            eventually(lambda: is_gone(killed[0]))
        return np.full(6, 2)

    killed, settings = [], {"on_crash": "restart", "masks": "off", "label": "flocks"}
    with embedded.open(fixture_env("flock"), 6, workers=1, **settings) as pool:
        scores = evaluate(pool, policy, 4, progress=True)
    assert (scores.agents, scores.lost) == (3, 2)
    assert " 8/8 episodes" in capsys.readouterr().err and "episodes: 8>" in repr(scores)


def test_envs_can_be_pinned_to_graphs(client):
    stars = [np.array([[leaf, size] for leaf in range(size)]) for size in (2, 3, 5)]
    with client.open("MinVertexCover-v0", 3, workers=1, options={"graphs": stars}) as pool:
        pool.put("graph", [2, 0, 1])
        scores = evaluate(pool, lambda batch: batch.mask.argmax(axis=1), 2)
    assert scores.returns.tolist() == [[-5, -5], [-2, -2], [-3, -3]]
