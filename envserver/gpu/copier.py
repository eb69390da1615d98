"""The copier process: the command ring -> wait for the workers -> copy to the device -> ring.

It plays the segment's last slot, and completes a ticket only once its copy has landed.
"""

import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from envserver._native.board import CommandQueue
from envserver.gpu.cuda import Device
from envserver.gpu.staging import Uploader
from envserver.protocol.errors import EnvServerError
from envserver.protocol.messages import Failure
from envserver.protocol.spec import Plan
from envserver.shm import segment
from envserver.shm.layout import Layout

READY = b""  # Anything else that the copier sends is a Failure, and its last word.

_SLICE_NS = 50_000_000
_WATCH_SECONDS = 0.2
_GRACE_SECONDS = 3.0


class Setup(msgspec.Struct):
    """The one message that the trainer sends. It hangs up to stop the copier."""

    plan: Plan
    device: str
    slabs: list[bytes]  # CUDA IPC handles.
    trainer_pid: int


def main(lifeline: Connection, descriptor: int) -> int:
    """Returns the exit status."""
    try:
        setup = msgspec.msgpack.decode(lifeline.recv_bytes(), type=Setup)
        stop = threading.Event()
        watched = (lifeline, setup.trainer_pid, stop)
        threading.Thread(target=_watch_trainer, args=watched, daemon=True).start()
        try:
            _serve(setup, descriptor, lifeline, stop)
        except EnvServerError as error:
            lifeline.send_bytes(msgspec.msgpack.encode(Failure.of(error)))
            return 1
    except (EOFError, ConnectionError):  # The trainer went first.
        pass
    return 0


def _serve(setup: Setup, descriptor: int, lifeline: Connection, stop: threading.Event) -> None:
    device, layout, memory = Device(setup.device), Layout(setup.plan), segment.adopt(descriptor)
    device.use()
    no_batches: Any = object
    board = CommandQueue(memory, layout, no_batches, no_batches)
    with device.active("opening the trainer's buffers"):
        slabs = [device.attach(handle) for handle in setup.slabs]
    uploader = Uploader(device, memory, layout, board, slabs)
    board.complete(setup.plan.slots, board.ticket)  # Commands rung before now were abandoned.
    lifeline.send_bytes(READY)
    _follow(board, setup.plan.slots, uploader, stop)
    uploader.close()
    with device.active("closing the trainer's buffers"):
        for slab in slabs:
            device.detach(slab)


def _follow(board: CommandQueue, slot: int, uploader: Uploader, stop: threading.Event) -> None:
    done = board.ticket
    while not stop.is_set():
        command = board.command_after(done, _SLICE_NS)
        if command and board.wait(command[0], _SLICE_NS):
            done, verb, buffer = command
            if verb != "order":
                uploader.start(buffer)
                uploader.finish(buffer)
            board.complete(slot, done)


def _watch_trainer(lifeline: Connection, trainer_pid: int, stop: threading.Event) -> None:
    """A child that C code forked could keep a dead trainer's end open, hence the pid."""
    while os.getppid() == trainer_pid and not lifeline.poll(_WATCH_SECONDS):
        pass
    stop.set()
    time.sleep(_GRACE_SECONDS)
    os._exit(1)  # The main thread is stuck in the driver.


if __name__ == "__main__":
    # The interpreter's own shutdown has nothing left to do, and would hold up the trainer's close.
    os._exit(main(Connection(int(sys.argv[1])), int(sys.argv[2])))
