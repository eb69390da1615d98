"""PufferLib 3.0's envs as contenders, built from its source package under build/.

PufferLib needs NumPy 1, so it gets a virtual environment and a process of its own. Its setup.py
needs torch and downloads other projects, so the package is fetched without running it, and each
extension module is compiled with the flags that setup.py would have used.
"""

import contextlib
import functools
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.child import Child, running_child
from benchmarks.harness import ROOT, Measure
from benchmarks.serving import doublings

_HOME = ROOT / "build" / "pufferlib"
SOURCE = _HOME / "pufferlib-3.0.0"
OCEAN = SOURCE / "pufferlib" / "ocean"
RAYLIB = SOURCE / "raylib-5.5_linux_amd64"
PYTHON = _HOME / "venv" / "bin" / "python"
_SHA256 = "7df3a3e3f5f894d78d2a1f5374097890aec01473183e748abefe4f3faa10eaa9"
_REQUIREMENTS = ("numpy<2", "gymnasium==0.29.1", "gym==0.23.0", "psutil", "unearth")


@contextlib.contextmanager
def pufferlib_modes(num_envs: int, env: str = "cartpole") -> Iterator[dict[str, Measure]]:
    """In the trainer's process, and behind each number of workers that could be its best."""
    compile_binding(env)
    counts = [0, *doublings(len(os.sched_getaffinity(0)))]
    with running_child("benchmarks.pufferlib_runner", python=PYTHON, cwd=SOURCE) as child:
        yield {
            f"PufferLib, {f'workers={count}' if count else 'in process'}": functools.partial(
                _measure, child, env, num_envs, count
            )
            for count in counts
        }


def _measure(child: Child, env: str, num_envs: int, workers: int, seconds: float) -> float:
    child.ask(env=env, num_envs=num_envs, workers=workers, seconds=seconds)
    return child.answer()


def install() -> None:
    """Fetch the source package and make its virtual environment, unless that has been done."""
    if (_HOME / "ready").exists():
        return
    print(f"Building PufferLib 3.0 in {_HOME.relative_to(ROOT)}, once", file=sys.stderr)
    if _HOME.exists():
        shutil.rmtree(_HOME)
    _run(sys.executable, "-m", "venv", _HOME / "venv")
    _run(PYTHON, "-m", "pip", "install", "--quiet", *_REQUIREMENTS)
    _run(PYTHON, "-m", "pip", "uninstall", "--yes", "gym-notices")  # A banner on each import.
    _run(PYTHON, "-m", "unearth", "--no-binary", "--download", _HOME, "pufferlib==3.0.0")
    archive = _HOME / f"{SOURCE.name}.tar.gz"
    if hashlib.sha256(archive.read_bytes()).hexdigest() != _SHA256:
        raise RuntimeError(f"{archive} is not the published PufferLib 3.0.0")
    with tarfile.open(archive) as files:
        files.extractall(_HOME, filter="data")
    (_HOME / "ready").touch()


def compile_binding(env: str) -> None:
    """Make one env importable in PufferLib's virtual environment."""
    install()
    if (OCEAN / env / "binding.so").exists():
        return
    numpy_headers = _run(PYTHON, "-c", "import numpy; print(numpy.get_include())").strip()
    _run(
        *shlex.split(sysconfig.get_config_var("LDSHARED")),
        *shlex.split(sysconfig.get_config_var("CFLAGS")),
        *("-fPIC", "-O2", "-flto", "-fwrapv", "-Wno-implicit-function-declaration"),
        *("-DPLATFORM_DESKTOP", "-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION"),
        *(f"-I{path}" for path in (sysconfig.get_path("include"), numpy_headers)),
        f"-I{RAYLIB / 'include'}",
        *(OCEAN / env / "binding.c", RAYLIB / "lib" / "libraylib.a", "-lm"),
        *("-o", OCEAN / env / "binding.so"),
    )


def _run(*command: str | Path, **settings: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, **settings)
    if done.returncode != 0:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def options_for(*envs: str) -> dict[str, dict[str, Any]]:
    """The options that host each env as its Python class would set it up by default."""
    install()
    answer = in_its_venv("benchmarks.pufferlib_classes", *envs)
    options: dict[str, dict[str, Any]] = json.loads(answer.splitlines()[-1])
    return options


def in_its_venv(module: str, *arguments: str) -> str:
    """Run one of this checkout's modules where PufferLib can be imported; return its output."""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return _run(PYTHON, "-m", module, *arguments, cwd=SOURCE, env=env)
