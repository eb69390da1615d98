"""Hindsight experience replay on bit flipping, beside the same DQN without it.

An episode succeeds if its bits come to equal a random goal, which random play almost never does.
`sample(future=True)` gives bits that each episode did reach later, and those stand in for most
goals. The script fails unless that reaches 90% of new goals, and four times as many as without it.
"""

import argparse
import copy
import sys

import gymnasium
import numpy as np
import torch
from torch import nn

import envserver

BITS, MARK = 16, 0.9
ENVS, BATCH, WIDTH = 16, 256, 128
GAMMA, RELABELLED, EPSILON = 0.9, 0.8, 0.2


class BitFlip(gymnasium.Env):
    """Each action flips one bit, and each step that misses the goal costs 1."""

    action_space = gymnasium.spaces.Discrete(BITS)
    observation_space = gymnasium.spaces.Dict(
        bits=gymnasium.spaces.MultiBinary(BITS), goal=gymnasium.spaces.MultiBinary(BITS)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, BITS), dtype=np.int8)
        return self._observe(), {}

    def step(self, action):
        self._bits[action] ^= 1
        reached = bool((self._bits == self._goal).all())
        return self._observe(), reached - 1.0, reached, False, {}

    def _observe(self):
        return {"bits": self._bits.copy(), "goal": self._goal.copy()}


def values(network: nn.Module, bits: np.ndarray, goal: np.ndarray) -> torch.Tensor:
    """With dueling heads."""
    out = network(torch.from_numpy(np.concatenate([bits, goal], 1)) * 2.0 - 1)
    return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True)


@torch.no_grad()
def greedy(network: nn.Module, batch: envserver.Batch) -> np.ndarray:
    return values(network, batch.obs["bits"], batch.obs["goal"]).argmax(1).numpy()


def train(client: envserver.Client, hindsight: bool, updates: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    network = nn.Sequential(nn.Linear(2 * BITS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1 + BITS))
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    replay = client.create_replay("bits", 100_000, alpha=0, seed=seed)
    with client.open(BitFlip, ENVS, workers=0, max_episode_steps=BITS, replay=replay) as pool:
        batch = pool.reset(seed)
        for update in range(updates):
            random = rng.integers(BITS, size=ENVS)
            batch = pool.step(np.where(rng.random(ENVS) < EPSILON, random, greedy(network, batch)))

            sample = replay.sample(BATCH, future=hindsight)
            goal, after = sample.obs["goal"], sample.next_obs["bits"]
            if hindsight:
                relabelled = rng.random((BATCH, 1)) < RELABELLED
                goal = np.where(relabelled, sample.future_obs["bits"], goal)
            missed = torch.from_numpy((after != goal).any(1))  # The reward follows from the goal.
            with torch.no_grad():
                wanted = missed * (GAMMA * values(target, after, goal).amax(1).clamp(max=0) - 1)
            taken = values(network, sample.obs["bits"], goal)[np.arange(BATCH), sample.action]
            optimizer.zero_grad()
            (taken - wanted).square().mean().backward()
            optimizer.step()
            if not update % 50:
                target.load_state_dict(network.state_dict())
    replay.delete()
    return network


def success_rate(client: envserver.Client, network: nn.Module) -> float:
    with client.open(BitFlip, 100, workers=0, max_episode_steps=BITS) as pool:
        scores = envserver.evaluate(pool, lambda batch: greedy(network, batch), 10, seed=1_000_000)
    return float((scores.returns > -scores.lengths).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    torch.set_num_threads(1)
    rates = []
    with envserver.connect() as client:
        for name, hindsight in (("with hindsight", True), ("without", False)):
            rates.append(
                success_rate(client, train(client, hindsight, settings.updates, settings.seed))
            )
            print(f"{name}: {rates[-1]:.1%} of 1,000 new goals reached", flush=True)
    if rates[0] < max(MARK, 4 * rates[1]):
        sys.exit(f"missed the mark of {MARK:.0%}, and four times the rate without hindsight")


if __name__ == "__main__":
    main()
