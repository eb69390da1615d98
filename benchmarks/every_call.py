"""The calls that no other benchmark times: `python -m benchmarks.every_call [ENV...] [CALL...]`.

Each goes through `make_vec`, locally and over encrypted loopback, beside the same call of every
peer that has it. Peers step in next-step mode, which all have. None can save or draw a whole vector
env of these, so there one Gymnasium env does it once for each of ours. Catch has no peer: its
baseline is a NumPy copy of the arrays that the call returns.
"""

import contextlib
import functools
import itertools
import pickle
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ale_py
import gymnasium
import numpy as np

import envserver
from benchmarks.atari import resident_bytes
from benchmarks.harness import OURS, Measure, Report, chosen_cases, random_actions, rate
from benchmarks.serving import remote_server

Call = Callable[[], object]
Calls = dict[str, Call]
LOCAL, REMOTE, IN_PROCESS = f"{OURS}, local", f"{OURS}, remote", f"{OURS}, workers=0"
COPY = "a NumPy copy"

# Each is source text, so that a fresh process can run it too.
OPENERS = {
    LOCAL: "import envserver; envs = envserver.make_vec(ours, count)",
    IN_PROCESS: "import envserver; envs = envserver.make_vec(ours, count, workers=0)",
    "Gymnasium": "import gymnasium; envs = gymnasium.make_vec(name, count)",
    "AsyncVectorEnv": "import gymnasium; envs = gymnasium.make_vec(name, count, 'async')",
    "ale-py": "import gymnasium, ale_py; envs = gymnasium.make_vec(name, count)",
    "EnvPool": "import envpool; envs = envpool.make_gymnasium(name.split('/')[-1], num_envs=count)",
}
_MOST_PROCESSES, _MOST_PICTURES = 8, 10


@dataclass(frozen=True)
class Env:
    """`sizes` are a small and a large one, and `usual` is the one that is multiplied by ten."""

    ours: str
    sizes: tuple[int, int]
    usual: int
    peers: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.ours.removeprefix("gym:")

    def peers_at(self, count: int) -> list[str]:
        return [each for each in self.peers if each != "AsyncVectorEnv" or count <= _MOST_PROCESSES]

    def has(self, call: str, count: int) -> bool:
        """The others would take long, and add nothing."""
        if call == "first_open":
            return (call, self.ours, count) in ROWS
        return call in CALLS and (call != "render" or count <= _MOST_PICTURES)

    def source(self, opener: str, count: int) -> str:
        return f"ours, name, count = {self.ours!r}, {self.name!r}, {count}; {OPENERS[opener]}"

    def open(self, opener: str, count: int) -> Any:
        exec(self.source(opener, count), made := dict[str, Any]())
        return made["envs"]


ENVS = {
    "classic": Env("CartPole-v1", (3, 5000), 50_000, ("Gymnasium", "EnvPool")),
    "image": Env("Catch-v0", (3, 700), 700, ()),
    "atari": Env("ALE/Breakout-v5", (2, 10), 64, ("ale-py", "EnvPool")),
    "mujoco": Env("Walker2d-v5", (3, 100), 1000, ("Gymnasium", "EnvPool")),
    "python": Env("gym:FrozenLake8x8-v1", (3, 100), 100, ("Gymnasium", "AsyncVectorEnv")),
}

CALLS = (
    "first_open", "open", "step", "reset", "seeded_reset", "partial_reset", "snapshot", "render",
    "evaluate",
)  # fmt: skip

# The published cases. They have each call in which a peer is ahead, where it is furthest ahead.
ROWS = {
    ("first_open", "CartPole-v1", 3),
    ("open", "CartPole-v1", 3),
    ("open", "Walker2d-v5", 100),
    ("open", "ALE/Breakout-v5", 10),
    ("step", "Catch-v0", 700),
    ("reset", "CartPole-v1", 3),
    ("seeded_reset", "CartPole-v1", 5000),
    ("seeded_reset", "gym:FrozenLake8x8-v1", 3),
    ("partial_reset", "gym:FrozenLake8x8-v1", 3),
    ("snapshot", "ALE/Breakout-v5", 10),
    ("snapshot", "gym:FrozenLake8x8-v1", 3),
    ("render", "ALE/Breakout-v5", 2),
    ("render", "gym:FrozenLake8x8-v1", 3),
    ("step", "gym:FrozenLake8x8-v1", 3),
}


def actions_of(envs: Any) -> Iterator[Any]:
    """In the dtype that it wants."""
    space, count = envs.single_action_space, envs.num_envs
    if isinstance(space, gymnasium.spaces.Discrete):
        return random_actions(int(space.n), count, np.int32 if is_envpool(envs) else np.int64)
    tape = np.random.default_rng(0).uniform(space.low, space.high, (count + 997, *space.shape))
    tape = tape.astype(space.dtype)
    return (tape[first : first + count] for first in itertools.cycle(range(997)))


