"""Executes a kernel for one batch of threads, in lockstep.

A value is a NumPy scalar if all threads agree on it, and otherwise an array with an entry for each.
Control flow narrows a mask of running threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...dsl import ir, ops
from .batch import Batch
from .memory import Fault, Mask, Memory, of_thread, source_line

_REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# An odd pattern, so that reading shared memory before writing it shows in results.
_UNWRITTEN_BYTE = 0x7B
NOBODY = np.zeros(0, np.bool_)


def narrow(mask: Mask, condition: Any) -> Mask:
    """The running threads for which `condition` holds."""
    if not condition.ndim:
        return mask if condition else NOBODY
    chosen = condition if mask is None else condition & mask
    running = np.count_nonzero(chosen)
    return NOBODY if not running else None if running == len(chosen) else chosen


def join(a: Mask, b: Mask) -> Mask:
    if a is NOBODY or b is NOBODY:
        return b if a is NOBODY else a
    return None if a is None or b is None else narrow(None, a | b)


@dataclass
class _Loop:
    broke: Mask = field(default_factory=lambda: NOBODY)
    continued: Mask = field(default_factory=lambda: NOBODY)


@dataclass
class _Frame:
    variables: dict[str, Any]
    loops: list[_Loop] = field(default_factory=list)


class Machine:
    """`fail` is told of each `ff.fail` that a thread reaches. `debug` turns `assert` and `print` on."""

    def __init__(
        self,
        kernel: ir.Kernel,
        batch: Batch,
        arguments: Mapping[str, Memory],
        fail: Callable[[ir.Fail], None],
        debug: bool = False,
    ) -> None:
        self.kernel, self.batch, self._fail, self._debug = kernel, batch, fail, debug
        self.memory = {**arguments, **{array.name: self._allocate(array) for array in kernel.scratch}}
        self.span = kernel.span
        self._functions = {function.name: function for function in kernel.functions}
        self._frame = _Frame({})

    def run(self, scalars: Mapping[str, Any]) -> None:
        self._frame = _Frame(dict(scalars))
        try:
            with np.errstate(all="ignore"):
                self._block(self.kernel.body, None)
        except Fault as fault:
            where = f"{self.kernel.name}, {self.span}, {self.batch.describe(fault.thread)}"
            raise fault.error(f"{fault.message} (in {where}){source_line(self.span)}") from None

    def _allocate(self, array: ir.ArrayDecl) -> Memory:
        shape = tuple(extent or 0 for extent in array.shape)
        owners = self.batch.block_of if array.space == "shared" else np.arange(self.batch.count)
        data = np.full(array.static_bytes * (owners[-1] + 1), _UNWRITTEN_BYTE, np.uint8).view(
            array.element.dtype
        )
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Memory(array, data, owners * math.prod(shape), shape, strides)

    def evaluate(self, expr: ir.Expr, mask: Mask) -> Any:
        match expr:
            case ir.Var():
                return self._frame.variables[expr.name]
            case ir.Literal():
                return expr.type.dtype.type(expr.value)
            case ir.Op() if expr.op in ops.LAZY:
                return self._lazy(expr, mask)
            case ir.Op():
                return self.operate(expr, [self.evaluate(arg, mask) for arg in expr.args], mask)
            case ir.Load():
                return self.load(self.memory[expr.array], self._address(expr.array, expr.args, mask), mask)
            case ir.Call():
                return self._call(expr.function, [self.evaluate(arg, mask) for arg in expr.args], mask)[0]
            case ir.Query():
                return self.batch.query(expr.what, expr.axis)
        assert isinstance(expr, ir.Dimension)
        array = self.memory[expr.array]
        if expr.what == "offset":
            return np.int32(array.start)
        return np.int32((array.shape if expr.what == "extent" else array.strides)[expr.axis])

    def operate(self, node: ir.Op, operands: list[Any], mask: Mask) -> Any:
        return ops.evaluate(node.op, operands, node.type)

    def load(self, array: Memory, address: Any, mask: Mask) -> Any:
        return array.load(address)

    def store(self, array: Memory, address: Any, values: Any, mask: Mask) -> None:
        array.store(address, values, mask)

    def atomic(self, array: Memory, op: str, address: Any, args: Sequence[Any], mask: Mask) -> Any:
        return array.atomic(op, address, args, self.running(mask), self.batch.count)

    def barrier(self, stmt: ir.Barrier, mask: Mask) -> None:
        """Threads in lockstep need not wait."""

    def running(self, mask: Mask) -> Any:
        return np.arange(self.batch.count) if mask is None else np.flatnonzero(mask)

    def _lazy(self, node: ir.Op, mask: Mask) -> Any:
        first = self.evaluate(node.args[0], mask)

        def where(condition: Any, operand: ir.Expr) -> Any:
            chosen = narrow(mask, condition)
            return operand.type.dtype.type(0) if chosen is NOBODY else self.evaluate(operand, chosen)

        if node.op == "select":
            return np.where(first, where(first, node.args[1]), where(~first, node.args[2]))[()]
        return first & where(first, node.args[1]) if node.op == "and" else first | where(~first, node.args[1])

    def _address(self, name: str, indices: Sequence[ir.Expr], mask: Mask, count: int = 1) -> Any:
        values, array = [self.evaluate(index, mask) for index in indices], self.memory[name]
        return array.flat_address(values[0], count, mask) if self.kernel.flat else array.address(values, mask)

    def _call(self, name: str, args: Sequence[Any], mask: Mask) -> list[Any]:
        function, caller, span = self._functions[name], self._frame, self.span
        self._frame = frame = _Frame(
            {param.name: arg for param, arg in zip(function.params, args, strict=True)}
        )
        self._block(function.body, mask)
        self._frame, self.span = caller, span
        return [frame.variables[str(position)] for position in range(len(function.results))]

    def _assign(self, name: str, value: Any, mask: Mask) -> None:
        variables = self._frame.variables
        variables[name] = (
            value if mask is None or name not in variables else np.where(mask, value, variables[name])
        )

    def _block(self, block: ir.Block, mask: Mask) -> Mask:
        """Returns the threads that reach the end."""
        for stmt in block:
            if mask is NOBODY:
                break
            self.span = stmt.span if stmt.span.line else self.span
            mask = self._control(stmt, mask)
        return mask

    def _control(self, stmt: ir.Stmt, mask: Mask) -> Mask:
        match stmt:
            case ir.Assign():
                self._assign(stmt.var.name, self.evaluate(stmt.value, mask), mask)
            case ir.If():
                condition = self.evaluate(stmt.condition, mask)
                taken, others = narrow(mask, condition), narrow(mask, ~condition)
                return join(self._block(stmt.then, taken), self._block(stmt.otherwise, others))
            case ir.For():
                return self._for(stmt, mask)
            case ir.While():
                return self._loop(stmt, mask, lambda running: self.evaluate(stmt.condition, running))
            case ir.Break():
                self._frame.loops[-1].broke = join(self._frame.loops[-1].broke, mask)
                return NOBODY
            case ir.Continue():
                self._frame.loops[-1].continued = join(self._frame.loops[-1].continued, mask)
                return NOBODY
            case ir.Return():
                for position, value in enumerate([self.evaluate(value, mask) for value in stmt.values]):
                    self._assign(str(position), value, mask)
                return NOBODY
            case ir.Debug():
                return self._block(stmt.body, mask) if self._debug else mask
            case _:
                self._effect(stmt, mask)
        return mask

    def _loop(self, stmt: ir.For | ir.While, mask: Mask, goes_on: Callable[[Mask], Any]) -> Mask:
        self._frame.loops.append(loop := _Loop())
        done: Mask = NOBODY
        while mask is not NOBODY:
            self.span = stmt.span if stmt.span.line else self.span
            condition = goes_on(mask)
            done, loop.continued = join(done, narrow(mask, ~condition)), NOBODY
            mask = self._block(stmt.body, narrow(mask, condition))
            mask = join(mask, loop.continued)
        self._frame.loops.pop()
        return join(done, loop.broke)

    def _for(self, stmt: ir.For, mask: Mask) -> Mask:
        start, stop, step = (self.evaluate(bound, mask) for bound in (stmt.start, stmt.stop, stmt.step))
        # Counting passes in unsigned arithmetic is exact however near the bounds are to the type's limits.
        first, last, stride = (bound.astype(stmt.var.type.unsigned.dtype) for bound in (start, stop, step))
        distance = np.where(step > 0, last - first, first - last)
        has_passes = np.where(step > 0, start < stop, (step < 0) & (start > stop))
        passes = np.where(has_passes, (distance - 1) // np.where(step > 0, stride, -stride) + 1, 0)[()]
        made = -1

        def advance(running: Mask) -> Any:
            nonlocal made
            made += 1
            self._frame.variables[stmt.var.name] = (first + stride * made).astype(start.dtype)
            return passes > made

        return self._loop(stmt, mask, advance)

    def _effect(self, stmt: ir.Stmt, mask: Mask) -> None:
        match stmt:
            case ir.Store():
                value = self.evaluate(stmt.value, mask)
                self.store(
                    self.memory[stmt.array], self._address(stmt.array, stmt.indices, mask), value, mask
                )
            case ir.LoadRun():
                address = self._address(stmt.array, (stmt.index,), mask, len(stmt.results))
                for offset, var in enumerate(stmt.results):
                    self._assign(var.name, self.load(self.memory[stmt.array], address + offset, mask), mask)
            case ir.StoreRun():
                values = [self.evaluate(value, mask) for value in stmt.values]
                address = self._address(stmt.array, (stmt.index,), mask, len(values))
                for offset, value in enumerate(values):
                    self.store(self.memory[stmt.array], address + offset, value, mask)
            case ir.Clear():
                rows = self.memory[stmt.array].data.reshape(self.batch.count, -1)
                rows[slice(None) if mask is None else mask] = 0
            case ir.Atomic():
                address = self._address(stmt.array, stmt.indices, mask)
                args = [self.evaluate(arg, mask) for arg in stmt.args]
                old = self.atomic(self.memory[stmt.array], stmt.op, address, args, mask)
                for var in stmt.results:
                    self._assign(var.name, old, mask)
            case ir.Collective():
                for var, value in zip(stmt.results, self._collective(stmt, mask), strict=True):
                    self._assign(var.name, value, mask)
            case ir.Barrier():
                self.barrier(stmt, mask)
            case ir.Fail():
                self._fail(stmt)
            case ir.Print():
                values = [self.evaluate(value, mask) for value in stmt.values]
                for thread in self.running(mask):
                    shown = [*(str(of_thread(value, thread)) for value in values), ""]
                    print("".join(piece + text for piece, text in zip(stmt.pieces, shown, strict=True)))

    def _collective(self, stmt: ir.Collective, mask: Mask) -> list[Any]:
        count = self.batch.count
        width = self.batch.block_size if stmt.scope == "block" else self.batch.subgroup_size
        values = [np.broadcast_to(self.evaluate(arg, mask), count) for arg in stmt.args]
        lane = np.arange(count) % width
        leader = np.arange(count) - lane
        if stmt.op in ("broadcast", "shuffle"):
            return [value[leader + values[-1] % width] for value in values[:-1]]
        if stmt.op == "ballot":
            values = [values[0].astype(np.uint32) << lane.astype(np.uint32)]
        if stmt.combiner is None:
            ufunc = _REDUCTIONS.get(stmt.op, np.bitwise_or)
            return [self.reduce(ufunc, values[0].reshape(-1, width), mask).repeat(width)]
        distance = 1
        while distance < width:
            reaches = lane >= distance
            earlier = [np.roll(value, distance) for value in values]
            combined = self._call(stmt.combiner, [*earlier, *values], narrow(mask, reaches))
            values = [np.where(reaches, new, old) for new, old in zip(combined, values, strict=True)]
            distance *= 2
        return values if stmt.op == "scan" else [value[leader + width - 1] for value in values]

    def reduce(self, ufunc: np.ufunc, rows: Any, mask: Mask) -> Any:
        return ufunc.reduce(rows, axis=1, dtype=rows.dtype)
