"""Keeping a block's row in registers.

Softmax and the norms go over a row two or three times. Loading the first passes' elements once, all
together, puts many loads in flight and saves reading them again. Later passes run as they were written.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import replace

from .. import ir
from ..analysis.usage import LOOPS, assignment_counts, certain_accesses, changing_arrays, exits_of
from ..analysis.values import Values
from ..build import Names, hint_of, integer_of, literal, op
from ..traverse import (
    contains,
    expressions,
    map_blocks,
    operands,
    rewrite_block,
    statements,
    subexpressions,
    substitute,
    substitute_block,
    targets,
)
from ..types import I32
from .lanes import in_outer_terms

# Elements that a thread holds: if the row is known to be long enough to need them, and if nothing is known.
_MOST_HELD = 32
_USUALLY_HELD = 16
# Placeholders for the counter of whichever loop is meant, and for the number of its pass.
_COUNTER, _PASS = ir.Var("~counter.0", I32), ir.Var("~pass.0", I32)


def hold_in_registers(kernel: ir.Kernel) -> ir.Kernel:
    if not kernel.cooperative or kernel.flat:
        return kernel
    holder = _Holder(kernel)
    body = holder.block(kernel.body)
    return replace(kernel, body=body, scratch=(*kernel.scratch, *holder.arrays))


def _hides_a_loop(node: ir.Expr) -> bool:
    """A float's remainder takes long division. Dozens of copies of that keep a driver busy for minutes."""
    return isinstance(node, ir.Op) and node.type.is_float and node.op in ("mod", "floordiv", "fmod")


