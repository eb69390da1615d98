"""`connect`, and the Client that leases pools."""

import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

import gymnasium
import msgspec

from envserver.client import addresses, sources
from envserver.envs import registry
from envserver.pool import arguments
from envserver.pool.pool import Pool
from envserver.pool.transport import Backend, Transport
from envserver.protocol import messages as m
from envserver.protocol import replay_messages as r
from envserver.protocol import values
from envserver.protocol.errors import CallOrderError, InvalidRequest
from envserver.protocol.replay_spec import MAX_ROW_BYTES, check_name
from envserver.protocol.spec import MAX_BUFFERS, Autoreset, Masks, OnCrash
from envserver.protocol.status import Status
from envserver.replay.client.calls import Caller
from envserver.replay.client.extras import ExtrasWriter, room_for_extras
from envserver.replay.client.replay import Replay, check_parameters
from envserver.transports.local import LocalBackend, LocalTransport

_MAX_LABEL = 200


def connect(
    address: addresses.Address = None,
    key: addresses.Key = None,
    timeout: float = 10,
    *,
    state_dir: str | os.PathLike[str] | None = None,
) -> "Client":
    """Reach a server at ipc://PATH or tcp://HOST:PORT, or several at a list of addresses.

    With no address: $ENVSERVER_ADDRESS and $ENVSERVER_KEY, or else a private, embedded server,
    which saves its replays in `state_dir`. `timeout` is how long a server may take to answer.
    """
    directory = None if state_dir is None else Path(state_dir).expanduser().absolute()
    return Client(addresses.reach(address, key, arguments.seconds("timeout", timeout), directory))


def connect_for(
    settings: Mapping[str, Any], address: addresses.Address, key: addresses.Key
) -> "Client":
    """For an adapter, which will open one pool with these keywords.

    Unless it is told an address, that goes to the server that has its replay. With workers=0 and
    no replay it needs no server.
    """
    replay, workers = settings.get("replay"), settings.get("workers")
    if address is None and isinstance(replay, Replay):
        return Client(replay.backend, borrowed=True)
    in_process = type(workers) is int and not workers
    if in_process and replay is None and addresses.or_default(address) is None:
        return Client(LocalBackend("", 0, embedded=True))
    return connect(address, key)


