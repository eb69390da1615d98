"""What a pool must know beforehand, learnt from an extra env: a reset would disturb a real one."""

import contextlib
import hashlib
import os
import random
import statistics
import struct
import sys
import time
from typing import Any

import numpy as np

from envserver.protocol import values
from envserver.protocol.spec import MAX_MASK_SIZE, EnvSpec, Source, Traits
from envserver.worker.forked import run_forked
from envserver.worker.hosts.gymnasium import spaces
from envserver.worker.hosts.gymnasium.faults import Fault
from envserver.worker.hosts.gymnasium.infos import Infos
from envserver.worker.hosts.gymnasium.making import Env

_LEAST_NOTES_BYTES = 4096
_TIMING_SECONDS = 0.01
_PATIENCE_SECONDS = 0.25
_UNKNOWN_COST_NS = 1e7  # An env that could not be timed so quickly is taken to be slow.


def read_spec(
    env: Env, source: Source, options: dict[str, Any], as_gymnasium: bool, masks: bool
) -> EnvSpec:
    observation = spaces.observation_space(getattr(env, "observation_space", None))
    action = spaces.action_space(getattr(env, "action_space", None))
    infos, info = Infos(source.trusted), {}
    streams = random.getstate(), np.random.get_state()  # Some envs seed these in reset().
    with contextlib.suppress(Exception):  # The trainer's own reset will report it, if it recurs.
        _, given = env.reset(seed=0)
        infos.add(0, given)
        info = given
    random.setstate(streams[0])
    np.random.set_state(streams[1])
    settings = [sorted(options.items()), source.max_episode_steps]
    spec = EnvSpec(name="", observation=observation, action=action)
    return EnvSpec(
        name=env.spec.id if env.spec else type(env.unwrapped).__name__,
        observation=observation,
        action=action,
        has_mask=masks and _is_mask(info.get("action_mask"), spec),
        can_snapshot=source.trusted,
        options_digest=hashlib.sha256(values.pack(settings)).hexdigest(),
        python=True,
        notes_bytes=max(_LEAST_NOTES_BYTES, 2 << len(infos.take()).bit_length()),
        traits=Traits(as_gymnasium, _describe(env)),
    )


def _is_mask(mask: object, spec: EnvSpec) -> bool:
    if mask is None or spec.action.kind not in ("discrete", "multi_discrete"):
        return False
    try:
        return spec.mask_size <= MAX_MASK_SIZE and bool(spaces.pack_mask(mask, spec.mask_size))
    except Fault:
        return False


def _describe(env: Env) -> bytes:
    registration = None
    if spec := env.spec:
        registration = {
            "id": spec.id,
            "entry_point": spec.entry_point if isinstance(spec.entry_point, str) else None,
            "reward_threshold": spec.reward_threshold,
            "nondeterministic": spec.nondeterministic,
            "max_episode_steps": spec.max_episode_steps,
            "kwargs": spec.kwargs,
        }
        if spec.max_episode_steps == sys.maxsize:
            registration["max_episode_steps"] = None
    described = {"metadata": env.metadata, "render_mode": env.render_mode, "spec": registration}
    return values.pack(described, lenient=True)


def cost_ns(env: Env) -> float:
    """One step's cost. It is timed in a fork, which random actions may crash or hang."""
    outcome = run_forked(
        lambda out: os.write(out, struct.pack("d", _time_steps(env))), _PATIENCE_SECONDS
    )
    result = outcome.written
    return float(struct.unpack("d", result)[0]) if result else _UNKNOWN_COST_NS


def _time_steps(env: Env) -> float:
    durations: list[int] = []
    deadline = time.monotonic() + _TIMING_SECONDS
    while not durations or time.monotonic() < deadline:
        action, start = env.action_space.sample(), time.perf_counter_ns()
        _, _, terminated, truncated, _ = env.step(action)
        durations.append(time.perf_counter_ns() - start)
        if terminated or truncated:
            env.reset()
    return statistics.median(durations)
