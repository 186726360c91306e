"""Folding away the temporaries that other passes leave, so that the output reads as it was written."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from .. import ir
from ..analysis.usage import (
    assignment_counts,
    can_speculate,
    certain_nodes,
    exits_of,
    read_counts,
    variables_in,
)
from ..build import hint_of, is_temporary
from ..traverse import (
    blocks,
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
from .split import MAX_HEIGHT, height_of

# A line with more nodes than this reads better as two.
_MAX_NODES = 40


def tidy(kernel: ir.Kernel) -> ir.Kernel:
    def tidy_body(body: ir.Block, params: tuple[ir.Var, ...]) -> ir.Block:
        body = _coalesce(body, params)
        assigned, reads = assignment_counts(body, params), read_counts(body)
        body = _forward(body, assigned, reads)
        links = {var for var, count in assigned.items() if count == 1 == reads[var]}
        chained: dict[ir.Expr, ir.Expr] = {}
        for block in (body, *(inner for stmt in statements(body) for inner in blocks(stmt))):
            chained.update(_chains(block, links).items())
        return substitute_block(body, chained) if chained else body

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


def _chains(block: ir.Block, links: set[ir.Var]) -> dict[ir.Var, ir.Var]:
    """Renames that turn `m.1 = max(m, a); m = max(m.1, b)` back into steps of one variable.

    `links` are assigned once and read once. Going backwards, each may take the name of the variable that it
    flows into, if that is not in use in between.
    """
    renames: dict[ir.Var, ir.Var] = {}
    # By hint: a link whose assignment is still to come, and the variable that it would become.
    waiting: dict[str, tuple[ir.Var, ir.Var]] = {}
    for stmt in reversed(block):
        if isinstance(stmt, ir.Assign):
            hint = hint_of(stmt.var.name)
            if hint in waiting and waiting[hint][0] == stmt.var:
                renames[stmt.var] = waiting.pop(hint)[1]
        if waiting and exits_of((stmt,)):
            waiting.clear()
        for var in (*assignment_counts((stmt,)), *read_counts((stmt,))) if waiting else ():
            if var in waiting.get(hint_of(var.name), ())[1:]:
                del waiting[hint_of(var.name)]
        if isinstance(stmt, ir.Assign):
            hint, target = hint_of(stmt.var.name), renames.get(stmt.var, stmt.var)
            namesakes = [var for var in variables_in(stmt.value) if hint_of(var.name) == hint]
            if len(namesakes) == 1 and namesakes[0] in links and namesakes[0].type is target.type:
                waiting[hint] = namesakes[0], target
    return renames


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
    if max(map(height_of, operands(stmt))) + height_of(temporary.value) > MAX_HEIGHT:
        return False
    return can_speculate(temporary.value) or any(temporary.var in certain_nodes(e) for e in operands(stmt))


def _with_value(stmt: ir.Stmt, temporary: ir.Assign) -> ir.Stmt:
    merged = map_operands(stmt, lambda operand: substitute(operand, {temporary.var: temporary.value}))
    return merged if merged.span.line else replace(merged, span=temporary.span)
