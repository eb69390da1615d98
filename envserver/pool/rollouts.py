"""The pool's policy -> one call, which every worker plays out for its own envs -> a Rollout.

Each call carries the models. So a rollout's weights are those that it was started with, and a
worker that replaces a dead one needs to be told nothing.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from envserver.pool import arguments, spaces
from envserver.pool.batch import Ended
from envserver.pool.dispatcher import Dispatcher
from envserver.pool.policy import Policy
from envserver.pool.transport import Reply
from envserver.protocol import calls, policies, text
from envserver.protocol.errors import CallOrderError, InvalidRequest, OutOfCapacity
from envserver.protocol.policies import Signature
from envserver.shm import trajectories
from envserver.shm.columns import Column
from envserver.shm.layout import Layout

_MAX_BYTES = 1 << 37  # Half of what the mailbox holds.
_serials = itertools.count(1)

ToDevice = Callable[[NDArray[Any]], Any]


class RolloutEnded(Ended, eq=False):
    """One row for each episode that a rollout ended, by step and then by env. It has no `info`."""

    steps: Any = None
    """The step that ended each one, so that `reward[steps, env_ids]` are their last rewards."""


class Rollout(Struct, eq=False, kw_only=True):
    """Some steps of every env, in arrays shaped (steps, envs, ...). What does not apply is None."""

    obs: Any
    """What each action was chosen on, as are `mask`, `mask_bits`, `player` and `alive`."""
    mask: Any = None
    mask_bits: Any = None
    player: Any = None
    alive: Any = None
    action: Any
    log_prob: Any
    """Summed over an action's parts; 0 for a policy's own `action`."""
    reward: Any
    terminated: Any
    truncated: Any
    outputs: dict[str, Any]
    """Whatever else the policy returned."""
    valid: Any = None
    """False where the action was ignored: in next-step autoreset, or of an agent out of play."""
    state: Any = None
    """The recurrent state that it began with, with no axis of steps; like all that follow."""
    restarted: Any = None
    """Under on_crash="restart": the envs whose episodes were lost just before its first step."""
    next_obs: Any
    """What the next action will be chosen on."""
    next_mask: Any = None
    next_mask_bits: Any = None
    next_player: Any = None
    next_alive: Any = None
    next_state: Any = None
    ended: RolloutEnded
    version: int
    """How many times `set_weights` had been called on the policy that acted."""


class Acting(Struct, frozen=True):
    """A policy for each seat, as the workers have accepted them."""

    seats: tuple[Policy, ...]
    signature: Signature
    serial: int  # The workers clear the recurrent state when it changes.
    version: int = 0


class Rollouts:
    """From a rollout's start until it is received whole, the queue takes no step."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._layout = dispatcher, dispatcher.layout
        self.acting: Acting | None = None
        self._room = 0  # The bytes for each env that the servers have agreed to.

    def set_policy(self, policy: Policy | Sequence[Policy]) -> None:
        count = self._layout.plan.spec.seats
        seats = tuple(policy) if isinstance(policy, list | tuple) else (policy,) * count
        if len(seats) != count or not all(isinstance(each, Policy) for each in seats):
            raise InvalidRequest(
                f"{self._layout.plan.env} takes an envserver.Policy, or a list of {count}, one for "
                f"each seat, not {policy!r:.80}"
            )
        self.acting = Acting(seats, self._load(seats), next(_serials))  # type: ignore[arg-type]

    def set_weights(self, weights: Mapping[str, Any], seat: int | None) -> None:
        acting = self._require_policy()
        seats = list(acting.seats)
        if seat is not None:
            seat = arguments.whole("seat", seat, 0, len(seats) - 1)
            seats[seat] = seats[seat].with_weights(weights)
        elif len(set(seats)) > 1:
            raise InvalidRequest("the seats have policies of their own; say which, with seat=")
        else:
            seats = [seats[0].with_weights(weights)] * len(seats)
        policies.require_size(sum(len(each.model) for each in set(seats)))
        self.acting = replace(acting, seats=tuple(seats), version=acting.version + 1)

    def start(self, steps: int, last_check: Callable[[], None]) -> None:
        """`last_check` is called once nothing else can refuse the rollout."""
        dispatcher, acting = self._dispatcher, self._require_policy()
        steps = arguments.whole("steps", steps, 1, calls.MAX_STEPS)
        dispatcher.require_idle("a rollout")
        blocks = trajectories.blocks(self._layout, acting.signature, steps)
        outline = trajectories.outline(blocks)
        env_bytes = sum(planes * size for planes, size in outline)
        if (size := env_bytes * self._layout.num_envs) > _MAX_BYTES:
            raise OutOfCapacity(
                f"a rollout of {steps:,} steps would take {text.size(size)}, and the limit is "
                f"{text.size(_MAX_BYTES)}; ask for fewer"
            )
        if env_bytes > self._room:  # Now, while a refusal by one server leaves every env as it is.
            self._load(acting.seats, env_bytes)
            self._room = env_bytes
        number = next(_serials)
        call = calls.Rollout(
            *_models(acting.seats), env_bytes, steps, acting.serial, outline, number
        )
        last_check()
        dispatcher.queue.abandon()
        dispatcher.unfinished = number
        dispatcher.rollout = dispatcher.start_call(call), blocks, acting.version

    def receive(self, to_device: ToDevice) -> Rollout:
        """An exception that is not the rollout's own leaves it in flight."""
        dispatcher, queue = self._dispatcher, self._dispatcher.queue
        if not (in_flight := dispatcher.rollout):
            dispatcher.require_playing("recv_rollout()")
            raise CallOrderError("no rollout is in flight; async_rollout() before recv_rollout()")
        finish, blocks, version = in_flight
        try:
            reply = dispatcher.guarded(finish)
        except (InvalidRequest, OutOfCapacity) as error:
            dispatcher.rollout = None
            raise type(error)(f"{error} The rollout is dropped; call reset().") from None
        rollout = _assemble(self._layout, blocks, reply, version, to_device)
        dispatcher.rollout, dispatcher.unfinished, queue.playing = None, 0, True
        return rollout

    def _require_policy(self) -> Acting:
        if not self.acting:
            raise CallOrderError("this pool has no policy; call set_policy() first")
        return self.acting

    def _load(self, seats: Sequence[Policy], env_bytes: int = 0) -> Signature:
        call = calls.LoadPolicy(*_models(seats), max(env_bytes, self._room))
        return msgspec.msgpack.decode(self._dispatcher.call(call).payloads[0], type=Signature)


