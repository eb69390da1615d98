"""Recurrent DQN on CartPole with its velocities hidden, beside the same agent with no memory.

The actor sends its GRU's state with each action, as extras. The learner samples sequences, and
unrolls the GRU from the state that was stored with each one's first step, as R2D2 does. The script
fails unless the recurrent agent has a mean return of 400, and twice that of the other.
"""

import argparse
import copy
import sys

import numpy as np
import torch
from torch import nn

import envserver

ENV, MARK, GOOD_ENOUGH = "CartPole-v1", 400, 480
ENVS, WIDTH, RUNS, LENGTH = 16, 64, 32, 12
GAMMA, LAMBDA, REWARD_SCALE = 0.98, 0.8, 0.1
STEPS_PER_UPDATE, UPDATES_PER_SCORE = 2, 200
SCALE = np.float32([1, 20])  # Of the cart's position and the pole's angle.


class QNetwork(nn.Module):
    """With no memory, its GRU starts from zeros at every step."""

    def __init__(self, remembers: bool) -> None:
        super().__init__()
        self.remembers = remembers
        self.gru = nn.GRU(3, WIDTH, batch_first=True)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 3))

    def forward(self, obs: np.ndarray, pushed: np.ndarray, state: np.ndarray):
        """Shaped (runs, steps, ...). `pushed` is the last action as -1 or 1, or 0 at the start."""
        seen = torch.from_numpy(np.concatenate([obs[..., ::2] * SCALE, pushed[..., None]], -1))
        if self.remembers:
            states = self.gru(seen, torch.from_numpy(state)[None].contiguous())[0]
        else:
            states = self.gru(seen.reshape(-1, 1, 3))[0].reshape(*seen.shape[:2], WIDTH)
        value, advantages = self.head(states).split([1, 2], -1)
        return value + advantages - advantages.mean(-1, keepdim=True), states


class Policy:
    """Keeps each env's state, and returns it as it was before the step."""

    def __init__(self, network: QNetwork, epsilons: np.ndarray, seed: int) -> None:
        self._network, self._epsilons, self._rng = network, epsilons, np.random.default_rng(seed)
        self._state = np.zeros((len(epsilons), WIDTH), np.float32)
        self._pushed = np.zeros(len(epsilons), np.float32)

    @torch.no_grad()
    def __call__(self, batch: envserver.Batch):
        self._state[batch.ended.rows] = self._pushed[batch.ended.rows] = 0
        extras = {"state": self._state, "pushed": self._pushed}
        values, states = self._network(batch.obs[:, None], self._pushed[:, None], self._state)
        explores = self._rng.random(len(values)) < self._epsilons
        random = self._rng.integers(2, size=len(values))
        actions = np.where(explores, random, values[:, 0].argmax(1).numpy())
        self._state, self._pushed = states[:, 0].numpy(), np.float32(2 * actions - 1)
        return actions, extras


def errors_of(runs: envserver.Sequences, network: QNetwork, target: QNetwork) -> torch.Tensor:
    """Against Q(lambda) returns, and 0 in the padding."""
    count, lengths = len(runs.ids), runs.valid.sum(1)
    obs = np.concatenate([runs.obs, runs.obs[:, :1]], 1)
    obs[np.arange(count), lengths] = runs.next_obs
    pushed = np.concatenate([runs.extras["pushed"][:, :1], np.float32(2 * runs.action - 1)], 1)
    values = network(obs, pushed, runs.extras["state"][:, 0])[0]
    with torch.no_grad():
        best = target(obs, pushed, runs.extras["state"][:, 0])[0]
        best = best.gather(2, values.argmax(2, keepdim=True))[:, 1:, 0].numpy()
    returns, later = np.empty_like(best), 0
    for t in reversed(range(LENGTH)):
        follows = LAMBDA * (t + 1 < lengths)
        after = (1 - follows) * best[:, t] + follows * later
        later = REWARD_SCALE * runs.reward[:, t] + GAMMA * ~runs.terminated[:, t] * after
        returns[:, t] = later
    taken = values[:, :-1].gather(2, torch.from_numpy(runs.action)[..., None])[..., 0]
    return (taken - torch.from_numpy(returns)) * torch.from_numpy(runs.valid)


def score(client: envserver.Client, network: QNetwork, envs: int, seed: int):
    with client.open(ENV, envs, workers=0) as pool:
        return envserver.evaluate(pool, Policy(network, np.zeros(envs), 0), 1, seed, progress=False)


def train(client: envserver.Client, remembers: bool, updates: int, seed: int) -> QNetwork:
    """Returns the network that did best in validation."""
    torch.manual_seed(seed)
    network = QNetwork(remembers)
    target, best = copy.deepcopy(network), (0.0, network)
    optimizer = torch.optim.Adam(network.parameters(), 2e-3, fused=True)
    replay = client.create_replay("steps", 50_000, seed=seed)
    policy = Policy(network, np.linspace(0.02, 0.4, ENVS), seed)
    with client.open(ENV, ENVS, workers=0, replay=replay) as pool:
        batch = pool.reset(seed)
        for update in range(1, updates + 1):
            for _ in range(STEPS_PER_UPDATE):
                actions, extras = policy(batch)
                batch = pool.step(actions, extras=extras)
            runs = replay.sample_sequences(RUNS, LENGTH)
            errors = errors_of(runs, network, target)
            optimizer.zero_grad()
            (torch.from_numpy(runs.weights)[:, None] * errors.square()).mean().backward()
            optimizer.step()
            replay.update(runs.ids, errors.detach().abs().amax(1).numpy())
            if not update % 25:
                target.load_state_dict(network.state_dict())
            if not update % UPDATES_PER_SCORE:
                mean = score(client, network, 32, seed=1_000_000).mean
                print(f"  {update} updates: {mean:.0f}", flush=True)
                best = max(best, (mean, copy.deepcopy(network)), key=lambda pair: pair[0])
                if mean >= GOOD_ENOUGH:
                    break
    replay.delete()
    return best[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    torch.set_num_threads(1)
    means = []
    with envserver.connect() as client:
        for name, remembers in (("recurrent", True), ("no memory", False)):
            network = train(client, remembers, settings.updates, settings.seed)
            print(f"{name}: {(scores := score(client, network, 200, seed=3_000_000))}")
            means.append(scores.mean)
    if means[0] < max(MARK, 2 * means[1]):
        sys.exit(f"missed the mark of {MARK}, and twice the return with no memory")


if __name__ == "__main__":
    main()
