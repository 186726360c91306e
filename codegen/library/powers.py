"""Stand-ins for f32 powers and roots."""

from __future__ import annotations

import math

from ...dsl import language as ff
from ...dsl.definitions import func
from ...dsl.language import f32, i32, u32
from .coefficients import CBRT, LOG2_RATIO
from .exponential import LN2, expm1_near_zero
from .floats import (
    INFINITY,
    LEAST_NORMAL,
    ONE,
    by_operation,
    capped_abs,
    magnitude_bits,
    normalised_bits,
    power_of_two,
    times_power_of_two,
)
from .logarithmic import split_log

# 2 / ln(2) in units of 2^-11. LOG2_RATIO holds the rest.
_SLOPE = 5909


@func
def long_log2(m: f32) -> tuple[f32, f32]:
    """log2(m) as a head of 12 bits and a tail, for m between sqrt(1/2) and sqrt(2)."""
    # The series is in s = (m - 1) / (m + 1). Its first term is divided out in integers, with a remainder.
    fixed = i32(m * 2.0**24)
    above, below = fixed - (1 << 24), fixed + (1 << 24)
    s = f32(above) / f32(below)
    shift = ff.clz(abs(above)) - 8
    quotient = i32(s * f32(_SLOPE) * power_of_two(shift))
    remainder = i32(u32(above << shift) * _SLOPE - u32(quotient) * u32(below))
    unit = power_of_two(-11 - shift)
    z = s * s
    p = LOG2_RATIO[0] + z * (LOG2_RATIO[1] + z * (LOG2_RATIO[2] + z * (LOG2_RATIO[3] + z * LOG2_RATIO[4])))
    return f32(quotient) * unit, f32(remainder) / f32(below) * unit + s * p


@func
def fraction_bits(x: f32) -> u32:
    """x modulo 1, in units of 2^-32."""
    return u32(i32((x - ff.round(x)) * 2.0**31)) << 1


@func
def positive_power(x: f32, y: f32) -> f32:
    """|x|^y = 2^(y log2 |x|), for finite x other than 0, and |y| up to 2^40."""
    n, m = split_log(x)
    head, tail = long_log2(m)
    estimate = y * (f32(n) + (head + tail))
    if abs(estimate) > 160.0:
        return math.inf if estimate > 0.0 else 0.0
    # Factors of 12 bits have exact products, whose fractions add exactly as integers.
    y_head = ff.bitcast(ff.bitcast(y, u32) & 0xFFFFF000, f32)
    y_tail = y - y_head
    fixed = fraction_bits(y_head * f32(n)) + fraction_bits(y_tail * f32(n))
    fixed += fraction_bits(y_head * head) + fraction_bits(y_tail * head) + fraction_bits(y * tail)
    fraction = f32(i32(fixed)) * 2.0**-32
    return times_power_of_two(1.0 + expm1_near_zero(fraction * LN2), i32(ff.round(estimate - fraction)))


@func
def whole_power(x: f32, count: i32) -> f32:
    power = f32(1.0)
    while count > 0:
        power = power * x if count & 1 == 1 else power
        x *= x
        count >>= 1
    return power


@func
def pow_f32(x: f32, y: f32) -> f32:
    x_bits, y_bits = magnitude_bits(x), magnitude_bits(y)
    if y_bits == 0 or ff.bitcast(x, u32) == ONE:
        return 1.0
    if x_bits > INFINITY or y_bits > INFINITY:
        return math.nan
    # Any larger exponent, infinity too, is even and takes every base but -1 out of range.
    y = ff.copysign(capped_abs(y, 2.0**40), y)
    whole = ff.trunc(y) == y
    if x_bits == 0 or x_bits == INFINITY:
        power = math.inf if (x_bits == 0) == (ff.bitcast(y, i32) < 0) else 0.0
    elif ff.bitcast(x, i32) < 0 and not whole:
        return math.nan
    elif whole and y > 0.0 and y * f32(max(23 - ff.ctz(x_bits | LEAST_NORMAL), 1)) < 24.0:
        # The result may fit in 24 bits, and then multiplication finds it exactly.
        power = whole_power(abs(x), i32(y))
    else:
        power = positive_power(x, y)
    odd = whole and ff.trunc(0.5 * y) != 0.5 * y and y_bits >= ONE
    return ff.copysign(power, x if odd else 1.0)


@func
def hypot_f32(x: f32, y: f32) -> f32:
    x_bits, y_bits = magnitude_bits(x), magnitude_bits(y)
    larger = max(x_bits, y_bits)
    # Bring the larger to where its square neither overflows nor underflows.
    n = min(max(i32(larger >> 23) - 127, -126), 126)
    scale = power_of_two(-n)
    a, b = x * scale, y * scale
    length = ff.sqrt(a * a + b * b) * power_of_two(n)
    return math.inf if x_bits == INFINITY or y_bits == INFINITY else math.nan if larger > INFINITY else length


@func
def cbrt_f32(x: f32) -> f32:
    # |x| = 8^n m, with m from 1 to 8. The offset of 150 keeps the dividend positive.
    bits = normalised_bits(x)
    n = i32(((bits + (23 << 23)) >> 23) // 3) - 50
    m = ff.bitcast(bits - u32((3 * n) << 23), f32)
    root = CBRT[0] + m * (CBRT[1] + m * (CBRT[2] + m * CBRT[3]))
    root += (m / (root * root) - root) * (1 / 3)
    root += (m / (root * root) - root) * (1 / 3)
    result = ff.copysign(root * power_of_two(n), x)
    return result if magnitude_bits(x) - 1 < INFINITY - 1 else x


STAND_INS = by_operation(pow_f32, hypot_f32, cbrt_f32)
