"""From one layout of a matrix to another. Inputs are sound, and results have sorted, distinct entries."""

from __future__ import annotations

from typing import TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32, u32

from ..reductions.totals import exclusive_scan
from ..shapes.creation import full
from ..sorting.keys import order_of
from ..sorting.sort import sort_bits
from .pattern import Pattern, pointers_of, row_of
from .vector_product import multiply_vector

T = TypeVar("T")
Vector = ff.DeviceArray
# A pattern, and a value for each of its entries.
Compressed = tuple[Pattern, Vector]


@ff.kernel
def permute(x: Array[T], order: Array[i32], out: Array[T]) -> None:
    """`out = x[order]`. Launch a thread for each element."""
    out[ff.global_id()] = x[order[ff.global_id()]]


@ff.kernel
def flag_distinct(rows: Array[i32], cols: Array[i32], order: Array[i32], flags: Array[i32]) -> None:
    """Whether each entry differs from the one before. `rows` and `cols[order]` are sorted. A thread each."""
    i = ff.global_id()
    before = max(i - 1, 0)
    flags[i] = i32((i == 0) | (rows[i] != rows[before]) | (cols[order[i]] != cols[order[before]]))


@ff.kernel
def list_distinct(
    cols: Array[i32], order: Array[i32], places: Array[i32], indices: Array[i32], firsts: Array[i32]
) -> None:
    """The column and the start of each run of duplicates, and then the end of the last.

    `places` is the exclusive scan of `flag_distinct`, with the total. Launch a thread for each entry.
    """
    i = ff.global_id()
    place = places[i]
    if place != places[i + 1]:
        indices[place], firsts[place] = cols[order[i]], i
    if i == len(order) - 1:
        firsts[places[i + 1]] = i + 1


@ff.kernel
def flag_kept(x: Array[T], flags: Array[i32], threshold: T) -> None:
    """Flag what is neither zero nor below the threshold, in row-major order. A thread for each element."""
    row, col = ff.global_id(0), ff.global_id(1)
    value = x[row, col]
    flags[row * x.shape[1] + col] = i32(ff.isnan(value) or (value != 0 and abs(value) >= threshold))


@ff.kernel
def list_kept(x: Array[T], places: Array[i32], indices: Array[i32], data: Array[T]) -> None:
    """`places` is the exclusive scan of `flag_kept`, with the total. Launch a thread for each element."""
    row, col = ff.global_id(0), ff.global_id(1)
    place = places[row * x.shape[1] + col]
    if place != places[row * x.shape[1] + col + 1]:
        indices[place], data[place] = col, x[row, col]


@ff.kernel
def spread_entries(indptr: Array[i32], indices: Array[i32], data: Array[T], out: Array[T]) -> None:
    """Write the entries into a dense matrix. Launch a thread for each."""
    entry = ff.global_id()
    out[row_of(indptr, entry), indices[entry]] = data[entry]


permute_f32 = permute.specialize(T=f32)
flag_kept_f32 = flag_kept.specialize(T=f32)
list_kept_f32 = list_kept.specialize(T=f32)
spread_entries_f32 = spread_entries.specialize(T=f32)


def permuted(x: Vector, order: Vector) -> Vector:
    out = ff.empty(len(order), x.dtype, x.device)
    permute(x, order, out, threads=len(order))
    return out


def places_of(counts: Vector) -> tuple[Vector, int]:
    """The sum of the counts before each, and of all. `counts` has a spare last element. This waits."""
    counts[-1:] = 0
    places = exclusive_scan(counts)
    return places, places[-1].item()


def _sort(keys: Vector, extent: int, out: Vector | None, order: Vector | None = None) -> Vector:
    """The stable order of keys below `extent`; or `order`, if given, rearranged by that."""
    call = ff.Operands("sort", keys=keys)
    result = call.empty(keys.shape, i32)
    if len(keys):
        words, bits = keys[None].view(u32), (extent - 1).bit_length()
        out, order = (None if out is None else out[None].view(u32)), (None if order is None else order[None])
        sort_bits(call, words, order_of(words.dtype), out, result[None], order, bits)
    return result


def transpose(pattern: Pattern, data: Vector) -> Compressed:
    cols = ff.empty(pattern.size, i32, data.device)
    order = _sort(pattern.indices, pattern.cols, cols)
    indptr, indices = pointers_of(cols, pattern.cols), permuted(pattern.entry_rows(), order)
    return Pattern(indptr, indices, pattern.rows), permuted(data, order)


def compress(rows: Vector, cols: Vector, data: Vector, shape: tuple[int, int]) -> Compressed:
    """Sort entries that come in any order, and sum their duplicates."""
    size, device = len(data), data.device
    order, sorted_rows = _sort(cols, shape[1], None), ff.empty(size, i32, device)
    order = _sort(permuted(rows, order), shape[0], sorted_rows, order)
    flags = ff.empty(size + 1, i32, device)
    flag_distinct(sorted_rows, cols, order, flags, threads=size)
    places, count = places_of(flags)
    indptr = pointers_of(sorted_rows, shape[0])
    del flags, sorted_rows
    if count == size:
        return Pattern(indptr, permuted(cols, order), shape[1]), permuted(data, order)
    indices, firsts = ff.empty(count, i32, device), ff.empty(count + 1, i32, device)
    list_distinct(cols, order, places, indices, firsts, threads=size)
    # As a product with a row of ones for each run, a long run is summed by many threads.
    sums = ff.empty(count, data.dtype, device)
    multiply_vector(Pattern(firsts, order, size), full(size, 1, data.dtype, device=device), data, sums)
    return Pattern(permuted(places, indptr), indices, shape[1]), sums


def compress_dense(x: ff.DeviceArray, threshold: float) -> Compressed:
    (rows, cols), device = x.shape, x.device
    flags = ff.empty(x.size + 1, i32, device)
    flag_kept(x, flags, threshold, threads=x.shape)
    places, count = places_of(flags)
    indices, data = ff.empty(count, i32, device), ff.empty(count, x.dtype, device)
    list_kept(x, places, indices, data, threads=x.shape)
    indptr = places[::cols].copy() if cols else ff.zeros(rows + 1, i32, device)
    return Pattern(indptr, indices, cols), data
