"""Contacts of spheres and capsules: with friction on the floor, and without between bodies.

A sphere is a capsule of no length. Each kernel serves every contact of its kind, by index.
"""

import itertools
from collections import Counter
from dataclasses import dataclass

from .algebra import (
    IDENTITY,
    TINY,
    ZERO,
    Matrix,
    Vector,
    add,
    apply,
    at_point,
    congruence,
    constant_rotation,
    cross,
    cross_matrix,
    direction,
    dot,
    length,
    scale,
    subtract,
    symmetric,
    total,
    transpose,
    wrench_at,
)
from .constraints import set_row, softness
from .kinematics import Pose
from .model import Geom, Model, Unsupported
from .program import Program, Table
from .symbols import Scalar, array, clamp, expression, greatest, if_below, magnitude
from .tree import WORLD, Tree

UP = IDENTITY[2]
_CROSSING = 1e-13  # Segments that are closer than this are apart only by rounding.
_PARALLEL = 1e-8  # MuJoCo's bound on the squared sine of the angle between two capsules.
Pair = tuple[int, int]


@dataclass(frozen=True)
class Scene:
    """What contacts are found from."""

    tree: Tree
    pose: Pose
    capsules: Table  # By geom: its centre, then its axis.
    velocities: Table  # By link.

    def link(self, geom: int) -> int:
        return self.tree.link_of[self.tree.model.geoms[geom].body]


def place_capsules(tree: Tree, pose: Pose) -> Matrix:
    rows = []
    for geom in tree.model.geoms:
        frame = pose.of_body(tree, geom.body)
        axis = transpose(constant_rotation(geom.quat))[2] if geom.half_length else ZERO
        rows.append((*frame.point(geom.pos), *apply(frame.rotation, axis)))
    return rows


def find_pairs(tree: Tree) -> tuple[list[Pair], list[Pair]]:
    """The geoms that may collide: pairs that begin with a plane, and the others."""
    geoms = tree.model.geoms
    on_floor: list[Pair] = []
    between_bodies: list[Pair] = []
    for (i, a), (j, b) in itertools.combinations(enumerate(geoms), 2):
        first, second = sorted((tree.link_of[a.body], tree.link_of[b.body]))
        if first == second or not (a.contype & b.conaffinity or b.contype & a.conaffinity):
            continue
        if first == WORLD or tree.links[second].parent != first:
            _check_pair(a, b, first == WORLD)
            (on_floor if a.type == "plane" else between_bodies).append((i, j))
    return on_floor, between_bodies


def _check_pair(a: Geom, b: Geom, with_world: bool) -> None:
    names = f"({a.name} and {b.name})"
    for geom in (b,) if a.type == "plane" else (a, b):
        if geom.type not in ("sphere", "capsule"):
            raise Unsupported(f"collisions with a {geom.type} {names}")
    condim = max(a.condim, b.condim)
    if a.type == "plane":
        if a.body or constant_rotation(a.quat) != IDENTITY:
            raise Unsupported(f"a plane that is not a level floor {names}")
        if condim != 3:
            raise Unsupported(f"condim {condim} on the floor {names}")
    elif with_world:
        raise Unsupported(f"collisions with fixed obstacles {names}")
    elif condim != 1:
        raise Unsupported(f"friction between bodies {names}")


def _contact_softness(model: Model, a: Geom, b: Geom, factor: float = 1.0) -> dict[str, float]:
    solref = [(x + y) / 2 for x, y in zip(a.solref, b.solref, strict=True)]
    solimp = [(x + y) / 2 for x, y in zip(a.solimp, b.solimp, strict=True)]
    invweight = model.bodies[a.body].invweight + model.bodies[b.body].invweight
    return softness(model, solref, solimp, factor * invweight) | {"margin": a.margin + b.margin}


# ---- The floor. A capsule meets it at its two end spheres. ----


def write_floor(program: Program, scene: Scene, pairs: list[Pair]) -> None:
    model, geoms, rows = scene.tree.model, [], []
    for plane, index in pairs:
        floor, geom = model.geoms[plane], model.geoms[index]
        mu = max(floor.friction, geom.friction)
        soft = _contact_softness(model, floor, geom, 2 * mu**2 * (1 + mu**2))
        for end in sorted({-geom.half_length, geom.half_length}):
            geoms.append(index)
            shape = {"end": end, "radius": geom.radius, "level": floor.pos[2], "friction": mu}
            rows.append(shape | soft)
    program.size("FLOOR_POINTS", len(rows))
    if not rows:
        return
    program.indices("floor_geom", geoms)
    program.indices("floor_link", map(scene.link, geoms))
    constants = program.constants("floor", rows, "i")

    capsule = scene.capsules.row("floor_geom[i]")
    centre = add(capsule[:3], scale(constants["end"], capsule[3:]))
    distance = scene.pose.origin[2] + centre[2] - constants["radius"] - constants["level"]
    gap = distance - constants["margin"]
    program.kernel("floor_gap", "int i").returns(gap)

    # The first tangent follows the capsule. In a planar model that is one of the world's axes.
    tangent = (1.0, 0.0) if 0 in capsule[3:5] else direction(capsule[3:5])
    grip = scale(constants["friction"], tangent)
    point = subtract(centre, scale(constants["radius"] + distance * 0.5, UP))
    velocity = at_point(scene.velocities.row("floor_link[i]"), point)
    kernel = program.kernel("touch_floor", "int i, floor_contact *c")
    kernel.assign_array("c->point", point)
    kernel.assign_array("c->grip", grip)
    edges = _pyramid(scene.pose, grip)
    for row, (edge, copies) in enumerate(edges.items()):
        set_row(kernel, f"c->rows[{row}]", constants, gap, dot(edge, velocity), copies)
    program.size("FLOOR_ROWS", len(edges))
    edges = _pyramid(scene.pose, _stored("c->grip", grip))
    _write_floor_response(program, scene.pose, _stored("c->point", point), list(edges))


