"""ENV COUNT SEED ACTIONS.npy OUT.npz: plays an env in PufferLib's own class, binding and venv."""

import sys

import numpy as np

from benchmarks.pufferlib_classes import class_of

name, num_envs, seed, actions, out = sys.argv[1:]
envs = class_of(name)(num_envs=int(num_envs))
results = {"obs": [envs.reset(seed=int(seed))[0].copy()], "reward": [], "terminated": []}
for action in np.load(actions):
    for kept, array in zip(results.values(), envs.step(action), strict=False):
        kept.append(array.copy())
np.savez(out, **results)
