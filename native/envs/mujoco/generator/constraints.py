"""MuJoCo's soft constraints, and the simplest of them: joint limits.

A constraint is made of rows. A row measures one acceleration, and while that is below the row's
target, it pushes with a force of its weight times the shortfall. A constraint exists while its
gap, the distance less the margin, is negative.
"""

from collections.abc import Mapping

from .model import Model, Numbers, Unsupported
from .program import Kernel, Program
from .symbols import Scalar, expression, if_below, least


def softness(model: Model, solref: Numbers, solimp: Numbers, invweight: float) -> dict[str, float]:
    """The constants of a constraint, on something that a unit force gives `invweight`."""
    time_constant, damping_ratio = solref
    first, last, width, middle, power = solimp
    if time_constant <= 0 or damping_ratio <= 0:
        raise Unsupported("a solref that gives stiffness and damping directly")
    if power != 2 or width <= 0:
        raise Unsupported("a solimp with no width, or with a power other than 2")
    first, last, middle = (min(max(x, 0.0001), 0.9999) for x in (first, last, middle))
    time_constant = max(time_constant, 2 * model.timestep)
    return {
        "damping": 2 / (last * time_constant),
        "stiffness": 1 / (last * time_constant * damping_ratio) ** 2,
        "first_impedance": first,
        "impedance_rise": last - first,
        "width": width,
        "middle": middle,
        "mass": 1 / invweight,
    }


def set_row(
    kernel: Kernel,
    row: str,
    soft: Mapping[str, Scalar],
    gap: Scalar,
    velocity: Scalar,
    copies: int = 1,
) -> None:
    """Write a row's weight, which is zero where there is no constraint, and its target."""
    depth, middle = least(-gap / soft["width"], 1.0), soft["middle"]
    rest = 1 - depth
    rise = if_below(depth, middle, depth * depth / middle, 1 - rest * rest / (1 - middle))
    impedance = soft["first_impedance"] + rise * soft["impedance_rise"]
    weight = if_below(gap, 0.0, soft["mass"] * impedance / (1 - impedance), 0.0)
    pull = if_below(gap, 0.0, soft["stiffness"] * impedance * gap, 0.0)
    kernel.assign(f"{row}.weight", copies * weight)
    kernel.assign(f"{row}.target", -soft["damping"] * velocity - pull)


def write_limits(program: Program, model: Model) -> None:
    joints = [joint for joint in model.joints if joint.range]
    program.size("LIMITS", len(joints))
    if not joints:
        return
    rows = []
    for joint in joints:
        low, high = joint.range
        if high - low < 2 * joint.margin:
            raise Unsupported(f"a joint that can be at both of its limits at once ({joint.name})")
        bounds = {"low": low + joint.margin, "high": high - joint.margin}
        rows.append(bounds | softness(model, joint.solref, joint.solimp, joint.invweight))
    program.indices("limit_qpos", (joint.qpos for joint in joints))
    program.indices("limit_dof", (joint.dof for joint in joints))
    limit = program.constants("limit", rows, "i")

    position = expression("w->qpos[limit_qpos[i]]")
    above, below = position - limit["low"], limit["high"] - position
    gap, side = least(above, below), if_below(above, below, 1.0, -1.0)
    program.kernel("limit_gap", "int i").returns(gap)

    kernel = program.kernel("touch_limit", "int i")
    kernel.assign("w->limits[i].side", side)
    set_row(kernel, "w->limits[i].row", limit, gap, side * expression("w->qvel[limit_dof[i]]"))
