"""CSR times CSR. Unless all rows are short: list every product, sort them, and sum those of one element.

So the work is even whatever the rows are like. Rows go in batches, which bounds the memory.
"""

from __future__ import annotations

import itertools
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32, u32

from ..reductions.totals import cumsum, exclusive_scan
from ..shapes.joining import concatenate
from .conversions import Compressed, compress
from .formats import as_csr, check_alike, check_sparse, csr_array
from .pattern import Pattern, lower_bound, row_of
from .row_merging import by_merging
from .tiling import batch_products

__all__ = ["spgemm"]

T = TypeVar("T", bound=float)


@ff.kernel
def count_products(indices: Array[i32], other_indptr: Array[i32], counts: Array[u32]) -> None:
    """How many products each entry of the left matrix takes part in. Launch a thread for each."""
    inner = indices[ff.global_id()]
    counts[ff.global_id()] = u32(other_indptr[inner + 1] - other_indptr[inner])


@ff.kernel
def cut_batches(
    indptr: Array[i32], estimates: Array[f32], offsets: Array[u32], most: f32, out: Array[u32]
) -> None:
    """The row, entry and product at which each batch starts, and at which the last ends. A thread each.

    `offsets` is the exclusive scan of `count_products`, which may wrap. `estimates` is a scan that doesn't.
    """
    batch = ff.global_id()
    row = 0 if batch == 0 else len(indptr) - 1
    if 0 < batch < len(out) - 1:
        row = row_of(indptr, lower_bound(estimates, 0, len(estimates), batch * most))
    out[batch, 0], out[batch, 1], out[batch, 2] = u32(row), u32(indptr[row]), offsets[indptr[row]]


@ff.func
def _since_first(offsets: Array[u32], entry: i32) -> Any:
    return offsets[entry] - offsets[0]


@ff.kernel
def list_products(
    rows: Array[i32],
    indices: Array[i32],
    data: Array[T],
    offsets: Array[u32],
    other_indptr: Array[i32],
    other_indices: Array[i32],
    other_data: Array[T],
    out_rows: Array[i32],
    out_cols: Array[i32],
    out_data: Array[T],
    first_row: i32,
) -> None:
    """The first four arrays have an element for each of a batch's entries. A thread for each product."""
    product = ff.global_id()
    entry = lower_bound(offsets, 1, len(offsets), u32(product) + 1, _since_first) - 1
    other = other_indptr[indices[entry]] + (product - i32(_since_first(offsets, entry)))
    out_rows[product], out_cols[product] = rows[entry] - first_row, other_indices[other]
    out_data[product] = data[entry] * other_data[other]


list_products_f32 = list_products.specialize(T=f32)


def spgemm(a: Any, b: Any) -> Any:
    """`a @ b` for two sparse matrices, as CSR. Sums that cancel stay stored."""
    check_sparse("spgemm", "a", a)
    check_sparse("spgemm", "b", b)
    check_alike("spgemm", a, b)
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"spgemm: 'b' must have shape ({a.shape[1]}, columns), not {b.shape}")
    a, b = as_csr("spgemm", "a", a), as_csr("spgemm", "b", b)
    return csr_array._of(*(by_merging(a._pattern, a.data, b._pattern, b.data) or _by_sorting(a, b)))


def _batches(a: csr_array, b: csr_array) -> tuple[ff.DeviceArray, list[list[int]]]:
    counts, most = ff.zeros(a.nnz + 1, u32, a.device), batch_products(a.device)
    count_products(a.indices, b.indptr, counts, threads=a.nnz)
    offsets, estimates = exclusive_scan(counts), cumsum(counts, dtype=f32)
    cuts = ff.empty((int(estimates[-1].item() // most) + 2, 3), u32, a.device)
    cut_batches(a.indptr, estimates, offsets, float(most), cuts, threads=len(cuts))
    # A row with more products than a batch has several cuts, and is done whole.
    return offsets, [cut for cut, _ in itertools.groupby(sorted(cuts.tolist()))]


def _by_sorting(a: csr_array, b: csr_array) -> Compressed:
    (offsets, cuts), device, rows = _batches(a, b), a.device, a._pattern.entry_rows()
    pieces = []
    for (top, begin, first), (bottom, end, last) in itertools.pairwise(cuts if len(cuts) > 1 else cuts * 2):
        count = (last - first) % 2**32
        products = [ff.empty(count, dtype, device) for dtype in (i32, i32, a.dtype)]
        entries = [each[begin:end] for each in (rows, a.indices, a.data, offsets)]
        list_products(*entries, b.indptr, b.indices, b.data, *products, top, threads=count)
        pieces.append(compress(products[0], products[1], products[2], (bottom - top, b.shape[1])))
    return pieces[0] if len(pieces) == 1 else _stacked(pieces)


def _stacked(pieces: list[Compressed]) -> Compressed:
    patterns = [pattern for pattern, _ in pieces]
    indices = concatenate([pattern.indices for pattern in patterns])
    starts = itertools.accumulate((pattern.size for pattern in patterns), initial=0)
    ends = [pattern.indptr[1:] + start for pattern, start in zip(patterns, starts, strict=False)]
    indptr = concatenate([patterns[0].indptr[:1], *ends])
    return Pattern(indptr, indices, patterns[0].cols), concatenate([data for _, data in pieces])
