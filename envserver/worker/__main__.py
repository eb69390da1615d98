"""`python -m envserver.worker LIFELINE_FD`, which only the coordinator runs."""

import gc
import socket
import sys

from envserver.worker.worker import Worker

gc.freeze()  # Searching the modules for garbage would double the time that an exit takes.
lifeline = socket.socket(fileno=int(sys.argv[1]))
lifeline.set_inheritable(False)
sys.exit(Worker(lifeline).run())
