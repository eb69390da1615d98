"""`python -m envserver.adapters._ray_server DIRECTORY FLAG...`: `envserver serve`, for an actor.

It stops cleanly when its standard input closes, so it cannot outlive the actor. It owns DIRECTORY.
Ray kills an actor's children as the actor ends, so the server is a grandchild: it has time to save.
"""

import os
import runpy
import shutil
import signal
import sys
import threading

from envserver.protocol.processes import describe_exit


def _serve() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Until the server sets its own.
    threading.Thread(target=_await_end_of_input, daemon=True).start()
    runpy.run_module("envserver", run_name="__main__")


def _await_end_of_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    directory, sys.argv[1] = sys.argv[1], "serve"
    try:
        if not os.fork():
            _serve()
        elif code := os.waitstatus_to_exitcode(os.wait()[1]):
            sys.exit(f"the server {describe_exit(code)}")
    finally:
        shutil.rmtree(directory, ignore_errors=True)  # Either process may be the last.
