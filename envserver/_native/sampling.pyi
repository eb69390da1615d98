from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

def draw(
    masks: NDArray[Any],
    logits: NDArray[Any] | None,
    nvec: Sequence[int],
    seed: int,
    rows: int,
    actions: NDArray[np.int64],
    log_probs: NDArray[np.float32],
    /,
) -> tuple[str, int] | None: ...
