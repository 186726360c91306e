"""Running a body for several consecutive positions at once, which `coarsen` and `widen_loops` both do.

The elements that the lanes read are loaded together before them, and those that they write are stored
together after them, so that `vectorize` finds whole runs whatever control flow lies between.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .. import ir
from ..analysis.usage import assignment_counts, can_speculate, certain_accesses, certain_stores, variables_in
from ..analysis.values import Values
from ..build import Names, extent_of, hint_of, is_inside, op
from ..inlining import with_fresh_variables
from ..limits import VECTOR_BYTES
from ..traverse import expand, operands, rewrite_block, statements, subexpressions, substitute

Indices = tuple[ir.Expr, ...]
_MAX_INDEX_NODES = 48


@dataclass(frozen=True)
class Stream:
    """Accesses to an array whose last index is the position plus something that all lanes share."""

    array: str
    # In terms of the position and of variables from outside the body.
    indices: Indices
    spellings: frozenset[Indices]
    is_read: bool
    stores: int

    @property
    def is_written(self) -> bool:
        return self.stores > 0


def in_outer_terms(expr: ir.Expr, values: Values, inner: set[ir.Var]) -> ir.Expr | None:
    """`expr` with the `inner` variables replaced by their definitions, if it can run ahead of them."""
    while needed := variables_in(expr) & inner:
        too_large = next(itertools.islice(subexpressions(expr), _MAX_INDEX_NODES, None), None) is not None
        if too_large or not needed <= values.definitions.keys():
            return None
        expr = substitute(expr, {var: values.definitions[var] for var in needed})
    return expr if can_speculate(expr) else None


def accesses_in(body: ir.Block) -> Iterator[tuple[str, Indices, ir.Stmt | None]]:
    """Each access in the order of evaluation, with the statement that writes, or None for a load."""
    for stmt in statements(body):
        yield from (
            (e.array, e.args, None) for e in subexpressions(*operands(stmt)) if isinstance(e, ir.Load)
        )
        if isinstance(stmt, ir.Store | ir.Atomic):
            yield stmt.array, stmt.indices, stmt


class Lanes:
    """A body's accesses, seen as a function of `position`. Only one without loops or jumps can widen."""

    def __init__(self, kernel: ir.Kernel, values: Values, body: ir.Block, position: ir.Var) -> None:
        self._arrays, self._values, self._body, self._position = kernel.arrays, values, body, position
        self._inner = set(assignment_counts(body))
        self._certain, self._always_stored = set(certain_accesses(body)), set(certain_stores(body))
        found: dict[tuple[str, Indices | None], list[tuple[Indices, ir.Stmt | None]]] = defaultdict(list)
        for array, indices, writer in accesses_in(body):
            outer = None if isinstance(writer, ir.Atomic) else self._consecutive(array, indices)
            found[array, outer].append((indices, writer))
        self._ways_in = Counter(array for array, _ in found)
        self.streams: list[Stream] = []
        # Whether every write can wait in a variable until all lanes have run.
        self.is_regular = True
        for (array, outer), uses in found.items():
            if outer is None:
                continue
            writes = [writer is not None for _, writer in uses]
            self.streams.append(
                Stream(array, outer, frozenset(i for i, _ in uses), not all(writes), sum(writes))
            )
            others = [other for key, other in found.items() if key[0] == array and other is not uses]
            if others and (any(writes) or any(writer for other in others for _, writer in other)):
                self.is_regular = False
            # A narrow store rounds, so what is read back is not what the variable holds.
            if self._arrays[array].element.is_narrow and writes != sorted(writes):
                self.is_regular = False

    def _consecutive(self, array: str, indices: Indices) -> Indices | None:
        outer = [in_outer_terms(index, self._values, self._inner) for index in indices]
        known = tuple(index for index in outer if index is not None)
        if self._arrays[array].space != "global" or not known or len(known) < len(outer):
            return None
        terms = dict(self._values.linear(known[-1]).terms)
        steps_by_one = terms.pop(self._position, 0) == 1
        return known if steps_by_one and self._position not in variables_in(*known[:-1], *terms) else None

    def best_width(self) -> int:
        """The most lanes for which the streams make aligned runs; 1 if there is nothing to gain."""
        if not self.streams or not self.is_regular:
            return 1
        sizes = [self._arrays[stream.array].element.size for stream in self.streams]
        # Narrow elements fill at least a word, so that no two threads share one.
        width = max(VECTOR_BYTES // max(sizes), 4 // min(sizes))
        while width > 1 and not self._suits(width):
            width //= 2
        return width

    def _suits(self, width: int) -> bool:
        aligned = [stream for stream in self.streams if self._is_aligned(stream, width)]
        # A stencil's neighbours are not aligned, but they come from the cache.
        fetched = {stream.array for stream in aligned}
        return all(stream.array in fetched for stream in self.streams)

    def _is_aligned(self, stream: Stream, width: int) -> bool:
        array = self._arrays[stream.array]
        run = min(width, VECTOR_BYTES // array.element.size)
        form = self._values.linear(stream.indices[-1])
        shared = form._replace(terms=form.terms - {(self._position, 1)})
        return (
            array.layout.aligned
            and array.layout.order != "strided"
            and (len(array.shape) == 1 or array.layout.row_multiple >= run)
            and self._values.terms_multiple(shared) >= run
            and form.constant % run == 0
        )

    def gathered(self, width: int) -> list[Stream]:
        return [stream for stream in self.streams if self._is_aligned(stream, width)]

    def sole_stream(self, array: str) -> Stream | None:
        """The stream that makes all of the body's accesses to an array, if one does."""
        return next((s for s in self.streams if s.array == array and self._ways_in[array] == 1), None)

    def is_certain(self, stream: Stream) -> bool:
        """Whether every lane accesses it, so that it must be in bounds."""
        return any((stream.array, at) in self._certain for at in stream.spellings)

    def is_always_stored(self, stream: Stream) -> bool:
        return any((stream.array, at) in self._always_stored for at in stream.spellings)

    def _defers_stores(self, stream: Stream) -> bool:
        """A lane that skips its store writes the old value back, but a narrow NaN would lose its bits."""
        element = self._arrays[stream.array].element
        return stream.is_written and (
            self.is_always_stored(stream) or element.computed is element or element.is_integer
        )

    def in_bounds(self, stream: Stream, first: ir.Expr, width: int) -> Iterator[ir.Expr]:
        """Conditions under which all lanes may access a stream."""
        ends = zip(self._at(stream, first, 0), self._at(stream, first, width - 1), strict=True)
        for axis, (low, high) in enumerate(ends):
            extent = extent_of(self._arrays[stream.array], axis)
            # Arithmetic that is taken out of its branch may overflow.
            if isinstance(stream.indices[axis], ir.Op):
                yield from (is_inside(low, extent), is_inside(high, extent))
            else:
                yield from (op("ge", low, 0), op("lt", high, extent))

    def _at(self, stream: Stream, first: ir.Expr, lane: int) -> Indices:
        return tuple(substitute(index, {self._position: op("add", first, lane)}) for index in stream.indices)

    def widen(
        self, first: ir.Expr, width: int, names: Names, shared: frozenset[ir.Var] = frozenset()
    ) -> ir.Block:
        """The body for `width` positions from `first`. The lanes have only `shared` variables in common."""
        span = self._body[0].span
        loads: list[ir.Stmt] = []
        stores: list[ir.Stmt] = []
        held: list[dict[tuple[str, Indices], ir.Var]] = [{} for _ in range(width)]
        gathered = self.gathered(width)
        deferred = {stream.array for stream in gathered if self._defers_stores(stream)}
        for stream, lane in itertools.product(gathered, range(width)):
            element, at = self._arrays[stream.array].element.computed, self._at(stream, first, lane)
            var = names.var(f"~{hint_of(stream.array)}_{lane}", element)
            held[lane].update({(stream.array, spelling): var for spelling in stream.spellings})
            if stream.is_read or (stream.array in deferred and not self.is_always_stored(stream)):
                loads.append(ir.Assign(var, ir.Load(stream.array, at, element), span=span))
            if stream.array in deferred:
                stores.append(ir.Store(stream.array, at, var, span=self._body[-1].span))
        kept: dict[ir.Expr, ir.Expr] = {var: var for var in shared}
        bodies = (
            with_fresh_variables(
                _use_variables(self._body, held[lane], deferred),
                names,
                kept | {v: v for v in held[lane].values()} | {self._position: op("add", first, lane)},
            )
            for lane in range(width)
        )
        return (*loads, *itertools.chain.from_iterable(bodies), *stores)


def _use_variables(body: ir.Block, held: dict[tuple[str, Indices], ir.Var], deferred: set[str]) -> ir.Block:
    def store(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.Store) and stmt.array in deferred:
            return (ir.Assign(held[stmt.array, stmt.indices], stmt.value, span=stmt.span),)
        return (stmt,)

    return rewrite_block(
        expand(body, store), lambda e: held.get((e.array, e.args), e) if isinstance(e, ir.Load) else e
    )


def with_owned_runs(kernel: ir.Kernel, widths: dict[str, int]) -> ir.Kernel:
    """Note that each aligned run of these arrays is written by a single thread."""
    params = (
        replace(p, layout=replace(p.layout, owned_run=min(widths[p.name], VECTOR_BYTES // p.element.size)))
        if isinstance(p, ir.ArrayDecl) and p.name in widths
        else p
        for p in kernel.params
    )
    return replace(kernel, params=tuple(params))
