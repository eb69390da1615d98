"""Draws the MuJoCo tasks and the saved policies' learning curves.

python -m docs.images.draw_mujoco
"""

from pathlib import Path

import numpy as np

import envserver
from benchmarks import plotting, policies
from envserver.envs import mujoco

HERE = Path(__file__).parent

gallery = plotting.new_figure(9, 4.1)
names = [name for name in mujoco.names() if name.endswith("v5")]
with envserver.connect() as client:
    for axes, name in zip(gallery.subplots(2, 5).flat, names, strict=True):
        with client.open(name, 1) as pool:
            batch, policy = pool.reset(seed=0), policies.trained_policy(name)
            for _ in range(45):
                batch = pool.step(policy(batch.obs))
            axes.imshow(pool.render(0))
        axes.set_title(name, fontsize="small")
        axes.set_axis_off()
gallery.savefig(HERE / "mujoco.png", dpi=100)

curves = plotting.new_figure(9, 2.6)
for axes, task in zip(curves.subplots(1, 3), ("HalfCheetah", "Hopper", "Ant"), strict=True):
    axes.plot(*np.load(Path(policies.__file__).with_name(f"{task}.npz"))["curve"].T)
    axes.set(title=f"{task}-v5", xlabel="env steps", xlim=0)
    axes.xaxis.set_major_formatter(plotting.SHORT_TICKS)
    axes.grid(alpha=0.3)
curves.supylabel("return in training", fontsize="medium")
curves.savefig(HERE / "mujoco_ppo.png", dpi=100)
