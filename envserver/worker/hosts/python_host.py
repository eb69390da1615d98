"""Hosts every kind of env that is reached through Python."""

import contextlib
import mmap
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from envserver._native.python_driver import PythonDriver
from envserver._native.runner import Runner
from envserver.protocol import calls, messages, values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.messages import Answer
from envserver.protocol.spec import EnvSpec, Source, SpaceWithState
from envserver.shm.arrays import column_arrays
from envserver.shm.layout import Layout
from envserver.worker.host import Host
from envserver.worker.hosts.gymnasium import faults, guards, process, spaces
from envserver.worker.hosts.gymnasium.envs import PythonEnvs
from envserver.worker.hosts.gymnasium.making import Env, Maker, wrappers
from envserver.worker.hosts.gymnasium.spec import read_spec
from envserver.worker.hosts.pettingzoo import envs as pettingzoo
from envserver.worker.hosts.pettingzoo.agents import Agents
from envserver.worker.hosts.pettingzoo.parallel import ParallelEnvs
from envserver.worker.hosts.pettingzoo.turns import TurnBasedEnvs
from envserver.worker.hosts.vector import envpool_spec
from envserver.worker.hosts.vector import envs as vector_envs
from envserver.worker.hosts.vector.envpool import EnvPools
from envserver.worker.hosts.vector.many import Many
from envserver.worker.hosts.whole_runs import WholeRuns

_ID = struct.Struct("q")
_THE_POOL_CALLS = ("step", "reset", "close")
# Any other method may change its env, so no row of a replay may span a call to it.
_READERS = ("render", "action_masks", "get_wrapper_attr", "has_wrapper_attr", "__str__")
_PETTINGZOO_READERS = ("state", "observation_space", "action_space")
_BY_INTERFACE: dict[str, type[WholeRuns]] = {
    "parallel": ParallelEnvs,
    "turns": TurnBasedEnvs,
    "vector": vector_envs.VectorEnvs,
    "envpool": EnvPools,
}


