"""A Python env's attributes, methods and reset options, as calls."""

from collections.abc import Mapping
from typing import Any

import msgspec

from envserver.pool import arguments, spaces
from envserver.pool.dispatcher import Dispatcher
from envserver.protocol import calls, values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import SpaceWithState

_MAX_NAME = 200
_NO_OPTIONS = values.pack({})
_NONE = values.pack(None)


class MissingAttribute(InvalidRequest, AttributeError):
    """The env has no attribute of that name."""


class Attributes:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._plan = dispatcher, dispatcher.layout.plan
        self._trusted = dispatcher.trusted
        self._held_options = _NONE  # The workers'; empty when that is not known.

    def ask(
        self, kind: type[calls.OfAttribute], name: str, env_ids: Any, **sent: object
    ) -> tuple[Any, ...]:
        """Each env's result. `sent` are the call's other fields, which are packed here."""
        name, ids = self._checked(name), arguments.packed_ids(env_ids, self._plan.num_envs)
        fields: Any = {
            key: self._pack(each, f"the {key} of {name!r}") for key, each in sent.items()
        }
        results = self._dispatcher.call(kind(name, ids=ids, **fields)).items
        if not all(results):
            raise MissingAttribute(f"{self._plan.env} has no attribute {name!r}")
        return tuple(values.unpack(each, trusted=self._trusted) for each in results)

    def set(self, name: str, value: Any, env_ids: Any) -> None:
        if not isinstance(value, list | tuple):
            self.ask(calls.SetAttr, name, env_ids, value=value)
            return
        name, ids = self._checked(name), arguments.packed_ids(env_ids, self._plan.num_envs)
        if len(value) != (count := self._plan.num_envs if ids is None else len(ids) // 8):
            raise InvalidRequest(
                f"a list or tuple has one value for each of the {count} envs, not {len(value)}; "
                "to give all of them the same list, repeat it"
            )
        items = tuple(self._pack(each, repr(name)) for each in value)
        self._dispatcher.call(calls.SetAttr(name, ids=ids, items=items))

    def observation_spaces(self) -> tuple[Any, ...]:
        items = self._dispatcher.call(calls.DescribeObservations()).items
        return tuple(
            spaces.to_gymnasium(each.space, values.unpack(each.state, trusted=self._trusted))
            for each in (msgspec.msgpack.decode(item, type=SpaceWithState) for item in items)
        )

    def pack_options(self, options: object) -> bytes:
        """A reset's options, checked."""
        if options is None:
            return _NONE
        if not isinstance(options, Mapping):
            raise InvalidRequest(f"options must be a dict, not {options!r:.60}")
        if options and not self._plan.spec.has_attributes:
            raise InvalidRequest(
                f"{self._plan.env} takes no reset option {next(iter(options))!r}; use options= "
                "when making it, or pool.put() after the reset"
            )
        return self._pack(dict(options), "options") if self._plan.spec.has_attributes else _NONE

    def send_options(self, packed: bytes = _NONE) -> None:
        # Gymnasium's partial resets pass an empty dict, which is worth no round trip each time.
        if packed != self._held_options or packed not in (_NONE, _NO_OPTIONS):
            self._held_options = b""
            self._dispatcher.call(calls.ResetOptions(packed))
            self._held_options = packed

    def _checked(self, name: object) -> str:
        if not (isinstance(name, str) and name.isprintable() and len(name) <= _MAX_NAME):
            raise InvalidRequest(f"an attribute's name must be a short string, not {name!r:.60}")
        if not self._plan.spec.has_attributes:
            raise MissingAttribute(
                f"{self._plan.env} is a C env or a vector env, so its envs have no attribute "
                f"{name!r}; use pool.get() and pool.put() for a C env's values"
            )
        return name

    def _pack(self, value: object, what: str) -> bytes:
        return values.pack(value, what, trusted=self._trusted)
