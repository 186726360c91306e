"""Kernels that keep a row's first `k` elements in an order, by finding the `k`th key a digit at a time.

What is kept stays in the order of its columns, and among equal keys the earliest are kept. `x` holds bits,
and `sign`, `infinity` and `flip` are a `keys.Order`. A tile is `256 * ITEMS` elements.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, u32

from .keys import Order, key_bits, key_of, store_bits
from .ranking import DIGIT_BITS, DIGITS, digit_of
from .tiling import PORTABLE_SELECT_ITEMS

T = TypeVar("T")
# A thread for each digit.
BLOCK = DIGITS
# Two counts of a tile's elements share a word.
_HALF = 16


@ff.func
def load_keys(x: Array[T], order: Order, ITEMS: Const[int]) -> Any:
    """Every `BLOCK`th key of the block's tile. Past the row's end they are the highest, and so come last."""
    first = ff.block_id(1) * (BLOCK * ITEMS) + ff.thread_id()
    keys: Any = ()
    for item in ff.unroll(range(ITEMS)):
        col = first + item * BLOCK
        key = key_of(u32(x[ff.block_id(0), min(col, x.shape[1] - 1)]), order)
        keys = (*keys, key if col < x.shape[1] else ~u32(0) >> u32(32 - key_bits(x)))
    return keys


@ff.func
def load_consecutive_keys(x: Array[T], order: Order, staged: Array[u32], ITEMS: Const[int]) -> Any:
    """A run of keys for each thread. An odd `ITEMS` spares bank conflicts."""
    loaded = load_keys(x, order, ITEMS)
    for item in ff.unroll(range(ITEMS)):
        staged[item * BLOCK + ff.thread_id()] = loaded[item]
    ff.barrier()
    keys: Any = ()
    for item in ff.unroll(range(ITEMS)):
        keys = (*keys, staged[ff.thread_id() * ITEMS + item])
    return keys


@ff.func
def count_matches(keys: Any, prefix: u32, shift: i32, histogram: Array[i32]) -> i32:
    """How many of the block's keys go on from `prefix` with the digit that is this thread's number."""
    histogram[ff.thread_id()] = 0
    ff.barrier()
    higher = ~u32(DIGITS - 1) << u32(shift & 31)
    for key in keys:
        if key & higher == prefix:
            ff.atomic_add(histogram, digit_of(key, shift), 1)
    ff.barrier()
    return int(histogram[ff.thread_id()])


@ff.func
def narrow(count: i32, prefix: u32, wanted: i32, shift: i32, chosen: Array[i32]) -> tuple[u32, i32]:
    """Add the digit of the `wanted`th match to `prefix`. Also gives its rank among those that still match."""
    before = ff.block_scan(count) - count
    if before < wanted <= before + count:
        chosen[0], chosen[1] = ff.thread_id(), wanted - before
    ff.barrier()
    return prefix | u32(chosen[0]) << u32(shift & 31), chosen[1]


@ff.func
def tally(keys: Any, last: u32) -> i32:
    """How many keys are below `last`, and in the upper half of the word, how many equal it."""
    counts = 0
    for key in keys:
        counts += 1 if key < last else 1 << _HALF if key == last else 0
    return counts


@ff.func
def keep(
    x: Array[T],
    indices: Array[i32],
    out: Array[T],
    out_indices: Array[i32],
    has_indices: bool,
    keys: Any,
    last: u32,
    start: i32,
    ties: i32,
) -> None:
    """Write, from `start` on, the tile's elements whose keys are below `last`, and `ties` that equal it."""
    row, counts = ff.block_id(0), tally(keys, last)
    before = ff.block_scan(counts) - counts
    place = start + (before & ((1 << _HALF) - 1)) + min(before >> _HALF, ties)
    ties -= before >> _HALF
    # A bit for each item to write. They are mostly few, so a loop over the bits is short.
    kept = 0
    for item in ff.unroll(range(len(keys))):
        kept |= i32(keys[item] < last or (keys[item] == last and ties > 0)) << item
        ties -= i32(keys[item] == last)
    while kept != 0:
        col = (ff.block_id(1) * BLOCK + ff.thread_id()) * len(keys) + ff.ctz(kept)
        store_bits(out, row, place, u32(x[row, col]))
        out_indices[row, place] = indices[row, col] if has_indices else col
        place += 1
        kept &= kept - 1


