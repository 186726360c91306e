"""Elementwise ops on two sparse matrices. Each entry finds its place by a search in the other's row."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from .conversions import Compressed, permuted, places_of
from .formats import as_csr, check_alike, check_sparse, csc_array, csr_array
from .pattern import Pattern, lower_bound, row_of

__all__ = ["add", "divide", "multiply", "subtract"]

T = TypeVar("T", bound=float)


@ff.kernel
def match_entries(
    indptr: Array[i32],
    indices: Array[i32],
    other_indptr: Array[i32],
    other_indices: Array[i32],
    ranks: Array[i32],
    flags: Array[i32],
) -> None:
    """How many of the other matrix's entries come before each, and whether the next is at the same element.

    Launch a thread for each entry.
    """
    entry = ff.global_id()
    row, col = row_of(indptr, entry), indices[entry]
    end = other_indptr[row + 1]
    rank = lower_bound(other_indices, other_indptr[row], end, col)
    ranks[entry], flags[entry] = rank, i32(rank < end and other_indices[rank] == col)


@ff.kernel
def intersect_entries(
    indices: Array[i32],
    data: Array[T],
    other_data: Array[T],
    ranks: Array[i32],
    matches: Array[i32],
    out_indices: Array[i32],
    out_data: Array[T],
    divides: bool,
) -> None:
    """`matches` is the exclusive scan of `match_entries`' flags, with the total. A thread for each entry."""
    entry = ff.global_id()
    place = matches[entry]
    if place != matches[entry + 1]:
        a, b = data[entry], other_data[ranks[entry]]
        out_indices[place], out_data[place] = indices[entry], a / b if divides else a * b


@ff.kernel
def unite_entries(
    indices: Array[i32],
    data: Array[T],
    other_data: Array[T],
    ranks: Array[i32],
    matches: Array[i32],
    out_indices: Array[i32],
    out_data: Array[T],
    sign: T,
) -> None:
    """The union's entries that the first matrix has. Launch it like `intersect_entries`."""
    entry = ff.global_id()
    rank, value = ranks[entry], data[entry]
    if matches[entry] != matches[entry + 1]:
        value += sign * other_data[rank]
    place = entry + (rank - matches[entry])
    out_indices[place], out_data[place] = indices[entry], value


@ff.kernel
def unite_unmatched(
    indices: Array[i32],
    data: Array[T],
    ranks: Array[i32],
    flags: Array[i32],
    matches: Array[i32],
    out_indices: Array[i32],
    out_data: Array[T],
    sign: T,
) -> None:
    """Those that only the second has, a thread for each of its own. Only `matches` is the first's."""
    entry = ff.global_id()
    if flags[entry] == 0:
        place = entry + (ranks[entry] - matches[ranks[entry]])
        out_indices[place], out_data[place] = indices[entry], sign * data[entry]


@ff.kernel
def unite_pointers(
    indptr: Array[i32], other_indptr: Array[i32], matches: Array[i32], out: Array[i32]
) -> None:
    """The union's `indptr`. Launch a thread for each element."""
    row = ff.global_id()
    out[row] = indptr[row] + (other_indptr[row] - matches[indptr[row]])


intersect_entries_f32 = intersect_entries.specialize(T=f32)
unite_entries_f32 = unite_entries.specialize(T=f32)
unite_unmatched_f32 = unite_unmatched.specialize(T=f32)


def add(a: Any, b: Any) -> Any:
    """`a + b`, with an entry wherever either has one. It is CSC if `a` is, and else CSR."""
    return _merge("add", a, b, _union, 1.0)


def subtract(a: Any, b: Any) -> Any:
    """`a - b`, with the entries and format of `add`."""
    return _merge("subtract", a, b, _union, -1.0)


def multiply(a: Any, b: Any) -> Any:
    """`a * b` elementwise, with an entry wherever both have one. It is CSC if `a` is, and else CSR."""
    return _merge("multiply", a, b, _intersection, False)


def divide(a: Any, b: Any) -> Any:
    """`a / b`, with the entries and format of `multiply`."""
    return _merge("divide", a, b, _intersection, True)


def _merge(op: str, a: Any, b: Any, combine: Any, option: float) -> Any:
    check_sparse(op, "a", a)
    check_sparse(op, "b", b)
    check_alike(op, a, b)
    if a.shape != b.shape:
        raise ValueError(f"{op}: 'b' must have shape {a.shape}, as 'a' does, not {b.shape}")
    kind, a, b = (csc_array, a.T, b.T) if isinstance(a, csc_array) else (csr_array, a, b)
    return kind._of(*combine(as_csr(op, "a", a), as_csr(op, "b", b), option))


def _match(a: csr_array, b: csr_array) -> tuple[ff.DeviceArray, ff.DeviceArray]:
    ranks, flags = ff.empty(a.nnz, i32, a.device), ff.empty(a.nnz + 1, i32, a.device)
    match_entries(a.indptr, a.indices, b.indptr, b.indices, ranks, flags, threads=a.nnz)
    return ranks, flags


def _intersection(a: csr_array, b: csr_array, divides: bool) -> Compressed:
    ranks, flags = _match(a, b)
    matches, size = places_of(flags)
    indices, data = ff.empty(size, i32, a.device), ff.empty(size, a.dtype, a.device)
    intersect_entries(a.indices, a.data, b.data, ranks, matches, indices, data, divides, threads=a.nnz)
    return Pattern(permuted(matches, a.indptr), indices, a.shape[1]), data


def _union(a: csr_array, b: csr_array, sign: float) -> Compressed:
    ranks, flags = _match(a, b)
    matches, common = places_of(flags)
    size, indptr = a.nnz + b.nnz - common, ff.empty(a.shape[0] + 1, i32, a.device)
    indices, data = ff.empty(size, i32, a.device), ff.empty(size, a.dtype, a.device)
    unite_entries(a.indices, a.data, b.data, ranks, matches, indices, data, sign, threads=a.nnz)
    unite_unmatched(b.indices, b.data, *_match(b, a), matches, indices, data, sign, threads=b.nnz)
    unite_pointers(a.indptr, b.indptr, matches, indptr, threads=len(indptr))
    return Pattern(indptr, indices, a.shape[1]), data
