"""Rollouts beside torch loops: `python -m benchmarks.rollouts [CASE...]`.

A torch loop does what a rollout does: it runs a 64-64 actor and critic, draws actions with their
log-probabilities, steps, and keeps it all. Its checks are off, and a ratio is to its best mode.
Rollouts are timed with the same weights throughout, and again with new ones for each.

`ppo` takes about two minutes, runs only if it is named, and is saved apart. It times one learner
until the envs' latest returns average 3,000. Each side has the settings that were fastest for it,
of some 35 that were tried on other seeds. Seeds differ threefold, and a few runs never get there.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads would spin on the envs' cores.

import contextlib
import dataclasses
import itertools
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

import envpool
import numpy as np
import torch
from torch import nn

import envserver
from benchmarks.harness import OURS, ROOT, Measure, Report, chosen_cases, timed
from benchmarks.serving import remote_client

sys.path.insert(0, str(ROOT / "examples"))
import ppo
import ppo_rollouts

CORES = len(os.sched_getaffinity(0))
CARTPOLE, CHEETAH = "CartPole-v1", "HalfCheetah-v5"
STEPS = 128
ROUND_TRIP_S = 0.05
NEW_WEIGHTS = "with new weights for each rollout"
PPO_RETURN, PPO_SEEDS, PPO_MOST_STEPS = 3000, range(9), 600_000
PPO_ARGS = ppo_rollouts.Args(
    target=PPO_RETURN,
    num_envs=32,
    num_steps=32,
    minibatches=1,
    learning_rate=5e-3,
    clip=0.4,
    first_noise=0.3,
)
# Its envs take both cores, so EnvPool does best to wait for each update, and get more from a step.
PPO_EPOCHS = {OURS: 2, "EnvPool": 3}

Step = Callable[[np.ndarray], tuple[np.ndarray, ...]]  # To obs, reward, terminated and truncated.


class ActorCritic(nn.Module):
    def __init__(self, pool: envserver.Pool):
        super().__init__()
        spaces = pool.observation_space, pool.action_space
        self.agent = ppo.Agent(
            SimpleNamespace(single_observation_space=spaces[0], single_action_space=spaces[1])
        )

    def forward(self, obs: torch.Tensor) -> dict[str, torch.Tensor]:
        agent, obs = self.agent, obs.float()
        out = agent.actor(obs)
        head = {"logits": out} if agent.discrete else {"mean": out, "log_std": agent.log_std}
        return head | {"value": agent.value(obs)}


def torch_loop(net: ActorCritic, step: Step, obs: np.ndarray, threads: int = 1) -> Measure:
    kept: list[Any] = [None] * STEPS
    turns = itertools.cycle(range(STEPS))

    def act() -> None:
        nonlocal obs
        seen = torch.as_tensor(obs, dtype=torch.float32)
        policy = net.agent.policy(seen)
        action = policy.sample()
        obs, *outcome = step(action.numpy())
        kept[next(turns)] = seen, action, policy.log_prob(action), net.agent.value(seen), outcome

    measure = timed(act, len(obs))

    def on_threads(seconds: float) -> float:
        torch.set_num_threads(threads)
        with torch.inference_mode():
            return measure(seconds)

    return on_threads


def stepping(pool: envserver.Pool) -> tuple[Step, np.ndarray]:
    def step(actions: np.ndarray) -> tuple[np.ndarray, ...]:
        batch = pool.step(actions)
        return batch.obs, batch.reward, batch.terminated, batch.truncated

    return step, pool.reset(seed=0).obs


@contextlib.contextmanager
def on_envpool(envs: int, batch: int, seed: int = 0) -> Iterator[tuple[Step, np.ndarray]]:
    warnings.filterwarnings("ignore", ".*precision lowered")  # Of the bounds of its Box.
    pool = envpool.make_gymnasium(
        CHEETAH, num_envs=envs, batch_size=batch, num_threads=CORES, seed=seed * envs
    )
    with contextlib.closing(pool):
        pool.async_reset()
        obs, *_, info = pool.recv()

        def step(actions: np.ndarray) -> tuple[np.ndarray, ...]:
            nonlocal info
            pool.send(actions, info["env_id"])
            *results, info = pool.recv()
            return tuple(results)

        yield step, obs


def rolling(pool: envserver.Pool, net: ActorCritic, steps: int = STEPS) -> dict[str, Measure]:
    pool.set_policy(envserver.Policy.from_torch(net, pool.observation_space))
    pool.reset(seed=0)

    def with_new_weights() -> None:
        net.agent.critic[-1].bias.data += 1e-3
        pool.set_weights(net.state_dict())
        pool.rollout(steps)

    items = steps * pool.num_envs
    return {
        OURS: timed(lambda: pool.rollout(steps), items),
        NEW_WEIGHTS: timed(with_new_weights, items),
    }


def judge(report: Report, case: str, ours: dict, peers: dict, target: float, **how: Any) -> None:
    report.compare(case, ours | peers, **how)
    report.row(peers="torch loop", target=target)
    report.row(f"The same, {NEW_WEIGHTS}", ours=NEW_WEIGHTS, peers="torch loop")


def cartpole(report: Report) -> None:
    for envs, target in ((64, 10), (1024, 4)):
        with envserver.connect() as client:
            pool = client.open(CARTPOLE, envs, workers=CORES, buffers=1)
            net, peers = ActorCritic(pool), {}
            for workers, threads in itertools.product((0, 1), sorted({1, CORES})):
                loop = stepping(client.open(CARTPOLE, envs, workers=workers, buffers=1))
                name = f"torch loop, workers={workers}, threads={threads}"
                peers[name] = torch_loop(net, *loop, threads)
            judge(report, f"CartPole, {envs:,} envs", rolling(pool, net), peers, target)


def cheetah(report: Report) -> None:
    for envs in (64, 1024):
        with envserver.connect() as client, contextlib.ExitStack() as stack:
            pool = client.open(CHEETAH, envs, workers=CORES, buffers=1)
            net = ActorCritic(pool)
            peers = {
                f"torch loop on EnvPool, {mode}": torch_loop(
                    net, *stack.enter_context(on_envpool(envs, batch))
                )
                for mode, batch in (("sync", envs), ("async", envs // 2))
            }
            judge(report, f"HalfCheetah, {envs:,} envs", rolling(pool, net), peers, 12, seconds=0.5)


@contextlib.contextmanager
def distant(address: str) -> Iterator[str]:
    """The address of a link to that port, which holds every byte for half of the round trip."""

    def read(source: socket.socket, line: SimpleQueue) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                line.put((time.monotonic() + ROUND_TRIP_S / 2, data))
        line.put(None)

    def write(sink: socket.socket, line: SimpleQueue) -> None:
        with contextlib.suppress(OSError):
            for due, data in iter(line.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                near = listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line: SimpleQueue = SimpleQueue()
                    for work, end in ((read, source), (write, sink)):
                        threading.Thread(target=work, args=(end, line), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def far_away(report: Report) -> None:
    with remote_client(encrypted=True, link=distant) as client:
        pool = client.open(CARTPOLE, 1024, workers=CORES)
        net = ActorCritic(pool)
        peers = {"torch loop": torch_loop(net, *stepping(client.open(CARTPOLE, 1024)))}
        case = "CartPole, 1,024 envs, 50 ms round trip, 512 steps"
        judge(report, case, rolling(pool, net, 512), peers, 50, rounds=3, seconds=1)


@torch.no_grad()
def collect_on_envpool(learner: ppo_rollouts.Learner, step: Step, obs: np.ndarray) -> Iterator[Any]:
    """As rollouts. HalfCheetah's envs all end together, so one more step resets them.

    The noise and its log-probabilities are drawn at once, so a step costs only the actor's layers.
    """
    actor, envs, returns = learner.actor, np.arange(len(obs)), np.zeros(len(obs))
    while True:
        rows, endings = [], [(envs[:0], envs[:0], obs[:0], returns[:0], np.zeros(0, bool))]
        normal = torch.distributions.Normal(0, actor.log_std.exp())
        noise = normal.sample((learner.args.num_steps, len(obs)))
        for number, offset in enumerate(noise.numpy()):
            action = actor(torch.as_tensor(obs))["mean"].numpy() + offset
            following, reward, terminated, truncated = step(action)
            rows.append((obs, action, np.float32(reward), terminated, truncated))
            obs, returns = following, returns + reward
            if truncated.any():
                assert truncated.all()
                endings.append((np.full_like(envs, number), envs, obs, returns, terminated))
                obs, returns = step(action)[0], np.zeros(len(obs))
        names = ("steps", "env_ids", "obs", "returns", "terminated")
        ended = dict(zip(names, map(np.concatenate, zip(*endings, strict=True)), strict=True))
        names = ("obs", "action", "reward", "terminated", "truncated")
        fields = dict(zip(names, map(np.stack, zip(*rows, strict=True)), strict=True))
        fields["log_prob"] = normal.log_prob(noise).sum(-1).numpy()
        yield SimpleNamespace(**fields, next_obs=obs, ended=SimpleNamespace(**ended))


def time_to_learn(side: str, seed: int) -> tuple[float, int]:
    """The seconds from the first step, which are infinite if it gives up; and the steps."""
    args = dataclasses.replace(PPO_ARGS, seed=seed, epochs=PPO_EPOCHS[side])
    with envserver.connect() as client, contextlib.ExitStack() as stack:
        pool = client.open(CHEETAH, args.num_envs, workers=args.workers, buffers=1)
        learner = ppo_rollouts.Learner(pool.observation_space, pool.action_space, args)
        if side == OURS:
            pool.set_policy(envserver.Policy.from_torch(learner.actor, pool.observation_space))
            rollouts = ppo_rollouts.collect(pool, learner)
        else:
            envs = stack.enter_context(on_envpool(args.num_envs, args.num_envs, seed))
            rollouts = collect_on_envpool(learner, *envs)
        start = time.monotonic()
        for _ in learner.train(rollouts):
            if learner.steps >= PPO_MOST_STEPS:
                return np.inf, learner.steps
        return time.monotonic() - start, learner.steps


def learning(report: Report) -> None:
    case = f"PPO's time to {PPO_RETURN:,} on HalfCheetah"
    runs = np.array([[time_to_learn(side, seed) for side in PPO_EPOCHS] for seed in PPO_SEEDS])
    for section, column, unit in (("Steps that PPO took", 1, "steps"), (case, 0, "s")):
        for side, samples in zip(PPO_EPOCHS, runs[:, :, column].T.tolist(), strict=True):
            report.record(section, side, *samples, unit=unit)
    report.row(f"{case}, {len(PPO_SEEDS)} seeds", target=3)
    ours, theirs = np.median(runs[:3, :, 0], axis=0).tolist()
    report.at_least("The same, for the first 3 seeds", theirs / ours, 3)


CASES = {"cartpole": cartpole, "cheetah": cheetah, "far": far_away, "ppo": learning}


def main() -> None:
    torch.distributions.Distribution.set_default_validate_args(False)
    chosen = chosen_cases("rollouts", CASES)
    report = Report("rollouts", *chosen)
    for name in chosen or ("cartpole", "cheetah", "far"):
        CASES[name](report)
    report.finish()


if __name__ == "__main__":
    main()
