"""PPO on Atari in one file, in the style of CleanRL. Needs PyTorch and envserver[atari].

    python examples/ppo_atari.py --env ALE/Breakout-v5 --device cuda

The env does all that the usual wrappers do. The agent learns from clipped rewards and takes each
lost life as an ending, while the scores that are printed are those of whole games, unclipped.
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
    env: str = "ALE/Breakout-v5"
    seed: int = 0
    device: str = "cpu"
    total_steps: int = 10_000_000
    num_envs: int = 8
    num_steps: int = 128
    learning_rate: float = 2.5e-4
    gamma: float = 0.99
    gae_lambda: float = 0.95
    epochs: int = 4
    minibatches: int = 4
    clip: float = 0.1
    entropy_weight: float = 0.01
    value_weight: float = 0.5
    max_grad_norm: float = 0.5
    max_frames: int = 108_000


def initialised(layer: nn.Module, gain: float = 2**0.5) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Agent(nn.Module):
    def __init__(self, actions: int):
        super().__init__()
        self.trunk = nn.Sequential(
            *(initialised(nn.Conv2d(4, 32, 8, stride=4)), nn.ReLU()),
            *(initialised(nn.Conv2d(32, 64, 4, stride=2)), nn.ReLU()),
            *(initialised(nn.Conv2d(64, 64, 3)), nn.ReLU()),
            *(nn.Flatten(), initialised(nn.Linear(64 * 7 * 7, 512)), nn.ReLU()),
        )
        self.actor = initialised(nn.Linear(512, actions), 0.01)
        self.critic = initialised(nn.Linear(512, 1), 1)

    def forward(self, obs) -> tuple[torch.distributions.Categorical, torch.Tensor]:
        """The policy and the value. The frames stay bytes until they are on the device."""
        features = self.trunk(torch.as_tensor(obs, device=self.actor.bias.device) / 255)
        policy = torch.distributions.Categorical(logits=self.actor(features))
        return policy, self.critic(features).squeeze(-1)


@torch.no_grad()
def collect(envs, agent: Agent, obs: torch.Tensor, args: Args):
    """The next observation; and this rollout's obs, actions, log-probs, advantages and returns."""
    steps, (policy, value) = [], agent(obs)
    for _ in range(args.num_steps):
        action = policy.sample()
        *outcome, info = envs.step(action.cpu().numpy())
        next_obs, reward, terminated, truncated = (
            torch.as_tensor(each, device=args.device) for each in outcome
        )
        next_policy, next_value = agent(next_obs)

        # A game that the time limit cut short is worth what its final observation is.
        future = next_value.masked_fill(terminated, 0)
        if (cut := truncated & ~terminated).any():
            future[cut] = agent(np.stack(info["final_obs"][cut.cpu().numpy()]))[1]
        error = reward.float() + args.gamma * future - value
        steps.append((obs, action, policy.log_prob(action), value, error, terminated | truncated))
        obs, policy, value = next_obs, next_policy, next_value

    *kept, values, advantages, ended = map(torch.stack, zip(*steps, strict=True))
    for t in reversed(range(args.num_steps - 1)):
        advantages[t] += args.gamma * args.gae_lambda * ~ended[t] * advantages[t + 1]
    return obs, [each.flatten(0, 1) for each in (*kept, advantages, advantages + values)]


def update(agent: Agent, optimizer, rollout: list[torch.Tensor], args: Args) -> None:
    for _ in range(args.epochs):
        for rows in torch.randperm(len(rollout[0]), device=args.device).chunk(args.minibatches):
            obs, action, old_log_prob, advantage, returns = (each[rows] for each in rollout)
            policy, value = agent(obs)
            ratio = (policy.log_prob(action) - old_log_prob).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            clipped = ratio.clamp(1 - args.clip, 1 + args.clip)
            gain = torch.min(ratio * advantage, clipped * advantage)
            loss = args.value_weight * 0.5 * (value - returns) ** 2 - gain
            optimizer.zero_grad()
            (loss - args.entropy_weight * policy.entropy()).mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()


def main(args: Args) -> envserver.Evaluation:
    torch.manual_seed(args.seed)
    options = {"life_loss_info": True, "max_num_frames_per_episode": args.max_frames}
    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    with envserver.make_vec(args.env, args.num_envs, autoreset_mode=mode, options=options) as envs:
        agent = Agent(envs.single_action_space.n).to(args.device)
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5)
        obs = torch.as_tensor(envs.reset(seed=args.seed)[0], device=args.device)
        updates, start = args.total_steps // (args.num_envs * args.num_steps), time.monotonic()
        for number in range(updates):
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - number / updates)
            obs, rollout = collect(envs, agent, obs, args)
            update(agent, optimizer, rollout, args)
            if number % 10 == 9 and (latest := envs.pool.last_episodes()).finished.any():
                steps = (number + 1) * args.num_envs * args.num_steps
                print(
                    f"{steps:>10,} steps, {steps / (time.monotonic() - start):,.0f} a second, "
                    f"score {latest.returns[latest.finished].mean():.1f}"
                )

        def act(batch: envserver.Batch) -> np.ndarray:
            return agent(batch.obs)[0].sample().cpu().numpy()

        with torch.no_grad():
            scores = envserver.evaluate(envs.pool, act, 2, seed=args.seed + args.num_envs)
    print(scores)
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="PPO on envserver's Atari games")
    for field in dataclasses.fields(Args):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default, help="%(default)s")
    main(Args(**vars(parser.parse_args())))
