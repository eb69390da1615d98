import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import envserver

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")

# A shell starts its background jobs with Ctrl-C ignored, and tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

for name in [name for name in os.environ if name.startswith("ENVSERVER_")]:
    del os.environ[name]
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / "build" / "test-cache")


@pytest.fixture(scope="session")
def embedded():
    """An embedded server, which opens paths and functions too."""
    with envserver.connect() as client:
        yield client


@pytest.fixture(scope="session")
def client(embedded):
    """In tests/contract, a client on each transport takes its place."""
    return embedded


@pytest.fixture
def short_path():
    """A directory whose path leaves room for a socket's name."""
    with tempfile.TemporaryDirectory(prefix="es-") as name:
        yield Path(name)
