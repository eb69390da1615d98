"""Servers that Ray places, starts, restarts and stops: one on each node.

A placement group reserves the CPUs, and an actor in each bundle keeps a server. Only addresses and
keys pass through Ray. Steps go by shared memory or TCP, as they do to any other server.
"""

import atexit
import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

try:
    import ray
except ModuleNotFoundError as error:
    error.add_note("Install it with: pip install 'envserver[ray]'")
    raise
from ray.exceptions import GetTimeoutError, RayActorError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from envserver.adapters._ray_actor import OWN_FLAGS, Location, ServerActor
from envserver.client.client import Client, connect
from envserver.pool import arguments
from envserver.protocol.errors import (
    CallOrderError,
    InvalidRequest,
    OutOfCapacity,
    ServerUnavailable,
)

__all__ = ["Location", "Servers"]

_STOP_SECONDS = 600.0  # A server may have replays to save.
_PING_SECONDS = 5.0
_MOST_SECONDS = 1e6  # Ray takes no infinite timeout.


class Servers:
    """A server on each of `nodes` nodes (by default, all that have room), with `cores` CPUs each.

    Pass it to tasks and actors as any other argument. The servers last until `close`, or until the
    process that made it exits. docs/guides/scaling.md describes each argument.
    """

    def __init__(
        self,
        cores: int,
        nodes: int | None = None,
        *,
        resources: Mapping[str, float] | None = None,
        flags: Sequence[str] = (),
        port: int = 0,
        plaintext: bool = False,
        state_dir: str | os.PathLike[str] | None = None,
        timeout: float | None = 120,
    ) -> None:
        cores = arguments.whole("cores", cores, 1)
        port = arguments.whole("port", port, 0, 65535)
        self._timeout = min(arguments.seconds("timeout", timeout), _MOST_SECONDS)
        flags = [f"--cores={cores}", *["--plaintext"] * bool(plaintext), *_check_flags(flags)]
        bundle = {**_check_resources(resources or {}), "CPU": float(cores)}
        if state_dir is not None and not os.fspath(state_dir).startswith(("/", "~")):
            raise InvalidRequest(
                f"state_dir={os.fspath(state_dir)!r:.200} is relative, and a node's working "
                "directory may be one that Ray deletes; give an absolute path"
            )
        if not ray.is_initialized():
            raise CallOrderError("call ray.init() before starting servers on Ray")
        count = _count_nodes(bundle) if nodes is None else arguments.whole("nodes", nodes, 1)
        self._group = ray.util.placement_group([bundle] * count, strategy="STRICT_SPREAD")
        self._actors: list[Any] = []
        try:
            if not self._group.wait(self._timeout):
                raise OutOfCapacity(
                    f"Ray found no {count} nodes with {bundle} free on each within "
                    f"{self._timeout:g} s; ask for fewer cores or nodes, or raise timeout"
                )
            for index in range(count):
                saved_in = None if state_dir is None else os.path.join(state_dir, str(index))
                actor = ray.remote(ServerActor).options(
                    **_actor_options(bundle),
                    max_restarts=-1,
                    max_task_retries=-1,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
                )
                self._actors.append(actor.remote(flags, port, saved_in))
            self.locate()
        except BaseException:
            self.close()
            ray.util.remove_placement_group(self._group)  # Even if it never held an actor.
            raise
        atexit.register(self.close)  # Ray would kill them, and they would save nothing.

    def locate(self) -> list[Location]:
        """Where each server is now, always in the same order. It waits for any being replaced."""
        if not (self._actors and ray.is_initialized()):
            raise CallOrderError("these servers are closed, or Ray was shut down; start others")
        asked = [actor.locate.remote() for actor in self._actors]
        try:
            answers: list[Location | str] = ray.get(asked, timeout=self._timeout)
        except GetTimeoutError:
            ready, _ = ray.wait(asked, num_returns=len(asked), timeout=0)
            raise ServerUnavailable(
                f"only {len(ready)} of {len(asked)} servers were up within {self._timeout:g} s; "
                "if a node was lost, Ray needs another with room: see `ray status`, and try again"
            ) from None
        except RayActorError as error:
            raise ServerUnavailable(
                "these servers were closed, or the process that started them ended; start others"
            ) from error
        for answer in answers:
            if isinstance(answer, str):
                raise ServerUnavailable(answer)
        return [answer for answer in answers if isinstance(answer, Location)]

    def connect(self, timeout: float = 10, *, nearest: bool = False) -> Client:
        """A client whose pools span the servers, by shared memory to the one on this node.

        With `nearest`, it has one server only: this node's, or else the first.
        """
        places, node = self.locate(), ray.get_runtime_context().get_node_id()
        if nearest:
            places = [min(places, key=lambda place: place.node != node)]
        addresses = [place.address_from(node) for place in places]
        return connect(addresses, [place.key for place in places], timeout)

    def close(self) -> None:
        """Stop the servers, which save their replays, and give the CPUs back."""
        atexit.unregister(self.close)
        actors, self._actors = self._actors, []
        if actors and ray.is_initialized():
            try:
                _stop_gently(actors)
            finally:
                for actor in actors:
                    ray.kill(actor)
                ray.util.remove_placement_group(self._group)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _actor_options(bundle: Mapping[str, float]) -> dict[str, Any]:
    """The whole bundle. Ray shows an actor only the GPUs that the actor itself asks for."""
    own = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    custom = {name: amount for name, amount in bundle.items() if name not in own}
    return {own[name]: bundle[name] for name in own if name in bundle} | {"resources": custom}


def _stop_gently(actors: Sequence[Any]) -> None:
    """Stop the actors that answer a ping. One that awaits a new node would never answer."""
    pings = {actor.ping.remote(): actor for actor in actors}
    answered, _ = ray.wait(list(pings), num_returns=len(pings), timeout=_PING_SECONDS)
    for stopped in [pings[ping].stop.options(max_task_retries=0).remote() for ping in answered]:
        with contextlib.suppress(RayError):
            ray.get(stopped, timeout=_STOP_SECONDS)


def _count_nodes(bundle: Mapping[str, float]) -> int:
    count = sum(
        node["Alive"] and all(node["Resources"].get(name, 0) >= bundle[name] for name in bundle)
        for node in ray.nodes()  # type: ignore[no-untyped-call]
    )
    if not count:
        raise OutOfCapacity(
            f"no node of this Ray cluster has {bundle}; ask for fewer cores, or give nodes= to "
            "wait for the autoscaler"
        )
    return int(count)


def _check_flags(flags: object) -> Sequence[str]:
    if not isinstance(flags, list | tuple) or not all(isinstance(flag, str) for flag in flags):
        raise InvalidRequest(
            f'flags must be a list of strings, such as ["--memory=8G"], not {flags!r:.100}'
        )
    for name in (flag.partition("=")[0] for flag in flags):
        if name in OWN_FLAGS:
            raise InvalidRequest(f"flags cannot hold {name}; {OWN_FLAGS[name]}")
    return flags


def _check_resources(resources: object) -> dict[str, float]:
    if not isinstance(resources, Mapping) or "CPU" in resources:
        raise InvalidRequest(
            'resources must be a dict such as {"simulator": 1}, with the CPUs left to cores='
        )
    return dict(resources)
