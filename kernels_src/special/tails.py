"""The tails of the gamma and beta distributions. Gamma is beta's limit, so the two share their methods."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fourfold import lang as ff

from .coefficients import ATANH, GAUSS_NODES, GAUSS_WEIGHTS, STIRLING, UNIFORM
from .gamma import log_factorial, log_ratio, scaled_factorial
from .numerics import Real, by_width, entry, epsilon, polynomial

# No series or fraction needs half as many in the region that it is used for.
_MAX_TERMS = 400
# A shape below this puts nearly all its mass next to the edge, and takes a series.
_SMALL_SHAPE = 0.5
# Shapes from these on make the continued fraction slow within four standard deviations of the mean.
_LARGE_GAMMA, _LARGE_BETA = 20.0, 200.0


class Tail(NamedTuple):
    """One tail. Its logarithm is accurate enough to give the other tail too.

    The slopes are those of logarithms along u, which is log(x) for gamma, and log(x / (1 - x)) for beta.
    """

    is_lower: Any
    log: Real
    # Without its sign.
    slope: Real
    density_slope: Real


@ff.func
def _deviance(a: Real, x: Real, excess: Real) -> Real:
    """x - a - a log(x / a), given excess = x - a."""
    v = 0.5 * excess / (a + 0.5 * excess)
    if -0.6 * a < excess < 1.9 * a:
        return v * (excess - a * (2.0 * v * v * polynomial(v * v, ATANH)))
    return excess - a * log_ratio(x, a)


@ff.func
def _continued_fraction(inverse_a: Real, bx: Real, x: Real, shortfall: Real) -> Real:
    """x^a (1 - x)^b / (beta(a, b) betainc(a, b, x)), given shortfall = a - (a + b) x.

    This is the even part of Gauss's fraction, in terms that don't cancel and allow an infinite a or b.
    """
    total = (shortfall + 1.0) / (1.0 + inverse_a)
    change, ratio = type(x)(-1.0), type(x)(0.0)
    for step in range(1, _MAX_TERMS):
        n = type(x)(step)
        shrink = 1.0 / (1.0 + (2.0 * n - 1.0) * inverse_a)
        common = n * (bx - n * x) * shrink
        above = common * shrink * (1.0 + (n - 1.0) * inverse_a) * (x + (bx + (n - 1.0) * x) * inverse_a)
        weight = (1.0 + n * inverse_a) / (1.0 + (2.0 * n + 1.0) * inverse_a)
        below = n + common * inverse_a + weight * (shortfall + 1.0 + n * (2.0 - x))
        carried = above * ratio
        ratio = 1.0 / (below + carried)
        change = above * ratio if step == 1 else -change * carried * ratio
        total += change
        if abs(change) <= 0.125 * epsilon(x) * total:
            return total
    return math.nan


@ff.func
def _edge_series(a: Real, bx: Real, x: Real) -> Real:
    """The sum from n = 1 of a (1 - b)_n x^n / (n! (a + n))."""
    term, total = type(x)(1.0), type(x)(0.0)
    for step in range(1, _MAX_TERMS):
        term *= x - bx / step
        total += term / (a + step)
        if abs(term) < epsilon(x):
            break
    return a * total


@ff.func
def _uniform_series(a: Real, eta: Real) -> Real:
    """The series of Temme's uniform expansion, whose coefficients come from integrating UNIFORM by parts."""
    taylor, inverse = entry(a, UNIFORM), 1.0 / a
    total, last, before = type(a)(0.0), type(a)(0.0), type(a)(0.0)
    for n in ff.unroll(range(len(taylor) - 1, 0, -1)):
        last, before = taylor[n] + (n + 1) * inverse * before, last
        total = total * eta + last
    return total


@ff.func
def gamma_tail(a: Real, x: Real) -> Tail:
    """For positive, finite numbers."""
    is_lower, zero = x < ff.fmax(a, 1.0), type(x)(0.0)
    if is_lower and a < _SMALL_SHAPE:
        rest = _edge_series(a, x, zero)
        log, slope = a * ff.log(x) - log_factorial(a) + ff.log1p(rest), a * ff.exp(-x) / (1.0 + rest)
    else:
        deviance, factorial = _deviance(a, x, x - a), scaled_factorial(a)
        if a >= _LARGE_GAMMA and deviance < 8.0:
            root, height = ff.sqrt(deviance), ff.exp(-deviance) / factorial
            side = -1.0 if is_lower else 1.0
            tail = 0.5 * ff.erfc(root) + side * height * _uniform_series(a, side * root * ff.sqrt(2.0 / a))
            log, slope = ff.log(tail), a * height / tail
        elif deviance > 2.0**20:
            log, slope = -deviance, abs(x - a)
        else:
            inverse, bx, edge = (1.0 / a, x, zero) if is_lower else (zero, a, zero + 1.0)
            slope = _continued_fraction(inverse, bx, edge, a - x if is_lower else x - a)
            log = ff.log(a / factorial / slope) - deviance
    return Tail(is_lower, log, slope, a - x)


