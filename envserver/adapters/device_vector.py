"""The Gymnasium vector env of a pool on a device. It runs no kernel either."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from envserver.adapters.gymnasium import PoolVectorEnv
from envserver.client.device_pool import DevicePool
from envserver.pool.batch import Ended
from envserver.pool.seeds import Seed

_Info = dict[str, Any]


class DeviceVectorEnv(PoolVectorEnv):
    """Observations, rewards and flags are device arrays, and rewards stay float32."""

    pool: DevicePool

    def reset(self, *, seed: Seed = None, options: _Info | None = None) -> tuple[Any, _Info]:
        if isinstance(options, dict) and "reset_mask" in options:
            where = self.pool.to_host(options["reset_mask"], name="reset_mask")
            options = options | {"reset_mask": where}
        return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, _Info]:
        batch = self.pool.step(actions)
        info = self._info(batch)
        if self._same_step and len(batch.ended.rows):
            info |= self._final_info(batch.ended)
        return batch.obs, batch.reward, batch.terminated, batch.truncated, info

    def _final_info(self, ended: Ended) -> _Info:
        """The final masks are spread over a row for each env on the host."""
        info = super()._final_info(replace(ended, obs=None, mask=self.pool.to_host(ended.mask)))
        if ended.obs is not None:
            final_obs = np.empty(self.num_envs, object)
            final_obs[ended.rows] = np.fromiter(_each_row(ended.obs), object, len(ended.rows))
            info |= {"final_obs": final_obs, "_final_obs": info["_final_info"].copy()}
        return info


def _each_row(obs: Any) -> Iterator[Any]:
    """A batch of observations as single ones, made of views."""
    if isinstance(obs, dict):
        return (dict(zip(obs, row, strict=True)) for row in _each_row(tuple(obs.values())))
    if isinstance(obs, tuple):
        return zip(*map(_each_row, obs), strict=True)
    return (obs[row] for row in range(len(obs)))
