"""Bessel functions of orders 0 and 1: a polynomial near zero, and another on the asymptotic form."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const

from . import coefficients as fits
from .numerics import Real, polynomial, real, times_square

# Where the fits for j and y, for i and for k change form.
_WAVES, _GROWTH, _DECAY = 3.0, 8.0, 1.0


@ff.func
def _wave(x: Real, order: Const[int], second_kind: Const[bool]) -> Real:
    """Hankel's form. The phase shift is applied to the sine and cosine, as shifting x would round it."""
    inverse = 1.0 / x
    p = polynomial(inverse, fits.ORDER_1_IN_PHASE if order else fits.ORDER_0_IN_PHASE)
    q = polynomial(inverse, fits.ORDER_1_QUADRATURE if order else fits.ORDER_0_QUADRATURE) * inverse
    sine, cosine = ff.sin(x), ff.cos(x)
    for _ in ff.unroll(range(order + second_kind)):
        sine, cosine = -cosine, sine
    return ((p + q) * cosine + (p - q) * sine) * ff.rsqrt(x) * math.pi**-0.5


@ff.func
def _even_series(x: Real, table: Any) -> Real:
    return 1.0 + x * x * polynomial(x * x, table)


@ff.func
def _odd_series(x: Real, table: Any) -> Real:
    return x * (0.5 + x * x * polynomial(x * x, table))


@ff.elementwise
def j0(x: Any) -> Any:
    """The Bessel function of the first kind and order 0."""
    t = real(x)
    return _even_series(t, fits.J0) if abs(t) < _WAVES else _wave(abs(t), 0, False)


@ff.elementwise
def j1(x: Any) -> Any:
    """The Bessel function of the first kind and order 1."""
    t = real(x)
    return _odd_series(t, fits.J1) if abs(t) < _WAVES else _wave(abs(t), 1, False) * ff.copysign(1.0, t)


@ff.elementwise
def y0(x: Any) -> Any:
    """The Bessel function of the second kind and order 0."""
    t = real(x)
    if t < _WAVES:
        return 2 / math.pi * ff.log(t) * _even_series(t, fits.J0) + polynomial(t * t, fits.Y0)
    return _wave(t, 0, True)


@ff.elementwise
def y1(x: Any) -> Any:
    """The Bessel function of the second kind and order 1."""
    t = real(x)
    if t == 0.0:
        return -math.inf
    if t < _WAVES:
        return 2 / math.pi * (ff.log(t) * _odd_series(t, fits.J1) - 1.0 / t) + t * polynomial(t * t, fits.Y1)
    return _wave(t, 1, True)


@ff.func
def _growth(x: Real, table: Any) -> Real:
    if not ff.isfinite(x):
        return math.nan
    # exp(x) overflows a little before the result does.
    return times_square(polynomial(1.0 / x, table) * ff.rsqrt(x), ff.exp(0.5 * x))


@ff.elementwise
def i0(x: Any) -> Any:
    """The modified Bessel function of the first kind and order 0."""
    t = real(x)
    return _even_series(t, fits.I0) if abs(t) < _GROWTH else _growth(abs(t), fits.I0_FAR)


@ff.elementwise
def i1(x: Any) -> Any:
    """The modified Bessel function of the first kind and order 1."""
    t = real(x)
    return _odd_series(t, fits.I1) if abs(t) < _GROWTH else _growth(abs(t), fits.I1_FAR) * ff.copysign(1.0, t)


@ff.func
def _decay(x: Real, table: Any) -> Real:
    inverse_root = ff.rsqrt(x)
    return polynomial(inverse_root, table) * inverse_root * ff.exp(-x)


@ff.elementwise
def k0(x: Any) -> Any:
    """The modified Bessel function of the second kind and order 0."""
    t = real(x)
    if t < _DECAY:
        return polynomial(t * t, fits.K0) - ff.log(t) * _even_series(t, fits.I0)
    return _decay(t, fits.K0_FAR)


@ff.elementwise
def k1(x: Any) -> Any:
    """The modified Bessel function of the second kind and order 1."""
    t = real(x)
    if t == 0.0:
        return math.inf
    if t < _DECAY:
        return 1.0 / t + (ff.log(t) * _odd_series(t, fits.I1) + t * polynomial(t * t, fits.K1))
    return _decay(t, fits.K1_FAR)
