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

__version__ = "0.3.0"

# Imported on first use, so that a worker starts without NumPy and Gymnasium.
_HOMES = {
    "Actors": "actors.actors",
    "Batch": "pool.batch",
    "Client": "client.client",
    "Ended": "pool.batch",
    "Evaluation": "actors.evaluation",
    "Experience": "actors.experience",
    "GraphBatch": "adapters.graphs",
    "GraphSet": "adapters.graphs",
    "LastEpisodes": "pool.batch",
    "NotEnoughRows": "replay.client.replay",
    "Policy": "pool.policy",
    "Pool": "pool.pool",
    "Replay": "replay.client.replay",
    "Rollout": "pool.rollouts",
    "Sample": "replay.client.samples",
    "Sequences": "replay.client.samples",
    "Vectorized": "envs.vectorized",
    "connect": "client.client",
    "evaluate": "actors.evaluation",
    "make_vec": "adapters.gymnasium",
    "sample_legal": "actors.sampling",
}

if TYPE_CHECKING:
    from envserver.actors.actors import Actors
    from envserver.actors.evaluation import Evaluation, evaluate
    from envserver.actors.experience import Experience
    from envserver.actors.sampling import sample_legal
    from envserver.adapters.graphs import GraphBatch, GraphSet
    from envserver.adapters.gymnasium import make_vec
    from envserver.client.client import Client, connect
    from envserver.envs.vectorized import Vectorized
    from envserver.pool.batch import Batch, Ended, LastEpisodes
    from envserver.pool.policy import Policy
    from envserver.pool.pool import Pool
    from envserver.pool.rollouts import Rollout
    from envserver.replay.client.replay import NotEnoughRows, Replay
    from envserver.replay.client.samples import Sample, Sequences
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
    "Actors",
    "Batch",
    "CallOrderError",
    "Client",
    "Ended",
    "EnvServerError",
    "Evaluation",
    "Experience",
    "GraphBatch",
    "GraphSet",
    "InvalidRequest",
    "LastEpisodes",
    "NotEnoughRows",
    "OutOfCapacity",
    "Policy",
    "Pool",
    "Replay",
    "Rollout",
    "Sample",
    "Sequences",
    "ServerUnavailable",
    "StepTimeout",
    "Vectorized",
    "WorkerCrashed",
    "connect",
    "evaluate",
    "make_vec",
    "sample_legal",
]
