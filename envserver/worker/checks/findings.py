"""Runs of an env -> what they show, in plain words."""

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from envserver.pool.spaces import bounds
from envserver.protocol.spec import EnvSpec, Space
from envserver.toolchain.compiler import imported_names
from envserver.worker.checks.runs import Attempt, Bench, Subject, attempt, leaf_name
from envserver.worker.checks.warnings import WarningWatcher, saved_pointer, unnamed_log
from envserver.worker.hosts.c.host import CHost
from envserver.worker.hosts.c.probe import bare_rate

_ROWS = 67  # One whole block and a part of another.
_ROW_BYTES = 1 << 18  # Of observations, in a run of several envs.
_SPEED_ROWS, _SPEED_BYTES, _SPEED_SECONDS = 1024, 1 << 22, 0.25
_SPARE_BYTES = 1 << 16
_TIMEOUT_SHARE = 0.1
_GLOBAL_STREAMS = {"rand", "srand", "random", "srandom", "drand48", "lrand48", "mrand48", "srand48"}

_Doing = Callable[[str], None]
_Trace = list[list[bytes]]  # A digest for each step and row.


class Finding(Struct):
    verdict: Literal["ok", "note", "FAULT"]
    words: str


class _SingleRun(Struct):
    """What a run of one env showed."""

    fault: str = ""
    first_seconds: float = 0.0  # Of its init, its reset and one step.
    seconds: float = 0.0


class _Survey(Struct):
    """What one run of several envs showed."""

    trace: _Trace
    again: _Trace  # After a second reset with the same seeds.
    faults: list[str]
    warnings: list[str]


def examine(subject: Subject) -> Iterator[Finding]:
    """A fault that spoils the later runs is the last finding."""
    loaded = attempt(subject, lambda host, _: host.spec)
    if not (spec := loaded.result):
        yield Finding("FAULT", loaded.fault)
        return
    yield Finding("ok", f"{spec.name} loads: {_describe(spec)}")
    imports = imported_names(Path(subject.source.target))
    if streams := ", ".join(f"{name}()" for name in sorted(imports & _GLOBAL_STREAMS)):
        yield _global_stream(streams, spec)

    fenced = attempt(subject, lambda host, doing: _fenced(host, doing, subject.steps))
    single = fenced.result or _SingleRun(fenced.fault)
    if single.fault:
        yield Finding("FAULT", single.fault)
        return
    yield Finding("ok", "it stays within its own rows and state")

    count = max(
        2, min(_envs_within(spec, _ROWS, _ROW_BYTES), _envs_in_time(subject, single.seconds))
    )
    first = attempt(subject, lambda host, doing: _survey(host, doing, count, subject.steps))
    if not (survey := first.result):
        yield Finding("FAULT", first.fault)
        return
    yield from (Finding("FAULT", fault) for fault in survey.faults)
    if not survey.faults:
        yield Finding("ok", "observations are within their space, and no value is NaN or infinite")
    if spec.has_mask:
        yield Finding("ok", "every mask allows an action")
    yield from (Finding("note", warning) for warning in survey.warnings)

    if "time" in imports:
        time.sleep(1)  # So that a seed taken from the clock differs.
    yield _determinism(subject, survey, count, alone=not (streams and spec.resets_itself))
    yield _speed(subject, spec, _envs_in_time(subject, single.first_seconds))


def _describe(spec: EnvSpec) -> str:
    def shape(space: Space) -> str:
        return f"{space.dtype}{list(space.shape)}"

    action = spec.action
    choices = " x ".join(str(high + 1) for high in action.high)
    parts = [
        f"observations {', '.join(map(shape, spec.observation.leaves()))}",
        f"actions {shape(action)}" if action.kind == "box" else f"{choices} actions",
        f"{spec.seats} seats" * (spec.seats > 1),
        f"{spec.row_multiple} agents to an env" * (spec.row_multiple > 1),
    ]
    return "; ".join(filter(None, parts))


def _global_stream(streams: str, spec: EnvSpec) -> Finding:
    words = f"it calls {streams}, whose one stream all envs of a worker share"
    if spec.resets_itself:
        return Finding("note", f"{words}: a run repeats only with the same number of workers")
    return Finding("FAULT", f"{words} and no seed reaches; use es_uniform or es_below on env->rng")


