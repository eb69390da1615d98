"""A graph env's observations -> one batched graph, as graph networks take it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from envserver.pool.arguments import numeric_array
from envserver.protocol.errors import InvalidRequest


class GraphBatch(Struct, eq=False):
    """Each row's graph, side by side, with the nodes numbered through the whole batch."""

    edge_index: NDArray[np.int64]
    """Shaped (2, edges): sources, then targets. Each edge appears in both directions."""
    picked: NDArray[Any]
    """One for each node."""
    rows: NDArray[np.int64]
    """Each node's row in the batch."""
    nodes: NDArray[np.int64]
    """Each node's number within its own graph, which is the action that picks it."""
    offsets: NDArray[np.int64]
    """Each row's first node, and lastly the number of nodes."""


class GraphSet:
    """Made once, from `replay.get("graphs")` or `pool.get("graphs")`."""

    def __init__(self, graphs: Iterable[Any]) -> None:
        edges = [numeric_array("graphs", each) for each in graphs]
        if not edges or not all(map(_is_edge_list, edges)):
            raise InvalidRequest(
                'graphs must be (E, 2) arrays of node numbers, as replay.get("graphs") returns'
            )
        self._edges = [np.hstack([each.T, each.T[::-1]]).astype(np.int64, "C") for each in edges]
        self._edge_counts = np.array([2 * len(each) for each in edges])
        self.num_nodes = np.array([int(each.max()) + 1 for each in edges])

    def __len__(self) -> int:
        return len(self._edges)

    def batch(self, obs: Mapping[str, Any]) -> GraphBatch:
        """`obs` is a sample's `obs` or `next_obs`, or a pool's."""
        if not isinstance(obs, Mapping) or not {"graph", "picked"} <= set(obs):
            raise InvalidRequest('obs must be a dict with "graph" and "picked", such as sample.obs')
        ids, picked = (numeric_array(f"obs[{key!r}]", obs[key]) for key in ("graph", "picked"))
        if ids.dtype.kind not in "iu" or picked.ndim != 2 or ids.shape != picked.shape[:1]:
            raise InvalidRequest("obs must have a graph's number and its picked nodes for each row")
        if ((ids < 0) | (ids >= len(self))).any() or (self.num_nodes[ids] > picked.shape[1]).any():
            raise InvalidRequest("obs is from other graphs than those of this GraphSet")
        sizes = self.num_nodes[ids]
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        rows = np.repeat(np.arange(len(ids)), sizes)
        nodes = np.arange(offsets[-1]) - offsets[rows]
        edges = [self._edges[0][:, :0], *(self._edges[graph] for graph in ids.tolist())]
        edge_index = np.ascontiguousarray(np.concatenate(edges, axis=1))
        edge_index += np.repeat(offsets[:-1], self._edge_counts[ids])
        return GraphBatch(edge_index, picked[rows, nodes], rows, nodes, offsets)


def _is_edge_list(edges: NDArray[Any]) -> bool:
    is_shaped = edges.dtype.kind in "iu" and edges.shape[1:] == (2,) and edges.size > 0
    return is_shaped and bool(edges.min() >= 0)
