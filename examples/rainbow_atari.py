"""Rainbow on an Atari game, from a replay of a million steps that takes about 7 GiB.

It has Rainbow's six parts: double Q-learning, priorities, dueling heads, 3-step returns, a
distribution of returns, and noisy layers. Workers record the steps, and a thread prefetches each
sample. With `--state-dir`, the replay is saved as it fills, and a later run carries on with it.
"""

import argparse
import copy
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import envserver

ENVS, BATCH, ATOMS, HIGHEST = 16, 32, 51, 10.0
STEPS_PER_UPDATE, UPDATES_PER_TARGET, UPDATES_PER_REPORT = 4, 2000, 2500


class NoisyLinear(nn.Linear):
    """With factorized Gaussian noise, drawn anew for each call."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_spread = nn.Parameter(torch.full((outputs, inputs), 0.5 / inputs**0.5))
        self.bias_spread = nn.Parameter(torch.full((outputs,), 0.5 / inputs**0.5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        draws = (torch.randn(size, device=x.device) for size in self.weight.shape)
        outer, inner = (each.sign() * each.abs().sqrt() for each in draws)
        noise = functional.linear(x * inner, self.weight_spread, self.bias_spread) * outer
        return super().forward(x) + noise


class Network(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        convolutions = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
        layers = (layer for each in convolutions for layer in (each, nn.ReLU()))
        self.body = nn.Sequential(*layers, nn.Flatten())
        self.value, self.advantages = (
            nn.Sequential(NoisyLinear(3136, 512), nn.ReLU(), NoisyLinear(512, count * ATOMS))
            for count in (1, actions)
        )
        self.register_buffer("atoms", torch.linspace(-HIGHEST, HIGHEST, ATOMS))

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        """Log-probabilities, shaped (rows, actions, atoms)."""
        features = self.body(obs / 255)
        advantages = self.advantages(features).unflatten(1, (-1, ATOMS))
        centred = advantages - advantages.mean(1, keepdim=True)
        return (self.value(features)[:, None] + centred).log_softmax(2)

    @torch.no_grad()
    def best(self, obs: torch.Tensor) -> torch.Tensor:
        return (self(obs).exp() @ self.atoms).argmax(1)


def losses_of(sample: envserver.Sample, network: Network, target: Network) -> torch.Tensor:
    """Each row's cross-entropy to its target distribution, projected onto the atoms."""
    fields = sample.obs, sample.action, sample.reward, sample.next_obs, sample.discount
    obs, action, reward, next_obs, discount = map(torch.from_dlpack, fields)
    rows, atoms = torch.arange(len(obs), device=obs.device), network.atoms
    with torch.no_grad():
        chances = target(next_obs)[rows, network.best(next_obs)].exp()
        moved = (reward[:, None] + discount[:, None] * atoms).clamp(-HIGHEST, HIGHEST)
        shares = (1 - (moved[..., None] - atoms).abs() / (atoms[1] - atoms[0])).clamp(min=0)
        wanted = (chances[..., None] * shares).sum(1)
    return -(wanted * network(obs)[rows, action]).sum(1)


def warm_up(client: envserver.Client, replay: envserver.Replay, env: str, rows: int, seed: int):
    """Play at random until the replay has so many rows."""
    rng, began = np.random.default_rng(seed), time.monotonic()
    with client.open(env, 4 * ENVS, copy=False, replay=replay) as pool:
        actions = pool.action_space.n
        pool.async_reset(seed)
        with envserver.Actors(pool, lambda batch: rng.integers(actions, size=len(batch.obs))):
            replay.sample(1, min_size=rows)
    status = next(each for each in client.status()["replays"] if each["name"] == replay.name)
    print(
        f"{status['size']:,} rows in the replay after {time.monotonic() - began:.0f} s; it takes "
        f"{status['shared_bytes'] / 2**30:.2f} GiB",
        flush=True,
    )


def train(pool: envserver.Pool, replay: envserver.Replay, updates: int, device: str, seed: int):
    network = Network(int(pool.action_space.n)).to(device)
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 6.25e-5, eps=1.5e-4, fused=True)
    batch, scores, ids = pool.reset(seed), [], []
    for update, sample in zip(
        range(1, updates + 1), replay.prefetch(BATCH, device=device), strict=False
    ):
        if not update % (ENVS // STEPS_PER_UPDATE):
            batch = pool.step(network.best(torch.from_dlpack(batch.obs)))
            scores += batch.ended.returns.tolist()
        losses = losses_of(sample, network, target)
        optimizer.zero_grad()
        (torch.from_dlpack(sample.weights) * losses).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 10)
        optimizer.step()
        replay.update(sample.ids, losses.detach())
        ids += sample.ids.tolist()
        if not update % UPDATES_PER_TARGET:
            target.load_state_dict(network.state_dict())
        if not update % UPDATES_PER_REPORT or update == updates:
            games = (
                f"mean score {np.mean(scores):.1f} in {len(scores)} games" if scores else "no games"
            )
            print(
                f"{update:,} updates: loss {losses.mean():.3f}, {games}; the samples span "
                f"{np.ptp(ids) + 1:,} rows",
                flush=True,
            )
            scores, ids = [], []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="ALE/Pong-v5")
    parser.add_argument("--capacity", type=int, default=1_000_000)
    parser.add_argument("--warm-up", type=int, default=20_000, help="random steps before learning")
    parser.add_argument("--updates", type=int, default=2_500_000, help="one for every four steps")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--state-dir")
    parser.add_argument("--seed", type=int, default=0)
    settings = parser.parse_args()
    torch.manual_seed(settings.seed)
    with envserver.connect(state_dir=settings.state_dir) as client:
        rising = 0.6 / settings.updates  # Beta goes from 0.4 to 1 over the run.
        replay = client.create_replay(
            "rainbow", settings.capacity, 3, alpha=0.5, beta_increment=rising, exist_ok=True
        )
        warm_up(client, replay, settings.env, settings.warm_up, settings.seed + 1_000_000)
        with client.open(settings.env, ENVS, device=settings.device, replay=replay) as pool:
            train(pool, replay, settings.updates, settings.device, settings.seed)


if __name__ == "__main__":
    main()
