"""CSR times CSR where all rows are short. A thread merges the sorted rows that its own row names."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

from .conversions import Compressed, places_of
from .pattern import Pattern
from .tiling import MERGE_BLOCK, merge_ways

T = TypeVar("T", bound=float)
# Above every column.
_DONE = 2**31 - 1


@ff.func
def _column_at(indices: Array[i32], place: i32, end: i32) -> i32:
    col = indices[min(place, len(indices) - 1)]
    return col if place < end else _DONE


@ff.func
def _least(cols: Any) -> i32:
    least = _DONE
    for way in ff.unroll(range(len(cols))):
        least = min(least, cols[way])
    return least


@ff.kernel(block=MERGE_BLOCK)
def merge_rows(
    indptr: Array[i32],
    indices: Array[i32],
    data: Array[T],
    other_indptr: Array[i32],
    other_indices: Array[i32],
    other_data: Array[T],
    out_indptr: Array[i32],
    out_indices: Array[i32],
    out_data: Array[T],
    WAYS: Const[int],
    FILLS: Const[bool],
) -> None:
    """Write each row's length to `out_indptr`; or with FILLS, once those are scanned, its entries.

    Both matrices have entries, and the left at most WAYS in a row. Launch a thread for each row.
    """
    row = ff.global_id()
    places, ends, cols = ff.local(i32, WAYS), ff.local(i32, WAYS), ff.local(i32, WAYS)
    scales = ff.local(data.dtype, WAYS)
    begin, end = indptr[row], indptr[row + 1]
    for way in ff.unroll(range(WAYS)):
        entry = min(begin + way, len(indices) - 1)
        first, last = other_indptr[indices[entry]], other_indptr[indices[entry] + 1]
        places[way], ends[way], scales[way] = first, last if begin + way < end else first, data[entry]
        cols[way] = _column_at(other_indices, first, ends[way])
    written, col = out_indptr[row] if FILLS else 0, _least(cols)
    while col != _DONE:
        total = data.dtype(0)
        for way in ff.unroll(range(WAYS)):
            if cols[way] == col:
                if FILLS:
                    total += scales[way] * other_data[places[way]]
                places[way] += 1
                cols[way] = _column_at(other_indices, places[way], ends[way])
        if FILLS:
            out_indices[written], out_data[written] = col, total
        written, col = written + 1, _least(cols)
    if not FILLS:
        out_indptr[row] = written


count_merged_f32 = merge_rows.specialize(T=f32, WAYS=8, FILLS=False)
merge_rows_f32 = merge_rows.specialize(T=f32, WAYS=8, FILLS=True)


def _longest_row(pattern: Pattern) -> int:
    return int((pattern.indptr[1:] - pattern.indptr[:-1]).max())


def by_merging(a: Pattern, a_data: ff.DeviceArray, b: Pattern, b_data: ff.DeviceArray) -> Compressed | None:
    """The product, or None if the rows don't suit this method."""
    if not (a.size and b.size):
        return None
    longest = _longest_row(a)
    if (ways := merge_ways(a.rows, longest, longest if b is a else _longest_row(b))) is None:
        return None
    device, factors = a_data.device, (a.indptr, a.indices, a_data, b.indptr, b.indices, b_data)
    counts = ff.empty(a.rows + 1, i32, device)
    unused = ff.empty(1, i32, device), ff.empty(1, a_data.dtype, device)
    merge_rows(*factors, counts, *unused, ways, False, threads=a.rows)
    indptr, size = places_of(counts)
    indices, data = ff.empty(size, i32, device), ff.empty(size, a_data.dtype, device)
    merge_rows(*factors, indptr, indices, data, ways, True, threads=a.rows)
    return Pattern(indptr, indices, b.cols), data
