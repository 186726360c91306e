"""Giving each thread several consecutive elements, so that it can load and store them as vectors.

One element a thread leaves too few bytes in flight to saturate a GPU's memory. A thread whose elements
are not all there runs the original body for those that are. Testing for that delays the first load, so the
test goes where the launch is known to have no such thread.
"""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..analysis.usage import LOOPS, assignment_counts, variables_in, written_arrays
from ..analysis.values import Values
from ..build import FALSE, TRUE, Names, all_of, counted_loop, literal, op
from ..inlining import remove_returns, with_fresh_variables
from ..traverse import all_statements, expand, expressions, statements, substitute, substitute_block
from .lanes import Lanes, Stream, in_outer_terms, with_owned_runs
from .simplify import simplify_body

# A larger body is bound by arithmetic, and would only lose parallelism.
_MAX_NODES = 400
# Several of a CPU's widest vectors, so that it has independent work to overlap.
CPU_LANES = 64


def coarsen(kernel: ir.Kernel, cpu: bool = False, grid_multiple: int = 1) -> ir.Kernel:
    if not _is_streaming(kernel):
        return kernel
    names, last_axis = Names.of_kernel(kernel), kernel.grid_rank - 1
    own_id, count = ir.Query("global_id", last_axis), ir.Query("grid_size", last_axis)
    hint = next(
        (s.var.name for s in statements(kernel.body) if isinstance(s, ir.Assign) and s.value == own_id), "i"
    )
    position, first = names.var(hint), names.var(hint)
    params = (*kernel.scalars, position)
    body = substitute_block(kernel.body, {own_id: position})
    values = Values.of(kernel, body, params)
    unguarded, guards = _peel_guards(body, values, position)
    # The copy keeps the names of the simplified body apart from those of the original.
    simple = with_fresh_variables(simplify_body(kernel, unguarded, params), names, {})
    simple = remove_returns(simple, names)
    lanes = Lanes(kernel, Values.of(kernel, simple, params), simple, position)
    width = CPU_LANES if cpu and lanes.streams else lanes.best_width()
    gathered = [] if cpu else lanes.gathered(width)
    # Threads past the guards run the original body, so that is what says who else touches an array.
    original, written = Lanes(kernel, values, body, position), written_arrays(body)
    owned = {s.array for s in gathered if s.array in written and _has_one_owner(kernel, original, s)}
    is_sure = (
        lanes.is_always_stored(s) if s.is_written else lanes.is_certain(s)
        for s in gathered
        if s.array in written - owned
    )
    if width == 1 or not all(is_sure):
        return kernel

    last = op("add", first, width - 1)
    conditions = [op("lt", last, count)] if grid_multiple % width else []
    conditions += (substitute(guard, {position: last}) for guard in guards)
    conditions += (
        test for s in gathered if not lanes.is_certain(s) for test in lanes.in_bounds(s, first, width)
    )
    if cpu:
        lane = names.var("lane")
        whole: ir.Block = (counted_loop(lane, width, (ir.Assign(position, op("add", first, lane)), *simple)),)
    else:
        whole = lanes.widen(first, width, names)
    each = names.var(hint)
    partial = substitute_block(remove_returns(body, names), {position: each})
    tail = ir.For(each, first, op("min", op("add", first, width), count), literal(1), partial)
    either = (ir.If(all_of(conditions), whole, (tail,)),) if conditions else whole
    kernel = with_owned_runs(kernel, dict.fromkeys(owned, width))
    return replace(kernel, body=(ir.Assign(first, op("mul", own_id, width)), *either), lanes=width)


def _is_streaming(kernel: ir.Kernel) -> bool:
    arrays = kernel.arrays.values()
    return not (
        kernel.cooperative
        or kernel.flat
        or kernel.lanes > 1
        or kernel.scratch
        or any(array.layout.alias_group or array.fields for array in arrays)
        or any(isinstance(stmt, LOOPS) for stmt in all_statements(kernel))
        or sum(1 for _ in expressions(kernel.body)) > _MAX_NODES
    )


def _has_one_owner(kernel: ir.Kernel, original: Lanes, stream: Stream) -> bool:
    """Whether no other thread touches a thread's run of this stream, even where its lanes skip it."""
    if (sole := original.sole_stream(stream.array)) is None:
        return False
    other_ids = {ir.Query("global_id", axis) for axis in range(kernel.grid_rank - 1)}
    # Two threads that always stored to one run would have raced as written.
    return other_ids <= set(stream.indices) or original.is_always_stored(sole)


def _peel_guards(body: ir.Block, values: Values, position: ir.Var) -> tuple[ir.Block, list[ir.Expr]]:
    """The body with tests like `i < n` assumed to hold, and those tests.

    If such a test holds for a thread's last position, it holds for all of them.
    """
    inner, guards = set(assignment_counts(body)), []

    def assume(test: ir.Expr) -> ir.Expr:
        if not isinstance(test, ir.Op):
            return test
        if test.op in ("and", "or", "not"):
            return replace(test, args=tuple(map(assume, test.args)))
        if test.op in ("lt", "ge", "gt", "le"):
            index, limit = test.args if test.op in ("lt", "ge") else test.args[::-1]
            bound = in_outer_terms(limit, values, inner)
            index = values.resolve(index)
            is_id = index == position or (isinstance(index, ir.Query) and index.what == "global_id")
            if is_id and bound is not None and _is_plain(bound, position):
                guards.append(op("lt", index, bound))
                return TRUE if test.op in ("lt", "gt") else FALSE
        return test

    def rule(stmt: ir.Stmt) -> ir.Block:
        return (replace(stmt, condition=assume(stmt.condition)) if isinstance(stmt, ir.If) else stmt,)

    return expand(body, rule), guards


def _is_plain(bound: ir.Expr, position: ir.Var) -> bool:
    """Whether this looks like a length, so that nearly all threads are on its near side."""
    return not isinstance(bound, ir.Literal) and position not in variables_in(bound)
