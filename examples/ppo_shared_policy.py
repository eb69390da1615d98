"""PPO with one policy for all the agents of a PettingZoo parallel env. Needs PyTorch and mpe2.

    python examples/ppo_shared_policy.py --env mpe2.simple_spread_v4

Each agent is a row of the pool, so the code is that of a single agent, but for `batch.alive`: a row
that was out of play took no step, and is left out of the update.
"""

import argparse
import dataclasses
import importlib

import numpy as np
import torch
from torch import nn

import envserver


@dataclasses.dataclass
class Args:
    env: str = "mpe2.simple_spread_v4"
    seed: int = 0
    total_steps: int = 300_000  # Of agents.
    num_envs: int = 32
    num_steps: int = 25
    learning_rate: float = 3e-3
    gamma: float = 0.9
    gae_lambda: float = 0.7
    epochs: int = 4
    minibatches: int = 4
    clip: float = 0.2
    entropy_weight: float = 0.01
    workers: int = -1  # As many as there are cores for.


class Agent(nn.Module):
    def __init__(self, inputs: int, choices: int):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, size)
            )
            for size in (choices, 1)
        )

    def value(self, obs: torch.Tensor) -> torch.Tensor:
        return self.critic(obs).squeeze(-1)

    def policy(self, obs: torch.Tensor, legal: torch.Tensor) -> torch.distributions.Categorical:
        return torch.distributions.Categorical(logits=self.actor(obs).masked_fill(~legal, -1e9))


def as_input(obs: np.ndarray) -> torch.Tensor:
    return torch.as_tensor(obs, dtype=torch.float32).flatten(1)


@torch.no_grad()
def collect(pool, batch, agent: Agent, args: Args, returns: list[float]):
    """The latest batch; and the real steps' obs, masks, actions, log-probs, advantages, targets."""
    steps, every_action = [], np.ones((pool.num_envs, pool.action_space.n), bool)
    for _ in range(args.num_steps):
        obs, acted = as_input(batch.obs), torch.as_tensor(batch.alive)
        legal = torch.as_tensor(every_action if batch.mask is None else batch.mask)
        policy, value = agent.policy(obs, legal), agent.value(obs)
        action = policy.sample()
        batch = pool.step(action.numpy())
        returns += batch.ended.returns.tolist()

        reached = as_input(batch.obs).clone()
        reached[batch.ended.rows] = as_input(batch.ended.obs)
        future = agent.value(reached).masked_fill(torch.as_tensor(batch.terminated), 0)
        error = torch.as_tensor(batch.reward) + args.gamma * future - value
        goes_on = torch.as_tensor(~(batch.terminated | batch.truncated))
        steps.append((obs, legal, action, policy.log_prob(action), value, error, goes_on, acted))

    *kept, values, advantages, goes_on, acted = map(torch.stack, zip(*steps, strict=True))
    for t in reversed(range(args.num_steps - 1)):
        advantages[t] += args.gamma * args.gae_lambda * goes_on[t] * advantages[t + 1]
    return batch, [each[acted] for each in (*kept, advantages, advantages + values)]


def update(agent: Agent, optimizer, rollout: list[torch.Tensor], args: Args) -> None:
    for _ in range(args.epochs):
        for rows in torch.randperm(len(rollout[0])).chunk(args.minibatches):
            obs, legal, action, old_log_prob, advantage, target = (each[rows] for each in rollout)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            policy = agent.policy(obs, legal)
            ratio = (policy.log_prob(action) - old_log_prob).exp()
            gain = torch.min(
                ratio * advantage, ratio.clamp(1 - args.clip, 1 + args.clip) * advantage
            )
            loss = (
                (agent.value(obs) - target).square() - gain - args.entropy_weight * policy.entropy()
            )
            optimizer.zero_grad()
            loss.mean().backward()
            optimizer.step()


def train(args: Args) -> list[float]:
    """Returns each agent's return in each episode, in order."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    make, returns = importlib.import_module(args.env).parallel_env, []
    rows = args.num_envs * len(make().possible_agents)
    with envserver.connect() as client:
        pool = client.open(make, rows, workers=None if args.workers < 0 else args.workers)
        agent = Agent(int(np.prod(pool.observation_space.shape)), int(pool.action_space.n))
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate)
        batch, rounds = pool.reset(seed=args.seed), args.total_steps // (rows * args.num_steps)
        for done in range(1, rounds + 1):
            batch, rollout = collect(pool, batch, agent, args, returns)
            update(agent, optimizer, rollout, args)
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - done / rounds)
            if done % 10 == 0:
                steps = done * rows * args.num_steps
                print(f"{steps:>9,} steps   return {np.mean(returns[-1000:]):7.2f}", flush=True)
    return returns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for field in dataclasses.fields(Args):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default)
    train(Args(**vars(parser.parse_args())))
