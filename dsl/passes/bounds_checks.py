"""Guarding every access, so that one out of bounds is skipped and reported."""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..analysis.usage import reads_memory
from ..build import TRUE, Names, all_of, extent_of, hint_of, is_inside, literal, negate
from ..errors import Span
from ..traverse import children, expand, map_operands, targets, with_children


def add_bounds_checks(kernel: ir.Kernel) -> ir.Kernel:
    if kernel.flat:
        return kernel
    return replace(kernel, body=expand(kernel.body, _Checker(kernel).statement))


class _Checker:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._arrays, self._names = kernel.arrays, Names.of_kernel(kernel)

    def statement(self, stmt: ir.Stmt) -> list[ir.Stmt]:
        before: list[ir.Stmt] = []
        checked = map_operands(stmt, lambda expr: self._expression(expr, before, stmt.span))
        if isinstance(checked, ir.While) and before:
            leave = ir.If(negate(checked.condition), (ir.Break(),), span=stmt.span)
            return [replace(checked, condition=TRUE, body=(*before, leave, *checked.body))]
        if isinstance(checked, ir.Store | ir.Atomic):
            return [*before, self._guard(checked, checked.array, checked.indices)]
        return [*before, checked]

    def _expression(self, expr: ir.Expr, before: list[ir.Stmt], span: Span) -> ir.Expr:
        """`expr` without loads, which are added to `before`."""
        if not reads_memory(expr):
            return expr
        result = self._names.var("~checked", expr.type)
        if isinstance(expr, ir.Op) and expr.op in ("and", "or"):
            before.append(ir.Assign(result, self._expression(expr.args[0], before, span), span=span))
            second: list[ir.Stmt] = []
            second.append(ir.Assign(result, self._expression(expr.args[1], second, span), span=span))
            before.append(ir.If(result if expr.op == "and" else negate(result), tuple(second), span=span))
            return result
        expr = with_children(expr, tuple(self._expression(child, before, span) for child in children(expr)))
        if not isinstance(expr, ir.Load):
            return expr
        before.append(self._guard(ir.Assign(result, expr, span=span), expr.array, expr.args))
        return result

    def _guard(self, access: ir.Stmt, name: str, indices: tuple[ir.Expr, ...]) -> ir.If:
        array = self._arrays[name]
        inside = all_of(is_inside(index, extent_of(array, axis)) for axis, index in enumerate(indices))
        message = f"an index into '{hint_of(name).lstrip('~')}' is out of bounds"
        zeros = (ir.Assign(var, literal(0, var.type)) for var in targets(access))
        return ir.If(
            inside, (access,), (ir.Fail("IndexError", message, span=access.span), *zeros), span=access.span
        )
