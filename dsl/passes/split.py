"""Splitting deep expressions into steps.

Later stages make an expression several times as deep, and may repeat a load's index. Unsplit, a deep one
would overflow Python's stack or a driver's, or double in size with each load.
"""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..analysis.usage import can_speculate
from ..build import TRUE, Names, negate
from ..errors import Span
from ..ops import LAZY
from ..traverse import children, expand, map_bodies, map_operands, with_children

MAX_HEIGHT = 40
_LOAD_HEIGHT = 8


def height_of(expr: ir.Expr) -> int:
    """How deep an expression is, with a load counted for the levels that it becomes."""
    return _own_height(expr) + max(map(height_of, children(expr)), default=0)


def _own_height(expr: ir.Expr) -> int:
    return _LOAD_HEIGHT if isinstance(expr, ir.Load) else 1


def split_deep_expressions(kernel: ir.Kernel) -> ir.Kernel:
    def split_body(body: ir.Block, params: tuple[ir.Var, ...]) -> ir.Block:
        names = Names.of_block(body, params)
        return expand(body, lambda stmt: _Splitter(names, stmt.span).statement(stmt))

    return map_bodies(kernel, split_body)


class _Splitter:
    """`steps` must run before the expressions that it returns."""

    def __init__(self, names: Names, span: Span) -> None:
        self._names, self._span = names, span
        self.steps: list[ir.Stmt] = []

    def statement(self, stmt: ir.Stmt) -> ir.Block:
        stmt = map_operands(stmt, lambda operand: self._split(operand)[0])
        if self.steps and isinstance(stmt, ir.While):
            leave = ir.If(negate(stmt.condition), (ir.Break(),), span=stmt.span)
            return (replace(stmt, condition=TRUE, body=(*self.steps, leave, *stmt.body)),)
        return *self.steps, stmt

    def _split(self, expr: ir.Expr) -> tuple[ir.Expr, int]:
        if not (args := children(expr)):
            return expr, 1
        is_lazy = isinstance(expr, ir.Op) and expr.op in LAZY
        owners = [_Splitter(self._names, self._span) if is_lazy and at else self for at in range(len(args))]
        parts, heights = zip(*map(_Splitter._split, owners, args), strict=True)
        expr, height = with_children(expr, parts), _own_height(expr) + max(heights)
        if is_lazy:
            assert isinstance(expr, ir.Op)
            steps = [step for owner in owners[1:] for step in owner.steps]
            if not all(isinstance(step, ir.Assign) and can_speculate(step.value) for step in steps):
                return self._branch(expr, [owner.steps for owner in owners[1:]]), 1
            self.steps += steps
        if height <= MAX_HEIGHT:
            return expr, height
        # Not a temporary, which `tidy` would put back.
        part = self._names.var("part", expr.type)
        self.steps.append(ir.Assign(part, expr, span=self._span))
        return part, 1

    def _branch(self, lazy: ir.Op, steps: list[list[ir.Stmt]]) -> ir.Var:
        """The steps of an operand may run only where the operand would be evaluated."""
        part, (condition, *operands) = self._names.var("part", lazy.type), lazy.args
        arms = [
            (*own, ir.Assign(part, value, span=self._span))
            for own, value in zip(steps, operands, strict=True)
        ]
        if lazy.op != "select":
            decided = ir.Assign(part, ir.Literal(lazy.op == "or", lazy.type), span=self._span)
            arms.insert(lazy.op == "and", (decided,))
        self.steps.append(ir.If(condition, arms[0], arms[1], span=self._span))
        return part
