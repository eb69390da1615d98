"""The generator: its descriptions are current, it serves other models, and it refuses the rest."""

import ctypes
import json
import subprocess
from pathlib import Path

import mujoco
import numpy as np
import pytest

from native.envs.mujoco.generator import extract, model, pipeline

NATIVE = Path(__file__).parents[2] / "native"
DESCRIPTIONS = sorted(extract.MODELS.glob("*.json"))

# Unlike any task: two trees that collide, a turned slide, and Euler on a free joint, in a fluid.
TWO_TREES = """
<mujoco>
  <option timestep="0.005" density="30" viscosity="0.2" tolerance="0" ls_tolerance="1e-6"/>
  <default><geom condim="1" margin="0.002"/><joint damping="0.4" armature="0.01"/></default>
  <worldbody>
    <geom type="plane" size="9 9 1" pos="0 0 -0.1" condim="3" friction="0.6"/>
    <body pos="0.1 0 0.05" euler="10 20 30">
      <joint name="slide" type="slide" axis="1 0 1" range="-0.1 0.2" stiffness="5" springref="0.1"/>
      <joint name="hinge" axis="1 2 3" pos="0 0.1 0" ref="15" range="-20 40" margin="0.05"/>
      <geom type="capsule" fromto="0 0 0 0.3 0.1 0" size="0.1" solref="0.03 0.8"/>
    </body>
    <body pos="0.2 0.2 0.1">
      <freejoint/>
      <geom size="0.12" pos="0.02 0 0"/>
      <body pos="0 0.1 0">
        <joint axis="1 0 0" range="-10 10"/>
        <geom type="capsule" size="0.05 0.2" euler="0 70 0" solimp="0.5 0.9 0.02 0.3"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="hinge" gear="7" ctrlrange="-1 0.5"/></actuator>
</mujoco>
"""


def generate(xml, folder):
    (folder / "model.xml").write_text(xml)
    return pipeline.generate(extract.extract(folder / "model.xml"))


@pytest.mark.parametrize("path", DESCRIPTIONS, ids=lambda path: path.stem)
def test_a_description_is_that_of_the_model_which_gymnasium_ships(path):
    """If it fails, run `python -m native.envs.mujoco.generator.extract`."""
    current = model.dump(extract.extract(extract.gymnasium_file(path.stem)))
    near = json.loads(current, parse_float=lambda x: pytest.approx(float(x), 1e-12, 1e-14))
    assert json.loads(path.read_text()) == near


def test_the_code_does_not_depend_on_what_was_generated_before():
    hopper, swimmer = (
        model.load(extract.MODELS / f"{name}.json") for name in ("hopper", "swimmer")
    )
    first = pipeline.generate(hopper)
    pipeline.generate(swimmer)
    assert pipeline.generate(hopper) == first


def test_another_model_matches_mujoco_under_the_pivoting_rule_of_last_resort(tmp_path):
    for name, text in generate(TWO_TREES, tmp_path).items():
        (tmp_path / name).write_text(text)
    flags = ["-shared", "-fPIC", "-DSIMULATE=simulate", "-DBOLD_ROUNDS=0", "-Wall", "-Werror"]
    source, library = NATIVE / "envs/mujoco/physics/simulate.c", tmp_path / "physics.so"
    includes = [f"-I{tmp_path}", f"-I{NATIVE / 'include'}"]
    subprocess.run(["cc", *flags, *includes, source, "-lm", "-o", library], check=True)
    simulate = ctypes.CDLL(str(library)).simulate

    m = mujoco.MjModel.from_xml_string(TWO_TREES)
    d, rng, between_bodies, on_floor = mujoco.MjData(m), np.random.default_rng(0), 0, 0
    for _ in range(300):
        d.qpos = m.qpos0 + rng.uniform(-0.25, 0.25, m.nq)
        d.qvel, d.ctrl = rng.normal(0, 2, m.nv), rng.normal(size=1)
        ours = np.concatenate([d.qpos, d.qvel, d.ctrl, np.zeros(1000)])  # A `simulation`.
        simulate(ctypes.c_void_p(ours.ctypes.data), 1, 2, 0)
        mujoco.mj_step(m, d, 2)
        np.testing.assert_allclose(ours[: m.nq + m.nv], [*d.qpos, *d.qvel], atol=1e-8, rtol=0)
        on_floor += (d.contact.geom1 == 0).any()
        between_bodies += (d.contact.geom1 != 0).any()
    assert min(on_floor, between_bodies) > 50


@pytest.mark.parametrize(
    ("old", "new", "feature"),
    [
        ('<joint axis="1 0 0" range="-10 10"/>', '<joint type="ball"/>', "ball joints"),
        ('<geom size="0.12"', '<geom type="box" size="0.1 0.1 0.1"', "collisions with a box"),
        ('<geom size="0.12"', '<geom condim="3" size="0.12"', "friction between bodies"),
        ('condim="3"', 'condim="4"', "condim 4 on the floor"),
        ('condim="3"', 'condim="3" euler="5 0 0"', "not a level floor"),
        ("</worldbody>", '<geom size="1"/></worldbody>', "fixed obstacles"),
        ("<option", '<option integrator="implicitfast"', "the implicitfast integrator"),
        ("<option", '<option cone="elliptic"', "elliptic friction cones"),
        ("<option", '<option wind="1 0 0"', "wind"),
        ('name="hinge"', 'name="hinge" frictionloss="1"', "friction loss"),
        ('solref="0.03 0.8"', 'solref="-1000 -10"', "stiffness and damping directly"),
        ('solref="0.03 0.8"', 'priority="3"', "contact priorities"),
        ("0.02 0.3", "0.02 0.3 3", "a power other than 2"),
        ("<motor", "<position", "actuators other than motors"),
        ("<actuator>", '<equality><joint joint1="hinge"/></equality><actuator>', "equality"),
    ],
)
def test_a_feature_that_is_missing_is_refused_by_name(tmp_path, old, new, feature):
    with pytest.raises(model.Unsupported, match=feature):
        generate(TWO_TREES.replace(old, new), tmp_path)
