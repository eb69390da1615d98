"""A pool as a Gymnasium vector env."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, registry
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_differing_spaces
from numpy.typing import NDArray

from envserver._native.unbatch import RowSpreader
from envserver.actors.rows import take
from envserver.client import addresses, sources
from envserver.client.client import Client, connect_for
from envserver.pool import arguments, infos, spaces
from envserver.pool.batch import Batch, Ended
from envserver.pool.pool import Pool
from envserver.pool.seeds import Seed, is_listed, read_list
from envserver.protocol import text, values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import VECTOR_OPTION, Space

# By Gymnasium's name, such as "NextStep", and by ours, such as "next_step".
_MODES = {name: mode for mode in AutoresetMode for name in (mode.value, mode.name.lower())}
_REFUSED = {
    "autoreset": "make_vec takes autoreset_mode=, as Gymnasium does, not autoreset=",
    "batch_size": "a vector env steps every env; for batch_size=, use connect().open()",
    "wrappers": "make_vec takes no wrappers=; give it a function that wraps one env, such as "
    "`lambda: Wrapper(gym.make(ID))`, or put a gymnasium.wrappers.vector one on its result",
}
_TWO_BUFFERS_FROM = 2048  # Envs. From here on, copying one half while the other steps is a gain.
_RENDER_FPS = 30

_Info = dict[str, Any]
_ObservationMode = str | tuple[gymnasium.Space[Any], gymnasium.Space[Any]]


def make_vec(
    env: sources.Env,
    num_envs: int | None = None,
    *,
    address: addresses.Address = None,
    key: addresses.Key = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    render_mode: str | None = None,
    observation_mode: _ObservationMode = "same",
    **settings: Any,
) -> "PoolVectorEnv":
    """A `gymnasium.vector.VectorEnv` on a pool of its own. It takes `Client.open`'s keywords."""
    check_keywords(settings, make_vec.__kwdefaults__ or (), _REFUSED, "options={...}")
    if not isinstance(render_mode, str | None):
        raise InvalidRequest(
            f'render_mode must be a string such as "rgb_array", not {render_mode!r}'
        )
    if not _is_pair_of_spaces(observation_mode):
        arguments.choice("observation_mode", str(observation_mode), ("same", "different"))
    mode = autoreset_mode.value if isinstance(autoreset_mode, AutoresetMode) else autoreset_mode
    autoreset = _MODES[arguments.choice("autoreset_mode", mode, tuple(_MODES))].name.lower()
    small = not isinstance(num_envs, int) or num_envs < _TWO_BUFFERS_FROM
    settings = {"buffers": 1 if small else 2, **settings, "autoreset": autoreset}
    differ, copy = observation_mode != "same", bool(settings.get("copy", True))
    for_host = {"adapter": "gymnasium", "render_mode": render_mode, "spaces_differ": differ}
    with opening(env, num_envs, address, key, settings, for_host) as (pool, client):
        if not pool.plan.spec.has_attributes and render_mode not in (None, "rgb_array"):
            raise InvalidRequest(f'render_mode must be None or "rgb_array", not {render_mode!r}')
        return PoolVectorEnv(pool, client, render_mode, copy, observation_mode)


def check_keywords(given: _Info, own: Iterable[str], refused: Mapping[str, str], home: str) -> None:
    """An adapter takes its `own`, and `Client.open`'s but the `refused`. An env's go in `home`."""
    known = [name for name in (*own, *(Client.open.__kwdefaults__ or ())) if name not in refused]
    for name in given.keys() - set(known):
        if name in refused:
            raise InvalidRequest(refused[name])
        raise text.unknown("keyword", name, known, f"An env's own settings go in {home}.")


@contextlib.contextmanager
def opening(
    env: sources.Env,
    num_envs: int | None,
    address: addresses.Address,
    key: addresses.Key,
    settings: _Info,
    for_host: _Info,
) -> Iterator[tuple[Pool, Client]]:
    """A pool for a vector env, and its own client. They stay open unless the block raises."""
    if isinstance(options := settings.get("options"), Mapping | None):
        settings["options"] = {**(options or {}), VECTOR_OPTION: for_host}
    client = connect_for(settings, address, key)
    try:
        pool = client.open(env, num_envs, **settings)
        if pool.seats > 1:
            raise InvalidRequest(
                f"{pool.plan.env} has {pool.seats} seats, and a vector env has one agent; use "
                "connect().open(), whose batches have `player`, or envserver.Actors, with a policy "
                "for each seat"
            )
        if pool.plan.spec.agents_may_leave:
            raise InvalidRequest(
                f"{pool.plan.env} has agents that may be out of play, which a vector env cannot "
                "say; use connect().open(), whose batches have `alive`, or envserver.Actors"
            )
        yield pool, client
    except BaseException:
        client.close()
        raise


