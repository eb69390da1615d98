"""The force on each degree of freedom, from everything but constraints."""

import math

from .algebra import (
    SPATIAL_ZERO,
    Frame,
    Inertia,
    Vector,
    add,
    apply,
    at_point,
    cross,
    dot,
    scale,
    subtract,
    transpose,
    wrench_at,
)
from .kinematics import Motion, Pose
from .model import Body, Model
from .symbols import Scalar, clamp, magnitude
from .tree import Tree, principal_frame


def motor_forces(model: Model, ctrl: Vector) -> Vector:
    forces: list[Scalar] = [0.0] * model.dofs
    for motor, control in zip(model.motors, ctrl, strict=True):
        forces[model.joints[motor.joint].dof] += motor.gear * clamp(control, *motor.ctrlrange)
    return forces


def spring_and_damper_forces(model: Model, qpos: Vector, qvel: Vector) -> Vector:
    forces: list[Scalar] = [0.0] * model.dofs
    for joint in model.joints:
        stretch = qpos[joint.qpos] - joint.springref
        forces[joint.dof] = -joint.stiffness * stretch - joint.damping * qvel[joint.dof]
    return forces


def link_forces(tree: Tree, pose: Pose, motion: Motion, inertias: list[Inertia]) -> Vector:
    """Gravity, centrifugal and Coriolis forces and drag: recursive Newton-Euler."""
    model = tree.model
    wrenches = [
        _bias_wrench(inertia, velocity, drift, model.gravity)
        for inertia, velocity, drift in zip(
            inertias, motion.velocities, motion.drifts, strict=False
        )
    ] + [SPATIAL_ZERO]
    for index, (body, link) in enumerate(zip(model.bodies, tree.link_of, strict=True)):
        if body.mass and (model.density or model.viscosity):
            frame = pose.of_body(tree, index).then(principal_frame(body))
            wrenches[link] = add(wrenches[link], _drag(model, body, frame, motion.velocities[link]))

    forces: list[Scalar] = [0.0] * model.dofs
    for index in reversed(range(len(tree.links))):
        parent = tree.links[index].parent
        for dof in tree.links[index].dofs:
            forces[dof] = dot(pose.axes[dof], wrenches[index])
        wrenches[parent] = add(wrenches[parent], wrenches[index])
    return forces


def _bias_wrench(inertia: Inertia, velocity: Vector, drift: Vector, gravity: Vector) -> Vector:
    """A link's weight, less the wrench that it takes to keep up its drift."""
    spin, centre = velocity[:3], inertia.centre
    acceleration = add(at_point(drift, centre), cross(spin, at_point(velocity, centre)))
    torque = add(apply(inertia.tensor, drift[:3]), cross(spin, apply(inertia.tensor, spin)))
    force = scale(inertia.mass, subtract(gravity, acceleration))
    return wrench_at(centre, force, scale(-1.0, torque))


def _drag(model: Model, body: Body, frame: Frame, velocity: Vector) -> Vector:
    """A fluid's resistance to the box that has the body's inertia, whose frame is given."""
    moments = sum(body.inertia)
    sides = [math.sqrt(6 * max(moments - 2 * own, 1e-15) / body.mass) for own in body.inertia]
    diameter = sum(sides) / 3
    spin = apply(transpose(frame.rotation), velocity[:3])
    speed = apply(transpose(frame.rotation), at_point(velocity, frame.position))
    force, torque = [], []
    for i in range(3):
        a, b, c = sides[i], sides[i - 1], sides[i - 2]
        viscous, quadratic = 3 * math.pi * diameter * model.viscosity, model.density * b * c / 2
        force.append(-(viscous + quadratic * magnitude(speed[i])) * speed[i])
        viscous = math.pi * diameter**3 * model.viscosity
        quadratic = model.density * a * (b**4 + c**4) / 64
        torque.append(-(viscous + quadratic * magnitude(spin[i])) * spin[i])
    return wrench_at(frame.position, apply(frame.rotation, force), apply(frame.rotation, torque))
