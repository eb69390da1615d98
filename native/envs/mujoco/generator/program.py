"""Recorded arithmetic -> C functions, with whatever nothing reads left out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .algebra import Matrix, Vector
from .symbols import Node, Scalar, Symbol, expression, symbol


@dataclass(frozen=True)
class _Store:
    statement: str  # With a {} for the value.
    value: Symbol
    readers: list[Node] | None = None  # The store is needed if one of these is. None: always.


class Program:
    """A model's kernels, in an order in which each reads only what earlier ones keep."""

    def __init__(self) -> None:
        self.kept = 0  # How much of the workspace's `kept` array is given out.
        self._sizes: dict[str, int] = {}
        self._arrays: list[str] = []
        self._kernels: list[Kernel] = []

    def size(self, name: str, value: int) -> None:
        """Define a constant for the hand-written C."""
        self._sizes[name] = value

    def indices(self, name: str, values: Iterable[int]) -> None:
        """Define an array of whole numbers."""
        self._arrays.append(c_array("short", name, list(values)))

    def constants(
        self, name: str, rows: Sequence[Mapping[str, float]], index: str
    ) -> dict[str, Scalar]:
        """The row at a C index. A column that is the same in every row stays a constant."""
        row: dict[str, Scalar] = {}
        for key in rows[0]:
            column = [each[key] for each in rows]
            if len(set(column)) == 1:
                row[key] = column[0]
            else:
                self._arrays.append(c_array("double", f"{name}_{key}", column))
                row[key] = expression(f"splat({name}_{key}[{index}])")
        return row

    def kernel(self, name: str, parameters: str = "") -> "Kernel":
        """A function of the workspace `w`, and of more parameters."""
        self._kernels.append(Kernel(self, name, parameters))
        return self._kernels[-1]

    def sizes_source(self) -> str:
        sizes = self._sizes | {"KEPT": self.kept}
        return "".join(f"#define {name} {value}\n" for name, value in sizes.items())

    def kernels_source(self) -> str:
        read: set[Node] = set()
        functions = [kernel.source(read) for kernel in reversed(self._kernels)]
        return "\n".join([*self._arrays, *reversed(functions)])


class Kernel:
    """One C function without loops or branches. No store may change what another one reads."""

    def __init__(self, program: Program, name: str, parameters: str) -> None:
        self._program = program
        self._signature = f"{name}({', '.join(filter(None, ['workspace *w', parameters]))})"
        self._stores: list[_Store] = []
        self._kept: dict[Node, Symbol] = {}
        self._result: Symbol | None = None

    def assign(self, target: str, value: Scalar) -> None:
        self._stores.append(_Store(target + " = {};", symbol(value)))

    def assign_array(self, target: str, values: Vector) -> None:
        for i, value in enumerate(values):
            self.assign(f"{target}[{i}]", value)

    def add_to_array(self, target: str, values: Vector) -> None:
        for i, value in enumerate(values):
            if value != 0:
                self._stores.append(_Store(f"{target}[{i}] += {{}};", symbol(value)))

    def returns(self, value: Scalar) -> None:
        self._result = symbol(value)

    def keep(self, values: Vector) -> Vector:
        """The same values, for later kernels to read without computing them again."""
        return tuple(map(self._keep, values))

    def keep_matrix(self, m: Matrix) -> Matrix:
        return tuple(map(self.keep, m))

    def keep_table(self, rows: Matrix) -> "Table":
        """Rows that later kernels pick from at run time."""
        table = Table(rows, self._program.kept)
        self._program.kept += len(rows) * len(table.readers)
        for i, row in enumerate(rows):
            for column, readers in table.readers.items():
                place = table.place(column, str(i))
                self._stores.append(_Store(place + " = {};", symbol(row[column]), readers))
        return table

    def _keep(self, value: Scalar) -> Scalar:
        if not isinstance(value, Symbol) or not value.node.operands:
            return value
        if value.node not in self._kept:
            place = f"w->kept[{self._program.kept}]"
            self._program.kept += 1
            self._kept[value.node] = reader = expression(place)
            self._stores.append(_Store(place + " = {};", Symbol(value.node), [reader.node]))
        return -self._kept[value.node] if value.negative else self._kept[value.node]

    def source(self, read: set[Node]) -> str:
        """`read` has the nodes that later kernels use, and gains this one's."""
        stores = [s for s in self._stores if s.readers is None or not read.isdisjoint(s.readers)]
        results = [self._result] if self._result else []
        needed = _needed([store.value for store in stores] + results)
        read.update(needed)
        lines = {
            node: [f"real t{node.serial} = {node.text.format(*map(_operand, node.operands))};"]
            for node in needed
            if node.operands
        }
        copies: list[str] = []
        for store in stores:  # Each right after its value, which frees the register.
            statement = store.statement.format(_operand(store.value))
            lines.get(store.value.node, copies).append(statement)
        body = [*copies, *(line for group in lines.values() for line in group)]
        body += [f"return {_operand(result)};" for result in results]
        head = f"KERNEL {'real' if results else 'void'} {self._signature} {{"
        return "\n    ".join([head, *body]) + "\n}\n"


class Table:
    """Rows in the workspace. A column that is one constant in every row takes no room."""

    def __init__(self, rows: Matrix, start: int) -> None:
        self._first = rows[0]
        self._start = start
        self.readers: dict[int, list[Node]] = {
            column: []
            for column, value in enumerate(rows[0])
            if isinstance(value, Symbol) or any(row[column] != value for row in rows)
        }

    def place(self, column: int, index: str) -> str:
        start = self._start + list(self.readers).index(column)
        return f"w->kept[{start} + {len(self.readers)} * {index}]"

    def row(self, index: str) -> Vector:
        """The row at a C index."""
        values = list(self._first)
        for column, readers in self.readers.items():
            values[column] = reader = expression(self.place(column, index))
            readers.append(reader.node)
        return values


def c_array(kind: str, name: str, values: Sequence[object]) -> str:
    """C has no empty arrays, so one with no values gets a zero."""
    return f"TABLE {kind} {name}[] = {{{', '.join(map(str, values or [0]))}}};\n"


def _needed(values: Iterable[Symbol]) -> list[Node]:
    """The nodes that these values depend on, in the order in which they were made."""
    found: set[Node] = set()
    waiting = [value.node for value in values]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [operand.node for operand in node.operands]
    return sorted(found, key=lambda node: node.serial)


def _operand(value: Symbol) -> str:
    name = f"t{value.node.serial}" if value.node.operands else value.node.text
    return f"-{name}" if value.negative else name
