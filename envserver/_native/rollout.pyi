from collections.abc import Sequence
from typing import Any

from envserver.shm.layout import Layout

ROW_MULTIPLE: int

def tick_until(runner: object, flag: bytearray, seconds: float, /) -> None: ...

class Loop:
    def __init__(
        self,
        runner: object,
        layout: Layout,
        steps: int,
        table: dict[str, Any],
        results: Sequence[tuple[Any, Any]],
        finals: Sequence[Any],
        outputs: Sequence[tuple[str, Any]],
        states: Any,
        models: Sequence[Any],
        seats: Sequence[int],
        /,
    ) -> None: ...
    def advance(self, duration_ns: int, /) -> bytes | None: ...
