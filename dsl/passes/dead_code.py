"""Removing what nothing observes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from .. import ir
from ..analysis.usage import WRITES, reachable_functions, read_arrays, variables_in
from ..traverse import blocks, expand, map_bodies, operands, statements, targets

_ONLY_ASSIGN = (ir.Assign, ir.LoadRun, ir.Collective)
# Emptying a branch frees the variables of its condition; further rounds find ever less.
_MAX_ROUNDS = 4


def remove_dead_code(kernel: ir.Kernel) -> ir.Kernel:
    scratch = {array.name for array in kernel.scratch}
    kernel = map_bodies(kernel, lambda body, _: _sweep(body, scratch))
    used = read_arrays(kernel.body) | {
        stmt.array for stmt in statements(kernel.body) if isinstance(stmt, WRITES)
    }
    return replace(
        kernel,
        scratch=tuple(array for array in kernel.scratch if array.name in used),
        functions=reachable_functions(
            kernel.body, {function.name: function for function in kernel.functions}
        ),
    )


def _live_variables(body: ir.Block) -> set[ir.Var]:
    needs: defaultdict[ir.Var, set[ir.Var]] = defaultdict(set)
    live: set[ir.Var] = set()
    for stmt in statements(body):
        read = variables_in(*operands(stmt))
        if isinstance(stmt, _ONLY_ASSIGN):
            for var in targets(stmt):
                needs[var] |= read
        else:
            live |= read
    pending = list(live)
    while pending:
        found = needs[pending.pop()] - live
        live |= found
        pending += found
    return live


def _sweep(body: ir.Block, scratch: set[str]) -> ir.Block:
    again = False

    def rule(stmt: ir.Stmt) -> ir.Block:
        nonlocal again
        unused = live.isdisjoint(targets(stmt))
        if isinstance(stmt, _ONLY_ASSIGN):
            return () if unused else (stmt,)
        if isinstance(stmt, ir.Atomic):
            # A load has no operand, and takes its type from its result.
            return (replace(stmt, results=()) if unused and stmt.args else stmt,)
        is_empty = isinstance(stmt, ir.If | ir.For | ir.Debug) and not any(blocks(stmt))
        if is_empty or (isinstance(stmt, WRITES) and stmt.array in never_read):
            again = True
            return ()
        return (stmt,)

    for _ in range(_MAX_ROUNDS):
        live, never_read, again = _live_variables(body), scratch and scratch - read_arrays(body), False
        body = expand(body, rule)
        if not again:
            break
    return body
