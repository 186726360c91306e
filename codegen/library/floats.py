"""Stand-ins that work on the bits of an f32, and the helpers that the other maths stand-ins share.

A WGSL driver may regroup float arithmetic, flush subnormals, and assume that nothing is NaN or infinite.
So stand-ins test for special values by their bits, and do in integers whatever has to cancel exactly.
"""

from __future__ import annotations

import math
from typing import Any

from ...dsl import language as ff
from ...dsl.definitions import Func, func
from ...dsl.language import f32, i32, u32

SIGN = 0x80000000
MAGNITUDE = 0x7FFFFFFF
MANTISSA = 0x007FFFFF
# Magnitudes sort as their bits do, with NaN above infinity.
LEAST_NORMAL = 0x00800000
ONE = 0x3F800000
INFINITY = 0x7F800000


@func
def magnitude_bits(x: f32) -> u32:
    return u32(ff.bitcast(x, u32) & MAGNITUDE)


@func
def normalised_bits(x: f32) -> u32:
    """The bits of |x| if the exponent field went on below 1, wrapping, so that nothing was subnormal."""
    bits = magnitude_bits(x)
    return u32(ff.bitcast(f32(i32(bits)), u32) - (149 << 23) if bits < LEAST_NORMAL else bits)


@func
def capped_abs(x: f32, limit: f32) -> f32:
    """The lesser of |x| and `limit`; `limit` for NaN."""
    return f32(ff.bitcast(min(ff.bitcast(x, u32) & MAGNITUDE, ff.bitcast(limit, u32)), f32))


@func
def power_of_two(n: i32) -> f32:
    """2^n, for n from -126 to 127."""
    return f32(ff.bitcast((n + 127) << 23, f32))


@func
def times_power_of_two(x: f32, n: i32) -> f32:
    """x * 2^n, for a result within 2^-200 to 2^200 in size. It overflows and underflows as a product does."""
    half = n >> 1
    return f32(ff.bitcast(ff.bitcast(x, u32) + u32(half << 23), f32)) * power_of_two(n - half)


@func
def isnan_f32(x: f32) -> bool:
    return bool(ff.bitcast(x, u32) & MAGNITUDE > INFINITY)


@func
def isinf_f32(x: f32) -> bool:
    return bool(ff.bitcast(x, u32) & MAGNITUDE == INFINITY)


@func
def isfinite_f32(x: f32) -> bool:
    return bool(ff.bitcast(x, u32) & MAGNITUDE < INFINITY)


@func
def copysign_f32(x: f32, sign: f32) -> f32:
    return f32(ff.bitcast((ff.bitcast(x, u32) & MAGNITUDE) | (ff.bitcast(sign, u32) & SIGN), f32))


@func
def fmod_f32(x: f32, y: f32) -> f32:
    """Long division of the mantissas, 8 bits a pass, in 32 passes at most."""
    x_bits, y_bits = magnitude_bits(x), magnitude_bits(y)
    if x_bits >= INFINITY or y_bits > INFINITY or y_bits == 0:
        return math.nan
    if x_bits < y_bits:
        return x
    # One less than the exponent field, so that subnormals and the least normals both have 0.
    x_scale, y_scale = max(x_bits >> 23, 1) - 1, max(y_bits >> 23, 1) - 1
    divisor = y_bits - (y_scale << 23)
    rest = (x_bits - (x_scale << 23)) % divisor
    while x_scale > y_scale:
        step = min(x_scale - y_scale, 8)
        rest = (rest << step) % divisor
        x_scale -= step
    shift = min(u32(ff.clz(rest) - 8), y_scale)
    bits = 0 if rest == 0 else ((y_scale - shift) << 23) + (rest << shift)
    return ff.copysign(f32(ff.bitcast(bits, f32)), x)


@func
def encode_f16_f32(x: f32) -> u32:
    bits = magnitude_bits(x)
    normal = bits >= 113 << 23
    wide = bits - (112 << 23) if normal else (bits & MANTISSA) | LEAST_NORMAL
    dropped = min(126 - min(bits >> 23, 113), 25)
    # Just under a half, and the last bit kept, carry exactly when rounding to even goes up.
    rounded = (wide + (u32(MAGNITUDE) >> (32 - dropped)) + ((wide >> dropped) & 1)) >> dropped
    half = 0x7E00 if bits > INFINITY else min(rounded, 0x7C00)
    return u32(half | ((ff.bitcast(x, u32) >> 16) & 0x8000))


@func
def decode_f16_f32(half: u32) -> f32:
    bits = half & 0x7FFF
    normal = (bits << 13) + (224 << 23 if bits >= 0x7C00 else 112 << 23)
    subnormal = ff.bitcast(f32(i32(bits)) * 2.0**-24, u32)
    return f32(ff.bitcast((subnormal if bits < 0x0400 else normal) | ((half & 0x8000) << 16), f32))


@func
def encode_bf16_f32(x: f32) -> u32:
    bits = ff.bitcast(x, u32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return u32(((bits & SIGN) | 0x7FC00000 if bits & MAGNITUDE > INFINITY else rounded) >> 16)


@func
def decode_bf16_f32(half: u32) -> f32:
    return f32(ff.bitcast(half << 16, f32))


def by_operation(*functions: Func[..., Any]) -> dict[str, Func[..., Any]]:
    """Functions named `<op>_f32`, keyed by op."""
    return {function.source.function.__name__.removesuffix("_f32"): function for function in functions}


STAND_INS = by_operation(
    isnan_f32,
    isinf_f32,
    isfinite_f32,
    copysign_f32,
    fmod_f32,
    encode_f16_f32,
    decode_f16_f32,
    encode_bf16_f32,
    decode_bf16_f32,
)
