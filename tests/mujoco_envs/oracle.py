"""States worth stepping from, and how far one step from each is from Gymnasium's."""

import warnings
from collections import defaultdict

import gymnasium as gym
import mujoco
import numpy as np

from benchmarks.policies import trained_policy

V5 = [
    "HalfCheetah-v5",
    "Hopper-v5",
    "Walker2d-v5",
    "Ant-v5",
    "Humanoid-v5",
    "HumanoidStandup-v5",
    "Swimmer-v5",
    "Reacher-v5",
    "InvertedPendulum-v5",
    "InvertedDoublePendulum-v5",
]
V4 = [name.replace("v5", "v4") for name in V5[:5]]
IDS = V5 + V4

mujoco.set_mju_user_warning(lambda text: None)  # It would write a log file.


def converge(env):
    option = env.model.opt
    option.solver, option.tolerance, option.iterations = mujoco.mjtSolver.mjSOL_NEWTON, 1e-15, 100


def gymnasium_env(name, converged=True, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That v4 is out of date.
        env = gym.make(name, **options).unwrapped
    if converged:
        converge(env)
    env.reset(seed=0)
    return env


def random_actions(pool, rng, reach=1.0):
    space = pool.action_space
    actions = rng.uniform(space.low, space.high, (pool.num_envs, *space.shape))
    return (reach * actions).astype(np.float32)


def visited(client, name, count, steps, seed=0):
    """`count` states, and the action taken in each, from runs of so many steps.

    A third of the envs act at random, a third hold actions at or past their bounds, and a third
    follow a trained policy. Half of each carry on after an ending, so they fall and hit limits.
    """
    rng, policy = np.random.default_rng(seed), trained_policy(name)
    envs = 6 * -(-count // (6 * min(steps, 200)))
    held, kind, ending = 0, np.arange(envs) % 3, np.arange(envs) % 2 == 0
    states, actions = [], []
    with client.open(name.replace("v4", "v5"), envs, workers=0, autoreset="disabled") as pool:
        batch = pool.reset(seed=seed)
        for _ in range(steps):
            fresh = np.sign(random_actions(pool, rng)) * pool.action_space.high * 1.2
            held = np.where(rng.random(fresh.shape) < 0.15, fresh, held)
            choices = [random_actions(pool, rng), held, policy(batch.obs)]
            states.append(pool.get("state"))
            actions.append(np.choose(kind[:, None], choices).astype(np.float32))
            batch = pool.step(actions[-1])
            if (over := batch.terminated | batch.truncated).any():
                reached, resumed = pool.get("state"), (batch.terminated & ~ending)[:, None]
                pool.reset(where=over)
                pool.put("state", np.where(resumed, reached, pool.get("state")))
                batch = pool.reset(where=np.zeros(envs, bool))
    chosen = rng.choice(envs * steps, count, replace=False)
    return np.concatenate(states)[chosen], np.concatenate(actions)[chosen]


def place(env, state):
    mujoco.mj_resetData(env.model, env.data)
    env.set_state(state[: env.model.nq], state[env.model.nq :])


def step_errors(pool, env, states, *actions):
    """By field, each state's largest error in the last of the steps. The ending is a field.

    The pool's autoreset must be "next_step". States whose episode ends earlier are left out.
    """
    errors = defaultdict(list)
    for first in range(0, len(states), pool.num_envs):
        rows = np.arange(first, first + pool.num_envs) % len(states)
        pool.reset()
        pool.put("state", states[rows])
        batch = [pool.step(each[rows]) for each in actions][-1]
        kept, expected = [], defaultdict(list)
        for i, row in enumerate(rows[: len(states) - first]):
            place(env, states[row])
            *earlier, (obs, reward, terminated, _, info) = (env.step(a[row]) for a in actions)
            if not any(step[2] for step in earlier):
                kept.append(i)
                for key, value in (
                    info | {"obs": obs, "reward": reward, "ending": terminated}
                ).items():
                    expected[key].append(value)
        ending = batch.terminated + 2.0 * batch.truncated
        ours = batch.info | {"obs": batch.obs, "reward": batch.exact_reward, "ending": ending}
        for key, values in expected.items():
            errors[key].extend(np.abs(ours[key][kept] - values).reshape(len(kept), -1).max(axis=1))
    return {field: np.array(values) for field, values in errors.items()}


def largest(errors):
    """Each state's largest error in any field. A NaN stays one."""
    return np.max(list(errors.values()), axis=0)
