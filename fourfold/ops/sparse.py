"""Sparse matrices, and the ops on them."""

from ..kernels_src.sparse.formats import coo_array, csc_array, csr_array, from_dense
from ..kernels_src.sparse.incomplete import ic0, ilu0
from ..kernels_src.sparse.levels import level_schedule
from ..kernels_src.sparse.merges import add, divide, multiply, subtract
from ..kernels_src.sparse.products import diagonal, dsmm, spmm, spmv
from ..kernels_src.sparse.sparse_product import spgemm
from ..kernels_src.sparse.structured import decompress_24, matmul_24, prune_24
from ..kernels_src.sparse.triangular import spsolve_triangular

__all__ = [
    "add",
    "coo_array",
    "csc_array",
    "csr_array",
    "decompress_24",
    "diagonal",
    "divide",
    "dsmm",
    "from_dense",
    "ic0",
    "ilu0",
    "level_schedule",
    "matmul_24",
    "multiply",
    "prune_24",
    "spgemm",
    "spmm",
    "spmv",
    "spsolve_triangular",
    "subtract",
]
