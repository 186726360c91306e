"""Visiting a loop's passes last to first, with no tape.

The state before a pass is recomputed from the nearest checkpoint, leaving a new one at each halfway point.
So n passes take about n log2(n) / 2 more, and a stack of 32 checkpoints serves any loop.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from .. import ir
from ..build import Names, hint_of, literal, op

_DEPTH = 33


def passes_in_reverse(
    number: ir.Var,
    passes: ir.Expr,
    state: Mapping[ir.Var, ir.Expr],
    advance: Callable[[ir.Var], ir.Block],
    body: ir.Block,
    names: Names,
) -> tuple[ir.Block, list[ir.ArrayDecl]]:
    """Statements that run `body` for each `number` from `passes - 1` to 0, and the arrays that they need.

    `state` has the first values of the variables that `body` needs as they were before that pass.
    `advance` gives the statements that take them through the pass with a given number.
    """

    def countdown(*steps: ir.Stmt) -> ir.For:
        return ir.For(number, op("sub", passes, 1), literal(-1), literal(-1), steps)

    if not state:
        return (countdown(*body),), []
    depth, reached, halfway, replayed = map(names.var, ("depth", "reached", "halfway", "replayed"))
    firsts = {reached: literal(0), **state}
    stacks = {
        var: ir.ArrayDecl(names.fresh(f"saved_{hint_of(var.name).lstrip('~')}"), var.type, (_DEPTH,), "local")
        for var in firsts
    }
    tops = {var: ir.Load(stack.name, (depth,), var.type) for var, stack in stacks.items()}
    catch_up = (
        ir.Assign(halfway, op("sub", number, op("floordiv", op("sub", number, reached), 2))),
        ir.For(replayed, reached, halfway, literal(1), advance(replayed)),
        ir.Assign(reached, halfway),
        ir.Assign(depth, op("add", depth, 1)),
        *(ir.Store(stack.name, (depth,), var) for var, stack in stacks.items()),
    )
    return (
        ir.Assign(depth, literal(0)),
        *(ir.Store(stacks[var].name, (depth,), first) for var, first in firsts.items()),
        countdown(
            *(ir.Assign(var, top) for var, top in tops.items()),
            ir.While(op("lt", reached, number), catch_up),
            ir.Assign(depth, op("sub", depth, 1)),
            *body,
        ),
    ), list(stacks.values())
