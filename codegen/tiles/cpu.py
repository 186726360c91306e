"""Tiles on a CPU, where one thread does a block's work with its core's vector registers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ...dsl import ir
from ...dsl.build import counted_loop
from ...dsl.tiles.engine import Buffer, Engine
from ...dsl.tiles.grid import times
from ...dsl.tiles.plan import Operand, Plan
from ...dsl.types import F32, machine_vector

_LANES = 16
# The patch of the result that stays in registers: its rows, and its vectors in each.
_PATCH = (4, 4)


class CpuEngine(Engine):
    @classmethod
    def suits(cls, plan: Plan) -> bool:
        return math.prod(plan.kernel.block) == 1

    def shape_of(self, operand: Operand) -> Buffer:
        buffer = super().shape_of(operand)
        if any(operand is b for _, b in self.plan.operands.values()):
            return replace(buffer, depth_is_inner=False, pitch=operand.span)
        return buffer

    def multiply(self, dot: ir.TileOp, buffers: list[Buffer | None]) -> ir.Block:
        (a, b), names, shape = buffers, self.names, self.plan.shapes.of(dot.var)
        assert a and b
        if dot.op != "dot" or dot.combiner or dot.var.type is not F32 or shape[1] % _LANES:
            return super().multiply(dot, buffers)
        vector, totals = machine_vector("f32", _LANES), self.context.holder(dot.var)
        height, width = math.gcd(shape[0], _PATCH[0]), math.gcd(shape[1] // _LANES, _PATCH[1])
        top, left, k = names.var("~i"), names.var("~j"), names.var("~k")
        patch = {(i, j): names.var("~total", vector) for i in range(height) for j in range(width)}

        def column(j: int) -> ir.Expr:
            return times(left, width * _LANES, j * _LANES)

        def slot(i: int, j: int) -> tuple[ir.Expr]:
            return (times(times(top, height, i), shape[1], column(j)),)

        def at_depth() -> Iterator[ir.Stmt]:
            right = [names.var("~b", vector) for _ in range(width)]
            yield from (
                ir.Assign(v, ir.Load(b.array, (b.index(b.stage, k, column(j)),), vector))
                for j, v in enumerate(right)
            )
            for i in range(height):
                row = times(top, height, i)
                index = a.index(a.stage, *((row, k) if a.depth_is_inner else (k, row)))
                yield ir.Assign(factor := names.var("~a", F32), ir.Load(a.array, (index,), F32))
                for j in range(width):
                    yield ir.Assign(
                        patch[i, j],
                        ir.Op("add", (patch[i, j], ir.Op("mul", (factor, right[j]), vector)), vector),
                    )

        body = (
            *(ir.Assign(var, ir.Load(totals, slot(*at), vector)) for at, var in patch.items()),
            counted_loop(k, a.operand.depth, at_depth()),
            *(ir.Store(totals, slot(*at), var) for at, var in patch.items()),
        )
        rows = counted_loop(top, shape[0] // height, body)
        return *self.accumulator(dot), counted_loop(left, shape[1] // (width * _LANES), (rows,))
