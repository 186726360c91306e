"""Dense linear algebra, as in `numpy.linalg` and `scipy.linalg`."""

from ..kernels_src.linalg.banded import solve_banded
from ..kernels_src.linalg.checks import LinAlgError
from ..kernels_src.linalg.cholesky import cholesky
from ..kernels_src.linalg.determinants import det, slogdet
from ..kernels_src.linalg.functions import expm, fractional_matrix_power, logm, signm, sqrtm
from ..kernels_src.linalg.least_squares import lstsq, matrix_rank, pinv, polar
from ..kernels_src.linalg.lu import lu_factor
from ..kernels_src.linalg.norms import cond, norm
from ..kernels_src.linalg.parlett import funm
from ..kernels_src.linalg.qr import qr
from ..kernels_src.linalg.schur import eig, qz, rsf2csf, schur
from ..kernels_src.linalg.spectra import eigh, svd
from ..kernels_src.linalg.structure import diag, diagflat, khatri_rao, kron, trace, tril, triu
from ..kernels_src.linalg.systems import inv, solve, solve_triangular

__all__ = [
    "LinAlgError",
    "cholesky",
    "cond",
    "det",
    "diag",
    "diagflat",
    "eig",
    "eigh",
    "expm",
    "fractional_matrix_power",
    "funm",
    "inv",
    "khatri_rao",
    "kron",
    "logm",
    "lstsq",
    "lu_factor",
    "matrix_rank",
    "norm",
    "pinv",
    "polar",
    "qr",
    "qz",
    "rsf2csf",
    "schur",
    "signm",
    "slogdet",
    "solve",
    "solve_banded",
    "solve_triangular",
    "sqrtm",
    "svd",
    "trace",
    "tril",
    "triu",
]