class Client:
    """Any thread may use it. Closing it closes its pools."""

    def __init__(self, backend: Backend, borrowed: bool = False) -> None:
        self._borrowed = borrowed  # Another client will close the backend.
        self.address = backend.address
        self._open_backend: Backend | None = backend
        self._pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        self._caller = Caller(backend)

    def open(
        self,
        env: sources.Env,
        num_envs: int | None = None,
        *,
        buffers: int = 2,
        batch_size: int | None = None,
        workers: int | None = None,
        autoreset: Autoreset = "same_step",
        max_episode_steps: int | None = None,
        options: Mapping[str, Any] | None = None,
        masks: Masks | None = None,
        device: Any = None,
        staging: str | None = None,
        copy: bool = True,
        replay: Replay | str | None = None,
        extras_bytes: int | None = None,
        on_crash: OnCrash = "raise",
        step_timeout: float | None = 300,
        label: str | None = None,
    ) -> Pool:
        """Lease a pool of envs. docs/reference/pools.md describes each argument."""
        backend = self._backend
        if not isinstance(options, Mapping | None):
            raise InvalidRequest(f"options must be a dict, not {options!r:.60}")
        if label is not None and not (isinstance(label, str) and len(label) <= _MAX_LABEL):
            raise InvalidRequest(f"label must be a string of at most {_MAX_LABEL} characters")
        if staging is not None:
            if device is None:
                raise InvalidRequest('staging is for a pool on a device; give device="cuda:0" too')
            arguments.choice("staging", staging, ("copier", "trainer"))
        name, source = sources.resolve(env, backend.embedded, workers == 0)
        count, workers = _count_envs(env, num_envs), _optional("workers", workers, 0)
        fed = None if replay is None else self._own(replay)
        room = _optional("extras_bytes", extras_bytes, 0, MAX_ROW_BYTES)
        request = m.Open(
            env=name,
            source=source,
            num_envs=count,
            buffers=arguments.whole("buffers", buffers, 1, MAX_BUFFERS),
            batch_size=_optional("batch_size", batch_size, 1, count),
            workers=workers or None,
            autoreset=arguments.choice("autoreset", autoreset, get_args(Autoreset)),
            max_episode_steps=_optional("max_episode_steps", max_episode_steps, 0),
            options=values.pack(dict(options or {}), "options"),
            masks=None if masks is None else arguments.choice("masks", masks, get_args(Masks)),
            replay=fed.name if fed else None,
            extras_bytes=room_for_extras(fed, count, room) if fed else 0,
            on_crash=arguments.choice("on_crash", on_crash, get_args(OnCrash)),
            step_timeout=arguments.seconds("step_timeout", step_timeout),
            label=label and label.encode(errors="replace").decode(),
            trainer=f"pid {os.getpid()}",
        )
        cuda = stager = None
        if device is not None and str(device) != "cpu":  # Checked before anything is leased.
            from envserver.gpu.cuda import Device
            from envserver.gpu.stager import Stager

            cuda = Device(str(device))
        transport = self._run_here(request, env) if workers == 0 else self._lease(request)
        try:
            if cuda:
                parts = transport.layout, transport.memory, transport.queue
                descriptor = _for_copier(transport, staging)
                stager = Stager(cuda, *parts, bool(copy), descriptor, request.step_timeout)
            pool = Pool(transport, backend, bool(copy), stager, ExtrasWriter(fed) if fed else None)
        except BaseException:
            transport.close()
            raise
        self._pools.add(pool)
        return pool

    def create_replay(
        self,
        name: str,
        capacity: int,
        n_step: int = 1,
        gamma: float = 0.99,
        alpha: float = 0.6,
        beta: float = 0.4,
        beta_increment: float = 0.001,
        epsilon: float = 1e-7,
        max_error: float | None = None,
        exist_ok: bool = False,
        *,
        seed: int | None = None,
        frame_stack: int | None = None,
    ) -> Replay:
        """Make a replay that stays until it is deleted. See docs/reference/replay.md."""
        parameters = check_parameters(
            capacity=capacity,
            n_step=n_step,
            gamma=gamma,
            alpha=alpha,
            beta=beta,
            beta_increment=beta_increment,
            epsilon=epsilon,
            max_error=max_error,
            seed=seed,
            frame_stack=frame_stack,
        )
        return Replay(self._caller, r.Create(check_name(name), parameters, bool(exist_ok)))

    def replay(self, name: str) -> Replay:
        """Attach to a replay that any client made, or that the server restored."""
        return Replay(self._caller, r.Describe(check_name(name), None))

    def status(self) -> dict[str, Any]:
        """What `envserver status --json` prints."""
        status: dict[str, Any] = msgspec.to_builtins(
            m.expect(self._backend.ask(m.GetStatus()), Status)
        )
        del status["type"]
        return status

    def envs(self) -> list[str]:
        """The names in the server's catalog."""
        return list(m.expect(self._backend.ask(m.ListEnvs()), m.Envs).names)

    def close(self) -> None:
        """Close the pools, and stop an embedded server. It raises if anything was lost."""
        backend, self._open_backend = self._open_backend, None
        with contextlib.ExitStack() as closing:  # In reverse order, even after one raises.
            if backend and not self._borrowed:
                closing.callback(backend.close)
            closing.callback(self._caller.close)
            for pool in list(self._pools):
                closing.callback(pool.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _lease(self, request: m.Open) -> Transport:
        """A coordinator imports no Gymnasium, so only this process can suggest one of its ids."""
        name = request.env
        in_gymnasium = not request.source and name in gymnasium.registry
        if in_gymnasium and name not in registry.names() and name not in self.envs():
            registry.require(name, request.options)
        return self._backend.open(request)

    def _run_here(self, request: m.Open, env: sources.Env) -> Transport:
        from envserver.transports.in_process import InProcessTransport

        if not isinstance(backend := self._backend, LocalBackend) or not backend.embedded:
            raise InvalidRequest(
                "workers=0 runs the envs in this process, so it takes no shared server; connect "
                "with no address"
            )
        source = request.source or registry.require(request.env, request.options)
        source = msgspec.structs.replace(
            source, trusted=True, max_episode_steps=request.max_episode_steps, masks=request.masks
        )
        connection = backend.connect() if request.replay else None
        return InProcessTransport(request, source, sources.functions(env), connection)

    def _own(self, replay: Replay | str) -> Replay:
        """The replay, if it is on this server and not merely a namesake."""
        name, uid = (replay.name, replay.uid) if isinstance(replay, Replay) else (replay, None)
        return Replay(self._caller, r.Describe(check_name(name), uid))

    @property
    def _backend(self) -> Backend:
        if self._open_backend is None:
            raise CallOrderError("the client is closed; connect again")
        return self._open_backend


def _optional(name: str, value: object, least: int, most: int = 2**60) -> int | None:
    return None if value is None else arguments.whole(name, value, least, most)


def _count_envs(env: sources.Env, num_envs: int | None) -> int:
    if isinstance(env, str) or not isinstance(env, Sequence):
        return _optional("num_envs", num_envs, 1) or 1
    if num_envs not in (None, len(env)):
        raise InvalidRequest(
            f"there are {len(env)} functions and num_envs={num_envs}; leave it out"
        )
    return len(env)


def _for_copier(transport: Transport, staging: str | None) -> int | None:
    """The segment's descriptor, if a copier is to stage it."""
    if isinstance(transport, LocalTransport):
        return None if staging == "trainer" else transport.descriptor
    if staging == "copier":
        raise InvalidRequest(
            'staging="copier" needs a pool in shared memory, from one server on this machine; '
            "leave staging out"
        )
    return None
