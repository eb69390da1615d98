"""A pool as a Stable-Baselines3 VecEnv."""

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

try:
    from stable_baselines3.common.monitor import Monitor, ResultsWriter
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
    from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices
except ModuleNotFoundError as error:
    error.add_note("envserver.adapters.sb3 needs Stable-Baselines3: pip install 'envserver[sb3]'")
    raise

from envserver._native.unbatch import DictMaker
from envserver.actors import rows
from envserver.adapters.gymnasium import check_keywords, env_metadata, opening
from envserver.client import addresses, sources
from envserver.client.client import Client
from envserver.pool import arguments
from envserver.pool.batch import Batch, Ended
from envserver.pool.infos import columns as info_columns
from envserver.pool.pool import Pool
from envserver.protocol import text, values
from envserver.protocol.errors import CallOrderError, InvalidRequest
from envserver.protocol.spec import EACH_ENV_OPTION
from envserver.worker.hosts.gymnasium.making import make_registered

_FIXED = ("autoreset", "batch_size", "buffers", "copy", "device", "staging")
_REFUSED = {name: f"leave out {name}=: SB3 takes whole, same-step NumPy batches" for name in _FIXED}
_MONITOR_DEFAULTS = {"allow_early_resets": True, "info_keywords": (), "override_existing": True}
_MONITOR_MARKS = ("get_episode_lengths", "episode_start_time")  # SB3's, and Gymnasium's.
_CUT = "TimeLimit.truncated"

_Info = dict[str, Any]
_Column = tuple[Any, Any, NDArray[np.bool_] | None]  # As DictMaker takes it.
_Wrapper = Callable[..., gymnasium.Env[Any, Any]]


def make_vec_env(
    env_id: sources.Env,
    n_envs: int | None = None,
    seed: int | None = None,
    start_index: int = 0,
    *,
    monitor_dir: str | os.PathLike[str] | None = None,
    wrapper_class: _Wrapper | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    vec_env_cls: type[VecEnv] | None = None,
    vec_env_kwargs: Mapping[str, Any] | None = None,
    monitor_kwargs: Mapping[str, Any] | None = None,
    wrapper_kwargs: Mapping[str, Any] | None = None,
    address: addresses.Address = None,
    key: addresses.Key = None,
    **settings: Any,
) -> "PoolVecEnv":
    """As SB3's function of this name, on a pool of its own. It takes `Client.open`'s keywords."""
    if "num_envs" in settings and n_envs is None:
        n_envs = settings.pop("num_envs")
    check_keywords(settings, ["n_envs"], _REFUSED, "env_kwargs")
    if env_kwargs is not None and settings.setdefault("options", env_kwargs) is not env_kwargs:
        raise InvalidRequest("env_kwargs= and options= mean the same; give one of them")
    for_other_class = set(vec_env_kwargs or ()) - {"start_method"}
    if for_other_class or vec_env_cls not in (None, DummyVecEnv, SubprocVecEnv):
        raise InvalidRequest(
            "a pool takes the place of DummyVecEnv and SubprocVecEnv, and of no other class; leave "
            "out vec_env_cls and vec_env_kwargs, and set workers="
        )
    monitor: _Info = {**_MONITOR_DEFAULTS, **(monitor_kwargs or {})}
    if monitor.pop("reset_keywords", None):
        raise InvalidRequest(
            "leave out reset_keywords: autoresets pass no keywords, so it fails under SB3 too"
        )
    for name in monitor.keys() - _MONITOR_DEFAULTS.keys():
        raise text.unknown("key of monitor_kwargs", name, _MONITOR_DEFAULTS)
    if seed is not None:
        seed = arguments.whole("seed", seed, 0)
    if wrapper_class is not None:
        limit = settings.get("max_episode_steps")
        env_id = _wrapped(env_id, wrapper_class, dict(wrapper_kwargs or {}), limit)
    settings["buffers"] = 1
    with opening(env_id, n_envs, address, key, settings, {"adapter": "sb3"}) as (pool, client):
        path = None if monitor_dir is None else os.path.join(monitor_dir, str(start_index))
        envs = PoolVecEnv(pool, client, path, monitor)
    envs.seed(seed)
    if seed is not None:
        envs.action_space.seed(seed + start_index)
    return envs


