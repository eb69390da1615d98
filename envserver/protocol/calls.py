"""Worker calls: all that a worker does besides steps and resets.

To add one, declare it here, and give it a case in worker/executor.py or in a host's `carry_out`.
Every transport carries it as it is.
"""

import functools
import math
import operator
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from envserver.protocol import messages as m
from envserver.protocol import text
from envserver.protocol.spec import MAX_SEATS, EnvSpec, Natural, Plan

MAX_STEPS = 1 << 30  # Of one rollout.


class Call(m.Message, kw_only=True, omit_defaults=True):
    """It goes to the workers that have the envs in `ids`, and an `Answer` comes back.

    Data of one size for each env travels beside it, as rows. Any other goes in `items`.
    """

    ids: bytes | None = None  # int64s; None for every env.
    items: tuple[bytes, ...] = ()  # Empty, or one for each env.

    sends_rows: ClassVar[bool] = False  # Otherwise its rows come back.
    writes_results: ClassVar[bool] = False  # It may change the segment's result columns.
    lasting: ClassVar[bool] = False  # A dead worker's replacement repeats it.
    restarts: ClassVar[bool] = False  # If its worker dies within it, the replacement begins anew.

    def row_bytes(self, spec: EnvSpec) -> int:
        return 0

    def blocks(self, spec: EnvSpec) -> tuple[tuple[int, int], ...]:
        """Its rows are arrays of (planes, envs, bytes), end to end. Each one's planes and bytes."""
        return ((1, self.row_bytes(spec)),)

    def memory_bytes(self, plan: Plan) -> int:
        """What the server must set aside for it, beyond the pool's own memory."""
        return 0


class _Named(Call):
    name: Annotated[str, Meta(max_length=200)]


class LastEpisodes(Call):
    """A row is an int64 length, then a float64 return for each seat."""

    def row_bytes(self, spec: EnvSpec) -> int:
        return 8 + 8 * spec.seats


class Log(Call):
    """Each worker's payload maps a field's name to its sum and count."""


class Record(Call):
    """Whether steps feed the pool's replay."""

    on: bool
    lasting = True


class RecordExtras(Call):
    """Each step from now on comes with the replay's extras, of so many bytes for each env."""

    width: Annotated[int, Meta(ge=1)]
    lasting = True


class Save(Call):
    """Each item of the answer is an env's state; with `statistics`, its last episode's too."""

    statistics: bool


class Load(Call):
    """The items are those that `Save` gave. Follow it with a reset of no env."""

    statistics: bool
    writes_results = True


# ---- Rollouts. ----


class LoadPolicy(Call):
    """Each worker tries the models, and its payload is their policies.Signature."""

    models: Annotated[tuple[bytes, ...], Meta(max_length=MAX_SEATS)]
    seats: tuple[int, ...]  # Each one's model.
    env_bytes: Natural  # Of the longest rollout to come.
    restarts = True

    def memory_bytes(self, plan: Plan) -> int:
        """The rows and a copy; the models here, and as each worker reads, checks and runs them."""
        return 2 * plan.num_envs * self.env_bytes + (1 + 3 * plan.slots) * sum(
            map(len, self.models)
        )


class Rollout(LoadPolicy):
    """Its rows, and each worker's payload of endings, are as shm/trajectories.py says."""

    steps: Annotated[int, Meta(ge=1, le=MAX_STEPS)]
    serial: Natural  # Of the policy, whose recurrent state lasts while this stays the same.
    outline: tuple[tuple[Natural, Natural], ...]
    number: Annotated[int, Meta(ge=1, le=2**62)]  # New for each, so that one can be dropped.
    writes_results = True

    def row_bytes(self, spec: EnvSpec) -> int:
        return self.env_bytes

    def blocks(self, spec: EnvSpec) -> tuple[tuple[int, int], ...]:
        return self.outline


# ---- For C envs. ----


class _OfValue(_Named):
    def row_bytes(self, spec: EnvSpec) -> int:
        if self.name not in spec.values:
            raise text.unknown("value", self.name, spec.values)
        return spec.values[self.name].space.nbytes


class Get(_OfValue):
    pass


class Put(_OfValue):
    sends_rows = writes_results = lasting = True


class ReadTable(_Named):
    """The payload lists each array's dtype, shape and bytes."""


class Render(Call):
    def row_bytes(self, spec: EnvSpec) -> int:
        return 3 * math.prod(spec.render_shape or (0,))


class _OfStates(Call):
    def row_bytes(self, spec: EnvSpec) -> int:
        return spec.state_row_bytes


class GetState(_OfStates):
    """`Save` for states of one size, as rows that start with `tag`."""

    tag: Annotated[int, Meta(ge=0)] = 0


class SetState(_OfStates):
    sends_rows = writes_results = True


# ---- For envs that have attributes. Values are as values.pack makes them. ----


class GetAttr(_Named):
    """Each item of the answer is an env's value, or empty if it has none of that name."""


class HasAttr(_Named):
    pass


class IsWrapped(_Named):
    """`name` is a wrapper's module and class."""


class CallMethod(_Named):
    arguments: bytes  # [args, kwargs]


class SetAttr(_Named):
    value: bytes = b""  # For all of the envs, unless there are items.
    lasting = True


OfAttribute = GetAttr | HasAttr | IsWrapped | CallMethod | SetAttr


class ResetOptions(Call):
    """What the envs' next resets get as `options`."""

    options: bytes
    lasting = True


class FetchInfos(Call):
    """Its one id is a spill's first, and the answer's item the infos that had no room."""


class HoldActions(Call):
    """The items are packed actions that have no room in their rows, for the envs' next step."""


class DescribeObservations(Call):
    """Each item of the answer is an env's own observation space, as a `SpaceWithState`."""


def _kinds(kind: type[Call]) -> list[type[Call]]:
    found = [each for child in kind.__subclasses__() for each in (child, *_kinds(child))]
    return [each for each in found if not each.__name__.startswith("_")]


AnyCall: Any = functools.reduce(operator.or_, _kinds(Call))
decode_call = msgspec.msgpack.Decoder(AnyCall).decode
decode_answer = msgspec.msgpack.Decoder(m.Answer | m.Failure).decode
