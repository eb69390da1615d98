"""ppo.py's learner, fed by rollouts. Needs PyTorch and envserver[rollouts].

    python examples/ppo_rollouts.py --env HalfCheetah-v5 --target 3000

The workers run the actor, and collect each rollout while the learner trains on the one before. So
a rollout's actions are one update old, and its `log_prob` is what PPO's ratio is taken against.
Box actions reach the env unclipped.
"""

import dataclasses
import os
import time
from collections.abc import Iterable, Iterator
from types import SimpleNamespace

import numpy as np
import ppo
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

import envserver


@dataclasses.dataclass
class Args(ppo.Args):
    env: str = "HalfCheetah-v5"
    total_steps: int = 5_000_000
    num_envs: int = 64
    num_steps: int = 64
    learning_rate: float = 2e-3
    gamma: float = 0.98
    gae_lambda: float = 0.9
    epochs: int = 1
    minibatches: int = 4
    first_noise: float = 0.4  # Of Box actions.
    target: float = float("inf")
    workers: int = max(len(os.sched_getaffinity(0)) - 1, 1)


class Actor(nn.Module):
    """What the workers run. Its buffers travel with its weights."""

    def __init__(self, agent: ppo.Agent, inputs: int):
        super().__init__()
        self.net, self.log_std, self.discrete = agent.actor, agent.log_std, agent.discrete
        self.register_buffer("shift", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))

    def normalise(self, obs: torch.Tensor) -> torch.Tensor:
        return ((obs.float() - self.shift) * self.scale).clamp(-10, 10)

    def forward(self, obs: torch.Tensor) -> dict[str, torch.Tensor]:
        out = self.net(self.normalise(obs))
        return {"logits": out} if self.discrete else {"mean": out, "log_std": self.log_std}


class Learner:
    """For flat Box observations, and Discrete or flat Box actions."""

    def __init__(self, observation_space, action_space, args: Args):
        torch.manual_seed(args.seed)
        torch.set_num_threads(args.threads)
        torch.distributions.Distribution.set_default_validate_args(False)
        self.args, self.steps = args, 0
        self.agent = ppo.Agent(
            SimpleNamespace(
                single_observation_space=observation_space, single_action_space=action_space
            )
        )
        self.agent.log_std.data.fill_(np.log(args.first_noise))
        self.actor = Actor(self.agent, *observation_space.shape)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), eps=1e-5, fused=True)
        self.of_obs, self.of_sums = RunningMeanStd(shape=observation_space.shape), RunningMeanStd()
        self.sums = np.zeros(args.num_envs)  # Of discounted rewards.
        self.latest = np.full(args.num_envs, np.nan)  # Each env's latest return.

    def train(self, rollouts: Iterable[envserver.Rollout]) -> Iterator[float]:
        """Yields the mean of the envs' latest returns after each update; NaN until all have one."""
        args = self.args
        for rollout in rollouts:
            self.latest[rollout.ended.env_ids] = rollout.ended.returns
            left = 1 - self.steps / args.total_steps
            if self.latest.mean() >= args.target or left <= 0:
                return
            self.optimizer.param_groups[0]["lr"] = args.learning_rate * left
            self.track(rollout)
            ppo.update(self.agent, self.optimizer, self.prepare(rollout), args)
            self.steps += rollout.reward.size
            yield self.latest.mean()

    def track(self, rollout: envserver.Rollout) -> None:
        """Give observations, and the discounted sums of rewards, a variance of 1."""
        self.of_obs.update(np.concatenate(rollout.obs[::4]))
        self.actor.shift[:] = torch.as_tensor(self.of_obs.mean)
        self.actor.scale[:] = torch.as_tensor(self.of_obs.var + 1e-8).rsqrt()
        sums = np.empty(rollout.reward.shape)
        for step, over in enumerate(rollout.terminated | rollout.truncated):
            sums[step] = self.args.gamma * self.sums + rollout.reward[step]
            self.sums = sums[step] * ~over
        self.of_sums.update(sums.ravel())

    @torch.no_grad()
    def prepare(self, rollout: envserver.Rollout) -> list[torch.Tensor]:
        """Its obs, actions, log-probs, advantages and returns, by the critic as it now is."""
        args, ended = self.args, rollout.ended
        obs, last, final = (
            self.actor.normalise(torch.as_tensor(each))
            for each in (rollout.obs, rollout.next_obs, ended.obs)
        )
        values = self.agent.value(obs).numpy()
        future = np.vstack([values[1:], self.agent.value(last)])
        future[ended.steps, ended.env_ids] = self.agent.value(final).numpy() * ~ended.terminated
        reward = rollout.reward / np.float32(np.sqrt(self.of_sums.var + 1e-8))
        advantages = reward + args.gamma * future - values
        decay = args.gamma * args.gae_lambda * ~(rollout.terminated | rollout.truncated)
        for step in reversed(range(len(values) - 1)):
            advantages[step] += decay[step] * advantages[step + 1]
        action = rollout.action - self.agent.space.start if self.agent.discrete else rollout.action
        arrays = obs, action, rollout.log_prob, advantages, advantages + values
        return [torch.as_tensor(each).flatten(0, 1) for each in arrays]


def collect(pool: envserver.Pool, learner: Learner) -> Iterator[envserver.Rollout]:
    """Each rollout, once the next is under way."""
    pool.reset(seed=learner.args.seed)
    pool.async_rollout(learner.args.num_steps)
    while True:
        rollout = pool.recv_rollout()
        pool.set_weights(learner.actor.state_dict())
        pool.async_rollout(learner.args.num_steps)
        yield rollout


def main(args: Args) -> envserver.Evaluation:
    with envserver.connect() as client:
        pool = client.open(args.env, args.num_envs, workers=args.workers, buffers=1)
        learner = Learner(pool.observation_space, pool.action_space, args)
        policy = envserver.Policy.from_torch(learner.actor, pool.observation_space)
        pool.set_policy(policy)
        start = time.monotonic()
        for number, score in enumerate(learner.train(collect(pool, learner))):
            if number % 32 == 31:
                rate = learner.steps / (time.monotonic() - start)
                print(f"{learner.steps:>10,} steps, {rate:,.0f} a second, return {score:.1f}")
        trained = policy.with_weights(learner.actor.state_dict())
        scores = envserver.evaluate(pool, trained, 1, seed=args.seed + args.num_envs)
    print(scores)
    return scores


if __name__ == "__main__":
    main(ppo.parse(Args))
