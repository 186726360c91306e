"""Moving assignments that are the same on every pass out of their loop."""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..analysis.usage import assignment_counts, can_speculate, variables_in
from ..traverse import expand, map_bodies


def hoist_invariants(kernel: ir.Kernel) -> ir.Kernel:
    return map_bodies(kernel, _hoist)


def _hoist(body: ir.Block, params: tuple[ir.Var, ...]) -> ir.Block:
    counts = assignment_counts(body, params)

    def rule(loop: ir.Stmt) -> ir.Block:
        if not isinstance(loop, ir.For | ir.While):
            return (loop,)
        changing = set(assignment_counts((loop,)))
        hoisted, kept = [], []
        for stmt in loop.body:
            if (
                isinstance(stmt, ir.Assign)
                and counts[stmt.var] == 1
                and can_speculate(stmt.value)
                and changing.isdisjoint(variables_in(stmt.value))
            ):
                changing.remove(stmt.var)
                hoisted.append(stmt)
            else:
                kept.append(stmt)
        return (*hoisted, replace(loop, body=tuple(kept)))

    return expand(body, rule)
