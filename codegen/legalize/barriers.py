"""Making barriers as cheap as they can be, and safe under a branch for the CPU drivers."""

from __future__ import annotations

import math
from dataclasses import replace

from ...dsl import ir
from ...dsl.analysis.usage import LOOPS, changing_arrays, exits_of, falls_through, read_arrays, written_arrays
from ...dsl.build import Names, op
from ...dsl.inlining import remove_returns
from ...dsl.traverse import contains, expand, map_blocks, statements
from ..targets import Target, has_spare_lanes
from .machine import THREAD

_CLOSING = ir.Barrier(orders_global=False)


def narrow_barriers(kernel: ir.Kernel) -> ir.Kernel:
    """Let barriers order only shared memory, if none lies between two accesses to global memory that changes.

    Ordering global memory takes a second barrier in WGSL, and in C costs written arrays their `restrict`.
    """
    if not contains(kernel.body, ir.Barrier) or contains(kernel.body, ir.Instruction):
        return kernel
    arrays = kernel.arrays
    changing = {name for name in changing_arrays(kernel) if arrays[name].space == "global"}
    accesses = [
        position
        for position, stmt in enumerate(kernel.body)
        if changing & (read_arrays((stmt,)) | written_arrays((stmt,)))
    ]
    if accesses and contains(kernel.body[accesses[0] : accesses[-1] + 1], ir.Barrier):
        return kernel

    def narrowed(stmt: ir.Stmt) -> ir.Block:
        return (replace(stmt, orders_global=False) if isinstance(stmt, ir.Barrier) else stmt,)

    return replace(kernel, body=expand(kernel.body, narrowed))


def dismiss_spare_lanes(kernel: ir.Kernel, target: Target) -> ir.Kernel:
    """Spare lanes load zeros. Left to run, they could hold their subgroup at a barrier that others skip."""
    (size,) = kernel.block
    if not has_spare_lanes(size, target) or not contains(kernel.body, ir.Barrier):
        return kernel
    return replace(kernel, body=(ir.If(op("ge", THREAD, size), (ir.Return(),)), *kernel.body))


def close_barrier_branches(kernel: ir.Kernel) -> ir.Kernel:
    """Put a barrier at every way out of a branch that has one, if there is control flow between them.

    Otherwise PoCL 3.1 lets the first thread decide that control flow for the whole block. Such a branch
    within another gets a barrier before it too, without which PoCL's compiler can abort.

    A block of one thread just loses its barriers, which can make PoCL take twenty times as long to compile.
    """
    if math.prod(kernel.block) == 1:
        return replace(kernel, body=expand(kernel.body, lambda s: () if isinstance(s, ir.Barrier) else (s,)))
    branches = [s for s in statements(kernel.body) if isinstance(s, ir.If) and contains((s,), ir.Barrier)]
    if not branches:
        return kernel
    # Threads may return apart. Any other jump out of such a branch they take together.
    body = kernel.body
    if ir.Return in exits_of(branches):
        body = remove_returns(body, Names.of_kernel(kernel))
    return replace(kernel, body=_closed(body, False))


def _closed(block: ir.Block, in_branch: bool) -> ir.Block:
    def side(inner: ir.Block) -> ir.Block:
        has_barrier = contains(inner, ir.Barrier)
        last = next((stmt for stmt in reversed(inner) if stmt.BLOCKS or isinstance(stmt, ir.Barrier)), None)
        is_open = has_barrier and last is not None and bool(last.BLOCKS) and falls_through(inner)
        return *_closed(inner, in_branch or has_barrier), *(_CLOSING,) * is_open

    result: list[ir.Stmt] = []
    for stmt in block:
        is_branch = isinstance(stmt, ir.If) and contains((stmt,), ir.Barrier)
        if in_branch and (is_branch or isinstance(stmt, ir.Break | ir.Continue)):
            result.append(_CLOSING)
        result.append(
            map_blocks(stmt, (lambda body: _closed(body, False)) if isinstance(stmt, LOOPS) else side)
        )
    return tuple(result)
