"""ILU(0) and IC(0). Both overwrite a copy of the values row by row, and then copy the triangles out.

A row takes a step for each entry before its diagonal. A step pairs up the entries of two rows that share a
column, by looking those of the shorter up in the longer.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

from ..arguments import real
from ..linalg.checks import LinAlgError
from .conversions import places_of
from .formats import as_csr, csr_array
from .levels import PASSES, THREADS, Span, check_square, spans_of
from .pattern import Pattern, lower_bound, row_of
from .schedules import Schedule

__all__ = ["ic0", "ilu0"]

T = TypeVar("T", bound=float)
# The elements of `status`: the first row with a bad pivot, and whether a long row has steps left.
_BAD_ROW, _UNFINISHED = 0, 1
# An allowance for a step's own loops.
_STEP_PASSES = 16


@ff.func
def _pair_up(
    indices: Any, values: Any, own: Any, other: Any, factor: Any, lane: i32, lanes: i32, CHOLESKY: Const[bool]
) -> Any:
    """Where two ranges meet: their dot product for Cholesky, and `own -= factor * other` for LU."""
    is_own_shorter = own[1] - own[0] <= other[1] - other[0]
    few, many = (own, other) if is_own_shorter else (other, own)
    total, found = values.dtype(0), many[0]
    for entry in range(few[0] + lane, few[1], lanes):
        found = lower_bound(indices, found, many[1], indices[entry])
        if found < many[1] and indices[found] == indices[entry]:
            if CHOLESKY:
                total += values[entry] * values[found]
            else:
                values[entry if is_own_shorter else found] -= (
                    factor * values[found if is_own_shorter else entry]
                )
    return total


@ff.func
def _step(matrix: Any, span: Span, entry: i32, lane: i32, LANES: Const[int], CHOLESKY: Const[bool]) -> i32:
    """Finish one entry of L, with one thread or a block. It gives a bound on the loop passes taken."""
    indptr, indices, spans, values = matrix
    above = spans[indices[entry]]
    pivot = values[above.diagonal]
    if CHOLESKY:
        own, other = (span.begin, entry), (above.begin, above.end)
        known = _pair_up(indices, values, own, other, 0.0, lane, LANES, True)
        if LANES > 1:
            known = ff.block_sum(known)
        if lane == 0:
            values[entry] = (values[entry] - known) / pivot
        if LANES > 1:
            ff.barrier()
    else:
        own, other = (entry + 1, indptr[span.row + 1]), (above.diagonal + 1, indptr[above.row + 1])
        factor = values[entry] / pivot
        _pair_up(indices, values, own, other, factor, lane, LANES, False)
        if LANES > 1:
            ff.barrier()
        if lane == 0:
            values[entry] = factor
    few, many = min(own[1] - own[0], other[1] - other[0]), max(own[1] - own[0], other[1] - other[0])
    return _STEP_PASSES + (few + LANES - 1) // LANES * (34 - ff.clz(many))


@ff.func
def _finish_row(
    matrix: Any,
    data: Any,
    status: Any,
    span: Span,
    shift: Any,
    lane: i32,
    LANES: Const[int],
    CHOLESKY: Const[bool],
) -> None:
    """Settle the row's pivot. A bad one is reported and becomes 1, so that later rows can run on."""
    indptr, _, _, values = matrix
    measure = values.dtype(0)
    for entry in range(span.begin + lane, span.end if CHOLESKY else indptr[span.row + 1], LANES):
        measure = measure + values[entry] * values[entry] if CHOLESKY else max(measure, abs(data[entry]))
    if LANES > 1:
        measure = ff.block_sum(measure) if CHOLESKY else ff.block_max(measure)
    if lane == 0:
        pivot = values[span.diagonal]
        if CHOLESKY:
            pivot = pivot + shift - measure
        elif shift > 0 and abs(pivot) <= measure * (2.0**-23 if values.dtype is f32 else 2.0**-52):
            pivot = shift
        if not (ff.isfinite(pivot) and (pivot > 0 if CHOLESKY else pivot != 0)):
            ff.atomic_min(status, _BAD_ROW, span.row)
            pivot = 1.0
        values[span.diagonal] = ff.sqrt(pivot) if CHOLESKY else pivot


