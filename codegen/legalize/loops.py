"""Leaving only loops that a C `for` runs as Python would.

Their bounds keep their value, a step that is not a literal is positive, and the counter can't overflow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ...dsl import ir
from ...dsl.analysis.usage import assignment_counts, can_speculate, loaded_arrays, variables_in
from ...dsl.analysis.values import Values
from ...dsl.build import Names, cast, counted_loop, integer_of, literal, op
from ...dsl.traverse import expand, map_blocks, map_bodies
from ..library.arithmetic import range_length
from ..library.instantiate import Library

# Longer loops gain nothing by being laid out straight.
_MAX_UNROLLED_PASSES = 128


def literal_passes(loop: ir.For) -> int | None:
    start, stop, step = map(integer_of, (loop.start, loop.stop, loop.step))
    if start is None or stop is None or step is None:
        return None
    return max(0, -((start - stop) // step)) if step else 0


def expand_clears(kernel: ir.Kernel) -> ir.Kernel:
    """Also drops the mark from loops that can't be unrolled, or should not be."""
    names, arrays = Names.of_kernel(kernel), kernel.arrays

    def rule(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.Clear):
            array, k = arrays[stmt.array], names.var("~k")
            store = ir.Store(array.name, (k,), literal(0, array.element.computed))
            length = math.prod(extent or 0 for extent in array.shape)
            stmt = replace(counted_loop(k, length, (store,), unroll=True), span=stmt.span)
        if isinstance(stmt, ir.For) and not 0 < (literal_passes(stmt) or 0) <= _MAX_UNROLLED_PASSES:
            stmt = replace(stmt, unroll=False)
        return (stmt,)

    def without_needless(block: ir.Block) -> ir.Block:
        return tuple(
            map_blocks(stmt, without_needless)
            for position, stmt in enumerate(block)
            if not (isinstance(stmt, ir.Clear) and _fills(block[position + 1 :], arrays[stmt.array]))
        )

    return replace(kernel, body=expand(without_needless(kernel.body), rule))


def _fills(block: ir.Block, array: ir.ArrayDecl) -> bool:
    """Whether a block starts by writing all of an array, as that of a tuple with a run-time index does."""
    written, length = set(), math.prod(extent or 0 for extent in array.shape)
    for stmt in block:
        if not isinstance(stmt, ir.Assign | ir.Store) or array.name in loaded_arrays((stmt,)):
            break
        if isinstance(stmt, ir.Store) and stmt.array == array.name and len(stmt.indices) == 1:
            if (index := integer_of(stmt.indices[0])) is not None and 0 <= index < length:
                written.add(index)
            if len(written) == length:
                return True
    return False


def as_counted(
    loop: ir.For, library: Library, names: Names, in_own_type: bool = False
) -> tuple[ir.Block, ir.For]:
    """Statements that count the passes, and a loop over them whose first statement sets the old counter.

    It counts in unsigned numbers, unless `in_own_type` says that no distance is too great for the counter.
    """
    type = loop.var.type
    counting = type if in_own_type else type.unsigned
    start, step = names.var("~start", type), names.var("~step", type)
    count, made = names.var("~passes", counting), names.var("~k", counting)
    length = library.call(range_length, start, loop.stop, step, type.unsigned)
    setup = (
        ir.Assign(start, loop.start),
        ir.Assign(step, loop.step),
        ir.Assign(count, cast(length, counting)),
    )
    position = op("add", cast(start, counting), op("mul", made, cast(step, counting)))
    body = (ir.Assign(loop.var, cast(position, type)), *loop.body)
    return setup, ir.For(made, literal(0, counting), count, literal(1, counting), body, span=loop.span)


def lower_loops(kernel: ir.Kernel) -> ir.Kernel:
    library = Library(kernel)

    def lower_body(body: ir.Block, params: tuple[ir.Var, ...]) -> ir.Block:
        values = Values.of(kernel, body, params)
        names = Names.of_block(body, params)
        return expand(body, lambda s: _lower(s, values, library, names) if isinstance(s, ir.For) else (s,))

    return library.adopt(map_bodies(kernel, lower_body))


def _lower(loop: ir.For, values: Values, library: Library, names: Names) -> Iterator[ir.Stmt]:
    start, stop, step = map(values.range, (loop.start, loop.stop, loop.step))
    lowest, highest = loop.var.type.bounds
    climbs = step.low > 0 and stop.high - 1 + step.high <= highest
    descends = (integer_of(loop.step) or 0) < 0 and step.low > lowest and stop.low + 1 + step.low >= lowest
    if not climbs and not descends:
        setup, counted = as_counted(loop, library, names, in_own_type=start.low >= 0 and step.low >= 0)
        yield from (*setup, counted)
        return
    changing = assignment_counts(loop.body).keys()

    def fixed(hint: str, bound: ir.Expr) -> tuple[ir.Block, ir.Expr]:
        if can_speculate(bound) and changing.isdisjoint(variables_in(bound)):
            return (), bound
        var = names.var(hint, bound.type)
        return (ir.Assign(var, bound, span=loop.span),), var

    (set_stop, fixed_stop), (set_step, fixed_step) = fixed("~stop", loop.stop), fixed("~step", loop.step)
    yield from (*set_stop, *set_step, replace(loop, stop=fixed_stop, step=fixed_step))
