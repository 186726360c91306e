"""Random and quasi-random numbers. See docs/random.md."""

from ..kernels_src.random.counts import binomial, poisson
from ..kernels_src.random.direct import bernoulli, exponential, laplace, randint
from ..kernels_src.random.gammas import beta, chisquare, f, gamma, standard_t
from ..kernels_src.random.pcg import pcg64_randn, pcg64_uniform
from ..kernels_src.random.philox import philox4x32, philox_randn, philox_uniform, rand, randn
from ..kernels_src.random.quasi import halton, latin_hypercube, sobol
from ..kernels_src.random.shuffles import permutation
from ..kernels_src.random.threefry import threefry_randn, threefry_uniform
from ..kernels_src.random.weighted import categorical, multinomial
from ..kernels_src.random.xoshiro import xoshiro256_randn, xoshiro256_uniform

__all__ = [
    "bernoulli", "beta", "binomial", "categorical", "chisquare", "exponential", "f", "gamma", "halton",
    "laplace", "latin_hypercube", "multinomial", "pcg64_randn", "pcg64_uniform", "permutation", "philox4x32",
    "philox_randn", "philox_uniform", "poisson", "rand", "randint", "randn", "sobol", "standard_t",
    "threefry_randn", "threefry_uniform", "xoshiro256_randn", "xoshiro256_uniform",
]  # fmt: skip
