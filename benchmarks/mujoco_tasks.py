"""The MuJoCo tasks beside EnvPool's: `python -m benchmarks.mujoco_tasks [TASK...] [ENVS...]`.

envserver is stepped through `make_vec`, under its defaults. A ratio is to the best of EnvPool's
modes. Only the calls to the envs are timed, not the choice of actions, which favours EnvPool's
asynchronous mode: its threads work on meanwhile.

Every contender starts from a reset and plays the trained policy, and then random actions. Each is
timed after the same number of steps with that policy: 100, or 20 at 1,024 envs, where more would
keep EnvPool busy for minutes. envserver, being faster, gets further into its episodes while timed.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The policy's idle threads would spin on the envs' cores.

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

import envpool
import numpy as np

import envserver
from benchmarks.harness import Measure, Report, Row, chosen_cases, counted, geometric_mean, lowest
from benchmarks.policies import trained_policy

Policy = Callable[[np.ndarray], np.ndarray]

TARGETS = {
    "HalfCheetah": 10,
    "Hopper": 10,
    "Walker2d": 10,
    "Ant": 8,
    "Humanoid": 5,
    "HumanoidStandup": 5,
    "Swimmer": 5,
    "Reacher": 5,
    "InvertedPendulum": 5,
    "InvertedDoublePendulum": 5,
}
SMALL_TARGET = 2
SMALL, LARGE = (1, 8), (64, 1024)
HEADLINE_ENVS = 64
USUAL = ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid")  # Those that papers report.
TRAINED, RANDOM = "trained policy", "random actions"


class Player:
    """Envs that are stepped `len(obs)` at a time."""

    def __init__(self, step: Callable[[np.ndarray], np.ndarray], obs: np.ndarray, envs: int):
        self._step, self._obs, self._envs = step, obs, envs

    def play(self, policy: Policy, seconds: float, steps: float = np.inf) -> float:
        """Until that time has been spent in the envs, or each has had so many steps."""
        done, spent = 0, 0.0
        while done < self._envs or (spent < seconds and done < steps * self._envs):
            actions = policy(self._obs)
            start = time.perf_counter()
            self._obs = self._step(actions)
            spent += time.perf_counter() - start
            done += len(actions)
        return done / spent

    def measure(self, policy: Policy) -> Measure:
        def rate(seconds: float) -> float:
            if len(self._obs) < self._envs:
                self.play(policy, 0)  # Not timed: it collects what was stepped between the turns.
            return self.play(policy, seconds, 2000)

        return rate


@contextlib.contextmanager
def envpool_player(env_id: str, envs: int, batch: int, threads: int) -> Iterator[Player]:
    warnings.filterwarnings("ignore", ".*precision lowered")  # Of the bounds of its Box.
    pool = envpool.make_gymnasium(env_id, num_envs=envs, batch_size=batch, num_threads=threads)
    with contextlib.closing(pool):
        pool.async_reset()
        obs, *_, info = pool.recv()

        def step(actions: np.ndarray) -> np.ndarray:
            nonlocal info
            pool.send(actions, info["env_id"])
            obs, *_, info = pool.recv()
            return obs

        yield Player(step, obs, envs)


def envpool_modes(envs: int) -> dict[str, tuple[int, int]]:
    """Batch sizes and threads. Fewer threads than cores can be best only for a few envs."""
    cores = len(os.sched_getaffinity(0))
    batches = {envs, max(envs // 2, 1), *([envs // 4] if envs == 64 else [])}
    counts = {min(cores, envs), *([1] if envs in SMALL else [])}
    return {
        f"EnvPool, batch_size={batch}, threads={threads}": (batch, threads)
        for batch in sorted(batches, reverse=True)
        for threads in sorted(counts)
    }


def compare(report: Report, task: str, envs: int) -> dict[str, Row]:
    """A row for each way of choosing the actions."""
    env_id, rng, rows = f"{task}-v5", np.random.default_rng(0), {}
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(envserver.make_vec(env_id, envs))
        players = {
            name: stack.enter_context(envpool_player(env_id, envs, *mode))
            for name, mode in envpool_modes(envs).items()
        }
        players["envserver"] = Player(lambda x: ours.step(x)[0], ours.reset(seed=0)[0], envs)
        high = ours.single_action_space.high

        def at_random(obs: np.ndarray) -> np.ndarray:
            return high * (2 * rng.random((len(obs), len(high)), np.float32) - 1)

        policies = {TRAINED: trained_policy(env_id)} if envs in LARGE else {}
        for label, policy in (policies | {RANDOM: at_random}).items():
            for player in players.values():
                player.play(policy, np.inf, 20 if envs == 1024 else 100)
            contenders = {name: player.measure(policy) for name, player in players.items()}
            rounds, seconds = (5, 0.1) if envs == HEADLINE_ENVS else (3, 0.05)
            case = f"{task}, {counted(envs)}, {label}"
            report.compare(case, contenders, rounds=rounds, seconds=seconds)
            rows[label] = report.versus(target=TARGETS[task] if envs in LARGE else SMALL_TARGET)
    return rows


def main() -> None:
    """The table has the trained policy, but random actions at the small sizes."""
    chosen = chosen_cases("mujoco_tasks", [*TARGETS, *map(str, SMALL + LARGE)])
    report, every_row = Report("mujoco_tasks", *chosen), []
    tasks = [name for name in chosen if name in TARGETS] or list(TARGETS)
    for envs in [int(name) for name in chosen if name.isdigit()] or (HEADLINE_ENVS, *SMALL, 1024):
        played = [compare(report, task, envs) for task in tasks]
        every_row += [row for rows in played for row in rows.values()]
        shown = [rows[TRAINED if envs in LARGE else RANDOM] for rows in played]
        mean = geometric_mean(f"{counted(envs)}, mean of {len(tasks)} tasks", shown)
        if envs != HEADLINE_ENVS:
            report.publish(mean)
            continue
        report.publish(mean, headline=f"MuJoCo, {len(tasks)} tasks")
        for task, row in zip(tasks, shown, strict=True):
            if task in USUAL or row is lowest(shown):
                report.publish(row, case=task, headline=task)
    report.publish(worst := lowest(every_row), case=f"The lowest of all: {worst.case}")
    report.finish()


if __name__ == "__main__":
    main()
