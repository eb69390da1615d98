"""Python envs for tests, and the comparison with Gymnasium's SyncVectorEnv."""

import copy
import os
import signal
import string
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

import envserver


class Orchard(gymnasium.Env):
    """Nested observations of every kind, and infos that come and go."""

    metadata = {"render_modes": ["ansi"], "open_to_clients": ["greet"]}  # noqa: RUF012

    def __init__(self, size=3, render_mode=None):
        self.size, self.render_mode, self.wind, self.title = size, render_mode, 0.0, "orchard"
        self.observation_space = spaces.Dict(
            [
                ("trees", spaces.Box(-1, 1, (size, 2), np.float32)),
                ("day", spaces.Discrete(50, start=-1)),
                (
                    "more",
                    spaces.Tuple(
                        [
                            spaces.MultiBinary([2, 2]),
                            spaces.MultiDiscrete([3, 4], start=[-1, 2]),
                            spaces.Box(0, 9, (), np.uint16),
                            spaces.Box(0, 1, (2,), bool),
                            spaces.Box(-np.inf, np.inf, (2,), np.float16),
                        ]
                    ),
                ),
            ]
        )
        self.action_space = spaces.Discrete(3, start=-1)
        self._info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = (options or {}).get("day", -1)
        self._info.clear()
        self._info.update(level=int(self.np_random.integers(5)), options=options is not None)
        self._info.update(options or {})
        return self._observe(), self._info

    def step(self, action):
        self.day += 1
        draw = self.np_random.random()
        self._info.clear()  # The same dict every time.
        self._info.update(action=action, level=draw * 3, ripe=np.bool_(draw > 0.5))
        if draw > 0.4:
            self._info["crop"] = {"kg": np.float32(draw), "by": {"row": np.full(2, self.day)}}
        if draw > 0.7:
            self._info.update(note=f"day {self.day}", path=[1, (2, 3)], nothing=None, empty={})
        return self._observe(), action / 3 + self.wind, draw > 0.85, self.day > 8, self._info

    def render(self):
        return f"day {self.day}"

    def weigh(self, crates, each=1):
        return {"kg": np.float32(crates * each), "size": self.size}

    def greet(self, name):
        return f"hello {name}"

    def _observe(self):
        rng = self.np_random
        more = (
            rng.integers(2, size=(2, 2), dtype=np.int8),
            rng.integers([-1, 2], [2, 6]),
            np.array(rng.integers(9), np.uint16),
            rng.random(2) > 0.5,
            rng.random(2).astype(np.float16),
        )
        trees = rng.uniform(-1, 1, (2, self.size)).astype(np.float32).T
        return {"trees": trees, "day": self.day, "more": more}


class Scripted(gymnasium.Env):
    """Each step returns `script(env, action)`."""

    def __init__(self, script=None, observation_space=None, action_space=None, info=None):
        self.observation_space = observation_space or spaces.Box(0, 9, (2,), np.float32)
        self.action_space = action_space or spaces.Discrete(4)
        self.script, self.info = script, info or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), self.info

    def step(self, action):
        return self.script(self, action)


class Flaky(gymnasium.Env):
    """Action 1 raises, and action 2 kills the process. It observes its random stream."""

    observation_space = spaces.Box(0, 1, (1,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self):
        super().reset(seed=7)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options and os.path.exists(options["fuse"]):
            os.remove(options["fuse"])
            os.kill(os.getpid(), signal.SIGKILL)
        return self.np_random.random(1), {}

    def step(self, action):
        if action == 1:
            self.blow_a_gasket()
        if action == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.np_random.random(1), 1.0, False, False, {"alive": True}

    def blow_a_gasket(self):
        raise RuntimeError("the gasket blew")


class Colours(spaces.Space):
    """A custom space."""

    def sample(self, mask=None, probability=None):
        return {"colour": ["red", "green"][self.np_random.integers(2)], "shades": [1, 2.5]}

    def contains(self, x):
        return x["colour"] in ("red", "green")

    def __eq__(self, other):
        return isinstance(other, Colours)


def text(length):
    """Gymnasium 1.3 orders its default characters by their hashes, which differ by process."""
    return spaces.Text(length, charset=string.digits + string.ascii_letters)


class Parrot(gymnasium.Env):
    """It observes a sample of its space at first, and then each action."""

    def __init__(self, space=None):
        self.observation_space = copy.deepcopy(text(8) if space is None else space)
        self.action_space = copy.deepcopy(self.observation_space)
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        over = bool(self.np_random.random() < 0.4)
        return _as_observed(self.action_space, action), 1.0, over, False, {"action": [action]}


class Spiller(gymnasium.Env):
    """Its infos have no room in shared memory. Action 1 first waits a while for a file to exist."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, path=""):
        self.path = path

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        deadline = time.monotonic() + 5
        while action and not os.path.exists(self.path) and time.monotonic() < deadline:
            time.sleep(0.005)
        info = {"frame": np.full(300_000, action, np.uint8)}
        return int(os.path.exists(self.path)), 0.0, False, False, info


def _as_observed(space, value):
    """A Discrete's value as an int, and a Box's as an array, as Gymnasium's envs give them."""
    if isinstance(space, spaces.Dict):
        return {key: _as_observed(part, value[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_as_observed, space, value))
    if isinstance(space, spaces.Box):
        return np.asarray(value)
    return int(value) if isinstance(space, spaces.Discrete) else value


def graphs():
    graph = spaces.Graph(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))
    return Parrot(spaces.Dict(n=spaces.Discrete(5), what=spaces.OneOf([graph, text(3)])))


flakies = envserver.Vectorized(lambda count: gymnasium.vector.SyncVectorEnv([Flaky] * count))


def paints():
    return Parrot(Colours())


def assert_same(ours, theirs):
    """Types, dtypes, shapes and values, all the way down."""
    assert data_equivalence(ours, theirs, exact=True), f"{ours}\n!=\n{theirs}"


def assert_matches_sync(ours, factories, steps, seed=3, resets=0.005):
    """Step both under the same random actions and partial resets; return the episodes ended."""
    mode = ours.metadata["autoreset_mode"]
    theirs = gymnasium.vector.SyncVectorEnv(factories, autoreset_mode=mode)
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert (ours.metadata, ours.render_mode) == (theirs.metadata, theirs.render_mode)
    assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
    theirs.action_space.seed(seed)
    rng, episodes = np.random.default_rng(seed), 0
    for _ in range(steps):
        actions = theirs.action_space.sample()
        result = ours.step(actions)
        assert_same(result, theirs.step(actions))
        ended = result[2] | result[3]
        episodes += ended.sum()
        mask = (rng.random(ours.num_envs) < resets) | ended & (mode is AutoresetMode.DISABLED)
        if mask.any():
            both = [envs.reset(options={"reset_mask": mask}) for envs in (ours, theirs)]
            assert_same(*both)
    theirs.close()
    return episodes
