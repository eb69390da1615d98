"""The timing of a C env, from which its pool's workers are chosen."""

import itertools
import time

from envserver.envs import registry
from envserver.worker.hosts.c import probe
from envserver.worker.hosts.c.host import CHost


def test_a_pause_in_the_first_step_does_not_make_an_env_look_slow(monkeypatch):
    """The clock jumps by a minute there, so no real delay can pass for it."""
    looks, clock = itertools.count(), time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 60 * bool(next(looks)))
    monkeypatch.setattr(probe, "_TIMEOUT_SECONDS", 30)
    assert probe.cost_ns(CHost(registry.find("CartPole-v1"), {})) < 1e6
