"""Special functions, with SciPy's names. Kernels can call them too. See docs/special.md."""

from ..kernels_src.special.airy import airy_ai, airy_bi
from ..kernels_src.special.bessel import i0, i1, j0, j1, k0, k1, y0, y1
from ..kernels_src.special.gamma import beta, digamma, gamma, gammaln
from ..kernels_src.special.hypergeometric import hyp1f1, hyp2f1
from ..kernels_src.special.incomplete import betainc, betaincinv, gammainc, gammaincc, gammaincinv
from ..kernels_src.special.integrals import ellipe, ellipk, erf, erfc, erfinv, fresnel_c, fresnel_s
from ..kernels_src.special.legendre import eval_legendre, lpmv, sph_harm_real

__all__ = [
    "airy_ai", "airy_bi", "beta", "betainc", "betaincinv", "digamma", "ellipe", "ellipk", "erf", "erfc",
    "erfinv", "eval_legendre", "fresnel_c", "fresnel_s", "gamma", "gammainc", "gammaincc", "gammaincinv",
    "gammaln", "hyp1f1", "hyp2f1", "i0", "i1", "j0", "j1", "k0", "k1", "lpmv", "sph_harm_real", "y0", "y1",
]  # fmt: skip