class PythonHost(Host):
    """A trainer gives its own `functions`, even if it has none.

    Unpickling a class where it was defined would replace its methods with copies. In a trainer the
    host also leaves alone all that the process shares: sys.path, Gymnasium's registry, `__main__`,
    signals, breakpoint() and the global random generators.
    """

    # Timing an env would take steps that nobody asked for. Any Python step is slow beside the
    # trainer's share of it, so a pool gets all the workers that its share of the cores allows.
    assumed_cost_ns = 1e7

    def __init__(
        self, source: Source, options: bytes, functions: Sequence[Callable[..., object]] | None
    ) -> None:
        self._source, self._maker = source, Maker(source, options, functions)
        self._check_options(self._maker.options)
        if not self._maker.in_trainer:
            process.prepare(source)
        with _blaming(source.target):
            self.spec = source.spec or self._read_spec()

    def driver(self, memory: mmap.mmap, layout: Layout) -> object:
        common = self._maker, layout.plan
        kind = _BY_INTERFACE.get(self.spec.traits.interface if self.spec.traits else "envpool")
        self._envs = kind(*common, column_arrays(memory, layout)) if kind else PythonEnvs(*common)
        self._driver = PythonDriver(self._envs)
        return self._driver.capsule

    def carry_out(self, call: calls.Call, runner: Runner) -> Answer:
        envs, own = self._envs, runner.own(call.ids)
        match call:
            case _ if isinstance(call, calls.OfAttribute) and self.spec.has_attributes:
                return self._reach(call, own, runner)
            case calls.FetchInfos():
                return Answer(tuple(envs.spilled.get(env_id, b"") for _, env_id in own))
            case calls.HoldActions() if call.items:
                envs.held_actions.update((env_id, call.items[place]) for place, env_id in own)
                return Answer()
            case calls.DescribeObservations() if self.spec.has_attributes:
                return Answer(tuple(self._describe_observations(env_id) for _, env_id in own))
            case calls.ResetOptions(packed):
                self._check_options(options := self._unpack(packed))
                envs.reset_options = options
                return Answer()
            case calls.Save(statistics) if self.spec.states == "pickled":
                try:
                    with _blaming(self.spec.name):
                        envs.save([env_id for _, env_id in own])
                    return Answer(tuple(runner.save(call.ids, statistics)))
                finally:
                    envs.saved.clear()
        return super().carry_out(call, runner)

    def take_exception(self) -> BaseException | None:
        error, self._envs.exception = self._envs.exception, None
        return error

    def _read_spec(self) -> EnvSpec:
        if self._source.kind == "envpool":
            return envpool_spec.Task(self._maker).describe()
        spec = read_spec(env := self._maker.make_first(), self._maker)
        if isinstance(env, Agents):
            return pettingzoo.complete_spec(spec, env)
        return vector_envs.complete_spec(spec, env) if isinstance(env, Many) else spec

    def _env(self, env_id: int) -> Env:
        env_id -= env_id % self.spec.row_multiple
        if env_id not in self._envs.envs:  # After a restart, its buffer may not have run yet.
            with _blaming(f"env {env_id}"):
                self._envs.make(env_id, replacing=True)
        return self._envs.envs[env_id]

    def _describe_observations(self, env_id: int) -> bytes:
        space = self._env(env_id).observation_space
        with _blaming(f"env {env_id}"):
            state = spaces.state(space, self._source.trusted)
            return messages.encode(SpaceWithState(spaces.observation_space(space), state))

    def _reach(self, call: calls.OfAttribute, own: list[tuple[int, int]], runner: Runner) -> Answer:
        """Each item of the answer is a packed result, or empty if the env has no such name."""
        name, setting, trusted = call.name, isinstance(call, calls.SetAttr), self._source.trusted
        if isinstance(call, calls.IsWrapped):
            found = (name in _wrapper_classes(self._env(env_id)) for _, env_id in own)
            return Answer(tuple(map(values.pack, found)))
        if name in _THE_POOL_CALLS and not isinstance(call, calls.HasAttr):
            raise InvalidRequest(f"use the pool's own {name}(), which keeps its buffers right")
        envs = [self._env(env_id) for _, env_id in own]
        sent = [self._sent(call, place) for place, _ in own]
        if not trusted and name not in guards.open_names(self.spec):
            for env, each in zip(envs, sent, strict=True):
                guards.check_access(env, name, each, setting)
        results: list[bytes] = []
        answered: dict[int, bytes] = {}  # An env of several agents is asked once for all of them.
        for (_, env_id), env, each in zip(own, envs, sent, strict=True):
            if setting or self.spec.row_multiple == 1 or id(env) not in answered:
                what, cut = f"{name!r} of env {env_id}", partial(runner.cut, _ID.pack(env_id))
                try:
                    with _blaming(what):
                        result = _apply(call, env, each, cut)
                except InvalidRequest as error:  # It says which envs had taken the call before.
                    error.accepted = tuple(place for place, _ in own[: len(results)])
                    raise
                is_found = result is not _MISSING
                answered[id(env)] = values.pack(result, what, trusted=trusted) if is_found else b""
            results.append(answered[id(env)])
        return Answer(tuple(results))

    def _sent(self, call: calls.OfAttribute, place: int) -> Any:
        """Unpacked anew for each env, so that no two share an object."""
        if isinstance(call, calls.SetAttr):
            return self._unpack(call.items[place] if call.items else call.value)
        return self._unpack(call.arguments) if isinstance(call, calls.CallMethod) else None

    def _unpack(self, data: bytes) -> Any:
        with _blaming("reading what was sent"):
            return values.unpack(data, trusted=self._source.trusted)

    def _check_options(self, options: object) -> None:
        if self._source.kind in ("gym", "envpool") and not self._source.trusted:
            guards.check_gym_options(options)


_MISSING = object()


def _apply(call: calls.OfAttribute, env: Env, sent: Any, cut: Callable[[], None]) -> Any:
    """One env's result. `cut` ends the env's rows in a replay, before anything may change it."""
    if isinstance(call, calls.SetAttr):
        cut()
        env.set_wrapper_attr(call.name, sent)
        return None
    try:
        found = env.get_wrapper_attr(call.name)
    except AttributeError:
        found = _MISSING
    if isinstance(call, calls.HasAttr):
        return found is not _MISSING
    if isinstance(call, calls.CallMethod) and callable(found):
        if call.name not in _READERS + _PETTINGZOO_READERS * isinstance(env, Agents):
            cut()
        return found(*sent[0], **sent[1])
    return found


def _wrapper_classes(env: Env) -> set[str]:
    kinds = (kind for wrapper in wrappers(env) for kind in type(wrapper).__mro__)
    return {f"{kind.__module__}.{kind.__name__}" for kind in kinds}


@contextlib.contextmanager
def _blaming(subject: str) -> Iterator[None]:
    """What env code raises becomes a refusal, and the worker lives on."""
    try:
        yield
    except InvalidRequest:
        raise
    except (Exception, SystemExit) as error:
        raise InvalidRequest(faults.explain(subject, error)) from None
