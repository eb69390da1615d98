"""One worker's Gymnasium envs. native/binding/python_driver.cpp steps them, and calls the rest."""

import functools
import math
import pickle
import secrets
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from envserver.protocol import notes
from envserver.protocol.spec import Plan
from envserver.worker.hosts.gymnasium import faults, pickling, spaces
from envserver.worker.hosts.gymnasium.faults import OLD_GYM, Fault
from envserver.worker.hosts.gymnasium.infos import Infos
from envserver.worker.hosts.gymnasium.making import Env, Maker


class PythonEnvs:
    """Dicts are by env id."""

    def __init__(self, maker: Maker, plan: Plan, trusted: bool) -> None:
        action = plan.spec.action
        self.trusted = trusted
        self.envs: dict[int, Env] = {}
        self.masks: dict[int, bytes] = {}
        self.saved: dict[int, bytes] = {}  # For the runner to copy into a snapshot.
        self.spilled: dict[int, bytes] = {}  # By the first id of the run.
        self.reset_options: dict[str, Any] | None = None
        self.leaves = list(spaces.leaves(plan.spec.observation))
        self.action_dtype, self.action_shape = np.dtype(action.dtype), action.shape
        self.unflatten = None
        if action.stands_for and not action.stands_for.is_leaf:
            self.unflatten = functools.partial(spaces.unflatten, action.stands_for)
        self._maker = maker
        self._spec = plan.spec
        self._mask_size = 0 if plan.masks == "off" else plan.spec.mask_size
        self._all_legal = b"\xff" * math.ceil(self._mask_size / 8)
        self._infos = Infos(trusted)
        self._unseeded: set[int] = set()
        self._blank: dict[int, set[str]] = {}
        self._global_streams = b""

    def make(self, env_id: int, replacing: bool) -> None:
        """`replacing` says that this worker takes the place of a dead one."""
        if env_id in self.envs:
            return
        env = self._maker(env_id)
        if (
            spaces.observation_space(env.observation_space) != self._spec.observation
            or spaces.action_space(env.action_space) != self._spec.action
        ):
            raise Fault(
                f"has the spaces {env.observation_space} and {env.action_space}, which differ "
                "from the first env's; every env of a pool needs the same"
            )
        self.envs[env_id] = env
        if replacing:  # Its function may seed it, and so replay the dead one's episodes.
            self._unseeded.add(env_id)
        if self.trusted:
            self._blank[env_id] = pickling.blank_attributes(env)
            self._global_streams = b""

    def close(self, first: int, count: int) -> None:
        for env_id in range(first, first + count):
            try:
                self.envs.pop(env_id).close()
            except Exception:
                traceback.print_exc()

    def reset(self, env_id: int, seed: int | None, automatic: bool) -> Any:
        """Returns the observation."""
        if self.trusted and not self._global_streams:
            self._global_streams = pickling.global_streams()
        if env_id in self._unseeded:
            self._unseeded.remove(env_id)
            seed = secrets.randbits(31) if seed is None else seed
        if automatic:
            self._infos.end_episode(env_id)
            result: object = self.envs[env_id].reset()
        else:
            result = self.envs[env_id].reset(seed=seed, options=self.reset_options)
        if not (
            isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)
        ):
            raise Fault(f"returned {result!r:.80} from reset(), not (observation, info); {OLD_GYM}")
        self.note(env_id, result[1])
        return result[0]

    def note(self, env_id: int, info: dict[Any, Any]) -> None:
        if self._mask_size:
            mask = info.get("action_mask")
            self.masks[env_id] = (
                self._all_legal if mask is None else spaces.pack_mask(mask, self._mask_size)
            )
        if info:
            self._infos.add(env_id, info)

    def take_notes(self, first: int, count: int, room: int) -> bytes:
        record = self._infos.take()
        if len(record) <= room:
            return record
        self.spilled[first] = record
        return notes.write(notes.Spill(first, count))

    def fit_step(self, result: Any) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        """A step's result that the driver could not read as it was."""
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise Fault(
                f"returned {result!r:.80} from step(), not (observation, reward, terminated, "
                f"truncated, info); {OLD_GYM}"
            )
        obs, reward, terminated, truncated, info = result
        if not isinstance(info, dict):
            raise Fault(f"returned {info!r:.80} as its info, which must be a dict")
        return (
            obs,
            _number("its reward", reward),
            bool(_number("terminated", terminated)),
            bool(_number("truncated", truncated)),
            info,
        )

    def explain(self, env_id: int, error: BaseException) -> str:
        return faults.explain(f"env {env_id}", error)

    def save(self, env_ids: Sequence[int]) -> None:
        if self._global_streams and self._global_streams != pickling.global_streams():
            raise Fault(
                "draws from the global random or np.random, which its neighbours share and a "
                "snapshot cannot hold; draw from self.np_random"
            )
        for env_id in self.envs.keys() & env_ids:  # The runner refuses the rest.
            env, blank = self.envs[env_id], self._blank[env_id]
            self.saved[env_id] = pickling.dumps(env, blank, self.masks.get(env_id))

    def load(self, env_id: int, entry: bytes) -> None:
        env, mask = pickle.loads(entry)
        if self._mask_size:
            if mask is None:
                raise Fault('was saved without its mask; restore it with masks="off"')
            self.masks[env_id] = mask
        self.envs[env_id] = env
        self._unseeded.discard(env_id)
        self._global_streams = self._global_streams or pickling.global_streams()


def _number(name: str, value: Any) -> float:
    try:
        array = np.asarray(value)
        if array.size == 1 and array.dtype.kind in "biufO" and value is not None:
            number = float(array.item())
            if not math.isnan(number):
                return number
    except (TypeError, ValueError):
        pass
    raise Fault(f"returned {value!r:.80} as {name}, which must be one number, and not NaN")
