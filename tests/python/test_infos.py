"""Infos, from a worker's columns to a batch."""

import collections
import fractions
import threading
import types

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import VectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from envserver.actors.rows import take
from envserver.pool.infos import InfoReader, one_env
from envserver.protocol import info_records, values
from envserver.worker.hosts.gymnasium.infos import make_columns
from tests.python_envs import Orchard, Scripted, assert_same

numbers = st.one_of(
    st.booleans(),
    st.integers(-99, 99),
    st.floats(-99, 99),
    st.floats(-99, 99).map(np.float32),
    st.integers(-99, 99).map(np.int16),
)
flat = {
    "n": numbers,
    "a": st.tuples(numbers, numbers).map(np.array),
    "o": st.one_of(st.none(), st.text(max_size=2), st.lists(numbers, max_size=2)),
}
infos = st.fixed_dictionaries({}, optional=flat | {"d": st.fixed_dictionaries({}, optional=flat)})


def through_records(each, cut=0, as_gymnasium=False, trusted=False, fetch=None, extra=b""):
    """The batched info of two runs, the first of `cut` envs."""
    collector, data = make_columns(trusted), b""
    for run in (range(cut, len(each)), range(cut)):
        for env_id in reversed(run):
            collector.add(10 + env_id, each[env_id])
        data += collector.take()
    none = np.empty(0, int)
    batch = types.SimpleNamespace(
        info=data + extra,
        env_ids=10 + np.arange(len(each)),
        ended=types.SimpleNamespace(env_ids=none, rows=none),
    )
    InfoReader(True, as_gymnasium, trusted, fetch)(batch)
    return batch.info


@settings(max_examples=150)
@given(st.lists(infos, min_size=2, max_size=5), st.integers(0, 2))
def test_a_vector_env_batches_as_gymnasium_does(each, cut):
    theirs, expected = VectorEnv(), {}
    theirs.num_envs = len(each)
    for env_id, info in enumerate(each):
        expected = theirs._add_info(expected, info, env_id)
    assert_same(through_records(each, cut, as_gymnasium=True), expected)


anything = st.recursive(
    st.one_of(*flat.values(), st.integers(2**64, 2**70)),
    lambda inner: st.dictionaries(st.sampled_from(["x", "y", 3]), inner),
    max_leaves=5,
)


@settings(max_examples=150)
@given(st.lists(st.dictionaries(st.sampled_from("xy"), anything), min_size=2, max_size=4))
def test_a_pool_loses_no_value_whatever_its_neighbours_hold(each):
    info = through_records(each, 1)
    np.testing.assert_equal([one_env(info, row) for row in range(len(each))], each)


def test_every_kind_of_value_keeps_its_type_and_its_place():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    info = {
        "strided": np.arange(6, dtype=">i2").reshape(2, 3).T,
        "no axes": np.array(0.5),
        "empty": np.zeros((0, 2)),
        "text": np.array(["ab", "c"]),
        "half": np.float16(0.25),
        "complex": np.complex128(1j),
        "least": -(2**63),
        "ordered": ordered,
    }
    theirs, expected = VectorEnv(), {}
    theirs.num_envs = 2
    for env_id in range(2):
        expected = theirs._add_info(expected, info, env_id)
    ours = through_records([info, info], as_gymnasium=True)
    assert_same(ours, expected)
    assert (list(ours), list(ours["ordered"])) == (list(expected), list(expected["ordered"]))


def test_keys_that_keep_changing_stay_apart():
    collector = make_columns(False)
    for step in range(200):
        collector.add(0, {"same": step, f"key {step}": 0.5})
        (record,) = info_records.read(collector.take())
        assert [values.unpack(each.path) for each in record] == [("same",), (f"key {step}",)]
    assert collector.take() == b""


def test_a_dict_within_itself_is_cut_off():
    info = {"x": 1}
    info["self"] = info
    assert through_records([info])["self"]["self"]["x"] == [1]


def test_a_pool_keeps_a_huge_integer_beside_a_float():
    assert through_records([{"x": 0.5}, {"x": 2**60 + 1}])["x"].tolist() == [0.5, 2**60 + 1]


def test_an_object_is_pickled_only_between_a_trainer_and_its_own_server():
    each = [{"third": fractions.Fraction(1, 3), "lock": threading.Lock()}]
    own, shared = through_records(each, trusted=True), through_records(each)
    assert (own["third"][0], own["lock"][0]) == (fractions.Fraction(1, 3), values.Unsent("lock"))
    assert shared["third"][0] == values.Unsent("Fraction")
    with pytest.raises(TypeError, match="Fraction stayed on the server"):
        bool(shared["third"][0])
    with pytest.raises(ValueError, match="extension is unknown"):
        values.unpack(values.pack(each[0]["third"], trusted=True))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_object_that_comes_back_leaves_the_trainers_class_alone(embedded, workers):
    rate = [1]

    class Note:
        def read(self):
            return rate[0]

    class Noting(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, **_):
            return 0, {"note": Note(), "rate": Note().read()}

    with embedded.open(Noting, 1, workers=workers) as pool:
        info = pool.reset().info
    rate[:] = 2, threading.Lock()  # The class can no longer be pickled.
    note, copied = info["note"][0], take(info)["note"][0]
    assert info["rate"][0] == 1 and copied is not note
    assert note.read() == copied.read() == Note().read() == 2


def test_a_restore_in_the_trainer_leaves_the_envs_class_alone(embedded):
    rate = [1]

    class Rated(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(3)

        def reset(self, **_):
            return rate[0], {}

    with embedded.open(Rated, 1, workers=0) as pool:
        pool.reset()
        pool.restore(pool.snapshot())
        rate[0] = 2
        assert pool.reset().obs[0] == Rated().reset()[0] == 2


def test_infos_that_died_with_their_worker_are_marked():
    info = through_records(
        [{"x": 1}, {}, {}], fetch=lambda _: b"", extra=info_records.write(info_records.Spill(11, 2))
    )
    assert info["info_lost"].tolist() == [False, True, True]


@pytest.mark.native
@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_ended_info_has_a_row_for_each_ending(embedded, autoreset):
    with embedded.open(Orchard, 6, workers=1, autoreset=autoreset, max_episode_steps=3) as pool:
        pool.async_reset(seed=0)
        assert "options" in pool.recv().info
        pool.send(0, [-1, 0, 1])
        endings = 0
        for _ in range(30):
            batch = pool.recv()
            pool.send(batch.buffer, [-1, 0, 1])
            if len(rows := batch.ended.rows):
                assert batch.ended.info["action"].tolist() == (rows - 1).tolist()
                assert ("options" in batch.ended.info, batch.info["_level"].all()) == (False, True)
                endings += len(rows)
            else:
                assert batch.ended.info == {}
        assert endings > 15


@pytest.mark.native
def test_an_info_of_any_size_arrives(embedded):
    def script(env, action):
        return np.zeros(2), 0, action == 3, False, {"frame": np.full(300_000, action, np.uint8)}

    with embedded.open(lambda: Scripted(script), 4, workers=2) as pool:
        pool.reset()
        pool.send(0, [0, 1])
        pool.send(1, [2, 3])
        first, second = pool.drain()
        assert (first.info["frame"] == [[0], [1]]).all()
        assert second.info["_frame"].tolist() == [True, False]
        assert second.ended.info["frame"].shape == (1, 300_000)
        assert (second.ended.info["frame"] == 3).all()
