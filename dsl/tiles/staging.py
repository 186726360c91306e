"""Bringing the operands of dots to shared memory: just before they are needed, or passes ahead in a loop."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .. import ir
from ..analysis.usage import LOOPS, assignment_counts, exits_of, read_arrays, variables_in
from ..build import TRUE, integer_of, literal, op
from ..traverse import blocks, substitute_block
from .context import Position, guarded
from .elements import Elements, store_run
from .engine import Buffer, Engine
from .grid import THREAD, ZERO, repeat, times
from .plan import Operand, is_dot

SHARED_BARRIER = ir.Barrier(orders_global=False)
_Renames = Mapping[ir.Expr, ir.Expr]


class _Source(NamedTuple):
    """The tile that is fetched into registers for an operand, and how it is shared out among the threads."""

    tile: ir.Var
    inner_axis: int
    run: int


class Stager:
    """An operand is staged before its *site*: its dot, or the outermost loop that leaves it unchanged."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._context, self._plan, self._names = (
            engine,
            engine.context,
            engine.plan,
            engine.names,
        )
        self.buffers: dict[Operand, Buffer] = {}
        self._sites: defaultdict[int, list[Operand]] = defaultdict(list)
        self._find_sites(self._plan.kernel.body, ())

    def _find_sites(self, block: ir.Block, loops: tuple[ir.Stmt, ...]) -> None:
        for stmt in block:
            if isinstance(stmt, ir.TileOp) and is_dot(stmt) and id(stmt) in self._plan.running:
                for side, operand in enumerate(self._plan.operands[id(stmt)]):
                    unchanging = (loop for loop in loops if operand.tile not in assignment_counts((loop,)))
                    if not self._engine.reads_in_place(stmt, side):
                        self._sites[id(next(unchanging, stmt))].append(operand)
            for inner in blocks(stmt):
                self._find_sites(inner, (*loops, stmt) if isinstance(stmt, LOOPS) else loops)
        for stmt in block:
            self.buffers |= self._engine.fed(
                stmt, self._sites.get(id(stmt), []), loops[-1] if loops else None
            )

    def before(self, site: ir.Stmt) -> ir.Block:
        """Stage those of a site's operands that have no other way."""
        waiting = [operand for operand in self._sites.get(id(site), ()) if operand not in self.buffers]
        if not waiting:
            return ()
        self.buffers |= {operand: self._engine.buffer(operand, 1) for operand in waiting}
        buffers = [self.buffers[operand] for operand in waiting]
        fills = [stmt for buffer in buffers for stmt in self._fill(buffer, {}, ZERO)]
        is_direct = any(map(self._engine.copies_directly, buffers))
        arrival = self._engine.commit_copies() if is_direct else ()
        return (
            SHARED_BARRIER,
            *fills,
            *arrival,
            *self._engine.await_copies(0 if is_direct else None),
            SHARED_BARRIER,
        )

    def _fill(self, buffer: Buffer, renames: _Renames, stage: ir.Expr) -> ir.Block:
        if buffer.operand.tile not in self._plan.virtual:
            return self._spill(buffer)

        def body(index: ir.Expr, run: list[Position], number: ir.Expr) -> Iterator[ir.Stmt]:
            elements = Elements(self._context, renames)
            if self._engine.copies_directly(buffer):
                last = self._engine.copy(buffer, index, elements, run[0])
            else:
                last = store_run(buffer.array, index, [elements.value(buffer.operand.tile, at) for at in run])
            yield from (*elements.code, last)

        return self._each_run(buffer, stage, body)

    def _spill(self, buffer: Buffer) -> ir.Block:
        tile = buffer.operand.tile
        shape = self._plan.shapes.of(tile)

        def body(run: list[Position]) -> Iterator[ir.Stmt]:
            length = min(len(run), buffer.run) if buffer.inner_axis == 1 else 1
            length = length if length * buffer.element.size >= 4 else 1
            for first in range(0, len(run), length):
                line, position = (
                    run[first].coordinate(axis) for axis in (1 - buffer.inner_axis, buffer.inner_axis)
                )
                values = [
                    self._context.read(tile, at.places) for at in run[first : first + length] if at.places
                ]
                yield store_run(buffer.array, buffer.index(ZERO, line, position), values)

        return guarded(self._context.grid.owns(shape), self._context.each_run(shape, body))

    def _passes(self, buffer: Buffer) -> int:
        return -(-buffer.outer * buffer.inner // (buffer.run * self._context.grid.threads))

    def _each_run(
        self,
        buffer: Buffer,
        stage: ir.Expr,
        body: Callable[[ir.Expr, list[Position], ir.Expr], Iterable[ir.Stmt]],
    ) -> ir.Block:
        """The block shares out a buffer's runs, with neighbours taking neighbours."""
        threads, in_line, axis = self._context.grid.threads, buffer.inner // buffer.run, buffer.inner_axis

        def one_pass(number: ir.Expr) -> Iterator[ir.Stmt]:
            line, start = self._names.var("~line"), self._names.var("~start")
            if threads % in_line == 0:
                yield ir.Assign(line, times(number, threads // in_line, op("floordiv", THREAD, in_line)))
                yield ir.Assign(start, times(op("mod", THREAD, in_line), buffer.run))
            else:
                yield ir.Assign(line, op("floordiv", times(number, threads, THREAD), in_line))
                yield ir.Assign(start, times(op("mod", times(number, threads, THREAD), in_line), buffer.run))
            first = Position((line, start), runs=(1, buffer.run))
            run = [(first if axis else first.transposed()).in_lane(axis, lane) for lane in range(buffer.run)]
            is_ragged = buffer.outer * in_line % threads != 0
            yield from guarded(
                op("lt", line, buffer.outer) if is_ragged else TRUE,
                body(buffer.index(stage, line, start), run, number),
            )

        return repeat(self._names, "~part", self._passes(buffer), one_pass)

    def pipelined(self, loop: ir.For, lower: Callable[[ir.Block], ir.Block]) -> ir.Block | None:
        """The loop with operands fetched ahead, if any can be."""
        engine, names, step = self._engine, self._names, integer_of(loop.step) or 0
        sited = (operand for stmt in loop.body for operand in self._sites.get(id(stmt), ()))
        ahead = {
            o: found for o in sited if o not in self.buffers and (found := self._numbers(loop, o)) is not None
        }
        stages = min(loop.stages or engine.usual_stages, engine.max_stages)
        is_simple = (
            0 < step < 2**24 and self._plan.values.range(loop.start).low >= 0 and not exits_of(loop.body)
        )
        if not ahead or stages < 2 or not is_simple:
            return None
        if not all(engine.copies_directly(engine.shape_of(operand)) for operand in ahead):
            stages = 2
        stage, later = names.var("~stage"), names.var("~later_stage")
        self.buffers |= {operand: replace(engine.buffer(operand, stages), stage=stage) for operand in ahead}
        buffers = [self.buffers[operand] for operand in ahead]
        is_direct = any(map(engine.copies_directly, buffers))
        commit = engine.commit_copies() if is_direct else ()
        numbers = [
            stmt for stmt in loop.body if any(stmt is needed for found in ahead.values() for needed in found)
        ]
        start, stop = names.var("~start", loop.var.type), names.var("~stop", loop.var.type)

        def for_pass(now: ir.Expr, passes: int, fetch: Callable[[Buffer, _Renames], ir.Block]) -> ir.Stmt:
            renames: dict[ir.Expr, ir.Expr] = {
                v: names.var(v.name, v.type) for v in assignment_counts(numbers)
            }
            renames[loop.var] = counter = names.var(loop.var.name, loop.var.type)
            setup = (
                ir.Assign(counter, op("add", now, passes * step)),
                *substitute_block(tuple(numbers), renames),
            )
            return ir.If(
                is_within(now, passes), (*setup, *(s for buffer in buffers for s in fetch(buffer, renames)))
            )

        def is_within(now: ir.Expr, passes: int) -> ir.Expr:
            return op("gt", op("sub", stop, now), passes * step)

        prologue: list[ir.Stmt] = [
            ir.Assign(start, loop.start),
            ir.Assign(stop, op("max", loop.stop, start)),
            SHARED_BARRIER,
        ]
        # Operands that come of one load share its registers, and the first of them fetches it.
        fetchers = {self._source(b): b for b in reversed(buffers) if not engine.copies_directly(b)}
        held = {source: self._registers(buffer) for source, buffer in fetchers.items()}

        def fetch(buffer: Buffer, renames: _Renames, into: ir.Expr = later) -> ir.Block:
            if engine.copies_directly(buffer):
                return self._fill(buffer, renames, into)
            source = self._source(buffer)
            return self._fetch(buffer, held[source], renames) if fetchers[source] is buffer else ()

        def put(buffer: Buffer, renames: _Renames, into: ir.Expr = later) -> ir.Block:
            if engine.copies_directly(buffer):
                return ()
            return self._put(buffer, held[self._source(buffer)], renames, into)

        body = (
            *engine.await_copies(stages - 2 if is_direct else None),
            SHARED_BARRIER,
            for_pass(loop.var, stages - 1, fetch),
            *commit,
            *engine.alongside(lower(loop.body), (for_pass(loop.var, 1, put),) if held else ()),
            ir.Assign(later, stage),
            ir.Assign(stage, next_stage(stage, stages)),
        )
        prologue += (ir.Clear(array) for array in held.values())
        for number in range(stages - 1):
            prologue += for_pass(start, number, functools.partial(fetch, into=literal(number))), *commit
        prologue += (for_pass(start, 0, functools.partial(put, into=ZERO)),) if held else ()
        prologue += ir.Assign(stage, ZERO), ir.Assign(later, literal(stages - 1))
        return *prologue, replace(loop, start=start, stop=stop, body=body, stages=0)

    def _numbers(self, loop: ir.For, operand: Operand) -> list[ir.Stmt] | None:
        """The statements of the body that a virtual operand needs, if they can be run for any pass."""
        if operand.tile not in self._plan.virtual:
            return None
        inner, needed, found = (
            assignment_counts(loop.body),
            self._plan.numbers_in(operand.tile),
            list[ir.Stmt](),
        )
        seen: set[ir.Var] = set()
        for stmt in reversed(loop.body):
            if isinstance(stmt, ir.Assign) and stmt.var in needed and self._plan.values.is_single(stmt.var):
                if not self._plan.changing.isdisjoint(read_arrays((stmt,))):
                    return None
                found.append(stmt)
                seen.add(stmt.var)
                needed |= variables_in(stmt.value)
        return found if needed & inner.keys() <= seen else None

    def _source(self, buffer: Buffer) -> _Source:
        """Arithmetic on a load would wait for it to arrive, so that is left until after the pass's dots."""
        tile, shapes = buffer.operand.tile, self._plan.shapes
        match [
            unit for unit in self._plan.recipe(tile) if read_arrays((unit,)) or isinstance(unit, ir.TileOp)
        ]:
            case [ir.TileLoad(var=loaded)] if shapes.of(loaded) == shapes.of(tile):
                tile = loaded
        return _Source(tile, buffer.inner_axis, buffer.run)

    def _registers(self, buffer: Buffer) -> str:
        length = self._passes(buffer) * buffer.run
        return self._context.declare("~ahead", self._source(buffer).tile.type, length, "local")

    def _fetch(self, buffer: Buffer, registers: str, renames: _Renames) -> ir.Block:
        def body(index: ir.Expr, run: Sequence[Position], number: ir.Expr) -> Iterator[ir.Stmt]:
            elements = Elements(self._context, renames)
            values = [elements.value(self._source(buffer).tile, at) for at in run]
            yield from elements.code
            yield from (
                ir.Store(registers, (times(number, len(run), k),), value) for k, value in enumerate(values)
            )

        return self._each_run(buffer, ZERO, body)

    def _put(self, buffer: Buffer, registers: str, renames: _Renames, stage: ir.Expr) -> ir.Block:
        fetched = self._source(buffer).tile

        def body(index: ir.Expr, run: Sequence[Position], number: ir.Expr) -> Iterator[ir.Stmt]:
            elements = Elements(self._context, renames)
            for k, at in enumerate(run):
                elements.assume(fetched, at, ir.Load(registers, (times(number, len(run), k),), fetched.type))
            values = [elements.value(buffer.operand.tile, at) for at in run]
            yield from (*elements.code, store_run(buffer.array, index, values))

        return self._each_run(buffer, stage, body)


def next_stage(stage: ir.Expr, stages: int) -> ir.Expr:
    return op("select", op("eq", stage, stages - 1), 0, op("add", stage, 1))
