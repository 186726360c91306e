"""Laying marked loops out straight, so that local arrays that they index can live in registers."""

from __future__ import annotations

from collections.abc import Iterator

from .. import ir
from ..analysis.usage import exits_of
from ..analysis.webs import rename_webs
from ..build import Names, integer_of, literal, negate
from ..traverse import expand, expressions, map_bodies, statements, substitute_block

_MAX_NODES = 20_000


def unroll(kernel: ir.Kernel) -> ir.Kernel:
    def unroll_body(body: ir.Block, params: tuple[ir.Var, ...]) -> ir.Block:
        names = Names.of_block(body, params)
        unrolled = expand(body, lambda stmt: _copies(stmt, names))
        # Analyses look only through a variable that has one assignment.
        return body if unrolled == body else rename_webs(unrolled, params, kernel.arrays)

    return map_bodies(kernel, unroll_body)


def _without_guards(body: ir.Block) -> ir.Block:
    """Each `if c: continue` becomes a branch around the rest of the body."""
    for position, stmt in enumerate(body):
        if isinstance(stmt, ir.If) and [*map(type, stmt.then)] == [ir.Continue] and not stmt.otherwise:
            rest = _without_guards(body[position + 1 :])
            return *body[:position], ir.If(negate(stmt.condition), rest, span=stmt.span)
    return body


def _copies(stmt: ir.Stmt, names: Names) -> Iterator[ir.Stmt]:
    if not isinstance(stmt, ir.For) or not stmt.unroll:
        yield stmt
        return
    start, stop, step = map(integer_of, (stmt.start, stmt.stop, stmt.step))
    size = 1 + sum(1 for _ in expressions(stmt.body))
    body = _without_guards(stmt.body)
    jumps = exits_of(body) - {ir.Return}
    if jumps or start is None or stop is None or not step or range(start, stop, step)[_MAX_NODES // size :]:
        yield stmt
        return
    counters = [inner.var for inner in statements(stmt.body) if isinstance(inner, ir.For)]
    for value in range(start, stop, step):
        fresh: dict[ir.Expr, ir.Expr] = {var: names.var(var.name, var.type) for var in counters}
        yield from substitute_block(body, fresh | {stmt.var: literal(value, stmt.var.type)})
