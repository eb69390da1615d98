"""MinVertexCover-v0 against networkx."""

import networkx as nx
import numpy as np
import pytest
from scipy.stats import ks_2samp

import envserver

NAME = "MinVertexCover-v0"
PATH = np.array([[0, 1], [1, 2], [2, 3]])


def graphs_of(pool):
    return [nx.Graph(edges.tolist()) for edges in pool.get("graphs")]


def generated(client, **options):
    pool = client.open(NAME, num_envs=1, options=options)
    graphs = [edges.tolist() for edges in pool.get("graphs")]
    pool.close()
    return graphs


def uncovered(graph, picked):
    return nx.restricted_view(graph, np.flatnonzero(picked).tolist(), [])


def own_graphs():
    """Random multigraphs: loops, repeated edges and unused node numbers all occur."""
    rng = np.random.default_rng(0)
    return [rng.integers(nodes, size=(nodes, 2)) for nodes in (1, 2, 3, 10, 63, 64, 65)]


@pytest.mark.parametrize(
    "options",
    [{"num_graphs": 9, "min_nodes": 5, "max_nodes": 70}, {"graphs": own_graphs()}],
    ids=["generated", "own"],
)
def test_random_play_has_the_right_masks_and_ends_in_a_cover(client, options):
    rng = np.random.default_rng(0)
    pool = client.open(NAME, num_envs=8, options=options)
    graphs, batch, sizes, fractions, played = graphs_of(pool), pool.reset(seed=0), [], [], set()
    while len(sizes) < 60:
        ids, picked = batch.obs["graph"], batch.obs["picked"].copy()
        for i in range(pool.num_envs):
            assert pool.observation_space.contains({"graph": ids[i, ...], "picked": picked[i]})
            legal = {node for edge in uncovered(graphs[ids[i]], picked[i]).edges for node in edge}
            assert set(np.flatnonzero(batch.mask[i])) == legal
        actions = (rng.random(batch.mask.shape) + batch.mask).argmax(axis=1)
        picked[np.arange(pool.num_envs), actions] = 1
        batch = pool.step(actions)
        assert (batch.reward == -1).all()
        assert not batch.truncated.any()
        for i in range(pool.num_envs):
            assert batch.terminated[i] == nx.is_empty(uncovered(graphs[ids[i]], picked[i]))
        np.testing.assert_array_equal(batch.ended.obs["picked"], picked[batch.terminated])
        np.testing.assert_array_equal(batch.obs["picked"], picked * ~batch.terminated[:, None])
        for i in batch.ended.env_ids:
            played.add(ids[i])
            sizes.append(picked[i].sum())
            fractions.append(sizes[-1] / (max(graphs[ids[i]]) + 1))
    assert len(played) == len(graphs)
    log = pool.log()
    assert log["cover_size"] == pytest.approx(np.mean(sizes))
    assert log["cover_fraction"] == pytest.approx(np.mean(fractions))


def greedy_cover_size(graph):
    graph, size = graph.copy(), 0
    while not nx.is_empty(graph):
        graph.remove_node(min(graph.degree, key=lambda entry: (-entry[1], entry[0]))[0])
        size += 1
    return size


@pytest.mark.parametrize("source", ["generated", "own"])
def test_max_degree_greedy_scores_as_an_independent_implementation(client, source):
    big = [np.array(nx.gnm_random_graph(n, 2 * n, seed=1).edges) for n in (2100, 30, 31, 32, 33)]
    options = {"graphs": big} if source == "own" else {"num_graphs": 5}
    pool = client.open(NAME, num_envs=5, options=options)
    edge_lists, scores = pool.get("graphs"), {}
    pool.put("graph", np.arange(5))
    batch = pool.reset(seed=0)
    while len(scores) < 5:
        actions = []
        for edges, picked in zip(edge_lists, batch.obs["picked"], strict=True):
            actions.append(np.bincount(edges[~picked[edges].any(axis=1)].ravel()).argmax())
        batch = pool.step(actions)
        scores.update(zip(batch.ended.env_ids, batch.ended.returns, strict=True))
    assert [-scores[i] for i in range(5)] == [greedy_cover_size(g) for g in graphs_of(pool)]


