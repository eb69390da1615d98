"""What fixtures/sieve.c and fixtures/roundtable.c should show, worked out independently."""

import numpy as np

MODES = ["same_step", "next_step", "disabled"]


def sieve_masks(obs, nvec):
    """The env's own masks for rows of observations."""
    env, episode, step = obs.T[:, :, None]
    key = 7 * env + 5 * episode + step
    parts = [((np.arange(n) + key) % 3 == 0) | (np.arange(n) == key % n) for n in nvec]
    return np.hstack(parts) & (step != (env + episode) % 4 + 1)


def packed(masks):
    padded = np.pad(masks, [(0, 0), (0, -masks.shape[1] % 64)])
    return np.packbits(padded, axis=1, bitorder="little").view("<u8")


def roundtable_episode(env, episode, choose):
    """(seat, action, rewards, next seat) for each step, given `choose(seat, step)`."""
    seat, steps = (env + episode) % 4, []
    for step in range((env + episode) % 5 + 2):
        action, rewards = choose(seat, step), [0, 0, 0, 0]
        rewards[seat], rewards[seat - 1] = 10 * (step + 1), -1
        steps.append((seat, action, rewards, seat := (seat + 1 + action) % 4))
    return steps
