import pytest

from tests.replay_oracle import replay_maker


@pytest.fixture
def make_replay(client):
    with replay_maker(client) as make:
        yield make
