"""Tiles on sm_80 and later: asynchronous copies, swizzled shared memory, and `mma.sync`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...dsl import ir
from ...dsl.analysis.shapes import Shape
from ...dsl.build import literal, op
from ...dsl.limits import VECTOR_BYTES
from ...dsl.tiles.context import Abilities, Position
from ...dsl.tiles.elements import Elements
from ...dsl.tiles.engine import Buffer, Engine
from ...dsl.tiles.grid import THREAD, ZERO, Axis, Grid, Place, repeat, times
from ...dsl.tiles.plan import Operand, Plan
from ...dsl.types import BF16, F16, I8, U32, Type

WARP = 32
# A warp multiplies this many rows at once, by this many columns, over this many bytes of depth.
WARP_ROWS, STEP_COLS, STEP_BYTES = 16, 8, 32
# Swizzling permutes the vectors within lines of this many bytes, in a pattern that repeats every 8 lines.
LINE_BYTES = 128


class AsyncEngine(Engine):
    usual_stages = 3

    def __init__(self, plan: Plan, abilities: Abilities, max_stages: int) -> None:
        super().__init__(plan, abilities, max_stages)
        self._addresses: dict[str, ir.Var] = {}

    def address(self, array: str, index: ir.Expr = ZERO) -> ir.Expr:
        """An element's byte address in shared memory."""
        if array not in self._addresses:
            self._addresses[array] = self.names.var(f"{array.partition('.')[0]}_address")
        return times(index, self.context.arrays[array].element.size, self._addresses[array])

    def finish(self, body: ir.Block) -> ir.Block:
        found = (
            ir.Instruction((var,), ("shared_address",), (), name, (ZERO,))
            for name, var in self._addresses.items()
        )
        return *found, *body

    def copies_directly(self, buffer: Buffer) -> bool:
        load = self.plan.virtual.get(buffer.operand.tile)
        return (
            isinstance(load, ir.TileLoad)
            and load.other == literal(0, load.var.type)
            and self.plan.arrays[load.array].element is buffer.element
            and self.plan.run_length(load, buffer.inner_axis, buffer.run) * buffer.element.size
            == VECTOR_BYTES
        )

    def copy(self, buffer: Buffer, index: ir.Expr, elements: Elements, at: Position) -> ir.Stmt:
        load = self.plan.virtual[buffer.operand.tile]
        assert isinstance(load, ir.TileLoad)
        test, offset = elements.address(load, at)
        inside, source = self.names.var("~inside", test.type), self.names.var("~source")
        elements.code += ir.Assign(inside, test), ir.Assign(source, offset)
        # Bytes that are not read are filled with zeros.
        args = self.address(buffer.array, index), op("select", inside, literal(VECTOR_BYTES), 0)
        return ir.Instruction((), ("copy_async",), args, load.array, (op("select", inside, source, 0),))

    def commit_copies(self) -> ir.Block:
        return (ir.Instruction((), ("commit_copies",)),)

    def await_copies(self, still_pending: int | None) -> ir.Block:
        return () if still_pending is None else (ir.Instruction((), ("await_copies", still_pending)),)


