"""Fresh installs: a wheel, a git URL, conda-forge's Python, and the oldest dependencies."""

import functools
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TEST_TOOLS = ["hypothesis", "pettingzoo", "psutil", "pytest", "pytest-timeout"]

pytestmark = [pytest.mark.download, pytest.mark.timeout(1800)]


def run_in(folder, *command):
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    return done


def assert_demo_and_contract_pass(folder, *flags):
    """With the package in `folder`/venv, on a copy of the tests that has no source beside it."""
    assert run_in(folder, "venv/bin/envserver", "demo").stdout.count("learned CartPole-v1") == 2
    shutil.copytree(ROOT / "tests", folder / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    run_in(folder, "venv/bin/python", "-m", "pytest", "-q", "tests/contract", *flags)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_demo(tmp_path, source):
    run = functools.partial(run_in, tmp_path)
    run(sys.executable, "-m", "venv", "venv")
    package = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)  # By way of the sdist.
        (package,) = tmp_path.glob("dist/*.whl")
    run("venv/bin/pip", "install", "--quiet", package)
    assert run("venv/bin/envserver", "demo").stdout.count("learned CartPole-v1") == 2


@pytest.mark.skipif(not shutil.which("micromamba"), reason="it needs micromamba")
def test_conda_forges_newest_python(tmp_path):
    run = functools.partial(run_in, tmp_path)
    channel = ["--override-channels", "--channel", "conda-forge"]
    run("micromamba", "create", "--yes", "--prefix", tmp_path / "venv", *channel, "python", "pip")
    build = f"-Cbuild-dir={tmp_path / 'build'}"
    run("venv/bin/python", "-m", "pip", "install", "--quiet", build, ROOT, *TEST_TOOLS)
    # ONNX Runtime's wheels come months after a new Python.
    assert_demo_and_contract_pass(tmp_path, "--ignore=tests/contract/test_rollouts.py")


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 2.0 has no wheel for it")
def test_every_dependency_at_its_lower_bound(tmp_path):
    run = functools.partial(run_in, tmp_path)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    declared = project["build-system"]["requires"] + project["project"]["dependencies"]
    declared += project["project"]["optional-dependencies"]["rollouts"]
    assert all(">=" in each for each in declared)
    oldest = [each.replace(">=", "==") for each in declared]
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", "cmake", "ninja", *oldest, *TEST_TOOLS)
    build = ["--no-build-isolation", f"-Cbuild-dir={tmp_path / 'build'}"]
    run("venv/bin/pip", "install", "--quiet", "--no-deps", *build, ROOT)
    assert_demo_and_contract_pass(tmp_path)