def _envs_within(spec: EnvSpec, rows: int, size: int) -> int:
    return max(1, min(rows, size // spec.observation.nbytes) // spec.row_multiple)


def _envs_in_time(subject: Subject, seconds_each: float) -> int:
    """A slow env gets fewer copies, so that it is not taken for one that hangs."""
    return max(1, int(subject.timeout * _TIMEOUT_SHARE / max(seconds_each, 1e-9)))


# ---- Writes out of bounds. ----


def _fenced(host: CHost, doing: _Doing, steps: int) -> _SingleRun:
    """One env, with no neighbour to hide what it writes."""
    bench, first_seconds = Bench(host, 0, 1, doing, guarded=True), 0.0
    for step in bench.play(steps):
        if step == 1:
            first_seconds = bench.seconds
        for place in bench.stray_writes():
            words = f"it writes {place}, into another env's; is .shape too small?"
            return _SingleRun(f"{_when(step)}, {words}")
    doing("close")
    bench.runner.close()
    return _SingleRun("", first_seconds, bench.seconds)


def _overfilled(bench: Bench) -> Iterator[str]:
    spec, first = bench.spec, bench.ids[:1].tobytes()
    if spec.render_shape:
        bench.doing("render")
        size = math.prod(spec.render_shape) * 3
        bench.runner.render(first, row := memoryview(bytearray(size + _SPARE_BYTES)), len(row))
        if any(row[size:]):
            yield "render writes past the end of its picture"
    bench.doing("get")
    for number, (name, value) in enumerate(spec.values.items()):
        size = value.space.nbytes
        row = memoryview(bytearray(size + _SPARE_BYTES))
        if value.readable:
            bench.runner.get(first, row, len(row), number)
        if any(row[size:]):
            yield f"get writes past the end of the value {name!r}"


# ---- Values. ----


def _survey(host: CHost, doing: _Doing, count: int, steps: int) -> _Survey:
    bench = Bench(host, 0, count, doing, guarded=False)
    spec, trace, faults = host.spec, [], dict[tuple[str, bool], str]()
    watched = [
        (leaf_name(spec, number), bench.leaves[number], _bounds(space))
        for number, space in enumerate(spec.observation.leaves())
    ]
    watched.append(("its reward", bench.rows["reward"], (np.array(-np.inf), np.array(np.inf))))
    watcher = WarningWatcher(bench)
    for step in bench.play(steps):
        trace.append(bench.digests())
        watcher.watch(step)
        for name, rows, (low, high) in watched:
            finite = np.isfinite(rows)
            for bounded, wrong in (
                (False, ~finite),
                (True, finite & ((rows < low) | (rows > high))),
            ):
                if (name, bounded) not in faults and wrong.any():
                    row, *place = map(int, np.argwhere(wrong)[0])
                    words = f"{_when(step)}, {name}{place or ''} is {rows[row, *place]!s}"
                    if bounded:
                        ends = (
                            np.broadcast_to(end, rows.shape)[row, *place] for end in (low, high)
                        )
                        words += ", outside its space of {!s} to {!s}".format(*ends)
                    faults[name, bounded] = f"{words} (env {row})"
    found = [*faults.values(), *_overfilled(bench), *unnamed_log(host), *saved_pointer(bench)]
    warnings = list(watcher.warnings(steps))
    return _Survey(trace, [bench.digests() for _ in bench.play(steps)], found, warnings)


def _bounds(space: Space) -> tuple[NDArray[Any], NDArray[Any]]:
    """In the observation's own dtype, as the trainer's Box has them."""
    with np.errstate(over="ignore"):
        return bounds(space)


def _when(step: int) -> str:
    return f"at step {step}" if step else "at reset"


# ---- Determinism. ----


def _determinism(subject: Subject, survey: _Survey, count: int, alone: bool) -> Finding:
    def trace(first: int, envs: int) -> Attempt[_Trace]:
        def work(host: CHost, doing: _Doing) -> _Trace:
            bench = Bench(host, first, envs, doing, guarded=False)
            return [bench.digests() for _ in bench.play(subject.steps)]

        return attempt(subject, work)

    repeat = trace(0, count)
    if repeat.result != survey.trace:
        cause = "does it read the clock, the system's entropy or memory that it never set?"
        return _first_difference("two runs with the same seed", survey.trace, repeat, cause)
    if alone:
        last = trace(count - 1, 1)
        among = [rows[-len(rows) // count :] for rows in survey.trace]
        if last.result != among:
            cause = "does it keep state in a global or static variable?"
            return _first_difference(
                "an env alone and the same env among others", among, last, cause
            )
    if survey.again != survey.trace:
        cause = "reset leaves something as the last episode had it"
        subjects = "a new env and a used one, reset with the same seed,"
        return _first_difference(subjects, survey.trace, Attempt(survey.again), cause)
    return Finding(
        "ok", "the same seed gives the same run" + ", whatever the other envs do" * alone
    )


def _first_difference(
    subjects: str, expected: _Trace, other: Attempt[_Trace], cause: str
) -> Finding:
    if other.result is None:
        return Finding("FAULT", other.fault)
    step = next(i for i, rows in enumerate(other.result) if rows != expected[i])
    return Finding("FAULT", f"it is not deterministic: {subjects} differ {_when(step)}; {cause}")


# ---- Speed. ----


def _speed(subject: Subject, spec: EnvSpec, most: int) -> Finding:
    rows = min(most, _envs_within(spec, _SPEED_ROWS, _SPEED_BYTES)) * spec.row_multiple

    def work(host: CHost, doing: _Doing) -> float:
        doing('a run with masks="off"' if spec.has_mask else f"a run of {rows:,} envs")
        return bare_rate(host, rows, _SPEED_SECONDS)

    timed = attempt(subject, work)
    if not timed.result:
        return Finding("note" if spec.has_mask else "FAULT", f"no speed: {timed.fault}")
    rate = float(f"{timed.result:.3g}")
    return Finding("ok", f"speed: {rate:,.0f} steps/s on one core, with {rows:,} envs")
