"""Breaking a body into steps, each of one float operation, one load or one copy.

Calls are inlined and small local arrays become variables. What Python would not evaluate is put under a
branch, so that its slope, which may be NaN, is not taken either. Checks and prints are dropped.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from .. import ir
from ..analysis.usage import can_speculate
from ..build import TRUE, Names, integer_of, literal, negate, op
from ..errors import NOWHERE, CompileError
from ..inlining import inline_call
from ..limits import MAX_EXPANSION
from ..ops import LAZY
from ..traverse import children, map_blocks, map_operands, with_children
from .rules import DETACHED, WITH_SLOPE, name_of, rounded_operand

MAX_PROMOTED = 32


def is_atom(expr: ir.Expr) -> bool:
    return not children(expr) and not isinstance(expr, ir.Load | ir.Call)


def break_into_steps(
    body: ir.Block, names: Names, functions: Mapping[str, ir.Function], local: Mapping[str, ir.ArrayDecl]
) -> ir.Block:
    """`local` holds the local arrays that nothing outside the body uses."""
    stepper = _Stepper(names, functions, local)
    steps = stepper.block(body)
    zeros = (ir.Assign(var, literal(0, var.type)) for cells in stepper.cells.values() for var in cells)
    return (*zeros, *steps)


class _Stepper:
    def __init__(
        self, names: Names, functions: Mapping[str, ir.Function], local: Mapping[str, ir.ArrayDecl]
    ) -> None:
        self._names, self._functions, self._local = names, functions, local
        self._steps: list[ir.Stmt] = []
        self._span, self._count = NOWHERE, 0
        self.cells = {
            name: [names.var(name, array.element) for _ in range(size)]
            for name, array in local.items()
            if (size := math.prod(extent or 0 for extent in array.shape)) <= MAX_PROMOTED
            and array.element is array.element.computed
        }

    def block(self, block: ir.Block) -> ir.Block:
        outer, span, self._steps = self._steps, self._span, []
        for stmt in block:
            self._span = stmt.span if stmt.span.line else span
            self._statement(stmt)
        steps, self._steps, self._span = self._steps, outer, span
        return tuple(steps)

    def _emit(self, stmt: ir.Stmt) -> None:
        self._count += 1
        if self._count > MAX_EXPANSION:
            message = f"with its calls inlined, this has over {MAX_EXPANSION} steps to differentiate"
            raise CompileError(message, self._span, "call the device function in a loop")
        self._steps.append(stmt if stmt.span.line else replace(stmt, span=self._span))

    def _statement(self, stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Debug):
            return
        if isinstance(stmt, ir.Assign):
            self._emit(ir.Assign(stmt.var, self._step(stmt.value)))
        elif isinstance(stmt, ir.While) and can_speculate(stmt.condition):
            self._emit(ir.While(stmt.condition, self.block(stmt.body)))
        elif isinstance(stmt, ir.While):
            leave = ir.If(negate(stmt.condition), (ir.Break(),))
            self._emit(ir.While(TRUE, self.block((leave, *stmt.body))))
        elif isinstance(stmt, ir.Clear) and stmt.array in self.cells:
            for cell in self.cells[stmt.array]:
                self._emit(ir.Assign(cell, literal(0, cell.type)))
        elif isinstance(stmt, ir.Store) and stmt.array in self.cells:
            value = self._atom(stmt.value)
            for cell, is_it in self._candidates(stmt.array, stmt.indices):
                self._emit(ir.Assign(cell, value if is_it == TRUE else op("select", is_it, value, cell)))
        else:
            self._emit(map_blocks(map_operands(stmt, self._operand), self.block))

    def _candidates(self, array: str, indices: tuple[ir.Expr, ...]) -> list[tuple[ir.Var, ir.Expr]]:
        """The variables that an element may be, each with the condition under which it is."""
        flat = indices[0]
        for index, extent in zip(indices[1:], self._local[array].shape[1:], strict=True):
            flat = op("add", op("mul", flat, extent or 0), index)
        cells, known = self.cells[array], integer_of(flat)
        if known is not None and 0 <= known < len(cells):
            return [(cells[known], TRUE)]
        # A copy, as the index may itself be an element that is about to change.
        self._emit(ir.Assign(position := self._names.var("~t"), self._step(flat)))
        return [(cell, op("eq", position, number)) for number, cell in enumerate(cells)]

    def _keep(self, step: ir.Expr) -> ir.Expr:
        if is_atom(step):
            return step
        self._emit(ir.Assign(var := self._names.var("~t", step.type), step))
        return var

    def _atom(self, expr: ir.Expr) -> ir.Expr:
        return self._keep(self._step(expr))

    def _operand(self, expr: ir.Expr) -> ir.Expr:
        """Integer and boolean operations stay trees."""
        step = self._step(expr)
        return self._keep(step) if step.type.is_float or not isinstance(step, ir.Op) else step

    def _step(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Call) and name_of(expr) not in (DETACHED, WITH_SLOPE):
            body, results = inline_call(self._functions[expr.function], expr.args, self._names)
            self._steps += self.block(body)
            return results[0]
        if isinstance(expr, ir.Load) and expr.array in self.cells:
            (first, _), *others = self._candidates(expr.array, expr.args)
            found: ir.Expr = first
            for cell, is_it in others:
                found = op("select", is_it, cell, self._keep(found))
            return found
        if (rounded := rounded_operand(expr)) is not None:
            return with_children(expr, (with_children(children(expr)[0], (self._atom(rounded),)),))
        if isinstance(expr, ir.Op) and expr.op in LAZY:
            return self._lazy(expr)
        return with_children(expr, tuple([self._operand(child) for child in children(expr)]))

    def _lazy(self, expr: ir.Op) -> ir.Expr:
        condition, result = self._operand(expr.args[0]), self._names.var("~t", expr.type)
        arms = [self.block((ir.Assign(result, arm),)) for arm in expr.args[1:]]
        values = [arm[0].value for arm in arms if len(arm) == 1 and isinstance(arm[0], ir.Assign)]
        if len(values) == len(arms) and all(
            is_atom(value) or (isinstance(value, ir.Op) and not value.type.is_float) for value in values
        ):
            return with_children(expr, (condition, *values))
        if expr.op != "select":
            arms.insert(expr.op == "and", (ir.Assign(result, literal(expr.op == "or", expr.type)),))
        self._emit(ir.If(condition, arms[0], arms[1]))
        return result
