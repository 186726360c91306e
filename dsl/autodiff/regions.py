"""Steps in single-assignment form, with no jumps, so that any stretch of them can be run again.

A variable that both sides of a branch assign, as their last act, is the one exception. Variables that a
loop changes are listed in its `Loop`.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from .. import ir
from ..analysis.usage import LOOPS, assignment_counts, read_counts
from ..build import FALSE, TRUE, Names, fold, literal, op
from ..inlining import flag_returns
from ..traverse import expand, map_blocks, map_operands, map_targets, rewrite
from ..types import BOOL
from .steps import is_atom

# What each variable holds, and which variable holds each step that has been computed.
_Known = ChainMap[ir.Expr, ir.Expr]


@dataclass(frozen=True, slots=True)
class Loop(ir.Stmt):
    """Runs `body` for `counter` in the range `bounds`, or if both are empty, while `condition` holds.

    `carried` start as `firsts`, and take `nexts` after each pass. Then it ends if `leaves` is true.
    The first of `carried` counts the passes.
    """

    counter: tuple[ir.Var, ...]
    bounds: tuple[ir.Expr, ...]
    condition: ir.Expr
    carried: tuple[ir.Var, ...]
    firsts: tuple[ir.Expr, ...]
    body: ir.Block
    nexts: tuple[ir.Expr, ...]
    leaves: ir.Expr

    OPERANDS = ("bounds", "condition", "firsts", "nexts", "leaves")
    TARGETS = ("counter", "carried")
    BLOCKS = ("body",)


def to_plain(block: ir.Block) -> ir.Block:
    """Ordinary IR."""

    def rule(stmt: ir.Stmt) -> Iterator[ir.Stmt]:
        if not isinstance(stmt, Loop):
            yield stmt
            return
        yield from assignments(stmt.carried, stmt.firsts, stmt)
        body = (*stmt.body, *assignments(stmt.carried, stmt.nexts, stmt))
        if stmt.leaves != FALSE:
            body += (ir.If(stmt.leaves, (ir.Break(),), span=stmt.span),)
        if stmt.counter:
            start, stop, step = stmt.bounds
            yield ir.For(stmt.counter[0], start, stop, step, body, span=stmt.span)
        else:
            yield ir.While(stmt.condition, body, span=stmt.span)

    return expand(block, rule)


def assignments(variables: Collection[ir.Var], values: Collection[ir.Expr], at: ir.Stmt) -> list[ir.Stmt]:
    return [ir.Assign(var, value, span=at.span) for var, value in zip(variables, values, strict=True)]


def to_regions(
    steps: ir.Block, names: Names, changing_arrays: Collection[str], results: Collection[ir.Expr] = ()
) -> tuple[ir.Block, list[ir.Expr]]:
    """`steps` may return, but with no value. Variables get new names, so this also gives the `results`."""
    returned = names.var("~returned", BOOL)
    body = _without_loop_jumps((ir.Assign(returned, FALSE), *flag_returns(steps, returned)), names)
    known: _Known = ChainMap()
    regions = _Converter((*body, ir.Return(tuple(results))), names, changing_arrays).block(body, known)
    return regions, [known.get(result, result) for result in results]


def _without_loop_jumps(block: ir.Block, names: Names) -> ir.Block:
    """Each loop's body ends in `if leaves: break`, and has no other jump."""

    def rule(loop: ir.Stmt) -> ir.Block:
        if not isinstance(loop, LOOPS):
            return (loop,)
        leaves, skips = names.var("~leaves", BOOL), names.var("~skips", BOOL)

        def as_returns(body: ir.Block) -> ir.Block:
            result: list[ir.Stmt] = []
            for stmt in body:
                if isinstance(stmt, ir.Break | ir.Continue):
                    result += ir.Assign(leaves, literal(isinstance(stmt, ir.Break), BOOL)), ir.Return()
                else:
                    result.append(stmt if isinstance(stmt, LOOPS) else map_blocks(stmt, as_returns))
            return tuple(result)

        start = ir.Assign(leaves, FALSE), ir.Assign(skips, FALSE)
        body = *start, *flag_returns(as_returns(loop.body), skips), ir.If(leaves, (ir.Break(),))
        return (replace(loop, body=body),)

    return expand(block, rule)


