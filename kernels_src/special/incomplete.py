"""The regularised incomplete gamma and beta functions, and their inverses."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const

from .gamma import log_factorial, scaled_factorial
from .numerics import Real, T, by_width, epsilon, least_normal, real
from .tails import Tail, beta_tail, gamma_tail

_MAX_STEPS = 48


@ff.func
def _is_negative(x: Real) -> Any:
    """Or NaN, which a comparison may miss in WGSL."""
    return ff.isnan(x) or x < 0.0


@ff.func
def _probability(tail: Tail, lower: Const[bool]) -> Real:
    log = 0.0 if tail.log > 0.0 else tail.log
    return ff.exp(log) if tail.is_lower == lower else -ff.expm1(log)


@ff.func
def _incomplete_gamma(a: Real, x: Real, lower: Const[bool]) -> Real:
    none_below, all_below = x == 0.0 or ff.isinf(a), a == 0.0 or ff.isinf(x)
    if _is_negative(a) or _is_negative(x) or (none_below and all_below):
        return math.nan
    if none_below or all_below:
        return 1.0 if all_below == lower else 0.0
    return _probability(gamma_tail(a, x), lower)


@ff.elementwise
def gammainc(a: T, x: T) -> Any:
    """The integral of t^(a - 1) exp(-t) / gamma(a) from 0 to x."""
    return _incomplete_gamma(real(a), real(x), True)


@ff.elementwise
def gammaincc(a: T, x: T) -> Any:
    """1 - gammainc(a, x)"""
    return _incomplete_gamma(real(a), real(x), False)


@ff.func
def _incomplete_beta(a: Real, b: Real, x: Real) -> Real:
    none_below, all_below = b == 0.0 or ff.isinf(a), a == 0.0 or ff.isinf(b)
    if _is_negative(a) or _is_negative(b) or _is_negative(x) or x > 1.0 or (none_below and all_below):
        return math.nan
    if x == 0.0 or x == 1.0:
        return x
    if none_below or all_below:
        return 1.0 if all_below else 0.0
    return _probability(beta_tail(a, b, x, 1.0 - x), True) if ff.isfinite(a + b) else math.nan


@ff.elementwise
def betainc(a: T, b: T, x: T) -> Any:
    """The integral of t^(a - 1) (1 - t)^(b - 1) / beta(a, b) from 0 to x."""
    return _incomplete_beta(real(a), real(b), real(x))


@ff.func
def _below_quantile(a: Real, log_lower: Real) -> Real:
    """A point whose lower gamma tail is at most this. The tail is under x^a / a!, and under a normal one."""
    if a < 3.0:
        return ff.exp((log_lower + log_factorial(a)) / a)
    by_power = a * ff.exp((log_lower + ff.log(scaled_factorial(a))) / a - 1.0)
    return ff.fmax(by_power, a - ff.sqrt(a) * ff.sqrt(-2.0 * log_lower))


@ff.func
def _above_quantile(a: Real, log_upper: Real) -> Real:
    """A point whose upper gamma tail is at most this, by Chernoff's bound."""
    return a + ff.sqrt(a) * ff.sqrt(-2.0 * log_upper) - log_upper


@ff.func
def _quantile(tail_at: Any, shapes: Any, p: Real, low: Real, high: Real, point: Real) -> Real:
    """The point from `low` to `high` with the lower tail p, by Halley's method on the logarithms of both.

    The logarithm of each tail is concave in that of the point, so the steps can't cycle.
    """
    log_lower, log_upper, reach = ff.log(p), ff.log1p(-p), by_width(p, 80.0, 700.0)
    for count in range(_MAX_STEPS):
        tail = tail_at(shapes, point)
        slope, wanted = (tail.slope, log_lower) if tail.is_lower else (-tail.slope, log_upper)
        step = ff.clamp((wanted - tail.log) / slope, -reach, reach)
        bend = 0.5 * step * (tail.density_slope - slope)
        last, point = (
            point,
            ff.clamp(point * ff.exp(step / (1.0 + bend) if abs(bend) < 0.5 else step), low, high),
        )
        is_close = abs(step) * ff.fmax(tail.slope, 1.0) < ff.sqrt(epsilon(p))
        is_noise = abs(wanted - tail.log) <= -2.0 * epsilon(p) * wanted
        # A distribution that is only a few floats wide can make the point hop among them.
        if is_close or is_noise or abs(point - last) <= (2.0 + 0.25 * type(p)(count)) * epsilon(p) * last:
            return point
    return math.nan


