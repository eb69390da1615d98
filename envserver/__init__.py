"""Reinforcement-learning environments as a service: start with `make_vec` or `connect`."""

import importlib
from typing import TYPE_CHECKING

from envserver.protocol.errors import (
    AccessDenied,
    CallOrderError,
    EnvServerError,
    InvalidRequest,
    OutOfCapacity,
    ServerUnavailable,
    StepTimeout,
    WorkerCrashed,
)

__version__ = "0.1.0"

# Imported on first use, so that a worker starts without NumPy and Gymnasium.
_HOMES = {
    "Batch": "client.batch",
    "Client": "client.client",
    "Ended": "client.batch",
    "LastEpisodes": "client.batch",
    "Pool": "client.pool",
    "connect": "client.client",
    "make_vec": "adapters.gymnasium",
}

if TYPE_CHECKING:
    from envserver.adapters.gymnasium import make_vec
    from envserver.client.batch import Batch, Ended, LastEpisodes
    from envserver.client.client import Client, connect
    from envserver.client.pool import Pool
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'envserver' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"envserver.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AccessDenied",
    "Batch",
    "CallOrderError",
    "Client",
    "Ended",
    "EnvServerError",
    "InvalidRequest",
    "LastEpisodes",
    "OutOfCapacity",
    "Pool",
    "ServerUnavailable",
    "StepTimeout",
    "WorkerCrashed",
    "connect",
    "make_vec",
]
