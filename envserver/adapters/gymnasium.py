"""A pool as a Gymnasium vector env."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from envserver.client import addresses, arguments, sources
from envserver.client.batch import Batch, Ended
from envserver.client.client import Client, connect
from envserver.client.pool import Pool
from envserver.client.seeds import Seed
from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Autoreset

_MODES: dict[AutoresetMode, Autoreset] = {
    AutoresetMode.NEXT_STEP: "next_step",
    AutoresetMode.SAME_STEP: "same_step",
    AutoresetMode.DISABLED: "disabled",
}
_TWO_BUFFERS_FROM = 2048  # Envs. From here on, copying one half while the other steps is a gain.
_RENDER_FPS = 30

_Info = dict[str, Any]


def make_vec(
    env: sources.Env,
    num_envs: int | None = None,
    *,
    address: addresses.Address = None,
    key: addresses.Key = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    render_mode: str | None = None,
    **settings: Any,
) -> "PoolVectorEnv":
    """A `gymnasium.vector.VectorEnv` on a pool of its own. It takes `Client.open`'s keywords."""
    if "autoreset" in settings:
        raise InvalidRequest("make_vec takes autoreset_mode=, as Gymnasium does, not autoreset=")
    if render_mode not in (None, "rgb_array"):
        raise InvalidRequest(f'render_mode must be None or "rgb_array", not {render_mode!r}')
    known = Client.open.__kwdefaults__ or {}
    for name in settings.keys() - known.keys():
        raise text.unknown("keyword", name, known, "An env's own settings go in options={...}.")
    autoreset = _MODES[_read_mode(autoreset_mode)]
    small = not isinstance(num_envs, int) or num_envs < _TWO_BUFFERS_FROM
    settings.setdefault("buffers", 1 if small else 2)
    client = connect(address, key)
    try:
        return PoolVectorEnv(client.open(env, num_envs, autoreset=autoreset, **settings), client)
    except BaseException:
        client.close()
        raise


class PoolVectorEnv(VectorEnv[Any, Any, Any]):
    """Results are as SyncVectorEnv gives them. `pool` reaches what Gymnasium has no name for."""

    def __init__(self, pool: Pool, client: Client | None = None) -> None:
        if pool.seats > 1:
            raise InvalidRequest(
                f"{pool.plan.env} has {pool.seats} seats, and a vector env has one agent; "
                "use connect().open(), whose batches have `player`, or envserver.Actors"
            )
        self.pool = pool
        self._client = client
        self._same_step = pool.plan.autoreset == "same_step"
        self.num_envs = pool.num_envs
        self.single_observation_space = pool.observation_space
        self.single_action_space = pool.action_space
        self.observation_space = batch_space(pool.observation_space, pool.num_envs)
        self.action_space = batch_space(pool.action_space, pool.num_envs)
        self.render_mode = "rgb_array" if pool.plan.spec.render_shape else None
        self.metadata = {
            "autoreset_mode": _read_mode(pool.plan.autoreset),
            "render_modes": [self.render_mode] if self.render_mode else [],
            "render_fps": _RENDER_FPS,
        }

    def reset(self, *, seed: Seed = None, options: _Info | None = None) -> tuple[Any, _Info]:
        others = dict(options or {})
        where = others.pop("reset_mask", None)
        if others:
            raise InvalidRequest(
                f"{self.pool.plan.env} takes no reset option {next(iter(others))!r}; use "
                "options= when making it, or pool.put() after the reset"
            )
        if where is not None:
            where = arguments.flags("reset_mask", where, self.num_envs)
        batch = self.pool.reset(seed, where)
        if isinstance(seed, int):
            super().reset(seed=seed)
        return batch.obs, self._info(batch)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, _Info]:
        batch = self.pool.step(actions)
        info = self._info(batch)
        if self._same_step and len(batch.ended.rows):
            info |= self._final_info(batch.ended)
        reward = batch.reward.astype(float) if batch.exact_reward is None else batch.exact_reward
        return batch.obs, reward, batch.terminated, batch.truncated, info

    def render(self) -> tuple[Any, ...]:
        """An RGB picture of each env."""
        return tuple(self.pool.render(env_id) for env_id in range(self.num_envs))

    def close_extras(self, **_: Any) -> None:
        self.pool.close()
        if self._client:
            self._client.close()

    def __enter__(self) -> "PoolVectorEnv":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"PoolVectorEnv({self.pool.plan.env}, num_envs={self.num_envs})"

    def _info(self, batch: Batch) -> _Info:
        info: _Info = {}
        if batch.mask is not None:
            info |= {"action_mask": batch.mask, "_action_mask": np.ones(self.num_envs, bool)}
        if batch.restarted is not None and batch.restarted.any():
            info |= {"restarted": batch.restarted, "_restarted": batch.restarted.copy()}
        return info

    def _final_info(self, ended: Ended) -> _Info:
        which = np.zeros(self.num_envs, bool)
        which[ended.rows] = True
        final_info: _Info = {}
        if ended.mask is not None:
            masks = np.zeros((self.num_envs, *ended.mask.shape[1:]), bool)
            masks[ended.rows] = ended.mask
            final_info |= {"action_mask": masks, "_action_mask": which.copy()}
        info: _Info = {"final_info": final_info, "_final_info": which}
        if ended.obs is not None:
            final_obs = np.empty(self.num_envs, object)
            final_obs[ended.rows] = _each_row(ended.obs, len(ended.rows))
            info |= {"final_obs": final_obs, "_final_obs": which.copy()}
        return info


def _each_row(obs: Any, count: int) -> NDArray[np.object_]:
    """A batch of observations as an object array of single ones."""
    if isinstance(obs, dict):
        names, rows = list(obs), _each_row(tuple(obs.values()), count)
        obs = (dict(zip(names, row, strict=True)) for row in rows)
    elif isinstance(obs, tuple):
        obs = zip(*(_each_row(part, count) for part in obs), strict=True)
    return np.fromiter(obs, object, count)


def _read_mode(mode: AutoresetMode | str) -> AutoresetMode:
    by_name: dict[Any, AutoresetMode] = {
        name: each for each, ours in _MODES.items() for name in (each.value, ours)
    }
    name = mode.value if isinstance(mode, AutoresetMode) else mode
    return by_name[arguments.choice("autoreset_mode", name, tuple(by_name))]