@ff.kernel(block=BLOCK)
def select_in_tiles(
    x: Array[T],
    indices: Array[i32],
    out: Array[T],
    out_indices: Array[i32],
    has_indices: bool,
    k: i32,
    sign: u32,
    infinity: u32,
    flip: u32,
    ITEMS: Const[int],
) -> None:
    """Keep `k` of each tile, or all of a shorter last one, with their columns or entries in `indices`.

    Launch `(rows, tiles)` blocks.
    """
    staged, histogram, chosen = ff.shared(u32, BLOCK * ITEMS), ff.shared(i32, DIGITS), ff.shared(i32, 2)
    keys = load_consecutive_keys(x, Order(sign, infinity, flip), staged, ITEMS)
    last, wanted = u32(0), min(k, x.shape[1] - ff.block_id(1) * (BLOCK * ITEMS))
    for shift in range(key_bits(x) - DIGIT_BITS, -1, -DIGIT_BITS):
        last, wanted = narrow(count_matches(keys, last, shift, histogram), last, wanted, shift, chosen)
    keep(x, indices, out, out_indices, has_indices, keys, last, ff.block_id(1) * k, wanted)


@ff.func
def narrow_in_row(histograms: Array[i32], k: i32, known: i32, chosen: Array[i32]) -> tuple[u32, i32]:
    """`narrow`, for the first `known` digits of the whole row's `k`th key."""
    prefix, wanted = u32(0), k
    for digit in range(known):
        count = histograms[ff.block_id(0), digit, ff.thread_id()]
        shift = (histograms.shape[1] - 1 - digit) * DIGIT_BITS
        prefix, wanted = narrow(count, prefix, wanted, shift, chosen)
        ff.barrier()
    return prefix, wanted


@ff.kernel(block=BLOCK)
def count_candidates(
    x: Array[T],
    histograms: Array[i32],
    k: i32,
    known: i32,
    sign: u32,
    infinity: u32,
    flip: u32,
    ITEMS: Const[int],
) -> None:
    """Add to `histograms[row, known]`, which starts at zero. Launch `(rows, tiles)` blocks for each byte."""
    histogram, chosen = ff.shared(i32, DIGITS), ff.shared(i32, 2)
    keys = load_keys(x, Order(sign, infinity, flip), ITEMS)
    prefix, _ = narrow_in_row(histograms, k, known, chosen)
    count = count_matches(keys, prefix, key_bits(x) - (known + 1) * DIGIT_BITS, histogram)
    if count > 0:
        ff.atomic_add(histograms, (ff.block_id(0), known, ff.thread_id()), count)


@ff.kernel(block=BLOCK)
def count_selected(
    x: Array[T],
    histograms: Array[i32],
    counts: Array[i32],
    k: i32,
    sign: u32,
    infinity: u32,
    flip: u32,
    ITEMS: Const[int],
) -> None:
    """`counts[row, tile]`: the keys below the row's `k`th, and equal to it. A block for each tile."""
    chosen = ff.shared(i32, 2)
    keys = load_keys(x, Order(sign, infinity, flip), ITEMS)
    last, _ = narrow_in_row(histograms, k, histograms.shape[1], chosen)
    total = ff.block_sum(tally(keys, last))
    if ff.thread_id() == 0:
        counts[ff.block_id(0), ff.block_id(1), 0] = total & ((1 << _HALF) - 1)
        counts[ff.block_id(0), ff.block_id(1), 1] = total >> _HALF


@ff.kernel(block=BLOCK)
def gather_selected(
    x: Array[T],
    histograms: Array[i32],
    starts: Array[i32],
    out: Array[T],
    out_indices: Array[i32],
    sign: u32,
    infinity: u32,
    flip: u32,
    ITEMS: Const[int],
) -> None:
    """Keep as many as `out` holds of each row, given the counts' `scan_tiles`. A block for each tile."""
    staged, chosen = ff.shared(u32, BLOCK * ITEMS), ff.shared(i32, 2)
    row, tile = ff.block_id(0), ff.block_id(1)
    keys = load_consecutive_keys(x, Order(sign, infinity, flip), staged, ITEMS)
    last, ties = narrow_in_row(histograms, out.shape[1], histograms.shape[1], chosen)
    taken = min(starts[row, tile, 1], ties)
    keep(x, out_indices, out, out_indices, False, keys, last, starts[row, tile, 0] + taken, ties - taken)


select_in_tiles_u32 = select_in_tiles.specialize(T=u32, ITEMS=PORTABLE_SELECT_ITEMS)
count_candidates_u32 = count_candidates.specialize(T=u32, ITEMS=PORTABLE_SELECT_ITEMS)
count_selected_u32 = count_selected.specialize(T=u32, ITEMS=PORTABLE_SELECT_ITEMS)
gather_selected_u32 = gather_selected.specialize(T=u32, ITEMS=PORTABLE_SELECT_ITEMS)
