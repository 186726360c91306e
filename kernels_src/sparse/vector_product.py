"""CSR times a vector, with the same work for every block however uneven the rows are.

The path through all rows and entries is cut into equal tiles. A block sums each row's entries in its tile by
a segmented scan. What it finds of a row that ends in a later tile is a carry, which a second kernel adds.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32, u32

from .pattern import Pattern, path_position
from .tiling import BLOCK, ITEMS, ROW_LOADS, ROWS_PER_ENTRY, STEP

T = TypeVar("T", bound=float)


@ff.func
def _add_in_segments(a: Any, b: Any) -> Any:
    """Each is a sum, and whether a segment starts within it."""
    return b[0] if b[1] != 0 else a[0] + b[0], a[1] | b[1]


@ff.func
def _first_entry(tile: i32, row: i32, size: i32) -> i32:
    return i32(min(u32(tile) * STEP - u32(row) // ROWS_PER_ENTRY, u32(size)))


@ff.func
def _slot(place: i32) -> i32:
    """Padded, so that threads whose places are ITEMS apart use different banks."""
    return place + (place >> 5)


@ff.func
def _products(indices: Array[i32], data: Array[T], x: Array[T], first: i32, whole: ff.Const[bool]) -> Any:
    products: Any = ()
    for k in ff.unroll(range(ITEMS)):
        entry = first + k if whole else min(first + k, len(data) - 1)
        products = (*products, data[entry] * x[indices[entry]])
    return products


@ff.func
def _row_bounds(indptr: Array[i32], row: i32, last_row: i32) -> Any:
    bounds: Any = ()
    for k in ff.unroll(range(ROW_LOADS)):
        own = min(row + k * BLOCK, last_row)
        bounds = (*bounds, (indptr[own], indptr[min(own + 1, len(indptr) - 1)]))
    return bounds


@ff.func
def _sum_between(sums: Array[T], through: Array[T], begin: i32, end: i32) -> Any:
    """`sums` starts again at each row and each thread, and `through` only at each row."""
    total = sums.dtype(0)
    if begin < end:
        thread = (end - 1) // ITEMS
        own, earlier = sums[_slot(end - 1)], through[max(thread - 1, 0)]
        total = earlier + own if begin < thread * ITEMS else own
    return total


@ff.kernel(block=BLOCK)
def multiply_tiles(
    indptr: Array[i32],
    indices: Array[i32],
    data: Array[T],
    heads: Array[u32],
    cuts: Array[i32],
    x: Array[T],
    out: Array[T],
    carries: Array[T],
) -> None:
    """`heads` is from `mark_heads`, and `cuts` from `cut_path`. Launch a block for each tile and carry."""
    sums, through = ff.shared(data.dtype, BLOCK * ITEMS * 33 // 32), ff.shared(data.dtype, BLOCK)
    tile, thread = ff.block_id(), ff.thread_id()
    top, bottom = cuts[tile], cuts[tile + 1]
    begin, end = _first_entry(tile, top, len(data)), _first_entry(tile + 1, bottom, len(data))
    origin = begin // ITEMS * ITEMS
    first = (begin // ITEMS + thread) * ITEMS
    # Loaded early, so that the wait passes during the products.
    bounds = _row_bounds(indptr, top + thread, bottom)
    total, starts = data.dtype(0), u32(0)
    if first < end:
        starts = (heads[first >> 5] >> (first & 31)) & (2**ITEMS - 1)
        starts |= u32(thread == 0) << (begin - origin)
        if first + ITEMS <= len(data):
            products = _products(indices, data, x, first, True)
        else:
            products = _products(indices, data, x, first, False)
        for k in ff.unroll(range(ITEMS)):
            product = products[k]
            total = product if starts & (1 << k) != 0 else total + product
            sums[_slot(thread * ITEMS) + k] = total
    through[thread] = ff.block_scan((total, starts), _add_in_segments)[0]
    ff.shared_barrier()
    for start in range(top + thread, bottom + 1, ROW_LOADS * BLOCK):
        if start >= top + BLOCK:
            bounds = _row_bounds(indptr, start, bottom)
        for k in ff.unroll(range(ROW_LOADS)):
            row, (low, high) = start + k * BLOCK, bounds[k]
            total = _sum_between(sums, through, max(low, begin) - origin, min(high, end) - origin)
            if row < bottom:
                out[row] = total
            elif row == bottom:
                carries[tile] = total


@ff.kernel(block=BLOCK)
def add_carries(indptr: Array[i32], cuts: Array[i32], carries: Array[T], out: Array[T]) -> None:
    """Follows `multiply_tiles`. Launch a block for each 256 tiles."""
    tiles, first = len(carries), ff.block_id() * BLOCK
    first_row = cuts[first + 1]
    earlier = carries.dtype(0)
    # The block in which a row ends also takes that row's carries from all earlier blocks.
    if cuts[min(first + BLOCK + 1, tiles)] != first_row:
        for before in range(i32(path_position(indptr, first_row) // STEP) + ff.thread_id(), first, BLOCK):
            earlier += carries[before]
    tile = min(first + ff.thread_id(), tiles - 1)
    row, next_row = cuts[tile + 1], cuts[min(tile + 2, tiles)]
    total = ff.block_scan((carries[tile], u32(cuts[tile] != row)), _add_in_segments)[0]
    earlier = ff.block_sum(earlier)
    if row != next_row:
        out[row] += total + earlier if row == first_row else total


multiply_tiles_f32 = multiply_tiles.specialize(T=f32)
add_carries_f32 = add_carries.specialize(T=f32)


def multiply_vector(pattern: Pattern, data: ff.DeviceArray, x: ff.DeviceArray, out: ff.DeviceArray) -> None:
    indptr, cuts, tiles = pattern.indptr, pattern.cuts, pattern.tiles
    carries = ff.empty(tiles, out.dtype, out.device)
    multiply_tiles(indptr, pattern.indices, data, pattern.heads, cuts, x, out, carries, blocks=tiles)
    if tiles > 1:
        add_carries(indptr, cuts, carries, out, blocks=-(-tiles // BLOCK))
