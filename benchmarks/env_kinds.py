"""Other kinds of env, beside their usual runners: `python -m benchmarks.env_kinds [CASE...]`.

Every contender gets all of the cores, and envserver runs with its default workers.

- EnvPool's envs: EnvPool at the best of its synchronous and asynchronous modes, and a pool at the
  better of two buffers and first-ready batches. Autoreset is next-step, which is EnvPool's. Go gets
  a random legal move from its mask on both sides.
- PettingZoo: SuperSuit's vector env with a process for each core. Steps are agents'.
- MiniGrid and text: the same Gymnasium env through the same interface.

Where the env's own Python takes most of a step, a bare loop over the envs on each core shows the
most that any runner could get.
"""

import contextlib
import itertools
import os
import string
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import envserver
from benchmarks.bare_envs import bare_loops
from benchmarks.harness import Measure, Report, chosen_cases, random_actions, timed

CORES = len(os.sched_getaffinity(0))
_ROUNDS = {"rounds": 5, "seconds": 0.3}
_BARE = "a bare loop on each core"

Choose = Callable[[Any], Any]  # From a batch's masks, if it has any, to its actions.


def _chooser(choices: int, count: int) -> Choose:
    actions, rng = random_actions(choices, count, np.int32), np.random.default_rng(0)
    return lambda mask: next(actions) if mask is None else envserver.sample_legal(mask, rng=rng)[0]


@contextlib.contextmanager
def _envpool(name: str, num_envs: int, batch_size: int, threads: int) -> Iterator[Measure]:
    import envpool

    sizes = {"num_envs": num_envs, "batch_size": batch_size, "num_threads": threads}
    with contextlib.closing(envpool.make_gymnasium(name, **sizes)) as envs:
        choose = _chooser(envs.action_space.n, batch_size)

        def step_ready_envs() -> None:
            info = envs.recv()[-1]
            envs.send(choose(info.get("legal_action_mask")), info["env_id"])

        envs.async_reset()
        yield timed(step_ready_envs, batch_size)


