import pytest

from tests.gpu.rigs import fetched
from tests.policies import linear
from tests.support import fixture_env, plain


@pytest.mark.parametrize("staging", ["trainer", "copier"])
def test_a_rollout_arrives_on_the_device_and_steps_follow_it(rig, embedded, staging):
    env, results = fixture_env("melee"), []
    for settings in ({"device": "cuda", "staging": staging}, {}):
        workers = int(settings.get("staging") == "copier")
        with embedded.open(env, 9, workers=workers, **settings) as pool:
            pool.set_policy(linear(pool))
            pool.reset(seed=0)
            results.append((pool.rollout(12), pool.step([0] * 9), pool.rollout(1)))
    rollout = results[0][0]
    arrays = [rollout.obs["view"], rollout.next_mask, rollout.action, rollout.log_prob]
    arrays += [rollout.reward, rollout.outputs["value"], rollout.ended.obs["view"]]
    assert all(hasattr(each, "__cuda_array_interface__") for each in arrays)
    assert plain(fetched(results[0])) == plain(results[1])
