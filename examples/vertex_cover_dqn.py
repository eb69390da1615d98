"""Graph DQN on MinVertexCover, from a 5-step prioritized replay that the workers fill.

The network is chosen on validation graphs. It is then scored on other graphs, beside max-degree
greedy and the exact optimum, and the script fails unless it comes within 2% of that optimum.
"""

import argparse
import copy
import sys
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize, sparse, stats
from torch import nn

import envserver

ENV = "MinVertexCover-v0"
MARK = 2.0  # Percent above the optimum.
TRAINING, VALIDATION, TEST = 1, 2, 3  # The graph_seed of each set of graphs.
NUM_ENVS, BATCH, WIDTH, ROUNDS = 16, 32, 32, 3
LEARNING_RATE = 2e-3
UPDATES_PER_TARGET, UPDATES_PER_SCORE = 25, 100


@dataclass
class Uncovered:
    """What is left to cover of a batch of graphs. Its nodes are just the legal actions."""

    edge_index: torch.Tensor
    degrees: torch.Tensor
    rows: torch.Tensor
    actions: torch.Tensor
    shape: tuple[int, int]

    @classmethod
    def of(cls, graphs: envserver.GraphSet, obs: dict[str, np.ndarray]) -> "Uncovered":
        batch = graphs.batch(obs)
        sources, targets = batch.edge_index
        edges = batch.edge_index.compress((batch.picked[sources] | batch.picked[targets]) == 0, 1)
        degrees = np.bincount(edges[0], minlength=len(batch.nodes))
        left = degrees > 0
        renumbered = (np.cumsum(left) - 1)[edges]
        arrays = renumbered, degrees[left].astype(np.float32), batch.rows[left], batch.nodes[left]
        return cls(*map(torch.from_numpy, arrays), obs["picked"].shape)

    def by_action(self, scores: torch.Tensor) -> torch.Tensor:
        """A score for each node -> (graphs, actions), with -inf where the action is illegal."""
        return torch.full(self.shape, -torch.inf).index_put((self.rows, self.actions), scores)


class QNetwork(nn.Module):
    """Message passing with dueling heads. A graph's value is a sum over its nodes."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(2, WIDTH)
        self.rounds = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(ROUNDS))
        self.heads = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2))

    def forward(self, graph: Uncovered) -> tuple[torch.Tensor, torch.Tensor]:
        """Each graph's best Q, and each action's advantage: Q is their sum."""
        sources, targets = graph.edge_index
        state = self.embed(torch.stack([graph.degrees.log(), 1 / graph.degrees], 1)).relu()
        scale = graph.degrees.rsqrt()[:, None]
        for layer in self.rounds:
            messages = (state * scale).index_select(0, sources)
            heard = torch.zeros_like(state).index_add_(0, targets, messages) * scale
            state = state + layer(torch.cat([state, heard], 1)).relu()
        shares, scores = self.heads(state).unbind(1)
        value = torch.zeros(graph.shape[0]).index_add(0, graph.rows, shares - 0.5)
        scores = graph.by_action(scores)
        return value, scores - scores.amax(1, keepdim=True)

    @torch.no_grad()
    def act(self, graph: Uncovered) -> np.ndarray:
        return self(graph)[1].argmax(1).numpy()


def max_degree(graph: Uncovered) -> np.ndarray:
    return graph.by_action(graph.degrees).argmax(1).numpy()


def smallest_cover(edges: np.ndarray) -> int:
    """Minimise the number of picked nodes, with at least one picked end on every edge."""
    ends = sparse.coo_array((np.ones(edges.size), (np.arange(edges.size) // 2, edges.ravel())))
    ones = np.ones(ends.shape[1])
    covered = optimize.LinearConstraint(ends, lb=1)
    result = optimize.milp(ones, integrality=ones, bounds=(0, 1), constraints=covered)
    if not result.success:
        raise RuntimeError(result.message)
    return round(result.fun)


class Exam:
    """Graphs of 50 to 100 nodes with known optima, each pinned to an env of its own."""

    def __init__(self, client: envserver.Client, graph_seed: int, count: int) -> None:
        options = {"graph_seed": graph_seed, "num_graphs": count}
        self.pool = client.open(ENV, count, workers=1, options=options)
        self.pool.put("graph", np.arange(count))
        edges = self.pool.get("graphs")
        self.graphs = envserver.GraphSet(edges)
        self.optima = np.array([smallest_cover(each) for each in edges])
        self.greedy = self.covers(max_degree)

    def covers(self, choose) -> np.ndarray:
        """The size of the cover that `choose` builds on each graph."""
        scores = envserver.evaluate(
            self.pool, lambda batch: choose(Uncovered.of(self.graphs, batch.obs)), 1, progress=False
        )
        return scores.lengths[:, 0]

    def excess(self, covers: np.ndarray) -> float:
        """The mean over the graphs, in percent of each one's optimum."""
        return 100 * (np.mean(covers / self.optima) - 1)

    def report(self, name: str, covers: np.ndarray) -> None:
        print(
            f"{name:>10}: {covers.mean():.2f} nodes, {self.excess(covers):.2f}% above the optimum, "
            f"optimal on {np.sum(covers == self.optima)} of {len(covers)} test graphs"
        )

    def compare_with_greedy(self, covers: np.ndarray) -> None:
        saved = self.greedy - covers
        low, high = stats.ttest_1samp(saved, 0).confidence_interval()
        print(
            f"{'':>10}  {saved.mean():.2f} fewer than greedy (95% CI {low:.2f} to {high:.2f}): "
            f"smaller on {np.sum(saved > 0)}, larger on {np.sum(saved < 0)}"
        )


