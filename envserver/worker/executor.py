"""One slot's envs: the command ring -> the runner for steps and resets, `_carry_out` for calls."""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

from envserver._native.runner import CALLED, IDLE, EnvFailed, Runner
from envserver.protocol import calls
from envserver.protocol import messages as m
from envserver.protocol.errors import EnvServerError, InvalidRequest, WorkerCrashed
from envserver.protocol.replay_spec import Contents
from envserver.shm.layout import COUNTS, Layout
from envserver.shm.mailbox import Entry, Mailbox
from envserver.worker.host import Host
from envserver.worker.rollouts.loading import load_collector

if TYPE_CHECKING:
    from envserver.worker.recording import Recording


class Executor:
    """A worker runs one, and so does a trainer with workers=0."""

    def __init__(
        self, host: Host, memory: mmap.mmap, layout: Layout, slot: int, mailbox: Mailbox
    ) -> None:
        self._host, self._layout, self._slot, self._mailbox = host, layout, slot, mailbox
        self._advance: tuple[int, calls.Rollout, Callable[[], m.Answer | None]] | None = None
        self._death: str | None = None
        self._failed = False
        self._recording: Recording | None = None
        self._rows_to_put: list[Entry] | None = None
        with self._setting_up():
            driver = host.driver(memory, layout)
            self.runner = Runner(memory, layout, slot, driver, int.from_bytes(os.urandom(8)))
        self._replacing = set(self.runner.replacing())
        self._collector = cache(partial(load_collector, self.runner, memory, layout, slot))

    def start(self, death: str | None = None) -> None:
        """Make the envs, and skip any commands on the ring.

        Given `death`, the story of the worker that this replaces, take those commands up instead.
        """
        self._death = death
        if death is None:
            with self._setting_up():
                self.runner.initialise()
            while self.runner.complete():
                pass

    def tables(self) -> tuple[bytes, ...]:
        """Each of the env's shared tables."""
        asked = (calls.ReadTable(name) for name in self._host.spec.tables)
        return tuple(self._host.carry_out(each, self.runner).payloads[0] for each in asked)

    def record_into(self, descriptor: int, contents: Contents) -> None:
        """Feed the replay that has this segment."""
        from envserver.worker.recording import Recording  # Most workers can start without it.

        self._recording = Recording(self.runner, self._layout, self._slot, descriptor, contents)
        self._recording.switch(True)

    def serve(self, duration_ns: int) -> bool:
        """Follow the ring for a while, and say whether more may be waiting. Raises EnvFailed."""
        try:
            why = self.runner.serve(duration_ns)
            answered = why == CALLED and self._take_call()
        except EnvFailed:
            self._failed = True
            raise
        if answered:
            self.runner.complete()
            self._advance = None
        elif why not in (IDLE, CALLED):
            self._take_over({why})
        return why != IDLE

    def stop_recording(self) -> None:
        """After a failure the rows are half written, so nothing more is stored from them."""
        if self._recording and not self._failed:
            self._recording.switch(False)

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        try:
            yield
        except (EnvFailed, EnvServerError) as error:
            raise InvalidRequest(f"{self._layout.plan.env} could not be set up: {error}") from None

    def _take_call(self) -> bool:
        """Whether it has its answer. A rollout takes many turns, so that signals are heard."""
        number = (self.runner.answered + 1) % COUNTS
        if self._mailbox.has_answer(self._slot, number):  # Its worker died just after.
            return True
        if answer := self._answer(number):
            self._mailbox.answer(self._slot, number, answer)
        return answer is not None

    def _answer(self, number: int) -> m.Answer | m.Failure | None:
        """A refusal by the env or the policy is an InvalidRequest, and the worker lives on."""
        try:
            if not self._advance or self._advance[0] != number:
                if not (begun := self._mailbox.begin(self._slot, number)):
                    raise WorkerCrashed(self._death)
                call, rows = begun
                if self._replacing:
                    self._take_over(set(self._replacing) if call.writes_results else set())
                if not isinstance(call, calls.Rollout):
                    return self._carry_out(call, rows)
                self._advance = number, call, self._collector().start(call, rows)
            _, rollout, advance = self._advance
            if self._mailbox.is_dropped(rollout):  # Between steps, so a replay has whole ones.
                raise InvalidRequest("the rollout was stopped.")
            return advance()
        except EnvServerError as error:
            return m.Failure.of(error)

    def _take_over(self, runs: set[int]) -> None:
        """Set again what was set on the dead worker's envs.

        What writes rows waits for each run's first command: the trainer may be reading them.
        """
        if self._rows_to_put is None:
            journal = list(self._mailbox.journal())
            self._rows_to_put = [entry for entry in journal if entry[0].writes_results]
            self._repeat([entry for entry in journal if not entry[0].writes_results])
        for run in runs:
            self.runner.take_over(run, partial(self._repeat, self._rows_to_put))
        self._replacing -= runs

    def _repeat(self, entries: list[Entry]) -> None:
        for call, rows in entries:
            with contextlib.suppress(InvalidRequest):  # The trainer heard of it the first time.
                self._carry_out(call, memoryview(rows))

    def _carry_out(self, call: calls.Call, rows: memoryview) -> m.Answer:
        runner, spec, ids = self.runner, self._host.spec, call.ids
        size = call.row_bytes(spec)
        try:
            match call:
                case calls.Get(name) if spec.values[name].readable:
                    runner.get(ids, rows, size, list(spec.values).index(name))
                case calls.Put(name) if spec.values[name].writable:
                    runner.put(ids, rows, size, list(spec.values).index(name))
                case calls.Get(name) | calls.Put(name):
                    verb = type(call).__name__.lower()
                    raise InvalidRequest(f"{spec.name} has no {verb} for {name!r}")
                case calls.SetState() if size:
                    runner.set_state(ids, rows, size)
                case calls.GetState(tag) if size:
                    runner.get_state(ids, rows, size, tag)
                case calls.LastEpisodes():
                    runner.last_episodes(ids, rows)
                case calls.Render() if size:
                    runner.render(ids, rows, size)
                case calls.Save(statistics) if spec.states != "pickled":
                    return m.Answer(tuple(runner.save(ids, statistics)))
                case calls.Load(statistics):
                    runner.load(ids, list(call.items), statistics)
                case calls.LoadPolicy():
                    return self._collector().check(call)
                case calls.Record(on):
                    if self._recording:
                        self._recording.switch(on)
                case calls.RecordExtras(width):
                    if not self._recording:
                        raise InvalidRequest("this pool feeds no replay, so it takes no extras")
                    self._recording.take_extras(width)
                case _:
                    return self._host.carry_out(call, runner)
        except (EnvFailed, IndexError) as error:
            refusal = InvalidRequest(f"{spec.name}: {error}")
            refusal.accepted = tuple(runner.accepted) if call.lasting else ()
            raise refusal from None
        return m.Answer()
