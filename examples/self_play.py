"""Learn ConnectFour by self-play, then face a random player from both seats. Needs PyTorch.

python examples/self_play.py
"""

import argparse

import numpy as np
import torch
from torch import nn

import envserver

GAMES = 512  # In a round, one for each env.
MINIBATCH = 1024
CLIP = 0.2
ENTROPY_BONUS = 0.02


def forward(net: nn.Module, obs: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits, and the value to the seat that moves: `obs` is always that seat's view."""
    out = net(torch.from_numpy(obs).flatten(1).float())
    return out[:, :7], out[:, 7]


def player(net: nn.Module, rng: np.random.Generator):
    @torch.no_grad()  # Here, since Actors call it on a thread of their own.
    def policy(batch: envserver.Batch) -> np.ndarray:
        return envserver.sample_legal(batch.mask, forward(net, batch.obs)[0], rng=rng)[0]

    return policy


def play_round(pool: envserver.Pool, policy, seed: int) -> list[np.ndarray]:
    """Every move of one game per env, and how that game came out for the seat that made it."""
    moves: list[envserver.Experience] = []
    pool.reset(seed)
    with envserver.Actors(pool, policy, episodes_per_env=1, on_experience=moves.append) as actors:
        actors.join()
    obs, mask, action, env, seat = (
        np.concatenate([getattr(part, name) for part in moves])
        for name in ("obs", "mask", "action", "env_ids", "player")
    )
    return [obs, mask, action, actors.returns[env, 0, seat].astype(np.float32)]


def learn(net: nn.Module, optimizer: torch.optim.Optimizer, moves: list[np.ndarray]) -> None:
    """One pass of PPO's clipped update, with the game's result as each move's return."""
    obs, (mask, action, result) = moves[0], map(torch.from_numpy, moves[1:])

    def judge(rows):
        logits, value = forward(net, obs[rows])
        choice = torch.distributions.Categorical(logits=logits.masked_fill(~mask[rows], -1e9))
        return choice.log_prob(action[rows]), choice.entropy(), value

    with torch.no_grad():
        old_log_prob, _, old_value = judge(slice(None))
    for part in torch.randperm(len(obs)).tensor_split(max(len(obs) // MINIBATCH, 1)):
        log_prob, entropy, value = judge(rows := part.numpy())
        ratio, advantage = (log_prob - old_log_prob[rows]).exp(), (result - old_value)[rows]
        gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        loss = 0.5 * (value - result[rows]) ** 2 - gain - ENTROPY_BONUS * entropy
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()


def main(rounds: int, seed: int) -> list[float]:
    """Returns the learner's mean result from each seat: +1 for always winning, -1 for losing."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    net = nn.Sequential(
        nn.Linear(84, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8)
    )
    optimizer, learner = torch.optim.Adam(net.parameters(), 2e-3), player(net, rng)

    def random_player(batch: envserver.Batch) -> np.ndarray:
        return envserver.sample_legal(batch.mask, rng=rng)[0]

    with envserver.connect() as client:
        pool = client.open("ConnectFour-v0", num_envs=GAMES)
        for number in range(1, rounds + 1):
            learn(net, optimizer, play_round(pool, learner, seed + number))
            if number % 50 == 0:
                print(f"{number * GAMES:,} games of self-play")
        means = []
        for seat, policies in enumerate([[learner, random_player], [random_player, learner]]):
            scores = envserver.evaluate(pool, policies, episodes_per_env=4, seed=seed)
            low, high = scores.interval()
            means.append(scores.mean[seat])
            print(
                f"seat {seat} against random: wins {(scores.returns[..., seat] > 0).mean():.1%}, "
                f"mean {means[-1]:+.3f} (95% CI {low[seat]:+.3f} to {high[seat]:+.3f})"
            )
    return means


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300, help=f"of {GAMES} games each")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
