"""`sample_legal`: random actions that their masks allow."""

import math
import secrets
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from envserver._native.sampling import draw
from envserver.actors.rows import on_host
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import MAX_MASK_SIZE

_FAULTS = {
    "empty": "of the masks has no legal action",
    "spare": "of the packed masks has bits set past the last action; do they belong to this env?",
    "nan": "of the logits holds NaN; the policy's weights or inputs have probably diverged",
    "infinite": "of the logits gives +inf to a legal action; logits must be finite or -inf",
    "unlikely": "of the logits gives -inf to every legal action; at least one must be finite",
}


def sample_legal(
    masks: Any,
    logits: Any = None,
    *,
    rng: np.random.Generator | None = None,
    space: spaces.Space[Any] | None = None,
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """A legal action for each row, and its log-probability.

    The draw is uniform, or from the softmax of `logits` over the legal actions. `masks` is dense
    (bool, or zeros and ones) or packed (uint64). An action is its position in the mask, unless
    `space` is given: each part of a MultiDiscrete is then drawn by itself, their
    log-probabilities are summed, and `start` is added.
    """
    masks = _read_masks(masks)
    lead, width, packed = masks.shape[:-1], masks.shape[-1], masks.dtype != bool
    size = 64 * width if packed else width
    if logits is not None:
        logits = _read_logits(logits, lead)
        size = logits.shape[-1]
    nvec, shape, start = ([size], (), None) if space is None else _read_space(space)
    if logits is not None and size != sum(nvec):
        raise InvalidRequest(f"{space} needs {sum(nvec)} logits in a row, not {size}")
    size = sum(nvec)
    if width != (needed := -(-size // 64) if packed else size):
        form = "packed masks (uint64)" if packed else "dense masks"
        raise InvalidRequest(
            f"{form} for {size} {'logits' if space is None else 'choices'} must have shape "
            f"{(*lead, needed)}, not {masks.shape}"
        )
    if size > MAX_MASK_SIZE:
        raise InvalidRequest(f"a mask may have at most {MAX_MASK_SIZE:,} choices, not {size:,}")

    actions, log_probs = np.empty(lead + shape, np.int64), np.empty(lead, np.float32)
    if fault := draw(masks, logits, nvec, _seed(rng), math.prod(lead), actions, log_probs):
        raise InvalidRequest(f"row {fault[1]} {_FAULTS[fault[0]]}")
    if start is not None:
        actions += start
    return actions, log_probs


def _seed(rng: np.random.Generator | None) -> int:
    if isinstance(rng, np.random.Generator):
        return int(rng.random() * 2**53)
    if rng is not None:
        raise InvalidRequest(f"rng must be such as np.random.default_rng(0), not {rng!r:.60}")
    return secrets.randbits(64)


def _read_masks(given: Any) -> NDArray[Any]:
    if given is None:
        raise InvalidRequest(
            "masks is None: the env has no masks, or this form of them is off. batch.mask needs "
            'masks="dense" or "both", and batch.mask_bits "packed" or "both"'
        )
    masks = on_host("masks", given)
    if not masks.ndim or not masks.shape[-1]:
        raise InvalidRequest(f"masks must have shape (rows, actions), not {masks.shape}")
    if masks.dtype == bool:
        return np.ascontiguousarray(masks)
    if (masks.dtype.kind, masks.itemsize) == ("u", 8):
        return np.require(masks, np.uint64, ["C", "ALIGNED"])
    dense = masks.astype(bool, "C")
    if (dense != masks).any():
        raise InvalidRequest(
            f"{masks.dtype} masks must hold only 0 (illegal) and 1 (legal); packed ones are uint64"
        )
    return dense


def _read_logits(given: Any, lead: tuple[int, ...]) -> NDArray[Any]:
    logits = on_host("logits", given)
    if not logits.ndim or logits.shape[:-1] != lead:
        raise InvalidRequest(
            f"logits must have a row for each mask: shape {lead} plus the actions, not "
            f"{logits.shape}"
        )
    dtype = np.float32 if logits.dtype == np.float32 else np.float64
    return np.require(logits, dtype, ["C", "ALIGNED"])


def _read_space(space: spaces.Space[Any]) -> tuple[list[int], tuple[int, ...], Any]:
    """The choices in each part, the shape of an action, and its lowest value if not zero."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)], (), int(space.start) or None
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist(), space.shape, space.start.astype(np.int64)
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape), space.shape, None
    raise InvalidRequest(
        f"space must be one env's Discrete, MultiDiscrete or MultiBinary, not {space!r:.60}"
    )
