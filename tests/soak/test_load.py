"""Many pools in turn, and many trainers at once."""

import itertools
import math
import random
import subprocess
import sys

import pytest

from tests.soak.roles import ROLES
from tests.soak.team import ROOT, running_team


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [16, pytest.param(1000, marks=pytest.mark.slow)])
def test_opens_and_closes_leak_nothing(count):
    subprocess.run([sys.executable, "-m", "tests.soak.churn", str(count)], cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_32_trainers_at_once_all_make_progress():
    names = itertools.cycle(name for name, role in ROLES.items() if role.env)
    with running_team(itertools.islice(names, 32), random.Random(0), lease=math.inf) as team:
        for _ in range(5):
            team.await_progress()
        assert len({pool["label"] for pool in team.client.status()["pools"]}) == 32
        assert set(team.tally) == {"batches", "samples"}