class _Converter:
    def __init__(self, body: ir.Block, names: Names, changing_arrays: Collection[str]) -> None:
        self._names, self._changing_arrays, self._reads = names, changing_arrays, read_counts(body)

    def _value(self, expr: ir.Expr, known: _Known) -> ir.Expr:
        def rule(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.Var):
                return known.get(node, node)
            return fold(node) if isinstance(node, ir.Op) else node

        return rewrite(expr, rule)

    def _define(self, var: ir.Var, known: _Known) -> ir.Var:
        known[var] = fresh = self._names.var(var.name, var.type)
        return fresh

    def _outliving(self, stmt: ir.Stmt, body: ir.Block, known: _Known) -> list[ir.Var]:
        inside = read_counts((stmt,))
        return [var for var in assignment_counts(body) if var in known or self._reads[var] > inside[var]]

    def block(self, block: ir.Block, known: _Known) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.If):
                result += self._branch(stmt, known)
            elif isinstance(stmt, LOOPS):
                result += self._loop(stmt, known)
            elif isinstance(stmt, ir.Assign):
                result += self._assign(stmt, known)
            elif not isinstance(stmt, ir.Fail):
                stmt = map_operands(stmt, lambda operand: self._value(operand, known))
                # A copy, as later stages tell statements apart by identity.
                result.append(replace(map_targets(stmt, lambda var: self._define(var, known))))
        return tuple(result)

    def _assign(self, stmt: ir.Assign, known: _Known) -> ir.Block:
        value = self._value(stmt.value, known)
        if isinstance(value, ir.Var | ir.Literal) or (not is_atom(value) and value in known):
            known[stmt.var] = value if is_atom(value) else known[value]
            return ()
        var = self._define(stmt.var, known)
        if not isinstance(value, ir.Load) or value.array not in self._changing_arrays:
            known[value] = var
        return (ir.Assign(var, value, span=stmt.span),)

    def _branch(self, stmt: ir.If, known: _Known) -> ir.Block:
        condition = self._value(stmt.condition, known)
        if isinstance(condition, ir.Literal):
            taken = self.block(stmt.then if condition.value else stmt.otherwise, known)
            for var in assignment_counts((stmt,)):
                known.setdefault(var, literal(0, var.type))
            return taken
        paths = known.new_child(), known.new_child()
        then, otherwise = self.block(stmt.then, paths[0]), self.block(stmt.otherwise, paths[1])
        for var in self._outliving(stmt, (stmt,), known):
            # Where a flag stands for a jump, a variable seems to be unassigned on a path that never reads it.
            first, second = (path.get(var, literal(0, var.type)) for path in paths)
            if first == second:
                known[var] = first
            else:
                merged = self._define(var, known)
                then += (ir.Assign(merged, first, span=stmt.span),)
                otherwise += (ir.Assign(merged, second, span=stmt.span),)
        return (ir.If(condition, then, otherwise, span=stmt.span),)

    def _loop(self, stmt: ir.For | ir.While, known: _Known) -> ir.Block:
        *steps, end = stmt.body
        assert isinstance(end, ir.If)
        variables, inner = self._outliving(stmt, stmt.body, known), known.new_child()
        counter: tuple[ir.Var, ...] = ()
        bounds: tuple[ir.Expr, ...] = ()
        if isinstance(stmt, ir.For):
            counter = (self._define(stmt.var, inner),)
            bounds = tuple(self._value(bound, known) for bound in (stmt.start, stmt.stop, stmt.step))
        firsts = literal(0), *(known.get(var, literal(0, var.type)) for var in variables)
        carried = self._names.var("~passes"), *(self._define(var, inner) for var in variables)
        condition = self._value(stmt.condition, inner) if isinstance(stmt, ir.While) else TRUE
        body = self.block(tuple(steps), inner)
        # Copies, so that the carried variables can take their values one after another.
        values = op("add", carried[0], 1), *(inner[var] for var in variables), inner[end.condition]
        copies = [self._names.var("~t", value.type) for value in values]
        body += tuple(assignments(copies, values, stmt))
        leaves = FALSE if values[-1] == FALSE else copies[-1]
        loop = Loop(
            counter, bounds, condition, carried, firsts, body, tuple(copies[:-1]), leaves, span=stmt.span
        )
        return loop, *assignments([self._define(var, known) for var in variables], carried[1:], stmt)
