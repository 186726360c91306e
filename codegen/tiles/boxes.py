"""Recognising the loads and stores of tiles that Hopper's copy engine can do."""

from __future__ import annotations

import math

import numpy as np

from ...dsl import ir
from ...dsl.analysis.shapes import SCALAR
from ...dsl.analysis.usage import variables_in
from ...dsl.build import fold, integer_of, literal
from ...dsl.limits import VECTOR_BYTES
from ...dsl.tiles.plan import Plan
from ...dsl.traverse import rewrite, substitute
from .ampere import LINE_BYTES

_MAX_RANK, _MAX_EXTENT = 5, 256


def box_of(
    plan: Plan, access: ir.TileLoad | ir.TileStore, inner_axis: int, lines: int
) -> tuple[int, ...] | None:
    """The extents of a box that holds `lines` lines of the tile, if every such group of lines makes one."""
    array, shape = plan.arrays[access.array], plan.shapes.of(*access.indices)
    rest, in_vector = plan.steps_along(access, inner_axis), VECTOR_BYTES // array.element.size
    if (
        rest is None
        or len(array.shape) > _MAX_RANK
        or array.layout.alias_group
        or shape != plan.shapes.of_unit(access)
        or plan.run_length(access, inner_axis, in_vector) < in_vector
        or plan.shapes.of(*(term for term, _ in rest.terms)) != SCALAR
        or not all(
            var in plan.virtual for var in variables_in(*access.indices) if plan.shapes.of(var) != SCALAR
        )
    ):
        return None
    offsets = [_offsets(plan, index, 1 - inner_axis, shape[1 - inner_axis]) for index in access.indices[:-1]]
    if None in offsets:
        return None
    groups = np.array(offsets).reshape(len(offsets), -1, lines)
    within = groups - groups[:, :, :1]
    extents = tuple(int(extent) for extent in within.max(axis=(1, 2)) + 1)
    if math.prod(extents) != lines or max(extents) > _MAX_EXTENT:
        return None
    is_box = (within == np.indices(extents).reshape(len(extents), 1, lines)).all()
    return (*extents, LINE_BYTES // array.element.size) if is_box else None


def _offsets(plan: Plan, index: ir.Expr, axis: int, count: int) -> list[int] | None:
    """The part of an index that differs from line to line, if that is known at compile time."""
    totals = [0] * count
    for term, factor in plan.values.linear(index).terms:
        if plan.shapes.of(term) == SCALAR:
            continue
        while defined := variables_in(term) & plan.values.definitions.keys():
            term = substitute(term, {var: plan.values.definitions[var] for var in defined})
        for line in range(count):
            placed = substitute(term, {ir.Query(ir.COORDINATES[axis], count): literal(line)})
            if (
                value := integer_of(rewrite(placed, lambda e: fold(e) if isinstance(e, ir.Op) else e))
            ) is None:
                return None
            totals[line] += factor * value
    return totals
