"""Measuring a worker's memory, which a server does ten times a second for months."""

import subprocess
import sys

from envserver.server import memory


def test_measuring_interns_no_string(monkeypatch):
    interned = []
    with subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE) as child:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "intern", lambda text: interned.append(text) or text)
            memory.sacrifice_first(child.pid)
            size = memory.used_by(child.pid)
        with open(f"/proc/{child.pid}/oom_score_adj") as file:
            assert file.read() == "1000\n"
    assert size > 0
    assert interned == []
