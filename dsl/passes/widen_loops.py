"""Vectorising the loops in which a block's threads share out a row.

`for col in range(ff.thread_id(), n, BLOCK)` gives each thread every BLOCK-th column. If it can't matter which
thread takes which column, each may take a few consecutive ones instead. It can't if the body depends on the
thread only through `col`, and hands nothing on but array elements at `col` and partial results that go
straight into a block-wide sum, minimum or maximum. Float sums are regrouped, as a block's sum may be anyway.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from .. import ir
from ..analysis.uniformity import Level, Uniformity
from ..analysis.usage import assignment_counts, changing_arrays, read_counts, variables_in
from ..analysis.values import Values
from ..build import Names, integer_of, literal, op
from ..inlining import with_fresh_variables
from ..traverse import contains, expand, expressions, statements, targets
from .lanes import Lanes, accesses_in, with_owned_runs
from .simplify import simplify

_MAX_NODES = 400
# For each operation that can accumulate: its reduction, and the operands that may be the running result.
_ACCUMULATING = {
    "add": ("sum", (0, 1)),
    "sub": ("sum", (0,)),
    "fma": ("sum", (2,)),
    "dot4_i8": ("sum", (2,)),
    "min": ("min", (0, 1)),
    "max": ("max", (0, 1)),
}


def widen_loops(kernel: ir.Kernel) -> ir.Kernel:
    if not kernel.cooperative or kernel.flat or any(a.layout.alias_group for a in kernel.arrays.values()):
        return kernel
    if not contains(kernel.body, ir.For):
        return kernel
    finder = _Finder(kernel)
    lanes = {loop.var: Lanes(kernel, finder.values, loop.body, loop.var) for loop in finder.loops}
    width = min((each.best_width() for each in lanes.values()), default=1)
    streams = [(each, stream) for each in lanes.values() for stream in each.gathered(width)]
    is_sure = (each.is_always_stored(s) if s.is_written else each.is_certain(s) for each, s in streams)
    if width == 1 or not all(is_sure) or not finder.keeps_elements_private():
        return kernel
    names = Names.of_kernel(kernel)

    def rule(stmt: ir.Stmt) -> Iterator[ir.Stmt]:
        if not isinstance(stmt, ir.For) or stmt.var not in lanes:
            yield stmt
            return
        first, rest, carried = names.var(stmt.var.name), names.var(stmt.var.name), finder.carried(stmt)
        whole = op("bitand", op("max", stmt.stop, 0), -width)
        body = lanes[stmt.var].widen(first, width, names, carried)
        yield ir.For(
            first, op("mul", stmt.start, width), whole, op("mul", stmt.step, width), body, span=stmt.span
        )
        # What is left lies in one vector. Its usual thread takes it, so no column's thread depends on `stop`.
        owner = op("mod", op("floordiv", whole, width), stmt.step)
        tail = with_fresh_variables(stmt.body, names, {var: var for var in carried} | {stmt.var: rest})
        leftovers = ir.For(rest, whole, stmt.stop, literal(1), tail, span=stmt.span)
        yield ir.If(op("eq", stmt.start, owner), (leftovers,), span=stmt.span)

    # Blocks may interleave their writes wherever those are not gathered.
    unowned = Counter(array for array, _, writer in accesses_in(kernel.body) if writer)
    for _, stream in streams:
        unowned[stream.array] -= stream.stores
    kernel = with_owned_runs(
        kernel, {s.array: width for _, s in streams if s.stores and not unowned[s.array]}
    )
    return simplify(replace(kernel, body=expand(kernel.body, rule)))


class _Finder:
    """Finds the loops whose passes may be dealt to threads in any way."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel, self.values, self._uniformity = kernel, Values.of(kernel), Uniformity(kernel)
        self._mentions = assignment_counts(kernel.body) + read_counts(kernel.body)
        self._partial_results = _partial_results(kernel.body, self._uniformity)
        self.loops = [
            stmt for stmt in statements(kernel.body) if isinstance(stmt, ir.For) and self._qualifies(stmt)
        ]

    def carried(self, loop: ir.For) -> frozenset[ir.Var]:
        """The variables that the body assigns and that also occur outside it."""
        assigned = assignment_counts(loop.body)
        inside = assigned + read_counts(loop.body)
        return frozenset(var for var in assigned if inside[var] < self._mentions[var])

    def _qualifies(self, loop: ir.For) -> bool:
        kernel, uniformity = self._kernel, self._uniformity
        if not (
            self.values.resolve(loop.start) == ir.Query("thread_id")
            and (integer_of(loop.step),) == kernel.block
            and self.values.is_stable(loop.stop)
            and uniformity.of(loop.stop) == uniformity.control(loop) == Level.BLOCK
            and all(isinstance(stmt, ir.Assign | ir.Store | ir.If) for stmt in statements(loop.body))
            and all(kernel.arrays[array].space == "global" for array, _, _ in accesses_in(loop.body))
            and self.carried(loop) <= self._partial_results
        ):
            return False
        nodes, own = list(expressions(loop.body)), {loop.var, *assignment_counts(loop.body)}
        inputs = (node for node in nodes if isinstance(node, ir.Var | ir.Query) and node not in own)
        return 0 < len(nodes) <= _MAX_NODES and uniformity.of(*inputs) == Level.BLOCK

    def keeps_elements_private(self) -> bool:
        """Whether an element that one loop writes stays with one thread for the whole kernel."""
        changing = changing_arrays(self._kernel)
        everywhere = Counter(array for array, _, _ in accesses_in(self._kernel.body))
        in_loops: Counter[str] = Counter()
        for loop in self.loops:
            for array, indices, _ in accesses_in(loop.body):
                if array in changing:
                    in_loops[array] += 1
                    if not _only_last_is(indices, loop, self.values):
                        return False
        return all(everywhere[array] == count for array, count in in_loops.items())


def _only_last_is(indices: tuple[ir.Expr, ...], loop: ir.For, values: Values) -> bool:
    inner = {loop.var, *assignment_counts(loop.body)}
    return (
        bool(indices)
        and values.resolve(indices[-1]) == loop.var
        and inner.isdisjoint(variables_in(*indices[:-1]))
    )


def _partial_results(body: ir.Block, uniformity: Uniformity) -> set[ir.Var]:
    """The variables that are read only to accumulate into them and to reduce them, all in one way."""
    uses: Counter[tuple[ir.Expr, str]] = Counter()
    # Where only some threads drop what they have gathered, it matters what each has.
    dropped_by_some: set[ir.Var] = set()
    for stmt in statements(body):
        if isinstance(stmt, ir.Collective) and stmt.scope == "block" and stmt.combiner is None:
            uses[stmt.args[0], stmt.op] += 1
        if isinstance(stmt, ir.Assign) and (reduction := _reduction_of(stmt.value, stmt.var)):
            uses[stmt.var, reduction] += 1
        elif uniformity.control(stmt) > Level.BLOCK:
            dropped_by_some.update(targets(stmt))
    reads = read_counts(body)
    reduced = {
        var
        for (var, name), count in uses.items()
        if name != "broadcast" and isinstance(var, ir.Var) and count == reads[var]
    }
    return reduced - dropped_by_some


def _reduction_of(value: ir.Expr, running: ir.Var) -> str | None:
    """The reduction that `running = value` takes one step of."""
    if not isinstance(value, ir.Op) or value.op not in _ACCUMULATING:
        return None
    reduction, positions = _ACCUMULATING[value.op]
    candidates = (value.args[position] for position in positions)
    return (
        reduction if any(c == running or _reduction_of(c, running) == reduction for c in candidates) else None
    )
