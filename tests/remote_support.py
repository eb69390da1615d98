"""Real servers that listen on TCP."""

import contextlib
import re
from dataclasses import dataclass

from envserver.server import keys
from tests.support import Server, running_server


@dataclass
class RemoteServer(Server):
    @property
    def tcp(self):
        return re.search(r"is serving on .* and (tcp://\S+);", self.log())[1]

    @property
    def key(self):
        return "" if "--plaintext" in self.log() else keys.load(self.directory).access_key.reveal()

    @property
    def where(self):
        """connect()'s keywords."""
        return {"address": self.tcp, "key": self.key}

    @property
    def gateway_pid(self):
        return int(re.findall(r"the gateway is pid (\d+)", self.log())[-1])


@contextlib.contextmanager
def listening_server(*flags, listen="tcp://127.0.0.1:0", prefix=()):
    """As `running_server`, with a gateway on a free port."""
    with running_server("--listen", listen, *flags, prefix=prefix) as server:
        yield RemoteServer(server.process, server.directory)
