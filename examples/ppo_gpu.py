"""PPO on CartPole in torch, with every tensor on the GPU. It also runs with --device cpu.

The workers step one buffer, and the copier moves it, while the network acts on the other.
"""

import argparse
import collections
import time

import torch
from torch import nn

import envserver

HORIZON = 32
EPOCHS, MINIBATCHES = 4, 4
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
LEARNING_RATE = 3e-3
REWARD_SCALE = 0.1


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Trainer:
    def __init__(self, pool: envserver.Pool, device: str, seed: int) -> None:
        self.pool, self.device = pool, device
        inputs, envs = pool.observation_space.shape[0], pool.num_envs
        self.actor = network(inputs, int(pool.action_space.n)).to(device)
        self.critic = network(inputs, 1).to(device)
        self.optimizer = torch.optim.Adam(
            [*self.actor.parameters(), *self.critic.parameters()], LEARNING_RATE
        )
        self.obs = torch.zeros(HORIZON + 1, envs, inputs, device=device)
        self.actions = torch.zeros(HORIZON, envs, dtype=torch.int64, device=device)
        self.log_probs, self.rewards, self.goes_on = torch.zeros(3, HORIZON, envs, device=device)
        self.returns: collections.deque[float] = collections.deque(maxlen=envs)
        self.obs[HORIZON] = torch.from_dlpack(pool.reset(seed).obs)

    @torch.no_grad()
    def collect(self) -> None:
        self.obs[0] = self.obs[HORIZON]
        for step in range(HORIZON + 1):
            for buffer, rows in enumerate(self.pool.buffer_slices):
                if step > 0:
                    self.record(step - 1, rows, self.pool.recv(buffer))
                if step < HORIZON:
                    self.pool.send(buffer, self.act(step, rows))

    def act(self, step: int, rows: slice) -> torch.Tensor:
        log_probs = self.actor(self.obs[step, rows]).log_softmax(-1)
        chosen = torch.multinomial(log_probs.exp(), 1)
        self.actions[step, rows] = chosen[:, 0]
        self.log_probs[step, rows] = log_probs.gather(-1, chosen)[:, 0]
        return chosen[:, 0]

    def record(self, step: int, rows: slice, batch: envserver.Batch) -> None:
        over = torch.from_dlpack(batch.terminated) | torch.from_dlpack(batch.truncated)
        reward = REWARD_SCALE * torch.from_dlpack(batch.reward)
        ended = batch.ended  # Its `obs` is on the device, and its statistics on the host.
        if not ended.terminated.all():  # A time limit cuts an episode short, but not its value.
            values = self.critic(torch.from_dlpack(ended.obs))[:, 0]
            cut_short = torch.as_tensor(~ended.terminated, device=self.device)
            reward[torch.as_tensor(ended.rows, device=self.device)] += GAMMA * values * cut_short
        self.obs[step + 1, rows] = torch.from_dlpack(batch.obs)
        self.rewards[step, rows] = reward
        self.goes_on[step, rows] = ~over
        self.returns.extend(ended.returns.tolist())

    @torch.no_grad()
    def advantages(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The generalised advantage of each step, and the critic's target."""
        values = self.critic(self.obs)[..., 0]
        advantages = self.rewards + GAMMA * self.goes_on * values[1:] - values[:-1]
        for step in reversed(range(HORIZON - 1)):
            advantages[step] += GAMMA * LAMBDA * self.goes_on[step] * advantages[step + 1]
        return advantages, advantages + values[:-1]

    def learn(self) -> None:
        advantages, targets = self.advantages()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        rollout = (self.obs[:-1], self.actions, self.log_probs, advantages, targets)
        for _ in range(EPOCHS):
            for picks in torch.randperm(targets.numel(), device=self.device).chunk(MINIBATCHES):
                obs, actions, before, advantage, target = (x.flatten(0, 1)[picks] for x in rollout)
                now = self.actor(obs).log_softmax(-1).gather(-1, actions[:, None])[:, 0]
                ratio = (now - before).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
                error = self.critic(obs)[:, 0] - target
                self.optimizer.zero_grad()
                (0.5 * error.square().mean() - gain.mean()).backward()
                self.optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--num-envs", type=int, default=4096)
    parser.add_argument("--updates", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    with envserver.connect() as client:
        pool = client.open("CartPole-v1", arguments.num_envs, device=arguments.device, label="ppo")
        trainer, start = Trainer(pool, arguments.device, arguments.seed), time.monotonic()
        for update in range(1, arguments.updates + 1):
            trainer.collect()
            trainer.learn()
            steps = update * HORIZON * pool.num_envs
            mean = sum(trainer.returns) / max(len(trainer.returns), 1)
            rate = steps / (time.monotonic() - start)
            print(f"{steps:>11,} steps  {rate:>11,.0f} steps/s  mean return {mean:.1f}", flush=True)


if __name__ == "__main__":
    main()
