"""Barriers under a branch, for a CPU's OpenCL compiler."""

from __future__ import annotations

from dataclasses import replace

from ...dsl import ir
from ...dsl.analysis.usage import exits_of
from ...dsl.traverse import contains, expand, map_blocks


def close_barrier_branches(kernel: ir.Kernel) -> ir.Kernel:
    """End a branch that has a barrier, and control flow after it, with another.

    Otherwise PoCL 3.1 lets the first thread decide that control flow for the whole block.
    """

    def close(side: ir.Block) -> ir.Block:
        last = next((stmt for stmt in reversed(side) if stmt.BLOCKS or isinstance(stmt, ir.Barrier)), None)
        is_open = last is not None and bool(last.BLOCKS) and contains(side, ir.Barrier)
        # Not all threads may reach the end of a side that has a jump.
        return (*side, ir.Barrier(False)) if is_open and not exits_of(side) else side

    def rule(stmt: ir.Stmt) -> tuple[ir.Stmt]:
        return (map_blocks(stmt, close) if isinstance(stmt, ir.If) else stmt,)

    return replace(kernel, body=expand(kernel.body, rule))
