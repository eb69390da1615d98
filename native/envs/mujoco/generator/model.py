"""A model's description. The fields are MuJoCo's, in its units and order, with body 0 the world."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

Numbers = list[float]


class Unsupported(Exception):
    """The model uses a feature that the generator lacks."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"the generator does not support {feature}")


@dataclass(frozen=True)
class Body:
    name: str
    parent: int
    pos: Numbers
    quat: Numbers
    mass: float
    ipos: Numbers  # The centre of mass, the principal axes, and the moments about them.
    iquat: Numbers
    inertia: Numbers
    invweight: float  # Its mean acceleration under a unit force, in the rest pose.


@dataclass(frozen=True)
class Joint:
    name: str
    type: str
    body: int
    qpos: int  # Where its position and its velocity begin in the state.
    dof: int
    pos: Numbers
    axis: Numbers
    armature: float
    damping: float
    stiffness: float
    springref: float
    range: Numbers  # Empty if it has no limits.
    margin: float
    solref: Numbers
    solimp: Numbers
    invweight: float


@dataclass(frozen=True)
class Geom:
    name: str
    type: str
    body: int
    pos: Numbers
    quat: Numbers
    radius: float
    half_length: float
    contype: int
    conaffinity: int
    condim: int
    friction: float
    margin: float
    solref: Numbers
    solimp: Numbers


@dataclass(frozen=True)
class Site:
    body: int
    pos: Numbers


@dataclass(frozen=True)
class Motor:
    joint: int
    gear: float
    ctrlrange: Numbers


@dataclass(frozen=True)
class Tendon:
    """A weighted sum of joint positions, which is observed and exerts no force."""

    joints: list[int]
    coefs: Numbers


@dataclass(frozen=True)
class Model:
    source: str
    timestep: float
    integrator: str
    gravity: Numbers
    density: float
    viscosity: float
    qpos0: Numbers
    bodies: list[Body]
    joints: list[Joint]
    geoms: list[Geom]
    sites: list[Site]
    motors: list[Motor]
    tendons: list[Tendon]

    @property
    def dofs(self) -> int:
        return sum(6 if joint.type == "free" else 1 for joint in self.joints)


_PARTS = {
    "bodies": Body,
    "joints": Joint,
    "geoms": Geom,
    "sites": Site,
    "motors": Motor,
    "tendons": Tendon,
}


def load(path: Path) -> Model:
    found: dict[str, Any] = json.loads(path.read_text())
    for name, kind in _PARTS.items():
        found[name] = [kind(**part) for part in found[name]]
    return Model(**found)


def dump(model: Model) -> str:
    """JSON with a line for each body, joint and geom."""
    entries = []
    for field in fields(model):
        value = getattr(model, field.name)
        text = json.dumps(value, default=asdict)
        if field.name in _PARTS and value:
            text = "[\n" + ",\n".join(f"  {json.dumps(asdict(part))}" for part in value) + "\n ]"
        entries.append(f' "{field.name}": {text}')
    return "{\n" + ",\n".join(entries) + "\n}\n"
