"""Dropping what a derivative does not need, loops and their exits included."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from .. import ir
from ..analysis.usage import LOOPS, variables_in
from ..traverse import blocks, map_blocks, operands, targets
from .activity import reachable

# A variable, or the identity of a statement.
Need = ir.Expr | int
_EFFECTS = (ir.Store, ir.Atomic, ir.Clear, ir.Barrier)


def needed(
    block: ir.Block,
    results: Iterable[ir.Expr],
    optional: Collection[int] = (),
    also: Mapping[Need, Iterable[Need]] | None = None,
) -> set[Need]:
    """What `results` and the effects need. The `optional` effects count only where `also` leads to them."""
    needs = defaultdict[Need, list[Need]](list, {key: list(more) for key, more in (also or {}).items()})
    roots: list[Need] = list(results)

    def visit(body: ir.Block, around: list[Need], loop: int) -> None:
        for stmt in body:
            needs[id(stmt)] += (*variables_in(*operands(stmt)), *around)
            for var in targets(stmt):
                needs[var].append(id(stmt))
            if isinstance(stmt, ir.Break):
                needs[loop].append(id(stmt))
            elif isinstance(stmt, _EFFECTS) and id(stmt) not in optional:
                roots.append(id(stmt))
            for inner in blocks(stmt):
                visit(inner, [id(stmt)], id(stmt) if isinstance(stmt, LOOPS) else loop)

    visit(block, [], 0)
    return reachable(roots, needs)


def prune(block: ir.Block, kept: Collection[Need]) -> ir.Block:
    return tuple([map_blocks(stmt, lambda inner: prune(inner, kept)) for stmt in block if id(stmt) in kept])
