"""Putting a kernel's tiles in the forms that lowering looks for."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import replace

from .. import ir
from ..analysis.shapes import SCALAR, Shapes
from ..analysis.usage import assignment_counts, read_counts, variables_in
from ..build import Names, is_temporary, literal, op
from ..passes.flatten import flatten
from ..traverse import expressions, map_blocks, map_operands, operands, substitute, substitute_block


def rounded_from(expr: ir.Expr) -> tuple[str, ir.Expr] | None:
    """For a cast to f16 or bf16: the type's name, and what is cast."""
    if isinstance(expr, ir.Op) and expr.op.startswith("decode_") and isinstance(inner := expr.args[0], ir.Op):
        name = expr.op.removeprefix("decode_")
        return (name, inner.args[0]) if inner.op == f"encode_{name}" else None
    return None


def prepare(kernel: ir.Kernel) -> ir.Kernel:
    """Plain accesses become flat; those of tiles keep their axes."""
    kernel = flatten(kernel)
    return replace(kernel, body=_Preparer(kernel).block(kernel.body))


class _Preparer:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._shapes, self._names = Shapes(kernel), Names.of_kernel(kernel)
        self._assigned, self._reads = assignment_counts(kernel.body, kernel.scalars), read_counts(kernel.body)

    def block(self, block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in self._with_results_in_place(block):
            if self._shapes.is_unit(stmt):
                result += self._unit(stmt)
            else:
                result.append(map_blocks(stmt, self.block))
        return tuple(result)

    def _with_results_in_place(self, block: ir.Block) -> list[ir.Stmt]:
        """`acc = dot(a, b, acc)` and `acc += dot(a, b)` become one statement, which needs no second tile."""
        result: list[ir.Stmt] = []
        for stmt in block:
            last = result[-1] if result else None
            if (
                isinstance(stmt, ir.Assign)
                and isinstance(last, ir.TileOp | ir.TileLoad)
                and is_temporary(last.var)
                and self._assigned[last.var] == self._reads[last.var] == 1
                and self._shapes.of(last.var) == self._shapes.of(stmt.var)
                and (merged := _merged(last, stmt))
            ):
                result[-1] = merged
            else:
                result.append(stmt)
        return result

    def _unit(self, unit: ir.Stmt) -> Iterator[ir.Stmt]:
        # A virtual tile is computed later than it is written, so it reads copies of numbers that change.
        read = variables_in(*expressions((unit,))) - assignment_counts((unit,)).keys()
        changing = [
            v
            for v in sorted(read, key=lambda v: v.name)
            if self._assigned[v] > 1 and self._shapes.of(v) == SCALAR
        ]
        copies: dict[ir.Expr, ir.Expr] = {}
        for var in changing:
            copies[var] = yield from self._kept(var, f"~{var.name.lstrip('~')}", unit)
        if copies:
            (unit,) = (
                substitute_block((unit,), copies)
                if unit.BLOCKS
                else (map_operands(unit, lambda e: substitute(e, copies)),)
            )
        if isinstance(unit, ir.TileOp) and unit.op != "spread":
            args = list(operands(unit))
            for position in range(2 if unit.op.startswith("dot") else 1):
                if not isinstance(arg := args[position], ir.Var) or self._assigned[arg] > 1:
                    args[position] = yield from self._kept(arg, "~operand", unit)
            unit = replace(unit, args=tuple(args))
        yield from self._rounded_apart(unit)

    def _kept(self, value: ir.Expr, hint: str, at: ir.Stmt) -> Generator[ir.Stmt, None, ir.Var]:
        var = self._names.var(hint, value.type)
        yield from self._rounded_apart(ir.Assign(var, value, span=at.span))
        return var

    def _rounded_apart(self, stmt: ir.Stmt) -> Iterator[ir.Stmt]:
        """Matrix units take a tile as it was before its cast, as they round it anyway."""
        if isinstance(stmt, ir.Assign) and (found := rounded_from(stmt.value)):
            unrounded = self._names.var("~unrounded", found[1].type)
            yield ir.Assign(unrounded, found[1], span=stmt.span)
            stmt = replace(stmt, value=op(f"decode_{found[0]}", op(f"encode_{found[0]}", unrounded)))
        yield stmt


def _merged(first: ir.TileOp | ir.TileLoad, then: ir.Assign) -> ir.Stmt | None:
    if then.value == first.var:
        return replace(first, var=then.var)
    if not isinstance(first, ir.TileOp) or not first.op.startswith("dot") or first.combiner is not None:
        return None
    added = then.value.args if isinstance(then.value, ir.Op) and then.value.op == "add" else ()
    if added[1:] == (first.var,) and first.args[2] == literal(0, first.var.type):
        return replace(first, var=then.var, args=(*first.args[:2], added[0]))
    return None