@contextlib.contextmanager
def _pool(client: envserver.Client, name: str, num_envs: int, **halves: int) -> Iterator[Measure]:
    with client.open(name, num_envs, autoreset="next_step", copy=False, **halves) as pool:
        choose = _chooser(pool.action_space.n, num_envs // 2)

        def step_ready_envs() -> None:
            batch = pool.recv()
            pool.send(batch.buffer, choose(batch.mask))

        pool.async_reset(seed=0)
        yield timed(step_ready_envs, num_envs // 2)


def beside_envpool(report: Report, name: str, num_envs: int, target: float) -> None:
    warnings.filterwarnings("ignore", ".*precision lowered")  # Of the bounds of its Box.
    with envserver.connect() as client, contextlib.ExitStack() as stack:
        theirs = {
            f"EnvPool, batches of {num_envs // parts}, threads={threads}": stack.enter_context(
                _envpool(name, num_envs, num_envs // parts, threads)
            )
            for parts, threads in itertools.product((1, 2), sorted({1, CORES}))
        }
        ours = {
            f"envserver, {setting}={value}": stack.enter_context(
                _pool(client, f"envpool:{name}", num_envs, **{setting: value})
            )
            for setting, value in (("buffers", 2), ("batch_size", num_envs // 2))
        }
        section = f"envpool:{name}, {num_envs} envs"
        report.compare(section, theirs | ours, rounds=5, seconds=0.2)
    report.row(target=target)


def _stepping(runners: dict[str, Any], actions: Iterator[Any]) -> dict[str, Measure]:
    for envs in runners.values():
        envs.reset(seed=0)
    return {
        name: timed(lambda envs=envs: envs.step(next(actions)), envs.num_envs)
        for name, envs in runners.items()
    }


def _compare_python(
    report: Report, section: str, contenders: dict[str, Measure], make: Any, num_envs: int
) -> None:
    """The first contender is the peer."""
    peer = next(iter(contenders))
    if make not in _COSTLY:
        report.compare(section, contenders, **_ROUNDS)
        report.row(target=2)
        return
    with bare_loops(f"benchmarks.env_kinds:{make.__name__}", num_envs) as bare:
        report.compare(section, contenders | {_BARE: bare}, **_ROUNDS)
    report.row(peers=peer, target=2)
    report.row(f"{section}, beside its bound", peers=_BARE)


class Relay(ParallelEnv):
    """Three agents whose steps cost next to nothing, so that the runner is what gets timed."""

    metadata = {"name": "relay"}  # noqa: RUF012
    render_mode = None
    possible_agents = ["a", "b", "c"]  # noqa: RUF012
    _spaces = spaces.Box(0, 1, (18,), np.float32), spaces.Discrete(5)

    def observation_space(self, agent: str) -> Any:
        return self._spaces[0]

    def action_space(self, agent: str) -> Any:
        return self._spaces[1]

    def reset(self, seed: Any = None, options: Any = None) -> Any:
        self.agents, self.left = self.possible_agents[:], 25
        return dict.fromkeys(self.agents, np.zeros(18, np.float32)), {a: {} for a in self.agents}

    def step(self, actions: Any) -> Any:
        self.left -= 1
        self.agents = self.agents if self.left else []
        values = np.zeros(18, np.float32), 1.0, False, not self.left
        return *(dict.fromkeys(actions, each) for each in values), {a: {} for a in actions}


def simple_spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def beside_supersuit(report: Report, make: Callable[[], Any], num_envs: int = 64) -> None:
    import supersuit

    one = supersuit.pettingzoo_env_to_vec_env_v1(make())
    theirs = supersuit.concat_vec_envs_v1(one, num_envs, max(CORES, 2), base_class="gymnasium")
    rows, actions = theirs.num_envs, random_actions(5, theirs.num_envs)
    with contextlib.closing(theirs), envserver.connect() as client:
        pool = client.open(make, rows)
        contenders = _stepping({"SuperSuit": theirs, "envserver": pool}, actions)
        section = f"PettingZoo {make.__name__}, {num_envs} envs"
        _compare_python(report, section, contenders, make, num_envs)


class Echo(gymnasium.Env):
    """It repeats the last few things that it was told."""

    observation_space = spaces.Text(1000, charset=string.printable)
    action_space = spaces.Text(100, charset=string.printable)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.heard = ["Say something."]
        return self.heard[0], {}

    def step(self, action: str) -> Any:
        self.heard.append(action)
        return "\n".join(self.heard[-5:]), 0.0, len(self.heard) > 20, False, {}


def minigrid() -> Any:
    return gymnasium.make("minigrid:MiniGrid-DoorKey-8x8-v0", disable_env_checker=True)


def beside_async(report: Report, make: Callable[[], Any], num_envs: int = 16) -> None:
    """AsyncVectorEnv sends these observations through its pipes."""
    theirs = gymnasium.vector.AsyncVectorEnv([make] * num_envs, shared_memory=False, copy=False)
    with contextlib.closing(theirs), envserver.make_vec(make, num_envs) as ours:
        actions = itertools.cycle([theirs.action_space.sample() for _ in range(101)])
        contenders = _stepping({"AsyncVectorEnv": theirs, "envserver": ours}, actions)
        section = f"{make.__name__}, {num_envs} envs"
        _compare_python(report, section, contenders, make, num_envs)


def _case(compare: Callable[..., None], *arguments: Any) -> Callable[[Report], None]:
    return lambda report: compare(report, *arguments)


_COSTLY = (minigrid, simple_spread)
CASES = {
    "minigrid": _case(beside_async, minigrid),
    "text": _case(beside_async, Echo),
    "simple_spread": _case(beside_supersuit, simple_spread),
    "relay": _case(beside_supersuit, Relay),
    "envpool-lander": _case(beside_envpool, "LunarLander-v3", 256, 0.95),
    "envpool-minigrid": _case(beside_envpool, "MiniGrid-DoorKey-8x8-v0", 1024, 1.3),
    "envpool-go": _case(beside_envpool, "Go9x9-v1", 256, 0.95),
    "envpool-procgen": _case(beside_envpool, "CoinrunEasy-v0", 64, 0.95),
}


def main() -> None:
    """Run the named cases, or all. Only a whole run replaces build/benchmarks/env_kinds.json."""
    names = chosen_cases("env_kinds", CASES)
    report = Report("env_kinds", *names)
    for name in names or CASES:
        CASES[name](report)
    report.finish()


if __name__ == "__main__":
    main()
