"""MJCF -> a description, through MuJoCo's own compiler. Only this stage needs `mujoco`.

    python -m native.envs.mujoco.generator.extract

rewrites the descriptions in ../models from the files that Gymnasium ships.
"""

from importlib import resources
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from .model import Body, Geom, Joint, Model, Motor, Site, Tendon, Unsupported, dump

MODELS = Path(__file__).parent.parent / "models"

_INTEGRATORS = {0: "Euler", 1: "RK4"}


def extract(path: Path) -> Model:
    m = mujoco.MjModel.from_xml_path(str(path))
    for feature, uses in _undescribed(m).items():
        if any(np.any(use) for use in uses):
            raise Unsupported(feature)
    integrator = int(m.opt.integrator)
    return Model(
        source=path.name,
        timestep=m.opt.timestep,
        integrator=_INTEGRATORS.get(integrator, _word(mujoco.mjtIntegrator, integrator)),
        gravity=m.opt.gravity.tolist(),
        density=m.opt.density,
        viscosity=m.opt.viscosity,
        qpos0=m.qpos0.tolist(),
        bodies=[_body(m, i) for i in range(m.nbody)],
        joints=[_joint(m, i) for i in range(m.njnt)],
        geoms=[_geom(m, i) for i in range(m.ngeom)],
        sites=[Site(int(m.site_bodyid[i]), m.site_pos[i].tolist()) for i in range(m.nsite)],
        motors=[_motor(m, i) for i in range(m.nu)],
        tendons=[_tendon(m, i) for i in range(m.ntendon)],
    )


def _undescribed(m: Any) -> dict[str, list[Any]]:
    """What a description has no place for, each with values that are zero unless it is used."""
    option = m.opt
    return {
        "equality constraints": [m.neq],
        "explicit or excluded contact pairs": [m.npair, m.nexclude],
        "flexes": [m.nflex],
        "mocap bodies": [m.nmocap],
        "plugins": [m.nplugin],
        "option flags": [option.disableflags, option.enableflags, option.disableactuator],
        "elliptic friction cones": [option.cone],
        "impratio": [option.impratio != 1],
        "the noslip solver": [option.noslip_iterations],
        "wind": [option.wind],
        "the ellipsoid fluid model": [m.geom_fluid],
        "gravity compensation": [m.body_gravcomp],
        "friction loss": [m.dof_frictionloss, m.tendon_frictionloss],
        "nonlinear or plastic joints": [m.dof_dampingpoly, m.jnt_stiffnesspoly, m.nplastic],
        "a geom's gap, adhesion or surface velocity": [
            m.geom_gap,
            m.geom_adhesion,
            m.geom_surfacevel,
        ],
        "contact priorities and mixing rules": [m.geom_priority, option.solmix, option.fricmix],
        "spatial tendons": [m.wrap_type != mujoco.mjtWrap.mjWRAP_JOINT],
        "tendons that exert force": [
            m.tendon_limited,
            m.tendon_stiffness,
            m.tendon_stiffnesspoly,
            m.tendon_damping,
            m.tendon_dampingpoly,
            m.tendon_armature,
        ],
        "actuators other than motors on slides and hinges": [
            m.actuator_trntype,
            m.actuator_dyntype,
            m.actuator_gaintype,
            m.actuator_biastype,
            m.actuator_gainprm[:, 0] != 1,
            m.actuator_gear[:, 1:],
            m.actuator_armature,
            m.actuator_damping,
            m.actuator_delay,
        ],
        "actuators with no control range": [m.actuator_ctrllimited == 0],
        "actuator force limits": [m.actuator_forcelimited, m.jnt_actfrclimited],
    }


def _word(enumeration: Any, value: int) -> str:
    """mjGEOM_CAPSULE -> capsule."""
    return str(enumeration(value).name).split("_", 1)[1].lower()


def _body(m: Any, i: int) -> Body:
    return Body(
        name=m.body(i).name,
        parent=int(m.body_parentid[i]),
        pos=m.body_pos[i].tolist(),
        quat=m.body_quat[i].tolist(),
        mass=float(m.body_mass[i]),
        ipos=m.body_ipos[i].tolist(),
        iquat=m.body_iquat[i].tolist(),
        inertia=m.body_inertia[i].tolist(),
        invweight=float(m.body_invweight0[i, 0]),
    )


def _joint(m: Any, i: int) -> Joint:
    qpos, dof = int(m.jnt_qposadr[i]), int(m.jnt_dofadr[i])
    return Joint(
        name=m.joint(i).name,
        type=_word(mujoco.mjtJoint, m.jnt_type[i]),
        body=int(m.jnt_bodyid[i]),
        qpos=qpos,
        dof=dof,
        pos=m.jnt_pos[i].tolist(),
        axis=m.jnt_axis[i].tolist(),
        armature=float(m.dof_armature[dof]),
        damping=float(m.dof_damping[dof]),
        stiffness=float(m.jnt_stiffness[i]),
        springref=float(m.qpos_spring[qpos]),
        range=m.jnt_range[i].tolist() if m.jnt_limited[i] else [],
        margin=float(m.jnt_margin[i]),
        solref=m.jnt_solref[i].tolist(),
        solimp=m.jnt_solimp[i].tolist(),
        invweight=float(m.dof_invweight0[dof]),
    )


def _geom(m: Any, i: int) -> Geom:
    kind = _word(mujoco.mjtGeom, m.geom_type[i])
    return Geom(
        name=m.geom(i).name,
        type=kind,
        body=int(m.geom_bodyid[i]),
        pos=m.geom_pos[i].tolist(),
        quat=m.geom_quat[i].tolist(),
        radius=float(m.geom_size[i, 0]) if kind != "plane" else 0.0,
        half_length=float(m.geom_size[i, 1]) if kind in ("capsule", "cylinder") else 0.0,
        contype=int(m.geom_contype[i]),
        conaffinity=int(m.geom_conaffinity[i]),
        condim=int(m.geom_condim[i]),
        friction=float(m.geom_friction[i, 0]),
        margin=float(m.geom_margin[i]),
        solref=m.geom_solref[i].tolist(),
        solimp=m.geom_solimp[i].tolist(),
    )


def _motor(m: Any, i: int) -> Motor:
    joint, gear = int(m.actuator_trnid[i, 0]), float(m.actuator_gear[i, 0])
    return Motor(joint, gear, m.actuator_ctrlrange[i].tolist())


def _tendon(m: Any, i: int) -> Tendon:
    wraps = slice(m.tendon_adr[i], m.tendon_adr[i] + m.tendon_num[i])
    return Tendon(m.wrap_objid[wraps].tolist(), m.wrap_prm[wraps].tolist())


def gymnasium_file(name: str) -> Path:
    return Path(str(resources.files("gymnasium") / "envs" / "mujoco" / "assets" / f"{name}.xml"))


if __name__ == "__main__":
    for description in sorted(MODELS.glob("*.json")):
        description.write_text(dump(extract(gymnasium_file(description.stem))))
