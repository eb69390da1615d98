"""docs/guides/own-env.md, run as written: from this install, and from a wheel elsewhere."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?:`(\w+\.py)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


def follow_the_tutorial(directory, programs):
    """Python blocks are saved, shell blocks are run, and text blocks must show in the output."""
    script, expected = "", []
    for name, language, body in BLOCK.findall((ROOT / "docs/guides/own-env.md").read_text()):
        if language == "python":
            (directory / name).write_text(body)
        elif language == "sh":
            script += body
        else:
            expected += body.splitlines()
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    with subprocess.Popen(
        ["bash", "-ec", script], cwd=directory, env=env, stdout=subprocess.PIPE, process_group=0
    ) as shell:
        try:
            status = shell.wait(150)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
        output = shell.stdout.read().decode()
    assert status == 0, output
    assert len(expected) >= 5
    assert re.search(".*".join(map(re.escape, expected)), output, re.DOTALL), output


def test_the_tutorial_runs_as_written(short_path):
    follow_the_tutorial(short_path, Path(sys.executable).parent)


@pytest.mark.download
@pytest.mark.timeout(900)
def test_the_wheel_and_a_compiler_are_enough(short_path):
    def run(*command):
        subprocess.run(command, cwd=short_path, check=True)

    run(sys.executable, "-m", "venv", "venv")
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    run("venv/bin/pip", "install", "--quiet", *short_path.glob("dist/*.whl"))
    follow_the_tutorial(short_path, short_path / "venv" / "bin")
    run("venv/bin/envserver", "build", ROOT / "tests/pufferlib/envs/relay/binding.c")
    run("venv/bin/envserver", "check", "relay.so", "--option=players=2", "--option=horizon=9")
