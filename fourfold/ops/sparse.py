"""Sparse matrices, and the ops on them."""

from ..kernels_src.sparse.formats import coo_array, csc_array, csr_array, from_dense
from ..kernels_src.sparse.merges import add, divide, multiply, subtract
from ..kernels_src.sparse.products import diagonal, dsmm, spmm, spmv
from ..kernels_src.sparse.sparse_product import spgemm

__all__ = [
    "add",
    "coo_array",
    "csc_array",
    "csr_array",
    "diagonal",
    "divide",
    "dsmm",
    "from_dense",
    "multiply",
    "spgemm",
    "spmm",
    "spmv",
    "subtract",
]
