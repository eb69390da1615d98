"""Bad input gets an error that names it, and changes nothing."""

import contextlib

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import envserver
from envserver import InvalidRequest, OutOfCapacity
from envserver.protocol import messages as m
from envserver.protocol import replay_messages as r
from envserver.protocol.replay_spec import Schema
from envserver.protocol.spec import Space
from envserver.transports.local import LocalBackend
from tests.replay_oracle import Journal, add_numbered, by_id, numbers_of, status_of, stored
from tests.support import fixture_env, running_server

pytestmark = pytest.mark.native

MELEE = fixture_env("melee")


@pytest.mark.parametrize(
    "bad",
    [
        {"name": "../up"},
        {"name": ""},
        {"name": "a\n"},
        {"name": 7},
        {"capacity": 0},
        {"capacity": 1e6},
        {"n_step": 1001},
        {"gamma": 1.01},
        {"gamma": "0.9"},
        {"alpha": float("nan")},
        {"beta": -1},
        {"epsilon": 0},
        {"max_error": 0},
        {"seed": -1},
        {"frame_stack": 0},
    ],
    ids=str,
)
def test_parameters(client, bad):
    with pytest.raises(InvalidRequest, match=f"{next(iter(bad))} must be"):
        client.create_replay(**{"name": "fine", "capacity": 10} | bad)


