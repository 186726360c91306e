"""The derivative of a device function's body."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence

from .. import ir
from ..analysis.usage import assignment_counts, read_counts
from ..analysis.webs import rename_webs
from ..build import Names, literal
from ..inlining import with_fresh_variables
from ..traverse import operands, rewrite_block, statements
from .activity import active_places
from .forward import push_forward
from .pruning import needed, prune
from .regions import to_regions
from .reverse import Adjoints, Reverser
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
    if all(isinstance(stmt, ir.Assign | ir.If) for stmt in statements(steps[:-1])):
        return _pull_back(steps, inputs, names)
    assigned = assignment_counts(steps)
    free = tuple(var for var in read_counts(steps) if var not in assigned)
    *renamed, last = with_fresh_variables(rename_webs(steps, free), names, {})
    if not isinstance(last, ir.Return):
        # The function never ends.
        return (*renamed, last), list(inputs)
    return push_forward(tuple(renamed), inputs, last.values[0], names)


def _pull_back(steps: ir.Block, inputs: Sequence[ir.Var], names: Names) -> tuple[ir.Block, list[ir.Expr]]:
    """With no loop to recompute, one reverse sweep is the cheapest way to all the slopes."""
    regions, (output,) = to_regions(steps[:-1], names, (), operands(steps[-1]))
    reverser = Reverser(names, active_places(regions, inputs, (output,)))
    adjoints: Adjoints = {}
    seed = tuple(reverser.accumulate(output, literal(1, output.type), adjoints))
    body = *regions, *seed, *reverser.block(regions, ChainMap(), adjoints)
    slopes = [adjoints.get(var, literal(0, var.type)) for var in inputs]
    return prune(body, needed(body, slopes)), slopes
