"""`python -m envserver.server DIRECTORY [STATE_DIR]`: an embedded server, which a client starts.

It owns DIRECTORY, where its socket goes, and removes it even if the client is killed.
"""

import gc
import shutil
import sys
from pathlib import Path

from envserver.protocol.errors import EnvServerError
from envserver.server.service import run
from envserver.server.settings import SOCKET_NAME, Settings

gc.freeze()  # The trainer waits for this process to exit.
directory, state_dir = Path(sys.argv[1]), next(iter(sys.argv[2:]), None)
try:
    run(Settings(socket=str(directory / SOCKET_NAME), state_dir=state_dir, embedded=True))
except EnvServerError as error:
    sys.exit(f"envserver: {error}")
finally:
    shutil.rmtree(directory)
