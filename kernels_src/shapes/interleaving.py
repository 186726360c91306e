"""Joining arrays whose rows are short. Copied one by one, each would rewrite every line of the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, u32

from .copying import SPREAD
from .layouts import WORDS, Spec, specialized, widest_word
from .transposition import LONG_RUN

T = TypeVar("T")
_MOST_PIECES = 4
# A row of the result that has at most this many words goes through shared memory, which holds many rows.
_NARROW_WORDS, _BOX_WORDS, _THREADS = 16, 4096, 256


@ff.func
def joined(pieces: Any, row: i32, col: i32) -> Any:
    """It loads from every piece and then chooses, as branches would keep a thread's loads apart."""
    word, start = pieces[0][row, min(col, pieces[0].shape[1] - 1)], pieces[0].shape[1]
    for piece in pieces[1:]:
        later = piece[row, ff.clamp(col - start, 0, piece.shape[1] - 1)]
        word = later if col >= start else word
        start += piece.shape[1]
    return word


@ff.kernel
def join_rows(a: Array[T], b: Array[T], c: Array[T], d: Array[T], out: Array[T], PIECES: Const[int]) -> None:
    """The first `PIECES` of four matrices, side by side. Launch (rows / 4, columns) threads, rounded up."""
    first, col, step, last = ff.global_id(0), ff.global_id(1), ff.grid_size(0), len(out) - 1
    words: Any = ()
    for k in ff.unroll(range(SPREAD)):
        words = (*words, joined((a, b, c, d)[:PIECES], min(first + k * step, last), col))
    for k in ff.unroll(range(SPREAD)):
        if first + k * step <= last:
            out[first + k * step, col] = words[k]


@ff.kernel(block=_THREADS)
def join_narrow_rows(
    a: Array[T], b: Array[T], c: Array[T], d: Array[T], out: Array[T], WIDTHS: Const[Any], ROWS: Const[int]
) -> None:
    """As `join_rows`, for flattened matrices of these widths. Launch a block for every `ROWS` rows.

    `ROWS` is a multiple of the block's size.
    """
    pitch, first, start = sum(WIDTHS), ff.block_id() * ROWS, 0
    staged = ff.shared(out.dtype, ROWS * pitch)
    for number in ff.unroll(range(len(WIDTHS))):
        piece, width = (a, b, c, d)[number], WIDTHS[number]
        for k in ff.unroll(range(0, ROWS * width, _THREADS)):
            n = k + ff.thread_id()
            word = piece[first * width + min(n, len(piece) - 1 - first * width)]
            staged[n // width * pitch + start + n % width] = word
        start += width
    ff.barrier()
    for k in ff.unroll(range(0, ROWS * pitch, _THREADS)):
        n = k + ff.thread_id()
        if n < len(out) - first * pitch:
            out[first * pitch + n] = staged[n]


join_2_u32 = join_rows.specialize(T=u32, PIECES=2)
join_3_columns_u32 = join_narrow_rows.specialize(T=u32, WIDTHS=(1, 1, 1), ROWS=1024)


def interleave(result: ff.DeviceArray, pieces: Sequence[ff.DeviceArray], axis: int) -> bool:
    """Concatenates arrays that are not empty into a contiguous one, unless they don't suit this way."""
    launches = _plan(ff.views.spec_of(result), tuple(map(ff.views.spec_of, pieces)), axis)
    for start, sources, target in launches:
        group = [*map(ff.views.through, pieces[start : start + _MOST_PIECES], sources)]
        # An argument that is not used must still be given.
        padded, (rows, cols) = (group + group[:1] * _MOST_PIECES)[:_MOST_PIECES], target.shape
        out = ff.views.through(result, target)
        if len(launches) == 1 and cols <= _NARROW_WORDS:
            box = _BOX_WORDS // (cols * _THREADS) * _THREADS
            kernel = specialized(join_narrow_rows, WIDTHS=tuple(spec.shape[1] for spec in sources), ROWS=box)
            kernel(*(each.reshape(-1) for each in (*padded, out)), blocks=-(-rows // box))
        else:
            specialized(join_rows, PIECES=len(group))(*padded, out, threads=(-(-rows // SPREAD), cols))
    return bool(launches)


@functools.lru_cache(maxsize=256)
def _plan(result: Spec, pieces: tuple[Spec, ...], axis: int) -> list[tuple[int, list[Spec], Spec]]:
    """For each launch: the number of its first piece, and the views of its pieces and of the result."""
    rows, size, target = math.prod(result.shape[:axis]), result.dtype.itemsize, result.device.target
    widths = [piece.size // rows * size for piece in pieces]
    are_contiguous = all(piece.contiguous for piece in pieces)
    if (
        (target and target.cpu)
        or rows == 1
        or len(pieces) == 1
        or not are_contiguous
        or min(widths) >= LONG_RUN
    ):
        return []
    word = math.gcd(widest_word(result), *widths, *(spec.offset * size for spec in (result, *pieces)))

    def view(spec: Spec, width: int, pitch: int, shift: int = 0) -> Spec:
        return ff.views.restride(spec, WORDS[word], (rows, width // word), (pitch, word), shift)

    launches, pitch, shift = [], sum(widths), 0
    for start in range(0, len(pieces), _MOST_PIECES):
        group = slice(start, start + _MOST_PIECES)
        sources = [
            view(piece, width, width) for piece, width in zip(pieces[group], widths[group], strict=True)
        ]
        launches.append((start, sources, view(result, sum(widths[group]), pitch, shift)))
        shift += sum(widths[group])
    return launches
