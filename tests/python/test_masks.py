"""How a pool learns that a Python env has masks, without resetting it."""

import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envserver
from envserver import InvalidRequest
from envserver.worker.hosts.gymnasium import masks
from envserver.worker.hosts.gymnasium import spaces as described
from tests.python_envs import Orchard, Scripted

KEY = "action_mask"


def make_info():
    return {"action_mask": [1, 0], "turn": 1}


class Game:
    def describe(self):
        return make_info()


rules = types.ModuleType("rules")
rules.Game = Game


def defined_in(path):
    names = {"__name__": "library"}
    exec(compile("def describe(): return {'action_mask': 1}", path, "exec"), names)
    return names["describe"]


def holding(part):
    env = Scripted()
    env.part = part
    return env


def env_with(observation_space=None, **members):
    return type("Env", (Scripted,), members)(None, observation_space)


@pytest.mark.parametrize(
    "env, expected",
    [
        (gymnasium.make("Taxi-v4"), True),
        (env_with(reset=lambda self: (0, dict(action_mask=1))), True),  # noqa: C408
        (env_with(reset=lambda self: (0, {KEY: 1})), True),
        (env_with(reset=lambda self: (0, make_info())), True),
        (env_with(extra=property(lambda self: [{"action_mask": x} for x in "ab"])), True),
        (gymnasium.Wrapper(env_with(extra=staticmethod(make_info))), True),
        (holding(Game()), True),
        (holding(make_info), True),
        (env_with(reset=lambda self: (0, rules.Game().describe())), True),
        (holding(defined_in("/project/library.py")), True),
        (holding(defined_in("/home/rl-packages/project/library.py")), True),
        (holding(defined_in("/another/python3/dist-packages/library.py")), False),
        (holding(gymnasium.make), False),
        (holding(envserver.make_vec), False),
        (gymnasium.make("FrozenLake-v1"), False),
        (Orchard(), False),
        (env_with(action_masks=lambda self: "action_masks"), False),
        (env_with(spaces.Dict(action_mask=spaces.MultiBinary(2)), observe=make_info), False),
    ],
)
def test_an_env_offers_masks_if_its_code_names_the_key(env, expected):
    observation = described.observation_space(env.observation_space)
    assert masks.names_the_key(env, observation) == expected


def test_any_other_env_has_masks_when_asked_and_says_so_when_not(capfd):
    def make():
        return Scripted(info={"action_mask": np.int8([0, 1, 1, 0])})

    with envserver.connect() as client:
        with client.open(make, masks="dense") as pool:
            assert pool.reset().mask.tolist() == [[False, True, True, False]]
            with pytest.raises(InvalidRequest, match="is illegal now"):
                pool.step([0])
        assert client.open(make).reset().mask is None
    assert capfd.readouterr().err.count('open it with masks="dense"') == 1
