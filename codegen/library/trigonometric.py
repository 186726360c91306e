"""Stand-ins for the f32 trigonometric functions and their inverses."""

from __future__ import annotations

import math

from ...dsl import language as ff
from ...dsl.definitions import func
from ...dsl.language import f32, i32, u32
from .coefficients import ASIN, ATAN, COS, SIN, TAN, TURNS_PER_RADIAN
from .floats import (
    INFINITY,
    LEAST_NORMAL,
    MANTISSA,
    ONE,
    SIGN,
    by_operation,
    capped_abs,
    magnitude_bits,
    power_of_two,
)

_HALF_PI = math.pi / 2
_HALF_PI_FIXED = round(_HALF_PI * 2**31)


@func
def funnel_left(high: u32, low: u32, count: u32) -> u32:
    """The upper word of a pair shifted left by `count` modulo 32."""
    return (high << (count & 31)) | ((low >> 1) >> (~count & 31))


@func
def turns_of(bits: u32) -> tuple[u32, u32]:
    """64 bits of the fraction of x / (2 pi), from the bits of x >= 0.5, by Payne and Hanek's method."""
    # Earlier bits of 1 / (2 pi) only add whole turns.
    skipped = (bits >> 23) - 126
    a, b = u32(TURNS_PER_RADIAN[0]), u32(TURNS_PER_RADIAN[1])
    c, d = u32(TURNS_PER_RADIAN[2]), u32(TURNS_PER_RADIAN[3])
    for word in ff.unroll(range(1, 5)):
        if skipped >= 32 * word:
            a, b, c, d = b, c, d, u32(TURNS_PER_RADIAN[word + 3])
    mantissa = (bits & MANTISSA) | LEAST_NORMAL
    middle = funnel_left(b, c, skipped)
    partial = mantissa * middle
    low = partial + ff.mulhi(mantissa, funnel_left(c, d, skipped))
    return mantissa * funnel_left(a, b, skipped) + ff.mulhi(mantissa, middle) + u32(low < partial), low


@func
def split_angle(x: f32) -> tuple[u32, f32]:
    """A quadrant, and an angle within pi / 4 of zero, that add up to |x|."""
    high, low = turns_of(magnitude_bits(x))
    # Past the middle of a quadrant, measure back from the next.
    backwards = u32(i32(high << 2) >> 31)
    quadrant = (high >> 30) - backwards
    upper, lower = ((high << 2) | (low >> 30)) ^ backwards, (low << 2) ^ backwards
    # No f32 is within 2^-30 quadrants of a multiple of pi / 2, so `upper` is never zero.
    zeros = ff.clz(upper)
    angle = f32(ff.mulhi(funnel_left(upper, lower, u32(zeros)), _HALF_PI_FIXED)) * power_of_two(-31 - zeros)
    small = abs(x) < math.pi / 4
    return 0 if small else quadrant, abs(x) if small else angle if backwards == 0 else -angle


@func
def shifted_sine(x: f32, quadrants: u32) -> f32:
    """sin(|x| + quadrants * pi / 2)."""
    quadrant, r = split_angle(x)
    quadrant += quadrants
    z = r * r
    sine = r + r * z * (SIN[0] + z * (SIN[1] + z * SIN[2]))
    cosine = 1.0 + z * (COS[0] + z * (COS[1] + z * (COS[2] + z * COS[3])))
    value = sine if quadrant & 1 == 0 else cosine
    return math.nan if not ff.isfinite(x) else value if quadrant & 2 == 0 else -value


@func
def times_sign(value: f32, x: f32) -> f32:
    """`value`, negated if x has its sign bit set."""
    return f32(ff.bitcast(ff.bitcast(value, u32) ^ (ff.bitcast(x, u32) & SIGN), f32))


@func
def sin_f32(x: f32) -> f32:
    return times_sign(shifted_sine(x, 0), x)


@func
def cos_f32(x: f32) -> f32:
    return shifted_sine(x, 1)


@func
def tan_f32(x: f32) -> f32:
    quadrant, r = split_angle(x)
    z = r * r
    tangent = r + r * z * (TAN[0] + z * (TAN[1] + z * (TAN[2] + z * (TAN[3] + z * (TAN[4] + z * TAN[5])))))
    result = times_sign(tangent if quadrant & 1 == 0 else -1.0 / tangent, x)
    return result if ff.isfinite(x) else math.nan


@func
def folded_asin(x: f32) -> f32:
    """asin |x| up to 0.5, and acos |x| above, where the series would be slow; NaN past 1."""
    a = abs(x)
    z = a * a if a <= 0.5 else 0.5 - 0.5 * a
    r = a if a <= 0.5 else ff.sqrt(z)
    angle = r + r * z * (ASIN[0] + z * (ASIN[1] + z * (ASIN[2] + z * (ASIN[3] + z * ASIN[4]))))
    return math.nan if magnitude_bits(x) > ONE else angle if a <= 0.5 else 2.0 * angle


@func
def asin_f32(x: f32) -> f32:
    angle = folded_asin(x)
    return ff.copysign(angle if abs(x) <= 0.5 else _HALF_PI - angle, x)


@func
def acos_f32(x: f32) -> f32:
    angle = ff.copysign(folded_asin(x), x)
    return _HALF_PI - angle if abs(x) <= 0.5 else angle if x > 0.0 else math.pi + angle


@func
def atan_to_one(t: f32) -> f32:
    """For t from 0 to 1."""
    z = t * t
    p = ATAN[4] + z * (ATAN[5] + z * (ATAN[6] + z * ATAN[7]))
    return t + t * z * (ATAN[0] + z * (ATAN[1] + z * (ATAN[2] + z * (ATAN[3] + z * p))))


@func
def atan_f32(x: f32) -> f32:
    a = capped_abs(x, 2.0**30)
    angle = atan_to_one(a if a <= 1.0 else 1.0 / a)
    result = ff.copysign(angle if a <= 1.0 else _HALF_PI - angle, x)
    return x if ff.isnan(x) else result


@func
def atan2_f32(y: f32, x: f32) -> f32:
    x_bits, y_bits = magnitude_bits(x), magnitude_bits(y)
    low, high = min(x_bits, y_bits), max(x_bits, y_bits)
    # WGSL divides only by 2^-126 to 2^126. The bits of subnormals are in proportion to their values.
    scale = 0.25 if high >= 253 << 23 else 1.0
    above = f32(low) if high < LEAST_NORMAL else ff.bitcast(low, f32) * scale
    below = f32(high) if high < LEAST_NORMAL else ff.bitcast(high, f32) * scale
    angle = atan_to_one(0.0 if low == 0 else 1.0 if low == high else above / below)
    angle = _HALF_PI - angle if y_bits > x_bits else angle
    angle = math.pi - angle if ff.bitcast(x, i32) < 0 else angle
    return ff.copysign(math.nan if high > INFINITY else angle, y)


STAND_INS = by_operation(sin_f32, cos_f32, tan_f32, asin_f32, acos_f32, atan_f32, atan2_f32)
