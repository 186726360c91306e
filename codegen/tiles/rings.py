"""Rings of buffers that a producer thread fills with Hopper's copy engine while the block empties them.

The producer runs the kernel's own loops and arithmetic on plain numbers, with nothing in them but these
copies. So it runs ahead as far as the rings allow: into the next pass of a loop, and into the next block.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...dsl import ir
from ...dsl.analysis.uniformity import Uniformity
from ...dsl.analysis.usage import EXITS, LOOPS
from ...dsl.build import Names, literal, op, product
from ...dsl.tiles.engine import Buffer
from ...dsl.tiles.grid import THREAD, ZERO
from ...dsl.tiles.plan import Plan
from ...dsl.tiles.staging import next_stage
from ...dsl.traverse import expand, map_blocks, operands, substitute_block, targets
from ..legalize.machine import GROUP_X, GROUPS_X
from .ampere import WARP

_BARRIER_BYTES = 8


@dataclass(frozen=True)
class Ring:
    """The operands of one site. Each stage has a barrier for when it is full, and one for when free."""

    buffers: list[Buffer]
    stages: int
    barriers: ir.Expr
    stage: ir.Var
    phase: ir.Var

    def full(self, stage: ir.Expr) -> ir.Expr:
        return op("add", self.barriers, op("mul", stage, _BARRIER_BYTES))

    def free(self, stage: ir.Expr) -> ir.Expr:
        return self.full(op("add", stage, self.stages))

    def initialise(self, warps: int) -> ir.Block:
        return tuple(
            ir.Instruction((), ("init_barrier",), (barrier(literal(stage)), literal(arrivals)))
            for barrier, arrivals in ((self.full, 1), (self.free, warps))
            for stage in range(self.stages)
        )

    def start(self) -> ir.Block:
        return ir.Assign(self.stage, ZERO), ir.Assign(self.phase, ZERO)

    def advance(self) -> ir.Block:
        wraps = op("select", op("eq", self.stage, 0), literal(1), 0)
        return ir.Assign(self.stage, next_stage(self.stage, self.stages)), ir.Assign(
            self.phase, op("bitxor", self.phase, wraps)
        )

    def await_full(self) -> ir.Stmt:
        return ir.Instruction((), ("await_barrier",), (self.full(self.stage), self.phase))

    def release(self, stage: ir.Expr) -> ir.Stmt:
        return ir.If(
            op("eq", op("mod", THREAD, WARP), 0), (ir.Instruction((), ("arrive",), (self.free(stage),)),)
        )

    def claim(self) -> ir.Block:
        """The producer waits for a stage to be free, and says how many bytes will fill it."""
        size = sum(buffer.size * buffer.element.size for buffer in self.buffers)
        return (
            ir.Instruction((), ("await_barrier",), (self.free(self.stage), op("bitxor", self.phase, 1))),
            ir.Instruction((), ("expect_bytes",), (self.full(self.stage), literal(size))),
        )


def producer_slice(plan: Plan, uniformity: Uniformity, at_site: Mapping[int, ir.Block]) -> ir.Block:
    """What one thread can work out alone of the kernel's body, with these statements before their sites."""

    def sliced(block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            result += at_site.get(id(stmt), ())
            is_plain = isinstance(stmt, (ir.Assign, ir.If, *LOOPS, *EXITS)) and not plan.shapes.is_unit(stmt)
            if (
                is_plain
                and not uniformity.control(stmt)
                and not uniformity.of(*operands(stmt), *targets(stmt))
            ):
                result.append(map_blocks(stmt, sliced))
        return tuple(result)

    return sliced(plan.kernel.body)


def for_each_block(kernel: ir.Kernel, names: Names, body: ir.Block) -> ir.Stmt:
    """A group's share of the launch's blocks, one after another. The body returns from no loop."""
    extents = [ir.Query("grid_size", axis) for axis in range(kernel.grid_rank)]
    unit, setup = names.var("~block"), list[ir.Stmt]()
    queries: dict[ir.Expr, ir.Expr] = {}
    for axis, extent in enumerate(extents):
        position = op("quot", unit, product(extents[axis + 1 :]))
        setup.append(ir.Assign(own := names.var("~block"), op("rem", position, extent) if axis else position))
        queries[ir.Query("block_id", axis)] = own
        if axis < len(kernel.block):
            queries[ir.Query("global_id", axis)] = op(
                "add", op("mul", own, kernel.block[axis]), ir.Query("thread_id", axis)
            )
    body = expand(
        substitute_block(body, queries), lambda s: (ir.Continue(),) if isinstance(s, ir.Return) else (s,)
    )
    return ir.For(unit, GROUP_X, product(extents), GROUPS_X, (*setup, *body))
