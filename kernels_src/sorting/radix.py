"""Kernels that sort rows stably. `x` holds bits, and `sign`, `infinity` and `flip` are a `keys.Order`.

With `PAIRS`, an index moves with each element: its column, or if `has_indices`, its entry in `indices`.
`VOTES` is for devices whose subgroups are 32 wide.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, u32

from .keys import Order, key_bits, key_of, store_bits
from .ranking import (
    DIGIT_BITS,
    DIGITS,
    TEAM,
    count_in_teams,
    digit_of,
    load_items,
    own_digit,
    place_of,
    scan_counters,
    sorted_place,
)
from .tiling import PORTABLE, SCAN_BLOCK, SHORT_BLOCK

T = TypeVar("T")
# Loads that a thread of the scan keeps in flight.
_SCAN_LOADS = 8


@ff.kernel(block=SHORT_BLOCK)
def sort_short_rows(
    x: Array[T],
    indices: Array[i32],
    out: Array[T],
    out_indices: Array[i32],
    has_indices: bool,
    sign: u32,
    infinity: u32,
    flip: u32,
    PAIRS: Const[bool],
) -> None:
    """Each thread counts the elements that come before its own. A block takes `256 // cols` whole rows."""
    keys = ff.shared(u32, SHORT_BLOCK)
    cols = x.shape[1]
    col = ff.thread_id() % cols
    first = ff.thread_id() - col
    row = ff.block_id() * (SHORT_BLOCK // cols) + ff.thread_id() // cols
    is_active = first + cols <= SHORT_BLOCK and row < len(x)
    bits = u32(x[row, col]) if is_active else u32(0)
    key = key_of(bits, Order(sign, infinity, flip))
    keys[ff.thread_id()] = key
    ff.barrier()
    if is_active:
        rank = 0
        for other in range(cols):
            rank += i32(keys[first + other] <= key if other < col else keys[first + other] < key)
        if rank < out.shape[1]:
            store_bits(out, row, rank, bits)
            if PAIRS:
                out_indices[row, rank] = indices[row, col] if has_indices else col


@ff.func
def load_indices(indices: Array[i32], has_indices: bool, row: i32, first: i32, ITEMS: Const[int]) -> Any:
    columns: Any = ()
    for item in ff.unroll(range(ITEMS)):
        columns = (*columns, u32(first + place_of(item, ITEMS)))
    if has_indices:
        columns = load_items(indices, row, first, ITEMS)
    return columns


@ff.func
def staged_items(staged: Array[T], ITEMS: Const[int]) -> Any:
    items: Any = ()
    for item in ff.unroll(range(ITEMS)):
        items = (*items, u32(staged[place_of(item, ITEMS)]))
    return items


@ff.func
def stage(
    ranked: Any,
    items: Any,
    columns: Any,
    counters: Array[i32],
    staged: Array[u32],
    staged_indices: Array[i32],
    PAIRS: Const[bool],
) -> None:
    """Lay the tile out in shared memory, sorted by the digit."""
    scan_counters(counters)
    for item in ff.unroll(range(len(items))):
        place = sorted_place(ranked[item], counters)
        staged[place] = items[item]
        if PAIRS:
            staged_indices[place] = i32(columns[item])


@ff.kernel(block="BLOCK")
def sort_rows(
    x: Array[T],
    indices: Array[i32],
    out: Array[T],
    out_indices: Array[i32],
    has_indices: bool,
    sign: u32,
    infinity: u32,
    flip: u32,
    PAIRS: Const[bool],
    BLOCK: Const[int],
    ITEMS: Const[int],
    VOTES: Const[bool],
) -> None:
    """All passes in shared memory, for rows of up to `BLOCK * ITEMS`. Launch a block for each."""
    counters = ff.shared(i32, BLOCK // TEAM * DIGITS)
    staged, staged_indices = ff.shared(u32, BLOCK * ITEMS), ff.shared(i32, BLOCK * ITEMS)
    row, order = ff.block_id(), Order(sign, infinity, flip)
    items = load_items(x, row, 0, ITEMS)
    columns = load_indices(indices, has_indices, row, 0, ITEMS) if PAIRS else items
    for shift in range(0, key_bits(x), DIGIT_BITS):
        ranked = count_in_teams(items, x.shape[1], order, shift, counters, staged_indices, VOTES)
        stage(ranked, items, columns, counters, staged, staged_indices, PAIRS)
        ff.barrier()
        items = staged_items(staged, ITEMS)
        if PAIRS:
            columns = staged_items(staged_indices, ITEMS)
        if not VOTES:
            ff.barrier()
    for item in ff.unroll(range(ITEMS)):
        col = place_of(item, ITEMS)
        if col < out.shape[1]:
            store_bits(out, row, col, items[item])
            if PAIRS:
                out_indices[row, col] = i32(columns[item])


@ff.kernel(block="BLOCK")
def count_digits(
    x: Array[T],
    counts: Array[i32],
    shift: i32,
    sign: u32,
    infinity: u32,
    flip: u32,
    BLOCK: Const[int],
    ITEMS: Const[int],
) -> None:
    """`counts[row, tile, digit]`, for tiles of `BLOCK * ITEMS`. Launch `(rows, tiles)` blocks."""
    histogram = ff.shared(i32, DIGITS)
    row, tile = ff.block_id(0), ff.block_id(1)
    first = tile * (BLOCK * ITEMS)
    items = load_items(x, row, first, ITEMS)
    for start in ff.unroll(range(0, DIGITS, BLOCK)):
        histogram[start + ff.thread_id()] = 0
    ff.barrier()
    for item in ff.unroll(range(ITEMS)):
        digit = digit_of(key_of(items[item], Order(sign, infinity, flip)), shift)
        if place_of(item, ITEMS) < x.shape[1] - first:
            ff.atomic_add(histogram, digit, 1)
    ff.barrier()
    for start in ff.unroll(range(0, DIGITS, BLOCK)):
        counts[row, tile, start + ff.thread_id()] = histogram[start + ff.thread_id()]


@ff.func
def load_counts(counts: Array[i32], row: i32, first: i32, stop: i32, column: i32) -> Any:
    loaded: Any = ()
    for k in ff.unroll(range(_SCAN_LOADS)):
        count = counts[row, min(first + k, stop - 1), column]
        loaded = (*loaded, count if first + k < stop else 0)
    return loaded


@ff.kernel(block=SCAN_BLOCK)
def scan_tiles(counts: Array[i32], starts: Array[i32], width: i32) -> None:
    """`starts[row, tile, column]` is the sum of `counts[row, :tile, column]`, so it has one more tile.

    A block takes `width` columns, a power of two up to 256. Launch `(rows, columns // width)` blocks.
    """
    totals = ff.shared(i32, SCAN_BLOCK)
    row, column = ff.block_id(0), ff.block_id(1) * width + ff.thread_id() % width
    tiles, parts, part = counts.shape[1], SCAN_BLOCK // width, ff.thread_id() // width
    share = (tiles + parts - 1) // parts
    stop = min((part + 1) * share, tiles)
    total = 0
    for first in range(part * share, stop, _SCAN_LOADS):
        total += sum(load_counts(counts, row, first, stop, column))
    totals[ff.thread_id()] = total
    ff.barrier()
    start = 0
    for earlier in range(part):
        start += totals[earlier * width + ff.thread_id() % width]
    for first in range(part * share, stop, _SCAN_LOADS):
        loaded = load_counts(counts, row, first, stop, column)
        for k in ff.unroll(range(_SCAN_LOADS)):
            if first + k < stop:
                starts[row, first + k, column] = start
            start += loaded[k]
    if part == parts - 1:
        starts[row, tiles, column] = start


@ff.func
def find_targets(starts: Array[i32], row: i32, tile: i32, targets: Array[i32]) -> None:
    """For each digit, the column to which the tile's first element with that digit goes."""
    totals: Any = ()
    for k in ff.unroll(range(DIGITS // ff.block_size())):
        totals = (*totals, starts[row, starts.shape[1] - 1, own_digit(k)])
    start = ff.block_scan(sum(totals)) - sum(totals)
    for k in ff.unroll(range(DIGITS // ff.block_size())):
        targets[own_digit(k)] = start + starts[row, tile, own_digit(k)]
        start += totals[k]


@ff.func
def staged_targets(staged: Array[u32], targets: Array[i32], order: Order, shift: i32) -> Any:
    """This thread's share of a whole sorted tile, and the columns that it goes to."""
    bits: Any = ()
    cols: Any = ()
    for start in ff.unroll(range(0, len(staged), ff.block_size())):
        place = start + ff.thread_id()
        bits = (*bits, staged[place])
        cols = (*cols, targets[digit_of(key_of(bits[-1], order), shift)] + place)
    return bits, cols


@ff.kernel(block="BLOCK")
def scatter_digits(
    x: Array[T],
    indices: Array[i32],
    starts: Array[i32],
    out: Array[T],
    out_indices: Array[i32],
    has_indices: bool,
    writes_out: bool,
    shift: i32,
    sign: u32,
    infinity: u32,
    flip: u32,
    PAIRS: Const[bool],
    BLOCK: Const[int],
    ITEMS: Const[int],
    VOTES: Const[bool],
) -> None:
    """One pass of a long row's sort, after `count_digits` and `scan_tiles`. Launch `(rows, tiles)` blocks."""
    counters, targets = ff.shared(i32, BLOCK // TEAM * DIGITS), ff.shared(i32, DIGITS)
    staged, staged_indices = ff.shared(u32, BLOCK * ITEMS), ff.shared(i32, BLOCK * ITEMS)
    row, tile, order = ff.block_id(0), ff.block_id(1), Order(sign, infinity, flip)
    first = tile * (BLOCK * ITEMS)
    length = x.shape[1] - first
    items = load_items(x, row, first, ITEMS)
    find_targets(starts, row, tile, targets)
    ranked = count_in_teams(items, length, order, shift, counters, staged_indices, VOTES)
    # Loaded late to spare registers, but before the scan, which hides the wait.
    columns = load_indices(indices, has_indices, row, first, ITEMS) if PAIRS else items
    stage(ranked, items, columns, counters, staged, staged_indices, PAIRS)
    for k in ff.unroll(range(DIGITS // BLOCK)):
        targets[own_digit(k)] -= counters[own_digit(k)]
    ff.barrier()
    # Neighbours in the sorted tile mostly share a digit, so they write to neighbouring columns.
    if length >= BLOCK * ITEMS:
        bits, cols = staged_targets(staged, targets, order, shift)
        if writes_out:
            for item in ff.unroll(range(ITEMS)):
                store_bits(out, row, cols[item], bits[item])
        if PAIRS:
            for item in ff.unroll(range(ITEMS)):
                out_indices[row, cols[item]] = staged_indices[item * BLOCK + ff.thread_id()]
    else:
        for place in range(ff.thread_id(), length, BLOCK):
            col = targets[digit_of(key_of(staged[place], order), shift)] + place
            store_bits(out, row, col, staged[place])
            if PAIRS:
                out_indices[row, col] = staged_indices[place]


_BLOCK, _ITEMS = PORTABLE
sort_short_rows_u32 = sort_short_rows.specialize(T=u32, PAIRS=True)
sort_rows_u32 = sort_rows.specialize(T=u32, PAIRS=True, BLOCK=_BLOCK, ITEMS=_ITEMS, VOTES=False)
count_digits_u32 = count_digits.specialize(T=u32, BLOCK=_BLOCK, ITEMS=_ITEMS)
scatter_digits_u32 = scatter_digits.specialize(T=u32, PAIRS=True, BLOCK=_BLOCK, ITEMS=_ITEMS, VOTES=False)