@ff.func
def _stirling_rest_change(x: Real, step: Real) -> Real:
    """How the rest of Stirling's formula changes from x to x + step, by divided differences."""
    terms, first, second = entry(x, STIRLING), 1.0 / x, 1.0 / (x + step)
    value, slope = type(x)(terms[-1]), type(x)(0.0)
    for k in ff.unroll(range(len(terms) - 2, 0, -1)):
        slope = slope * (first * first) + value
        value = value * (second * second) + terms[k]
    return -step * first * second * (value + first * (first + second) * slope)


@ff.func
def _log_rising(b: Real, a: Real, x: Real) -> Real:
    """log(x^a gamma(b + a) / gamma(b)), with an error in proportion to a, however small that is."""
    growth = type(a)(0.0)
    for _ in range(3):
        if b < 3.0:
            growth += a / b * (1.0 + growth)
            b += 1.0
    share = a / b
    flatness = ff.log1p(share) / share if share > epsilon(a) else 1.0
    stirling = a * ((1.0 - 0.5 / b) * flatness - 1.0 + ff.log((a + b) * x))
    return stirling + _stirling_rest_change(b, a) - ff.log1p(growth)


@ff.func
def _density_ratio(a: Real, b: Real, x: Real, y: Real, shortfall: Real, w: Real) -> Real:
    """The beta density at x - x y w, over that at x."""
    one, down, up = type(x)(1.0), 1.0 - y * w, 1.0 + x * w
    decay = a * _deviance(one, down, -y * w) + b * _deviance(one, up, x * w) + shortfall * w
    return ff.exp(-decay) / (down * up)


@ff.func
def _typed(x: Real, table: Any) -> Any:
    """A table's numbers in the type of x, which a run-time index needs."""
    numbers: Any = ()
    for number in entry(x, table):
        numbers = (*numbers, type(x)(number))
    return numbers


@ff.func
def _quadrature(a: Real, b: Real, x: Real, y: Real, shortfall: Real) -> Real:
    """As `_continued_fraction`, by integrating a narrow bell from x down to where it is negligible."""
    spread = ff.sqrt(a * y * y + b * x * x)
    distance = shortfall / spread
    width = (ff.sqrt(distance * distance + by_width(x, 40.0, 92.0)) - distance) / spread
    nodes, weights, total = _typed(x, GAUSS_NODES), _typed(x, GAUSS_WEIGHTS), type(x)(0.0)
    # Unrolled, its branches would be more than a browser's software driver can compile.
    for k in range(len(nodes) - 1, -1, -1):
        total += weights[k] * _density_ratio(a, b, x, y, shortfall, nodes[k] * width)
    return 1.0 / (total * width)


@ff.func
def beta_tail(a: Real, b: Real, x: Real, y: Real) -> Tail:
    """For positive, finite numbers. y is 1 - x; only the lesser of the two need be exact."""
    small, large, total = ff.fmin(a, b), ff.fmax(a, b), a + b
    # Where the device keeps this rounding error and fuses the product, large shapes lose less.
    lost = large - total + small
    density_slope = ff.fma(-total, x, a) - lost * x if x < y else ff.fma(total, y, -b) + lost * y
    is_lower, shortfall = density_slope >= x - y, density_slope
    if not is_lower:
        a, b, x, y, shortfall = b, a, y, x, -shortfall
    if a < _SMALL_SHAPE:
        rest = _edge_series(a, b * x, x)
        log = _log_rising(b, a, x) - log_factorial(a) + ff.log1p(rest)
        slope = a * ff.exp(b * ff.log1p(-x)) / (1.0 + rest)
    else:
        deviance = _deviance(a, total * x, -shortfall) + _deviance(b, total * y, shortfall)
        if small >= _LARGE_BETA and deviance < 8.0:
            slope = _quadrature(a, b, x, y, shortfall)
        elif deviance > 2.0**20:
            slope = shortfall
        else:
            slope = _continued_fraction(1.0 / a, b * x, x, shortfall)
        growth = scaled_factorial(total) / scaled_factorial(large) / (1.0 + small / large)
        log = ff.log(small / scaled_factorial(small) * growth / slope) - deviance
    return Tail(is_lower, log, slope, density_slope)
