"""ppo.py for continuous control: it adds normalised observations and rewards. Needs PyTorch.

    python examples/ppo_mujoco.py --env Hopper-v5 --target 2500 --compare 100

Training stops at `--target`. `--compare` then plays so many episodes on the built-in and on MuJoCo
itself, which needs gymnasium[mujoco]. `--save` writes the policy and the learning curve to a .npz.
"""

import dataclasses
import time

import gymnasium
import numpy as np
import ppo
import torch
from gymnasium.wrappers.utils import RunningMeanStd

import envserver


@dataclasses.dataclass
class Args(ppo.Args):
    env: str = "HalfCheetah-v5"
    total_steps: int = 10_000_000
    num_envs: int = 128
    num_steps: int = 128
    learning_rate: float = 1e-3
    gamma: float = 0.99
    gae_lambda: float = 0.95
    epochs: int = 5
    minibatches: int = 16
    first_noise: float = 0.4  # As a fraction of the largest action.
    target: float = float("inf")
    compare: int = 0
    save: str = ""


class Normalised:
    """Observations of unit variance, and rewards whose discounted sums have it."""

    def __init__(self, envs: gymnasium.vector.VectorEnv, gamma: float):
        self.envs, self.gamma, self.sums = envs, gamma, np.zeros(envs.num_envs)
        self.of_obs = RunningMeanStd(shape=envs.single_observation_space.shape)
        self.of_sums = RunningMeanStd()

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.of_obs.var + 1e-8)

    def observe(self, obs: np.ndarray) -> np.ndarray:
        return ((obs - self.of_obs.mean) / self.std).clip(-10, 10)

    def step(self, actions: np.ndarray) -> tuple:
        obs, reward, terminated, truncated, info = self.envs.step(actions)
        self.of_obs.update(obs)
        self.sums = self.gamma * self.sums + reward
        self.of_sums.update(self.sums)
        self.sums[terminated | truncated] = 0
        for i in np.flatnonzero(truncated):
            info["final_obs"][i] = self.observe(info["final_obs"][i])
        reward = reward / np.sqrt(self.of_sums.var + 1e-8)
        return self.observe(obs), reward, terminated, truncated, info


def train(envs, normalised: Normalised, agent: ppo.Agent, args: Args) -> list[tuple[int, float]]:
    """The learning curve: steps, and the mean of each env's latest return."""
    optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
    obs = ppo.as_input(normalised.observe(envs.reset(seed=args.seed)[0]))
    curve, start = [], time.monotonic()
    updates = args.total_steps // (args.num_envs * args.num_steps)
    for number in range(updates):
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - number / updates)
        obs, rollout = ppo.collect(normalised, agent, obs, args)
        ppo.update(agent, optimizer, rollout, args)
        if number % 8 == 7 and (latest := envs.pool.last_episodes()).finished.any():
            steps = (number + 1) * args.num_envs * args.num_steps
            score = latest.returns[latest.finished].mean()
            curve.append((steps, score))
            rate = steps / (time.monotonic() - start)
            print(f"{steps:>10,} steps, {rate:,.0f} a second, return {score:.1f}", flush=True)
            if score >= args.target:
                break
    return curve


def main(args: Args) -> dict[str, envserver.Evaluation]:
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    with envserver.make_vec(args.env, args.num_envs, autoreset_mode=mode) as envs:
        agent, normalised = ppo.Agent(envs), Normalised(envs, args.gamma)
        agent.log_std.data = torch.as_tensor(args.first_noise * agent.space.high).log()
        curve = train(envs, normalised, agent, args)
    if args.save:
        weights = agent.actor.state_dict() | {"log_std": agent.log_std.data}
        scales = {"mean": normalised.of_obs.mean, "std": normalised.std}
        scales |= {"low": agent.space.low, "high": agent.space.high}
        np.savez_compressed(
            args.save,
            curve=curve,
            **{name: values.half() for name, values in weights.items()},
            **{name: values.astype(np.float32) for name, values in scales.items()},
        )

    @torch.no_grad()
    def best_action(batch: envserver.Batch) -> np.ndarray:
        return agent.for_env(agent.actor(ppo.as_input(normalised.observe(batch.obs))))

    scores = {}
    with envserver.connect() as client:
        for env in (args.env, f"gym:{args.env}") if args.compare else (args.env,):
            with client.open(env, args.compare or 16) as pool:
                scores[env] = envserver.evaluate(pool, best_action, 1, seed=args.seed + 1)
            print(f"{env}: {scores[env]}")
    return scores


if __name__ == "__main__":
    main(ppo.parse(Args))
