"""CSR times a dense matrix. A thread sums a few columns of one row.

So that no thread has a long row to itself, the entries are cut into equal chunks, and a first kernel sums
those chunks that lie within one row.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, u32

from ..tokens.runs import load_run, run_for, store_run
from .pattern import Pattern
from .tiling import DENSE_BLOCK, DENSE_LOADS, chunk_length

T = TypeVar("T", bound=float)


@ff.func
def _zeros(x: Array[T], RUN: Const[int]) -> Any:
    zeros: Any = ()
    for _ in ff.unroll(range(RUN)):
        zeros = (*zeros, x.dtype(0))
    return zeros


@ff.func
def _load_terms(x: Array[T], col: i32, first: i32, end: i32, indices: Any, data: Any, RUN: Const[int]) -> Any:
    """Loads past the end repeat the last entry, so that with no branch they are all in flight at once."""
    terms: Any = ()
    for k in ff.unroll(range(DENSE_LOADS)):
        entry = min(first + k, end - 1)
        row, value = (entry, x.dtype(1)) if data is None else (indices[entry], data[entry])
        terms = (*terms, (value, load_run(x, (row,), col, RUN)))
    return terms


@ff.func
def _add_term(sums: Any, value: Any, run: Any, counts: bool) -> Any:
    added: Any = ()
    for k in ff.unroll(range(len(sums))):
        added = (*added, sums[k] + value * run[k] if counts else sums[k])
    return added


@ff.func
def _add_rows(sums: Any, x: Array[T], col: i32, begin: i32, end: i32, indices: Any, data: Any) -> Any:
    """Add the rows of `x` that these entries name, times their values; or with None, these very rows."""
    for first in range(begin, end, DENSE_LOADS):
        terms = _load_terms(x, col, first, end, indices, data, len(sums))
        for k in ff.unroll(range(DENSE_LOADS)):
            sums = _add_term(sums, terms[k][0], terms[k][1], first + k < end)
    return sums


@ff.kernel(block=DENSE_BLOCK)
def multiply_chunks(
    indices: Array[i32],
    data: Array[T],
    heads: Array[u32],
    x: Array[T],
    parts: Array[T],
    chunk: i32,
    RUN: Const[int],
) -> None:
    """The sum of each `chunk` entries among which no row starts, but for the first.

    `chunk` is a multiple of 32. Launch `(entries // chunk, columns // RUN)` threads.
    """
    number, col = ff.global_id(0), ff.global_id(1) * RUN
    first = number * chunk
    starts = heads[first >> 5] >> 1
    for word in range((first >> 5) + 1, (first + chunk) >> 5):
        starts |= heads[word]
    if starts == 0:
        store_run(
            parts, (number,), col, _add_rows(_zeros(x, RUN), x, col, first, first + chunk, indices, data)
        )


@ff.kernel(block=DENSE_BLOCK)
def multiply_rows(
    indptr: Array[i32],
    indices: Array[i32],
    data: Array[T],
    x: Array[T],
    parts: Array[T],
    out: Array[T],
    chunk: i32,
    RUN: Const[int],
) -> None:
    """Follows `multiply_chunks`. Launch `(rows, columns // RUN)` threads."""
    row, col = ff.global_id(0), ff.global_id(1) * RUN
    begin, end = indptr[row], indptr[row + 1]
    sums = _zeros(x, RUN)
    if end - begin >= chunk:
        low, high = (begin + chunk - 1) // chunk, end // chunk
        sums = _add_rows(sums, x, col, begin, low * chunk, indices, data)
        sums = _add_rows(sums, parts, col, low, high, None, None)
        begin = high * chunk
    store_run(out, (row,), col, _add_rows(sums, x, col, begin, end, indices, data))


multiply_chunks_f32 = multiply_chunks.specialize(T=f32, RUN=1)
multiply_rows_f32 = multiply_rows.specialize(T=f32, RUN=1)


def multiply_dense(pattern: Pattern, data: ff.DeviceArray, x: ff.DeviceArray, out: ff.DeviceArray) -> None:
    columns = x.shape[1]
    x = x if x.strides[1] == x.itemsize else x.copy()
    run, chunk = run_for(columns, x.dtype), chunk_length(min(pattern.size, pattern.cols), columns)
    chunks, across = pattern.size // chunk if pattern.cols >= chunk else 0, columns // run
    parts = ff.empty((chunks, columns), x.dtype, x.device)
    multiply_chunks(pattern.indices, data, pattern.heads, x, parts, chunk, run, threads=(chunks, across))
    multiply_rows(
        pattern.indptr, pattern.indices, data, x, parts, out, chunk, run, threads=(len(out), across)
    )
