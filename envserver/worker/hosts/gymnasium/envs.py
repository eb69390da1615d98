"""One worker's Gymnasium envs. native/binding/python_driver.cpp steps them, and calls the rest."""

import math
import secrets
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.protocol import info_records, packed_actions, values
from envserver.protocol.spec import EACH_ENV_OPTION, Plan
from envserver.worker.hosts.gymnasium import faults, infos, masks, pickling, spaces
from envserver.worker.hosts.gymnasium.faults import OLD_GYM, Fault
from envserver.worker.hosts.gymnasium.making import Env, Maker, close_envs
from envserver.worker.hosts.gymnasium.process import GlobalGenerators

_UNFORESEEN_MASK = (
    '{} returns info["action_mask"], but its code did not show that when the pool opened, so there '
    'is no batch.mask; open it with masks="dense" to get one, or with masks="off"'
)


class PythonEnvs:
    """Dicts are by env id."""

    steps_whole_runs = False
    _culprit = "env {}"  # How an error names the env that was running.

    def __init__(self, maker: Maker, plan: Plan) -> None:
        source, action, adapter = maker.source, plan.spec.action, maker.adapter
        self.trusted = source.trusted
        self.num_envs = plan.num_envs
        self.infos = infos.make_columns(source.trusted)
        self.envs: dict[int, Env] = {}
        self.masks: dict[int, bytes] = {}
        self.saved: dict[int, bytes] = {}  # For the runner to copy into a snapshot.
        self.spilled: dict[int, bytes] = {}  # By the first id of the run.
        self.held_actions: dict[int, bytes] = {}  # Those that had no room in their rows.
        has_objects = plan.spec.observation.has_objects
        self.objects = infos.ObservedObjects(plan, source.trusted) if has_objects else None
        self.exception: BaseException | None = None  # The last that stopped the runner.
        self.reset_options: dict[str, Any] | None = None
        self._as_sb3 = adapter == "sb3"
        self.leaves = spaces.leaves(plan.spec.observation, broadcast=self._as_sb3)
        self.action_dtype, self.action_shape = np.dtype(action.dtype), action.shape
        self.encodes_actions = bool(action.stands_for and not action.stands_for.is_leaf)
        self._packs_actions = action.is_packed
        self._maker, self._plan, self._spec = maker, plan, plan.spec
        self._mask_size = plan.mask_size
        self._all_legal = b"\xff" * math.ceil(self._mask_size / 8)
        by_default = not (adapter or source.masks or plan.spec.has_mask)
        self._expects_no_mask = by_default and masks.can_be_masked(plan.spec)
        self._unseeded: set[int] = set()
        self._generators = None if maker.in_trainer else GlobalGenerators()
        # The runner closes whole runs only, so it leaves those of a run that failed part way.
        weakref.finalize(self, close_envs, self.envs, self.envs.keys())

    def make(self, env_id: int, replacing: bool, count: int = 1) -> None:
        """`replacing` says that this worker takes a dead one's place. See Maker for `count`."""
        if env_id in self.envs:
            return
        if self._generators:
            self._generators.stop_watching()
        env = self._maker(env_id, count)
        self._require_same_spaces(env.observation_space, env.action_space)
        self.envs[env_id] = env
        if replacing:  # Its function may seed it, and so replay the dead one's episodes.
            self._unseeded.add(env_id)

    def _require_same_spaces(self, observation: object, action: object) -> None:
        own, first = spaces.observation_space(observation), self._spec.observation
        if self._maker.spaces_differ:
            own, first = spaces.outline(own), spaces.outline(first)
        if own != first or spaces.action_space(action) != self._spec.action:
            raise Fault(
                f"has the spaces {observation} and {action}, which differ from the first env's; "
                'every env of a pool needs the same, though observation_mode="different" lets '
                "make_vec's differ in the bounds of their observations"
            )

    def close(self, env_id: int) -> None:
        close_envs(self.envs, [env_id])  # One of several rows is kept under its first.

    def seed_globals(self, seed: int, env_id: int) -> None:
        """Before a run's part of a reset that seeds every env."""
        if self._generators:
            self._generators.seed(seed, env_id)

    def reset(self, env_id: int, seed: int | None) -> object:
        """One that the trainer asked for, or the first after a restart."""
        seed = self._seed_for(env_id, seed)
        env, options = self.envs[env_id], self.reset_options
        if self._as_sb3:  # It has options for each env, and passes no empty ones.
            if options and EACH_ENV_OPTION in options:
                options = options[EACH_ENV_OPTION][env_id]
            return env.reset(seed=seed, options=options) if options else env.reset(seed=seed)
        result = self.fit_reset(env.reset(seed=seed, options=options))
        self._notice_masks(result[1])
        return result

    def _seed_for(self, env_id: int, seed: int | None) -> int | None:
        """Call it before each reset that is not an autoreset."""
        if self._generators:
            self._generators.watch()
        if env_id in self._unseeded:
            self._unseeded.remove(env_id)
            return secrets.randbits(31) if seed is None else seed
        return seed

    def _notice_masks(self, info: dict[Any, Any]) -> None:
        if self._expects_no_mask and masks.KEY in info:
            self._expects_no_mask = False
            warnings.warn(_UNFORESEEN_MASK.format(self._spec.name), stacklevel=1)

    def decode_action(self, env_id: int, row: NDArray[Any]) -> Any:
        """For a space that is not one array."""
        if self._packs_actions:
            packed = packed_actions.read(row.tobytes()) or self.held_actions.pop(env_id, b"")
            return values.unpack(packed, trusted=self.trusted)
        assert self._spec.action.stands_for
        return spaces.unflatten(self._spec.action.stands_for, row)

    def keep_mask(self, env_id: int, info: dict[Any, Any]) -> None:
        mask = info.get(masks.KEY)
        self.masks[env_id] = (
            self._all_legal if mask is None else spaces.pack_mask(mask, self._mask_size)
        )

    def finish(self, first: int, count: int) -> bytes:
        """After a run's step or reset: any records besides that of `infos`."""
        return self.objects.take(first, count) if self.objects else b""

    def spill(self, first: int, count: int, record: bytes) -> bytes:
        """Keep a run's record that has no room, and return one that says to fetch it."""
        self.spilled[first] = record
        return info_records.write(info_records.Spill(first, count))

    def fit_reset(self, result: Any) -> tuple[Any, dict[Any, Any]]:
        if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict):
            return result[0], result[1]
        raise Fault(f"returned {result!r:.80} from reset(), not (observation, info); {OLD_GYM}")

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
            as_number("its reward", reward),
            bool(as_number("terminated", terminated)),
            bool(as_number("truncated", truncated)),
            info,
        )

    def explain(self, env_id: int, error: BaseException) -> str:
        self.exception = error
        return faults.explain(self._culprit.format(env_id), error)

    def save(self, env_ids: Sequence[int]) -> None:
        if self._generators and self._generators.were_used():
            raise Fault(
                "draws from the global random or np.random, which its neighbours share and a "
                "snapshot cannot hold; draw from self.np_random"
            )
        for env_id in self.envs.keys() & env_ids:  # The runner refuses the rest.
            objects = [self.objects.current.get(env_id)] if self.objects else []
            self.saved[env_id] = pickling.dumps(self.envs[env_id], self.masks.get(env_id), *objects)

    def load(self, env_id: int, entry: bytes) -> None:
        (env, mask, *objects), has_own_resources = pickling.loads(entry)
        if self.objects:
            self.objects.current[env_id] = objects[0]
        if self._mask_size:
            if mask is None:
                raise Fault('was saved without its mask; restore it with masks="off"')
            self.masks[env_id] = mask
        if has_own_resources:
            self.close(env_id)
        self.envs[env_id] = env
        self._unseeded.discard(env_id)
        if self._generators:
            self._generators.watch()


def as_number(name: str, value: Any) -> float:
    if isinstance(value, float | int) and value == value:
        return float(value)
    try:
        array = np.asarray(value)
        if array.size == 1 and array.dtype.kind in "biufO" and value is not None:
            number = float(array.item())
            if not math.isnan(number):
                return number
    except (TypeError, ValueError):
        pass
    raise Fault(f"returned {value!r:.80} as {name}, which must be one number, and not NaN")