def is_envpool(envs: Any) -> bool:
    return hasattr(envs, "all_env_ids")


class Contest:
    """One env at one size. Each method gives the contenders of one call."""

    def __init__(self, env: Env, count: int, server: tuple[str, str]) -> None:
        self.env, self.count, self.server = env, count, server
        self.stack = contextlib.ExitStack()

    def ours(self, **settings: Any) -> Any:
        return self.started(envserver.make_vec(self.env.ours, self.count, **settings))

    def started(self, envs: Any) -> Any:
        self.stack.callback(envs.close)
        envs.reset()
        return envs

    @functools.cached_property
    def both(self) -> dict[str, Any]:
        drawn = {"render_mode": "rgb_array"}
        address, key = self.server
        return {LOCAL: self.ours(**drawn), REMOTE: self.ours(**drawn, address=address, key=key)}

    @functools.cached_property
    def everyone(self) -> dict[str, Any]:
        peers = self.env.peers_at(self.count)
        return self.both | {each: self.started(self.env.open(each, self.count)) for each in peers}

    @functools.cached_property
    def single(self) -> Any:
        return self.started(gymnasium.make(self.env.name, render_mode="rgb_array"))

    def copy_unless_peers(self) -> Calls:
        return {} if self.env.peers else {COPY: self.both[LOCAL].reset()[0].copy}

    def for_each_env(self, call: Call) -> Calls:
        return {"one Gymnasium env": lambda: [call() for _ in range(self.count)]}

    def open(self) -> Calls:
        """With a reset and a close. `make_vec` starts a server, unless it is given one."""

        def cycle(opener: Callable[[], Any]) -> None:
            with contextlib.closing(opener()) as envs:
                envs.reset()

        address, key = self.server
        openers = {
            name: functools.partial(self.env.open, name, self.count)
            for name in (LOCAL, IN_PROCESS, *self.env.peers_at(self.count))
        }
        openers[REMOTE] = lambda: envserver.make_vec(
            self.env.ours, self.count, address=address, key=key
        )
        return {name: functools.partial(cycle, each) for name, each in openers.items()}

    def first_open(self) -> Calls:
        """A whole program: Python's start, the imports, open, reset and close."""

        def run(opener: str) -> None:
            program = f"{self.env.source(opener, self.count)}; envs.reset(); envs.close()"
            subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)

        return {name: functools.partial(run, name) for name in (LOCAL, IN_PROCESS, *self.env.peers)}

    def step(self) -> Calls:
        """Infos come with each step, in all but CartPole and Catch."""
        others = {
            "envserver, same-step": self.ours(autoreset_mode="same_step"),
            "envserver, copy=False": self.ours(copy=False),
        }
        calls = {name: stepper(envs) for name, envs in (self.everyone | others).items()}
        disabled = self.ours(autoreset_mode="disabled")
        step = stepper(disabled)

        def step_and_reset() -> None:
            _, _, terminated, truncated, _ = step()
            if (over := terminated | truncated).any():
                disabled.reset(options={"reset_mask": over})

        return calls | {"envserver, autoreset disabled": step_and_reset} | self.copy_unless_peers()

    def reset(self) -> Calls:
        return {name: envs.reset for name, envs in self.everyone.items()} | self.copy_unless_peers()

    def seeded_reset(self) -> Calls:
        """EnvPool takes a seed only as it opens."""
        return {
            name: functools.partial(envs.reset, seed=7)
            for name, envs in self.everyone.items()
            if not is_envpool(envs)
        } | self.copy_unless_peers()

    def partial_reset(self) -> Calls:
        """Of one env in ten. Gymnasium's NumPy CartPole has none."""
        mask = np.arange(self.count) % 10 == 0
        ids = np.flatnonzero(mask).astype(np.int32)

        def reset(envs: Any) -> object:
            return envs.reset(ids) if is_envpool(envs) else envs.reset(options={"reset_mask": mask})

        return {
            name: functools.partial(reset, envs)
            for name, envs in self.everyone.items()
            if type(envs).__name__ != "CartPoleVectorEnv"
        } | self.copy_unless_peers()

    def snapshot(self) -> Calls:
        """To bytes and back. A shared server takes no pickles, which a Python env's are."""
        pools = {name: envs.pool for name, envs in self.both.items()}
        calls: Calls = {
            name: lambda pool=pool: pool.restore(pool.snapshot())  # type: ignore[misc]
            for name, pool in pools.items()
            if pool.plan.spec.states != "none"
        }
        if not self.env.peers:
            return calls | self.copy_unless_peers()
        return calls | self.for_each_env(functools.partial(save_and_load, self.single))

    def render(self) -> Calls:
        """Of every env. MuJoCo's own renderer needs OpenGL, so that too gets the NumPy copy."""
        calls = {name: envs.render for name, envs in self.both.items()}
        if not self.env.peers or hasattr(self.single.unwrapped, "model"):
            return calls | {COPY: np.stack(calls[LOCAL]()).copy}
        return calls | self.for_each_env(self.single.render)

    def evaluate(self) -> Calls:
        """A peer gets a plain loop that adds up each env's first episode."""

        def by_hand(envs: Any, actions: Iterator[Any]) -> None:
            envs.reset()
            returns, playing = np.zeros(self.count), np.ones(self.count, bool)
            while playing.any():
                _, reward, terminated, truncated, _ = envs.step(next(actions))
                returns += reward * playing
                playing &= ~(terminated | truncated)

        def by_call(envs: Any, actions: Iterator[Any]) -> None:
            envserver.evaluate(envs.pool, lambda batch: next(actions), 1, progress=False)

        loops = {} if self.env.peers else {"a plain loop": self.both[LOCAL]}
        return {
            name: functools.partial(by_call if OURS in name else by_hand, envs, actions_of(envs))
            for name, envs in (self.everyone | loops).items()
        }


