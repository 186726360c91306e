"""Triangular solves, level by level."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

from ..arguments import check_dtype
from ..linalg.checks import LinAlgError
from ..shapes.creation import arange
from .conversions import permuted, transpose
from .formats import as_csr, csc_array, operands
from .levels import PASSES, THREADS, Span, check_square
from .pattern import Pattern
from .schedules import Launch, Schedule

__all__ = ["spsolve_triangular"]

T = TypeVar("T", bound=float)
# The columns of `b` that a block takes, at most. Neighbouring threads then read neighbouring elements.
_MAX_LANES = 32
# An allowance for the loops in a block's sum.
_SUM_PASSES = 16


@ff.func
def _known_part(indices: Any, data: Any, x: Any, span: Span, col: i32, lane: i32, lanes: i32) -> Any:
    total = 0.0
    for entry in range(span.begin + lane, span.end, lanes):
        total += data[entry] * x[indices[entry], col]
    return total


@ff.func
def _divided(value: Any, data: Any, span: Span, unit_diagonal: bool) -> Any:
    if not unit_diagonal:
        pivot = data[span.diagonal]
        if pivot == 0:
            ff.fail(LinAlgError, "the triangular matrix is singular: its diagonal holds a zero")
        value /= pivot
    return value


@ff.kernel(block="BLOCK")
def solve_levels(
    indices: Array[i32],
    data: Array[T],
    tasks: Array[Span],
    starts: Array[i32],
    b: Array[T],
    x: Array[T],
    first: i32,
    last: i32,
    unit_diagonal: bool,
    LANES: Const[int],
    BLOCK: Const[int],
) -> None:
    """Solve for the rows of levels `first` up to `last`. `b` and `x` are matrices.

    Launch `(n, ceil(columns / LANES))` blocks, where `n` is 1 if there are several levels.
    """
    thread, block, blocks, first_col = ff.thread_id(), ff.block_id(0), ff.grid_size(0), ff.block_id(1) * LANES
    teams, own_col = BLOCK // LANES, first_col + thread % LANES
    for level in range(first, last):
        middle = starts[2 * level + 1]
        if own_col < x.shape[1]:
            for place in range(starts[2 * level] + block * teams + thread // LANES, middle, blocks * teams):
                span = tasks[place]
                rest = b[span.row, own_col] - _known_part(indices, data, x, span, own_col, 0, 1)
                x[span.row, own_col] = _divided(rest, data, span, unit_diagonal)
        for place in range(middle + block, starts[2 * level + 2], blocks):
            for col in range(first_col, min(first_col + LANES, x.shape[1])):
                span = tasks[place]
                known = ff.block_sum(_known_part(indices, data, x, span, col, thread, BLOCK))
                if thread == 0:
                    x[span.row, col] = _divided(b[span.row, col] - known, data, span, unit_diagonal)
        ff.barrier()


solve_levels_f32 = solve_levels.specialize(T=f32, LANES=1, BLOCK=THREADS)


class _Plan:
    """What solves with one triangle of one pattern share. It holds no values, as those may change."""

    def __init__(self, pattern: Pattern, is_csc: bool, lower: bool) -> None:
        self.order, transposed = None, None
        if is_csc:
            transposed = pattern
            pattern, self.order = transpose(pattern, arange(pattern.size, device=pattern.indptr.device))
        self.indices, self.schedule = pattern.indices, Schedule(pattern, lower, transposed=transposed)
        self._launches: dict[int, list[Launch]] = {}
        # A long row takes a block's columns one by one.
        self._max_lanes = _MAX_LANES if self.schedule.longest.max() * _MAX_LANES <= PASSES * THREADS else 1

    def solve(self, data: ff.DeviceArray, b: ff.DeviceArray, x: ff.DeviceArray, unit_diagonal: bool) -> None:
        schedule, columns = self.schedule, x.shape[1]
        lanes = min(1 << (columns - 1).bit_length(), self._max_lanes)
        if lanes not in self._launches:
            short, long = schedule.longest
            self._launches[lanes] = schedule.launches(
                short + 2, lanes * (long // THREADS + _SUM_PASSES), lanes
            )
        data = data if self.order is None else permuted(data, self.order)
        arrays, across = (self.indices, data, schedule.tasks, schedule.starts, b, x), -(-columns // lanes)
        for first, last, threads, *blocks in self._launches[lanes]:
            solve_levels(*arrays, first, last, unit_diagonal, lanes, threads, blocks=(max(blocks), across))


_plans: dict[tuple[int, bool, bool], _Plan] = {}


def _plan_for(pattern: Pattern, is_csc: bool, lower: bool) -> _Plan:
    """A plan is kept for as long as its pattern's `cuts`, which no other pattern shares."""
    key = id(pattern.cuts), is_csc, lower
    if (plan := _plans.get(key)) is None:
        plan = _plans[key] = _Plan(pattern, is_csc, lower)
        weakref.finalize(pattern.cuts, _plans.pop, key, None)
    return plan


def spsolve_triangular(
    a: Any, b: Any, lower: bool = True, unit_diagonal: bool = False, *, out: Any = None
) -> Any:
    """`x` with `a @ x == b`, for a vector or a matrix `b`. Entries in the other triangle are ignored.

    The first call for a CSR or CSC pattern finds its levels, and waits. Later ones do neither.
    """
    op = "spsolve_triangular"
    rows, is_csc, lower = check_square(op, a), isinstance(a, csc_array), bool(lower)
    a = a if is_csc else as_csr(op, "a", a)
    call = operands(op, a, b=b, out=out)
    b, data = call.arrays
    check_dtype(op, "b", b, (a.dtype,))
    if b.ndim not in (1, 2) or len(b) != rows:
        raise ValueError(f"{op}: 'b' must have shape ({rows},) or ({rows}, columns), not {b.shape}")
    x = call.output(b.shape, b.dtype, in_place=True)
    if x.size:
        plan = _plan_for(a._pattern, is_csc, lower)
        if (row := plan.schedule.missing) is not None and not unit_diagonal:
            raise LinAlgError(f"{op}: 'a' is singular: row {row} has no diagonal entry")
        plan.solve(data, *((b, x) if b.ndim == 2 else (b[:, None], x[:, None])), bool(unit_diagonal))
    return call.finish()
