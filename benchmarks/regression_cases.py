"""What `benchmarks.regression` times. It runs under any version of envserver."""

import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import envserver
from benchmarks.child import answer_requests
from benchmarks.timing import Measure, random_actions, rate, timed

_stack = contextlib.ExitStack()


def double_buffered(
    env: str, size: int, remote: bool = False, n_step: int = 0, **settings: Any
) -> Measure:
    where = _stack.enter_context(_listening_server()) if remote else ()
    client = _stack.enter_context(envserver.connect(*where))
    replay = client.create_replay("timed", 1_000_000, n_step) if n_step else None
    pool = client.open(env, size, replay=replay, **settings)
    actions = random_actions(int(pool.action_space.n), size // 2)  # type: ignore[attr-defined]

    def step() -> None:
        batch = pool.recv()
        legal = next(actions) if batch.mask is None else envserver.sample_legal(batch.mask)[0]
        pool.send(batch.buffer, legal)

    def measure(seconds: float) -> float:
        pool.async_reset(seed=0)
        figure = rate(step, size // 2, seconds)
        pool.drain()
        return figure

    return measure


def vector(env: str, size: int) -> Measure:
    envs = _stack.enter_context(envserver.make_vec(env, size))
    actions = random_actions(int(envs.single_action_space.n), size)  # type: ignore[attr-defined]
    envs.reset(seed=0)
    return timed(lambda: envs.step(next(actions)), size)


def opening() -> Measure:
    client = _stack.enter_context(envserver.connect())
    return timed(lambda: client.open("CartPole-v1", 8192, workers=1).close())


@contextlib.contextmanager
def _listening_server() -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as home:
        command, state = [sys.executable, "-m", "envserver"], ["--state-dir", home]
        serve = [*command, "serve", *state, "--listen", "tcp://127.0.0.1:0"]
        with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
            try:
                line = next(each for each in server.stderr or () if "is serving" in each)
                key = subprocess.check_output([*command, "key", *state], text=True)
                yield re.findall(r"tcp://[\d.:]+", line)[0], key.strip()
            finally:
                server.terminate()


CASES: dict[str, Callable[[], Measure]] = {
    "cartpole": partial(double_buffered, "CartPole-v1", 8192),
    "cartpole-1M": partial(double_buffered, "CartPole-v1", 1_000_000),
    "acrobot": partial(double_buffered, "Acrobot-v1", 8192, workers=2),
    "connect-four": partial(double_buffered, "ConnectFour-v0", 4096),
    "recording": partial(double_buffered, "CartPole-v1", 8192, n_step=3),
    **{f"vector-{size}": partial(vector, "CartPole-v1", size) for size in (1, 256, 4096)},
    "python-cartpole": partial(vector, "gym:CartPole-v1", 16),
    "python-taxi": partial(vector, "gym:Taxi-v4", 64),
    "remote-cartpole": partial(double_buffered, "CartPole-v1", 8192, remote=True),
    "remote-catch": partial(double_buffered, "Catch-v0", 256, remote=True),
    "opening": opening,
}

if __name__ == "__main__":
    with _stack:
        measure = CASES[sys.argv[1]]()
        answer_requests(lambda seconds: measure(seconds))
