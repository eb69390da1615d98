"""What tasks observe, under MuJoCo's names. ../physics/simulation.h says what each one is."""

from .algebra import (
    Vector,
    add,
    at_point,
    centre_of_mass,
    dot,
    scale,
    subtract,
    wrench_at,
)
from .kinematics import Pose
from .program import Program, Table
from .symbols import array
from .tree import Tree, body_inertia


def write_readings(program: Program, tree: Tree, pose: Pose, velocities: Table) -> None:
    model = tree.model
    bodies = range(1, len(model.bodies))
    frames = [pose.of_body(tree, body) for body in range(len(model.bodies))]
    inertias = [body_inertia(*placed) for placed in zip(model.bodies, frames, strict=True)]

    def tree_centre(body: int) -> Vector:
        same_tree = (other for other in bodies if tree.root_of(other) == tree.root_of(body))
        return centre_of_mass([inertias[other] for other in same_tree])

    kernel = program.kernel("read_positions", "lane_positions *out")
    kernel.assign_array("out->xpos[0]", (0.0,) * 3)
    for body in bodies:
        kernel.assign_array(f"out->xpos[{body}]", add(pose.origin, frames[body].position))
    kernel.assign_array("out->com", add(pose.origin, centre_of_mass(inertias[1:])))
    for i, site in enumerate(model.sites):
        kernel.assign_array(
            f"out->site_xpos[{i}]", add(pose.origin, frames[site.body].point(site.pos))
        )
    centres = {body: kernel.keep(tree_centre(body)) for body in bodies}

    kernel = program.kernel("read_motion", "lane_motion *out")
    kernel.assign_array("out->cinert[0]", (0.0,) * 10)
    kernel.assign_array("out->cvel[0]", (0.0,) * 6)
    for body in bodies:
        inertia, centre = inertias[body], centres[body]
        (xx, xy, xz), (_, yy, yz), (_, _, zz) = inertia.about(centre)
        moment = scale(inertia.mass, subtract(inertia.centre, centre))
        kernel.assign_array(f"out->cinert[{body}]", (xx, yy, zz, xy, xz, yz, *moment, inertia.mass))
        velocity = velocities.row(str(tree.link_of[body] % len(pose.frames)))
        kernel.assign_array(f"out->cvel[{body}]", (*velocity[:3], *at_point(velocity, centre)))
    kernel.assign_array("out->qfrc_actuator", array("w->motor_force", model.dofs))
    qpos, qvel = array("w->qpos", len(model.qpos0)), array("w->qvel", model.dofs)
    for i, tendon in enumerate(model.tendons):
        joints = [model.joints[joint] for joint in tendon.joints]
        kernel.assign(f"out->ten_length[{i}]", dot(tendon.coefs, [qpos[j.qpos] for j in joints]))
        kernel.assign(f"out->ten_velocity[{i}]", dot(tendon.coefs, [qvel[j.dof] for j in joints]))

    kernel = program.kernel("read_wrenches", "real (*wrenches)[6], lane_forces *out")
    kernel.assign_array("out->cfrc_ext[0]", (0.0,) * 6)
    for body in bodies:
        wrench = array(f"wrenches[{body}]", 6)
        about_centre = wrench_at(scale(-1.0, centres[body]), wrench[3:], wrench[:3])
        kernel.assign_array(f"out->cfrc_ext[{body}]", about_centre)


def write_outlines(program: Program, pose: Pose, capsules: Table) -> None:
    capsule = capsules.row("i")
    kernel = program.kernel("read_geom", "int i, real *out")
    kernel.assign_array("out", (*add(pose.origin, capsule[:3]), *capsule[3:]))
