"""Where the entries of a compressed matrix lie. Names are those of CSR; CSC is the CSR of the transpose."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, i32, u32

from .tiling import ROWS_PER_ENTRY, STEP


@ff.func
def item(array: Any, i: i32) -> Any:
    return array[i]


@ff.func
def lower_bound(array: Any, low: i32, high: i32, value: Any, key: Any = item) -> i32:
    """The first place from `low` whose key is not below `value`, or else `high`."""
    while low < high:
        middle = low + ((high - low) >> 1)
        if key(array, middle) < value:
            low = middle + 1
        else:
            high = middle
    return low


@ff.func
def row_of(indptr: Array[i32], entry: i32) -> i32:
    return lower_bound(indptr, 1, len(indptr) - 1, entry + 1) - 1


@ff.func
def path_position(indptr: Array[i32], row: i32) -> u32:
    """The work that comes before a row, counting both entries and rows."""
    return u32(indptr[row]) + u32(row) // ROWS_PER_ENTRY


@ff.kernel
def cut_path(indptr: Array[i32], cuts: Array[i32]) -> None:
    """The row in which each tile starts, and then the number of rows. Launch a thread for each cut."""
    tile = ff.global_id()
    after = lower_bound(indptr, 1, len(indptr), u32(tile) * STEP + 1, path_position)
    cuts[tile] = after - 1 if tile > 0 else 0


@ff.kernel
def mark_heads(indptr: Array[i32], heads: Array[u32]) -> None:
    """Set the bit of each row's first entry, in words that start as zeros. Launch a thread for each row."""
    row = ff.global_id()
    first = indptr[row]
    if first < indptr[row + 1]:
        ff.atomic_or(heads, first >> 5, u32(1) << (first & 31))


@ff.kernel
def list_rows(indptr: Array[i32], out: Array[i32]) -> None:
    """Each entry's row. Launch a thread for each entry."""
    out[ff.global_id()] = row_of(indptr, ff.global_id())


@ff.kernel
def point_at_rows(rows: Array[i32], indptr: Array[i32]) -> None:
    """The inverse of `list_rows`. Launch a thread for each element of `indptr`."""
    indptr[ff.global_id()] = lower_bound(rows, 0, len(rows), ff.global_id())


class Pattern:
    """Index arrays that are known to be sound and never change, and how products share out the entries.

    That is planned at once, so that a capture never records the making of something that outlives it.
    """

    __slots__ = ("cols", "cuts", "heads", "indices", "indptr", "rows", "size", "tiles")

    def __init__(self, indptr: ff.DeviceArray, indices: ff.DeviceArray, cols: int) -> None:
        self.indptr, self.indices = indptr, indices
        self.rows, self.cols, self.size = len(indptr) - 1, cols, len(indices)
        self.tiles = (self.size + self.rows // ROWS_PER_ENTRY) // STEP + 1
        self.cuts = ff.empty(self.tiles + 1, i32, indptr.device)
        self.heads = ff.zeros(self.size // 32 + 1, u32, indptr.device)
        cut_path(indptr, self.cuts, threads=self.tiles + 1)
        mark_heads(indptr, self.heads, threads=self.rows)

    def entry_rows(self) -> ff.DeviceArray:
        rows = ff.empty(self.size, i32, self.indptr.device)
        list_rows(self.indptr, rows, threads=self.size)
        return rows


def pointers_of(entry_rows: ff.DeviceArray, rows: int) -> ff.DeviceArray:
    """`indptr`, given the ascending row of each entry."""
    indptr = ff.empty(rows + 1, i32, entry_rows.device)
    point_at_rows(entry_rows, indptr, threads=rows + 1)
    return indptr
