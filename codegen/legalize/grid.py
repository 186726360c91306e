"""Mapping a launch of any rank onto a row of one-dimensional groups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...dsl import ir
from ...dsl.build import Names, cast, literal, op, product
from ...dsl.traverse import contains, expand, substitute_block
from ...dsl.types import I32, U32
from ..manifest import Dispatch
from ..targets import Target
from ..tiles import Extras
from .machine import GROUP_X, GROUP_Y, GROUPS_X, THREAD

# A group's place on a GPU is freed only when its slowest thread ends, so smaller ones keep it fuller.
_GROUP_SIZE = 128
# A CPU core runs a group from end to end, and its prefetcher wants long streams.
_CPU_STREAMING_GROUP_SIZE = 1024
# A GPU runs only so many groups at once, so tiny blocks would leave it half empty.
_PACKED_GROUP_SIZE = 128


def dispatch_of(kernel: ir.Kernel, target: Target) -> Dispatch:
    threads = math.prod(kernel.block)
    if not kernel.cooperative:
        usual = _CPU_STREAMING_GROUP_SIZE if target.cpu and kernel.lanes > 1 else _GROUP_SIZE
        size = min(threads if kernel.block else usual, target.max_block)
        return Dispatch(size, size, kernel.lanes, target.max_groups_x)
    is_in_one_subgroup = target.subgroups and target.subgroup_width and target.subgroup_width % threads == 0
    shares_memory = contains(kernel.body, ir.Barrier) or any(a.space == "shared" for a in kernel.scratch)
    if is_in_one_subgroup and not shares_memory and target.max_block >= _PACKED_GROUP_SIZE:
        return Dispatch(_PACKED_GROUP_SIZE, _PACKED_GROUP_SIZE // threads, 1, target.max_groups_x)
    return Dispatch(threads, 1, 1, target.max_groups_x)


def add_producers(kernel: ir.Kernel, dispatch: Dispatch, extras: Extras) -> tuple[ir.Kernel, Dispatch]:
    """Barriers must then wait for the block's own threads alone."""
    barrier = ir.Instruction((), ("sync_block", dispatch.group_size))
    body = expand(kernel.body, lambda stmt: (barrier if isinstance(stmt, ir.Barrier) else stmt,))
    size = dispatch.group_size + extras.producers
    return replace(kernel, body=body), replace(
        dispatch, group_size=size, resident_groups=extras.resident_groups
    )


def lower_grid(kernel: ir.Kernel, dispatch: Dispatch) -> ir.Kernel:
    names, prologue = Names.of_kernel(kernel), list[ir.Stmt]()

    def define(hint: str, value: ir.Expr) -> ir.Var:
        prologue.append(ir.Assign(var := names.var(hint), value))
        return var

    def unravel(hint: str, flat: ir.Expr, extents: Sequence[ir.Expr]) -> list[ir.Expr]:
        positions: list[ir.Expr] = []
        for extent in reversed(extents[1:]):
            # Dividing by a variable is quicker without signs.
            type = I32 if isinstance(extent, ir.Literal) else U32
            rest, flat = (
                cast(op(name, cast(flat, type), cast(extent, type)), I32) for name in ("rem", "quot")
            )
            positions.append(define(hint, rest))
            flat = define(hint, flat)
        return [flat, *reversed(positions)]

    extents: list[ir.Expr] = [ir.Query("grid_size", axis) for axis in range(kernel.grid_rank)]
    extents[-1] = op("quot", op("add", extents[-1], kernel.lanes - 1), kernel.lanes)
    group = op("add", op("mul", GROUP_Y, GROUPS_X), GROUP_X) if dispatch.max_groups_x else GROUP_X
    unit_size = dispatch.group_size // dispatch.units_per_group
    in_group = op("quot", THREAD, unit_size) if dispatch.units_per_group > 1 else literal(0)
    hint = "~block" if kernel.cooperative else "~index"
    unit = define(hint, op("add", op("mul", group, dispatch.units_per_group), in_group))
    if dispatch.units_per_group > 1 or dispatch.max_groups_x:
        prologue.append(ir.If(op("ge", unit, product(extents)), (ir.Return(),)))
    what = "block_id" if kernel.cooperative else "global_id"
    queries: dict[ir.Expr, ir.Expr] = {
        ir.Query(what, axis): position for axis, position in enumerate(unravel(hint, unit, extents))
    }
    if kernel.cooperative:
        thread = define("~tid", op("rem", THREAD, unit_size) if dispatch.units_per_group > 1 else THREAD)
        queries[ir.Query("flat_thread_id")] = thread
        for axis, position in enumerate(unravel("~tid", thread, [literal(n) for n in kernel.block])):
            queries[ir.Query("thread_id", axis)] = position
            if block := queries.get(ir.Query("block_id", axis)):
                first = op("mul", block, kernel.block[axis])
                queries[ir.Query("global_id", axis)] = define("~index", op("add", first, position))
    body = (*prologue, *substitute_block(kernel.body, queries))
    return replace(kernel, body=body, block=(dispatch.group_size,))
