import pytest

import envserver
from envserver.adapters import gymnasium as adapter


@pytest.fixture
def make_vec(embedded, monkeypatch):
    """On the session's server, which spares each test the start of its own."""
    monkeypatch.setattr(adapter, "connect_for", lambda *_: embedded)
    monkeypatch.setattr(embedded, "close", lambda: None)
    return envserver.make_vec