def _stored(name: str, values: Vector) -> Vector:
    """An array that was set to `values`, with their zeros still known."""
    return [0.0 if x == 0 else y for x, y in zip(values, array(name, len(values)), strict=True)]


def _pyramid(pose: Pose, grip: Vector) -> Counter[Vector]:
    """The friction pyramid's edges, each a row. Two coincide in a planar model."""
    x, y = grip
    edges = [(x, y, 1.0), (-x, -y, 1.0), (-y, x, 1.0), (y, -x, 1.0)]
    return Counter(pose.confine((*ZERO, *edge))[3:] for edge in edges)


def _write_floor_response(program: Program, pose: Pose, point: Vector, edges: Matrix) -> None:
    """A pushing row acts like an extra mass at the contact, pulled toward the row's target."""
    weights = [expression(f"pushing_weight(&c->rows[{row}])") for row in range(len(edges))]
    targets = [expression(f"c->rows[{row}].target") for row in range(len(edges))]
    weighted = [scale(weight, edge) for weight, edge in zip(weights, edges, strict=True)]

    mass = symmetric(3, lambda i, j: dot(transpose(weighted)[i], transpose(edges)[j]))
    inertia = congruence((*cross_matrix(point), *IDENTITY), mass)
    wrench = wrench_at(point, apply(transpose(weighted), targets))
    kernel = program.kernel("load_floor", "const floor_contact *c, const load *from, load *to")
    parts = pack_load(pose, inertia, wrench)
    kernel.assign_array("to->parts", add(array("from->parts", len(parts)), parts))

    acceleration = at_point(pose.confine(array("acceleration", 6)), point)
    surplus = subtract(apply(edges, acceleration), targets)
    parameters = "const floor_contact *c, const real *acceleration, real *out"
    program.kernel("floor_surplus", parameters).assign_array("out", surplus)
    force = apply(transpose(weighted), scale(-1.0, surplus))
    program.kernel("add_floor_wrench", parameters).add_to_array("out", wrench_at(point, force))


def load_parts(pose: Pose) -> list[tuple[int, int]]:
    """A link's load is a 6 x 7 matrix, an inertia beside a wrench. These entries are stored."""
    moving = [k for k, part in enumerate(pose.confine((1.0,) * 6)) if part]
    return [(i, j) for i in moving for j in (*moving, 6) if i <= j]


def pack_load(pose: Pose, inertia: Matrix, wrench: Vector) -> Vector:
    return [(*inertia[i], wrench[i])[j] for i, j in load_parts(pose)]


def unpack_load(pose: Pose, name: str) -> tuple[Matrix, Vector]:
    parts = load_parts(pose)
    entries = dict(zip(parts, array(name, len(parts)), strict=True))
    inertia = symmetric(6, lambda i, j: entries.get((i, j), 0.0))
    return inertia, [entries.get((i, 6), 0.0) for i in range(6)]


# ---- Between bodies. Two capsules meet as the spheres at their closest points. ----


