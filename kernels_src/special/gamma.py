"""The gamma function and its near relations."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff

from .coefficients import DIGAMMA, DIGAMMA_FAR, DIGAMMA_ROOT, LOG_GAMMA_1, LOG_GAMMA_2, STIRLING
from .numerics import (
    Real,
    T,
    by_width,
    cos_pi,
    entry,
    fenced,
    is_pole,
    is_whole,
    modulo_two,
    polynomial,
    real,
    sin_pi,
    times_square,
)


@ff.func
def log_factorial(x: Real) -> Real:
    """log(gamma(1 + x)), for x from -1/2 to 3."""
    if x < 0.5:
        return x * polynomial(x, LOG_GAMMA_1)
    return _log_gamma_near_two(x - 1.0)


@ff.func
def _log_gamma_near_two(offset: Real) -> Real:
    return offset * polynomial(offset, LOG_GAMMA_2)


@ff.func
def _stirling_rest(x: Real) -> Real:
    """What Stirling's formula leaves out of log(gamma(x)), for x from 3."""
    inverse = 1.0 / x
    return inverse * polynomial(inverse * inverse, STIRLING)


@ff.func
def scaled_factorial(x: Real) -> Real:
    """gamma(1 + x) (e / x)^x, for x above 0. It goes from 1 to sqrt(2 pi x), so it never overflows."""
    if x < 3.0:
        return ff.exp(log_factorial(x) + x * (1.0 - ff.log(x)))
    return math.sqrt(math.tau) * ff.sqrt(x) * ff.exp(_stirling_rest(x))


@ff.func
def log_ratio(a: Real, b: Real) -> Real:
    """log(a / b) for positive numbers, whose quotient may be out of range."""
    ratio = a / b
    return ff.log(ratio) if 2.0**-120 < ratio < 2.0**120 else ff.log(a) - ff.log(b)


@ff.func
def log_share(a: Real, b: Real) -> Real:
    """log(a / (a + b)), for positive numbers."""
    return -ff.log1p(b / a) if b < a else log_ratio(a, a + b)


@ff.elementwise
def gammaln(x: Any) -> Any:
    """log |gamma(x)|"""
    t = real(x)
    size = abs(t)
    if not ff.isfinite(t):
        return t
    if is_pole(t):
        return math.inf
    if size < 0.5:
        return log_factorial(t) - ff.log(size)
    if size < 4.0:
        result = log_factorial(size - 1.0)
    else:
        result = (size - 0.5) * (ff.log(size) - 1.0) + (math.log(math.tau) / 2 - 0.5 + _stirling_rest(size))
    if t < 0.0:
        return -ff.log(abs(t * sin_pi(t)) * (1 / math.pi)) - result
    return result


@ff.elementwise
def gamma(x: Any) -> Any:
    """The gamma function: gamma(n + 1) = n!"""
    t = real(x)
    if ff.isnan(t) or (t < 0.0 and is_whole(t)):
        return math.nan
    if t == 0.0 or t > by_width(t, 35.0401, 171.6244):
        return ff.copysign(math.inf, t)
    if t < by_width(t, -42.0, -184.0):
        return ff.copysign(0.0, sin_pi(t))
    # The recurrence's factors are exact, so it loses less than Stirling's formula, and gives factorials.
    whole = ff.round(t)
    near_two = ff.exp(_log_gamma_near_two(t - whole))
    if whole >= 2.0:
        for k in range(int(whole) - 2, 0, -1):
            near_two *= t - k
        return near_two
    # Far to the left, the divisor overflows before the result underflows.
    scale = type(t)(2.0**-100 if t < -30.0 else 1.0)
    divisor = scale
    for k in range(2 - int(whole)):
        divisor *= t + k
    return near_two / divisor * scale


@ff.elementwise
def digamma(x: Any) -> Any:
    """The derivative of gammaln."""
    t = real(x)
    if t == 0.0 and not ff.isnan(t):
        return ff.copysign(math.inf, -ff.copysign(1.0, t))
    if ff.isnan(t) or is_pole(t):
        return math.nan
    if ff.isinf(t):
        return t
    shifted, rest = t, type(t)(0.0)
    if t < 0.0:
        shifted, rest = 1.0 - t, math.pi * cos_pi(t) / sin_pi(t)
    elif t < 1.0:
        shifted, rest = 1.0 + t, 1.0 / t
    inverse = 1.0 / shifted
    if shifted < 4.0:
        head, tail = entry(t, DIGAMMA_ROOT)
        return (shifted - head - tail) * polynomial(shifted, DIGAMMA) * inverse - rest
    return ff.log(shifted) - inverse * (0.5 + inverse * polynomial(inverse * inverse, DIGAMMA_FAR)) - rest


@ff.func
def _beta_parts(a: Real, b: Real) -> tuple[Real, Real]:
    """For positive numbers, a factor and a power: beta(a, b) = factor exp(power)."""
    small, large = ff.fmin(a, b), ff.fmax(a, b)
    share = small / large
    growth = scaled_factorial(large) / scaled_factorial(large + small)
    # large log1p(share), where the share may have underflowed.
    decay = large * ff.log1p(share) if share > 2.0**-60 else small
    return (1.0 + share) * growth * (scaled_factorial(small) / small), small * log_share(small, large) - decay


@ff.elementwise
def beta(a: T, b: T) -> Any:
    """gamma(a) gamma(b) / gamma(a + b)"""
    if ff.isnan(real(a)) or ff.isnan(real(b)):
        return math.nan
    low, high = ff.fmin(real(a), real(b)), ff.fmax(real(a), real(b))
    total = low + high
    if is_pole(high) or (is_pole(low) and not (is_whole(high) and -math.inf < total <= 0.0)):
        return math.inf
    if ff.isinf(total):
        return math.nan if ff.isinf(low) else ff.copysign(math.inf, sin_pi(low)) if low < 0.0 else 0.0
    # Reflection takes each negative case to a positive one, or to its reciprocal.
    first, second, scale, is_reciprocal = low, high, type(low)(1.0), False
    if low < 0.0:
        sine = sin_pi(low)
        if total > 0.0:
            first, second, scale, is_reciprocal = -low, total, math.pi / (-low * sine), True
        elif is_whole(low):
            first, scale = 1.0 - total, cos_pi(high)
        else:
            scale = sin_pi(fenced(modulo_two(low)) + fenced(modulo_two(high))) / sine
            if high > 0.0:
                first = 1.0 - total
            else:
                first, second, is_reciprocal = -low, -high, True
                scale *= -math.pi / sin_pi(high) * (1.0 / low + 1.0 / high)
    factor, power = _beta_parts(first, second)
    if is_reciprocal:
        return times_square(scale / factor, ff.exp(-0.5 * power))
    return times_square(scale * factor, ff.exp(0.5 * power))


@gammaln.derivative
def _gammaln_slope(x: Any) -> Any:
    return digamma(x)


@gamma.derivative
def _gamma_slope(x: Any) -> Any:
    return gamma(x) * digamma(x)
