"""Ops that take a sparse matrix and give a dense array."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from ..arguments import check_array, check_matrix, integer
from .dense_product import multiply_dense
from .formats import as_csr, check_sparse, csc_array, csr_array, operands
from .pattern import lower_bound
from .vector_product import multiply_vector

__all__ = ["diagonal", "dsmm", "spmm", "spmv"]

T = TypeVar("T", bound=float)


@ff.kernel
def find_diagonal(indptr: Array[i32], indices: Array[i32], data: Array[T], out: Array[T], k: i32) -> None:
    """The diagonal that lies `k` above the main one. Launch a thread for each of its elements."""
    i = ff.global_id()
    row, col = i + max(-k, 0), i + max(k, 0)
    end = indptr[row + 1]
    entry = lower_bound(indices, indptr[row], end, col)
    out[i] = data[entry] if entry < end and indices[entry] == col else 0.0


find_diagonal_f32 = find_diagonal.specialize(T=f32)


def diagonal(a: Any, k: int = 0, *, out: Any = None) -> Any:
    """The diagonal that lies `k` above the main one, as a dense vector."""
    k = integer("diagonal", "k", k, -(2**31) + 1, 2**31 - 1)
    a, k = (a.T, -k) if isinstance(a, csc_array) else (as_csr("diagonal", "a", a), k)
    call = operands("diagonal", a, out=out)
    length = max(0, min(a.shape[0] + min(k, 0), a.shape[1] - max(k, 0)))
    find_diagonal(a.indptr, a.indices, a.data, call.output((length,), a.dtype), k, threads=length)
    return call.finish()


def spmv(a: Any, x: Any, *, out: Any = None) -> Any:
    """`a @ x` for a sparse matrix and a dense vector. A matrix that is not CSR is converted at each call."""
    a = as_csr("spmv", "a", a)
    call = operands("spmv", a, x=x, out=out)
    (x, data), (rows, cols) = call.arrays, a.shape
    check_array("spmv", "x", x, data.dtype, (cols,))
    multiply_vector(a._pattern, data, x, call.output((rows,), data.dtype))
    return call.finish()


def spmm(a: Any, x: Any, *, out: Any = None) -> Any:
    """`a @ x` for a sparse and a dense matrix. A matrix that is not CSR is converted at each call."""
    a = as_csr("spmm", "a", a)
    call = operands("spmm", a, x=x, out=out)
    x = call.arrays[0]
    _, columns = check_matrix("spmm", "x", x, (a.dtype,), f"({a.shape[1]}, columns)")
    check_array("spmm", "x", x, a.dtype, (a.shape[1], columns))
    _multiply(a, x, call.output((a.shape[0], columns), a.dtype))
    return call.finish()


def dsmm(x: Any, a: Any, *, out: Any = None) -> Any:
    """`x @ a` for a dense and a sparse matrix. A matrix that is not CSC is converted at each call."""
    check_sparse("dsmm", "a", a)
    call = operands("dsmm", a, x=x, out=out)
    x = call.arrays[0]
    rows, _ = check_matrix("dsmm", "x", x, (a.dtype,), f"(rows, {a.shape[0]})")
    check_array("dsmm", "x", x, a.dtype, (rows, a.shape[0]))
    result, transposed = call.output((rows, a.shape[1]), a.dtype), call.empty((a.shape[1], rows), a.dtype)
    _multiply(as_csr("dsmm", "a", a.T), x.T, transposed)
    result[...] = transposed.T
    return call.finish()


def _multiply(a: csr_array, x: ff.DeviceArray, out: ff.DeviceArray) -> None:
    if x.shape[1] == 1:
        multiply_vector(a._pattern, a.data, x[:, 0], out[:, 0])
    elif out.size:
        multiply_dense(a._pattern, a.data, x, out)
