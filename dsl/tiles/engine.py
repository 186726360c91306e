"""Multiplying staged operands with plain arithmetic. Engines for matrix units build on this one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from .. import ir
from ..build import Names, counted_loop, literal, op
from ..limits import VECTOR_BYTES
from ..types import BOOL, Type
from .context import Abilities, Context, Position
from .elements import Elements
from .grid import ZERO, Axis, Grid, Place, repeat, times
from .plan import Operand, Plan

# A deeper product keeps its loop.
_MAX_UNROLLED_DEPTH = 32


@dataclass
class Buffer:
    """An operand in shared memory: `outer` lines of `inner` elements, in each of `stages` copies."""

    operand: Operand
    array: str
    element: Type
    depth_is_inner: bool
    pitch: int
    # Elements in one stage.
    size: int
    # The stage that dots read.
    stage: ir.Expr = ZERO

    @property
    def inner(self) -> int:
        return self.operand.depth if self.depth_is_inner else self.operand.span

    @property
    def outer(self) -> int:
        return self.operand.span if self.depth_is_inner else self.operand.depth

    @property
    def inner_axis(self) -> int:
        return self.operand.depth_axis if self.depth_is_inner else 1 - self.operand.depth_axis

    @property
    def run(self) -> int:
        """The most neighbours in a line that can be reached at once."""
        length = math.gcd(self.inner, VECTOR_BYTES // self.element.size)
        return length if length * self.element.size >= 4 and self.element is not BOOL else 1

    def index(self, stage: ir.Expr, line: ir.Expr, position: ir.Expr) -> ir.Expr:
        return times(stage, self.size, times(line, self.pitch, position))


class Engine:
    # Whether it takes operands in their narrow types.
    rounds_operands = False
    usual_stages = 2

    def __init__(self, plan: Plan, abilities: Abilities, max_stages: int) -> None:
        self.plan, self.names, self.max_stages = plan, Names.of_kernel(plan.kernel), max_stages
        self.stages_used = 1
        self.context = Context(plan, self.make_grid(), self.names, abilities)

    @classmethod
    def suits(cls, plan: Plan) -> bool:
        return True

    def make_grid(self) -> Grid:
        return Grid(self.plan, self.names)

    def reads_in_place(self, dot: ir.TileOp, side: int) -> bool:
        """Whether an operand needs no staging."""
        return False

    def buffer(self, operand: Operand, stages: int) -> Buffer:
        buffer, self.stages_used = self.shape_of(operand), max(self.stages_used, stages)
        name = self.context.declare(
            f"{stem_of(operand)}_staged", buffer.element, stages * buffer.size, "shared"
        )
        return replace(buffer, array=name)

    def shape_of(self, operand: Operand) -> Buffer:
        """An operand's buffer, yet to be declared."""
        buffer = Buffer(operand, "", operand.tile.type, operand.depth_is_inner, 0, 0)
        # Padding puts the lines that neighbouring threads read in different banks.
        is_padded = operand.depth_is_inner and not self.context.abilities.cpu
        buffer.pitch = buffer.inner + (buffer.run if is_padded else 0)
        buffer.size = buffer.outer * buffer.pitch
        return buffer

    def copies_directly(self, buffer: Buffer) -> bool:
        """Whether `copy` can bring an operand to shared memory without holding it in registers."""
        return False

    def copy(self, buffer: Buffer, index: ir.Expr, elements: Elements, at: Position) -> ir.Stmt:
        raise NotImplementedError

    def commit_copies(self) -> ir.Block:
        """Close a group of direct copies."""
        return ()

    def await_copies(self, still_pending: int | None) -> ir.Block:
        """Wait for all but the latest groups of direct copies, if there are any; a barrier follows."""
        return ()

    def fed(self, site: ir.Stmt, operands: list[Operand], loop: ir.Stmt | None) -> dict[Operand, Buffer]:
        """Those operands of a statement that the engine brings to shared memory in a way of its own."""
        return {}

    def around(self, site: ir.Stmt, lowered: ir.Block) -> ir.Block:
        """A lowered statement, with what the operands that are `fed` need before and after it."""
        return lowered

    def alongside(self, lowered: ir.Block, work: ir.Block) -> ir.Block:
        """A lowered pass of a loop, with independent work as late in it as is free."""
        return *lowered, *work

    def store(self, store: ir.TileStore) -> ir.Block | None:
        """The engine's own way to store a tile, if it has one."""
        return None

    def finish(self, body: ir.Block) -> ir.Block:
        return body

    def accumulator(self, dot: ir.TileOp) -> ir.Block:
        """Statements that start a dot's result at its third operand."""
        if dot.args[2] == dot.var:
            return ()

        def start(at: Position) -> Iterator[ir.Stmt]:
            elements = Elements(self.context)
            value = elements.value(dot.args[2], at)
            assert at.places
            yield from (*elements.code, self.context.write(dot.var, at.places, value))

        return self.context.each_element(self.plan.shapes.of(dot.var), start)

    def multiply(self, dot: ir.TileOp, buffers: list[Buffer | None]) -> ir.Block:
        context, names = self.context, self.names
        a, b = buffers
        assert a and b
        shape, depth = self.plan.shapes.of(dot.var), a.operand.depth
        chunk = max((buffer.run for buffer in (a, b) if buffer.depth_is_inner), default=1)
        sides = [
            _Side(context, buffer, axis, chunk)
            for buffer, axis in zip((a, b), context.grid.axes(shape), strict=True)
        ]

        def update(at: Position, k: ir.Expr) -> ir.Block:
            assert at.places
            x, y = (side.value(place, k) for side, place in zip(sides, at.places, strict=True))
            return (context.write(dot.var, at.places, step(dot, context.read(dot.var, at.places), x, y)),)

        def in_chunk(first: ir.Expr) -> Iterator[ir.Stmt]:
            def at_depth(k: ir.Expr) -> Iterator[ir.Stmt]:
                for side in sides:
                    yield from () if side.buffer.depth_is_inner else side.fetch(times(first, chunk, k))
                yield from context.each_element(shape, lambda at: update(at, k))

            for side in sides:
                yield from side.fetch(times(first, chunk)) if side.buffer.depth_is_inner else ()
            yield from repeat(names, "~kk", chunk, at_depth)

        k = names.var("~k")
        loop = counted_loop(k, depth // chunk, in_chunk(k), unroll=depth <= _MAX_UNROLLED_DEPTH)
        return *self.accumulator(dot), loop


def step(dot: ir.TileOp, total: ir.Expr, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if dot.combiner is not None:
        return ir.Call(dot.combiner, (total, a, b), total.type)
    return op("dot4_i8", a, b, total) if dot.op == "dot4" else op("add", total, op("mul", a, b))


def stem_of(operand: Operand) -> str:
    return operand.tile.name.partition(".")[0].removesuffix("_tile")


class _Side:
    """The registers that one operand passes through: `chunk` steps of depth, if that is contiguous."""

    def __init__(self, context: Context, buffer: Buffer, axis: Axis, chunk: int) -> None:
        self._names, self.buffer, self._axis = context.names, buffer, axis
        self._chunk = chunk if buffer.depth_is_inner else 1
        self._array = context.declare(
            f"{stem_of(buffer.operand)}_own", buffer.element, axis.own * self._chunk, "local"
        )

    def value(self, place: Place, k: ir.Expr) -> ir.Expr:
        slot = times(self._axis.number(place), self._chunk, k if self._chunk > 1 else 0)
        return ir.Load(self._array, (slot,), self.buffer.element)

    def fetch(self, depth: ir.Expr) -> ir.Block:
        axis, buffer = self._axis, self.buffer

        def line(place: Place) -> Iterator[ir.Stmt]:
            index = buffer.index(buffer.stage, axis.coordinate(place), depth)
            return self._copy(index, self._chunk, lambda k: times(axis.number(place), self._chunk, k))

        def group(number: ir.Expr) -> Iterator[ir.Stmt]:
            index = buffer.index(buffer.stage, depth, axis.coordinate(Place(number)))
            return self._copy(index, axis.width, lambda lane: axis.number(Place(number, literal(lane))))

        if buffer.depth_is_inner:
            return axis.each(self._names, "~i", line)
        return repeat(self._names, "~i", axis.groups, group)

    def _copy(self, index: ir.Expr, count: int, slot: Callable[[int], ir.Expr]) -> Iterator[ir.Stmt]:
        buffer = self.buffer
        length = math.gcd(count, buffer.run) if not buffer.element.is_narrow else 1
        for first in range(0, count, length):
            values = tuple(self._names.var("~value", buffer.element) for _ in range(length))
            at = times(index, 1, first)
            yield (
                ir.LoadRun(values, buffer.array, at)
                if length > 1
                else ir.Assign(values[0], ir.Load(buffer.array, (at,), buffer.element))
            )
            yield from (ir.Store(self._array, (slot(first + k),), value) for k, value in enumerate(values))
