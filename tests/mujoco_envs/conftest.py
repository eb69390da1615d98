import functools

import pytest

from tests.mujoco_envs import oracle


@pytest.fixture(scope="session")
def visited(embedded):
    """From an id to 240 states of its task, and an action for each."""
    of_v5 = functools.cache(lambda name: oracle.visited(embedded, name, 240, 120))
    return lambda name: of_v5(name.replace("v4", "v5"))
