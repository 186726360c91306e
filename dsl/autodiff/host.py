"""Running a derivative on the host. It has no Python source, so its IR is evaluated."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import ir, ops
from ..errors import CompileError, error_class


class Evaluator:
    """Runs the statements of one thread that uses no memory but its own."""

    def __init__(self) -> None:
        self._variables: dict[ir.Var, Any] = {}
        self._arrays: dict[str, dict[tuple[int, ...], Any]] = {}

    def value(self, expr: ir.Expr) -> Any:
        if isinstance(expr, ir.Literal):
            return expr.type.dtype.type(expr.value)
        if isinstance(expr, ir.Var):
            return self._variables[expr]
        if isinstance(expr, ir.Load):
            return self._arrays[expr.array].get(tuple(map(self.value, expr.args)), expr.type.dtype.type(0))
        if not isinstance(expr, ir.Op):
            raise CompileError("a function that uses thread positions can only be called from a kernel")
        with np.errstate(all="ignore"):
            return ops.evaluate(expr.op, [self.value(arg) for arg in expr.args], expr.type)

    def run(self, block: ir.Block) -> ir.Stmt | None:
        """Returns the jump that left the block, if one did."""
        for stmt in block:
            if isinstance(stmt, ir.Assign):
                self._variables[stmt.var] = self.value(stmt.value)
            elif isinstance(stmt, ir.Store):
                element = tuple(map(self.value, stmt.indices))
                self._arrays.setdefault(stmt.array, {})[element] = self.value(stmt.value)
            elif isinstance(stmt, ir.Clear):
                self._arrays[stmt.array] = {}
            elif isinstance(stmt, ir.If):
                if jump := self.run(stmt.then if self.value(stmt.condition) else stmt.otherwise):
                    return jump
            elif isinstance(stmt, ir.For | ir.While):
                self._loop(stmt)
            elif isinstance(stmt, ir.Break | ir.Continue):
                return stmt
            elif isinstance(stmt, ir.Fail):
                raise (error_class(stmt.error) or ValueError)(stmt.message)
            else:
                raise CompileError("this can only run in a kernel", stmt.span)
        return None

    def _loop(self, loop: ir.For | ir.While) -> None:
        passes: Iterable[int]
        if isinstance(loop, ir.For):
            passes = range(*map(self.value, (loop.start, loop.stop, loop.step)))
        else:
            passes = itertools.takewhile(lambda _: self.value(loop.condition), itertools.count())
        for count in passes:
            if isinstance(loop, ir.For):
                self._variables[loop.var] = loop.var.type.dtype.type(count)
            if isinstance(self.run(loop.body), ir.Break):
                break