class PoolVectorEnv(VectorEnv[Any, Any, Any]):
    """Results are as SyncVectorEnv gives them. `pool` reaches what Gymnasium has no name for."""

    def __init__(
        self,
        pool: Pool,
        client: Client,
        render_mode: str | None,
        copy: bool,
        observation_mode: _ObservationMode,
    ) -> None:
        self.pool = pool
        self.call, self.get_attr = pool.call, pool.get_attr
        self._client = client
        self._python = pool.plan.spec.has_attributes
        self._info_columns = [field.name for field in pool.plan.spec.info]
        self._same_step = pool.plan.autoreset == "same_step"
        self._spreader = RowSpreader()
        self.num_envs = pool.num_envs
        self.single_observation_space = pool.observation_space
        self.single_action_space = pool.action_space
        if isinstance(observation_mode, tuple):
            self.observation_space, self.single_observation_space = observation_mode
        elif observation_mode == "different":
            self.observation_space = batch_differing_spaces(pool.observation_spaces())
        else:
            self.observation_space = spaces.batched(pool.observation_space, pool.num_envs)
        self._has_objects = pool.plan.spec.observation.has_objects
        self.action_space = spaces.batched(pool.action_space, pool.num_envs)
        self.copy, self.observation_mode = copy, observation_mode
        self._copies_views = False
        self._mode = _MODES[pool.plan.autoreset]
        self.render_mode = render_mode
        self._seeds = np.zeros(pool.num_envs, np.uint64)  # A C env's, where `_seeded`.
        self._seeded = np.zeros(pool.num_envs, bool)
        self._generators: tuple[np.random.Generator, ...] = ()
        self.metadata = env_metadata(pool) | {"autoreset_mode": self._mode}
        if traits := pool.plan.spec.traits:
            own = values.unpack(traits.description)
            self.render_mode = own["render_mode"]
            self.spec = own["spec"] and EnvSpec(**own["spec"])
        elif registered := registry.get(pool.plan.env):  # A built-in under Gymnasium's own id.
            limit = pool.plan.max_episode_steps or None
            self.spec = dataclasses.replace(registered, max_episode_steps=limit)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """TorchRL reads this as it wraps an env, which is the one chance to keep it from a mode in
        which it puts zeros or wrong one-hots in place of final observations, and says nothing.

        It also keeps observations and writes into them, so it must have copies.
        """
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torchrl."):
            return self._mode
        if self._same_step and self.pool.plan.spec.observation.kind != "box":
            raise InvalidRequest(
                "under same-step autoreset, TorchRL can be trusted with the final observations of "
                'a Box alone; give make_vec autoreset_mode="disabled"'
            )
        self._copies_views = not self.copy
        return self._mode

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """Each env's seed. A C env's is the one that reset() was last given for it, or -1."""
        if self._python:
            return self.get_attr("np_random_seed")
        pairs = zip(self._seeds.tolist(), self._seeded.tolist(), strict=True)
        return tuple(seed if seeded else -1 for seed, seeded in pairs)

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Copies of Python envs' generators. For C envs, others that have the same seeds."""
        if self._python:
            return self.get_attr("np_random")
        self._generators = self._generators or tuple(
            seeding.np_random(None if seed < 0 else seed)[0] for seed in self.np_random_seed
        )
        return self._generators

    def reset(self, *, seed: Seed = None, options: _Info | None = None) -> tuple[Any, _Info]:
        where = None
        if isinstance(options, Mapping):  # The pool refuses what is not.
            options = dict(options)
            where = self.pool.to_host(options.pop("reset_mask", None), name="reset_mask")
        if where is not None:
            where = arguments.flags("reset_mask", where, self.num_envs)
        batch = self.pool.reset(seed, where, options)
        if seed is not None and not self._python:
            self._remember_seeds(seed, where)
        return self._obs(batch), self._info(batch)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, _Info]:
        batch = self.pool.step(actions)
        info = self._info(batch)
        if self._same_step and len(batch.ended.rows):
            info |= self._final_info(batch.ended)
        if self._same_step and batch.restarted is not None and batch.restarted.any():
            self._add_lost_final_obs(info, batch)
        obs = self._obs(batch)
        if self.pool.device:  # Widening its rewards would take a kernel.
            return obs, batch.reward, batch.terminated, batch.truncated, info
        reward = batch.reward.astype(float) if batch.exact_reward is None else batch.exact_reward
        return obs, _own(reward), _own(batch.terminated), _own(batch.truncated), info

    def render(self) -> tuple[Any, ...]:
        """An RGB picture of each env; of a Python env, whatever its render_mode gives."""
        return self.call("render") if self._python else tuple(self.pool.render_all())

    def set_attr(self, name: str, values: Any) -> None:
        """Set each Python env's attribute: a list or tuple has one value for each env."""
        self.pool.set_attr(name, values)

    def close_extras(self, **_: Any) -> None:
        with contextlib.closing(self._client):
            self.pool.close()

    def __enter__(self) -> "PoolVectorEnv":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"PoolVectorEnv({self.pool.plan.env}, num_envs={self.num_envs})"

    def _remember_seeds(self, seed: Any, where: NDArray[np.bool_] | None) -> None:
        if is_listed(seed):
            chosen, seeds = read_list(seed, self.num_envs)
        else:
            seeds = np.arange(int(seed), int(seed) + self.num_envs, dtype=np.uint64)
            chosen = np.ones(self.num_envs, bool)
        chosen = chosen if where is None else chosen & where
        np.copyto(self._seeds, seeds, where=chosen)
        self._seeded |= chosen
        self._generators = ()

    def _obs(self, batch: Batch) -> Any:
        obs = take(batch.obs) if self._copies_views else batch.obs
        return spaces.with_plain_tuples(obs) if self._has_objects else obs

    def _info(self, batch: Batch) -> _Info:
        info: _Info = batch.info or {}
        if not self.copy:
            info |= {key: _own(info[key]) for key in self._info_columns if key in info}
        if batch.mask is not None and not self._python:
            info |= {"action_mask": _own(batch.mask), "_action_mask": np.ones(self.num_envs, bool)}
        if batch.restarted is not None and batch.restarted.any():
            info |= {"restarted": batch.restarted.copy(), "_restarted": batch.restarted.copy()}
        return info

    def _final_info(self, ended: Ended) -> _Info:
        which = np.zeros(self.num_envs, bool)
        which[ended.rows] = True
        final_info = infos.spread(ended.info, ended.rows, self.num_envs) if ended.info else {}
        if ended.mask is not None and not self._python:
            masks = np.zeros((self.num_envs, *ended.mask.shape[1:]), bool)
            masks[ended.rows] = self.pool.to_host(ended.mask)
            final_info |= {"action_mask": masks, "_action_mask": which.copy()}
        info: _Info = {"final_info": final_info, "_final_info": which}
        if type(obs := ended.obs) is np.ndarray and obs.ndim > 1 and obs.dtype != object:
            info["final_obs"] = self._spreader.spread(obs, ended.rows, self.num_envs)
            info["_final_obs"] = which.copy()
        elif obs is not None:
            final_obs = np.empty(self.num_envs, object)
            final_obs[ended.rows] = _each_row(ended.obs, self.pool.plan.spec.observation)
            info |= {"final_obs": final_obs, "_final_obs": which.copy()}
        return info

    def _add_lost_final_obs(self, info: _Info, batch: Batch) -> None:
        """As in the other modes, a lost episode ends on what its row shows. It has no last info."""
        if batch.ended.obs is None:
            return
        lost = np.flatnonzero(batch.restarted)
        final_obs = info.setdefault("final_obs", np.empty(self.num_envs, object))
        final_obs[lost] = _each_row(take(batch.obs, lost), self.pool.plan.spec.observation)
        info["_final_obs"] = info.get("_final_obs", False) | batch.restarted


