"""Numbers that are known only at run time. Arithmetic on them records the operations.

Constants are plain floats, so zeros and ones fold away. A sign is kept apart from its operation,
and operands are ordered, so that equal expressions are the same node and are computed once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Node:
    """One C expression. `text` has a {} for each operand; with no operands it reads a value."""

    text: str
    operands: tuple[Symbol, ...]
    serial: int


@dataclass(frozen=True)
class Symbol:
    """A node's value, or its negative."""

    node: Node
    negative: bool = False

    def __neg__(self) -> Symbol:
        return Symbol(self.node, not self.negative)

    def __add__(self, other: Scalar) -> Scalar:
        if other == 0:
            return self
        a, b = _ordered(self, symbol(other))
        if a == -b:
            return 0.0
        text = "{} + {}" if a.negative == b.negative else "{} - {}"
        return _signed(text, a, b, a.negative)

    def __mul__(self, other: Scalar) -> Scalar:
        if other == 0:
            return 0.0
        if other in (1, -1):
            return self if other == 1 else -self
        a, b = _ordered(self, symbol(other))
        return _signed("{} * {}", a, b, a.negative != b.negative)

    def __truediv__(self, other: Scalar) -> Scalar:
        if not isinstance(other, Symbol):
            return self * (1 / other)
        return _signed("{} / {}", self, other, self.negative != other.negative)

    def __rtruediv__(self, other: float) -> Scalar:
        return symbol(other) / self if other else 0.0

    def __sub__(self, other: Scalar) -> Scalar:
        return self + -other

    def __rsub__(self, other: float) -> Scalar:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Scalar = Symbol | float

_nodes: dict[tuple[str, tuple[Symbol, ...]], Node] = {}


def forget() -> None:
    """Start afresh, so that one model's code does not depend on the models before it."""
    _nodes.clear()


def expression(text: str, *operands: Scalar) -> Symbol:
    """The value of a C expression."""
    key = (text, tuple(map(symbol, operands)))
    if key not in _nodes:
        _nodes[key] = Node(*key, len(_nodes))
    return Symbol(_nodes[key])


def array(name: str, size: int) -> tuple[Scalar, ...]:
    """The elements of a C array."""
    return tuple(expression(f"{name}[{i}]") for i in range(size))


def symbol(x: Scalar) -> Symbol:
    """A constant as a symbol; a symbol as it is."""
    if isinstance(x, Symbol):
        return x
    return Symbol(expression(f"splat({abs(float(x))!r})").node, x < 0)


def _ordered(a: Symbol, b: Symbol) -> tuple[Symbol, Symbol]:
    return (a, b) if a.node.serial <= b.node.serial else (b, a)


def _signed(text: str, a: Symbol, b: Symbol, negative: bool) -> Symbol:
    return Symbol(expression(text, Symbol(a.node), Symbol(b.node)).node, negative)


def square_root(x: Scalar) -> Scalar:
    return expression("square_root({})", x) if isinstance(x, Symbol) else math.sqrt(x)


def magnitude(x: Scalar) -> Scalar:
    return expression("magnitude({})", Symbol(x.node)) if isinstance(x, Symbol) else abs(x)


def least(a: Scalar, b: Scalar) -> Scalar:
    return expression("least({}, {})", a, b)


def greatest(a: Scalar, b: Scalar) -> Scalar:
    return expression("greatest({}, {})", a, b)


def clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return least(greatest(x, low), high)


def if_below(a: Scalar, b: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
    """`then` where a < b."""
    if then == otherwise:
        return then
    return expression("choose({} < {}, {}, {})", a, b, then, otherwise)


def sine_cosine(angle: Scalar) -> tuple[Scalar, Scalar]:
    """Taylor series of a quarter of the angle, then doubled twice. Within 1e-15 of a turn or two.

    Unlike the C library's, they are the same arithmetic in every lane and on every machine.
    """
    rounder = 1.5 * 2**52  # Adding it leaves no bits for a fraction.
    turns = angle * (1 / math.tau) + rounder - rounder
    x = angle * 0.25 - turns * (math.tau / 4)
    sine = x * _polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in range(8)], x * x)
    cosine = _polynomial([(-1) ** k / math.factorial(2 * k) for k in range(9)], x * x)
    for _ in range(2):
        twice = sine + sine
        sine, cosine = twice * cosine, 1 - twice * sine
    return sine, cosine


def _polynomial(coefficients: list[float], x: Scalar) -> Scalar:
    """Estrin's scheme, whose chain of dependent operations is short."""
    terms: list[Scalar] = list(coefficients)
    while len(terms) > 1:
        terms = [a + b * x for a, b in zip(terms[::2], [*terms[1::2], 0.0], strict=False)]
        x = x * x
    return terms[0]