class _Holder:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel, self._values, self._names = kernel, Values.of(kernel), Names.of_kernel(kernel)
        arguments = {a.name for a in kernel.params if isinstance(a, ir.ArrayDecl)}
        self._unchanging = arguments - changing_arrays(kernel)
        self._row_bounds = {name: array.layout.row_bound for name, array in kernel.arrays.items()}
        self._by_block: set[ir.Var] = set()
        for stmt in statements(kernel.body):
            if self._depends_on_block(*operands(stmt)):
                self._by_block.update(targets(stmt))
        self._elements = {name: array.element.computed for name, array in kernel.arrays.items()}
        self.arrays: list[ir.ArrayDecl] = []

    def block(self, block: ir.Block) -> ir.Block:
        alike: defaultdict[tuple[ir.Expr, ...], dict[int, ir.For]] = defaultdict(dict)
        for position, stmt in enumerate(block):
            if isinstance(stmt, ir.For) and self._shares_out_a_row(stmt):
                alike[tuple(map(self._values.resolve, (stmt.start, stmt.stop, stmt.step)))][position] = stmt
        rewritten: dict[int, ir.Block] = {}
        for loops in alike.values():
            rewritten |= self._hold(loops)
        return tuple(
            new
            for at, stmt in enumerate(block)
            for new in rewritten.get(at) or (map_blocks(stmt, self.block),)
        )

    def _shares_out_a_row(self, loop: ir.For) -> bool:
        step = integer_of(loop.step) or 0
        return (
            loop.var.type is I32
            and math.prod(self._kernel.block) <= step < 2**16
            and self._values.range(loop.start).within(0, step - 1)
            and all(map(self._values.is_stable, (loop.start, loop.stop)))
            and not exits_of(loop.body)
            and not contains(loop.body, *LOOPS, ir.Barrier, ir.Collective)
            and not any(map(_hides_a_loop, expressions(loop.body)))
        )

    def _streamed_loads(self, loop: ir.For) -> dict[ir.Load, ir.Expr]:
        """The loads of this block's own data that every pass makes, each with a form that any loop shares."""
        inner, found = set(assignment_counts(loop.body)), {}
        for array, indices in certain_accesses(loop.body):
            outer = tuple(
                i for index in indices if (i := in_outer_terms(index, self._values, inner)) is not None
            )
            if (
                array not in self._unchanging
                or len(outer) < len(indices)
                or not all(map(self._values.is_stable, outer))
            ):
                continue
            if loop.var in subexpressions(*outer) and self._depends_on_block(*outer):
                type = self._elements[array]
                found[ir.Load(array, indices, type)] = substitute(
                    ir.Load(array, outer, type), {loop.var: _COUNTER}
                )
        return found

    def _depends_on_block(self, *exprs: ir.Expr) -> bool:
        """What all blocks read stays in the cache, and is not worth registers."""
        return any(
            node in self._by_block if isinstance(node, ir.Var) else node.what == "block_id"
            for node in subexpressions(*exprs)
            if isinstance(node, ir.Var | ir.Query)
        )

    def _passes_needed(self, loop: ir.For, loads: list[ir.Expr]) -> int:
        """A guess, as the passes beyond it still run: a loop seldom outruns the rows that it reads."""
        bounds = [
            self._row_bounds[x.array]
            for x in loads
            if isinstance(x, ir.Load) and _COUNTER in subexpressions(x.args[-1])
        ]
        stop = min((self._values.range(loop.stop).high, *filter(None, bounds)))
        return -(-stop // (integer_of(loop.step) or 1))

    def _hold(self, loops: dict[int, ir.For]) -> dict[int, ir.Block]:
        loads = {at: found for at, loop in loops.items() if (found := self._streamed_loads(loop))}
        if not loads:
            return {}
        # Registers go first to what is read again.
        uses = Counter(form for found in loads.values() for form in set(found.values()))
        least = min(2, max(uses.values()))
        start = min(at for at, found in loads.items() if any(uses[form] >= least for form in found.values()))
        wanted = [form for form in dict.fromkeys(loads[start].values()) if uses[form] >= least]
        users = [at for at in loads if not set(wanted).isdisjoint(loads[at].values())]
        first = loops[start]
        needed = self._passes_needed(first, wanted)
        budget = _MOST_HELD if needed < 2**10 else _USUALLY_HELD
        passes = min(needed, budget // len(wanted))
        if passes < 1 or (len(users) == 1 and not 1 < needed <= passes):
            return {}
        slots = self._declare(wanted, passes)
        fetch: ir.Block = tuple(ir.Store(*slots[load], load, span=first.span) for load in wanted)
        rewritten = {at: self._split(loops[at], loads[at], slots, passes) for at in users}
        fetch = substitute_block(fetch, {_COUNTER: first.var})
        rewritten[start] = (self._first_passes(first, fetch, passes), *rewritten[start])
        return rewritten

    def _declare(self, wanted: list[ir.Expr], passes: int) -> dict[ir.Expr, tuple[str, tuple[ir.Expr, ...]]]:
        """A local array for each source array, and each load's place in it."""
        slots: dict[ir.Expr, tuple[str, tuple[ir.Expr, ...]]] = {}
        for source in dict.fromkeys(load.array for load in wanted if isinstance(load, ir.Load)):
            own = [load for load in wanted if isinstance(load, ir.Load) and load.array == source]
            name = self._names.fresh(f"{hint_of(source)}_held")
            self.arrays.append(ir.ArrayDecl(name, self._elements[source], (passes, len(own)), "local"))
            slots |= {load: (name, (_PASS, literal(column))) for column, load in enumerate(own)}
        return slots

    def _split(
        self,
        loop: ir.For,
        loads: dict[ir.Load, ir.Expr],
        slots: dict[ir.Expr, tuple[str, tuple[ir.Expr, ...]]],
        passes: int,
    ) -> ir.Block:
        held: dict[ir.Expr, ir.Expr] = {
            load: ir.Load(*slots[form], load.type) for load, form in loads.items() if form in slots
        }
        early = rewrite_block(
            loop.body, lambda node: held.get(node, node) if isinstance(node, ir.Load) else node
        )
        later = replace(loop, start=op("add", loop.start, op("mul", loop.step, passes)))
        return self._first_passes(loop, early, passes), later

    def _first_passes(self, loop: ir.For, body: ir.Block, passes: int) -> ir.For:
        k, counter = self._names.var("k"), self._names.var(loop.var.name)
        position = ir.Assign(counter, op("add", loop.start, op("mul", k, loop.step)))
        guarded = ir.If(op("lt", counter, loop.stop), substitute_block(body, {loop.var: counter, _PASS: k}))
        return ir.For(k, literal(0), literal(passes), literal(1), (position, guarded), True, span=loop.span)
