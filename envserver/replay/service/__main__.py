"""`python -m envserver.replay.service LIFELINE_FD`, which only the coordinator runs."""

import socket
import sys

from envserver.replay.service.process import ReplayProcess

ReplayProcess(socket.socket(fileno=int(sys.argv[1]))).run()
