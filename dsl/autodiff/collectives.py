"""The adjoints of what threads compute together.

Scans and general reductions are first spelt out with `rotate`, a collective of this package alone: each
thread gets the value of the thread that lies a constant distance before it, counting round the block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from .. import ir
from ..build import Names, cast, literal, op
from ..inlining import inline_call
from ..traverse import expand
from .regions import assignments

THREAD = ir.Query("flat_thread_id")


def spell_out_folds(kernel: ir.Kernel, names: Names) -> ir.Block:
    functions, size = {function.name: function for function in kernel.functions}, math.prod(kernel.block)

    def rule(stmt: ir.Stmt) -> Iterator[ir.Stmt]:
        if not isinstance(stmt, ir.Collective) or stmt.combiner is None:
            yield stmt
            return
        totals = tuple(names.var("~total", arg.type) for arg in stmt.args)
        yield from assignments(totals, stmt.args, stmt)
        for level in range((size - 1).bit_length()):
            earlier = [names.var("~earlier", total.type) for total in totals]
            for var, total in zip(earlier, totals, strict=True):
                yield ir.Collective((var,), "block", "rotate", (total, literal(2**level)), span=stmt.span)
            body, results = inline_call(functions[stmt.combiner], (*earlier, *totals), names)
            yield ir.If(
                op("ge", THREAD, 2**level), (*body, *assignments(totals, results, stmt)), span=stmt.span
            )
        if stmt.op == "scan":
            yield from assignments(stmt.results, totals, stmt)
        else:
            yield replace(stmt, op="broadcast", args=(*totals, literal(size - 1)), combiner=None)

    return expand(kernel.body, rule)


def lower_rotations(kernel: ir.Kernel, names: Names) -> ir.Kernel:
    size = math.prod(kernel.block)
    exchanges: dict[str, ir.ArrayDecl] = {}

    def rule(stmt: ir.Stmt) -> ir.Block:
        if not isinstance(stmt, ir.Collective) or stmt.op != "rotate":
            return (stmt,)
        (value, distance), type = stmt.args, stmt.args[0].type
        if type.name not in exchanges:
            exchanges[type.name] = ir.ArrayDecl(names.fresh("~exchange"), type, (size,), "shared")
        array = exchanges[type.name].name
        source = op("mod", op("add", THREAD, op("sub", size, distance)), size)
        return (
            ir.Store(array, (THREAD,), value, span=stmt.span),
            ir.Barrier(False, span=stmt.span),
            ir.Assign(stmt.results[0], ir.Load(array, (source,), type), span=stmt.span),
            ir.Barrier(False, span=stmt.span),
        )

    body = expand(kernel.body, rule)
    return replace(kernel, body=body, scratch=(*kernel.scratch, *exchanges.values()))


def pull_back(
    stmt: ir.Collective, position: int, adjoint: ir.Expr, block_size: int, names: Names
) -> tuple[list[ir.Stmt], ir.Expr]:
    """From the adjoint of one result in each thread: statements, and then the adjoint of its operand."""
    steps: list[ir.Stmt] = []

    def collective(name: str, *args: ir.Expr) -> ir.Var:
        result = names.var("~d", args[0].type)
        steps.append(ir.Collective((result,), stmt.scope, name, args, span=stmt.span))
        return result

    source = stmt.args[-1]
    if stmt.op == "rotate":
        return steps, collective("rotate", adjoint, op("sub", block_size, source))
    if stmt.op == "shuffle":
        return _pull_back_shuffle(stmt, adjoint, names)
    total = collective("sum", adjoint)
    if stmt.op == "sum":
        return steps, total
    if stmt.op == "broadcast":
        return steps, op("select", op("eq", THREAD, op("mod", source, block_size)), total, 0)
    # Ties share the derivative.
    wins = op("eq", stmt.args[position], stmt.results[position])
    return steps, op("select", wins, op("div", total, collective("sum", cast(wins, total.type))), 0)


def _pull_back_shuffle(stmt: ir.Collective, adjoint: ir.Expr, names: Names) -> tuple[list[ir.Stmt], ir.Expr]:
    """Each lane asks every other whether it read from this one."""
    total, theirs = names.var("~d", adjoint.type), names.var("~d", adjoint.type)
    lane, source, size = names.var("lane"), names.var("source"), ir.Query("subgroup_size")
    is_mine = op("eq", op("mod", source, size), ir.Query("subgroup_lane"))
    body = (
        ir.Collective(
            (theirs, source), "subgroup", "shuffle", (adjoint, stmt.args[-1], lane), span=stmt.span
        ),
        ir.Assign(total, op("add", total, op("select", is_mine, theirs, 0)), span=stmt.span),
    )
    start = ir.Assign(total, literal(0, total.type), span=stmt.span)
    return [start, ir.For(lane, literal(0), size, literal(1), body, span=stmt.span)], total
