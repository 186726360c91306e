"""Shape analysis: which values are tiles, and which statements run once for each element of one."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .. import ir
from ..build import integer_of, literal
from ..errors import NOWHERE, CompileError
from ..limits import MAX_TILE_ELEMENTS
from ..traverse import blocks, expressions, operands, statements, subexpressions, targets
from .uniformity import Uniformity
from .usage import exits_of, read_counts

Shape = tuple[int, int]
SCALAR: Shape = (1, 1)


def coordinate(axis: int, extent: int) -> ir.Expr:
    return ir.Query(ir.COORDINATES[axis], extent) if extent > 1 else literal(0)


def has_tiles(kernel: ir.Kernel) -> bool:
    return kernel.cooperative and (
        any(isinstance(stmt, ir.TILE_STATEMENTS) for stmt in statements(kernel.body))
        or any(isinstance(e, ir.Query) and e.what in ir.COORDINATES for e in expressions(kernel.body))
    )


class Shapes:
    """A variable has the shape of the largest value assigned to it. A plain number has the shape `SCALAR`."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel, self._span = kernel, NOWHERE
        self._variables: dict[ir.Var, Shape] = {}
        self._read, changed = read_counts(kernel.body), True
        while changed:
            changed = False
            for unit in self.units(kernel.body):
                shape = self.of_unit(unit)
                for var in (var for stmt in statements((unit,)) for var in targets(stmt)):
                    changed |= self._variables.get(var, SCALAR) != (joined := self._join(shape, self.of(var)))
                    self._variables[var] = joined

    def of(self, *exprs: ir.Expr) -> Shape:
        shape = SCALAR
        for node in subexpressions(*exprs):
            if isinstance(node, ir.Var):
                shape = self._join(shape, self._variables.get(node, SCALAR))
            elif isinstance(node, ir.Query) and node.what in ir.COORDINATES:
                shape = self._join(shape, (node.axis, 1) if node.what == "tile_row" else (1, node.axis))
        return shape

    def at(self, stmt: ir.Stmt, *exprs: ir.Expr) -> Shape:
        """As `of`, with errors that point at a statement."""
        self._span = stmt.span if stmt.span.line else self._span
        return self.of(*exprs)

    def is_unit(self, stmt: ir.Stmt) -> bool:
        """Whether this works on tiles. A branch or loop does if its own operands are tiles."""
        return (
            isinstance(stmt, ir.TILE_STATEMENTS) or self.at(stmt, *operands(stmt), *targets(stmt)) != SCALAR
        )

    def units(self, block: ir.Block) -> Iterator[ir.Stmt]:
        for stmt in block:
            if self.is_unit(stmt):
                yield stmt
            else:
                for inner in blocks(stmt):
                    yield from self.units(inner)

    def of_unit(self, unit: ir.Stmt) -> Shape:
        """The shape of what it makes or stores."""
        if not isinstance(unit, ir.TileOp) or unit.op == "spread":
            return self.at(
                unit, *(e for stmt in statements((unit,)) for e in (*operands(stmt), *targets(stmt)))
            )
        rows, cols = self.at(unit, unit.args[0])
        if unit.op == "transpose":
            return cols, rows
        if unit.op.startswith("dot"):
            return self._join((rows, self.of(unit.args[1])[1]), self.of(unit.args[2]))
        return (rows, 1) if integer_of(unit.args[1]) else (1, cols)

    def _join(self, a: Shape, b: Shape) -> Shape:
        if a == b or b == SCALAR:
            return a
        if any(1 != x != y != 1 for x, y in zip(a, b, strict=True)):
            hint = "extents must be equal or 1, and a variable keeps one shape"
            raise CompileError(f"tiles of shapes {a} and {b} don't go together", self._span, hint)
        return max(a[0], b[0]), max(a[1], b[1])

    def check(self) -> None:
        uniformity = Uniformity(self._kernel)
        for unit in self.units(self._kernel.body):
            shape = self.of_unit(unit)
            if math.prod(shape) > MAX_TILE_ELEMENTS:
                raise CompileError(
                    f"a tile of shape {shape} is over the limit of {MAX_TILE_ELEMENTS} elements", self._span
                )
            if uniformity.control(unit):
                hint = "move it out of the branch or loop that depends on the thread"
                raise CompileError(
                    "a tile must be reached by every thread of the block together", self._span, hint
                )
            if isinstance(unit, ir.TileOp) and unit.op.startswith("dot"):
                self._check_dot(unit, shape)
            if isinstance(unit, ir.TileStore) and shape != self.of(*unit.indices):
                message = f"a tile of shape {shape} does not fit indices of shape {self.of(*unit.indices)}"
                raise CompileError(
                    message, self._span, "an array of one axis takes a row; transpose a column with .T"
                )
            if exits_of((unit,)):
                hint = "reduce the condition to one number with ff.tile.max or ff.tile.min"
                raise CompileError(
                    "the elements of a tile can't leave a loop or kernel one by one", self._span, hint
                )
            for stmt in statements((unit,)):
                self._check_part(stmt, unit, uniformity)

    def _check_dot(self, dot: ir.TileOp, shape: Shape) -> None:
        a, b, acc = (self.of(arg) for arg in dot.args)
        if a[1] != b[0] or shape != (a[0], b[1]):
            message = f"can't add the product of tiles of shapes {a} and {b} to one of shape {acc}"
            raise CompileError(message, dot.span, "the first needs as many columns as the second has rows")

    def _check_part(self, stmt: ir.Stmt, unit: ir.Stmt, uniformity: Uniformity) -> None:
        span = stmt.span if stmt.span.line else self._span
        is_together = isinstance(stmt, (ir.Barrier, ir.Collective, ir.Clear)) or (
            stmt is not unit and isinstance(stmt, ir.TILE_STATEMENTS)
        )
        is_private = isinstance(stmt, ir.Store) and self._kernel.arrays[stmt.array].space == "local"
        uses_old_value = isinstance(stmt, ir.Atomic) and not self._read.keys().isdisjoint(stmt.results)
        if is_together or is_private or uses_old_value:
            hint = "move it out of the branch or loop on a tile; ff.tile.sum, max and min reduce one"
            raise CompileError("this can't be done for each element of a tile", span, hint)
        if uniformity.of(*operands(stmt)):
            raise CompileError(
                "what goes into a tile must be the same for every thread of the block",
                span,
                "use ff.tile.rows and cols for positions, and ff.tile.gather for arrays that are written",
            )
