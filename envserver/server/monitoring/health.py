"""`python -m envserver.server.monitoring.health SOCKET` exits 0 if a server answers there.

It is for a container's health check, which runs too often to import NumPy as a client does.
"""

import socket
import sys

from envserver.protocol.messages import LIFELINE_SUFFIX, decode_hello

with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as lifeline:
    lifeline.settimeout(10)
    try:
        lifeline.connect(sys.argv[1] + LIFELINE_SUFFIX)
        print(f"pid {decode_hello(lifeline.recv(4096)).pid} is serving")
    except (OSError, ValueError) as error:
        sys.exit(f"no server answers on {sys.argv[1]}: {error}")
