"""The threads that the interpreter runs together, and where each stands in the launch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...dsl import ir
from ...dsl.limits import MAX_SUBGROUP

_MAX_THREADS = 2**16
_MAX_SCRATCH_BYTES = 2**26


class Batch:
    """Whole blocks, from `first` on. Each thread of a kernel that does not cooperate counts as a block."""

    def __init__(self, kernel: ir.Kernel, grid: tuple[int, ...], first: int, blocks: int) -> None:
        self._kernel, self._grid = kernel, grid
        self.block_size = _block_size(kernel)
        self.subgroup_size = min(MAX_SUBGROUP, self.block_size & -self.block_size)
        self.first, self.blocks, self.count = first, blocks, blocks * self.block_size
        self.block_of, self.thread_of = np.divmod(np.arange(self.count), self.block_size)
        self.query = functools.cache(self._query)

    def _query(self, what: str, axis: int) -> Any:
        return np.asarray(self._position(what, axis)).astype(np.int32)[()]

    def _position(self, what: str, axis: int) -> Any:
        kernel = self._kernel
        match what:
            case "grid_size":
                return self._grid[axis]
            case "global_id" if kernel.cooperative:
                return self.query("block_id", axis) * kernel.block[axis] + self.query("thread_id", axis)
            case "global_id" | "block_id":
                return np.unravel_index(self.first + self.block_of, _units(kernel, self._grid))[axis]
            case "thread_id":
                return np.unravel_index(self.thread_of, kernel.block)[axis]
            case "subgroup_size":
                return self.subgroup_size
            case "subgroup_id":
                return self.thread_of // self.subgroup_size
            case "subgroup_lane":
                return self.thread_of % self.subgroup_size
        return self.thread_of

    def describe(self, thread: int) -> str:
        """A thread of this batch, as its kernel would name it."""
        return describe_thread(self._kernel, self._grid, self.first * self.block_size + thread)


def describe_thread(kernel: ir.Kernel, grid: tuple[int, ...], number: int) -> str:
    """The thread with this number in the whole launch."""

    def position(flat: int, shape: tuple[int, ...]) -> str:
        indices = tuple(map(int, np.unravel_index(flat, shape)))
        return str(indices if len(indices) > 1 else indices[0])

    block, thread = divmod(number, _block_size(kernel))
    if not kernel.cooperative:
        return f"thread {position(block, _units(kernel, grid))}"
    return f"thread {position(thread, kernel.block)} of block {position(block, grid)}"


def _block_size(kernel: ir.Kernel) -> int:
    return math.prod(kernel.block) if kernel.cooperative else 1


def _units(kernel: ir.Kernel, grid: tuple[int, ...]) -> tuple[int, ...]:
    return (*grid[:-1], -(-grid[-1] // kernel.lanes))


def batches(kernel: ir.Kernel, grid: tuple[int, ...]) -> Iterator[Batch]:
    size, total = _block_size(kernel), math.prod(_units(kernel, grid))
    scratch = sum(array.static_bytes * (size if array.space == "local" else 1) for array in kernel.scratch)
    step = max(1, min(_MAX_THREADS // size, _MAX_SCRATCH_BYTES // max(1, scratch)))
    return (Batch(kernel, grid, first, min(step, total - first)) for first in range(0, total, step))
