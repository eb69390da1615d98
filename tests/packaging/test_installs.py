"""A wheel, and an install from a git URL, each run the demo away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.download
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_demo(tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)

    run(sys.executable, "-m", "venv", "venv")
    package = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)  # By way of the sdist.
        (package,) = tmp_path.glob("dist/*.whl")
    run("venv/bin/pip", "install", "--quiet", package)
    assert run("venv/bin/envserver", "demo").stdout.count("learned CartPole-v1") == 2