def test_rows_and_pools_that_do_not_fit_the_schema(client, make_replay):
    replay = make_replay()
    obs = {"view": np.array([5, 6]), "mover": np.array([0, 1], np.uint8)}
    good = {"obs": obs, "action": [0, 69], "reward": [1, 2], "next_obs": obs, "discount": [0, 1]}
    good |= {"next_mask": np.eye(2, 70, dtype=bool), "player": [0, 1]}
    with pytest.raises(InvalidRequest):
        replay.add(**good | {"obs": np.zeros((2, 9))})  # So it fixes no schema.
    replay.add(**good)
    added = stored(replay)
    assert [sum(row[5]) for row in added] == [70, 1]
    played = Journal(client.open(MELEE, 4, replay=replay), 1, 0.99).play(9).close()

    for bad, message in [
        ({"obs": {"view": [5, 6]}}, "'mover': uint8"),
        ({"obs": np.zeros(2)}, "obs must be"),
        ({"next_obs": obs | {"mover": [0, 256]}}, "cannot hold 256"),
        ({"next_obs": obs | {"view": [[1], [2]]}}, r"next_obs\['view'\] must have shape"),
        ({"action": [0, 70]}, "from 0 to 69"),
        ({"action": [0, 0.5]}, "cannot hold 0.5"),
        ({"reward": [1, np.nan]}, "reward must be finite"),
        ({"reward": [1, 1e39]}, "cannot hold"),
        ({"reward": [[1], [2]]}, "one number for each row"),
        ({"discount": [False, True]}, "discount must be"),
        ({"discount": 1.5}, "discount must be"),
        ({"next_mask": None}, "have a next_mask"),
        ({"next_mask": np.zeros((2, 70), bool)}, "allow some action"),
        ({"player": None}, "have a player"),
        ({"extras": {"h": [1, 2]}}, "no extras"),
        ({"errors": [1, np.inf]}, r"errors\[1\] is inf"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            replay.add(**good | bad)
    for env, keywords, message in [
        ("CartPole-v1", {}, r"observations .* float32\[4\]"),
        (MELEE, {"masks": "off"}, "masks of 70 actions"),
        (MELEE, {"options": {"seats": 3}}, "seats 2"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            client.open(env, replay=replay, **keywords)
    assert stored(replay) == added + played
    assert not status_of(client, replay.name)["pools"]


def test_one_row_alone_with_nested_observations(make_replay):
    replay = make_replay()
    obs = ({"b": True, "a": np.ones((2, 3), np.float16).T}, np.zeros(0, np.uint8))
    replay.add(obs, np.float32([0.5, 2]), 3, obs, 0.25, errors=2)
    sample = replay.sample(2)
    assert sample.next_obs[0]["a"].dtype == np.float16
    assert sample.next_obs[0]["a"].tolist() == [[[1, 1]] * 3] * 2
    assert sample.obs[0]["b"].tolist() == [True, True]
    assert sample.obs[1].shape == (2, 0)
    assert sample.action.tolist() == [[0.5, 2]] * 2
    assert sample.next_mask is sample.player is None
    with pytest.raises(InvalidRequest, match="state_dir"):
        replay.save()


def test_the_budget_counts_the_real_rows_and_gets_them_back():
    with running_server("--memory=200M") as server, envserver.connect(server.address) as client:
        replay = client.create_replay("big", 4_000_000)
        with pytest.raises(OutOfCapacity, match=r"4,000,000 rows of 42 bytes, .* needs"):
            client.open("CartPole-v1", replay=replay)
        replay.add(np.ones(1, np.int32), [1], [1], [1], 1)
        assert 4_000_000 * 24 < client.status()["memory_used"] <= 200 << 20
        replay.delete()
        assert client.status()["memory_used"] == 0


def test_a_channel_trusts_nothing(client, make_replay):
    """A gateway passes on whatever it is sent."""
    replay, unbound = make_replay(50), make_replay(50)
    add_numbered(replay, 0, 20)
    before, who = by_id(replay), (replay.name, replay.uid)
    channel = LocalBackend(client.address.removeprefix("ipc://"), 30).replay_channel()

    def call(header, *frames):
        while isinstance(reply := r.decode_reply(channel.call(header, frames)[0]), m.Later):
            pass
        return reply

    def bind(observation):
        return r.Bind(
            unbound.name, unbound.uid, Schema(observation, Space("box", "int8"), 0, False)
        )

    @settings(max_examples=150)
    @given(st.data())
    def garble(data):
        request = data.draw(st.sampled_from([r.Draw(*who, 3, 0), r.ReadTable(*who, "t", 0)]))
        header = bytearray(m.encode(request))
        header[data.draw(st.integers(0, len(header) - 1))] = data.draw(st.integers(0, 255))
        assert isinstance(call(bytes(header), b"x"), m.Done | m.Failure | r.Counted | r.Outdated)

    deep = msgspec.Raw(b"\x82\xa4kind\xa5tuple\xa5parts\x91" * 3000 + b"\x81\xa4kind\xa5tuple")
    with contextlib.closing(channel):
        garble()
        for request, *frames in [
            (r.Add(*who, 1), bytes(33)),
            (r.Add(*who, 5), bytes(32)),
            (r.Add(*who, 0), b""),
            (r.Add(*who, 2), bytes(64), bytes(8)),
            (r.Add(*who, 1), bytes(32), np.float64("nan").tobytes()),
            (r.Add(unbound.name, unbound.uid, 1), bytes(32)),
            (r.Map(*who),),
            (r.Update(*who), bytes(17)),
            (r.Update(*who), bytes(8), np.float64("inf").tobytes()),
            (r.Draw(*who, 0, 0),),
            (r.Draw(*who, 2**40, 0),),
            (r.Create("../up", replay.parameters, False),),
            (r.Create("fine", msgspec.structs.replace(replay.parameters, n_step=0), False),),
            (r.Describe("../up", None),),
            (bind(Space("box", "object")),),
            (bind(Space("box", "int8", (-1, -1))),),
            (bind(Space("box", "int8", (2**30, 2**30))),),
            (bind(Space("dict", names=("a",))),),
            (bind(Space("tuple", parts=(Space("box", "int8"),) * 65)),),
            (bind(deep),),
            (m.ReplayConnect(*who),),
        ]:
            assert call(m.encode(request), *frames).kind == "InvalidRequest", request
    assert by_id(replay) == before
    assert numbers_of(replay.sample(20)).tolist() == list(range(20))
    assert status_of(client, replay.name)["restarts"] == 0
    assert status_of(client, unbound.name)["shared_bytes"] == 0


def test_a_sample_past_the_limit(make_replay):
    replay = make_replay(2)
    replay.add(np.zeros(10_000), 0, 0, np.zeros(10_000), 1)
    with pytest.raises(OutOfCapacity, match="may take 1 GiB"):
        replay.sample(10_000)
    with pytest.raises(OutOfCapacity, match="sequences of 1,000,000 steps take"):
        replay.sample_sequences(10**6, 10**6)
    with pytest.raises(InvalidRequest, match="k must be at most 65,536"):
        replay.sample(10**5, future=True)
    with pytest.raises(InvalidRequest, match="length must be at least 1"):
        replay.sample_sequences(1, 0)


def test_a_frame_stack_that_the_observation_cannot_have(client, make_replay):
    with pytest.raises(InvalidRequest, match=r"frame_stack=3, and no array .* float32\[4\]"):
        client.open("CartPole-v1", replay=make_replay(frame_stack=3))


@pytest.mark.parametrize(
    "obs",
    [
        np.zeros((1, 3)),
        {"graph": [1], "picked": [[0, 0, 0]]},
        {"graph": [-1], "picked": [[0, 0, 0]]},
        {"graph": [0], "picked": [[0, 0]]},
        {"graph": [0, 0], "picked": [[0, 0, 0]]},
    ],
)
def test_observations_of_other_graphs(obs):
    with pytest.raises(InvalidRequest, match="obs"):
        envserver.GraphSet([[[0, 2]]]).batch(obs)
