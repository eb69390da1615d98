"""Runs ray_checks.py where Ray can reach nothing, and nothing that it starts can outlive it.

As it starts, Ray probes outside and cloud metadata addresses. So it gets a network namespace with
only loopback, and a PID namespace, whose processes the kernel kills when the first one ends.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import envserver

pytest.importorskip("ray")

from envserver.adapters.ray import Servers

ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]


@pytest.mark.timeout(420)
@pytest.mark.parametrize("chosen", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_a_cluster_of_two_nodes(short_path, chosen):
    trial = subprocess.run(["env", *ISOLATED, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"Ray runs only in a network namespace, and here: {trial.stderr.strip()}")
    checks = Path(__file__).with_name("ray_checks.py")
    subprocess.run(
        [*ISOLATED, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", chosen, checks],
        env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(short_path)},
        check=True,
        timeout=400,
    )


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"cores": 0}, "cores"),
        ({"cores": 1.5}, "cores"),
        ({"cores": 1, "port": 70_000}, "port"),
        ({"cores": 1, "flags": "--memory=8G"}, "list of strings"),
        ({"cores": 1, "flags": ["--state-dir", "runs"]}, "give state_dir="),
        ({"cores": 1, "state_dir": Path("runs")}, "give an absolute path"),
        ({"cores": 1, "flags": ["--plaintext"]}, "give plaintext=True"),
        ({"cores": 1, "resources": {"CPU": 2}}, "left to cores="),
    ],
)
def test_bad_arguments_are_refused(arguments, said):
    with pytest.raises(envserver.InvalidRequest, match=said):
        Servers(**arguments)


def test_it_never_starts_ray_itself():
    with pytest.raises(envserver.CallOrderError, match=r"ray\.init"):
        Servers(cores=1)
