"""`python -m envserver.worker LIFELINE_FD`, which only the coordinator runs."""

import socket
import sys

from envserver.worker.worker import Worker

lifeline = socket.socket(fileno=int(sys.argv[1]))
lifeline.set_inheritable(False)
sys.exit(Worker(lifeline).run())
