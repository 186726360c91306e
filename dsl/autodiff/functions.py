"""The derivative of a device function's body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .. import ir
from ..analysis.usage import assignment_counts, read_counts
from ..analysis.webs import rename_webs
from ..build import Names
from ..inlining import with_fresh_variables
from ..traverse import rewrite_block
from .forward import push_forward
from .rules import DETACHED, WITH_SLOPE, name_of
from .steps import break_into_steps


def without_rules(block: ir.Block) -> ir.Block:
    """The block without the marks of custom rules, once no further derivative will be taken."""

    def rule(node: ir.Expr) -> ir.Expr:
        return node.args[0] if isinstance(node, ir.Call) and name_of(node) in (DETACHED, WITH_SLOPE) else node

    return rewrite_block(block, rule)


def slopes_of(
    body: ir.Block,
    inputs: Sequence[ir.Var],
    output: ir.Expr,
    names: Names,
    functions: Mapping[str, ir.Function],
    local: Mapping[str, ir.ArrayDecl],
) -> tuple[ir.Block, list[ir.Expr]]:
    """Statements to run in place of `body`, and then the slope of `output` along each of `inputs`."""
    steps = break_into_steps((*body, ir.Return((output,))), names, functions, local)
    assigned = assignment_counts(steps)
    free = tuple(var for var in read_counts(steps) if var not in assigned)
    *renamed, last = with_fresh_variables(rename_webs(steps, free), names, {})
    if not isinstance(last, ir.Return):
        # The function never ends.
        return (*renamed, last), list(inputs)
    return push_forward(tuple(renamed), inputs, last.values[0], names)