def stepper(envs: Any) -> Callable[[], Any]:
    """Like a trainer, it holds each step's results until it has the next."""
    actions, held = actions_of(envs), None

    def step() -> Any:
        nonlocal held
        held = envs.step(next(actions))
        return held

    return step


def save_and_load(env: Any) -> None:
    """ALE's and MuJoCo's envs pickle without their states."""

    def through_bytes(value: Any) -> Any:
        return pickle.loads(pickle.dumps(value))

    bare = env.unwrapped
    if hasattr(bare, "ale"):
        bare.restore_state(through_bytes(bare.clone_state(include_rng=True)))
    elif hasattr(bare, "model"):
        bare.set_state(*through_bytes((bare.data.qpos, bare.data.qvel, bare.np_random))[:2])
    else:
        through_bytes(env)


def microseconds(call: Call) -> Measure:
    return lambda seconds: 1e6 / rate(call, 1, seconds)


def contest(report: Report, env: Env, count: int, calls: list[str], server: Any) -> None:
    contenders = Contest(env, count, server)
    with contenders.stack:
        for call in calls:
            section = f"{call.replace('_', ' ')}, {count:,} x {env.ours}"
            measures = {n: microseconds(each) for n, each in getattr(contenders, call)().items()}
            times = report.compare(section, measures, rounds=3, seconds=0.03, unit="us")
            if (call, env.ours, count) in ROWS:
                report.row(ours=LOCAL)
            peers = [
                taken
                for name, taken in times.items()
                if env.peers and OURS not in name and name != COPY
            ]
            for name in times if peers else ():
                if OURS in name and name not in (REMOTE, IN_PROCESS):
                    claim = f"{section}{name.removeprefix(LOCAL).removeprefix(OURS)}"
                    report.at_least(claim, min(peers) / times[name], 1)


def costs(env: Env, count: int) -> dict[str, float]:
    """Microseconds, or bytes, for each env."""
    before, start = resident_bytes(), time.perf_counter()
    with envserver.make_vec(env.ours, count) as envs:
        envs.reset()
        found = {"open": 1e6 * (time.perf_counter() - start)}
        step = stepper(envs)
        for _ in range(40):  # Memory is slow when it is first written.
            step()
        found["step"] = float(np.median([microseconds(step)(0.1) for _ in range(3)]))
        found["memory"] = resident_bytes() - before
        found["reset"] = microseconds(envs.reset)(0.1)
        found["snapshot"] = microseconds(lambda: envs.pool.restore(envs.pool.snapshot()))(0.1)
    return {name: cost / count for name, cost in found.items()}


def tenfold(report: Report, env: Env) -> None:
    """In proportion is 1x. A pool that outgrows a cache pays more for each byte, so 2x passes."""
    usual, large = costs(env, env.usual), costs(env, 10 * env.usual)
    for name in usual:
        section, unit = f"{name} for each env, {env.ours}", "bytes" if name == "memory" else "us"
        report.record(section, f"{env.usual:,} envs", usual[name], unit=unit)
        report.record(section, f"{10 * env.usual:,} envs", large[name], unit=unit)
        report.under(f"{section}, ten times the envs", large[name] / usual[name], 2)


def main() -> None:
    """Run the named calls of the named envs. Naming none of either kind means all."""
    names = chosen_cases("every_call", [*ENVS, *CALLS, "tenfold"])
    calls = [each for each in (*CALLS, "tenfold") if each in names] or [*CALLS, "tenfold"]
    warnings.filterwarnings("ignore", ".*precision lowered")  # Of the bounds of EnvPool's Box.
    gymnasium.register_envs(ale_py)
    report = Report("every_call", *names)
    with remote_server(encrypted=True) as server:
        for env in [ENVS[each] for each in names if each in ENVS] or ENVS.values():
            for count in env.sizes:
                chosen = [call for call in calls if env.has(call, count)]
                contest(report, env, count, chosen, server)
            if "tenfold" in calls:
                tenfold(report, env)
    report.finish()


if __name__ == "__main__":
    main()