def td_errors(network, target, graphs, sample: envserver.Sample) -> torch.Tensor:
    with torch.no_grad():
        best_next, _ = target(Uncovered.of(graphs, sample.next_obs))
    value, advantages = network(Uncovered.of(graphs, sample.obs))
    q = value + advantages[np.arange(len(value)), sample.action]
    return torch.from_numpy(sample.reward) + torch.from_numpy(sample.discount) * best_next - q


def train(client: envserver.Client, validation: Exam, seed: int, updates: int):
    """The network that did best on the validation graphs, and {update: excess on them}."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    network = QNetwork()
    target, best = copy.deepcopy(network), copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, updates)
    curve = {0: validation.excess(validation.covers(network.act))}

    replay = client.create_replay(
        "covers", 20_000, n_step=5, gamma=1, epsilon=0.01, beta_increment=1 / updates, seed=seed
    )
    options = {"graph_seed": TRAINING, "num_graphs": 2000}
    with client.open(ENV, NUM_ENVS, workers=1, buffers=1, options=options, replay=replay) as pool:
        graphs = envserver.GraphSet(replay.get("graphs"))
        batch = pool.reset(seed)
        while len(replay) < 2000:
            batch = pool.step(envserver.sample_legal(batch.mask, rng=rng)[0])

        for update in range(1, updates + 1):
            epsilon = np.interp(update / updates, [0, 0.1, 1], [1, 0.1, 0.02])
            random, _ = envserver.sample_legal(batch.mask, rng=rng)
            chosen = network.act(Uncovered.of(graphs, batch.obs))
            batch = pool.step(np.where(rng.random(NUM_ENVS) < epsilon, random, chosen))

            sample = replay.sample(BATCH)
            errors = td_errors(network, target, graphs, sample)
            optimizer.zero_grad()
            (torch.from_numpy(sample.weights) * errors**2).mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimizer.step()
            schedule.step()
            replay.update(sample.ids, errors.detach().numpy())

            if update % UPDATES_PER_TARGET == 0:
                target.load_state_dict(network.state_dict())
            if update % UPDATES_PER_SCORE == 0 or update == updates:
                curve[update] = excess = validation.excess(validation.covers(network.act))
                print(f"update {update:5}: {excess:.2f}% above the optimum", flush=True)
                if excess == min(curve.values()):
                    best.load_state_dict(network.state_dict())
    replay.delete()
    return best, curve


def plot(curves: dict[int, dict[int, float]], greedy: float, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for seed, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker=".", label=f"seed {seed}")
    axes.axhline(greedy, color="gray", linestyle="--", label="max-degree greedy")
    axes.set(title=f"{ENV}, validation graphs", xlabel="updates", ylabel="above the optimum")
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="one run for each")
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--validation-graphs", type=int, default=50)
    parser.add_argument("--test-graphs", type=int, default=200)
    parser.add_argument("--plot", metavar="FILE", help="draw the learning curves")
    args = parser.parse_args()
    torch.set_num_threads(1)

    with envserver.connect() as client:
        print("solving the validation and test graphs exactly", flush=True)
        validation = Exam(client, VALIDATION, args.validation_graphs)
        test = Exam(client, TEST, args.test_graphs)
        curves, worst = {}, 0.0
        for seed in args.seeds:
            network, curves[seed] = train(client, validation, seed, args.updates)
            covers = test.covers(network.act)
            test.report("optimum", test.optima)
            test.report("greedy", test.greedy)
            test.report(f"seed {seed}", covers)
            test.compare_with_greedy(covers)
            worst = max(worst, test.excess(covers))
    if args.plot:
        plot(curves, validation.excess(validation.greedy), args.plot)
    if worst > MARK:
        sys.exit(f"missed the mark: {worst:.2f}% above the optimum is more than {MARK:g}%")


if __name__ == "__main__":
    main()
