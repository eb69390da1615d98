"""Play ConnectFour by Monte Carlo tree search, in many games at once, against a random player.

python examples/mcts.py

One pool holds the games. A second one is scratch space: each simulation puts a tree node's state
into it with `set_state`, steps once, and keeps the child's state from `get_state`.
"""

import argparse

import numpy as np

import envserver

ENV, COLUMNS = "ConnectFour-v0", 7
EXPLORATION = 1.0


class Trees:
    """A search tree for each game. Simulation n may add node n to each."""

    def __init__(self, scratch: envserver.Pool, roots: np.ndarray, simulations: int) -> None:
        games, nodes = len(roots), simulations + 1
        self.scratch, self.games = scratch, np.arange(games)
        self.states = np.zeros((games, nodes, roots.shape[1]), np.uint8)
        self.legal = np.zeros((games, nodes, COLUMNS), bool)
        self.children = np.zeros((games, nodes, COLUMNS), int)  # 0: none yet, or the game ends.
        self.visits = np.zeros((games, nodes, COLUMNS))
        self.totals = np.zeros((games, nodes, COLUMNS))  # For the seat that makes the move.
        start = scratch.set_state(roots)
        self.states[:, 0], self.legal[:, 0], self.seat = roots, start.mask, start.player

    def simulate(self, new: int, rng: np.random.Generator) -> None:
        """Descend to an untried or final move, play on at random, and pass the result up."""
        games, node, path = self.games, np.zeros(len(self.games), int), []
        move, descending = np.zeros_like(node), np.ones(len(games), bool)
        while descending.any():
            move = np.where(descending, self._most_promising(node, rng), move)
            path.append((games[descending], node[descending], move[descending]))
            child = self.children[games, node, move]
            descending &= child > 0
            node = np.where(descending, child, node)

        self.scratch.set_state(self.states[games, node])
        batch = self.scratch.step(move)
        self.states[:, new], self.legal[:, new] = self.scratch.get_state(), batch.mask
        self.children[games, node, move] = np.where(batch.terminated, 0, new)

        results = play_out(self.scratch, batch, lambda now: random_moves(now, rng))
        for depth, (rows, nodes, moves) in enumerate(path):
            self.visits[rows, nodes, moves] += 1
            self.totals[rows, nodes, moves] += results[rows, (self.seat[rows] + depth) % 2]

    def _most_promising(self, node: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        visits, totals = self.visits[self.games, node], self.totals[self.games, node]
        tried = np.maximum(visits, 1)
        bonus = EXPLORATION * np.sqrt(np.log(tried.sum(1, keepdims=True)) / tried)
        scores = np.where(visits > 0, totals / tried + bonus, 10 + rng.random(visits.shape))
        return np.where(self.legal[self.games, node], scores, -np.inf).argmax(1)


def random_moves(batch: envserver.Batch, rng: np.random.Generator) -> np.ndarray:
    return envserver.sample_legal(batch.mask, rng=rng)[0]


def play_out(pool: envserver.Pool, batch: envserver.Batch, policy) -> np.ndarray:
    """Each seat's result in the game that each env is in, or has just ended."""
    results, over = batch.reward.copy(), batch.terminated.copy()
    while not over.all():
        batch = pool.step(policy(batch))
        results[~over] = batch.reward[~over]
        over |= batch.terminated
    return results


def main(games: int, simulations: int, seed: int) -> float:
    """The share of the games that the search wins. It moves first in half of them."""
    rng, searcher = np.random.default_rng(seed), np.arange(games) % 2
    with envserver.connect() as client:
        pool, scratch = (client.open(ENV, games, buffers=1) for _ in range(2))

        def choose(batch: envserver.Batch) -> np.ndarray:
            trees = Trees(scratch, pool.get_state(), simulations)
            for new in range(1, simulations + 1):
                trees.simulate(new, rng)
            best = trees.visits[:, 0].argmax(1)
            return np.where(batch.player == searcher, best, random_moves(batch, rng))

        results = play_out(pool, pool.reset(seed), choose)
    share = float(np.mean(results[np.arange(games), searcher] > 0))
    print(f"The search won {share:.1%} of {games} games, with {simulations} simulations a move.")
    return share


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--games", type=int, default=1000)
    parser.add_argument("--simulations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
