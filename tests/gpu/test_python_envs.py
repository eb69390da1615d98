"""Python envs on a device."""

import numpy as np
from gymnasium import spaces

import envserver
from tests.gpu.rigs import assert_same_batches, fetched
from tests.python_envs import Orchard, Scripted
from tests.support import plain


def test_nested_observations_infos_and_exact_rewards_match_a_host_pools(embedded, rig):
    with (
        embedded.open(Orchard, 5, workers=1, device=rig.device) as pool,
        embedded.open(Orchard, 5, workers=1) as twin,
    ):
        assert_same_batches(pool, twin, rig)
        ours, truth = (each.reset(seed=0, options={"day": 5}) for each in (pool, twin))
        assert plain(fetched(ours)) == plain(truth)


def test_the_parts_of_a_nested_action_may_be_on_the_device(embedded, rig):
    def echo(env, action):
        return np.float32([action["go"][0], action["use"][0]]), 0, False, False, {}

    space = spaces.Dict(go=spaces.Box(0, 9, (1,)), use=spaces.Tuple([spaces.Discrete(4)] * 2))
    settings = {"workers": 1, "device": rig.device, "staging": "trainer"}
    with embedded.open(lambda: Scripted(echo, None, space), 2, **settings) as pool:
        pool.reset()
        use = rig.put_late(np.array([3, 2]), rig.stream()), [0, 0]
        batch = pool.step({"go": rig.put(np.float32([[5], [7]])), "use": use})
        assert batch.obs.get().tolist() == [[5, 3], [7, 2]]


def test_a_vector_env_keeps_final_observations_on_the_device(rig):
    settings = {"autoreset_mode": "same_step", "workers": 1, "device": "cuda:0"}
    with envserver.make_vec("gym:Blackjack-v1", 2, **settings) as envs:
        envs.reset(seed=0)
        info = envs.step([0, 0])[4]
        assert [isinstance(part, rig.cupy.ndarray) for part in info["final_obs"][1]] == [True] * 3
