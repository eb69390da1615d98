"""PPO in one file, in the style of CleanRL, for Discrete or Box actions. Needs PyTorch.

    python examples/ppo.py --env CartPole-v1

With same-step autoreset every step is a real transition. An episode that a time limit cut short
is bootstrapped from its final observation, which the next episode's first has replaced in `obs`.
"""

import argparse
import dataclasses
import time

import gymnasium
import numpy as np
import torch
from torch import nn

import envserver


@dataclasses.dataclass
class Args:
    env: str = "CartPole-v1"
    seed: int = 0
    total_steps: int = 500_000
    num_envs: int = 64
    num_steps: int = 64
    learning_rate: float = 2e-3
    gamma: float = 0.98
    gae_lambda: float = 0.9
    epochs: int = 4
    minibatches: int = 8
    clip: float = 0.2
    entropy_weight: float = 0.0
    max_grad_norm: float = 0.5
    threads: int = 1


def mlp(inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, last_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, envs: gymnasium.vector.VectorEnv):
        super().__init__()
        self.space = envs.single_action_space
        self.discrete = isinstance(self.space, gymnasium.spaces.Discrete)
        if not isinstance(envs.single_observation_space, gymnasium.spaces.Box) or not (
            self.discrete or isinstance(self.space, gymnasium.spaces.Box)
        ):
            raise SystemExit("this example needs Box observations, and Discrete or Box actions")
        inputs, outputs = map(gymnasium.spaces.flatdim, (envs.single_observation_space, self.space))
        self.actor, self.critic = mlp(inputs, outputs, 0.01), mlp(inputs, 1, 1.0)
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def value(self, obs: torch.Tensor) -> torch.Tensor:
        return self.critic(obs).squeeze(-1)

    def policy(self, obs: torch.Tensor) -> torch.distributions.Distribution:
        if self.discrete:
            return torch.distributions.Categorical(logits=self.actor(obs))
        normal = torch.distributions.Normal(self.actor(obs), self.log_std.exp())
        return torch.distributions.Independent(normal, 1)

    def for_env(self, action: torch.Tensor) -> np.ndarray:
        if self.discrete:
            return action.numpy() + self.space.start
        return action.numpy().reshape(-1, *self.space.shape).clip(self.space.low, self.space.high)


def as_input(obs: np.ndarray) -> torch.Tensor:
    return torch.as_tensor(obs, dtype=torch.float32).reshape(len(obs), -1)


@torch.no_grad()
def collect(envs, agent, obs: torch.Tensor, args: Args) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The next observation; and this rollout's obs, actions, log-probs, advantages and returns."""
    steps, value = [], agent.value(obs)
    for _ in range(args.num_steps):
        policy = agent.policy(obs)
        action = policy.sample()
        next_obs, reward, terminated, truncated, info = envs.step(agent.for_env(action))
        next_obs = as_input(next_obs)
        next_value = agent.value(next_obs)

        # What is still to come in the episode that this step belongs to.
        future = next_value.masked_fill(torch.as_tensor(terminated), 0)
        if (cut := truncated & ~terminated).any():
            future[cut] = agent.value(as_input(np.stack(info["final_obs"][cut])))
        error = torch.as_tensor(reward, dtype=torch.float32) + args.gamma * future - value
        goes_on = torch.as_tensor(~(terminated | truncated))
        steps.append((obs, action, policy.log_prob(action), value, error, goes_on))
        obs, value = next_obs, next_value

    *kept, values, advantages, goes_on = map(torch.stack, zip(*steps, strict=True))
    for t in reversed(range(args.num_steps - 1)):  # GAE, which stops at either kind of ending.
        advantages[t] += args.gamma * args.gae_lambda * goes_on[t] * advantages[t + 1]
    return obs, [each.flatten(0, 1) for each in (*kept, advantages, advantages + values)]


def update(agent: Agent, optimizer, rollout: list[torch.Tensor], args: Args) -> None:
    for _ in range(args.epochs):
        for rows in torch.randperm(len(rollout[0])).chunk(args.minibatches):
            obs, action, old_log_prob, advantage, returns = (each[rows] for each in rollout)
            policy = agent.policy(obs)
            ratio = (policy.log_prob(action) - old_log_prob).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            gain = torch.min(
                ratio * advantage, ratio.clamp(1 - args.clip, 1 + args.clip) * advantage
            )
            loss = 0.5 * (agent.value(obs) - returns) ** 2 - gain
            optimizer.zero_grad()
            (loss - args.entropy_weight * policy.entropy()).mean().backward()
            for net in (agent.actor, agent.critic):
                nn.utils.clip_grad_norm_(net.parameters(), args.max_grad_norm)
            optimizer.step()


def main(args: Args) -> envserver.Evaluation:
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads)
    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    with envserver.make_vec(args.env, args.num_envs, autoreset_mode=mode) as envs:
        agent = Agent(envs)
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5)
        obs, start = as_input(envs.reset(seed=args.seed)[0]), time.monotonic()
        updates = args.total_steps // (args.num_envs * args.num_steps)
        for number in range(updates):
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - number / updates)
            obs, rollout = collect(envs, agent, obs, args)
            update(agent, optimizer, rollout, args)
            if number % 10 == 9 and (latest := envs.pool.last_episodes()).finished.any():
                steps = (number + 1) * args.num_envs * args.num_steps
                print(
                    f"{steps:>9,} steps, {steps / (time.monotonic() - start):,.0f} a second, "
                    f"return {latest.returns[latest.finished].mean():.1f}"
                )

        def best_action(batch: envserver.Batch) -> np.ndarray:
            return agent.for_env(agent.policy(as_input(batch.obs)).mode)

        with torch.no_grad():
            scores = envserver.evaluate(envs.pool, best_action, 2, seed=args.seed + args.num_envs)
    print(scores)
    return scores


def parse(settings: type[Args]) -> Args:
    parser = argparse.ArgumentParser(description="PPO on envserver")
    for field in dataclasses.fields(settings):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default, help="%(default)s")
    return settings(**vars(parser.parse_args()))


if __name__ == "__main__":
    main(parse(Args))
