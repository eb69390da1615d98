"""The copier process: buffers that the workers have finished -> the device -> a bell for each."""

import os
import sys
import threading
import time
from multiprocessing.connection import Connection

import msgspec

from envserver._native.queue import CommandQueue
from envserver.gpu.cuda import Device
from envserver.gpu.staging import Uploader
from envserver.protocol.errors import EnvServerError
from envserver.protocol.messages import Failure
from envserver.protocol.spec import Plan
from envserver.protocol.timeouts import SLICE_NS
from envserver.shm import segment
from envserver.shm.layout import Layout

READY = b""  # Anything else that the copier sends is a Failure, and its last word.

_WATCH_SECONDS = 0.2
_GRACE_SECONDS = 3.0


class Setup(msgspec.Struct):
    """The one message that the trainer sends. It hangs up to stop the copier."""

    plan: Plan
    device: str
    slab: bytes  # A CUDA IPC handle.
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
    queue = CommandQueue(memory, layout)
    with device.active("opening the trainer's buffers"):
        slab = device.attach(setup.slab)
    uploader = Uploader(device, memory, layout, queue, slab)
    lifeline.send_bytes(READY)
    with device.active("copying a batch"):
        _follow(queue, uploader, stop)
    uploader.close()
    with device.active("closing the trainer's buffers"):
        device.detach(slab)


def _follow(queue: CommandQueue, uploader: Uploader, stop: threading.Event) -> None:
    """It never blocks on a copy, so no buffer's start or bell waits for another's."""
    copying: dict[int, int] = {}  # Each buffer's count of commands.
    while not stop.is_set():
        for buffer, count in queue.newly_finished(0 if copying else SLICE_NS):
            uploader.start(buffer)
            copying[buffer] = count
        for buffer in list(filter(uploader.has_landed, copying)):
            queue.report_staged(buffer, copying.pop(buffer))
        if copying:
            os.sched_yield()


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
