"""Using a variable in place of an expression that it is known to hold."""

from __future__ import annotations

from collections import ChainMap

from .. import ir
from ..analysis.values import Values
from ..traverse import map_blocks, map_bodies, map_operands, rewrite


def reuse_common_subexpressions(kernel: ir.Kernel) -> ir.Kernel:
    return map_bodies(kernel, lambda body, params: _reuse(body, Values(kernel, body, params), ChainMap()))


def _reuse(block: ir.Block, values: Values, outer: ChainMap[ir.Expr, ir.Var]) -> ir.Block:
    available, result = outer.new_child(), []

    def lookup(node: ir.Expr) -> ir.Expr:
        return available.get(node, node) if isinstance(node, ir.Op | ir.Call) else node

    for stmt in block:
        stmt = map_operands(stmt, lambda operand: rewrite(operand, lookup))
        if isinstance(stmt, ir.Assign) and values.is_single(stmt.var) and values.is_stable(stmt.value):
            available[stmt.value] = stmt.var
        result.append(map_blocks(stmt, lambda inner: _reuse(inner, values, available)))
    return tuple(result)