def _models(seats: Sequence[Policy]) -> tuple[tuple[bytes, ...], tuple[int, ...]]:
    distinct = list(dict.fromkeys(seats))
    policies.require_size(sum(len(each.model) for each in distinct))
    return tuple(each.model for each in distinct), tuple(map(distinct.index, seats))


def _assemble(
    layout: Layout, blocks: list[trajectories.Block], reply: Reply, version: int, move: ToDevice
) -> Rollout:
    table = trajectories.arrays(blocks, reply.rows, layout.num_envs)
    fields: dict[str, Any] = {"action": _actions(layout, table.pop("action"), move)}
    if "restarted" in table:
        fields["restarted"] = table.pop("restarted")[0]
    seen = [each for each in trajectories.results(layout) if each.field in trajectories.SEEN]
    fields |= _by_field(layout, seen, lambda column: move(table[column.name][:-1]))
    last = _by_field(layout, seen, lambda column: move(table[column.name][-1]))
    fields |= {f"next_{name}": value for name, value in last.items()}
    fields |= {name: move(table[name][1:]) for name in trajectories.OUTCOME}
    fields |= {name: move(table[name]) for name in ("log_prob", "valid") if name in table}
    if "state" in table:
        fields["state"], fields["next_state"] = map(move, table["state"])
    prefix = trajectories.OUTPUT
    outputs = {n.removeprefix(prefix): move(table[n]) for n in table if n.startswith(prefix)}
    ended = _ended(layout, reply.payloads, move)
    return Rollout(**fields, outputs=outputs, ended=ended, version=version)


def _by_field(layout: Layout, columns: list[Column], array: Callable[[Column], Any]) -> Any:
    fields = {column.field: array(column) for column in columns if column.field != "obs"}
    leaves = tuple(array(column) for column in columns if column.field == "obs")
    return fields | {"obs": spaces.assemble(layout.plan.spec.observation, leaves or None)}


def _actions(layout: Layout, flat: NDArray[Any], move: ToDevice) -> Any:
    """In the form that `step` takes. Whole numbers get their space's dtype."""
    space = layout.plan.spec.action.stands_for or layout.plan.spec.action
    head, leaves, at = flat.shape[:2], [], 0
    for leaf in space.leaves():
        part = flat.reshape(*head, -1)[..., at : (at := at + leaf.size)]
        part = np.ascontiguousarray(part, leaf.dtype if layout.action_low else flat.dtype)
        leaves.append(move(part.reshape(*head, *leaf.shape)))
    return spaces.assemble(space, tuple(leaves))


def _ended(layout: Layout, payloads: list[bytes], move: ToDevice) -> RolloutEnded:
    records = np.frombuffer(b"".join(payloads), trajectories.ending(layout))
    order = np.argsort(records["step"] * layout.num_envs + records["env_id"], kind="stable")

    def column(each: Column) -> Any:
        array = records[each.name][order]
        return move(array) if each.on_device else array

    ids, fields = records["env_id"][order], _by_field(layout, trajectories.finals(layout), column)
    fields = {"mask": None, "mask_bits": None} | fields
    return RolloutEnded(env_ids=ids, rows=ids, steps=records["step"][order], **fields)
