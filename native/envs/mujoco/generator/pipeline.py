"""A model -> the two headers that specialise ../physics to it.

Each kernel reads the workspace `w` of ../physics/workspace.h, and what earlier kernels kept there.
"""

from . import articulated, collisions, constraints, dynamics, integration, readings, symbols
from .algebra import SPATIAL_ZERO, Matrix, Vector, add, add_matrices
from .kinematics import Pose, along_axes, find_motion, find_pose
from .model import Model, Unsupported
from .program import Program, c_array
from .symbols import Scalar, array, expression
from .tree import Tree, weld


def generate(model: Model) -> dict[str, str]:
    """The text of each header, by name."""
    if model.integrator not in ("Euler", "RK4"):
        raise Unsupported(f"the {model.integrator} integrator")
    symbols.forget()
    program, tree = Program(), weld(model)
    qpos, qvel = array("w->qpos", len(model.qpos0)), array("w->qvel", model.dofs)

    motors = dynamics.motor_forces(model, array("ctrl", len(model.motors)))
    program.kernel("drive_motors", "const real *ctrl").assign_array("w->motor_force", motors)
    motors = [force and expression(f"w->motor_force[{j}]") for j, force in enumerate(motors)]

    pose = find_pose(tree, qpos).kept(program.kernel("find_pose"))
    capsules = program.kernel("place_geoms").keep_table(collisions.place_capsules(tree, pose))

    kernel = program.kernel("find_forces")
    motion = find_motion(tree, pose, qvel)
    velocities = kernel.keep_table(motion.velocities)
    placed = [link.inertia.placed(pose.frames[i]) for i, link in enumerate(tree.links)]
    inertias = [kernel.keep_matrix(inertia.spatial()) for inertia in placed]
    passive = dynamics.spring_and_damper_forces(model, qpos, qvel)
    forces = kernel.keep(add(motors, passive, dynamics.link_forces(tree, pose, motion, placed)))

    scene = collisions.Scene(tree, pose, capsules, velocities)
    on_floor, between_bodies = collisions.find_pairs(tree)
    constraints.write_limits(program, model)
    collisions.write_floor(program, scene, on_floor)
    collisions.write_pairs(program, scene, between_bodies)
    loaded = {scene.link(geom) for _, geom in on_floor}
    coupled = collisions.dofs_between(scene, between_bodies)
    _write_solution(program, tree, pose, inertias, forces, loaded, coupled)
    _write_integration(program, tree, pose, inertias)
    readings.write_readings(program, tree, pose, velocities)
    readings.write_outlines(program, pose, capsules)

    program.size("LINKS", len(tree.links))
    program.size("LOAD_PARTS", len(collisions.load_parts(pose)))
    program.indices("geom_link", map(scene.link, range(len(model.geoms))))
    return {
        "model.h": _facts(model) + program.sizes_source(),
        "kernels.h": program.kernels_source(),
    }


def _by_dof(model: Model, field: str) -> list[Scalar]:
    values: list[Scalar] = [0.0] * model.dofs
    for joint in model.joints:
        values[joint.dof] = getattr(joint, field)
    return values


def _write_solution(
    program: Program,
    tree: Tree,
    pose: Pose,
    inertias: list[Matrix],
    forces: Vector,
    loaded: set[int],
    coupled: set[int],
) -> None:
    """One solve, with the limits' loads on dofs, and the floor's on the `loaded` links."""
    model = tree.model
    dof_inertias, forces = _by_dof(model, "armature"), list(forces)
    for dof in (joint.dof for joint in model.joints if joint.range):
        dof_inertias[dof] += expression(f"w->limit_inertia[{dof}]")
        forces[dof] += expression(f"w->limit_force[{dof}]")
    inertias, wrenches = list(inertias), [SPATIAL_ZERO] * len(inertias)
    for link in sorted(loaded):
        extra, wrenches[link] = collisions.unpack_load(pose, f"w->load_on[{link}]->parts")
        inertias[link] = add_matrices(inertias[link], extra)

    kernel = program.kernel("factor")
    factors = articulated.factor(tree, pose, inertias, dof_inertias)
    kernel.assign_array("w->net_force", articulated.reduce(tree, pose, factors, forces, wrenches))
    kernel.assign_array("w->inverse_inertia", factors.inverse_inertias)
    factors = articulated.Factors(
        array("w->inverse_inertia", model.dofs), kernel.keep_matrix(factors.couplings)
    )

    if coupled:
        jacobian = array("c->jacobian", model.dofs)
        forces = [force if dof in coupled else 0.0 for dof, force in enumerate(jacobian)]
        net = articulated.reduce(tree, pose, factors, forces)
        program.kernel("reduce_jacobian", "pair_contact *c").assign_array("c->net_force", net)

    kernel = program.kernel("accelerate")
    net = array("w->net_force", model.dofs)
    of_dofs, of_links = articulated.accelerate(tree, pose, factors, net)
    kernel.assign_array("w->qacc", along_axes(tree, pose, of_dofs, back=True))
    for link in sorted(loaded):
        for k, moves in enumerate(pose.confine((1.0,) * 6)):
            if moves:
                kernel.assign(f"w->link_acceleration[{link}][{k}]", of_links[link][k])


def _write_integration(program: Program, tree: Tree, pose: Pose, inertias: list[Matrix]) -> None:
    model = tree.model
    program.size("RUNGE_KUTTA", int(model.integrator == "RK4"))
    move, qacc = array("move", model.dofs), array("w->qacc", model.dofs)
    moved = integration.displace(model, array("from", len(model.qpos0)), move)
    program.kernel("displace", "const real *from, const real *move, real *to").assign_array(
        "to", moved
    )
    if model.integrator == "RK4":
        rate = integration.move_rate(model, move, array("w->qvel", model.dofs))
        program.kernel("move_rate", "const real *move, real *out").assign_array("out", rate)
        return

    # Euler takes damping D implicitly: (M + h D) x = M a, so x = a - (M + h D)^-1 h D a.
    drag = [model.timestep * damping for damping in _by_dof(model, "damping")]
    factors = articulated.factor(tree, pose, inertias, add(_by_dof(model, "armature"), drag))
    net = articulated.reduce(tree, pose, factors, [-d * a for d, a in zip(drag, qacc, strict=True)])
    change = along_axes(tree, pose, articulated.accelerate(tree, pose, factors, net)[0], back=True)
    program.kernel("damped_acceleration", "real *out").assign_array("out", add(qacc, change))


def _facts(model: Model) -> str:
    """What the tasks know of a model, under MuJoCo's names."""
    sizes = {
        "NQ": len(model.qpos0),
        "NV": model.dofs,
        "NU": len(model.motors),
        "NBODY": len(model.bodies),
        "NGEOM": len(model.geoms),
        "NSITE": len(model.sites),
        "NTENDON": len(model.tendons),
        "TIMESTEP": model.timestep,
    }
    lines = [
        f"/* Generated from {model.source}. */\n",
        "#define TABLE __attribute__((unused)) static const\n",
        *(f"#define {name} {value}\n" for name, value in sizes.items()),
        c_array("double", "qpos0", model.qpos0),
        c_array("double", "ctrl_low", [motor.ctrlrange[0] for motor in model.motors]),
        c_array("double", "ctrl_high", [motor.ctrlrange[1] for motor in model.motors]),
        c_array("short", "geom_body", [geom.body for geom in model.geoms]),
        c_array("double", "geom_radius", [geom.radius for geom in model.geoms]),
        c_array("double", "geom_half_length", [geom.half_length for geom in model.geoms]),
    ]
    return "".join(lines)
