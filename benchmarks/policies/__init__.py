"""Small policies for the MuJoCo tasks, as `examples/ppo_mujoco.py --save` wrote them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np


def trained_policy(env_id: str, seed: int = 0) -> Callable[[np.ndarray], np.ndarray]:
    """From the observations of the task's v5 to actions, with the noise that it trained with."""
    with np.load(Path(__file__).with_name(f"{env_id.split('-')[0]}.npz")) as file:
        saved = {name: values.astype(np.float32) for name, values in file.items()}
    rng = np.random.default_rng(seed)

    def act(obs: np.ndarray) -> np.ndarray:
        x = ((obs.astype(np.float32) - saved["mean"]) / saved["std"]).clip(-10, 10)
        for layer in (0, 2):
            x = np.tanh(x @ saved[f"{layer}.weight"].T + saved[f"{layer}.bias"])
        x = x @ saved["4.weight"].T + saved["4.bias"]
        x += np.exp(saved["log_std"]) * rng.standard_normal(x.shape, np.float32)
        return x.clip(saved["low"], saved["high"])

    return act
