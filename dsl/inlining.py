"""Placing one body inside another, which means turning its returns into plain conditions."""

from __future__ import annotations

from collections.abc import Iterable

from . import ir
from .analysis.usage import LOOPS, assignment_counts, exits_of, falls_through
from .build import TRUE, Names, literal, negate
from .traverse import expand, map_blocks, statements, substitute_block, targets
from .types import BOOL

# Past this many early returns in a row, a flag reads better than another level of `else`.
_MAX_NESTED_RETURNS = 6


def with_fresh_variables(block: ir.Block, names: Names, replacements: dict[ir.Expr, ir.Expr]) -> ir.Block:
    """A copy of a block that shares no assigned variable with it, except as `replacements` say."""
    fresh: dict[ir.Expr, ir.Expr] = {
        var: names.var(var.name, var.type) for var in assignment_counts(block) if var not in replacements
    }
    return substitute_block(block, fresh | replacements)


def zeroed(block: ir.Block) -> Iterable[ir.Stmt]:
    """Initial values for the block's variables, for when flags hide that each is assigned before use."""
    counters = {stmt.var for stmt in statements(block) if isinstance(stmt, ir.For)}
    return (ir.Assign(var, literal(0, var.type)) for var in assignment_counts(block) if var not in counters)


def remove_returns(block: ir.Block, names: Names) -> ir.Block:
    """A block that ends normally wherever `block` returns. No variable that it assigns may flow into it."""
    remover = _ReturnRemover(names.var("~returned", BOOL))
    result = remover.block(block, 0)
    if remover.flag_is_read:
        return (*zeroed(result), *result)
    return expand(result, lambda stmt: () if remover.flag in targets(stmt) else (stmt,))


def flag_returns(block: ir.Block, flag: ir.Var) -> ir.Block:
    """A block that sets `flag`, which must be false before it, and ends normally where `block` returns."""
    return _ReturnRemover(flag).block(block, 0)


def inline_call(
    function: ir.Function, args: Iterable[ir.Expr], names: Names
) -> tuple[ir.Block, tuple[ir.Var, ...]]:
    """Statements that do what a call would, and the variables that then hold its results."""
    params = [names.var(param.name, param.type) for param in function.params]
    results = tuple(names.var("~result", type) for type in function.results)

    def keep_results(stmt: ir.Stmt) -> tuple[ir.Stmt, ...]:
        if isinstance(stmt, ir.Return):
            return (*map(ir.Assign, results, stmt.values), ir.Return())
        return (stmt,)

    body = with_fresh_variables(function.body, names, dict(zip(function.params, params, strict=True)))
    return (*map(ir.Assign, params, args), *remove_returns(expand(body, keep_results), names)), results


class _ReturnRemover:
    def __init__(self, flag: ir.Var) -> None:
        self.flag = flag
        self.flag_is_read = False

    def block(self, block: ir.Block, depth: int) -> ir.Block:
        # Each segment after the first runs only if no earlier one has returned.
        segments: list[list[ir.Stmt]] = [[]]
        for position, stmt in enumerate(block):
            if ir.Return not in exits_of((stmt,)):
                segments[-1].append(stmt)
            elif isinstance(stmt, ir.Return):
                segments[-1].append(ir.Assign(self.flag, TRUE, span=stmt.span))
                break
            elif isinstance(stmt, ir.If) and depth < _MAX_NESTED_RETURNS and _ends_one_side(stmt):
                segments[-1].append(self._absorb(stmt, block[position + 1 :], depth + 1))
                break
            else:
                inner = self._in_loop if isinstance(stmt, LOOPS) else lambda side: self.block(side, depth + 1)
                segments[-1].append(map_blocks(stmt, inner))
                segments.append([])
        guarded = [ir.If(negate(self.flag), tuple(segment)) for segment in segments[1:] if segment]
        self.flag_is_read |= bool(guarded)
        return (*segments[0], *guarded)

    def _absorb(self, branch: ir.If, rest: ir.Block, depth: int) -> ir.If:
        """Move what follows a branch into its side that does not return."""
        return map_blocks(
            branch, lambda side: self.block(side + rest if falls_through(side) else side, depth)
        )

    def _in_loop(self, body: ir.Block) -> ir.Block:
        def rule(stmt: ir.Stmt) -> tuple[ir.Stmt, ...]:
            if isinstance(stmt, ir.Return):
                return ir.Assign(self.flag, TRUE, span=stmt.span), ir.Break(span=stmt.span)
            if isinstance(stmt, LOOPS) and self.flag in assignment_counts(stmt.body):
                self.flag_is_read = True
                return stmt, ir.If(self.flag, (ir.Break(),), span=stmt.span)
            return (stmt,)

        return expand(body, rule)


def _ends_one_side(branch: ir.If) -> bool:
    return not (falls_through(branch.then) and falls_through(branch.otherwise))