@ff.func
def _gamma_tail_at(shapes: Any, x: Real) -> Tail:
    return gamma_tail(shapes[0], x)


@ff.func
def _gamma_quantile(a: Real, p: Real) -> Real:
    if _is_negative(a) or _is_negative(p) or p > 1.0:
        return math.nan
    if p == 0.0 or p == 1.0:
        return 0.0 if p == 0.0 else math.inf
    if a == 0.0 or ff.isinf(a):
        return math.nan
    low, high = _below_quantile(a, ff.log(p)), _above_quantile(a, ff.log1p(-p))
    if low < epsilon(a):
        return low
    return _quantile(_gamma_tail_at, (a,), p, low, high, low if p <= 0.5 or low < 0.3 else high)


@ff.elementwise
def gammaincinv(a: T, p: T) -> Any:
    """The x at which gammainc(a, x) is p."""
    return _gamma_quantile(real(a), real(p))


@ff.func
def _beta_tail_at(shapes: Any, odds: Real) -> Tail:
    return beta_tail(shapes[0], shapes[1], odds / (1.0 + odds), 1.0 / (1.0 + odds))


@ff.func
def _beta_quantile(a: Real, b: Real, p: Real) -> Real:
    if _is_negative(a) or _is_negative(b) or _is_negative(p) or a == 0.0 or b == 0.0 or p > 1.0:
        return math.nan
    if p == 0.0 or p == 1.0:
        return p
    if ff.isinf(a + b):
        return math.nan if ff.isinf(a) == ff.isinf(b) else 1.0 if a > b else 0.0
    # The odds are a ratio of two gamma variables, so bound each with half of the tail.
    log_lower, log_upper = ff.log(p) - math.log(2), ff.log1p(-p) - math.log(2)
    least, most = 2.0 * least_normal(p), 8.0 / epsilon(p)
    low = ff.clamp(_below_quantile(a, log_lower) / _above_quantile(b, log_lower), least, most)
    divisor = ff.fmax(_below_quantile(b, log_upper), least)
    high = ff.clamp(_above_quantile(a, log_upper) / divisor, least, most)
    odds = _quantile(_beta_tail_at, (a, b), p, low, high, low if p <= 0.5 else high)
    if odds == least:
        return 0.0
    return odds / (1.0 + odds) if odds < 1.0 else 1.0 - 1.0 / (1.0 + odds)


@ff.elementwise
def betaincinv(a: T, b: T, p: T) -> Any:
    """The x at which betainc(a, b, x) is p."""
    return _beta_quantile(real(a), real(b), real(p))


@ff.func
def _gamma_density(a: Real, x: Real) -> Real:
    if _is_negative(a) or _is_negative(x):
        return math.nan
    if a == 0.0 or x == 0.0 or not ff.isfinite(a + x):
        return ff.pow(x, a - 1.0) if x == 0.0 else 0.0
    tail = gamma_tail(a, x)
    return ff.exp(tail.log - ff.log(x)) * tail.slope


@ff.func
def _beta_density(a: Real, b: Real, x: Real) -> Real:
    if _is_negative(a) or _is_negative(b) or _is_negative(x) or x > 1.0:
        return math.nan
    if x == 0.0 or x == 1.0:
        return b * ff.pow(x, a - 1.0) if x == 0.0 else a * ff.pow(1.0 - x, b - 1.0)
    if a == 0.0 or b == 0.0 or ff.isinf(a + b):
        return 0.0
    tail = beta_tail(a, b, x, 1.0 - x)
    return ff.exp(tail.log - ff.log(x * (1.0 - x))) * tail.slope


# A series that has converged need not have done so in its slope along a shape, so those slopes are NaN.
@gammainc.derivative
def _gammainc_slopes(a: T, x: T) -> Any:
    return math.nan, _gamma_density(real(a), real(x))


@gammaincc.derivative
def _gammaincc_slopes(a: T, x: T) -> Any:
    return math.nan, -_gamma_density(real(a), real(x))


@gammaincinv.derivative
def _gammaincinv_slopes(a: T, p: T) -> Any:
    return math.nan, 1.0 / _gamma_density(real(a), gammaincinv(a, p))


@betainc.derivative
def _betainc_slopes(a: T, b: T, x: T) -> Any:
    return math.nan, math.nan, _beta_density(real(a), real(b), real(x))


@betaincinv.derivative
def _betaincinv_slopes(a: T, b: T, p: T) -> Any:
    return math.nan, math.nan, 1.0 / _beta_density(real(a), real(b), betaincinv(a, b, p))
