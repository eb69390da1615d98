"""The Gymnasium vector env of a pool on a device. It runs no kernel either."""

from typing import Any

from msgspec.structs import replace

from envserver.adapters.gymnasium import PoolVectorEnv
from envserver.client.batch import Ended
from envserver.client.device_pool import DevicePool
from envserver.client.seeds import Seed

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
        """Spreading the final masks over a row for each env is done on the host."""
        return super()._final_info(replace(ended, mask=self.pool.to_host(ended.mask)))
