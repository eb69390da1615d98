"""Other libraries' replay buffers, filled with the same steps as envserver's.

Each lives in the learner's process, and is set up for its fastest samples.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cpprb
import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common.buffers import NStepReplayBuffer
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

import envserver

Learner = Callable[[], object]


class Steps(NamedTuple):
    """One env's consecutive steps. `obs` has one more row than the others."""

    obs: NDArray[Any]
    action: NDArray[Any]
    reward: NDArray[Any]
    done: NDArray[np.bool_]


def play(client: envserver.Client, env: str, count: int) -> Steps:
    with client.open(env, 1, workers=0) as pool:
        batch = pool.reset(seed=0)
        obs = np.empty((count + 1, *batch.obs.shape[1:]), batch.obs.dtype)
        obs[0], rows = batch.obs[0], []
        for step in range(count):
            batch = pool.step((action := pool.action_space.sample())[None])
            obs[step + 1] = batch.obs[0]
            rows.append((action, batch.reward[0], batch.terminated[0] | batch.truncated[0]))
    return Steps(obs, *map(np.array, zip(*rows, strict=True)))


def random_errors(count: int) -> Iterator[NDArray[np.float32]]:
    return itertools.cycle(np.random.default_rng(0).lognormal(size=(997, count)).astype("f"))


def cpprb_learner(buffer: Any, count: int) -> Learner:
    errors = random_errors(count)
    return lambda: buffer.update_priorities(buffer.sample(count)["indexes"], next(errors))


def cpprb_frames(steps: Steps, capacity: int) -> Any:
    """With its frame sharing, which needs the stack on the last axis, and rules out n-step rows.

    The steps are added over and over, until it is full.
    """
    obs, sharing = np.moveaxis(steps.obs, 1, -1), {"next_of": "obs", "stack_compress": "obs"}
    fields = {"obs": {"shape": obs.shape[1:], "dtype": obs.dtype}, "act": {}, "rew": {}, "done": {}}
    buffer = cpprb.PrioritizedReplayBuffer(capacity, fields, **sharing)
    stops = [0, *(np.flatnonzero(steps.done[:-1]) + 1), len(steps.done)]
    episodes = itertools.cycle(itertools.pairwise(stops))
    while buffer.get_stored_size() < capacity:
        first, stop = next(episodes)
        rest = {"act": steps.action, "rew": steps.reward, "done": steps.done}
        rest = {name: each[first:stop] for name, each in rest.items()}
        buffer.add(obs=obs[first:stop], next_obs=obs[first + 1 : stop + 1], **rest)
        buffer.on_episode_end()
    return buffer


def sb3_buffer(steps: Steps, n_step: int) -> NStepReplayBuffer:
    """It has no priorities."""
    obs = steps.obs
    spaces = gymnasium.spaces.Box(0, 255, obs.shape[1:], np.uint8), gymnasium.spaces.Discrete(18)
    buffer = NStepReplayBuffer(len(obs) - 1, *spaces, device="cpu", n_steps=n_step)
    for t in range(len(obs) - 1):
        buffer.add(obs[t], obs[t + 1], steps.action[t], steps.reward[t], steps.done[t], [{}])
    return buffer


def torchrl_rows(steps: Steps, n_step: int) -> TensorDictReplayBuffer:
    """Rows that are folded already, and drawn uniformly: its priorities only add to the time."""
    count = len(steps.obs) - n_step
    after = {"observation": steps.obs[n_step:], "reward": steps.reward[:count]}
    rows = {"observation": steps.obs[:count], "action": steps.action[:count], "next": after}
    return _torchrl_buffer(rows, count)


def torchrl_slices(steps: Steps, length: int) -> TensorDictReplayBuffer:
    """With no next observations or priorities, and with its search for episodes cached."""
    after = {"reward": steps.reward[:, None], "done": steps.done[:, None]}
    rows = {"observation": steps.obs[:-1], "action": steps.action, "next": after}
    rows["episode"] = np.cumsum(steps.done) - steps.done
    sampler = SliceSampler(slice_len=length, traj_key="episode", cache_values=True)
    return _torchrl_buffer(rows, len(steps.done), sampler=sampler)


def _torchrl_buffer(rows: dict[str, Any], count: int, **settings: Any) -> TensorDictReplayBuffer:
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(count), **settings)
    buffer.extend(TensorDict(rows, [count], torch.device("cpu")))
    return buffer
