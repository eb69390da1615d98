"""What a shared server refuses to pass on to a Python env."""

import fractions

import gymnasium
import numpy as np
import pytest

import envserver
from envserver import InvalidRequest
from envserver.protocol import calls, values
from envserver.worker.hosts.gymnasium import guards
from tests.python_envs import Orchard, assert_matches_sync
from tests.remote_support import listening_server

pytestmark = pytest.mark.native


@pytest.fixture(scope="module")
def where():
    flags = [f"--env={name.lower()}=tests.python_envs:{name}" for name in ("Orchard", "Scripted")]
    with listening_server(*flags) as server:
        yield server.where


@pytest.fixture(scope="module")
def envs(where):
    settings = {"options": {"size": 2}, "render_mode": "ansi", "workers": 1}
    with envserver.make_vec("orchard", 2, **where, **settings) as envs:
        yield envs


def test_an_operators_factory_is_served_whole(envs):
    assert assert_matches_sync(envs, [lambda: Orchard(2, "ansi")] * 2, 30) > 3
    envs.reset(options={"day": 3})
    assert envs.render() == ("day 3", "day 3")
    assert envs.call("weigh", 3, each=2) == ({"kg": 6, "size": 2},) * 2
    assert envs.call("greet", "a/b.c") == ("hello a/b.c",) * 2


def test_an_info_past_its_room_crosses_the_network(envs):
    survey = np.arange(500_000.0)
    assert (envs.reset(options={"survey": survey})[1]["survey"] == survey).all()


@pytest.mark.parametrize(
    "attempt, complaint",
    [
        (lambda envs: envs.get_attr("__dict__"), "only public"),
        (lambda envs: envs.call("_observe"), "only public"),
        (lambda envs: envs.get_attr("unwrapped.size"), "only public"),
        (lambda envs: envs.call("get_wrapper_attr", "size"), "only public"),
        (lambda envs: envs.call("weigh", crates=["notes.txt"]), "only numbers"),
        (lambda envs: envs.set_attr("wind", np.array(["x"])), "only numbers"),
        (lambda envs: envs.set_attr("title", 1), "already holds numbers"),
        (lambda envs: envs.set_attr("weigh", 1), "already holds numbers"),
        (lambda envs: envs.set_attr("wind", fractions.Fraction(1)), "cannot be sent"),
        (lambda envs: envs.get_attr("np_random"), "cannot be sent"),
        (lambda envs: envs.get_attr("observation_space"), "cannot be sent"),
        (lambda envs: envs.pool.snapshot(), "is a pickle"),
        (lambda envs: envs.pool.restore(b""), "is a pickle"),
    ],
)
def test_names_text_and_pickles_are_refused(envs, attempt, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        attempt(envs)
    assert envs.get_attr("title") == ("orchard", "orchard")


def test_the_worker_refuses_pickles_whatever_the_client_checks(envs):
    ids, pickled = np.arange(2).tobytes(), values.pack(fractions.Fraction(1), trusted=True)
    for order, complaint in [
        (calls.SetAttr("wind", pickled, ids=ids), "extension is unknown"),
        (calls.Load(True, ids=ids, items=(bytes(999),) * 2), "no hook"),
        (calls.Save(True, ids=ids), "no hook"),
    ]:
        with pytest.raises(InvalidRequest, match=complaint):
            envs.pool._dispatcher.call(order)


def test_a_client_cannot_open_names_for_itself(where):
    with envserver.make_vec("scripted", 1, workers=1, **where) as envs:
        envs.set_attr("metadata", {"open_to_clients": {"get_wrapper_attr": 1}})
        with pytest.raises(InvalidRequest, match="only public"):
            envs.call("get_wrapper_attr", "info")


def test_a_gym_id_takes_no_path_or_module(where):
    with envserver.connect(**where) as client:
        with pytest.raises(InvalidRequest, match="bare words"):
            client.open("gym:Ant-v5", options={"xml_file": "models/ant.xml"})
        with pytest.raises(InvalidRequest, match="only the envs in its catalog"):
            client.open("gym:tests.python_envs:Orchard-v0")


@pytest.mark.parametrize("text", ["a.xml", "../a", "mod:name", "~", "mine", "human", b"a", "a\n"])
def test_only_a_word_that_names_nothing_is_an_option(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").touch()
    guards.check_gym_options({"map_name": "8x8", "desc": ["SF", "HG"], "g": np.ones(2), "x": None})
    for options in ({"a": text}, {"a": [{"b": (text,)}]}):
        with pytest.raises(InvalidRequest, match="bare words"):
            guards.check_gym_options(options)


def test_the_catalog_comes_before_a_gymnasium_id_of_the_same_name(where, monkeypatch):
    for name in ("orchard", "vineyard"):
        monkeypatch.setitem(gymnasium.registry, name, gymnasium.spec("Taxi-v4"))
    with envserver.connect(**where) as client:
        assert client.open("orchard").observation_space == Orchard().observation_space
        with pytest.raises(InvalidRequest, match="did you mean 'gym:vineyard'"):
            client.open("vineyard")