def write_pairs(program: Program, scene: Scene, pairs: list[Pair]) -> None:
    program.size("PAIRS", len(pairs))
    if not pairs:
        return
    model, rows = scene.tree.model, []
    for a, b in ((model.geoms[i], model.geoms[j]) for i, j in pairs):
        shapes = {"half_a": a.half_length, "half_b": b.half_length, "radius_a": a.radius}
        rows.append(shapes | {"radii": a.radius + b.radius} | _contact_softness(model, a, b))
    program.indices("pair_geom_a", (a for a, _ in pairs))
    program.indices("pair_geom_b", (b for _, b in pairs))
    pair = program.constants("pair", rows, "i")

    first, second = (scene.capsules.row(f"pair_geom_{side}[i]") for side in "ab")
    segments = _Segments(first, pair["half_a"], second, pair["half_b"])
    closest = segments.closest()
    gap = length(segments.between(*closest)) - pair["radii"] - pair["margin"]
    program.kernel("pair_gap", "int i").returns(gap)

    # Parallel capsules have two contacts, one for each `end`. Others have the same one for both.
    skew, at_end = 1 - segments.cosine * segments.cosine, segments.at_end(expression("splat(end)"))
    s, t = (if_below(skew, _PARALLEL, x, y) for x, y in zip(at_end, closest, strict=True))
    program.kernel("pair_is_parallel", "int i").returns(if_below(skew, _PARALLEL, 1.0, 0.0))

    # Where the axes cross, as a planar model's can, the way out is across both.
    apart = segments.between(s, t)
    away = zip(direction(cross(first[3:], second[3:])), direction(apart), strict=True)
    normal = [if_below(length(apart), _CROSSING, across, along) for across, along in away]
    distance = length(apart) - pair["radii"]
    point = add(first[:3], scale(s, first[3:]), scale(pair["radius_a"] + distance * 0.5, normal))
    push = wrench_at(point, normal)  # On b, and its opposite on a.
    moving_a, moving_b = (scene.velocities.row(f"geom_link[pair_geom_{side}[i]]") for side in "ab")
    velocity = dot(push, subtract(moving_b, moving_a))
    kernel = program.kernel("touch_pair", "int i, int end, real *push, row *out")
    kernel.assign_array("push", push)
    set_row(kernel, "(*out)", pair, distance - pair["margin"], velocity)

    _write_jacobian(program, scene, pairs)
    _write_travel(program, scene)


class _Segments:
    """The axes of two capsules. A point is at s along the first, or at t along the second."""

    def __init__(self, a: Vector, half_a: Scalar, b: Vector, half_b: Scalar) -> None:
        self._axis_a, self._half_a, self._axis_b, self._half_b = a[3:], half_a, b[3:], half_b
        self._apart = subtract(b[:3], a[:3])
        self._along_a, self._along_b = dot(a[3:], self._apart), dot(b[3:], self._apart)
        self.cosine = dot(a[3:], b[3:])

    def between(self, s: Scalar, t: Scalar) -> Vector:
        return add(self._apart, scale(t, self._axis_b), scale(-s, self._axis_a))

    def closest(self) -> tuple[Scalar, Scalar]:
        """Solve for the lines, then clamp to each segment in turn."""
        skew = greatest(1 - self.cosine * self.cosine, TINY)
        s = (self._along_a - self.cosine * self._along_b) / skew
        return self._nearest_from(clamp(s, -self._half_a, self._half_a))

    def at_end(self, end: Scalar) -> tuple[Scalar, Scalar]:
        """One end, 1 or -1, of the stretch along which they lie side by side."""
        return self._nearest_from(end * self._half_a)

    def _nearest_from(self, s: Scalar) -> tuple[Scalar, Scalar]:
        """The second's nearest point to s. If that is an end, s moves to be nearest to it."""
        on_line = self.cosine * s - self._along_b
        t = clamp(on_line, -self._half_b, self._half_b)
        moved = clamp(self._along_a + self.cosine * t, -self._half_a, self._half_a)
        return if_below(magnitude(on_line), self._half_b, s, moved), t


def _moving(scene: Scene, geom: int) -> set[int]:
    return scene.tree.dofs_moving(scene.link(geom))


def dofs_between(scene: Scene, pairs: list[Pair]) -> set[int]:
    """Those that move one geom of a pair against the other."""
    return {dof for a, b in pairs for dof in _moving(scene, a) ^ _moving(scene, b)}


def _write_jacobian(program: Program, scene: Scene, pairs: list[Pair]) -> None:
    """A row's force on each dof. `signs` is 1 if that dof moves only b, and -1 if only a."""
    model = scene.tree.model
    dofs, between = range(model.dofs), dofs_between(scene, pairs)
    moved = (int(dof in _moving(scene, geom)) for geom in range(len(model.geoms)) for dof in dofs)
    program.indices("geom_moved_by", moved)
    push, signs = array("c->push", 6), array("c->signs", model.dofs)
    forces = [signs[j] * dot(push, scene.pose.axes[j]) if j in between else 0.0 for j in dofs]
    program.kernel("find_jacobian", "pair_contact *c").assign_array("c->jacobian", forces)


def _write_travel(program: Program, scene: Scene) -> None:
    """A bound on how far any point of a geom has moved since it was at `before`."""
    now, before = scene.capsules.row("i"), array("before", 6)
    moves = [0.0 if x == 0 else magnitude(x - y) for x, y in zip(now, before, strict=True)]
    halves = [{"half": geom.half_length} for geom in scene.tree.model.geoms]
    half = program.constants("geom", halves, "i")["half"]
    bound = total(moves[:3]) + half * total(moves[3:])
    program.kernel("geom_travel", "int i, const real *before").returns(bound)
    program.kernel("copy_geom", "int i, real *out").assign_array("out", now)
