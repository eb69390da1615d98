"""Vectors, rotations and spatial vectors, of constants and symbols alike.

A spatial vector has six parts, the angular three first: a motion is (angular velocity, velocity of
the body's point at the origin), and a wrench is (torque about the origin, force).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from .symbols import Scalar, if_below, sine_cosine, square_root

Vector = Sequence[Scalar]
Matrix = Sequence[Vector]

ZERO: Vector = (0.0, 0.0, 0.0)
SPATIAL_ZERO: Vector = (0.0,) * 6
IDENTITY: Matrix = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))
TINY = 1e-15  # A length below this has no direction.


def total(terms: Iterable[Scalar]) -> Scalar:
    """Added in pairs, which shortens the chain of dependent operations."""
    sums = [term for term in terms if term != 0] or [0.0]
    while len(sums) > 1:
        sums = [a + b for a, b in zip(sums[::2], [*sums[1::2], 0.0], strict=False)]
    return sums[0]


def add(*vectors: Vector) -> Vector:
    return tuple(total(parts) for parts in zip(*vectors, strict=True))


def subtract(a: Vector, b: Vector) -> Vector:
    return add(a, scale(-1.0, b))


def scale(factor: Scalar, v: Vector) -> Vector:
    return tuple(factor * x for x in v)


def dot(a: Vector, b: Vector) -> Scalar:
    return total(x * y for x, y in zip(a, b, strict=True))


def cross(a: Vector, b: Vector) -> Vector:
    return (a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0])


def length(v: Vector) -> Scalar:
    return square_root(dot(v, v))


def direction(v: Vector) -> Vector:
    """The unit vector; or the first axis, as in MuJoCo, if `v` is too short to have one."""
    size = length(v)
    return tuple(if_below(size, TINY, float(i == 0), x * (1 / size)) for i, x in enumerate(v))


def transpose(m: Matrix) -> Matrix:
    return tuple(zip(*m, strict=True))


def apply(m: Matrix, v: Vector) -> Vector:
    return tuple(dot(row, v) for row in m)


def multiply(a: Matrix, b: Matrix) -> Matrix:
    return tuple(apply(transpose(b), row) for row in a)


def symmetric(size: int, entry: Callable[[int, int], Scalar]) -> Matrix:
    """The matrix with `entry(i, j)` at i <= j, mirrored."""
    return tuple(tuple(entry(min(i, j), max(i, j)) for j in range(size)) for i in range(size))


def add_matrices(*matrices: Matrix) -> Matrix:
    return tuple(add(*rows) for rows in zip(*matrices, strict=True))


def congruence(a: Matrix, m: Matrix) -> Matrix:
    """a m a', of a symmetric m."""
    half = multiply(a, m)
    return symmetric(len(a), lambda i, j: dot(half[i], a[j]))


def cross_matrix(v: Vector) -> Matrix:
    return ((0.0, -v[2], v[1]), (v[2], 0.0, -v[0]), (-v[1], v[0], 0.0))


# ---- Rotations. A quaternion is (w, x, y, z). ----


def axis_rotation(axis: Vector, angle: Scalar) -> Matrix:
    """Rodrigues' formula."""
    sine, cosine = sine_cosine(angle)
    along = [scale(x, axis) for x in axis]
    return tuple(
        add(along[i], scale(cosine, subtract(IDENTITY[i], along[i])), scale(sine, across))
        for i, across in enumerate(cross_matrix(axis))
    )


def quaternion_rotation(q: Vector) -> Matrix:
    w, v = q[0], q[1:]
    twice = add(v, v)
    turn = cross_matrix(scale(w, twice))
    return add_matrices(IDENTITY, turn, symmetric(3, lambda i, j: -_spread(twice, v, i, j)))


def constant_rotation(q: Sequence[float]) -> Matrix:
    """With the rounding of right angles removed, so that their zeros and ones fold."""

    def snap(x: Scalar) -> float:
        assert isinstance(x, float)
        return float(round(x)) if abs(x - round(x)) < 1e-14 else x

    return tuple(tuple(map(snap, row)) for row in quaternion_rotation(q))


def quaternion_product(a: Vector, b: Vector) -> Vector:
    vector = add(scale(a[0], b[1:]), scale(b[0], a[1:]), cross(a[1:], b[1:]))
    return (a[0] * b[0] - dot(a[1:], b[1:]), *vector)


@dataclass(frozen=True)
class Frame:
    """Where a body is, and how it is turned."""

    position: Vector = ZERO
    rotation: Matrix = IDENTITY

    def point(self, local: Vector) -> Vector:
        return add(self.position, apply(self.rotation, local))

    def then(self, local: Frame) -> Frame:
        return Frame(self.point(local.position), multiply(self.rotation, local.rotation))


# ---- Spatial vectors. ----


def at_point(motion: Vector, point: Vector) -> Vector:
    """The linear part of a motion, at a point."""
    return add(motion[3:], cross(motion[:3], point))


def wrench_at(point: Vector, force: Vector, torque: Vector = ZERO) -> Vector:
    """A force through a point, and a torque."""
    return (*add(torque, cross(point, force)), *force)


def cross_motion(a: Vector, b: Vector) -> Vector:
    """The rate at which motion `a` changes a motion `b` that it carries along."""
    return (*cross(a[:3], b[:3]), *add(cross(a[:3], b[3:]), cross(a[3:], b[:3])))


@dataclass(frozen=True)
class Inertia:
    """A mass, its centre, and its inertia tensor about that centre."""

    mass: float
    centre: Vector
    tensor: Matrix

    def placed(self, frame: Frame) -> Inertia:
        return Inertia(self.mass, frame.point(self.centre), congruence(frame.rotation, self.tensor))

    def about(self, point: Vector) -> Matrix:
        """The tensor about another point: the parallel axis theorem."""
        arm = subtract(self.centre, point)
        moment = scale(self.mass, arm)
        return symmetric(3, lambda i, j: self.tensor[i][j] + _spread(moment, arm, i, j))

    def spatial(self) -> Matrix:
        """The 6 x 6 matrix from motion to momentum."""
        tensor, moment = self.about(ZERO), cross_matrix(scale(self.mass, self.centre))
        top = [(*tensor[i], *moment[i]) for i in range(3)]
        return symmetric(6, lambda i, j: top[i][j] if i < 3 else self.mass * (i == j))


def centre_of_mass(parts: Sequence[Inertia]) -> Vector:
    mass = sum(part.mass for part in parts)
    return add(*(scale(part.mass / mass, part.centre) for part in parts))


def _spread(a: Vector, b: Vector, i: int, j: int) -> Scalar:
    """An entry of (a . b) I - a b'."""
    return total(a[k] * b[k] for k in range(3) if k != i) if i == j else -(a[i] * b[j])
