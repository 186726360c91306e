"""Dense linear algebra, as in `numpy.linalg` and `scipy.linalg`."""

from ..kernels_src.linalg.checks import LinAlgError

__all__ = [
    "LinAlgError",
]
