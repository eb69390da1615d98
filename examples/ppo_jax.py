"""PPO in one file and one compiled function, for several seeds at once. Needs only JAX.

    python examples/ppo_jax.py --env CartPole-v1 --num-seeds 4

It takes Box observations, and Discrete or Box actions. Every step is bootstrapped from `final_obs`,
which is where that step led even if the env has since started its next episode.
"""

import argparse
import dataclasses
import functools
import time

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import envserver
from envserver.adapters.jax import JaxEnv


@dataclasses.dataclass
class Args:
    env: str = "CartPole-v1"
    seed: int = 0
    num_seeds: int = 2
    total_steps: int = 500_000
    num_envs: int = 64
    num_steps: int = 64
    learning_rate: float = 2e-3
    gamma: float = 0.98
    gae_lambda: float = 0.9
    epochs: int = 4
    minibatches: int = 8
    clip: float = 0.2
    max_grad_norm: float = 0.5


def new_mlp(key, inputs: int, outputs: int, last_gain: float):
    shapes, gains = [(inputs, 64), (64, 64), (64, outputs)], [2**0.5, 2**0.5, last_gain]
    return [
        (jax.random.normal(each, shape) * gain / max(shape) ** 0.5, jnp.zeros(shape[1]))
        for each, shape, gain in zip(jax.random.split(key, 3), shapes, gains, strict=True)
    ]


def mlp(layers, obs):
    x = obs.reshape(len(obs), -1).astype(jnp.float32)
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def value(params, obs):
    return mlp(params["critic"], obs)[:, 0]


def sample(params, obs, key):
    out = mlp(params["actor"], obs)
    if "log_std" in params:
        return out + jnp.exp(params["log_std"]) * jax.random.normal(key, out.shape)
    return jax.random.categorical(key, out)


def log_prob(params, obs, action):
    out = mlp(params["actor"], obs)
    if "log_std" in params:
        return jax.scipy.stats.norm.logpdf(action, out, jnp.exp(params["log_std"])).sum(1)
    return (jax.nn.log_softmax(out) * jax.nn.one_hot(action, out.shape[1])).sum(1)


def for_env(space, action):
    if isinstance(space, gymnasium.spaces.Discrete):
        return action + space.start
    return action.reshape(-1, *space.shape).clip(space.low, space.high)


def collect(env: JaxEnv, args: Args, params, state, obs, key):
    """The next state and obs; and the rollout's obs, actions, log-probs, advantages and returns."""

    def step(carry, key):
        state, obs = carry
        action, now = sample(params, obs, key), value(params, obs)
        state, result = env.step(state, for_env(env.action_space, action))
        future = jnp.where(result.terminated, 0, value(params, result.final_obs))
        error = result.reward + args.gamma * future - now
        goes_on = ~(result.terminated | result.truncated)
        return (state, result.obs), (
            obs,
            action,
            log_prob(params, obs, action),
            now,
            error,
            goes_on,
        )

    def look_back(later, step):  # GAE, which stops at either kind of ending.
        advantage = step[0] + args.gamma * args.gae_lambda * step[1] * later
        return advantage, advantage

    carry, (*kept, values, errors, goes_on) = jax.lax.scan(
        step, (state, obs), jax.random.split(key, args.num_steps)
    )
    _, advantages = jax.lax.scan(look_back, 0 * errors[0], (errors, goes_on), reverse=True)
    return carry, [
        each.reshape(-1, *each.shape[2:]) for each in (*kept, advantages, advantages + values)
    ]


def loss(params, args: Args, obs, action, old_log_prob, advantage, returns):
    ratio = jnp.exp(log_prob(params, obs, action) - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - args.clip, 1 + args.clip) * advantage)
    return (0.5 * (value(params, obs) - returns) ** 2 - gain).mean()


def adam(learner, grads, rate, args: Args):
    """Each network's gradient is clipped by itself."""

    def clipped(grads):
        norm = jnp.sqrt(sum((each**2).sum() for each in jax.tree.leaves(grads)))
        return jax.tree.map(lambda g: g * jnp.minimum(1, args.max_grad_norm / norm), grads)

    params, mean, square, count = learner
    grads, count = {name: clipped(part) for name, part in grads.items()}, count + 1
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    square = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g**2, square, grads)
    rate *= jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    params = jax.tree.map(lambda p, m, s: p - rate * m / (jnp.sqrt(s) + 1e-5), params, mean, square)
    return params, mean, square, count


def train(env: JaxEnv, args: Args, key):
    """One seed's whole run, and its parameters at the end."""
    env_key, actor_key, critic_key, key = jax.random.split(key, 4)
    inputs, outputs = map(gymnasium.spaces.flatdim, (env.observation_space, env.action_space))
    params = {
        "actor": new_mlp(actor_key, inputs, outputs, 0.01),
        "critic": new_mlp(critic_key, inputs, 1, 1.0),
    }
    if isinstance(env.action_space, gymnasium.spaces.Box):
        params["log_std"] = jnp.zeros(outputs)
    size = args.num_envs * args.num_steps
    updates = args.total_steps // size

    def update(carry, number):
        learner, state, obs = carry
        act_key, *epoch_keys = jax.random.split(jax.random.fold_in(key, number), 1 + args.epochs)
        (state, obs), rollout = collect(env, args, learner[0], state, obs, act_key)

        def learn(learner, rows):
            grads = jax.grad(loss)(learner[0], args, *(each[rows] for each in rollout))
            return adam(learner, grads, args.learning_rate * (1 - number / updates), args), None

        order = jax.vmap(lambda key: jax.random.permutation(key, size))(jnp.stack(epoch_keys))
        learner, _ = jax.lax.scan(learn, learner, order.reshape(args.epochs * args.minibatches, -1))
        return (learner, state, obs), None

    zeros, (state, first) = jax.tree.map(jnp.zeros_like, params), env.reset(env_key)
    start = (params, zeros, zeros, 0.0), state, first.obs
    return jax.lax.scan(update, start, jnp.arange(updates))[0][0][0]


def main(args: Args) -> np.ndarray:
    """Each seed's mean return, over the last episode of each of its envs."""
    with envserver.connect() as client:
        pool = client.open(args.env, args.num_seeds * args.num_envs, copy=False)
        if not isinstance(pool.observation_space, gymnasium.spaces.Box) or not isinstance(
            pool.action_space, gymnasium.spaces.Discrete | gymnasium.spaces.Box
        ):
            raise SystemExit("this example needs Box observations, and Discrete or Box actions")
        env, start = JaxEnv(pool, args.num_seeds, float32=True), time.monotonic()
        keys = jax.random.split(jax.random.key(args.seed), args.num_seeds)
        jax.block_until_ready(jax.jit(jax.vmap(functools.partial(train, env, args)))(keys))
        returns = np.nanmean(pool.last_episodes().returns.reshape(args.num_seeds, -1), axis=1)
    print(f"{time.monotonic() - start:.0f} s; each seed's return: {returns.round(1)}")
    return returns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="PPO in JAX on envserver")
    for field in dataclasses.fields(Args):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default, help="%(default)s")
    main(Args(**vars(parser.parse_args())))