def test_generated_graphs_are_barabasi_albert(client):
    lists = generated(client, num_graphs=200, min_nodes=58, max_nodes=62)
    ours = [nx.Graph(edges) for edges in lists]
    assert {len(graph) for graph in ours} == {58, 59, 60, 61, 62}
    theirs = [nx.barabasi_albert_graph(len(graph), 4, seed=i) for i, graph in enumerate(ours)]
    for edges, graph, model in zip(lists, ours, theirs, strict=True):
        assert len(edges) == graph.number_of_edges() == model.number_of_edges()
        assert nx.is_connected(graph)
        assert nx.number_of_selfloops(graph) == 0
    spreads = [[np.var([d for _, d in g.degree]) for g in graphs] for graphs in (ours, theirs)]
    assert ks_2samp(*spreads).pvalue > 1e-3


def test_graphs_depend_on_their_seed_and_number_alone(client):
    first = generated(client, num_graphs=4)
    assert generated(client, num_graphs=6)[:4] == first
    assert not any(graph in first for graph in generated(client, num_graphs=4, graph_seed=1))


def test_own_graphs_come_back_as_given(client):
    graphs = [PATH.astype(np.uint8), np.asfortranarray(PATH[::-1]), np.array([[65535, 0]])]
    assert generated(client, graphs=graphs) == [edges.tolist() for edges in graphs]
    assert generated(client, graphs=PATH) == [PATH.tolist()]


def test_pin_holds_from_the_next_reset_until_it_is_lifted(client):
    pool = client.open(NAME, num_envs=40, options={"graphs": [PATH] * 7})
    drawn = pool.reset(seed=0).obs["graph"]
    assert list(pool.get("graph")) == [-1] * 40
    pool.put("graph", np.full(40, 6))
    np.testing.assert_array_equal(pool.step([1] * 40).obs["graph"], drawn)
    assert set(pool.step([2] * 40).obs["graph"]) == {6}
    assert set(pool.reset(seed=1).obs["graph"]) == {6}
    for bad in (7, -2):
        with pytest.raises(envserver.InvalidRequest):
            pool.put("graph", np.full(40, bad))
    pool.put("graph", np.full(40, -1))
    np.testing.assert_array_equal(pool.reset(seed=0).obs["graph"], drawn)


def test_wasted_picks_cost_and_are_cut_short_when_masks_are_off(client):
    pool = client.open(NAME, num_envs=1, masks="off", options={"graphs": [PATH]})
    pool.reset(seed=0)
    for node in (1, 1, 0, 0, 1):
        batch = pool.step([node])
    assert batch.truncated[0]
    assert not batch.terminated[0]
    assert batch.ended.returns.tolist() == [-5]
    assert batch.ended.obs["picked"].tolist() == [[0, 1, 0, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graphs": [PATH, PATH.T]}, r"graphs\[1\] must have shape \(E, 2\)"),
        ({"graphs": [PATH.ravel()]}, r"graphs\[0\] must have shape"),
        ({"graphs": [PATH[:0]]}, "has no edges"),
        ({"graphs": [PATH - 1]}, "node -1 in edge 0"),
        ({"graphs": [PATH + 2**32]}, "at most 65535"),
        ({"graphs": [PATH + 0.5]}, "graphs"),
        ({"graphs": []}, "graphs"),
        ({"max_nodes": 20}, r"min_nodes \(50\) is above max_nodes \(20\)"),
        ({"min_nodes": 4}, "min_nodes"),
        ({"num_graphs": 10**6, "max_nodes": 60_000}, "fewer or smaller graphs"),
    ],
)
def test_bad_graphs_are_refused_with_the_cause(client, options, message):
    with pytest.raises(envserver.InvalidRequest, match=message):
        client.open(NAME, num_envs=1, options=options)
