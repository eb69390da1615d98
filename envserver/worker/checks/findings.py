"""Runs of an env -> what they show, in plain words."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import Struct

from envserver._native.runner import EnvFailed
from envserver.pool.spaces import bounds
from envserver.protocol.spec import EnvSpec, Space
from envserver.toolchain.compiler import imported_names
from envserver.worker.checks.runs import Bench, Subject, doing
from envserver.worker.checks.warnings import WarningWatcher, saved_pointer, unnamed_log
from envserver.worker.host import Host
from envserver.worker.hosts.c.probe import bare_rate

_ROWS = 67  # One whole block and a part of another.
_ROW_BYTES = 1 << 18  # Of observations, in a run of several envs.
_SPEED_ROWS, _SPEED_BYTES, _SPEED_SECONDS = 1024, 1 << 22, 0.25
_SPARE_BYTES = 1 << 16
_TIMEOUT_SHARE = 0.1
_GLOBAL_STREAMS = {"rand", "srand", "random", "srandom", "drand48", "lrand48", "mrand48", "srand48"}

_Trace = list[list[bytes]]  # A digest for each step and row.


class Finding(Struct):
    verdict: Literal["ok", "note", "FAULT"]
    words: str


class _Survey(Struct):
    """What one run of several envs showed."""

    trace: _Trace
    again: _Trace  # After a second reset with the same seeds.
    faults: list[str]
    warnings: list[str]


def examine(subject: Subject) -> Iterator[Finding]:
    """A fault that spoils the later runs is the last finding."""
    try:
        yield from _findings(subject)
    except EnvFailed as fault:
        yield Finding("FAULT", str(fault))


def _findings(subject: Subject) -> Iterator[Finding]:
    spec = subject.attempt(lambda host: host.spec)
    yield Finding("ok", f"{spec.name} loads: {_describe(spec)}")
    imports = imported_names(Path(subject.source.target))
    if streams := ", ".join(f"{name}()" for name in sorted(imports & _GLOBAL_STREAMS)):
        yield _global_stream(streams, spec)

    first_seconds, seconds = subject.attempt(lambda host: _fenced(host, subject.steps))
    yield Finding("ok", "it stays within its own rows and state")

    count = max(2, min(_envs_within(spec, _ROWS, _ROW_BYTES), _envs_in_time(subject, seconds)))
    survey = subject.attempt(lambda host: _survey(host, count, subject.steps))
    yield from (Finding("FAULT", fault) for fault in survey.faults)
    if not survey.faults:
        yield Finding("ok", "observations are within their space, and no value is NaN or infinite")
    if spec.has_mask:
        yield Finding("ok", "every mask allows an action")
    yield from (Finding("note", warning) for warning in survey.warnings)

    if "time" in imports:
        time.sleep(1)  # So that a seed taken from the clock differs.
    yield _determinism(subject, survey, count, alone=not (streams and spec.resets_itself))
    yield _speed(subject, spec, _envs_in_time(subject, first_seconds))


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


def _fenced(host: Host, steps: int) -> tuple[float, float]:
    """One env, with no neighbour to hide what it writes. Its seconds up to step 1, and in all."""
    bench, first_seconds = Bench(host, 0, 1, guarded=True), 0.0
    for step in bench.play(steps):
        if step == 1:
            first_seconds = bench.seconds
        for place in bench.stray_writes():
            words = f"it writes {place}, into another env's; is .shape too small?"
            raise EnvFailed(f"{_when(step)}, {words}")
    doing("close")
    bench.runner.close()
    return first_seconds, bench.seconds


def _overfilled(bench: Bench) -> Iterator[str]:
    spec, first = bench.spec, bench.ids[:1].tobytes()
    if spec.render_shape:
        doing("render")
        size = math.prod(spec.render_shape) * 3
        bench.runner.render(first, row := memoryview(bytearray(size + _SPARE_BYTES)), len(row))
        if any(row[size:]):
            yield "render writes past the end of its picture"
    doing("get")
    for number, (name, value) in enumerate(spec.values.items()):
        size = value.space.nbytes
        row = memoryview(bytearray(size + _SPARE_BYTES))
        if value.readable:
            bench.runner.get(first, row, len(row), number)
        if any(row[size:]):
            yield f"get writes past the end of the value {name!r}"


# ---- Values. ----


def _survey(host: Host, count: int, steps: int) -> _Survey:
    bench, trace, faults = Bench(host, 0, count), [], dict[tuple[str, bool], str]()
    with np.errstate(over="ignore"):  # In the observation's own dtype, as the trainer's Box is.
        limits = [bounds(space) for space in host.spec.observation.leaves()]
    watched = [*zip(bench.leaves, bench.leaves.values(), limits, strict=True)]
    watched.append(("its reward", bench.rows["reward"], (np.array(-np.inf), np.array(np.inf))))
    watcher = WarningWatcher(bench)
    for step in bench.play(steps):
        trace.append(bench.digests())
        watcher.watch(step)
        for name, rows, (low, high) in watched:
            finite = np.isfinite(rows)
            outside = finite & ((rows < low) | (rows > high))
            for bounded, wrong in ((False, ~finite), (True, outside)):
                if (name, bounded) not in faults and wrong.any():
                    row, *place = map(int, np.argwhere(wrong)[0])
                    words = f"{_when(step)}, {name}{place or ''} is {rows[row, *place]!s}"
                    if bounded:
                        words += f", outside its space of {low[*place]!s} to {high[*place]!s}"
                    faults[name, bounded] = f"{words} (env {row})"
    found = [*faults.values(), *_overfilled(bench), *unnamed_log(host), *saved_pointer(bench)]
    warnings = list(watcher.warnings(steps))
    return _Survey(trace, bench.trace(steps), found, warnings)


def _when(step: int) -> str:
    return f"at step {step}" if step else "at reset"


# ---- Determinism. ----


def _determinism(subject: Subject, survey: _Survey, count: int, alone: bool) -> Finding:
    def trace(first: int, envs: int) -> _Trace:
        return subject.attempt(lambda host: Bench(host, first, envs).trace(subject.steps))

    try:
        cause = "does it read the clock, the system's entropy or memory that it never set?"
        _compare("two runs with the same seed", survey.trace, trace(0, count), cause)
        if alone:
            among = [rows[-len(rows) // count :] for rows in survey.trace]
            last, cause = trace(count - 1, 1), "does it keep state in a global or static variable?"
            _compare("an env alone and the same env among others", among, last, cause)
        subjects = "a new env and a used one, reset with the same seed,"
        cause = "reset leaves something as the last episode had it"
        _compare(subjects, survey.trace, survey.again, cause)
    except EnvFailed as fault:
        return Finding("FAULT", str(fault))
    words = "the same seed gives the same run" + ", whatever the other envs do" * alone
    return Finding("ok", words)


def _compare(subjects: str, one: _Trace, other: _Trace, cause: str) -> None:
    for step, (ours, theirs) in enumerate(zip(one, other, strict=True)):
        if ours != theirs:
            raise EnvFailed(f"it is not deterministic: {subjects} differ {_when(step)}; {cause}")


# ---- Speed. ----


def _speed(subject: Subject, spec: EnvSpec, most: int) -> Finding:
    rows = min(most, _envs_within(spec, _SPEED_ROWS, _SPEED_BYTES)) * spec.row_multiple

    def work(host: Host) -> float:
        doing('a run with masks="off"' if spec.has_mask else f"a run of {rows:,} envs")
        return bare_rate(host, rows, _SPEED_SECONDS)

    try:
        rate = float(f"{subject.attempt(work):.3g}")
    except EnvFailed as fault:
        return Finding("note" if spec.has_mask else "FAULT", f"no speed: {fault}")
    return Finding("ok", f"speed: {rate:,.0f} steps/s on one core, with {rows:,} envs")
