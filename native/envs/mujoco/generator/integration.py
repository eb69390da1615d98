"""How velocities move positions. Only a free joint's orientation is more than a sum."""

from .algebra import (
    TINY,
    Vector,
    add,
    cross,
    direction,
    length,
    quaternion_product,
    scale,
)
from .model import Model
from .symbols import greatest, sine_cosine


def displace(model: Model, qpos: Vector, move: Vector) -> Vector:
    """The positions after each dof has moved by so much."""
    result = list(qpos)
    for joint in model.joints:
        at, dof = joint.qpos, joint.dof
        if joint.type == "free":
            result[at : at + 3] = add(qpos[at : at + 3], move[dof : dof + 3])
            result[at + 3 : at + 7] = _turn(qpos[at + 3 : at + 7], move[dof + 3 : dof + 6])
        else:
            result[at] += move[dof]
    return result


def _turn(orientation: Vector, rotation: Vector) -> Vector:
    angle = length(rotation)
    sine, cosine = sine_cosine(angle * 0.5)
    turn = (cosine, *scale(sine / greatest(angle, TINY), rotation))
    return quaternion_product(direction(orientation), turn)


def move_rate(model: Model, move: Vector, qvel: Vector) -> Vector:
    """How fast `move` grows, at the velocity reached after it.

    Rotations do not commute, so Runge-Kutta keeps its order only with Munthe-Kaas's correction.
    """
    result = list(qvel)
    for joint in model.joints:
        if joint.type == "free":
            turning = slice(joint.dof + 3, joint.dof + 6)
            once = cross(move[turning], qvel[turning])
            twice = cross(move[turning], once)
            result[turning] = add(qvel[turning], scale(1 / 2, once), scale(1 / 12, twice))
    return result
