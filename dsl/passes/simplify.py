"""Folding constants, following copies, applying `rules`, and dropping decided branches and loops."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from .. import ir
from ..analysis.usage import assignment_counts, exits_of, falls_through
from ..analysis.values import Values
from ..analysis.webs import rename_webs
from ..build import FALSE, fold, is_temporary, literal, negate, op
from ..traverse import children, map_blocks, map_bodies, map_operands, substitute_block, with_children
from .rules import RULES

_MAX_ROUNDS = 3


def simplify(kernel: ir.Kernel) -> ir.Kernel:
    return map_bodies(kernel, lambda body, params: simplify_body(kernel, body, params))


def simplify_body(kernel: ir.Kernel, body: ir.Block, params: tuple[ir.Var, ...]) -> ir.Block:
    reserved = (*kernel.arrays, *(function.name for function in kernel.functions))
    for _ in range(_MAX_ROUNDS):
        if _reassigns(body):
            body = rename_webs(body, params, reserved)
        body, goes_on = _round(kernel, body, params)
        if not goes_on:
            break
    return body


def _reassigns(body: ir.Block) -> bool:
    return max(assignment_counts(body).values(), default=1) > 1


def follow_copies(kernel: ir.Kernel) -> ir.Kernel:
    """One quick round, for after passes that leave copies behind but decide no branch."""
    return map_bodies(kernel, lambda body, params: _round(kernel, body, params)[0])


def _round(kernel: ir.Kernel, body: ir.Block, params: tuple[ir.Var, ...]) -> tuple[ir.Block, bool]:
    """Also returns whether another round could find more."""
    simplifier = _Simplifier(kernel, Values(kernel, body, params), params)
    body = simplifier.block(body)
    if simplifier.better_names:
        body = substitute_block(body, simplifier.better_names)
    return body, simplifier.thinned_web


class _Simplifier:
    def __init__(self, kernel: ir.Kernel, values: Values, params: tuple[ir.Var, ...]) -> None:
        self._values, self._params = values, params
        # `widen_loops` and `hold` look for the loops that threads share, even those of a single pass.
        self._keeps_shared_loops = kernel.cooperative and not kernel.flat
        self._copies: dict[ir.Expr, ir.Expr] = {}
        self.better_names: dict[ir.Expr, ir.Expr] = {}
        self.thinned_web = False

    def expression(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Var):
            return self._copies.get(expr, expr)
        if isinstance(expr, ir.Literal):
            return expr
        expr = with_children(expr, tuple([self.expression(child) for child in children(expr)]))
        if isinstance(expr, ir.Op):
            expr = fold(expr)
        if isinstance(expr, ir.Op):
            for rule in RULES.get(expr.op, ()):
                if (better := rule(expr, self._values)) is not None:
                    return better if any(better is arg for arg in expr.args) else self.expression(better)
        if expr.type.is_integer and isinstance(expr, ir.Op | ir.Query):
            known = self._values.range(expr)
            if known.low == known.high:
                return literal(known.low, expr.type)
        return expr

    def block(self, block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            simplified = tuple(self._statement(map_operands(stmt, self.expression)))
            result += simplified
            if not falls_through(simplified):
                break
        return tuple(result)

    def _statement(self, stmt: ir.Stmt) -> Iterable[ir.Stmt]:
        if isinstance(stmt, ir.Assign):
            return self._assignment(stmt)
        if isinstance(stmt, ir.If):
            return self._branch(stmt)
        if isinstance(stmt, ir.For):
            return self._range_loop(stmt)
        if isinstance(stmt, ir.While) and stmt.condition == FALSE:
            self._decided(stmt)
            return ()
        return (map_blocks(stmt, self.block),)

    def _decided(self, stmt: ir.Stmt) -> None:
        """Without this branch or loop, a variable that it assigns may be left with a single value."""
        self.thinned_web = self.thinned_web or not all(
            map(self._values.is_single, assignment_counts((stmt,)))
        )

    def _assignment(self, stmt: ir.Assign) -> ir.Block:
        var, value = stmt.var, stmt.value
        if var == value:
            return ()
        if (
            isinstance(value, ir.Literal | ir.Var)
            and self._values.is_single(var)
            and self._values.is_stable(value)
        ):
            self._copies[var] = value
            if (
                isinstance(value, ir.Var)
                and is_temporary(value)
                and not is_temporary(var)
                and value not in self._params
            ):
                self.better_names.setdefault(value, var)
            return ()
        self._values.learn(stmt)
        return (stmt,)

    def _branch(self, stmt: ir.If) -> ir.Block:
        if isinstance(stmt.condition, ir.Literal):
            self._decided(stmt)
            return self.block(stmt.then if stmt.condition.value else stmt.otherwise)
        then, otherwise = self.block(stmt.then), self.block(stmt.otherwise)
        if not then:
            return (ir.If(negate(stmt.condition), otherwise, span=stmt.span),) if otherwise else ()
        return (ir.If(stmt.condition, then, otherwise, span=stmt.span),)

    def _range_loop(self, loop: ir.For) -> ir.Block:
        start, stop, step = map(self._values.range, (loop.start, loop.stop, loop.step))
        if loop.start == loop.stop or (step.low >= 0 and start.low >= stop.high):
            self._decided(loop)
            return ()
        at_most_once = step.low > 0 and start.low + step.low >= stop.high
        may_be_shared = self._keeps_shared_loops and start.low != start.high
        if at_most_once and not may_be_shared and exits_of(loop.body) <= {ir.Return}:
            self._decided(loop)
            once = ir.If(op("lt", loop.var, loop.stop), loop.body, span=loop.span)
            return self.block((ir.Assign(loop.var, loop.start, span=loop.span), once))
        self._values.learn(loop)
        return (replace(loop, body=self.block(loop.body)),)
