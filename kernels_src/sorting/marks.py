"""Kernels for stream compaction, which keeps marked elements in their order.

A marking kernel sets bit `i % 32` of `marks[i // 32, 0]`, puts the number of its tile's earlier marks in
`marks[i // 32, 1]`, and counts each tile's in `counts[0, tile, 0]`. `starts` is the `scan_tiles` of those
counts. `x` holds bits in one row, with `WORDS` words to an element.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, u8, u32

from .keys import Order, load_key

T = TypeVar("T")
BLOCK, WORD = 256, 32
TILE = BLOCK * WORD


@ff.func
def mark(
    x: Array[T], test: Any, given: Any, marks: Array[i32], counts: Array[i32], WORDS: Const[int]
) -> None:
    word = ff.block_id() * BLOCK + ff.thread_id()
    left, bits = x.shape[1] // WORDS - word * WORD, 0
    if left >= WORD:
        # With no branch between them, the loads merge into wide ones.
        for bit in ff.unroll(range(WORD)):
            bits |= i32(test(x, 0, word * WORD + bit, given, WORDS)) << bit
    else:
        for bit in range(left):
            bits |= i32(test(x, 0, word * WORD + bit, given, WORDS)) << bit
    through = ff.block_scan(ff.popcount(bits))
    marks[word, 0], marks[word, 1] = bits, through - ff.popcount(bits)
    if ff.thread_id() == BLOCK - 1:
        counts[0, ff.block_id(), 0] = through


@ff.func
def is_nonzero(x: Array[T], row: i32, i: i32, signs: tuple[u32, u32], WORDS: Const[int]) -> bool:
    bits = u32(x[row, WORDS * i + WORDS - 1]) & ~signs[1]
    if WORDS == 2:
        bits |= u32(x[row, 2 * i]) & ~signs[0]
    return bits != 0


@ff.func
def starts_run(x: Array[T], row: i32, i: i32, order: Order, WORDS: Const[int]) -> bool:
    key, previous = load_key(x, row, i, order, WORDS), load_key(x, row, max(i - 1, 0), order, WORDS)
    return (i == 0) | (key[0] != previous[0]) | (key[1] != previous[1])


@ff.kernel(block=BLOCK)
def mark_nonzero(
    x: Array[T], marks: Array[i32], counts: Array[i32], first_sign: u32, sign: u32, WORDS: Const[int]
) -> None:
    """Launch a block for each tile of 8,192 elements. `marks` has 256 rows for each.

    `sign` is a float's sign bit in an element's last word, and `first_sign` that in the first of two.
    """
    mark(x, is_nonzero, (first_sign, sign), marks, counts, WORDS)


@ff.kernel(block=BLOCK)
def mark_runs(
    x: Array[T], marks: Array[i32], counts: Array[i32], sign: u32, infinity: u32, flip: u32, WORDS: Const[int]
) -> None:
    """Mark the first element of each run of equal keys. Launch it like `mark_nonzero`."""
    mark(x, starts_run, Order(sign, infinity, flip), marks, counts, WORDS)


@ff.func
def find_mark(marks: Array[i32], starts: Array[i32], i: i32) -> tuple[bool, i32]:
    """Whether an element is marked, and how many before it are."""
    bits = marks[i // WORD, 0]
    earlier = starts[0, i // TILE, 0] + marks[i // WORD, 1] + ff.popcount(bits & ~(-1 << i % WORD))
    return (bits >> i % WORD) & 1 != 0, earlier


@ff.kernel
def copy_marked(x: Array[T], marks: Array[i32], starts: Array[i32], out: Array[T], WORDS: Const[int]) -> None:
    """The marked elements, as one row. Launch a thread for each element of `x`."""
    i = ff.global_id()
    is_marked, place = find_mark(marks, starts, i)
    if is_marked:
        for word in ff.unroll(range(WORDS)):
            out[0, WORDS * place + word] = x[0, WORDS * i + word]


@ff.kernel
def list_marked(marks: Array[i32], starts: Array[i32], shape: Array[i32], out: Array[i32]) -> None:
    """A row of `out` for each marked element: its index in this shape. A thread for each element."""
    i = ff.global_id()
    is_marked, place = find_mark(marks, starts, i)
    if is_marked:
        for axis in range(len(shape) - 1, 0, -1):
            i, out[place, axis] = divmod(i, shape[axis])
        out[place, 0] = i


@ff.kernel
def number_runs(marks: Array[i32], starts: Array[i32], indices: Array[i32], out: Array[i32]) -> None:
    """`out[indices[i]]` is the number of the run that element `i` is in. A thread for each element."""
    i = ff.global_id()
    is_marked, earlier = find_mark(marks, starts, i)
    out[indices[i]] = earlier + i32(is_marked) - 1


@ff.kernel
def measure_runs(firsts: Array[i32], out: Array[i32], size: i32) -> None:
    """The lengths of runs that start at `firsts`, among `size` elements. A thread for each run."""
    run = ff.global_id()
    out[run] = (firsts[run + 1] if run + 1 < len(firsts) else size) - firsts[run]


mark_nonzero_u8 = mark_nonzero.specialize(T=u8, WORDS=1)
mark_runs_u32 = mark_runs.specialize(T=u32, WORDS=1)
copy_marked_u32 = copy_marked.specialize(T=u32, WORDS=1)
