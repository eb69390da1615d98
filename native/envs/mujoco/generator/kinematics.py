"""Positions -> where each link is, and the motion that each degree of freedom gives it.

Everything is in the world's axes, about one origin, so nothing is transformed from link to link.
That origin is put at the first link, which keeps lever arms short however far the model has run.
"""

import itertools
from dataclasses import dataclass

from .algebra import (
    IDENTITY,
    SPATIAL_ZERO,
    ZERO,
    Frame,
    Vector,
    add,
    apply,
    axis_rotation,
    cross,
    cross_motion,
    direction,
    multiply,
    quaternion_rotation,
    scale,
    subtract,
    transpose,
)
from .model import Joint
from .program import Kernel
from .symbols import Scalar
from .tree import Link, Tree


@dataclass(frozen=True)
class Pose:
    origin: Vector  # In the world.
    frames: list[Frame]  # By link.
    axes: list[Vector]  # By dof: its motion at unit speed.

    def kept(self, kernel: Kernel) -> "Pose":
        frames = [
            Frame(kernel.keep(frame.position), kernel.keep_matrix(frame.rotation))
            for frame in self.frames
        ]
        return Pose(kernel.keep(self.origin), frames, list(kernel.keep_matrix(self.axes)))

    def of_body(self, tree: Tree, body: int) -> Frame:
        return self.frames[tree.link_of[body]].then(tree.frame_of[body])

    def confine(self, spatial: Vector) -> Vector:
        """Without the parts in which nothing can move: three of the six, in a planar model."""
        moves = [any(axis[k] != 0 for axis in self.axes) for k in range(6)]
        return tuple(x if moves[k] else 0.0 for k, x in enumerate(spatial))


@dataclass(frozen=True)
class Motion:
    """By link: its velocity, and the acceleration that it has while no joint accelerates."""

    velocities: list[Vector]
    drifts: list[Vector]


def find_pose(tree: Tree, qpos: Vector) -> Pose:
    moved = subtract(qpos, tree.model.qpos0)
    origin, carriers = _find_origin(tree.links[0], qpos, moved)
    frames = [Frame(scale(-1.0, origin))] * (len(tree.links) + 1)
    axes: list[Vector] = []
    for index, link in enumerate(tree.links):
        frame = frames[link.parent].then(link.rest) if index else Frame(ZERO, link.rest.rotation)
        for joint in link.joints:
            if joint.type == "free":
                position, turn = qpos[joint.qpos :][:3], qpos[joint.qpos :][3:7]
                frame = Frame(subtract(position, origin), quaternion_rotation(direction(turn)))
            frame, joint_axes = _move(frame, joint, 0.0 if joint in carriers else moved[joint.qpos])
            axes += joint_axes
        frames[index] = frame
    return Pose(origin, frames, axes)


def _find_origin(first: Link, qpos: Vector, moved: Vector) -> tuple[Vector, list[Joint]]:
    """Where the first link is before any hinge turns it, and the slides that carried it there."""
    if first.joints[0].type == "free":
        return qpos[:3], []
    slides = list(itertools.takewhile(lambda joint: joint.type == "slide", first.joints))
    travel = add(ZERO, *(scale(moved[joint.qpos], joint.axis) for joint in slides))
    return first.rest.point(travel), slides


def _move(frame: Frame, joint: Joint, amount: Scalar) -> tuple[Frame, list[Vector]]:
    """The frame beyond a joint, and the joint's axes."""
    if joint.type == "free":
        slides = [(*ZERO, *axis) for axis in IDENTITY]
        return frame, [*slides, *(_turning(axis, frame.position) for axis in IDENTITY)]
    axis = apply(frame.rotation, joint.axis)
    if joint.type == "slide":
        return Frame(add(frame.position, scale(amount, axis)), frame.rotation), [(*ZERO, *axis)]
    anchor = frame.point(joint.pos)
    rotation = multiply(frame.rotation, axis_rotation(joint.axis, amount))
    return Frame(subtract(anchor, apply(rotation, joint.pos)), rotation), [_turning(axis, anchor)]


def _turning(axis: Vector, anchor: Vector) -> Vector:
    return (*axis, *cross(anchor, axis))


def along_axes(tree: Tree, pose: Pose, rates: Vector, *, back: bool = False) -> Vector:
    """MuJoCo's qvel or qacc -> rates along `pose.axes`, or back.

    The two differ in a free joint's turning, which MuJoCo gives in the body's own axes.
    """
    result = list(rates)
    for link, frame in zip(tree.links, pose.frames, strict=False):
        if link.joints[0].type == "free":
            turning = slice(link.dofs[3], link.dofs.stop)
            rotation = transpose(frame.rotation) if back else frame.rotation
            result[turning] = apply(rotation, rates[turning])
    return result


def find_motion(tree: Tree, pose: Pose, qvel: Vector) -> Motion:
    speeds = along_axes(tree, pose, qvel)
    velocities, drifts = ([SPATIAL_ZERO] * len(pose.frames) for _ in range(2))
    for index, link in enumerate(tree.links):
        velocity, drift = velocities[link.parent], drifts[link.parent]
        together = 3 if link.joints[0].type == "free" else 1  # Dofs that do not carry each other.
        for first in link.dofs[::together]:
            motion = add(*(scale(speeds[j], pose.axes[j]) for j in range(first, first + together)))
            velocity, drift = add(velocity, motion), add(drift, cross_motion(velocity, motion))
        velocities[index], drifts[index] = velocity, drift
    return Motion(velocities, drifts)
