"""Prints, as JSON, the options that each named env's Python class gives to its C binding.

It runs in PufferLib's own virtual environment, with a recorder in place of each binding.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium
import pufferlib

_SETTINGS = {
    "boids": {"num_boids": 4},  # One alone would observe nothing.
    "nmmo3": {"width": [512], "height": [512]},
    "school": {"size_x": 4, "size_z": 4, "num_agents": 64},  # By default its bases never fit.
}


def class_of(env: str) -> Any:
    module = importlib.import_module(f"pufferlib.ocean.{env}.{env}")
    classes = [each for each in vars(module).values() if isinstance(each, type)]
    return next(each for each in classes if pufferlib.PufferEnv in each.__bases__)


def options_of(env: str) -> dict[str, Any]:
    binding = sys.modules[f"pufferlib.ocean.{env}.binding"] = mock.Mock()
    sys.modules["pettingzoo"] = mock.Mock()  # moba imports it, and makes no use of it.
    made = class_of(env)(num_envs=1, **_SETTINGS.get(env, {}))
    options = {"observation_shape": made.single_observation_space.shape, "agents": made.num_agents}
    space = made.single_action_space
    if isinstance(space, gymnasium.spaces.Box):
        options["box_actions"] = space.shape[0]
    else:
        options["actions"] = space.nvec.tolist() if space.shape else int(space.n)
    source = Path(inspect.getfile(type(made))).with_name("binding.c").read_text()
    for call in binding.method_calls:  # Some classes pass kwargs that their binding ignores.
        options |= {name: value for name, value in call.kwargs.items() if f'"{name}"' in source}
    options.pop("state", None)
    return options


if __name__ == "__main__":
    print(json.dumps({env: options_of(env) for env in sys.argv[1:]}))
