"""Tiles on Metal's SIMD-group matrices.

Which thread holds which element of such a matrix is not specified. So products are summed in matrices, for
a whole loop where they can be, and then pass through shared memory into the tile.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ...dsl import ir
from ...dsl.analysis.shapes import Shape
from ...dsl.build import counted_loop, is_inside, literal, op
from ...dsl.tiles.context import Abilities, Position, guarded
from ...dsl.tiles.engine import Buffer, Engine
from ...dsl.tiles.grid import THREAD, times
from ...dsl.tiles.plan import Operand, Plan
from ...dsl.tiles.staging import SHARED_BARRIER
from ...dsl.types import F32, machine_vector

_SIDE, _WIDTH = 8, 32
MATRIX = machine_vector("f32", _SIDE * _SIDE)
_MOST_MATRICES = 32


class MetalEngine(Engine):
    def __init__(self, plan: Plan, abilities: Abilities, max_stages: int) -> None:
        super().__init__(plan, abilities, max_stages)
        self._sums: dict[int, dict[tuple[int, int], ir.Var]] = {}
        # For each loop, the dots that sum over all its passes.
        self._summing: dict[int, list[ir.TileOp]] = {}

    def _arrangement(self, dot: ir.TileOp) -> Shape | None:
        """The rows and columns of SIMD-groups that share out a dot, if it suits them."""
        (rows, cols), depth = self.plan.shapes.of(dot.var), self.plan.operands[id(dot)][0].depth
        groups, spare = divmod(self.context.grid.threads, _WIDTH)
        if dot.op != "dot" or dot.combiner or dot.var.type is not F32 or spare or depth % _SIDE:
            return None
        splits = [(down, groups // down) for down in range(1, groups + 1) if groups % down == 0]
        even = [
            (down, across) for down, across in splits if rows % (down * _SIDE) == cols % (across * _SIDE) == 0
        ]
        if rows * cols > _MOST_MATRICES * MATRIX.lanes * groups:
            return None
        return min(even, key=lambda split: rows // split[0] + cols // split[1], default=None)

    def fed(self, site: ir.Stmt, operands: list[Operand], loop: ir.Stmt | None) -> dict[Operand, Buffer]:
        is_dot = (
            isinstance(site, ir.TileOp) and id(site) in self.plan.operands and id(site) in self.plan.running
        )
        if (
            is_dot
            and isinstance(site, ir.TileOp)
            and loop
            and self._arrangement(site)
            and self.plan.only_accumulates(site, loop)
        ):
            self._summing.setdefault(id(loop), []).append(site)
        return {}

    def around(self, site: ir.Stmt, lowered: ir.Block) -> ir.Block:
        dots = self._summing.get(id(site), [])
        return (
            *(s for dot in dots for s in self._zeroed(dot)),
            *lowered,
            *(s for dot in dots for s in self._added(dot)),
        )

    def _matrices(self, dot: ir.TileOp) -> dict[tuple[int, int], ir.Var]:
        """A SIMD-group's share of the result."""
        if id(dot) not in self._sums:
            shape, groups = self.plan.shapes.of(dot.var), self._arrangement(dot) or (1, 1)
            rows, cols = (
                range(extent // (count * _SIDE)) for extent, count in zip(shape, groups, strict=True)
            )
            self._sums[id(dot)] = {(i, j): self.names.var("~sum", MATRIX) for i in rows for j in cols}
        return self._sums[id(dot)]

    def _start(self, dot: ir.TileOp, axis: int, number: int) -> ir.Expr:
        """The first row or column of one of a SIMD-group's matrices."""
        groups, group = self._arrangement(dot) or (1, 1), op("floordiv", THREAD, _WIDTH)
        return times(
            op("mod" if axis else "floordiv", group, groups[1]), _SIDE, number * groups[axis] * _SIDE
        )

    def _zeroed(self, dot: ir.TileOp) -> Iterator[ir.Stmt]:
        return (ir.Instruction((var,), ("zero_matrix",)) for var in self._matrices(dot).values())

    def _added(self, dot: ir.TileOp) -> Iterator[ir.Stmt]:
        """Add the sums to the tile, a band of rows at a time, to spare shared memory."""
        context, shape, matrices = self.context, self.plan.shapes.of(dot.var), self._matrices(dot)
        height = (self._arrangement(dot) or (1, 1))[0] * _SIDE
        band = context.spare(F32, height * shape[1])

        def take(top: int, at: Position) -> ir.Block:
            assert at.places
            row = op("sub", at.coordinate(0), top)
            total = op(
                "add",
                context.read(dot.var, at.places),
                ir.Load(band, (times(row, shape[1], at.coordinate(1)),), F32),
            )
            return guarded(is_inside(row, literal(height)), (context.write(dot.var, at.places, total),))

        for number, top in enumerate(range(0, shape[0], height)):
            yield SHARED_BARRIER
            for (i, j), var in matrices.items():
                index = times(self._start(dot, 0, 0), shape[1], self._start(dot, 1, j))
                if i == number:
                    yield ir.Instruction(
                        (), ("store_matrix",), (literal(shape[1]), var), band, (index,), True
                    )
            yield SHARED_BARRIER
            yield from context.each_element(shape, functools.partial(take, top))

    def multiply(self, dot: ir.TileOp, buffers: list[Buffer | None]) -> ir.Block:
        if self._arrangement(dot) is None:
            return super().multiply(dot, buffers)
        matrices, k, body = self._matrices(dot), self.names.var("~k"), list[ir.Stmt]()
        factors: list[dict[int, ir.Var]] = [{}, {}]
        for axis, buffer in enumerate(buffers):
            assert buffer
            for number in sorted({at[axis] for at in matrices}):
                span, depth = self._start(dot, axis, number), times(k, _SIDE)
                index = buffer.index(
                    buffer.stage, *((span, depth) if buffer.depth_is_inner else (depth, span))
                )
                form = "load_matrix", "plain" if buffer.depth_is_inner == (axis == 0) else "transposed"
                factors[axis][number] = var = self.names.var("~b" if axis else "~a", MATRIX)
                body.append(ir.Instruction((var,), form, (literal(buffer.pitch),), buffer.array, (index,)))
        for (i, j), var in matrices.items():
            body.append(ir.Instruction((var,), ("multiply_matrices",), (factors[0][i], factors[1][j], var)))
        loop = counted_loop(k, self.plan.operands[id(dot)][0].depth // _SIDE, body, unroll=True)
        if any(dot is other for dots in self._summing.values() for other in dots):
            return (loop,)
        return *self._zeroed(dot), loop, *self.accumulator(dot), *self._added(dot)
