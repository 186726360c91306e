"""Letting the whole block reach subgroup operations that only some of its subgroups run.

Without subgroups those operations need barriers. So the branches and loops around them become flags:
every thread goes everywhere, and does the work only while its flag is set.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from ...dsl import ir
from ...dsl.analysis.uniformity import Level, Uniformity
from ...dsl.analysis.usage import LOOPS, exits_of
from ...dsl.build import FALSE, TRUE, Names, all_of, cast, literal, negate, op
from ...dsl.inlining import remove_returns, zeroed
from ...dsl.traverse import blocks, contains, map_blocks, map_operands, operands, statements
from ...dsl.types import BOOL, I32
from ..library.instantiate import Library
from .loops import as_counted

_TOGETHER = (ir.Collective, ir.Barrier)


def predicate_subgroups(kernel: ir.Kernel) -> ir.Kernel:
    if not _has_divergent_collective(kernel.body, Uniformity(kernel)):
        return kernel
    kernel = replace(kernel, body=remove_returns(kernel.body, Names.of_kernel(kernel)))
    predicator = _Predicator(kernel)
    body = predicator.uniform(kernel.body)
    return predicator.library.adopt(replace(kernel, body=(*zeroed(body), *body)))


def _has_divergent_collective(block: ir.Block, uniformity: Uniformity) -> bool:
    return any(isinstance(s, _TOGETHER) and uniformity.control(s) > Level.BLOCK for s in statements(block))


@dataclass(frozen=True)
class _Flags:
    """Whether a thread runs on: in its branch, in this pass of its loop, and in the loop at all."""

    branch: ir.Expr = TRUE
    in_pass: ir.Var | None = None
    in_loop: ir.Var | None = None

    @property
    def active(self) -> ir.Expr:
        return all_of(flag for flag in (self.branch, self.in_pass) if flag not in (None, TRUE) and flag)


class _Predicator:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._uniformity, self.library = Uniformity(kernel), Library(kernel)
        self._names = self.library.names

    def uniform(self, block: ir.Block) -> ir.Block:
        """A block that all threads enter and leave together."""
        result: list[ir.Stmt] = []
        for stmt in block:
            if not _has_divergent_collective((stmt,), self._uniformity):
                result.append(stmt)
            elif stmt.BLOCKS and not any(self._uniformity.control(s) for b in blocks(stmt) for s in b):
                result.append(map_blocks(stmt, self.uniform))
            else:
                result += self._masked((stmt,), _Flags())
        return tuple(result)

    def _masked(self, block: ir.Block, flags: _Flags) -> ir.Block:
        result: list[ir.Stmt] = []
        for is_plain, group in itertools.groupby(block, _is_plain):
            if is_plain:
                result.append(ir.If(flags.active, tuple(group)))
            else:
                result += (new for stmt in group for new in self._statement(stmt, flags))
        return tuple(result)

    def _statement(self, stmt: ir.Stmt, flags: _Flags) -> ir.Block:
        if isinstance(stmt, ir.Break | ir.Continue):
            ended = (flags.in_pass, flags.in_loop) if isinstance(stmt, ir.Break) else (flags.in_pass,)
            return (ir.If(flags.active, tuple(ir.Assign(flag, FALSE) for flag in ended if flag)),)
        if isinstance(stmt, ir.If):
            taken, other = self._names.var("~taken", BOOL), self._names.var("~not_taken", BOOL)
            return (
                ir.Assign(taken, op("and", flags.active, stmt.condition), span=stmt.span),
                ir.Assign(other, op("and", flags.active, negate(taken))),
                *self._masked(stmt.then, replace(flags, branch=taken)),
                *self._masked(stmt.otherwise, replace(flags, branch=other)),
            )
        if isinstance(stmt, LOOPS):
            return self._loop(stmt, flags)
        if not isinstance(stmt, ir.Collective):
            return (stmt,)
        inputs = {arg: self._names.var("~operand", arg.type) for arg in operands(stmt)}
        outputs = tuple(self._names.var("~result", var.type) for var in stmt.results)
        return (
            ir.If(flags.active, tuple(ir.Assign(var, arg) for arg, var in inputs.items())),
            replace(map_operands(stmt, inputs.__getitem__), results=outputs),
            ir.If(flags.active, tuple(map(ir.Assign, stmt.results, outputs))),
        )

    def _loop(self, loop: ir.For | ir.While, flags: _Flags) -> ir.Block:
        setup: ir.Block = ()
        if isinstance(loop, ir.For):
            setup, counted = as_counted(loop, self.library, self._names)
            made = counted.var
            setup += (ir.Assign(made, literal(0, made.type)),)
            body = (counted.body[0], ir.Assign(made, op("add", made, 1)), *counted.body[1:])
            loop = ir.While(op("lt", made, counted.stop), body, span=loop.span)
        in_loop, in_pass = self._names.var("~in_loop", BOOL), self._names.var("~in_pass", BOOL)
        anyone = self._names.var("~anyone", I32)
        body = (
            ir.Assign(in_loop, op("and", in_loop, loop.condition), span=loop.span),
            ir.Collective((anyone,), "block", "max", (cast(in_loop, I32),), span=loop.span),
            ir.If(op("eq", anyone, 0), (ir.Break(),)),
            ir.Assign(in_pass, in_loop),
            *self._masked(loop.body, _Flags(TRUE, in_pass, in_loop)),
        )
        return ir.If(flags.active, setup), ir.Assign(in_loop, flags.active), ir.While(TRUE, body)


def _is_plain(stmt: ir.Stmt) -> bool:
    return not contains((stmt,), *_TOGETHER) and not exits_of((stmt,))
