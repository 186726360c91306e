"""Stand-ins for the f32 exponentials, and the hyperbolic and error functions that are built on them."""

from __future__ import annotations

import math

from ...dsl import language as ff
from ...dsl.definitions import func
from ...dsl.language import f32, i32, u32
from .coefficients import ERF, ERF_TAIL, ERFC, EXP, EXP2, EXPM1, SINH, TANH
from .floats import by_operation, capped_abs, power_of_two, times_power_of_two

LN2 = math.log(2)
LOG2_E = 1 / LN2
# Short enough that its product with any exponent is exact, fused or not.
_LN2_HEAD = round(LN2 * 2**12) / 2**12
_LN2_FIXED = round(LN2 * 2**32)
# Adding this rounds to an integer n, and leaves n plus two exponent biases in the low bits.
_ROUNDER = 1.5 * 2**23 + 2 * 127


@func
def scale_by_rounded(x: f32, rounded: f32) -> f32:
    """x * 2^n, given n + _ROUNDER. Two factors reach both the subnormals and infinity."""
    bits = ff.bitcast(rounded, u32)
    half = bits >> 1
    return f32(x * ff.bitcast(half << 23, f32) * ff.bitcast((bits - half) << 23, f32))


@func
def exp_f32(x: f32) -> f32:
    """Needs IEEE arithmetic in the order written, so it is not for WGSL or fast maths."""
    x = 89.0 if x > 89.0 else x
    x = -104.0 if x < -104.0 else x
    rounded = x * LOG2_E + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_HEAD - n * (LN2 - _LN2_HEAD)
    p = EXP[0] + r * (EXP[1] + r * (EXP[2] + r * (EXP[3] + r * (EXP[4] + r * EXP[5]))))
    return scale_by_rounded(1.0 + r * p, rounded)


@func
def exp2_f32(x: f32) -> f32:
    """Needs IEEE arithmetic in the order written, so it is not for WGSL or fast maths."""
    x = 128.0 if x > 128.0 else x
    x = -151.0 if x < -151.0 else x
    rounded = x + _ROUNDER
    r = x - (rounded - _ROUNDER)
    p = EXP2[0] + r * (EXP2[1] + r * (EXP2[2] + r * (EXP2[3] + r * (EXP2[4] + r * EXP2[5]))))
    return scale_by_rounded(1.0 + r * p, rounded)


@func
def expm1_near_zero(x: f32) -> f32:
    """For |x| up to 0.5."""
    p = EXPM1[3] + x * (EXPM1[4] + x * EXPM1[5])
    return x + x * x * (EXPM1[0] + x * (EXPM1[1] + x * (EXPM1[2] + x * p)))


@func
def minus_ln2_times(fraction: u32, n: i32) -> f32:
    """x - n ln(2), given 32 bits of x's fraction. The whole parts cancel, as the result is under 0.5."""
    return f32(i32(fraction - u32(n) * _LN2_FIXED)) * 2.0**-32


@func
def split_exp(x: f32) -> tuple[i32, f32]:
    """n and q such that exp(x) = 2^n (1 + q), for |x| under 128."""
    small = abs(x) < 0.5
    n = i32(0.0 if small else ff.round(x * LOG2_E))
    reduced = minus_ln2_times(u32(i32(x * 2.0**24)) << 8, n)
    return n, expm1_near_zero(x if small else reduced)


@func
def expm1_f32(x: f32) -> f32:
    n, q = split_exp(ff.copysign(capped_abs(x, 20.0 if x < 0.0 else 89.0), x))
    far = times_power_of_two(q + (1.0 - power_of_two(-min(n, 64))), n)
    result = ff.copysign(q if n == 0 else far, x)
    return x if ff.isnan(x) else result


@func
def half_exp_abs(x: f32) -> f32:
    """exp(|x|) / 2, which is finite a little further than exp is."""
    n, q = split_exp(capped_abs(x, 90.0))
    return times_power_of_two(1.0 + q, n - 1)


@func
def sinh_f32(x: f32) -> f32:
    a = capped_abs(x, 1.0)
    z = a * a
    near = a + a * z * (SINH[0] + z * (SINH[1] + z * SINH[2]))
    half = half_exp_abs(x)
    result = ff.copysign(near if a < 1.0 else half - 0.25 / half, x)
    return x if ff.isnan(x) else result


@func
def cosh_f32(x: f32) -> f32:
    half = half_exp_abs(x)
    return x if ff.isnan(x) else half + 0.25 / half


@func
def tanh_f32(x: f32) -> f32:
    a = capped_abs(x, 10.0)
    z = a * a
    near = a + a * z * (TANH[0] + z * (TANH[1] + z * (TANH[2] + z * (TANH[3] + z * TANH[4]))))
    far = 1.0 - 2.0 / (ff.exp(2.0 * a) + 1.0)
    result = ff.copysign(near if a < 0.625 else far, x)
    return x if ff.isnan(x) else result


@func
def erf_f32(x: f32) -> f32:
    a = capped_abs(x, 4.0)
    z = a * a
    p = ERF[3] + z * (ERF[4] + z * (ERF[5] + z * ERF[6]))
    near = a + a * (ERF[0] + z * (ERF[1] + z * (ERF[2] + z * p)))
    # Down there the second term is subnormal, and may be flushed.
    near = a * (2 / math.sqrt(math.pi)) if a < 2.0**-100 else near
    t = a - 1.0
    q = ERF_TAIL[3] + t * (ERF_TAIL[4] + t * (ERF_TAIL[5] + t * ERF_TAIL[6]))
    far = 1.0 - ff.exp2(ERF_TAIL[0] + t * (ERF_TAIL[1] + t * (ERF_TAIL[2] + t * q)))
    result = ff.copysign(near if a < 1.0 else far, x)
    return x if ff.isnan(x) else result


@func
def erfc_f32(x: f32) -> f32:
    if ff.isnan(x) or x < 0.5:
        return 1.0 - ff.erf(x)
    a = capped_abs(x, 10.5)
    # exp magnifies the rounding of a float square a hundredfold, so square in fixed point.
    fixed = u32(a * 2.0**28)
    square = (ff.mulhi(fixed, fixed) << 8) | ((fixed * fixed) >> 24)
    n = i32(ff.round(a * a * LOG2_E))
    gaussian = 1.0 + expm1_near_zero(-minus_ln2_times(square, n))
    t = (a - 0.5) / (a + 2.0)
    p = ERFC[4] + t * (ERFC[5] + t * (ERFC[6] + t * (ERFC[7] + t * ERFC[8])))
    p = ERFC[0] + t * (ERFC[1] + t * (ERFC[2] + t * (ERFC[3] + t * p)))
    return times_power_of_two(gaussian / (math.sqrt(math.pi) * a + p), -n)


STAND_INS = by_operation(exp_f32, exp2_f32, expm1_f32, sinh_f32, cosh_f32, tanh_f32, erf_f32, erfc_f32)
