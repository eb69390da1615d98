"""The replay examples: their yardsticks against brute force, and the scripts as users run them."""

import itertools
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import envserver

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    return result


def figure(pattern, result):
    found = re.search(pattern, result.stdout)
    assert found, pattern
    return float(found[1])


def mean_return(result):
    return figure(r"on test episodes: <mean return (\S+)", result)


def excess(name, result):
    return figure(rf"{name}: \S+ nodes, (\S+)% above", result)


@pytest.fixture(scope="module")
def cover():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "vertex_cover_dqn.py")))


@pytest.mark.parametrize("seed", range(5))
def test_the_optimum_equals_brute_force(cover, seed):
    edges = np.random.default_rng(seed).permutation(list(itertools.combinations(range(9), 2)))[:16]
    subsets = np.array(list(itertools.product([False, True], repeat=9)))
    covers = subsets[subsets[:, edges].any(axis=2).all(axis=1)]
    assert cover.smallest_cover(edges) == covers.sum(axis=1).min()


def test_an_exam_scores_greedy_on_each_of_its_graphs(cover):
    def greedy(edges):
        if not edges:
            return 0
        degrees = Counter(itertools.chain(*edges))
        node = max(sorted(degrees), key=degrees.get)
        return 1 + greedy([edge for edge in edges if node not in edge])

    with envserver.connect() as client:
        exam = cover.Exam(client, graph_seed=9, count=4)
        assert exam.greedy.tolist() == [greedy(each.tolist()) for each in exam.pool.get("graphs")]


def test_training_validation_and_test_share_no_graph(cover):
    sets = {cover.TRAINING: 2000, cover.VALIDATION: 50, cover.TEST: 200}
    seen = set()
    with envserver.connect() as client:
        for seed, count in sets.items():
            pool = client.open(cover.ENV, 1, options={"graph_seed": seed, "num_graphs": count})
            seen.update(each.tobytes() for each in pool.get("graphs"))
    assert len(seen) == 2250


def test_a_short_vertex_cover_run_misses_its_mark(tmp_path):
    sizes = "--updates", 1, "--validation-graphs", 2, "--test-graphs", 4
    result = run("vertex_cover_dqn", *sizes, "--plot", tmp_path / "curve.png")
    assert excess("optimum", result) == 0
    assert excess("seed 0", result) > 2
    assert result.returncode == 1 and "missed the mark" in result.stderr
    Image.open(tmp_path / "curve.png").verify()


def test_a_short_apex_run_records_both_actors_and_misses_its_mark(tmp_path):
    result = run("apex_cartpole", "--rounds", 1, "--plot", tmp_path / "curve.png")
    assert figure(r"(\d+) steps by the actor at ipc://", result) == 640
    assert figure(r"(\d+) steps by the actor at tcp://127.0.0.1:", result) == 640
    assert figure(r"(\d+) rows in the replay", result) == 1280
    assert mean_return(result) < 475
    assert result.returncode == 1 and "missed the mark" in result.stderr
    Image.open(tmp_path / "curve.png").verify()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_apex_solves_cartpole():
    result = run("apex_cartpole")
    assert mean_return(result) >= 475
    assert result.returncode == 0


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_graph_dqn_beats_greedy_and_comes_within_two_percent():
    result = run("vertex_cover_dqn")
    assert excess("seed 0", result) <= 2
    assert figure(r"fewer than greedy \(95% CI (\S+)", result) > 0
    assert result.returncode == 0


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", ["recurrent_dqn", "hindsight_bits"])
def test_an_agent_learns_with_its_feature_and_not_without(name):
    assert run(name).returncode == 0


@pytest.mark.slow
def test_rainbow_fills_its_replay_and_learns_from_all_of_it():
    result = run("rainbow_atari", "--capacity", 2000, "--warm-up", 2000, "--updates", 8)
    assert "2,000 rows in the replay" in result.stdout
    assert re.search(r"the samples span [12],\d+ rows", result.stdout)
    assert 0 < figure(r"loss (\S+),", result) < 10
