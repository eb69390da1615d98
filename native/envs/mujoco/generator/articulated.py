"""Forces -> accelerations, by Featherstone's articulated-body algorithm.

It is Gaussian elimination of the mass matrix from the leaves inward, in time linear in the dofs,
and the matrix is never formed. A limit adds to a dof's own inertia and a floor contact to a link's,
so the same passes solve for those constraints too.
"""

from dataclasses import dataclass

from .algebra import (
    SPATIAL_ZERO,
    Matrix,
    Vector,
    add,
    add_matrices,
    apply,
    dot,
    scale,
    subtract,
    symmetric,
)
from .kinematics import Pose
from .symbols import Scalar
from .tree import WORLD, Tree


@dataclass(frozen=True)
class Factors:
    """By dof, with every dof beyond it free to move."""

    inverse_inertias: Vector
    couplings: Matrix  # The wrench that its link needs, for each unit of force on the dof.


def factor(tree: Tree, pose: Pose, inertias: list[Matrix], dof_inertias: Vector) -> Factors:
    """Inward: each link hands its parent the inertia that is felt through its joints."""
    felt = list(inertias)
    inverses: list[Scalar] = [0.0] * len(pose.axes)
    couplings = [SPATIAL_ZERO] * len(pose.axes)
    for index, link in reversed(list(enumerate(tree.links))):
        inertia = felt[index]
        for dof in reversed(link.dofs):
            wrench = pose.confine(apply(inertia, pose.axes[dof]))
            inverses[dof] = 1 / (dof_inertias[dof] + dot(pose.axes[dof], wrench))
            couplings[dof] = scale(inverses[dof], wrench)
            inertia = _less_outer_product(inertia, wrench, couplings[dof])
        if link.parent != WORLD:
            felt[link.parent] = add_matrices(felt[link.parent], inertia)
    return Factors(inverses, couplings)


def _less_outer_product(m: Matrix, a: Vector, b: Vector) -> Matrix:
    return symmetric(6, lambda i, j: m[i][j] - a[i] * b[j])


def reduce(
    tree: Tree, pose: Pose, factors: Factors, forces: Vector, wrenches: list[Vector] | None = None
) -> Vector:
    """Inward: the net force on each dof, from those on the dofs and on the links beyond it."""
    felt = [*(wrenches or [SPATIAL_ZERO] * len(tree.links)), SPATIAL_ZERO]
    net = list(forces)
    for index, link in reversed(list(enumerate(tree.links))):
        wrench = felt[index]
        for dof in reversed(link.dofs):
            net[dof] += dot(pose.axes[dof], wrench)
            wrench = subtract(wrench, scale(net[dof], factors.couplings[dof]))
        felt[link.parent] = add(felt[link.parent], wrench)
    return net


def accelerate(tree: Tree, pose: Pose, factors: Factors, net: Vector) -> tuple[Vector, Matrix]:
    """Outward: the acceleration of each dof, and what those give each link."""
    of_dofs: list[Scalar] = []
    of_links = [SPATIAL_ZERO] * (len(tree.links) + 1)
    for index, link in enumerate(tree.links):
        carried = of_links[link.parent]
        for dof in link.dofs:
            alone = net[dof] * factors.inverse_inertias[dof]
            of_dofs.append(alone - dot(factors.couplings[dof], carried))
            carried = add(carried, scale(of_dofs[dof], pose.axes[dof]))
        of_links[index] = carried
    return of_dofs, of_links[:-1]
