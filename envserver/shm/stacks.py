"""Frame stacks on the wire: one that has only moved on by a frame travels as that frame.

The encoding is a bool for each env, whether it has; those envs' newest frames; then the other envs'
whole stacks. Each side knows what the other had before, so any stack at all arrives exactly.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def view(rows: memoryview, envs: int, frames: int) -> NDArray[Any]:
    """Envs x frames x words, in the widest word that a frame is a whole number of."""
    width = next(each for each in (8, 4, 2, 1) if not len(rows) // (envs * frames) % each)
    return np.frombuffer(rows, f"u{width}").reshape(envs, frames, -1)


def encode(now: NDArray[Any], before: NDArray[Any] | None) -> list[Any]:
    """Pieces, to be joined. With no `before`, every stack travels whole."""
    if before is None:
        return [bytes(len(now)), now.reshape(-1).data.cast("B")]
    moved = (now[:, :-1] == before[:, 1:]).all(axis=(1, 2))
    return [part.reshape(-1).view(np.uint8).data for part in (moved, now[moved, -1], now[~moved])]


def decode(data: memoryview, before: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """The new stacks, and the bytes that they took from the start of `data`."""
    envs, frames, words = before.shape
    moved = np.frombuffer(data, np.uint8, envs) != 0
    count = int(np.count_nonzero(moved))
    body = np.frombuffer(data, before.dtype, (count + (envs - count) * frames) * words, envs)
    now = np.empty_like(before)
    now[:, :-1] = before[:, 1:]
    now[moved, -1] = body[: count * words].reshape(count, words)
    now[~moved] = body[count * words :].reshape(envs - count, frames, words)
    return now, envs + body.nbytes
