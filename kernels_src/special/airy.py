"""The Airy functions."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const

from . import coefficients as fits
from .numerics import (
    Real,
    cos_pi,
    entry,
    long_modulo_two,
    polynomial,
    product_excess,
    real,
    sin_pi,
    times_square,
)

_WAVES = -2.5
# Further out, even twice the precision can't place the waves. SciPy stops here too.
_LAST_WAVE = -(2.0**20)
# Ai has underflowed, and Bi overflowed, in every type.
_OUT_OF_RANGE = 110.0


@ff.func
def _power(x: Real, factor: Any) -> tuple[Real, Real]:
    """factor x^(3/2) as a head and a tail. As a phase or an exponent, it needs more than x's precision."""
    root = ff.sqrt(x)
    power = x * root
    power_tail = product_excess(x, root, power) - 0.5 * root * product_excess(root, root, x)
    factor_head, factor_tail = entry(x, factor)
    head = factor_head * power
    tail = product_excess(type(x)(factor_head), power, head) + factor_tail * power + factor_head * power_tail
    return head, tail


@ff.func
def _wave(depth: Real, second_kind: Const[bool]) -> Real:
    head, tail = _power(depth, fits.TWO_THIRDS_OVER_PI)
    phase, inverse = long_modulo_two(head, tail), 1 / math.pi / head
    p = polynomial(inverse, fits.AIRY_IN_PHASE)
    q = polynomial(inverse, fits.AIRY_QUADRATURE) * inverse
    sine, cosine = sin_pi(phase), cos_pi(phase)
    wave = (p - q) * cosine - (p + q) * sine if second_kind else (p + q) * cosine + (p - q) * sine
    return wave * ff.rsqrt(math.tau * ff.sqrt(depth))


@ff.elementwise
def airy_ai(x: Any) -> Any:
    """The solution of y'' = x y that decays."""
    t = real(x)
    if not ff.isfinite(t) or t < _LAST_WAVE:
        return math.nan
    if t < _WAVES:
        return _wave(-t, False)
    if t < 1.0:
        return polynomial(t, fits.AI)
    if t > _OUT_OF_RANGE:
        return 0.0
    head, tail = _power(t, fits.TWO_THIRDS)
    inverse_root = ff.rsqrt(t)
    return polynomial(inverse_root, fits.AI_FAR) * ff.sqrt(inverse_root) * (1.0 - tail) * ff.exp(-head)


@ff.elementwise
def airy_bi(x: Any) -> Any:
    """The solution of y'' = x y that grows, and is a quarter of a wave from airy_ai for negative x."""
    t = real(x)
    if not ff.isfinite(t) or t < _LAST_WAVE:
        return math.nan
    if t < _WAVES:
        return _wave(-t, True)
    if t < 1.0:
        return polynomial(t, fits.BI)
    if t < 5.0:
        return polynomial(t**3, fits.BI_FIRST) + t * polynomial(t**3, fits.BI_SECOND)
    if t > _OUT_OF_RANGE:
        return math.inf
    head, tail = _power(t, fits.TWO_THIRDS)
    factor = polynomial(2 / 3 / head, fits.BI_FAR) * ff.rsqrt(ff.sqrt(t)) * (1.0 + tail)
    return times_square(factor, ff.exp(0.5 * head))
