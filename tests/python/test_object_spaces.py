"""Spaces of no fixed size, and observation spaces that differ, against SyncVectorEnv."""

import copy
import functools
import string

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

import envserver
from envserver import CallOrderError, InvalidRequest, WorkerCrashed
from tests.python_envs import Colours, Parrot, assert_matches_sync, assert_same

pytestmark = pytest.mark.native

NUMBERS = spaces.Box(-1, 1, (2,), np.float32)
EACH_SPACE = {
    "text": spaces.Text(12, min_length=0, charset="añ🙂 \n"),
    "sequence": spaces.Sequence(spaces.Dict(a=NUMBERS, b=spaces.Text(3))),
    "stacked": spaces.Sequence(spaces.Dict(a=NUMBERS, b=spaces.Discrete(3)), stack=True),
    "graph": spaces.Graph(NUMBERS, spaces.Discrete(3)),
    "edgeless": spaces.Graph(spaces.Discrete(3), None),
    "one_of": spaces.OneOf([NUMBERS, spaces.Text(4)]),
    "custom": Colours(),
    "mixed": spaces.Dict(go=NUMBERS, say=spaces.Tuple([spaces.Text(5), spaces.Discrete(3)])),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", EACH_SPACE)
def test_each_space_as_observation_and_action(make_vec, name, mode):
    parrot = functools.partial(Parrot, EACH_SPACE[name])
    with make_vec(parrot, 5, autoreset_mode=mode, workers=0, buffers=2) as ours:
        assert assert_matches_sync(ours, [parrot] * 5, 12, resets=0.1) > 5


def nest(inner):
    parts = st.lists(inner, min_size=1, max_size=3)
    return st.one_of(
        parts.map(spaces.Tuple),
        parts.map(lambda found: spaces.Dict(dict(zip("zay", found, strict=False)))),
        parts.map(spaces.OneOf),
        inner.map(spaces.Sequence),
    )


ARRAYS = [NUMBERS, spaces.Discrete(4, start=-2), spaces.MultiBinary(3), spaces.Box(0, 9, (), int)]
NESTED = st.recursive(st.sampled_from([*ARRAYS, *EACH_SPACE.values()]), nest, max_leaves=4)


@given(NESTED, st.sampled_from(AutoresetMode))
def test_any_nesting(make_vec, space, mode):
    parrot = functools.partial(Parrot, space)
    with make_vec(parrot, 2, autoreset_mode=mode, workers=0) as ours:
        assert_matches_sync(ours, [parrot] * 2, 5, resets=0.1)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", ["MiniGrid-Fetch-5x5-N2-v0", "BabyAI-GoToLocalS5N2-v0"])
def test_minigrid(make_vec, name, mode):
    factory = functools.partial(gymnasium.make, f"minigrid:{name}", max_steps=9)
    with make_vec(factory, 3, autoreset_mode=mode, workers=0) as ours:
        assert assert_matches_sync(ours, [lambda: IntDirection(factory())] * 3, 30, resets=0.02) > 5


class IntDirection(gymnasium.ObservationWrapper):
    """In our `final_obs`, a Discrete's value is an int even where the env gave NumPy's."""

    def observation(self, obs):
        return obs | {"direction": int(obs["direction"])}


def test_a_workers_custom_space_arrives_whole(embedded):
    with embedded.open("gym:minigrid:MiniGrid-Fetch-5x5-N2-v0", 2, workers=1) as pool:
        batch = pool.reset(seed=0)
        assert all(each in pool.observation_space["mission"] for each in batch.obs["mission"])
        assert pool.observation_space["mission"].sample().endswith(("key", "ball"))


def test_seeded_generators_within_objects_carry_over(embedded):
    space = spaces.Tuple([copy.deepcopy(EACH_SPACE[name]) for name in ("sequence", "graph")])
    space.seed(4)
    with embedded.open(functools.partial(Parrot, space), workers=0) as pool:
        assert_same(pool.action_space.sample(), space.sample())


def test_bad_text_actions_step_no_env(embedded):
    parrot = functools.partial(Parrot, EACH_SPACE["mixed"])
    with embedded.open(parrot, 2, workers=0, autoreset="disabled") as pool:
        pool.reset(seed=0)
        for say, complaint in [
            (("hi", [0, 0]), r"actions\['say'\]\[0\] must be a tuple or list of 2"),
            ((["hi"], [0, 0]), "must be a tuple or list of 2"),
            ((["hi", 7], [0, 0]), "must be strings, not 7 for env 1"),
            ((["hi", "ho"], [0, 3]), "from 0 to 2, not 3 for env 1"),
        ]:
            with pytest.raises(InvalidRequest, match=complaint):
                pool.step({"go": np.zeros((2, 2)), "say": say})
        assert pool.get_attr("steps") == (0, 0)
        with pytest.raises(CallOrderError, match="episode is over"):
            for _ in range(9):
                pool.step({"go": np.zeros((2, 2)), "say": (np.array(["hi", "ho"]), [0, 1])})


def test_a_snapshot_holds_the_objects(embedded):
    with embedded.open(Parrot, 2, workers=0) as pool:
        before, blob = pool.reset(seed=0).obs, pool.snapshot()
        assert pool.step(["one", "two"]).obs != before
        assert pool.restore(blob).obs == before


@pytest.mark.parametrize("settings", [{}, {"batch_size": 2}, {"autoreset": "next_step"}])
def test_actors_hand_over_text(embedded, settings):
    def policy(batch):
        return {"say": [each + "!" for each in batch.obs["say"]], "n": batch.obs["n"]}

    space, seen = spaces.Dict(say=spaces.Text(20), n=spaces.Discrete(9)), []
    with embedded.open(functools.partial(Parrot, space), 4, workers=0, **settings) as pool:
        envserver.Actors(pool, policy, 3, on_experience=seen.append).start().join()
    assert sum(len(each.ended.rows) for each in seen) == 12
    for each in seen:
        assert list(each.obs["say"] + "!") == list(each.action["say"]) == list(each.next_obs["say"])


def test_a_pair_that_ends_in_a_dict_is_an_action_and_no_extras(embedded):
    space, seen = spaces.Tuple([spaces.Discrete(9), spaces.Dict(n=spaces.Discrete(9))]), []
    with embedded.open(functools.partial(Parrot, space), 3, workers=0) as pool:
        for policy in (lambda batch: batch.obs, lambda batch: (batch.obs, {"value": [0] * 3})):
            assert envserver.Actors(pool, policy, 2, on_experience=seen.append).start().join()
    assert seen and all(list(each.action[1]["n"]) == list(each.next_obs[1]["n"]) for each in seen)


def test_experience_keeps_objects_that_the_policy_uses_again(embedded):
    space, seen = spaces.Sequence(spaces.Box(0, 999, ()), stack=True), []
    reused = [np.zeros(1, np.float32) for _ in range(2)]

    def policy(batch):
        for each in reused:
            each += 1
        return reused

    with embedded.open(functools.partial(Parrot, space), 2, workers=0, buffers=1) as pool:
        assert envserver.Actors(pool, policy, 3, on_experience=seen.append).start().join()
    assert [each.action[0][0] for each in seen] == list(range(1, len(seen) + 1))


def test_a_replay_is_refused_with_the_reason(embedded):
    replay = embedded.create_replay("texts", 10)
    with pytest.raises(InvalidRequest, match="no fixed size"):
        embedded.open(Parrot, 2, workers=0, replay=replay)
    replay.delete()


def test_an_observation_that_cannot_travel_names_its_env(embedded):
    with embedded.open(Parrot, 2, workers=0) as pool:
        pool.call_on([1], "__setattr__", "observation_space", Unpicklable())
        with pytest.raises(WorkerCrashed, match="env 1 returned what cannot reach the trainer"):
            pool.reset()


class Unpicklable(Colours):
    def sample(self, mask=None, probability=None):
        return (letter for letter in string.ascii_letters)


def bounded(high, shape=(2,)):
    env = Parrot(spaces.Dict(at=spaces.Box(0, high, shape), n=spaces.Discrete(high)))
    env.action_space = spaces.Dict(at=spaces.Box(0, 1, (2,)), n=spaces.Discrete(1))
    return env


def test_observation_spaces_may_differ_in_their_bounds(make_vec):
    factories = [functools.partial(bounded, high) for high in (2, 5, 9)]
    theirs = SyncVectorEnv(factories, observation_mode="different")
    with make_vec(factories, workers=0, observation_mode="different") as ours:
        assert ours.observation_space == theirs.observation_space
        assert ours.single_observation_space == theirs.single_observation_space
        assert_same(ours.reset(seed=0), theirs.reset(seed=0))
    given = theirs.observation_space, factories[2]().observation_space
    with make_vec(factories, workers=0, observation_mode=given) as ours:
        assert (ours.observation_space, ours.single_observation_space) == given
    with pytest.raises(InvalidRequest, match='observation_mode="different"'):
        make_vec(factories, workers=0)
    with pytest.raises(InvalidRequest, match="differ from the first env's"):
        make_vec([*factories, lambda: bounded(2, (3,))], workers=0, observation_mode="different")