def env_metadata(pool: Pool) -> _Info:
    """What one of its envs would have as `metadata`."""
    if traits := pool.plan.spec.traits:
        return dict(values.unpack(traits.description)["metadata"])
    modes = ["rgb_array"] if pool.plan.spec.render_shape else []
    return {"render_modes": modes, "render_fps": _render_fps(pool)}


def _is_pair_of_spaces(mode: object) -> bool:
    return isinstance(mode, tuple) and [isinstance(x, gymnasium.Space) for x in mode] == [True] * 2


def _own(array: Any) -> Any:
    """As in Gymnasium, copy=False lets the next step overwrite the observations alone."""
    return array.copy() if type(array) is np.ndarray and array.base is not None else array


def _each_row(obs: Any, space: Space) -> NDArray[np.object_]:
    """A batch of observations as an object array of single ones."""
    if not space.parts:
        singles: Iterable[Any] = (
            obs if isinstance(obs, np.ndarray) else (obs[row] for row in range(len(obs)))
        )
        if isinstance(obs, np.ndarray) and not (space.shape or space.is_object):
            # As Gymnasium's envs give them.
            singles = obs.tolist() if space.kind == "discrete" else map(np.asarray, obs)
        return np.fromiter(singles, object, len(obs))
    parts = list(map(_each_row, obs.values() if space.names else obs, space.parts))
    rows: Iterable[object] = zip(*parts, strict=True)
    if space.names:
        rows = (dict(zip(space.names, row, strict=True)) for row in zip(*parts, strict=True))
    return np.fromiter(rows, object, len(parts[0]))


def _render_fps(pool: Pool) -> int:
    """A frame a step, in real time if the env has a table `dt` with a step's seconds."""
    match pool.get("dt") if "dt" in pool.plan.spec.tables else None:
        case [seconds] if seconds.shape == () and 0 < seconds <= 1:
            return round(1 / float(seconds))
    return _RENDER_FPS
