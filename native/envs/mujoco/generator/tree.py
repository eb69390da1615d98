"""Bodies -> links. A body with no joint is welded to its parent, and the two move as one link."""

from dataclasses import dataclass

from .algebra import (
    Frame,
    Inertia,
    add_matrices,
    centre_of_mass,
    constant_rotation,
    symmetric,
)
from .model import Body, Joint, Model, Unsupported

WORLD = -1  # In place of a link. Lists by link end with the world's entry, so that it indexes them.


@dataclass(frozen=True)
class Link:
    parent: int
    rest: Frame  # In the parent's frame, with the joints at their rest positions.
    joints: list[Joint]
    inertia: Inertia  # In the link's own frame.

    @property
    def dofs(self) -> range:
        last = self.joints[-1]
        return range(self.joints[0].dof, last.dof + (6 if last.type == "free" else 1))


@dataclass(frozen=True)
class Tree:
    """Parents come before their children."""

    model: Model
    links: list[Link]
    link_of: list[int]  # By body: its link, and its frame within that link.
    frame_of: list[Frame]

    def dofs_moving(self, link: int) -> set[int]:
        if link == WORLD:
            return set()
        return {*self.links[link].dofs, *self.dofs_moving(self.links[link].parent)}

    def root_of(self, body: int) -> int:
        """The body's ancestor that hangs from the world."""
        parent = self.model.bodies[body].parent
        return self.root_of(parent) if parent else body


def principal_frame(body: Body) -> Frame:
    return Frame(body.ipos, constant_rotation(body.iquat))


def body_inertia(body: Body, frame: Frame) -> Inertia:
    """That of a body at `frame`."""
    principal = symmetric(3, lambda i, j: body.inertia[i] * (i == j))
    return Inertia(body.mass, (0.0, 0.0, 0.0), principal).placed(frame.then(principal_frame(body)))


def weld(model: Model) -> Tree:
    for joint in model.joints:
        _check(joint)
    link_of, frame_of = [WORLD], [Frame()]
    jointed: list[tuple[int, Frame, list[Joint]]] = []
    for index, body in enumerate(model.bodies[1:], 1):
        link = link_of[body.parent]
        frame = frame_of[body.parent].then(Frame(body.pos, constant_rotation(body.quat)))
        if joints := [joint for joint in model.joints if joint.body == index]:
            jointed.append((link, frame, joints))
            link, frame = len(jointed) - 1, Frame()
        link_of.append(link)
        frame_of.append(frame)

    def joined_inertia(link: int) -> Inertia:
        placed = zip(model.bodies, frame_of, link_of, strict=True)
        parts = [body_inertia(body, frame) for body, frame, owner in placed if owner == link]
        centre = centre_of_mass(parts)
        tensor = add_matrices(*(part.about(centre) for part in parts))
        return Inertia(sum(part.mass for part in parts), centre, tensor)

    links = [Link(*link, joined_inertia(index)) for index, link in enumerate(jointed)]
    return Tree(model, links, link_of, frame_of)


def _check(joint: Joint) -> None:
    if joint.type not in ("free", "slide", "hinge"):
        raise Unsupported(f"{joint.type} joints ({joint.name})")
    if joint.type == "free" and (joint.armature or joint.damping or joint.stiffness):
        raise Unsupported(f"armature, damping or stiffness on a free joint ({joint.name})")
