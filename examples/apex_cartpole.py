"""Ape-X-style DQN on CartPole: two actor processes and a learner share one prioritized replay.

    learner --weights--> actors --actions--> the server's workers --rows--> replay --> learner

One actor reaches the server through shared memory, and the other over TCP. Neither handles a
transition. The script fails unless the final network has a mean return of 475 on new episodes.
"""

import argparse
import contextlib
import copy
import multiprocessing
import socket
import subprocess
import sys
import tempfile

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import envserver

ENV, REPLAY = "CartPole-v1", "apex"
MARK = 475
GOOD_ENOUGH = 498  # Above the mark, since the first score to pass a bar tends to be a lucky one.
VALIDATION_SEED, TEST_SEED = 1_000_000, 3_000_000
ENVS_PER_ACTOR, BATCH, WIDTH = 32, 256, 64
# In a round, the actors step their envs while the learner updates; then they get its weights.
STEPS_PER_ROUND, UPDATES_PER_ROUND, ROUNDS_PER_SCORE = 10, 25, 10
LEARNING_RATE = 2e-3
REWARD_SCALE = 0.1


class QNetwork(nn.Module):
    """With dueling heads."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 3)
        )
        self.register_buffer("typical", torch.tensor([1, 1, 0.1, 1]))  # The angle is small.

    def forward(self, obs: np.ndarray) -> torch.Tensor:
        value, advantages = self.layers(torch.from_numpy(obs) / self.typical).split([1, 2], 1)
        return value + advantages - advantages.mean(1, keepdim=True)

    @torch.no_grad()
    def act(self, batch: envserver.Batch) -> np.ndarray:
        return self(batch.obs).argmax(1).numpy()


def run_actor(learner, address: str, key: str | None, epsilons: np.ndarray, seed: int) -> None:
    """Play a round with each set of weights that the learner sends, until it hangs up."""
    torch.set_num_threads(1)
    network, rng, count = QNetwork(), np.random.default_rng(seed), len(epsilons)
    with envserver.connect(address, key) as client, contextlib.suppress(EOFError):
        pool = client.open(ENV, count, workers=1, buffers=1, replay=REPLAY)
        batch = pool.reset(seed)
        while True:
            vector_to_parameters(torch.from_numpy(learner.recv()), network.parameters())
            for _ in range(STEPS_PER_ROUND):
                explores = rng.random(count) < epsilons
                random = rng.integers(2, size=count)
                batch = pool.step(np.where(explores, random, network.act(batch)))
            learner.send(STEPS_PER_ROUND * count)


@contextlib.contextmanager
def actor_processes(routes: list[tuple[str, str | None]], seed: int):
    """Start an actor for each (address, key), and yield a pipe to each."""
    context = multiprocessing.get_context("spawn")
    epsilons = 0.4 ** np.linspace(1, 8, ENVS_PER_ACTOR * len(routes))  # One for each env.
    with contextlib.ExitStack() as stack:
        pipes = []
        for index, route in enumerate(routes):
            ours, theirs = context.Pipe()
            own = epsilons[index :: len(routes)], seed * len(routes) + index
            process = context.Process(target=run_actor, args=(theirs, *route, *own))
            process.start()
            theirs.close()  # So that a dead actor is an error here, and not an endless wait.
            stack.callback(process.join)
            pipes.append(stack.enter_context(ours))
        yield pipes


@contextlib.contextmanager
def server():
    """Run `envserver serve`, and yield an (address, key) for its socket and one for its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        tcp = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as state:
        command = [sys.executable, "-m", "envserver"]
        key = subprocess.check_output([*command, "key", "--state-dir", state], text=True).strip()
        flags = ["--state-dir", state, "--socket", f"{state}/socket", "--listen", tcp]
        with subprocess.Popen([*command, "serve", *flags, "--log-level", "warning"]) as process:
            try:
                yield (f"ipc://{state}/socket", None), (tcp, key)
            finally:
                process.terminate()


def td_errors(network: QNetwork, target: QNetwork, sample: envserver.Sample) -> torch.Tensor:
    """Double DQN's. The replay has folded the n steps into `reward` and `discount`."""
    rows = np.arange(len(sample.ids))
    with torch.no_grad():
        best_next = target(sample.next_obs)[rows, network(sample.next_obs).argmax(1)]
    reward, discount = torch.from_numpy(sample.reward), torch.from_numpy(sample.discount)
    return REWARD_SCALE * reward + discount * best_next - network(sample.obs)[rows, sample.action]


def score(client: envserver.Client, network: QNetwork, episodes: int, seed: int):
    with client.open(ENV, episodes, workers=1, buffers=1) as pool:
        return envserver.evaluate(pool, network.act, 1, seed, progress=False)


def train(client: envserver.Client, routes: list[tuple[str, str | None]], seed: int, rounds: int):
    """Learn until the validation score is good enough. Returns the network and {steps: score}."""
    torch.manual_seed(seed)
    network = QNetwork()
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    curve = {0: score(client, network, 100, VALIDATION_SEED).mean}
    steps = np.zeros(len(routes), int)

    replay = client.create_replay(REPLAY, 200_000, n_step=5, gamma=0.99, epsilon=0.01, seed=seed)
    with actor_processes(routes, seed) as actors:
        for round_ in range(rounds + 1):
            for actor in actors:
                actor.send(parameters_to_vector(network.parameters()).detach().numpy())
            if round_ > 0:  # The first round only fills the replay.
                target.load_state_dict(network.state_dict())
                for _ in range(UPDATES_PER_ROUND):
                    sample = replay.sample(BATCH)
                    errors = td_errors(network, target, sample)
                    optimizer.zero_grad()
                    (torch.from_numpy(sample.weights) * errors**2).mean().backward()
                    optimizer.step()
                    replay.update(sample.ids, errors.detach().numpy())
            steps += [actor.recv() for actor in actors]

            if round_ > 0 and (round_ % ROUNDS_PER_SCORE == 0 or round_ == rounds):
                curve[steps.sum()] = mean = score(client, network, 100, VALIDATION_SEED).mean
                print(f"{steps.sum():7} steps: mean return {mean:.1f}", flush=True)
                if mean >= GOOD_ENOUGH:
                    break
    for (address, _), count in zip(routes, steps, strict=True):
        print(f"{count} steps by the actor at {address}")
    print(f"{len(replay)} rows in the replay")
    replay.delete()
    return network, curve


def plot(curves: dict[int, dict[int, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for seed, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker=".", label=f"seed {seed}")
    axes.axhline(MARK, color="gray", linestyle="--", label=f"solved: {MARK}")
    axes.set(title=f"{ENV}, validation episodes", xlabel="env steps", ylabel="mean return")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="one run for each")
    parser.add_argument("--rounds", type=int, default=1000, help="the most to train for")
    parser.add_argument("--plot", metavar="FILE", help="draw the learning curves")
    args = parser.parse_args()
    torch.set_num_threads(1)

    with server() as (local, remote), envserver.connect(*local, timeout=60) as client:
        curves, worst = {}, np.inf
        for seed in args.seeds:
            network, curves[seed] = train(client, [local, remote], seed, args.rounds)
            test = score(client, network, 200, TEST_SEED)
            print(f"seed {seed}, on test episodes: {test}; the lowest is {test.returns.min():g}")
            worst = min(worst, test.mean)
    if args.plot:
        plot(curves, args.plot)
    if worst < MARK:
        sys.exit(f"missed the mark: a mean return of {worst:.1f} is less than {MARK}")


if __name__ == "__main__":
    main()
