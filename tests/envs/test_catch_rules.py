"""Catch-v0 against a model that draws every frame from scratch."""

import gymnasium as gym
import numpy as np
import pytest


def frame(row, ball, paddle):
    cells = np.zeros((21, 21), np.uint8)
    cells[20, paddle - 1 : paddle + 2] = 128
    cells[row, ball] = 255
    return cells.repeat(4, axis=0).repeat(4, axis=1)


def ball_columns(obs):
    return (obs == 255).any(axis=1).argmax(axis=1) // 4


def flight(first, second):
    """The ball's column on each row: a straight line, mirrored at the walls."""
    return 20 - np.abs((first + (second - first) * np.arange(21)[:, None]) % 40 - 20)


def test_spaces(client):
    pool = client.open("Catch-v0", num_envs=1)
    assert pool.observation_space == gym.spaces.Box(0, 255, (84, 84), np.uint8)
    assert pool.action_space == gym.spaces.Discrete(3)


def test_frames_and_rewards_follow_the_rules(client):
    rng = np.random.default_rng(0)
    pool = client.open("Catch-v0", num_envs=150)
    batch, starts, drifts, outcomes = pool.reset(seed=0), set(), set(), []
    for _ in range(3):
        # A lean to one side takes many paddles into the walls.
        actions = np.clip(rng.integers(3, size=(20, 150)) + rng.integers(-1, 2, size=150), 0, 2)
        frames, paddles = [batch.obs], [np.full(150, 10)]
        for row, action in enumerate(actions, start=1):
            batch = pool.step(action)
            assert (batch.terminated == (row == 20)).all()
            assert row == 20 or not batch.reward.any()
            frames.append(batch.ended.obs if row == 20 else batch.obs)
            paddles.append(np.clip(paddles[-1] + action - 1, 1, 19))
        balls = flight(ball_columns(frames[0]), ball_columns(frames[1]))
        for row, seen in enumerate(frames):
            expected = [frame(row, *pair) for pair in zip(balls[row], paddles[row], strict=True)]
            assert np.array_equal(seen, expected)
        caught = np.abs(balls[20] - paddles[20]) <= 1
        np.testing.assert_array_equal(batch.reward, np.where(caught, 1, -1))
        starts.update(balls[0])
        drifts.update(balls[1] - balls[0])
        outcomes.extend(caught)
    assert starts == set(range(21))
    assert drifts == {-1, 0, 1}
    assert pool.log()["caught"] == pytest.approx(np.mean(outcomes))


def test_every_ball_can_be_caught_from_the_pixels(client):
    pool = client.open("Catch-v0", num_envs=300)
    first = ball_columns(pool.reset(seed=0).obs)
    landing = flight(first, ball_columns(pool.step([1] * 300).obs))[20]
    paddle = np.full(300, 10)
    for _ in range(19):
        move = np.sign(landing - paddle)
        batch = pool.step(move + 1)
        paddle += move
    assert (batch.ended.returns == 1).sum() == 300
