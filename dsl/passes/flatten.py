"""Turning the indices of each access into one offset."""

from __future__ import annotations

import functools
from dataclasses import replace

from .. import ir
from ..build import extent_of, literal, op
from ..traverse import expand, rewrite_block


def flatten(kernel: ir.Kernel) -> ir.Kernel:
    if kernel.flat:
        return kernel
    arrays = kernel.arrays

    def load(node: ir.Expr) -> ir.Expr:
        return (
            replace(node, args=(offset_of(arrays[node.array], node.args),))
            if isinstance(node, ir.Load)
            else node
        )

    def write(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.Store | ir.Atomic):
            return (replace(stmt, indices=(offset_of(arrays[stmt.array], stmt.indices),)),)
        return (stmt,)

    return replace(kernel, body=expand(rewrite_block(kernel.body, load), write), flat=True)


def offset_of(array: ir.ArrayDecl, indices: tuple[ir.Expr, ...]) -> ir.Expr:
    layout = array.layout
    if array.space != "global" or layout.order == "dense" or not indices:
        offset = indices[0] if indices else literal(0)
        for axis, index in enumerate(indices[1:], start=1):
            offset = op("add", op("mul", offset, extent_of(array, axis)), index)
    else:
        terms = [
            op("mul", index, ir.Dimension("stride", array.name, axis)) for axis, index in enumerate(indices)
        ]
        if layout.order == "rows":
            terms[-1] = indices[-1]
        offset = functools.reduce(lambda a, b: op("add", a, b), terms)
    return op("add", ir.Dimension("offset", array.name), offset) if layout.offset else offset
