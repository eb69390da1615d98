"""What becomes of the Python env that `restore` or `set_state` replaces."""

import random
import shutil
import subprocess

import numpy as np
import packaging.version
import pytest

from tests.python_envs import Scripted
from tests.support import is_gone


class Simulator:
    def __init__(self):
        self.child = subprocess.Popen(["sleep", "60"])

    def __getstate__(self):
        return {"child": None}

    def __setstate__(self, state):
        self.__init__()


class WithChild(Scripted):
    def __init__(self):
        super().__init__()
        self.parts = [Simulator()]

    def pid(self):
        return self.parts[0].child.pid

    def close(self):
        with self.parts[0].child as child:
            child.kill()


class WithDirectory(Scripted):
    def __init__(self, path):
        super().__init__()
        self.path, self.random = path, random.Random(0)
        self.data = np.ma.zeros(3), packaging.version.Version("1")  # These pickle themselves.
        path.mkdir()

    def close(self):
        shutil.rmtree(self.path)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_whose_copy_starts_its_own_child_is_closed(embedded, workers):
    with embedded.open(WithChild, 2, workers=workers) as pool:
        pool.reset()
        first, snapshot = pool.call("pid"), pool.snapshot()
        pool.set_state(pool.get_state([0]), [1])
        second = pool.call("pid")
        assert list(map(is_gone, first + second)) == [False, True, False, False]
        pool.restore(snapshot)
        assert list(map(is_gone, second + pool.call("pid"))) == [True, True, False, False]


def test_an_env_that_shares_its_directory_with_its_copy_is_not_closed(embedded, tmp_path):
    with embedded.open(lambda: WithDirectory(tmp_path / "work"), 1, workers=0) as pool:
        pool.reset()
        pool.restore(pool.snapshot())
        assert (tmp_path / "work").exists()
    assert not (tmp_path / "work").exists()
