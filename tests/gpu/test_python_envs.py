"""Python envs on a device."""

import numpy as np

import envserver
from tests.gpu.rigs import fetched
from tests.python_envs import Orchard
from tests.support import plain


def test_batches_and_infos_match_a_host_pools(embedded, rig):
    with (
        embedded.open(Orchard, 5, workers=1, device="cuda:0") as pool,
        embedded.open(Orchard, 5, workers=1) as twin,
    ):
        ours = [each.reset(seed=0, options={"day": 5}) for each in (pool, twin)]
        steps = [ours] + [[each.step(np.ones(5, int)) for each in (pool, twin)] for _ in range(9)]
        for batch, truth in steps:
            assert plain(fetched(batch)) == plain(truth)


def test_a_vector_env_keeps_final_observations_on_the_device(rig):
    settings = {"autoreset_mode": "same_step", "workers": 1, "device": "cuda:0"}
    with envserver.make_vec("gym:Blackjack-v1", 2, **settings) as envs:
        envs.reset(seed=0)
        info = envs.step([0, 0])[4]
        assert [type(part) for part in info["final_obs"][1]] == [rig.cupy.ndarray] * 3
