"""The walk that replaces each statement on tiles by loops over a thread's own elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from .. import ir
from ..analysis.usage import assignment_counts, read_arrays, read_counts
from ..build import integer_of, literal, op
from ..limits import MAX_STAGES, MAX_SUBGROUP
from ..traverse import contains, expand, map_blocks
from ..types import Type
from .context import Abilities, Position, guarded
from .elements import Elements
from .engine import Engine
from .grid import Place, repeat, times
from .plan import Plan, is_dot, is_reduction
from .staging import SHARED_BARRIER, Stager

_Engine = TypeVar("_Engine", bound=Engine)
# Left for the block operations that a kernel may also use.
_SPARE_SHARED_BYTES = 1024
# Unrolling is what keeps tiles in registers. Past this, it would only make compiling slow.
_MOST_REGISTER_BYTES = 1024


def lower_with(kind: type[_Engine], kernel: ir.Kernel, abilities: Abilities) -> tuple[ir.Kernel, _Engine]:
    """A prepared kernel without tiles, with as many stages as shared memory has room for."""
    plan = Plan(kernel, kind.rounds_operands)
    room = abilities.max_shared_bytes - (_SPARE_SHARED_BYTES if contains(kernel.body, ir.Collective) else 0)
    stages = 1 if abilities.cpu else MAX_STAGES
    while True:
        engine = kind(plan, abilities, stages)
        body = engine.finish((*engine.context.grid.setup(), *_Lowering(engine).block(kernel.body)))
        scratch = tuple(array for array in engine.context.arrays.values() if array.space != "global")
        if stages == 1 or sum(array.static_bytes for array in scratch if array.space == "shared") <= room:
            in_registers = all(a.static_bytes <= _MOST_REGISTER_BYTES for a in scratch if a.space == "local")
            if not in_registers or abilities.cpu:
                body = expand(body, lambda s: (replace(s, unroll=False) if isinstance(s, ir.For) else s,))
            # One thread waits for no other, and barriers make PoCL compile several times slower. Narrow
            # arrays keep theirs, which hold accesses by word and by element in order.
            is_alone = abilities.cpu and engine.context.grid.threads == 1
            if is_alone and not any(array.element.is_narrow for array in scratch if array.space == "shared"):
                body = expand(body, _without_shared_barrier)
            return replace(kernel, body=body, scratch=scratch), engine
        stages = max(1, min(stages, engine.stages_used) - 1)


def _without_shared_barrier(stmt: ir.Stmt) -> ir.Block:
    return () if isinstance(stmt, ir.Barrier) and not stmt.orders_global else (stmt,)


class _Lowering:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._context, self._plan = engine, engine.context, engine.plan
        self._grid, self._names, self._stager = engine.context.grid, engine.names, Stager(engine)
        body = self._plan.kernel.body
        self._mentions = assignment_counts(body) + read_counts(body)
        self._read = read_arrays(body)

    def block(self, block: ir.Block) -> ir.Block:
        shapes, result = self._plan.shapes, list[ir.Stmt]()

        def fusing(stmt: ir.Stmt) -> object:
            is_elementwise = shapes.is_unit(stmt) and not isinstance(stmt, ir.TILE_STATEMENTS)
            return shapes.of_unit(stmt) if is_elementwise else None

        running = (stmt for stmt in block if not shapes.is_unit(stmt) or id(stmt) in self._plan.running)
        for key, group in itertools.groupby(running, fusing):
            if key is not None:
                result += self._elementwise(tuple(group))
                continue
            for stmt in group:
                result += self._stager.before(stmt)
                lowered = self._engine.around(stmt, self._statement(stmt))
                result += (new if new.span.line else replace(new, span=stmt.span) for new in lowered)
        return tuple(result)

    def _statement(self, stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.TileLoad):
            return *self._ordering(stmt.array, stmt.array in self._plan.changing), *self._defined(stmt)
        if isinstance(stmt, ir.TileStore):
            return self._engine.store(stmt) or self._store(stmt)
        if isinstance(stmt, ir.TileOp):
            if is_dot(stmt):
                buffers = [self._stager.buffers.get(operand) for operand in self._plan.operands[id(stmt)]]
                return self._engine.multiply(stmt, buffers)
            if is_reduction(stmt):
                return self._reduce(stmt)
            is_held_flip = (
                stmt.op == "transpose" and stmt.args[0] in self._plan.held.keys() - self._plan.virtual.keys()
            )
            return self._transpose(stmt) if is_held_flip else self._defined(stmt)
        pipelined = self._stager.pipelined(stmt, self.block) if isinstance(stmt, ir.For) else None
        return pipelined or (map_blocks(stmt, self.block),)

    def _ordering(self, array: str, is_needed: bool) -> ir.Block:
        """Loads and stores of tiles happen in the order written, whichever threads do them."""
        return (ir.Barrier(self._plan.arrays[array].space == "global"),) if is_needed else ()

    def _elementwise(self, units: Sequence[ir.Stmt]) -> ir.Block:
        shape = self._plan.shapes.of_unit(units[0])
        own = assignment_counts(units)
        inside = own + read_counts(units)
        # A tile that nothing else mentions is never more than one element.
        kept = [var for var in own if inside[var] < self._mentions[var]]

        def once(stmt: ir.Stmt) -> ir.Block:
            return (
                guarded(self._grid.owns(shape), (stmt,))
                if isinstance(stmt, ir.Store | ir.Atomic | ir.Print)
                else (stmt,)
            )

        def body(at: Position) -> Iterator[ir.Stmt]:
            assert at.places
            elements, results = Elements(self._context), dict[ir.Var, ir.Expr]()
            for unit in units:
                results |= elements.compute(unit, at)
            yield from expand(tuple(elements.code), once)
            yield from (self._context.write(var, at.places, results[var]) for var in kept)

        return self._context.each_element(shape, body)

    def _defined(self, unit: ir.TileLoad | ir.TileOp) -> ir.Block:
        def body(run: list[Position]) -> Iterator[ir.Stmt]:
            elements = Elements(self._context)
            values = [elements.compute(unit, at)[unit.var] for at in run]
            yield from elements.code
            yield from (
                self._context.write(unit.var, at.places, v)
                for at, v in zip(run, values, strict=True)
                if at.places
            )

        return self._context.each_run(self._plan.shapes.of(unit.var), body)

    def _store(self, store: ir.TileStore) -> ir.Block:
        def body(run: list[Position]) -> list[ir.Stmt]:
            elements = Elements(self._context)
            elements.store(store, run)
            return elements.code

        shape, array = self._plan.shapes.of_unit(store), self._plan.arrays[store.array]
        is_shared = (
            store.array in self._read or bool(array.layout.alias_group) or self._plan.is_stored_again(store)
        )
        return *self._ordering(store.array, is_shared), *guarded(
            self._grid.owns(shape), self._context.each_run(shape, body)
        )

    def _transpose(self, flip: ir.TileOp) -> ir.Block:
        context, (source,) = self._context, flip.args
        assert isinstance(source, ir.Var)
        shape = self._plan.shapes.of(source)
        pitch = shape[1] | 1
        array = context.spare(source.type, shape[0] * pitch)

        def put(at: Position) -> ir.Block:
            assert at.places
            return (
                ir.Store(
                    array,
                    (times(at.coordinate(0), pitch, at.coordinate(1)),),
                    context.read(source, at.places),
                ),
            )

        def take(at: Position) -> ir.Block:
            assert at.places
            value = ir.Load(array, (times(at.coordinate(1), pitch, at.coordinate(0)),), source.type)
            return (context.write(flip.var, at.places, value),)

        puts = guarded(self._grid.owns(shape), context.each_element(shape, put))
        return SHARED_BARRIER, *puts, SHARED_BARRIER, *context.each_element(shape[::-1], take)

    def _reduce(self, reduction: ir.TileOp) -> ir.Block:
        """Each thread folds its own elements of a line, and then the threads of that line fold theirs."""
        context, names, grid = self._context, self._names, self._grid
        value, axis, type = reduction.args[0], integer_of(reduction.args[1]) or 0, reduction.var.type
        name, shape = (
            "add" if reduction.op == "sum" else reduction.op,
            self._plan.shapes.of(reduction.args[0]),
        )
        along, across = grid.axis(axis, shape[axis]), grid.axis(1 - axis, shape[1 - axis])
        threads = grid.counts[axis] if shape[axis] > 1 else 1
        width = min(context.abilities.subgroup_width, MAX_SUBGROUP, grid.threads & -grid.threads)
        shuffles = threads == 1 or (axis == 1 and width % threads == 0 < width and grid.is_in_row_order)
        lines = across.own * grid.counts[1 - axis]
        array = "" if shuffles else context.spare(type, lines * threads)

        def ordered(line: Place, place: Place) -> tuple[Place, Place]:
            return (line, place) if axis else (place, line)

        def slot(line: Place, thread: ir.Expr) -> tuple[ir.Expr]:
            return (
                times(thread, lines, times(across.number(line), grid.counts[1 - axis], grid.ids[1 - axis])),
            )

        def fold_own(line: Place) -> Iterator[ir.Stmt]:
            total = names.var("~total", type)

            def include(place: Place) -> Iterator[ir.Stmt]:
                starts = across.coordinate(line), along.coordinate(place)
                elements = Elements(context)
                element = elements.value(
                    value, Position(starts if axis else starts[::-1], ordered(line, place))
                )
                yield from (*elements.code, ir.Assign(total, op(name, total, element)))

            yield ir.Assign(total, _identity(name, type))
            yield from along.each(names, "~j", include)
            if not shuffles:
                yield from guarded(grid.is_on_grid, (ir.Store(array, slot(line, grid.ids[axis]), total),))
                return
            for step in range(threads.bit_length() - 1):
                other, lane = names.var("~other", type), op("bitxor", ir.Query("subgroup_lane"), 1 << step)
                yield ir.Collective((other,), "subgroup", "shuffle", (total, lane))
                yield ir.Assign(total, op(name, total, other))
            yield context.write(reduction.var, ordered(line, Place()), total)

        def fold_threads(line: Place) -> Iterator[ir.Stmt]:
            total = names.var("~total", type)
            yield ir.Assign(total, _identity(name, type))
            yield from repeat(
                names,
                "~k",
                threads,
                lambda k: (ir.Assign(total, op(name, total, ir.Load(array, slot(line, k), type))),),
            )
            yield context.write(reduction.var, ordered(line, Place()), total)

        if shuffles:
            return across.each(names, "~i", fold_own)
        return (
            SHARED_BARRIER,
            *across.each(names, "~i", fold_own),
            SHARED_BARRIER,
            *across.each(names, "~i", fold_threads),
        )


def _identity(name: str, type: Type) -> ir.Expr:
    if name == "add":
        return literal(-0.0, type)
    low, high = (-math.inf, math.inf) if type.is_float else type.bounds
    return literal(low if name == "max" else high, type)