@ff.kernel(block="BLOCK")
def factor_short_rows(
    indptr: Array[i32],
    indices: Array[i32],
    data: Array[T],
    spans: Array[Span],
    tasks: Array[Span],
    starts: Array[i32],
    values: Array[T],
    status: Array[i32],
    shift: T,
    first: i32,
    last: i32,
    CHOLESKY: Const[bool],
    BLOCK: Const[int],
) -> None:
    """The short rows of levels `first` up to `last`. Launch one block, or for one level any number."""
    matrix, thread = (indptr, indices, spans, values), ff.block_id() * BLOCK + ff.thread_id()
    for level in range(first, last):
        for place in range(starts[2 * level] + thread, starts[2 * level + 1], ff.grid_size() * BLOCK):
            span = tasks[place]
            for entry in range(span.begin, span.end):
                _step(matrix, span, entry, 0, 1, CHOLESKY)
            _finish_row(matrix, data, status, span, shift, 0, 1, CHOLESKY)
        ff.barrier()


@ff.kernel(block=THREADS)
def factor_long_rows(
    indptr: Array[i32],
    indices: Array[i32],
    data: Array[T],
    spans: Array[Span],
    tasks: Array[Span],
    steps_done: Array[i32],
    values: Array[T],
    status: Array[i32],
    shift: T,
    first: i32,
    CHOLESKY: Const[bool],
) -> None:
    """Some more steps of each task from `first` on. Launch a block for each, until none is unfinished."""
    matrix, span, lane = (indptr, indices, spans, values), tasks[first + ff.block_id()], ff.thread_id()
    entry, passes = span.begin + ff.block_broadcast(steps_done[span.row] if lane == 0 else 0), 0
    while entry < span.end and passes < PASSES:
        passes += _step(matrix, span, entry, lane, THREADS, CHOLESKY)
        entry += 1
    # The pivot is one more step.
    if entry == span.end:
        _finish_row(matrix, data, status, span, shift, lane, THREADS, CHOLESKY)
        entry += 1
    if lane == 0:
        steps_done[span.row] = entry - span.begin
        ff.atomic_max(status, _UNFINISHED, i32(entry < span.end))


@ff.kernel
def count_triangle(
    indptr: Array[i32], spans: Array[Span], counts: Array[i32], lower: bool, diagonal: bool
) -> None:
    """Each row's entries in a triangle, with or without the diagonal. Launch a thread for each row."""
    row = ff.global_id()
    middle = spans[row].diagonal
    counts[row] = (middle - indptr[row] if lower else indptr[row + 1] - middle - 1) + i32(diagonal)


@ff.kernel
def copy_triangle(
    indptr: Array[i32],
    indices: Array[i32],
    values: Array[T],
    out_indptr: Array[i32],
    out_indices: Array[i32],
    out: Array[T],
    lower: bool,
) -> None:
    """Copy as many of each row's first, or else last, entries as `out_indptr` says. A thread for each."""
    entry = ff.global_id()
    edge = row_of(out_indptr, entry) + i32(not lower)
    source = entry - out_indptr[edge] + indptr[edge]
    out_indices[entry], out[entry] = indices[source], values[source]


ilu0_short_rows_f32 = factor_short_rows.specialize(T=f32, CHOLESKY=False, BLOCK=THREADS)
ic0_short_rows_f32 = factor_short_rows.specialize(T=f32, CHOLESKY=True, BLOCK=THREADS)
ilu0_long_rows_f32 = factor_long_rows.specialize(T=f32, CHOLESKY=False)
ic0_long_rows_f32 = factor_long_rows.specialize(T=f32, CHOLESKY=True)
copy_triangle_f32 = copy_triangle.specialize(T=f32)


