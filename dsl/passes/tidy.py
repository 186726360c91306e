"""Folding away the temporaries that other passes leave, so that the output reads as it was written."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from .. import ir
from ..analysis.usage import assignment_counts, can_speculate, certain_nodes, read_counts
from ..build import is_temporary
from ..traverse import (
    expand,
    map_blocks,
    map_bodies,
    map_operands,
    operands,
    statements,
    subexpressions,
    substitute,
    substitute_block,
    targets,
)

# A line with more nodes than this reads better as two.
_MAX_NODES = 40


def tidy(kernel: ir.Kernel) -> ir.Kernel:
    def tidy_body(body: ir.Block, params: tuple[ir.Var, ...]) -> ir.Block:
        body = _coalesce(body, params)
        return _forward(body, assignment_counts(body, params), read_counts(body))

    return map_bodies(kernel, tidy_body)


def _coalesce(body: ir.Block, params: tuple[ir.Var, ...]) -> ir.Block:
    """Where branches assign a temporary that is then copied once, let them assign the copy."""
    assigned, reads = assignment_counts(body, params), read_counts(body)
    seen: Counter[ir.Var] = Counter()
    renames: dict[ir.Expr, ir.Expr] = {}
    for stmt in statements(body):
        if isinstance(stmt, ir.Assign) and isinstance(source := stmt.value, ir.Var):
            all_assigned_earlier = 1 < assigned[source] == seen[source]
            if is_temporary(source) and reads[source] == 1 == assigned[stmt.var] and all_assigned_earlier:
                renames[source] = stmt.var
        seen.update(targets(stmt))
    if not renames:
        return body
    body = substitute_block(body, renames)
    return expand(
        body, lambda stmt: () if isinstance(stmt, ir.Assign) and stmt.var == stmt.value else (stmt,)
    )


def _forward(block: ir.Block, assigned: Counter[ir.Var], reads: Counter[ir.Var]) -> ir.Block:
    """Put a temporary that only the next statement reads into that statement."""
    result: list[ir.Stmt] = []
    for stmt in block:
        while result and isinstance(last := result[-1], ir.Assign) and _takes(stmt, last):
            if not is_temporary(last.var) or (assigned[last.var], reads[last.var]) != (1, 1):
                break
            stmt = _with_value(stmt, last)
            result.pop()
        result.append(map_blocks(stmt, lambda inner: _forward(inner, assigned, reads)))
    return tuple(result)


def _takes(stmt: ir.Stmt, temporary: ir.Assign) -> bool:
    # The text of these may evaluate an operand more than once.
    if isinstance(stmt, ir.For | ir.While | ir.Atomic):
        return False
    nodes = list(subexpressions(*operands(stmt)))
    if temporary.var not in nodes or len(nodes) + len(list(subexpressions(temporary.value))) > _MAX_NODES:
        return False
    return can_speculate(temporary.value) or any(temporary.var in certain_nodes(e) for e in operands(stmt))


def _with_value(stmt: ir.Stmt, temporary: ir.Assign) -> ir.Stmt:
    merged = map_operands(stmt, lambda operand: substitute(operand, {temporary.var: temporary.value}))
    return merged if merged.span.line else replace(merged, span=temporary.span)
