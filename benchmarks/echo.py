"""Bare pyzmq as a contender: requests of one size, answered at once by replies of another.

`python -m benchmarks.echo REPLY_BYTES [SECRET_KEY]` is the far end; it prints its port.
"""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

import zmq

from benchmarks.harness import ROOT
from benchmarks.timing import Measure

_MORE = int(zmq.SNDMORE)


@contextlib.contextmanager
def echo(
    request_bytes: int, reply_bytes: int, steps: int, encrypted: bool, in_flight: int = 2
) -> Iterator[Measure]:
    """Each round trip counts as `steps`. It is one frame each way, never copied or read."""
    public, secret = zmq.curve_keypair()
    command = [sys.executable, "-m", __name__, str(reply_bytes), *[secret.decode()] * encrypted]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as dealer,
    ):
        assert process.stdout
        if encrypted:
            dealer.curve_serverkey = public
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        dealer.linger = 0
        dealer.connect(f"tcp://127.0.0.1:{int(process.stdout.readline())}")
        request = bytes(request_bytes)

        def measure(seconds: float) -> float:
            start, trips = time.monotonic(), in_flight
            for _ in range(in_flight):
                dealer.send(request)
            while time.monotonic() < start + seconds:
                dealer.recv(copy=False)
                dealer.send(request)
                trips += 1
            for _ in range(in_flight):
                dealer.recv(copy=False)
            return trips * steps / (time.monotonic() - start)

        try:
            yield measure
        finally:
            process.kill()


def main(reply_bytes: str, secret: str | None = None) -> None:
    router = zmq.Context().socket(zmq.ROUTER)
    if secret:
        router.curve_secretkey = secret.encode()
        router.curve_server = True
    print(router.bind_to_random_port("tcp://127.0.0.1"), flush=True)
    reply = zmq.Frame(bytes(int(reply_bytes)))
    while True:
        peer = router.recv()
        router.recv(copy=False)
        router.send(peer, _MORE)
        router.send(reply, copy=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
