"""Tiles on Hopper: `wgmma`, fed by the copy engine, in blocks that stay resident."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from ...dsl import ir
from ...dsl.analysis.uniformity import Uniformity
from ...dsl.analysis.usage import LOOPS, exits_of, read_arrays
from ...dsl.build import literal, op
from ...dsl.inlining import with_fresh_variables
from ...dsl.limits import VECTOR_BYTES
from ...dsl.tiles.context import Abilities, Position
from ...dsl.tiles.elements import Elements
from ...dsl.tiles.engine import Buffer
from ...dsl.tiles.grid import THREAD, ZERO, Place, repeat, times
from ...dsl.tiles.plan import Operand, Plan
from ...dsl.tiles.staging import SHARED_BARRIER
from ...dsl.traverse import expand, statements
from ...dsl.types import U64
from ..legalize import machine
from ..manifest import TensorMap
from .ampere import LINE_BYTES, STEP_BYTES, STEP_COLS, WARP, WARP_ROWS, MmaEngine, operand_name, swizzled
from .boxes import box_of
from .rings import Ring, for_each_block, producer_slice

WARPGROUP = 4 * WARP
_MAX_COLS = 256
# By the block's threads: the registers that a producer keeps, and those that each of the block's then gets.
_REGISTERS = {256: (40, 232), 384: (32, 160)}


def _do(*form: str | int) -> ir.Stmt:
    return ir.Instruction((), form)


class HopperEngine(MmaEngine):
    warps_together = 4

    def __init__(self, plan: Plan, abilities: Abilities, max_stages: int) -> None:
        super().__init__(plan, abilities, max_stages)
        self.tensor_maps: list[TensorMap] = []
        self._uniformity = Uniformity(plan.kernel, trust_collectives=False)
        self._warp = self.names.var("~warp")
        self._rings: dict[int, Ring] = {}
        self._fills: dict[int, ir.Block] = {}
        # For a loop that leaves a dot running from one pass into the next: the dot, and the stage it reads.
        self._overlapped: dict[int, tuple[ir.TileOp, ir.Var]] = {}
        self._stores_in_bulk = False

    @classmethod
    def suits(cls, plan: Plan) -> bool:
        def is_one_instruction(operand: Operand) -> bool:
            return operand.span <= _MAX_COLS and (
                operand.element.is_float or operand.span <= 24 or operand.span % 16 == 0
            )

        return super().suits(plan) and all(is_one_instruction(b) for _, b in plan.operands.values())

    @property
    def producers(self) -> int:
        return WARPGROUP if self._rings else 0

    @property
    def resident_groups(self) -> int:
        return self.context.abilities.multiprocessors if self._rings else 0

    def await_copies(self, still_pending: int | None) -> ir.Block:
        return *super().await_copies(still_pending), _do("publish_shared")

    def _map(self, array: str, box: tuple[int, ...]) -> ir.Expr:
        if (wanted := TensorMap(array, box)) not in self.tensor_maps:
            self.tensor_maps.append(wanted)
        return ir.Query("tensor_map", self.tensor_maps.index(wanted))

    # Loading

    def fed(self, site: ir.Stmt, operands: list[Operand], loop: ir.Stmt | None) -> dict[Operand, Buffer]:
        body, names = self.plan.kernel.body, self.names
        returns_from_loop = any(
            isinstance(s, LOOPS) and ir.Return in exits_of((s,)) for s in statements(body)
        )
        if (
            not operands
            or returns_from_loop
            or self.context.grid.threads > 3 * WARPGROUP
            or self._uniformity.control(site)
        ):
            return {}
        boxes = {operand: box for operand in operands if (box := self._box(operand))}
        if not boxes:
            return {}
        asked = loop.stages if isinstance(loop, ir.For) else 0
        stages = min(self.max_stages, asked or self.max_stages) if loop else min(self.max_stages, 2)
        stage, barriers = names.var("~stage"), self.context.declare("~barriers", U64, 2 * stages, "shared")
        buffers = {operand: replace(self.buffer(operand, stages), stage=stage) for operand in boxes}
        ring = self._rings[id(site)] = Ring(
            [*buffers.values()], stages, self.address(barriers), stage, names.var("~phase")
        )
        copies = (
            stmt for operand, box in boxes.items() for stmt in self._bulk_load(buffers[operand], box, ring)
        )
        self._fills[id(site)] = *ring.claim(), *copies, *ring.advance()
        if (
            isinstance(site, ir.TileOp)
            and loop
            and len(boxes) == 2
            and stages > 1
            and self.plan.only_accumulates(site, loop)
        ):
            self._overlapped[id(loop)] = site, names.var("~stage_in_use")
        return buffers

    def _box(self, operand: Operand) -> tuple[int, ...] | None:
        buffer, load = self.shape_of(operand), self.plan.virtual.get(operand.tile)
        if not self.copies_directly(buffer) or self._uniformity.of(*self.plan.numbers_in(operand.tile)):
            return None
        assert isinstance(load, ir.TileLoad)
        return box_of(self.plan, load, buffer.inner_axis, buffer.outer)

    def _bulk_load(self, buffer: Buffer, box: tuple[int, ...], ring: Ring) -> Iterator[ir.Stmt]:
        load = self.plan.virtual[buffer.operand.tile]
        assert isinstance(load, ir.TileLoad)
        elements = Elements(self.context)
        *origin, last = (elements.value(index, Position((ZERO, ZERO))) for index in load.indices)
        yield from elements.code
        for first in range(0, buffer.inner, buffer.pitch):
            target = self.address(buffer.array, times(buffer.stage, buffer.size, first * buffer.outer))
            args = (
                self._map(load.array, box),
                target,
                ring.full(ring.stage),
                times(last, 1, first),
                *origin[::-1],
            )
            yield ir.Instruction((), ("bulk_load", len(box)), args, load.array, span=load.span)

    def around(self, site: ir.Stmt, lowered: ir.Block) -> ir.Block:
        if id(site) in self._overlapped:
            dot, in_use = self._overlapped[id(site)]
            release = ir.If(op("ge", in_use, 0), (self._rings[id(dot)].release(in_use),))
            lowered = ir.Assign(in_use, literal(-1)), *lowered, *self._await_products(dot), release
        if (ring := self._rings.get(id(site))) is None:
            return lowered
        after: ir.Block = (ring.release(ring.stage),)
        if running := self._stage_in_use(site):
            after = ir.If(op("ge", running, 0), (ring.release(running),)), ir.Assign(running, ring.stage)
        return ring.await_full(), *lowered, *after, *ring.advance()

    def _stage_in_use(self, dot: ir.Stmt) -> ir.Var | None:
        return next((var for other, var in self._overlapped.values() if other is dot), None)

    # Multiplying

    def _pin(self, array: str) -> ir.Stmt:
        """Keeps the compiler from moving the use of these registers across the statements beside it."""
        decl = self.context.arrays[array]
        return ir.Instruction((), ("pin", decl.element.name, decl.shape[0] or 0), (), array, (ZERO,), True)

    def _await_products(self, dot: ir.TileOp) -> ir.Block:
        return _do("await_products", 0), self._pin(self.context.holder(dot.var))

    def alongside(self, lowered: ir.Block, work: ir.Block) -> ir.Block:
        """The work is done while the last dot runs."""
        waits = [at for at, stmt in enumerate(lowered) if stmt == _do("await_products", 0)]
        at = waits[-1] if waits else len(lowered)
        return *lowered[:at], *work, *lowered[at:]

    def _descriptor(self, buffer: Buffer, span: ir.Expr, step: int) -> ir.Expr:
        """The low word of a matrix descriptor. `span` counts groups of 64 lines or elements."""
        chunk, depth = buffer.outer * LINE_BYTES, step * STEP_BYTES
        if buffer.depth_is_inner:
            offset, per_span, leading = depth // LINE_BYTES * chunk + depth % LINE_BYTES, 64 * LINE_BYTES, 1
        else:
            offset, per_span, leading = (
                depth // buffer.element.size * LINE_BYTES,
                chunk,
                chunk // VECTOR_BYTES,
            )
        start = op("floordiv", self.address(buffer.array), VECTOR_BYTES)
        start = times(
            buffer.stage,
            buffer.size * buffer.element.size // VECTOR_BYTES,
            times(span, per_span // VECTOR_BYTES, start),
        )
        return op("add", start, offset // VECTOR_BYTES + (leading << 16))

    def multiply(self, dot: ir.TileOp, buffers: list[Buffer | None]) -> ir.Block:
        (a, b), first, totals = buffers, self.plan.operands[id(dot)][0], self.context.holder(dot.var)
        assert b
        rows, cols = self.context.grid.axes(self.plan.shapes.of(dot.var))
        packing, words = ((), "") if a else self.in_words(first)
        is_fresh = dot.args[2] == literal(0, dot.var.type)
        steps = first.depth * b.element.size // STEP_BYTES
        ways = [
            "registers" if each is None else "plain" if each.depth_is_inner else "transposed"
            for each in buffers
        ]
        form: tuple[str | int, ...] = "wgmma", operand_name(b.element), cols.groups * STEP_COLS, *ways
        products = []
        for step in range(steps):
            for group in range(rows.groups):
                span = times(op("floordiv", self._warp, 4), 1, group * rows.pitch // 64)
                left = (
                    [self._descriptor(a, span, step)]
                    if a
                    else self.words_at(words, literal(group * steps + step))
                )
                args = *left, self._descriptor(b, ZERO, step), literal(int(step > 0 or not is_fresh))
                products.append(
                    ir.Instruction((), form, args, totals, (literal(4 * group * cols.groups),), True)
                )
        start = (
            *packing,
            *(() if is_fresh else self.accumulator(dot)),
            *((self._pin(words),) if words else ()),
        )
        end = (_do("await_products", 1),) if self._stage_in_use(dot) else self._await_products(dot)
        return *start, self._pin(totals), _do("begin_products"), *products, _do("commit_products"), *end

    # Storing

    def store(self, store: ir.TileStore) -> ir.Block | None:
        """Each warp passes its rows through shared memory, 128 bytes of each at a time."""
        plan, context, names = self.plan, self.context, self.names
        element, shape = plan.arrays[store.array].element, plan.shapes.of_unit(store)
        in_line = LINE_BYTES // element.size
        if (
            element.size not in (2, 4)
            or shape[0] == 1
            or shape[1] % in_line
            or store.array in read_arrays(plan.kernel.body)
            or plan.is_stored_again(store)
            or any(plan.values.range(index).low < 0 for index in store.indices)
            or not (box := box_of(plan, store, 1, WARP_ROWS))
        ):
            return None
        self._stores_in_bulk = True
        (rows, cols), chunks = context.grid.axes(shape), shape[1] // in_line
        turns, size = 2 - rows.groups * chunks % 2, WARP_ROWS * in_line
        array = context.declare(
            f"~{store.array}_staged", element, context.grid.threads // WARP * turns * size, "shared"
        )
        is_leader = op("eq", op("mod", THREAD, WARP), 0)

        def one_box(row_group: int, chunk: ir.Expr) -> Iterator[ir.Stmt]:
            start = times(
                times(self._warp, turns, op("mod", times(chunk, 1, row_group * chunks), turns)), size
            )

            def pair(number: ir.Expr, half: ir.Expr) -> Iterator[ir.Stmt]:
                row, col = Place(literal(row_group), half), Place(times(chunk, in_line // STEP_COLS, number))
                first = Position((rows.coordinate(row), cols.coordinate(col)), (row, col), runs=(1, 2))
                elements = Elements(context)
                values = tuple(elements.value(store.value, first.in_lane(1, lane)) for lane in (0, 1))
                line = times(half, 8, op("mod", context.grid.ids[0], 8))
                index = swizzled(element, WARP_ROWS, line, cols.coordinate(Place(number)))
                yield from (*elements.code, ir.StoreRun(array, op("add", start, index), values))

            elements = Elements(context)
            corner = Position((times(self._warp, WARP_ROWS, row_group * rows.pitch), times(chunk, in_line)))
            origin = [elements.value(index, corner) for index in reversed(store.indices)]
            args = self._map(store.array, box), self.address(array, start), *origin
            send = ir.Instruction((), ("bulk_store", len(box)), args, store.array, writes=True)
            yield from (ir.If(is_leader, (_do("await_stores", turns - 1),)), _do("sync_warp"))
            yield from repeat(
                names,
                "~j",
                in_line // STEP_COLS,
                lambda j: repeat(names, "~i", 2, functools.partial(pair, j)),
            )
            yield from (_do("publish_shared"), _do("sync_warp"), ir.If(is_leader, (*elements.code, send)))

        return tuple(
            s
            for g in range(rows.groups)
            for s in repeat(names, "~part", chunks, functools.partial(one_box, g))
        )

    # The whole kernel

    def finish(self, body: ir.Block) -> ir.Block:
        kernel, threads = self.plan.kernel, self.context.grid.threads
        # Read from one lane, the warp's number is known to be the same in all, as `wgmma` needs it to be.
        warp = ir.Instruction((self._warp,), ("first_lane",), (op("floordiv", machine.THREAD, WARP),))
        end = (_do("await_stores", 0),) if self._stores_in_bulk else ()
        if not self._rings:
            ended = expand(body, lambda stmt: (*end, stmt) if isinstance(stmt, ir.Return) else (stmt,))
            return super().finish((warp, *ended, *end))
        starts = [stmt for ring in self._rings.values() for stmt in ring.start()]
        # Shared arrays that the kernel declares are used again by the next block.
        body = (SHARED_BARRIER, *body) if any(array.space == "shared" for array in kernel.scratch) else body
        consumer = *starts, for_each_block(kernel, self.names, body), *end
        fills = producer_slice(self.plan, self._uniformity, self._fills)
        producer = with_fresh_variables((*starts, for_each_block(kernel, self.names, fills)), self.names, {})
        producer = (ir.If(op("eq", machine.THREAD, threads), producer),)
        if threads in _REGISTERS:
            few, many = _REGISTERS[threads]
            producer, consumer = (
                (_do("shed_registers", few), *producer),
                (_do("take_registers", many), *consumer),
            )
        barriers = (stmt for ring in self._rings.values() for stmt in ring.initialise(threads // WARP))
        setup = ir.If(op("eq", machine.THREAD, 0), (*barriers, _do("publish_shared"))), _do("sync_group")
        return super().finish(
            (warp, *setup, ir.If(op("ge", self._warp, threads // WARP), producer, consumer))
        )
