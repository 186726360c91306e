"""Forward mode: each step also computes its tangents. Control flow stays as it is, so loops need no tape."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from .. import ir
from ..analysis.usage import assignment_counts
from ..build import Names, cast, hint_of, literal, op
from ..errors import CompileError
from ..traverse import map_blocks, targets
from .activity import RULE_HINT, active_places
from .rules import PICKING, STEEP, add, chain, name_of, sloped_operands
from .steps import MAX_PROMOTED, is_atom


def derivative_name(var: ir.Var) -> str:
    return "~d" if var.name.startswith("~") else f"d_{hint_of(var.name)}"


def push_forward(
    steps: ir.Block, inputs: Sequence[ir.Var], output: ir.Expr, names: Names
) -> tuple[ir.Block, list[ir.Expr]]:
    """Steps that also compute the slope of `output` along each of `inputs`, which they don't assign."""
    counts = assignment_counts(steps)
    changing = {var for var, count in counts.items() if count > 1}
    directions = [_Direction(steps, var, output, changing, names) for var in inputs]

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.Assign):
                # The rules read both the operands and the result, which may be one variable.
                value = names.var("~t", stmt.var.type) if stmt.var in changing else stmt.var
                result.append(ir.Assign(value, stmt.value, span=stmt.span))
                result += (line for direction in directions for line in direction.assign(stmt, value))
                result += [ir.Assign(stmt.var, value, span=stmt.span)] if value != stmt.var else []
            else:
                for direction in directions:
                    direction.check(stmt)
                result.append(map_blocks(stmt, visit))
        return tuple(result)

    return visit(steps), [d.tangents.get(output) or literal(0, output.type) for d in directions]


class _Direction:
    """The tangents along one input. A variable that has none is constant."""

    def __init__(
        self, steps: ir.Block, input: ir.Var, output: ir.Expr, changing: set[ir.Var], names: Names
    ) -> None:
        self._active, self._names = active_places(steps, (input,), (output,)), names
        self._changing = {
            var: names.var(derivative_name(var), var.type)
            for var in sorted(changing, key=lambda var: var.name)
            if var in self._active
        }
        self._unstable = {*changing, *self._changing.values()}
        self.tangents: dict[ir.Expr, ir.Expr] = {input: literal(1, input.type)}
        self.tangents.update(self._changing.items())
        # Tangents that are zero where another value was picked. They must stay so under an infinite slope.
        self._maskable: set[ir.Expr] = set(self._changing)

    def check(self, stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Store | ir.Atomic | ir.TileStore) and stmt.array in self._active:
            raise CompileError(
                "ff.grad can't follow a derivative through this array",
                stmt.span,
                f"use variables, or an ff.local of the function's own with up to {MAX_PROMOTED} elements",
            )
        if not stmt.BLOCKS and not self._active.isdisjoint(targets(stmt)):
            hint = f"use kernel.backward, or {RULE_HINT}"
            raise CompileError("ff.grad can't differentiate what threads compute together", stmt.span, hint)

    def assign(self, stmt: ir.Assign, value: ir.Var) -> Iterator[ir.Stmt]:
        var = stmt.var
        if var not in self._active:
            return
        terms = list(self._terms(stmt, value))
        zero: ir.Expr = literal(0, var.type)
        total = functools.reduce(add, terms, zero)
        if var in self._changing:
            yield ir.Assign(self._changing[var], total, span=stmt.span)
        elif is_atom(total) and total not in self._unstable:
            self.tangents.update({} if total == zero else {var: total})
        else:
            self.tangents[var] = tangent = self._names.var(derivative_name(var), var.type)
            yield ir.Assign(tangent, total, span=stmt.span)

    def _terms(self, stmt: ir.Assign, value: ir.Var) -> Iterator[ir.Expr]:
        name = name_of(stmt.value)
        for position, operand in sloped_operands(stmt.value).items():
            if (tangent := self.tangents.get(operand)) is None:
                continue
            if name in PICKING or operand in self._maskable:
                self._maskable.add(stmt.var)
            if (term := chain(stmt.value, value, position, tangent)) is not None:
                if name in STEEP and operand in self._maskable:
                    term = op("select", op("eq", tangent, 0), 0, term)
                yield cast(term, value.type)
