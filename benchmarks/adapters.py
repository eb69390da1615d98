"""The trainers' adapters, beside the best peer: `python -m benchmarks.adapters [CASE...]`.

All step CartPole under random actions, with no policy. envserver runs under its defaults.
"""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import envpool
import gymnasium
import numpy as np

import envserver
from benchmarks import peers
from benchmarks.harness import Measure, Report, Row, chosen_cases, lowest, random_actions, timed
from benchmarks.peers import CARTPOLE

SIZES = (64, 4096)
_THREADS = sorted({1, len(os.sched_getaffinity(0))})
_SCAN_STEPS = 100


def compare(report: Report, section: str, contenders: dict[str, Measure], target: float) -> Row:
    """Each of ours beside the best of the others. It returns the lowest."""
    report.compare(section, contenders, seconds=0.1)
    return lowest(report.each_versus(target=target))


def make_envpool(stack: ExitStack, num_envs: int, threads: int) -> Any:
    envs = envpool.make_gymnasium(CARTPOLE, num_envs=num_envs, num_threads=threads)
    return stack.enter_context(closing(envs))


def jax_scan(report: Report, stack: ExitStack, num_envs: int) -> Row:
    import jax

    from envserver.adapters.jax import JaxEnv

    tape = jax.numpy.asarray(np.random.default_rng(0).integers(2, size=(_SCAN_STEPS, num_envs)))

    def scanned(step: Callable[[Any, Any], Any], state: Any) -> Measure:
        """`step` gives the next state, and the observations and rewards, which are kept."""
        scan = jax.jit(lambda state, tape: jax.lax.scan(step, state, tape))

        def run() -> None:
            nonlocal state
            state, _ = jax.block_until_ready(scan(state, tape))

        run()
        return timed(run, _SCAN_STEPS * num_envs)

    def keeping_two(step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def kept(state: Any, actions: Any) -> Any:
            state, results = step(state, actions)
            return state, results[:2]

        return kept

    env = JaxEnv(stack.enter_context(envserver.connect()).open(CARTPOLE, num_envs))
    contenders = {"envserver": scanned(keeping_two(env.step), env.reset(0)[0])}
    for threads in _THREADS:
        envs = make_envpool(stack, num_envs, threads)
        envs.reset()
        handle, _, _, step = envs.xla()
        contenders[f"EnvPool's XLA, threads={threads}"] = scanned(keeping_two(step), handle)
    return compare(report, f"JAX scan, {num_envs:,} envs", contenders, 2)


def sb3(report: Report, stack: ExitStack, num_envs: int) -> Row:
    from stable_baselines3.common import env_util

    from envserver.adapters.sb3 import make_vec_env

    def stepping(envs: Any) -> Measure:
        stack.enter_context(closing(envs)).reset()
        actions = random_actions(2, num_envs)
        return timed(lambda: envs.step(next(actions)), num_envs)

    contenders = {
        "envserver": stepping(make_vec_env(CARTPOLE, num_envs)),
        "DummyVecEnv": stepping(env_util.make_vec_env(CARTPOLE, num_envs)),
    }
    for threads in _THREADS:  # It has no VecEnv, and none could be faster than its own step.
        envs = make_envpool(stack, num_envs, threads)
        contenders[f"EnvPool with no VecEnv, threads={threads}"] = stack.enter_context(
            peers.vector_env(envs)
        )
    return compare(report, f"SB3, {num_envs:,} envs", contenders, 1)


def torchrl(report: Report, stack: ExitStack, num_envs: int) -> Row:
    """TorchRL's own wrapper of EnvPool is no peer here, since it needs the old Gym."""
    import torch
    from torchrl.envs import GymWrapper

    torch.set_num_threads(1)

    def stepping(env: Any) -> Measure:
        """What a collector does at each step, less its policy and its stacking."""
        data, actions = stack.enter_context(closing(env)).reset(), random_actions(2, num_envs)

        def step() -> None:
            nonlocal data
            _, data = env.step_and_maybe_reset(data.set("action", torch.tensor(next(actions))))

        return timed(step, num_envs)

    ours = envserver.make_vec(CARTPOLE, num_envs, autoreset_mode="disabled")
    theirs = gymnasium.make_vec(CARTPOLE, num_envs, "sync", {"autoreset_mode": "Disabled"})
    contenders = {
        "envserver": stepping(GymWrapper(ours, categorical_action_encoding=True)),
        "SyncVectorEnv": stepping(GymWrapper(theirs, categorical_action_encoding=True)),
    }
    return compare(report, f"TorchRL, {num_envs:,} envs", contenders, 1)


def autoreset(report: Report, stack: ExitStack, num_envs: int) -> Row:
    """The peers have next-step autoreset alone, which is the cheapest."""
    contenders = {
        f"envserver, {mode}": stack.enter_context(
            peers.vector_env(envserver.make_vec(CARTPOLE, num_envs, autoreset_mode=mode))
        )
        for mode in ("next_step", "same_step")
    }
    envs = stack.enter_context(envserver.make_vec(CARTPOLE, num_envs, autoreset_mode="disabled"))
    envs.reset(seed=0)
    actions = random_actions(2, num_envs)

    def step_and_reset() -> None:
        _, _, terminated, truncated, _ = envs.step(next(actions))
        if (over := terminated | truncated).any():
            envs.reset(options={"reset_mask": over})

    contenders["envserver, disabled"] = timed(step_and_reset, num_envs)
    contenders["Gymnasium's NumPy"] = stack.enter_context(peers.gymnasium_numpy(num_envs))
    for threads in _THREADS:
        theirs = peers.vector_env(make_envpool(stack, num_envs, threads))
        contenders[f"EnvPool, threads={threads}"] = stack.enter_context(theirs)
    return compare(report, f"make_vec, {num_envs:,} envs", contenders, 1)


CASES = {"jax": jax_scan, "sb3": sb3, "torchrl": torchrl, "autoreset": autoreset}


def main() -> None:
    """Run the named cases, or all. Only a whole run replaces build/benchmarks/adapters.json."""
    names = chosen_cases("adapters", CASES)
    warnings.filterwarnings("ignore", ".*precision lowered")  # Of the bounds of EnvPool's Box.
    warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
    report = Report("adapters", *names)
    for name in names or CASES:
        rows = []
        for num_envs in SIZES:
            with ExitStack() as stack:
                rows.append(CASES[name](report, stack, num_envs))
        report.publish(lowest(rows))
    report.finish()


if __name__ == "__main__":
    main()