class PoolVecEnv(VecEnv):
    """Results are as DummyVecEnv gives them for envs in Monitors. `pool` reaches the rest."""

    def __init__(self, pool: Pool, client: Client, log_path: str | None, monitor: _Info) -> None:
        if pool.plan.spec.observation.has_objects or pool.plan.spec.action.is_packed:
            raise InvalidRequest(
                f"{pool.plan.env} has observations or actions of no fixed size, such as text, and "
                "SB3 takes only arrays; wrap the env so that it has none, with wrapper_class="
            )
        if pool.plan.masks == "packed":
            raise InvalidRequest('MaskablePPO reads dense masks; use masks="dense" or "off"')
        self.pool = pool
        self._client = client
        self._python = pool.plan.spec.has_attributes
        traits = pool.plan.spec.traits
        self._info_masks = bool(traits and values.unpack(traits.description)["offers_masks"])
        self._allow_early_resets = monitor["allow_early_resets"]
        self._info_keywords = tuple(monitor["info_keywords"])
        self._dicts, self._never = DictMaker(), [False] * pool.num_envs
        self._info: _Info = {}  # The batched one that goes with `_obs`.
        self._obs: Any = None
        self._start = time.time()
        space = _with_axes(pool.observation_space, pictures=not self._python)
        super().__init__(pool.num_envs, space, pool.action_space)
        self.metadata = env_metadata(pool) | self.metadata
        self._reshapes = space is not pool.observation_space
        self._own_masks = self._env_has("action_masks")
        # Its own monitor may lie under wrappers that clip rewards, or end an episode at each life.
        self._own_monitor = any(map(self._env_has, _MONITOR_MARKS))
        self._writer = None
        if log_path is not None:
            header: _Info = {"t_start": self._start, "env_id": pool.plan.env}
            self._writer = ResultsWriter(
                log_path, header, self._info_keywords, monitor["override_existing"]
            )

    def reset(self) -> Any:
        if self._obs is not None and not self._allow_early_resets:
            raise CallOrderError(
                "the envs are in mid-episode, and monitor_kwargs has allow_early_resets=False"
            )
        options = self._options[0] or None
        if any(each is not self._options[0] for each in self._options) and any(self._options):
            own = next(filter(None, self._options))  # A C env refuses it, by name.
            options = {EACH_ENV_OPTION: self._options} if self._python else own
        batch = self.pool.reset(self._seeds[0], options=options)
        self._reset_seeds()
        self._reset_options()
        self._info = batch.info or {}
        self.reset_infos = _unbatch(self._dicts, self._info, self.num_envs)
        self._obs = self._shaped(batch.obs)
        return self._obs

    def step_async(self, actions: NDArray[Any]) -> None:
        self.pool.send(0, actions)

    def step_wait(self) -> tuple[Any, NDArray[np.float32], NDArray[np.bool_], list[_Info]]:
        batch = self.pool.recv(0)
        dones = batch.terminated | batch.truncated
        self._info = batch.info or {}
        infos = _unbatch(self._dicts, self._info, self.num_envs, (_CUT, self._never, ~dones))
        reset_infos = self.reset_infos
        if len(batch.ended.rows) or batch.restarted is not None:
            for env, info in zip(*self._endings(batch), strict=True):
                reset_infos[env], infos[env] = infos[env], info
        self._obs = self._shaped(batch.obs)
        return self._obs, batch.reward, dones, infos

    def action_masks(self) -> NDArray[np.bool_]:
        """Each env's legal actions: by its own method of this name, its mask, or else its info."""
        if self._own_masks:
            return np.stack(self.pool.call("action_masks"))
        if self.pool.plan.shows_mask or not self._python:
            return self.pool.action_masks()
        masks = np.ones((self.num_envs, self.pool.plan.spec.mask_size), bool)
        for env in np.flatnonzero(self._info.get("_action_mask", False)):
            if (mask := self._info["action_mask"][env]) is not None:
                masks[env] = np.hstack(mask) if isinstance(mask, tuple | list) else np.ravel(mask)
        return masks

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == "action_masks":
            self._info_masks |= "action_mask" in self._info
            return self._own_masks or self._info_masks or self.pool.plan.shows_mask
        if self._python:
            return self._env_has(attr_name)
        return attr_name == "render_mode" or attr_name in self.pool.plan.spec.values

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """A Python env's attribute, or a C env's named value."""
        ids, spec = self._ids(indices), self.pool.plan.spec
        if attr_name in spec.values:
            return list(self.pool.get(attr_name, ids))
        if attr_name == "render_mode" and not self._python:
            return ["rgb_array" if spec.render_shape else None] * len(ids)
        return list(self.pool.get_attr(attr_name, ids, call=False))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        ids = self._ids(indices)
        if attr_name in self.pool.plan.spec.values:
            self.pool.put(attr_name, [value] * len(ids), ids)
        else:
            self.pool.set_attr(attr_name, [value] * len(ids), ids)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        if method_name == "action_masks" and not self._own_masks and self.has_attr(method_name):
            masks = self.action_masks()
            return list(masks if indices is None else masks[self._ids(indices)])
        return list(self.pool.call_on(self._ids(indices), method_name, *args, **kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """The pool does a Monitor's work."""
        ids = self._ids(indices)
        if wrapper_class is Monitor or not self._python:
            return [wrapper_class is Monitor] * len(ids)
        return list(self.pool.is_wrapped(wrapper_class, ids))

    def get_images(self) -> Sequence[NDArray[np.uint8]]:
        return self.pool.render_all()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._client.close()

    def _endings(self, batch: Batch) -> tuple[list[int], list[_Info]]:
        """The envs whose episodes are over, and the info of each one's last step."""
        ended, envs = batch.ended, batch.ended.rows.tolist()
        columns: list[_Column] = []
        if (final_obs := self._shaped(ended.obs)) is not None:
            if not isinstance(final_obs, np.ndarray):
                final_obs = [rows.take(final_obs, row) for row in range(len(envs))]
            columns.append(("terminal_observation", final_obs, None))
        seconds = round(time.time() - self._start, 6)
        if (scored := self._scored(ended)) is None or scored.any():
            columns.append(("episode", _episodes(ended, seconds), scored))
        columns.append((_CUT, (~ended.terminated).tolist(), None))
        infos = _unbatch(DictMaker(), ended.info or {}, len(envs), *columns)
        for info in infos if self._writer or self._info_keywords else ():
            if "episode" in info:
                self._log_episode(info, seconds)
        for env in () if batch.restarted is None else np.flatnonzero(batch.restarted).tolist():
            # Bootstrapping from the last state seen keeps a crash from looking like a defeat.
            last_seen = rows.take(self._obs, env)
            envs.append(env)
            infos.append({"restarted": True, "terminal_observation": last_seen, _CUT: True})
        return envs, infos

    def _scored(self, ended: Ended) -> NDArray[np.bool_] | None:
        """The endings that get the pool's score; None for all."""
        if not self._own_monitor:
            return None if ended.game_over is None else ended.game_over & ~np.isnan(ended.returns)
        # An env with no TimeLimit is cut short from outside, where its monitor cannot see.
        cut: NDArray[np.bool_] = ended.lengths == self.pool.plan.max_episode_steps
        seen: NDArray[np.bool_] = ended.terminated | ended.info.get("_episode", False)
        return cut & ~seen

    def _log_episode(self, info: _Info, seconds: float) -> None:
        episode = info["episode"]
        for name in self._info_keywords:
            if name not in info:
                raise InvalidRequest(
                    f"info_keywords has {name!r}, which the info of an episode's last step lacks"
                )
            episode[name] = info[name]
        if self._writer:
            row = {name: episode[name] for name in ("r", "l", *self._info_keywords)}
            self._writer.write_row(row | {"t": seconds})

    def _shaped(self, obs: Any) -> Any:
        return _fit(self.observation_space, obs) if self._reshapes and obs is not None else obs

    def _ids(self, indices: VecEnvIndices) -> list[int]:
        chosen = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        return [int(env) + (self.num_envs if -self.num_envs <= env < 0 else 0) for env in chosen]

    def _env_has(self, name: str) -> bool:
        return self._python and self.pool.has_attr(name, [0])[0]


def _unbatch(maker: DictMaker, info: _Info, count: int, *more: _Column) -> list[_Info]:
    """A batched info of `count` rows, and `more` keys, as a dict for each row."""
    columns = [
        (key, _unbatch(DictMaker(), column, count) if isinstance(column, dict) else column, present)
        for key, column, present in info_columns(info)
    ]
    return maker.make([*columns, *more], count)


def _episodes(ended: Ended, seconds: float) -> list[_Info]:
    """As a Monitor has them. Python's rounding is slow, and NumPy's is not quite the same."""
    return [
        {"r": total if total.is_integer() else round(total, 6), "l": length, "t": seconds}
        for total, length in zip(ended.returns.tolist(), ended.lengths.tolist(), strict=True)
    ]


def _with_axes(space: spaces.Space[Any], pictures: bool) -> spaces.Space[Any]:
    """SB3's networks cannot flatten a Box with no axis, nor convolve a picture with no channel."""
    if isinstance(space, spaces.Dict):
        parts = [(name, _with_axes(part, pictures)) for name, part in space.items()]
        return space if all(part is space[name] for name, part in parts) else spaces.Dict(parts)
    if not isinstance(space, spaces.Box):
        return space
    grey = pictures and len(space.shape) == 2 and space.dtype == np.uint8
    grey = grey and space.low.max() == 0 and space.high.min() == 255
    if grey or not space.shape:
        return spaces.Box(space.low[None], space.high[None], dtype=space.low.dtype.type)
    return space


def _fit(space: Any, obs: Any) -> Any:
    if isinstance(obs, dict):
        return {name: _fit(space[name], part) for name, part in obs.items()}
    return obs.reshape(len(obs), *space.shape) if isinstance(space, spaces.Box) else obs


def _wrapped(env: sources.Env, wrapper: _Wrapper, keywords: _Info, limit: Any) -> sources.Env:
    """As in SB3, episodes are cut short and scored beneath the wrapper."""

    # A closure is pickled whole, so that a worker need not import this module, and PyTorch.
    def make(factory: Any, /, **options: Any) -> gymnasium.Env[Any, Any]:
        made = factory(**options)
        if limit:
            made = gymnasium.wrappers.TimeLimit(made, int(limit))
        if not any(map(made.has_wrapper_attr, _MONITOR_MARKS)):
            made = gymnasium.wrappers.RecordEpisodeStatistics(made)
        return wrapper(made, **keywords)

    if isinstance(env, str) and env.startswith("gym:"):
        env = functools.partial(make_registered, env.removeprefix("gym:"))
    if isinstance(env, str | os.PathLike):
        raise InvalidRequest(
            f'wrapper_class needs a Python env, as "gym:ID" or a function; for {str(env)!r:.60}, '
            "put a VecEnvWrapper around the result"
        )
    if isinstance(env, Sequence):
        return [functools.partial(make, each) for each in env]
    return functools.partial(make, env)
