"""A vector env, as the host sees a single one: with one env's spaces."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from envserver.worker.hosts.gymnasium.faults import Fault


class Many(gymnasium.Env[Any, Any]):
    """Its `env` is what gets stepped and reset."""

    def __init__(self, env: object, count: int) -> None:
        if not isinstance(env, VectorEnv) or env.num_envs != count:
            raise Fault(f"needs a VectorEnv of {count} envs, but its function returned {env!r:.80}")
        self.env: VectorEnv[Any, Any, Any] = env
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.metadata, self.render_mode = dict(env.metadata), env.render_mode
        if isinstance(env.spec, EnvSpec):
            self.spec = env.spec
        self.mode = AutoresetMode(self.metadata.pop("autoreset_mode", AutoresetMode.NEXT_STEP))
        # Others may ignore the option and reset every env, as Gymnasium's own CartPole does.
        self.takes_reset_mask = self.mode is AutoresetMode.DISABLED or isinstance(
            env, SyncVectorEnv | AsyncVectorEnv
        )

    def own_limit(self) -> object:
        """Where Gymnasium's vector envs keep it."""
        inner = self.env.unwrapped
        if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
            limits = (spec and spec.max_episode_steps for spec in inner.get_attr("spec"))
            return min(filter(None, limits), default=None)
        return getattr(inner, "max_episode_steps", None)

    def close(self) -> None:
        self.env.close()
