"""The error functions, Fresnel's integrals and the complete elliptic integrals."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff

from .coefficients import ERFINV, ERFINV_FAR, FRESNEL_C, FRESNEL_F, FRESNEL_G, FRESNEL_S
from .numerics import (
    Real,
    by_width,
    cos_pi,
    epsilon,
    long_modulo_two,
    modulo_two,
    polynomial,
    product_excess,
    real,
    sin_pi,
)

_FRESNEL_FAR = 1.5
# Enough for the means of 1 and 2^-512 to meet.
_MAX_MEANS = 16


@ff.elementwise
def erf(x: Any) -> Any:
    """The error function."""
    return ff.erf(real(x))


@ff.elementwise
def erfc(x: Any) -> Any:
    """1 - erf(x)"""
    return ff.erfc(real(x))


@ff.elementwise
def erfinv(x: Any) -> Any:
    """The inverse of erf."""
    t = real(x)
    if ff.isnan(t) or abs(t) > 1.0:
        return math.nan
    if abs(t) == 1.0:
        return ff.copysign(math.inf, t)
    depth = -ff.log((1.0 - t) * (1.0 + t))
    if depth < 5.0:
        return t * polynomial(depth, ERFINV)
    root = ff.sqrt(depth)
    return t * polynomial(1.0 / root, ERFINV_FAR) * root


@ff.func
def _half_square(x: Real) -> Real:
    """x^2 / 2, less an even number. As a phase, it needs every bit of the square."""
    if not 1.0 < abs(x) < by_width(x, 2.0**25, 2.0**54):
        return modulo_two(0.5 * x * x)
    square = x * x
    return long_modulo_two(0.5 * square, 0.5 * product_excess(abs(x), abs(x), square))


@ff.func
def _fresnel_far(x: Real, is_sine: ff.Const[bool]) -> Real:
    size = abs(x)
    if ff.isnan(x):
        return x
    if size > by_width(x, 2.0**25, 2.0**54):
        return ff.copysign(0.5, x)
    phase = _half_square(size)
    sine, cosine, inverse = sin_pi(phase), cos_pi(phase), 1.0 / size
    f, g = polynomial(inverse, FRESNEL_F), polynomial(inverse, FRESNEL_G)
    result = 0.5 - inverse * (f * cosine + g * sine if is_sine else g * cosine - f * sine)
    return -result if x < 0.0 else result


@ff.elementwise
def fresnel_s(x: Any) -> Any:
    """The integral of sin(pi t^2 / 2) from 0 to x."""
    t = real(x)
    if abs(t) < _FRESNEL_FAR:
        return t**3 * polynomial(t**4, FRESNEL_S)
    return _fresnel_far(t, True)


@ff.elementwise
def fresnel_c(x: Any) -> Any:
    """The integral of cos(pi t^2 / 2) from 0 to x."""
    t = real(x)
    if abs(t) < _FRESNEL_FAR:
        return t * polynomial(t**4, FRESNEL_C)
    return _fresnel_far(t, False)


@fresnel_s.derivative
def _fresnel_s_slope(x: Any) -> Any:
    return sin_pi(_half_square(real(x)))


@fresnel_c.derivative
def _fresnel_c_slope(x: Any) -> Any:
    return cos_pi(_half_square(real(x)))


@ff.func
def _elliptic(ratio: Real, sine_weight: Real) -> Real:
    """The integral of (cos^2 + sine_weight sin^2) / sqrt(cos^2 + ratio^2 sin^2) over a right angle.

    Gauss's transformation keeps its value and its form, and only adds positive numbers.
    """
    arithmetic, geometric, cosine_weight = type(ratio)(1.0), ratio, type(ratio)(1.0)
    for _ in range(_MAX_MEANS):
        total, gap = arithmetic + geometric, abs(arithmetic - geometric)
        mixed = (cosine_weight * geometric + sine_weight * arithmetic) / total
        cosine_weight, sine_weight = 0.5 * (cosine_weight + sine_weight), mixed
        arithmetic, geometric = 0.5 * total, ff.sqrt(arithmetic * geometric)
        if gap < 0.25 * ff.sqrt(epsilon(ratio)) * total:
            break
    return math.pi / 2 * (cosine_weight + sine_weight) / (arithmetic + geometric)


@ff.elementwise
def ellipk(m: Any) -> Any:
    """The complete elliptic integral of the first kind, for the parameter m = k^2."""
    t = real(m)
    if ff.isnan(t) or t > 1.0:
        return math.nan
    if t == 1.0 or ff.isinf(t):
        return math.inf if t > 0.0 else 0.0
    return _elliptic(ff.sqrt(1.0 - t), type(t)(1.0))


@ff.elementwise
def ellipe(m: Any) -> Any:
    """The complete elliptic integral of the second kind, for the parameter m = k^2."""
    t = real(m)
    if ff.isnan(t) or t > 1.0:
        return math.nan
    if t == 1.0 or ff.isinf(t):
        return abs(t)
    # A negative m turns the ellipse on its side. Turning it back keeps the weights from overflowing.
    root = ff.sqrt(1.0 - t)
    ratio = 1.0 / root if t < 0.0 else root
    return _elliptic(ratio, ratio * ratio) * (root if t < 0.0 else 1.0)
