"""What only a pool of Python envs can do: infos, reset options, and the envs' own attributes."""

import weakref
from collections.abc import Mapping
from typing import Any

from envserver.pool import arguments, seeds
from envserver.pool.batch import Batch
from envserver.pool.infos import InfoReader
from envserver.pool.stepping import SteppingPool
from envserver.pool.transport import Transport
from envserver.protocol import values
from envserver.protocol.errors import InvalidRequest, WorkerCrashed
from envserver.protocol.messages import Order

_MAX_NAME = 200
_NO_OPTIONS = values.pack({})
_NONE = values.pack(None)


class MissingAttribute(InvalidRequest, AttributeError):
    """The env has no attribute of that name."""


class PythonPool(SteppingPool):
    """A part of Pool. With C envs, its methods refuse."""

    def __init__(self, link: Transport, copy: bool, keeper: object = None) -> None:
        super().__init__(link, copy, keeper)
        # Only the client's own word counts here: a server's pickle would run in the trainer.
        self._trusted = bool(getattr(keeper, "embedded", False))
        self._reset_options: bytes | None = None
        self._held_options: bytes | None = None  # The workers'; empty when that is not known.
        if traits := self.plan.spec.traits:
            pool = weakref.proxy(self)  # A pool that is dropped must be freed at once.
            same_step = self.plan.autoreset == "same_step"
            reader = InfoReader(
                same_step, traits.as_gymnasium, self._trusted, lambda first: pool._spill(first)
            )
            self._finishers.append(reader)

    def reset(
        self, seed: seeds.Seed = None, where: Any = None, options: Mapping[str, Any] | None = None
    ) -> Batch:
        """Start new episodes, in every env or `where` a bool array says; return every env.

        A full reset works in any state: it drops the batches in flight, and revives a pool
        whose worker crashed. `options` go to each Python env's reset(), this once.
        """
        if not isinstance(options, Mapping | None):
            raise InvalidRequest(f"options must be a dict, not {options!r:.60}")
        if options and not self.plan.spec.python:
            raise InvalidRequest(
                f"{self.plan.env} takes no reset option {next(iter(options))!r}; use options= "
                "when making it, or pool.put() after the reset"
            )
        if options is None or not self.plan.spec.python:
            return super().reset(seed, where)
        self._reset_options = self._pack(dict(options), "options")
        try:
            batch = super().reset(seed, where)
        finally:
            self._reset_options = None
        if options and self.plan.on_crash == "restart" and not self._send_options(None):
            self._board.abandon()
            raise WorkerCrashed(
                "a worker died during the reset, and its replacement did not get the options. "
                "Call reset() again."
            )
        return batch

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of calling its method `name`, or its attribute of that name."""
        return self.call_on(None, name, *args, **kwargs)

    def call_on(self, env_ids: Any, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`call`, for some envs only."""
        payload = self._pack([args, kwargs], f"the arguments of {name!r:.60}")
        return self._ask("call", name, env_ids, payload)

    def get_attr(self, name: str, env_ids: Any = None, *, call: bool = True) -> tuple[Any, ...]:
        """Each env's attribute, through its wrappers. As in Gymnasium, a method is called."""
        return self.call_on(env_ids, name) if call else self._ask("get_attr", name, env_ids)

    def has_attr(self, name: str, env_ids: Any = None) -> tuple[bool, ...]:
        """Whether each env has the attribute. No method is called."""
        return self._ask("has_attr", name, env_ids)

    def is_wrapped(self, wrapper: type, env_ids: Any = None) -> tuple[bool, ...]:
        """Whether each env lies within a wrapper of that class."""
        return self._ask("is_wrapped", f"{wrapper.__module__}.{wrapper.__name__}", env_ids)

    def set_attr(self, name: str, value: Any, env_ids: Any = None) -> None:
        """Set each env's attribute: a list or tuple has one value for each env."""
        name, ids = self._attribute(name), self._ids(env_ids)
        if not isinstance(value, list | tuple):
            self._perform(Order("set_attr", name, ids, payload=self._pack(value, repr(name))))
            return
        if len(value) != len(ids) // 8:
            raise InvalidRequest(
                f"a list or tuple has one value for each of the {len(ids) // 8} envs, not "
                f"{len(value)}; to give all of them the same list, repeat it"
            )
        items = tuple(self._pack(each, repr(name)) for each in value)
        self._perform(Order("set_attr", name, ids, items=items))

    def _ask(self, verb: str, name: str, env_ids: Any, payload: bytes = _NONE) -> tuple[Any, ...]:
        order = Order(verb, self._attribute(name), self._ids(env_ids), payload=payload)
        results = self._perform(order).items
        if not all(results):
            raise MissingAttribute(f"{self.plan.env} has no attribute {name!r}")
        return tuple(values.unpack(each, trusted=self._trusted) for each in results)

    def _ids(self, env_ids: object) -> bytes:
        return arguments.env_ids(env_ids, self.num_envs).tobytes()

    def _attribute(self, name: object) -> str:
        if not (isinstance(name, str) and name.isprintable() and len(name) <= _MAX_NAME):
            raise InvalidRequest(f"an attribute's name must be a short string, not {name!r:.60}")
        if not self.plan.spec.python:
            raise MissingAttribute(
                f"{self.plan.env} is a C env, so it has no attribute {name!r}; use pool.get() and "
                "pool.put() for its values"
            )
        return name

    def _pack(self, value: object, what: str) -> bytes:
        return values.pack(value, what, trusted=self._trusted)

    def _spill(self, first: int) -> bytes:
        return self._perform(Order("notes", ids=self._ids([first]))).items[0]

    def _ring_reset(self, flags: Any, values: Any) -> None:
        # Gymnasium's partial resets pass an empty dict, which is worth no round trip each time.
        wanted = self._reset_options
        if wanted != self._held_options or wanted not in (None, _NO_OPTIONS):
            self._send_options(wanted)
        super()._ring_reset(flags, values)

    def _send_options(self, packed: bytes | None) -> bool:
        """Returns whether every worker held some before."""
        self._held_options = b""
        answer = self._perform(Order("reset_options", payload=packed or _NONE))
        self._held_options = packed
        return all(held == b"\1" for held in answer.payloads)
