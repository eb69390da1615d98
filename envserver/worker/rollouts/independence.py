"""Refuses a model in which one env's outputs depend on another env's inputs.

Some rows are run among copies of themselves, and then among others. They have the same places in
batches of the same shape, so a model that keeps its rows apart rounds them alike both times.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.protocol.errors import InvalidRequest

_ROWS, _KEPT = 8, slice(3, 5)
_SPREADS = 1, 255  # The first is too little for pixels, and the second saturates a tanh.
_TOLERANCE = 1e-4  # For a model that sorts its rows among experts, whose batches then differ.

Arrays = dict[str, NDArray[Any]]


def require_independent_rows(
    run: Callable[[Arrays], Arrays], examples: Arrays, bounds: dict[str, tuple[Any, Any]]
) -> None:
    """`examples` has a row of each input, and `bounds` their least and greatest values."""
    rng = np.random.default_rng(0)
    for spread in _SPREADS:
        others = {name: _near(row, spread, *bounds[name], rng) for name, row in examples.items()}
        if "mask" in others:
            others["mask"][_KEPT] = True
        alike = {name: np.resize(rows[_KEPT], rows.shape) for name, rows in others.items()}
        for name, rows in alike.items():
            rows[_KEPT] = others[name][_KEPT]
        try:
            first, second = run(alike), run(others)
        except Exception:  # It need not take all of a space, as an embedding of small ids does not.
            continue
        for name in first:
            if not _agree(first[name][_KEPT], second[name][_KEPT]):
                raise InvalidRequest(
                    f"the policy's {name!r:.80} for one env depends on the other envs in its "
                    "batch, so it would change with the workers; use no statistic of the batch, "
                    "such as obs.mean(0) or BatchNorm's in training, and keep running ones as "
                    "weights"
                )


def _near(row: NDArray[Any], spread: int, low: Any, high: Any, rng: Any) -> NDArray[Any]:
    low, high = (np.resize(np.array(end, float), row.shape) for end in (low, high))
    centre = row.astype(float)
    low, high = np.maximum(low, centre - spread), np.minimum(high, centre + spread)
    drawn = low + (high - low) * rng.random((_ROWS, *row.shape))
    return np.asarray(drawn if row.dtype.kind == "f" else drawn.round(), row.dtype)


def _agree(first: NDArray[Any], second: NDArray[Any]) -> bool:
    first, second = first.astype(float), second.astype(float)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, _TOLERANCE * scale, True)
