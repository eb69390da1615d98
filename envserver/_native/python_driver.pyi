from collections.abc import Callable
from typing import Any

from envserver.protocol.info_records import Entries
from envserver.worker.hosts.gymnasium.envs import PythonEnvs

class InfoColumns:
    def __init__(
        self, pack: Callable[[object], bytes], make_column: Callable[..., Entries], /
    ) -> None: ...
    def add(self, env_id: int, info: dict[Any, Any], /) -> None: ...
    def take(self) -> list[Entries]: ...

class PythonDriver:
    def __init__(self, envs: PythonEnvs, slot: int, /) -> None: ...
    @property
    def capsule(self) -> object: ...
