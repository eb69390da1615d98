import pytest


@pytest.fixture
def open_pool(embedded):
    """Opens pools in this process, and closes them after the test."""
    pools = []

    def opened(env, num_envs, **settings):
        pools.append(embedded.open(env, num_envs, workers=0, **settings))
        return pools[-1]

    yield opened
    for pool in pools:
        pool.close()