class FragmentGrid(Grid):
    """The layout of the matrix units' accumulators, with the warps one below another."""

    def choose_counts(self) -> Shape:
        return self.threads // 4, 4

    @property
    def is_in_row_order(self) -> bool:
        return True

    def axis(self, axis: int, extent: int) -> Axis:
        if extent == 1:
            return Axis()
        if axis == 1:
            return Axis(extent // STEP_COLS, 2, times(self.ids[1], 2), STEP_COLS)
        pitch = self.threads // WARP * WARP_ROWS
        first = times(op("floordiv", self.ids[0], 8), WARP_ROWS, op("mod", self.ids[0], 8))
        return Axis(extent // pitch, 2, first, pitch, spacing=8)

    def slot(self, shape: Shape, places: tuple[Place, Place]) -> ir.Expr:
        rows, cols = self.axes(shape)
        row, col = (place if extent > 1 else Place() for place, extent in zip(places, shape, strict=True))
        return times(
            times(times(row.group, cols.groups, col.group), rows.width, row.lane), cols.width, col.lane
        )


def swizzled(element: Type, lines: int, line: ir.Expr, position: ir.Expr) -> ir.Expr:
    """An element's index, where all lines' first 128 bytes come before their second."""
    in_line, in_vector = LINE_BYTES // element.size, VECTOR_BYTES // element.size
    permuted = op("bitxor", op("mod", position, in_line), times(op("mod", line, 8), in_vector))
    return times(times(op("floordiv", position, in_line), lines, line), in_line, permuted)


@dataclass
class SwizzledBuffer(Buffer):
    def index(self, stage: ir.Expr, line: ir.Expr, position: ir.Expr) -> ir.Expr:
        return times(stage, self.size, swizzled(self.element, self.outer, line, position))


class MmaEngine(AsyncEngine):
    rounds_operands = True
    # The warps that multiply together.
    warps_together = 1

    @classmethod
    def suits(cls, plan: Plan) -> bool:
        threads = math.prod(plan.kernel.block)
        rows = threads // WARP * WARP_ROWS

        def is_native(dot: ir.TileOp) -> bool:
            a, b = plan.operands[id(dot)]
            elements = (U32,) if dot.op == "dot4" else (F16, BF16, I8)
            is_whole = a.depth * a.element.size % STEP_BYTES == 0 and min(a.span, b.span) > 1
            return dot.combiner is None and a.element is b.element and a.element in elements and is_whole

        return (
            bool(plan.dots)
            and threads % (WARP * cls.warps_together) == 0
            and all(map(is_native, plan.dots))
            and all(extent % rows == 0 for extent in plan.extents(0))
            and all(extent % STEP_COLS == 0 for extent in plan.extents(1))
        )

    def make_grid(self) -> Grid:
        return FragmentGrid(self.plan, self.names)

    def reads_in_place(self, dot: ir.TileOp, side: int) -> bool:
        """A held first operand is already laid out as the matrix units want it."""
        operand = self.plan.operands[id(dot)][side]
        return (
            side == 0
            and operand.tile not in self.plan.virtual
            and operand.depth_axis == 1
            and operand.element.size == 2
        )

    def shape_of(self, operand: Operand) -> Buffer:
        # Only 16-bit operands can be transposed on their way in.
        depth_is_inner = operand.depth_is_inner or operand.element.size != 2
        buffer = SwizzledBuffer(
            operand, "", operand.element, depth_is_inner, LINE_BYTES // operand.element.size, 0
        )
        buffer.size = -(-buffer.inner // buffer.pitch) * buffer.outer * buffer.pitch
        return buffer

    def packed(self, operand: Operand, pair: ir.Expr) -> ir.Expr:
        """Two neighbours of a held tile, rounded and in one word."""
        holder = self.context.holder(operand.tile)
        low, high = (
            op(f"encode_{operand.element}", ir.Load(holder, (times(pair, 2, k),), operand.tile.type))
            for k in (0, 1)
        )
        return op("bitor", low, op("shl_in_range", high, 16))

    def in_words(self, operand: Operand) -> tuple[ir.Block, str]:
        """A held first operand, as the four words that each step of depth takes."""
        count = operand.span * operand.depth // (2 * self.context.grid.threads)
        words = self.context.declare("~packed", U32, count, "local")
        return repeat(
            self.names, "~j", count, lambda k: (ir.Store(words, (k,), self.packed(operand, k)),)
        ), words

    def words_at(self, words: str, step: ir.Expr) -> list[ir.Expr]:
        return [ir.Load(words, (times(step, 4, k),), U32) for k in range(4)]

    def multiply(self, dot: ir.TileOp, buffers: list[Buffer | None]) -> ir.Block:
        names, (a, b), first = self.names, buffers, self.plan.operands[id(dot)][0]
        assert b
        rows, cols = self.context.grid.axes(self.plan.shapes.of(dot.var))
        step_depth, lane = STEP_BYTES // b.element.size, op("mod", THREAD, WARP)
        packing, words = ((), "") if a else self.in_words(first)

        def fetch(
            buffer: Buffer, count: int, span: ir.Expr, depth: ir.Expr, results: list[ir.Expr]
        ) -> ir.Stmt:
            """Each 8 lanes give the addresses of the lines of one 8 by 8 matrix, which starts at these."""
            line, position = (span, depth) if buffer.depth_is_inner else (depth, span)
            index = buffer.index(buffer.stage, op("add", line, op("mod", lane, 8)), position)
            results += (fresh := tuple(names.var("~fragment", U32) for _ in range(count)))
            form = "load_matrices", count, "plain" if buffer.depth_is_inner else "transposed"
            return ir.Instruction(fresh, form, (self.address(buffer.array, index),), buffer.array)

        def at_step(step: ir.Expr) -> Iterator[ir.Stmt]:
            odd, upper = op("mod", op("floordiv", lane, 8), 2), op("floordiv", lane, 16)
            left: list[list[ir.Expr]] = [[] for _ in range(rows.groups)]
            for group, fragment in enumerate(left):
                if a is None:
                    fragment += self.words_at(words, times(step, 1, group * first.depth // step_depth))
                    continue
                span = times(odd, 8, times(op("floordiv", THREAD, WARP), WARP_ROWS, group * rows.pitch))
                yield fetch(a, 4, span, times(upper, step_depth // 2, times(step, step_depth)), fragment)

            def at_columns(number: ir.Expr) -> Iterator[ir.Stmt]:
                right: list[ir.Expr] = []
                yield fetch(
                    b,
                    2,
                    times(number, STEP_COLS),
                    times(odd, step_depth // 2, times(step, step_depth)),
                    right,
                )
                for group, fragment in enumerate(left):
                    slot = times(number, 4, 4 * group * cols.groups)
                    form = "mma", operand_name(b.element)
                    yield ir.Instruction(
                        (), form, (*fragment, *right), self.context.holder(dot.var), (slot,), True
                    )

            yield from repeat(names, "~j", cols.groups, at_columns)

        return *packing, *self.accumulator(dot), *repeat(names, "~k", first.depth // step_depth, at_step)


def operand_name(element: Type) -> str:
    """What PTX calls it."""
    return element.name if element.is_float else "s8"
