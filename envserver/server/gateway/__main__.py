"""`python -m envserver.server.gateway LISTENER`: its server starts it, with a listening socket.

Its settings are the first line of standard input. It prints a line once it serves, and stops
when standard input closes.
"""

import os
import signal
import sys

import msgspec

from envserver.server.gateway.gateway import Gateway
from envserver.server.monitoring import logs
from envserver.server.settings import Settings

signal.signal(signal.SIGINT, signal.SIG_IGN)
settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings)
logs.start(settings)
gateway = Gateway(settings, int(sys.argv[1]))
os.write(sys.stdout.fileno(), b"\n")
gateway.run(until_readable=sys.stdin.fileno())
logs.standard_error.drain()
os._exit(0)  # Threads may be waiting on pools, which the coordinator frees as this process ends.
