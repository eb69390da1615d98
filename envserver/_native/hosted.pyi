from collections.abc import Mapping
from typing import Any

class Hosted:
    def __init__(self, path: str, /) -> None: ...
    def declared(self) -> dict[str, Any]: ...
    def configure(
        self,
        kwargs: Mapping[str, tuple[float, str, tuple[float, ...]]],
        agents: int,
        observation_size: int,
        action_size: int,
        action_low: float,
        action_high: float,
        /,
    ) -> None: ...
    def trial(self, out: int, /) -> None: ...
    def driver(
        self, agents: int, pool_envs: int, alone: bool, keeps_terminals: bool, values: list[str], /
    ) -> object: ...
    def take_log(self) -> dict[str, tuple[float, float]]: ...
