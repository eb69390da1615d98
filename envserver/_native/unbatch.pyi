from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class RowSpreader:
    def spread(
        self, batch: NDArray[Any], places: NDArray[np.int64], count: int, /
    ) -> NDArray[np.object_]: ...

class DictMaker:
    def make(
        self, columns: Sequence[tuple[Any, Any, NDArray[np.bool_] | None]], count: int, /
    ) -> list[dict[Any, Any]]: ...
