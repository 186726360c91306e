"""Branch-free stand-ins for the f32 logarithms and the inverse hyperbolic functions."""

from __future__ import annotations

import math

from ...dsl import language as ff
from ...dsl.definitions import func
from ...dsl.language import f32, i32, u32
from .coefficients import LOG1P
from .exponential import LN2, LOG2_E
from .floats import (
    INFINITY,
    MAGNITUDE,
    ONE,
    by_operation,
    capped_abs,
    magnitude_bits,
    normalised_bits,
    power_of_two,
)

_ROOT_HALF = round(math.sqrt(0.5) * 2**24) + (125 << 23)
_LOG10_2 = math.log10(2)
_LOG10_2_HEAD = round(_LOG10_2 * 2**12) / 2**12
# From here on, adding 1 to a float changes nothing.
_HUGE = 2.0**26


@func
def split_log(x: f32) -> tuple[i32, f32]:
    """n and m such that |x| = 2^n m, with m between sqrt(1/2) and sqrt(2)."""
    bits = normalised_bits(x)
    n = i32(bits - _ROOT_HALF) >> 23
    return n, ff.bitcast(bits - u32(n << 23), f32)


@func
def log1p_near_zero(x: f32) -> f32:
    """For 1 + x between sqrt(1/2) and sqrt(2)."""
    p = LOG1P[4] + x * (LOG1P[5] + x * (LOG1P[6] + x * LOG1P[7]))
    return x + x * x * (LOG1P[0] + x * (LOG1P[1] + x * (LOG1P[2] + x * (LOG1P[3] + x * p))))


@func
def log_or_special(x: f32, logarithm: f32) -> f32:
    """`logarithm` if x is positive and finite, or else what any logarithm of x is."""
    bits = ff.bitcast(x, u32)
    special = -math.inf if bits & MAGNITUDE == 0 else x if bits == INFINITY else math.nan
    return logarithm if bits - 1 < INFINITY - 1 else special


@func
def log_f32(x: f32) -> f32:
    n, m = split_log(x)
    return log_or_special(x, f32(n) * LN2 + log1p_near_zero(m - 1.0))


@func
def log2_f32(x: f32) -> f32:
    n, m = split_log(x)
    return log_or_special(x, f32(n) + log1p_near_zero(m - 1.0) * LOG2_E)


@func
def log10_f32(x: f32) -> f32:
    n, m = split_log(x)
    # With one rounding at full size, powers of ten give whole numbers.
    rest = f32(n) * (_LOG10_2 - _LOG10_2_HEAD) + log1p_near_zero(m - 1.0) * math.log10(math.e)
    return log_or_special(x, f32(n) * _LOG10_2_HEAD + rest)


@func
def log1p_f32(x: f32) -> f32:
    total = 1.0 + x
    n = i32(ff.bitcast(total, u32) - _ROOT_HALF) >> 23
    # (1 + x) / 2^n - 1, without the rounding of `total`.
    scaled = ff.bitcast(ff.bitcast(x, u32) - u32(n << 23), f32)
    reduced = scaled + (power_of_two(-min(n, 64)) - 1.0)
    logarithm = f32(n) * LN2 + log1p_near_zero(x if n == 0 else reduced)
    return log_or_special(total, ff.copysign(logarithm, x))


@func
def asinh_f32(x: f32) -> f32:
    a = capped_abs(x, _HUGE)
    near = a + a * a / (1.0 + ff.sqrt(1.0 + a * a))
    return ff.copysign(ff.log1p(near if a < _HUGE else abs(x)) + (0.0 if a < _HUGE else LN2), x)


@func
def acosh_f32(x: f32) -> f32:
    a = capped_abs(x, _HUGE)
    t = a - 1.0
    near = t + ff.sqrt(t * (t + 2.0))
    result = ff.log1p(near if a < _HUGE else x) + (0.0 if a < _HUGE else LN2)
    return math.nan if ff.bitcast(x, i32) < ONE else result


@func
def atanh_f32(x: f32) -> f32:
    a = abs(x)
    inside = 0.5 * ff.log1p(2.0 * a / (1.0 - a))
    bits = magnitude_bits(x)
    return ff.copysign(inside if bits < ONE else math.inf if bits == ONE else math.nan, x)


STAND_INS = by_operation(log_f32, log2_f32, log10_f32, log1p_f32, asinh_f32, acosh_f32, atanh_f32)
