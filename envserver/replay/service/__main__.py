"""`python -m envserver.replay.service LIFELINE_FD`, which only the coordinator runs.

A replay's process holds nothing that the segment does not, so another can take its place. The main
thread follows the coordinator, each client's stream has a thread, and one more saves.
"""

import os
import signal
import socket
import sys
import threading

import zmq

from envserver.protocol import frames
from envserver.protocol import messages as m
from envserver.protocol.errors import EnvServerError
from envserver.protocol.processes import die_with_parent
from envserver.replay.service.service import ReplayService


def follow(lifeline: socket.socket) -> None:
    """Until it is killed."""
    die_with_parent()
    for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(stop, signal.SIG_IGN)  # It must outlast a stop, to save.
    hello = m.decode_hello(lifeline.recv(4096))
    if os.getppid() != hello.pid:
        return
    service = ReplayService()
    dealer: frames.Socket = zmq.Context.instance().socket(zmq.DEALER)
    frames.join(dealer, hello.token, hello.socket)
    dealer.send_multipart([b"", m.encode(m.Ready())])
    while True:
        number, body = dealer.recv_multipart()
        reply: m.FromWorker = m.Done()
        try:
            match m.decode_to_worker(body):
                case m.Hold() as hold:
                    service.hold(hold, lifeline)
                case m.Finish():
                    service.finish()
                case m.Serve():
                    for stream in socket.recv_fds(lifeline, 1, 1)[1]:  # None, with too many files.
                        threading.Thread(target=service.serve, args=(stream,), daemon=True).start()
        except EnvServerError as error:
            reply = m.Failure.of(error)
        dealer.send_multipart([number, m.encode(reply)])


follow(socket.socket(fileno=int(sys.argv[1])))
