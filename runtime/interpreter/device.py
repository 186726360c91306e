"""The interpreter as a device."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...codegen.manifest import EntryPoint, Signature
from ...codegen.targets import WIDE_TYPES
from ...dsl import ir
from ...dsl.analysis.shapes import has_tiles
from ...dsl.limits import MAX_BLOCK, MAX_SHARED_BYTES
from ...dsl.passes.bounds_checks import add_bounds_checks
from ...dsl.tiles import lower_tiles
from ..array import DeviceArray
from ..checks import Grid, scalar_values
from ..device import Bytes, Device, Limits, Program
from ..errors import DeviceError, RaceError
from ..plan import Plan
from .batch import batches
from .checker import Checker, History
from .machine import Machine
from .memory import Memory


def run_kernel(
    kernel: ir.Kernel,
    arrays: Mapping[str, Memory],
    scalars: Sequence[Any],
    grid: Grid,
    fail: Callable[..., None],
    checked: bool = False,
) -> None:
    """`fail` takes each `ir.Fail` that is reached and, when checking, a thread that reached it."""
    values = {
        var.name: var.type.dtype.type(value) for var, value in zip(kernel.scalars, scalars, strict=True)
    }
    history = History(kernel, arrays, grid) if checked else None
    for batch in batches(kernel, grid):
        if history:
            Checker(kernel, batch, arrays, fail, history).run(values)
        else:
            Machine(kernel, batch, arrays, fail).run(values)


def memory_of(decl: ir.ArrayDecl, array: DeviceArray) -> Memory:
    spec = array._spec
    return Memory(
        decl, array._buffer.handle.view(spec.dtype), np.int64(spec.offset), spec.shape, spec.strides
    )


class Interpreter(Device):
    backend = "interpreter"

    def __init__(self) -> None:
        super().__init__(
            "NumPy interpreter", "cpu", Limits(MAX_BLOCK, MAX_SHARED_BYTES, sys.maxsize, WIDE_TYPES), None
        )

    def plan(self, kernel: ir.Kernel, signature: Signature, grid: Grid, checked: bool) -> Plan:
        if has_tiles(kernel):
            # Lowering flattens indices, after which only a whole array's bounds could be checked.
            kernel = lower_tiles(add_bounds_checks(kernel))
        decls = [param for param in kernel.params if isinstance(param, ir.ArrayDecl)]

        def fail(stmt: ir.Fail, *thread: str) -> None:
            where = ", ".join([f"{stmt.span.file_name}:{stmt.span.line}", *thread])
            self.record_failure(stmt.error, stmt.message, kernel.name, where)

        def run(arrays: Sequence[DeviceArray], scalars: Sequence[Any]) -> None:
            memory = {decl.name: memory_of(decl, array) for decl, array in zip(decls, arrays, strict=True)}
            values = scalar_values(kernel.name, signature.scalars, scalars)
            try:
                run_kernel(kernel, memory, values, grid, fail, checked)
            except (IndexError, OverflowError, RaceError):
                # A thread runs on after a failure, so that is the likely cause, and must not surface later.
                self.raise_failures()
                raise

        return run

    def allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def free(self, handle: Bytes) -> None:
        """NumPy frees it."""

    def upload(self, handle: Bytes, data: Bytes) -> None:
        handle[: len(data)] = data

    def download(self, handle: Bytes, offset: int, data: Bytes) -> None:
        data[:] = handle[offset : offset + len(data)]

    def clear(self, handle: Bytes, size: int) -> None:
        handle[:size] = 0

    def copy(self, target: Bytes, source: Bytes, size: int) -> None:
        target[:size] = source[:size]

    def compile(self, source: str, entry: EntryPoint) -> Program:
        raise DeviceError("the interpreter runs IR, not shader text")

    def finish(self) -> None:
        """Every launch has finished when it returns."""


def discover(problems: list[str]) -> list[Device]:
    return [Interpreter()]
