"""A served pool must give what its twin gives: the same envs, stepped in the trainer's process."""

import pkgutil

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space
from msgspec.structs import asdict

import envserver
from tests.soak.laws import WrongResult
from tests.soak.roles import SERVED


class TwinLaw:
    """Follows a pool of the twin's env, and raises WrongResult at the first batch that differs."""

    def __init__(self, client, env, role):
        source = pkgutil.resolve_name(SERVED[env]) if env in SERVED else env
        self._twin = client.open(source, role.num_envs, workers=0, **role.settings)
        self._space = batch_space(self._twin.action_space, role.num_envs)
        self._mask = self._twin.reset(seed=0).mask
        # It takes its memory now, or the census could count that as growth.
        self._twin.step(self.actions(None, np.random.default_rng(0)))

    def actions(self, rows, rng):
        if self._mask is not None:
            return envserver.sample_legal(self._mask | ~self._mask.any(1)[:, None], rng=rng)[0]
        self._space.seed(int(rng.integers(2**31)))
        return self._space.sample()

    def interrupted(self):
        """The seeded reset that comes next leaves no doubt."""

    def check_reset(self, batch):
        """Of `reset(seed=0)`."""
        self._compare(batch, self._twin.reset(seed=0))

    def check_step(self, rows, actions, batch):
        self._compare(batch, self._twin.step(actions))

    def _compare(self, batch, wanted):
        self._mask = wanted.mask
        got, wanted = _fields(batch), _fields(wanted)
        for name, value in got.items():
            if not data_equivalence(value, wanted[name], exact=True):
                raise WrongResult(f"{name} is\n{value}\nand should be\n{wanted[name]}")


def _fields(batch):
    fields = asdict(batch)
    ended = asdict(fields.pop("ended"))
    return fields | {f"ended.{name}": value for name, value in ended.items()}
