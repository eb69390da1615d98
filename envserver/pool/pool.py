"""Actions -> the command queue -> a transport -> batches, on the host or through a stager."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from envserver.pool import arguments, finishers, lookups, seeds, snapshots, spaces
from envserver.pool.attributes import Attributes
from envserver.pool.batch import Batch, Ended, LastEpisodes
from envserver.pool.dispatcher import Dispatcher
from envserver.pool.forks import disown_on_fork
from envserver.pool.policy import Policy
from envserver.pool.recording import Extras, Recording
from envserver.pool.rollouts import Rollout, Rollouts
from envserver.pool.states import States
from envserver.pool.transport import Backend, Rows, Transport
from envserver.protocol import calls
from envserver.protocol.errors import CallOrderError, InvalidRequest
from envserver.protocol.timeouts import SLICE_NS

if TYPE_CHECKING:
    from envserver.gpu.stager import Stager


class _Gone:
    """Stands in for what a closed pool had, so that the open one pays for no check."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __getattr__(self, name: str) -> NoReturn:
        raise CallOrderError(self._why)


class Pool:
    """Envs leased from a server. `Client.open` makes one.

    One thread at a time may use a pool; any thread may close it. It keeps its `server` alive.
    """

    def __init__(
        self,
        transport: Transport,
        server: Backend,
        copy: bool,
        stager: "Stager | None",
        extras: Extras | None,
    ) -> None:
        self.plan = plan = transport.layout.plan
        self.num_envs = plan.num_envs
        self.seats = plan.spec.seats
        self.agents = plan.spec.row_multiple  # Consecutive rows that are one env.
        self.buffer_slices = tuple(transport.layout.buffer_slices)
        self.batch_size = plan.batch_size or None
        self.transport = transport.name
        self.feeds_replay = extras is not None
        self.device = stager.device.name if stager else None  # Such as "cuda:0".
        self.staging = stager.staging if stager else None
        self.observation_space, self.action_space = spaces.of_env(plan.spec, server.embedded)
        self._server: object = server
        self._stager = stager
        self._dispatcher = dispatcher = Dispatcher(transport, trusted=server.embedded)
        self._queue = transport.queue
        self._queue.make_batches(Batch, Ended, stager is not None)
        self._attributes = Attributes(dispatcher)
        self._states = States(plan)
        self._rollouts = Rollouts(dispatcher)
        self._finishers = finishers.for_pool(dispatcher)
        self._copy = copy or stager is not None
        self._flush = None if transport.direct else dispatcher.flush
        self._timeout_ns = SLICE_NS if transport.direct else 0
        self._recording = Recording(dispatcher, extras)
        if stager:
            dispatcher.watch = stager.watch
        disown_on_fork(self)

    def __repr__(self) -> str:
        state = "closed" if self.closed else self.transport
        return f"<Pool of {self.num_envs} x {self.plan.env!r}, {state}>"

    # ---- Stepping. ----

    def reset(
        self, seed: seeds.Seed = None, where: Any = None, options: Mapping[str, Any] | None = None
    ) -> Batch:
        """Start new episodes, in every env or `where` a bool array says; return every env.

        A full reset works in any state: it drops the batches in flight, and revives a pool
        whose worker crashed. `options` go to each Python env's reset(), this once.
        """
        self._reset(seed, where, self._attributes.pack_options(options), together=True)
        if options and self.plan.on_crash == "restart":  # Or a later restart would use them.
            self._attributes.send_options()
        return self._receive(None, None)

    def async_reset(self, seed: seeds.Seed = None, where: Any = None) -> None:
        """As `reset`, but the batches then come from `recv`."""
        self._reset(seed, where, self._attributes.pack_options(None), together=False)

    def step(self, actions: Any, *, extras: Any = None, stream: Any = None) -> Batch:
        """Step every env, and wait for the results. The keywords are as in `send`."""
        stager = self._stager
        if extras is not None or self._recording.expects_extras:
            self._write_extras(None, extras, stream)
        if stager:
            actions = self._take_back(stager, None, actions, stream)
        if refusal := self._queue.send(None, actions):
            self._dispatcher.resend(None, actions, refusal)
        if self._flush:
            self._flush(True)
        return self._receive(None, stream)

    def send(
        self, buffer: int | None, actions: Any, *, extras: Any = None, stream: Any = None
    ) -> None:
        """Start stepping a batch's envs, and return at once. `actions` may then be reused.

        `extras` is a dict of arrays with a row for each env, which the replay keeps with the step.
        With a device, `stream` is the one that computes `actions` and reads the batch's views.
        """
        if type(buffer) is not int and buffer is not None:
            buffer = self._checked(buffer)
        if extras is not None or self._recording.expects_extras:
            self._write_extras(self._checked(buffer), extras, stream)
        if self._stager:
            actions = self._take_back(self._stager, self._checked(buffer), actions, stream)
        if refusal := self._queue.send(buffer, actions):
            self._dispatcher.resend(self._checked(buffer), actions, refusal)
        if self._flush:
            self._flush(False)

    def recv(self, buffer: int | None = None, *, stream: Any = None) -> Batch:
        """Wait for a buffer's batch: by default that of the one sent longest ago, or with
        `batch_size` that of the first envs to be ready.

        With copy=False its arrays are read-only views, valid until those envs are sent again.
        With a device, `stream` is the only one that will read it; without one, any may.
        """
        handle = self._queue.choose(self._timeout_ns) if buffer is None and not self._stager else -1
        return self._receive(self._choose(buffer) if handle < 0 else handle, stream)

    def _receive(self, buffer: int | None, stream: Any) -> Batch:
        """A batch that an exception keeps from the trainer is put back in flight."""
        queue = self._queue
        mark = queue.taken
        try:
            batch = None if self._stager else queue.receive(buffer, self._copy, self._timeout_ns)
            batch = batch or self._await(buffer, stream)
            for finish in self._finishers:
                finish(batch)
        except BaseException:
            queue.put_back(mark)
            raise
        return batch

    def drain(self) -> list[Batch]:
        """Receive all that is in flight, oldest first."""
        queue, batches = self._queue, []
        mark = queue.taken
        try:
            if queue.oldest() >= 0:
                self._dispatcher.wait(None)  # So that a failure comes before any is taken.
            while queue.oldest() >= 0:
                batches.append(self.recv())
        except BaseException:
            queue.put_back(mark)
            raise
        return batches

    @property
    def in_flight(self) -> list[int]:
        """The buffers that have been sent and not yet received."""
        return self._queue.in_flight()

    @property
    def turns(self) -> int:
        """For envserver's own use: a count that grows with each step, reset and load."""
        return self._queue.turns

    def unrecorded(self) -> contextlib.AbstractContextManager[None]:
        """Keep the steps that are sent within this block out of the pool's replay.

        Ctrl-C leaves at once, without a word to the workers, so the pool then needs a reset.
        """
        return self._recording.paused()

    def to_host(self, value: Any, *, stream: Any = None, name: str = "the array") -> Any:
        """Device arrays as NumPy's, in dicts and tuples too, once `stream` has computed them."""
        return self._stager.to_host(value, stream, name) if self._stager else value

    # ---- Rollouts. ----

    def set_policy(self, policy: Policy | list[Policy]) -> None:
        """Give the workers a policy to act by, or one for each seat. They try it at once."""
        self._rollouts.set_policy(policy)

    def set_weights(self, weights: Mapping[str, Any], seat: int | None = None) -> None:
        """New weights, such as a module's `state_dict()`, for the rollouts that start from now."""
        self._rollouts.set_weights(weights, seat)

    def rollout(self, steps: int) -> Rollout:
        """Have the policy play every env for so many steps, and return them all."""
        self.async_rollout(steps)
        return self.recv_rollout()

    def async_rollout(self, steps: int) -> None:
        """Start a rollout, and return at once."""

        def give_no_extras() -> None:  # This may settle that the replay has none.
            if self._recording.expects_extras:
                self._write_extras(None, None, None)

        self._rollouts.start(steps, give_no_extras)

    def recv_rollout(self) -> Rollout:
        """Wait for the rollout in flight."""
        stager, dispatcher = self._stager, self._dispatcher
        in_flight, upload = dispatcher.rollout, stager.to_device if stager else np.asarray
        try:
            rollout = self._rollouts.receive(upload)
            self._recording.update()  # An `unrecorded` block may have ended meanwhile.
        except BaseException:
            if in_flight and dispatcher.queue.playing:
                dispatcher.rollout, dispatcher.queue.playing = in_flight, False
            raise
        return rollout

    @contextlib.contextmanager
    def lent_to(self, policy: Policy | list[Policy]) -> Iterator[None]:
        """For envserver's own use: `set_policy`, until the block ends."""
        rollouts = self._rollouts
        before = rollouts.acting
        try:
            rollouts.set_policy(policy)
            yield
        finally:
            rollouts.acting = before

    # ---- States. ----

    def snapshot(self) -> bytes:
        """Every env's state, random stream, step count and statistics."""
        snapshots.require_states(self.plan)
        self._dispatcher.require_idle("snapshot()")
        return snapshots.pack(self.plan, self._dispatcher.call(calls.Save(statistics=True)).items)

    def restore(self, blob: bytes) -> Batch:
        """Go back to a snapshot of a pool of the same envs, and return the batch to act on."""
        snapshots.require_states(self.plan)
        entries = tuple(snapshots.unpack(self.plan, blob))
        return self._load(calls.Load(statistics=True, items=entries), None)

    def get_state(self, env_ids: Any = None) -> NDArray[np.uint8]:
        """A row of bytes for each env, which holds all that its future depends on."""
        snapshots.require_states(self.plan)
        self._dispatcher.require_idle("get_state()")
        ids = arguments.packed_ids(self.to_host(env_ids, name="env_ids"), self.num_envs)
        return self._states.fetch(self._dispatcher, ids)

    def set_state(self, states: Any, env_ids: Any = None) -> Batch:
        """Put rows from `get_state` into any envs, and return every env, as `restore` does."""
        snapshots.require_states(self.plan)
        states, env_ids = self.to_host((states, env_ids), name="states and env_ids")
        ids = arguments.packed_ids(env_ids, self.num_envs)
        return self._load(*self._states.call_to_set(states, ids))

    # ---- Reaching into the envs. ----

    def last_episodes(self) -> LastEpisodes:
        """Each env's latest finished episode, counting the steps that are in flight."""
        return lookups.last_episodes(self._dispatcher)

    def log(self) -> dict[str, float]:
        """The mean of each field that the envs have logged since the last call."""
        return lookups.log(self._dispatcher)

    def get(self, name: str, env_ids: Any = None) -> Any:
        """A named value, with a row per env; or a shared table, as a list of arrays."""
        return lookups.get(self._dispatcher, name, env_ids)

    def put(self, name: str, value: Any, env_ids: Any = None) -> None:
        """Set a named value: one for all of the envs, or a row for each."""
        lookups.put(self._dispatcher, name, value, env_ids)

    def render(self, env_id: int = 0) -> NDArray[np.uint8]:
        """One env as an RGB picture: height x width x 3."""
        return lookups.render(self._dispatcher, self._attributes, env_id)

    def render_all(self) -> list[NDArray[np.uint8]]:
        """For envserver's own use: each env's picture, in few calls."""
        return lookups.render_all(self._dispatcher, self._attributes)

    def action_masks(self, out: NDArray[np.bool_] | None = None) -> NDArray[np.bool_]:
        """Every env's legal actions now, as bools; written into `out` if it is given."""
        return lookups.masks(self._dispatcher, "dense", out)

    def action_mask_bits(self, out: NDArray[np.uint64] | None = None) -> NDArray[np.uint64]:
        """The same, packed: action `a` is bit `a % 64` of word `a // 64`."""
        return lookups.masks(self._dispatcher, "packed", out)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each Python env's result of calling its method `name`, or its attribute of that name."""
        return self.call_on(None, name, *args, **kwargs)

    def call_on(self, env_ids: Any, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`call`, for some envs only."""
        return self._attributes.ask(calls.CallMethod, name, env_ids, arguments=[args, kwargs])

    def get_attr(self, name: str, env_ids: Any = None, *, call: bool = True) -> tuple[Any, ...]:
        """Each env's attribute, through its wrappers. As in Gymnasium, a method is called."""
        if call:
            return self.call_on(env_ids, name)
        return self._attributes.ask(calls.GetAttr, name, env_ids)

    def has_attr(self, name: str, env_ids: Any = None) -> tuple[bool, ...]:
        """Whether each env has the attribute. No method is called."""
        return self._attributes.ask(calls.HasAttr, name, env_ids)

    def observation_spaces(self) -> tuple[Any, ...]:
        """Each env's own, which differ only under make_vec's observation_mode="different"."""
        if not self.plan.spec.has_attributes:
            return (self.observation_space,) * self.num_envs
        return self._attributes.observation_spaces()

    def is_wrapped(self, wrapper: type, env_ids: Any = None) -> tuple[bool, ...]:
        """Whether each env lies within a wrapper of that class."""
        name = f"{wrapper.__module__}.{wrapper.__name__}"
        return self._attributes.ask(calls.IsWrapped, name, env_ids)

    def set_attr(self, name: str, value: Any, env_ids: Any = None) -> None:
        """Set each env's attribute: a list or tuple has one value for each env."""
        self._attributes.set(name, value, env_ids)

    # ---- The end. ----

    @property
    def closed(self) -> bool:
        return isinstance(self._queue, _Gone)

    def close(self) -> None:
        """Close the envs, and free the workers and the memory. Returned arrays stay valid."""
        dispatcher, stager, _server = self._dispatcher, self._stager, self._server
        if isinstance(dispatcher, _Gone):  # Or a forked child's, which must not touch CUDA.
            return
        self._forget("the pool is closed")
        with contextlib.closing(stager) if stager else contextlib.nullcontext():
            dispatcher.transport.close()

    def disown(self) -> None:
        """For envserver's own use, in a forked child."""
        if self._stager:
            self._stager.disown()
        self._forget("this pool belongs to the parent process; open another after the fork")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pool cannot be copied or pickled; use snapshot(), or open another")

    # ---- Off the fast path. ----

    def _forget(self, why: str) -> None:
        gone: Any = _Gone(why)
        self._queue = self._dispatcher = self._attributes = self._rollouts = gone
        self._flush = self._server = self._stager = None
        self._recording.close()
        self._finishers = []

    def _checked(self, buffer: int | None) -> int | None:
        if buffer is None:
            return None
        if isinstance(buffer, np.ndarray | list) and np.ndim(buffer):
            raise InvalidRequest("buffer must be an integer: call send(batch.buffer, actions)")
        buffer = arguments.whole("buffer", buffer, 0, len(self.buffer_slices) - 1)
        if not self._queue.buffers_of(buffer):
            self._dispatcher.require_playing("stepping")
            raise CallOrderError(
                f"no batch with buffer={buffer} awaits its actions; send each batch's `buffer` once"
            )
        return buffer

    def _choose(self, buffer: int | None) -> int:
        """The handle of the batch to receive."""
        queue = self._queue
        if buffer is not None and self.batch_size:
            raise InvalidRequest("with batch_size, recv() chooses the envs; give it no buffer")
        buffer = self._checked(buffer)
        self._dispatcher.require_playing("recv()")
        if queue.oldest() < 0 if buffer is None else buffer not in queue.in_flight():
            subject = "no buffer is" if buffer is None else f"buffer {buffer} is not"
            raise CallOrderError(f"{subject} in flight; send() or async_reset() before recv()")
        if self.batch_size:
            return self._dispatcher.wait_for(lambda timeout_ns: queue.choose(timeout_ns) + 1) - 1
        return queue.oldest() if buffer is None else buffer

    def _await(self, buffer: int | None, stream: Any) -> Batch:
        queue, stager, arrays = self._queue, self._stager, None
        if stager:
            arrays = stager.collect(queue.buffers_of(buffer), stream, self._dispatcher.wait)
        else:
            self._dispatcher.wait(buffer)
        if not (batch := queue.receive(buffer, self._copy, 0)):
            raise CallOrderError("another thread took this batch; use a pool from one at a time")
        if stager and arrays:
            stager.fill(batch, arrays)
        return batch

    def _write_extras(self, buffer: int | None, extras: Any, stream: Any) -> None:
        self._dispatcher.require_sendable(buffer)
        if writer := self._recording.writer():
            extras = self.to_host(extras, stream=stream, name="extras")
            buffers = self._queue.buffers_of(buffer)
            self._recording.expects_extras = writer.write(self._dispatcher, buffers, extras)

    def _take_back(self, stager: "Stager", buffer: int | None, actions: Any, stream: Any) -> Any:
        """The actions on the host, once no kernel reads the views of their buffers."""
        self._dispatcher.require_playing("stepping")
        return stager.take_back(self._queue.buffers_of(buffer), actions, stream)

    def _reset(self, seed: seeds.Seed, where: Any, options: bytes, together: bool) -> None:
        flags, values = seeds.plan_reset(seed, self.num_envs, self.plan.spec)
        if where is None:
            self._start_over()
        else:
            where = arguments.flags("where", self.to_host(where, name="where"), self.num_envs)
            flags[~where] = seeds.KEEP
            seeds.check_partial_reset(flags, self.plan)
            self._dispatcher.require_idle("reset(where=...)")
        self._attributes.send_options(options)
        self._ring_reset(flags, values, together)

    def _ring_reset(self, flags: Any, values: Any, together: bool) -> None:
        if self._stager:
            self._stager.release(self._queue.buffers_of(None), None)
        self._dispatcher.reset(flags, values, together)

    def _load(self, call: calls.Call, rows: Rows | None) -> Batch:
        if call.ids is None:
            self._start_over()
        else:
            self._dispatcher.require_idle("set_state() on some envs")
            self._queue.abandon()  # Until the load is known to be whole.
        try:
            self._dispatcher.call(call, rows)
        except InvalidRequest as error:
            raise InvalidRequest(f"{error} Call reset(), or load every env again.") from None
        self._ring_reset(seeds.KEEP, 0, together=True)
        return self._receive(None, None)

    def _start_over(self) -> None:
        if self._stager:
            self._stager.revive()
        self._dispatcher.start_over()
        self._recording.update()
