"""The soak, and proof that each of its checks can fail."""

import copy
import operator
import subprocess
import sys

import numpy as np
import psutil
import pytest

from tests.policies import linear
from tests.soak import laws
from tests.soak.blame import Excuses
from tests.soak.census import steady_census
from tests.soak.roles import N_STEP, ROLES
from tests.soak.team import ROOT
from tests.soak.twins import TwinLaw
from tests.support import fixture_env


@pytest.mark.timeout(420)
def test_half_a_minute_of_kills():
    subprocess.run([sys.executable, "-m", "tests.soak", "--seconds=30"], cwd=ROOT, check=True)


def test_one_wrong_number_in_a_batch_is_found(embedded):
    role = ROLES["local-masks"]
    settings = role.settings | {"replay": None}
    law = laws.PoolLaw(role)
    with embedded.open(fixture_env(role.env), role.num_envs, **settings) as pool:
        law.check_reset(pool.reset(seed=0))
        actions = law.actions(slice(None), None)
        batch = pool.step(actions)
    copy.deepcopy(law).check_step(slice(None), actions, batch)
    fields = ["obs", "reward", "terminated", "truncated", "mask", "mask_bits", "env_ids"]
    ended = ["obs", "returns", "lengths", "terminated", "rows", "env_ids"]
    for name, nested in [(x, False) for x in fields] + [(x, True) for x in ended]:
        spoiled = copy.deepcopy(batch)
        array = getattr(spoiled.ended if nested else spoiled, name)
        array.flat[-1] = not array.flat[-1]
        with pytest.raises(laws.WrongResult):
            copy.deepcopy(law).check_step(slice(None), actions, spoiled)


def test_one_wrong_number_in_a_rollout_is_found(embedded):
    role = ROLES["rollouts"]
    law = laws.PoolLaw(role)
    with embedded.open(
        fixture_env(role.env), role.num_envs, workers=0, max_episode_steps=3
    ) as pool:
        pool.set_policy(linear(pool))
        law.check_reset(pool.reset(seed=0))
        rollout = pool.rollout(5)
    rollout.restarted = np.zeros(role.num_envs, bool)
    copy.deepcopy(law).check_rollout(5, rollout)
    for name in ("obs", "next_obs", "action", "reward", "truncated", "ended.obs", "ended.steps"):
        array = operator.attrgetter(name)(spoiled := copy.deepcopy(rollout))
        array.flat[-1] = not array.flat[-1]
        with pytest.raises(laws.WrongResult):
            copy.deepcopy(law).check_rollout(5, spoiled)


def test_one_wrong_number_in_a_sample_is_found(embedded):
    obs = np.array([[3, 0, 0], [2, 1, 2]], np.int32)
    replay = embedded.create_replay("spoiled", 10)
    replay.add(**laws.sieve_rows(obs, laws.most_steps(obs)))
    sample = replay.sample(8)
    replay.delete()
    laws.ReplayLaw().check(sample)
    for name in ("obs", "action", "reward", "next_obs", "discount", "next_mask", "weights"):
        spoiled = copy.deepcopy(sample)
        array = getattr(spoiled, name)
        array.flat[-1] = not array.flat[-1]
        with pytest.raises(laws.WrongResult):
            laws.ReplayLaw().check(spoiled)


def test_one_wrong_number_in_a_sequence_is_found(embedded):
    replay = embedded.create_replay("runs", 1000, N_STEP)
    role = ROLES["local-masks"]
    with embedded.open(fixture_env(role.env), 8, **role.settings | {"replay": replay}) as pool:
        batch = pool.reset(seed=0)
        for _ in range(12):
            batch = pool.step(laws.sieve_action(batch.obs))
    runs = replay.sample_sequences(8, 3)
    replay.delete()
    laws.check_sequences(runs)
    for name in ("obs", "action", "reward", "terminated", "next_obs", "first", "valid"):
        array = getattr(spoiled := copy.deepcopy(runs), name)
        array.flat[-1] = not array.flat[-1]
        with pytest.raises(laws.WrongResult):
            laws.check_sequences(spoiled)


def test_a_batch_that_differs_from_its_twins_is_found(embedded):
    role = ROLES["local-twins"]
    law = TwinLaw(embedded, "Hopper-v5", role)
    with embedded.open("Hopper-v5", role.num_envs, workers=0, **role.settings) as pool:
        law.check_reset(pool.reset(seed=0))
        with pytest.raises(laws.WrongResult, match="obs"):
            law.check_reset(pool.reset(seed=1))


def test_a_kill_explains_its_own_harm_once_and_no_other():
    excuses = Excuses()
    excuses.worker_killed(10.0, pid=7, envs=4)
    crash = {"kind": "error", "at": 11.0, "during": "step", "name": "WorkerCrashed"}
    assert not excuses.covers(crash | {"message": "(pid 77) died"})
    assert not excuses.covers(crash | {"message": "(pid 7) died", "at": 9.0})
    assert not excuses.covers(crash | {"message": "(pid 7) died", "name": "ServerUnavailable"})
    assert excuses.covers(crash | {"message": "(pid 7) died"})
    assert not excuses.covers(crash | {"message": "(pid 7) died"})
    assert excuses.covers({"kind": "restarted", "at": 11.0, "envs": 2})
    assert not excuses.covers({"kind": "restarted", "at": 11.0, "envs": 3})


LEAK = """
import subprocess, tempfile, threading
input()
for _ in range(40):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
segment = tempfile.TemporaryFile(dir="/dev/shm")
segment.truncate(4096)
ballast = b"x" * (32 << 20)
child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
print(flush=True)
input()
"""


def test_the_census_sees_each_kind_of_leak():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", LEAK], **pipes) as leaker:
        before = steady_census(psutil.Process(leaker.pid))
        leaker.stdin.write(b"\n")
        leaker.stdout.readline()
        found = steady_census(psutil.Process(leaker.pid)).growth_since(before)
        leaker.stdin.write(b"\n")
    for kind in ("processes", "threads", "descriptors", "segments", "shared bytes", "memory"):
        assert any(each.startswith(kind) for each in found), found
