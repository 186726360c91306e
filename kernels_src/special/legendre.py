"""Legendre functions and spherical harmonics, by recurrence in the degree."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const, i32

from .numerics import Real, T, is_whole, real

MAX_DEGREE = 2**14
# A factor and the polynomial may each leave the range of floats where their product does not.
_SHIFT = 32


@ff.func
def _is_index(n: Real) -> Any:
    return ff.isfinite(n) and is_whole(n) and abs(n) <= MAX_DEGREE


@ff.func
def _degree(n: Real) -> Any:
    """The degrees n and -1 - n have the same function."""
    return int(n) if n >= 0 else -1 - int(n)


@ff.func
def _gegenbauer(steps: i32, order: i32, x: Real, gap: Real) -> tuple[Real, Any]:
    """The order-th derivative of P[steps + order] at x, over that at 1, and a power of 2 to scale it by.

    `gap` is 1 - |x|. Near 1 the recurrence runs on differences, which loses less.
    """
    size = -x if x < 0.0 else x
    value, other, exponent = type(x)(1.0), type(x)(0.0), 0
    for k in range(steps):
        weight = type(x)(k) / type(x)(k + 2 * order + 1)
        if size < 0.5:
            value, other = (1.0 + weight) * size * value - weight * other, value
        else:
            other = weight * other - (1.0 + weight) * gap * value
            value += other
        if abs(value) + abs(other) < 2.0**-_SHIFT:
            value, other, exponent = value * 2.0**_SHIFT, other * 2.0**_SHIFT, exponent - _SHIFT
    return -value if x < 0.0 and steps & 1 == 1 else value, exponent


@ff.func
def _associated(n: i32, m: i32, x: Real, gap: Real, sine: Real, normalised: Const[bool]) -> Real:
    """P[n, m](x), for |m| up to n. If `normalised`, it is times sqrt((n - m)! / (n + m)!)."""
    factor, exponent = type(x)(1.0), 0
    for k in range(1, abs(m) + 1):
        pair = type(x)((n + k) * (n - k + 1))
        factor *= (1.0 if m < 0 else -ff.sqrt(pair) if normalised else -pair) * sine / type(x)(2 * k)
        if abs(factor) > 2.0**_SHIFT:
            factor, exponent = factor * 2.0**-_SHIFT, exponent + _SHIFT
        elif abs(factor) < 2.0**-_SHIFT:
            factor, exponent = factor * 2.0**_SHIFT, exponent - _SHIFT
    value, more = _gegenbauer(n - abs(m), abs(m), x, gap)
    value, exponent = value * factor, exponent + more
    for _ in range(min(abs(exponent) // _SHIFT, 70)):
        value *= 2.0**_SHIFT if exponent > 0 else 2.0**-_SHIFT
    return value


@ff.elementwise
def eval_legendre(n: Any, x: Any) -> Any:
    """The Legendre polynomial of degree n."""
    t = real(x)
    if not _is_index(real(n)) or ff.isnan(t):
        return math.nan
    return _gegenbauer(_degree(real(n)), 0, t, 1.0 - abs(t))[0]


@ff.elementwise
def lpmv(m: Any, n: Any, x: Any) -> Any:
    """The associated Legendre function of order m and degree n, with the factor (-1)^m."""
    t = real(x)
    if not (_is_index(real(m)) and _is_index(real(n))) or ff.isnan(t) or (m != 0 and abs(t) > 1.0):
        return math.nan
    order, degree = int(real(m)), _degree(real(n))
    if abs(order) > degree:
        return 0.0 if order > 0 else math.nan
    return _associated(degree, order, t, 1.0 - abs(t), ff.sqrt(abs((1.0 - t) * (1.0 + t))), False)


@ff.elementwise
def sph_harm_real(n: Any, m: Any, theta: T, phi: T) -> Any:
    """The real, Schmidt semi-normalised spherical harmonic. `theta` is the angle from the pole."""
    polar, azimuth = real(theta), real(phi)
    if (
        not (_is_index(real(n)) and _is_index(real(m)) and ff.isfinite(polar) and ff.isfinite(azimuth))
        or n < 0
    ):
        return math.nan
    order, degree = abs(int(real(m))), int(real(n))
    if order > degree:
        return 0.0
    x, sine = ff.cos(polar), abs(ff.sin(polar))
    legendre = _associated(degree, order, x, sine * sine / (1.0 + abs(x)), sine, True)
    if order == 0:
        return legendre
    # Turning step by step does not round m phi, however large phi is.
    turn_x, turn_y = ff.cos(azimuth), ff.sin(azimuth)
    along, across = turn_x, turn_y
    for _ in range(order - 1):
        along, across = along * turn_x - across * turn_y, across * turn_x + along * turn_y
    return math.sqrt(2) * legendre * (along if m > 0 else across)