def ilu0(a: Any, diagonal_shift: float = 0.0) -> tuple[csr_array, csr_array]:
    """`(L, U)` on the pattern of `a`, where `(I + L) @ U` equals `a`. `L` is strictly lower.

    A positive shift replaces each pivot that is no more than epsilon times its row's largest magnitude.
    """
    factored = _factor("ilu0", a, diagonal_shift, False)
    return _triangle(*factored, lower=True, diagonal=False), _triangle(*factored, lower=False, diagonal=True)


def ic0(a: Any, diagonal_shift: float = 0.0) -> csr_array:
    """`L` on the lower pattern of `a`, where `L @ L.T` equals `a + diagonal_shift * I`.

    Entries above the diagonal are ignored.
    """
    return _triangle(*_factor("ic0", a, diagonal_shift, True), lower=True, diagonal=True)


def _factor(op: str, a: Any, shift: Any, cholesky: bool) -> tuple[Pattern, ff.DeviceArray, ff.DeviceArray]:
    """The pattern, its lower spans, and both factors' values. This waits."""
    rows, shift = check_square(op, a), real(op, "diagonal_shift", shift)
    if not 0 <= shift < math.inf:
        raise ValueError(f"{op}: 'diagonal_shift' must be finite and at least 0, not {shift}")
    a = as_csr(op, "a", a)
    spans, missing = spans_of(a._pattern, True)
    if (row := missing.item()) < rows:
        raise LinAlgError(f"{op}: row {row} of 'a' has no diagonal entry")
    values, status = a.data.copy(), ff.asarray([rows, 0], device=a.device)
    if rows:
        _run_levels(a, spans, values, status, shift, cholesky)
    if (row := status[_BAD_ROW].item()) < rows:
        fault = "not positive" if cholesky else "zero"
        raise LinAlgError(f"{op}: the pivot of row {row} is {fault} or not finite; try a 'diagonal_shift'")
    return a._pattern, spans, values


def _run_levels(
    a: csr_array,
    spans: ff.DeviceArray,
    values: ff.DeviceArray,
    status: ff.DeviceArray,
    shift: float,
    cholesky: bool,
) -> None:
    schedule = Schedule(a._pattern, True, whole_rows=not cholesky)
    (short, long), search = schedule.longest, int(schedule.longest.max()).bit_length() + 2
    ends, steps_done = np.cumsum(schedule.counts.sum(axis=0)), ff.zeros(len(spans), i32, a.device)
    common, written = (a.indptr, a.indices, a.data, spans, schedule.tasks), (values, status, shift)
    # A level with a long row is never merged with others.
    for first, last, threads, blocks, long_rows in schedule.launches(
        2 + short * (3 + (short + 1) // 2 * search), PASSES
    ):
        factor_short_rows(*common, schedule.starts, *written, first, last, cholesky, threads, blocks=blocks)
        steps = int(long[first])
        is_one_launch = steps * (_STEP_PASSES + -(-steps // THREADS) * search) <= PASSES
        # Each launch takes a step at least.
        for _ in range(steps):
            start = int(ends[first]) - long_rows
            factor_long_rows(*common, steps_done, *written, start, cholesky, blocks=long_rows)
            if is_one_launch or not status[_UNFINISHED].item():
                break
            status[_UNFINISHED] = 0


def _triangle(
    pattern: Pattern, spans: ff.DeviceArray, values: ff.DeviceArray, lower: bool, diagonal: bool
) -> csr_array:
    counts = ff.empty(pattern.rows + 1, i32, values.device)
    count_triangle(pattern.indptr, spans, counts, lower, diagonal, threads=pattern.rows)
    indptr, size = places_of(counts)
    indices, data = ff.empty(size, i32, values.device), ff.empty(size, values.dtype, values.device)
    copy_triangle(pattern.indptr, pattern.indices, values, indptr, indices, data, lower, threads=size)
    return csr_array._of(Pattern(indptr, indices, pattern.cols), data)
