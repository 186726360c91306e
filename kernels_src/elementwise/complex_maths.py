"""Arithmetic on complex numbers, each held as an `ff.vec2` of its real and imaginary parts."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import vec2

from ..special.numerics import times_square

# Above this, e to the x overflows f32, though its product with a sine may not.
_EXP_LIMIT = 88.0
# A whole power up to this is taken by multiplying, which keeps exact results exact.
_WHOLE_POWER_LIMIT = 100.0
# Above this, a magnitude is taken of a quarter of the number, lest it overflow.
_LARGE = 2.0**120


@ff.func
def conjugate(z: vec2) -> vec2:
    return vec2(z.x, -z.y)


@ff.func
def real_part(z: vec2) -> Any:
    return z.x


@ff.func
def imaginary_part(z: vec2) -> Any:
    return z.y


@ff.func
def magnitude(z: vec2) -> Any:
    return ff.hypot(z.x, z.y)


@ff.func
def phase(z: vec2) -> Any:
    return ff.atan2(z.y, z.x)


@ff.func
def has_nan(z: vec2) -> bool:
    return ff.isnan(z.x) | ff.isnan(z.y)


@ff.func
def has_infinity(z: vec2) -> bool:
    return ff.isinf(z.x) | ff.isinf(z.y)


@ff.func
def direction(z: vec2) -> vec2:
    largest = max(abs(z.x), abs(z.y))
    if largest == 0.0:
        return z
    if ff.isinf(z.x) | ff.isinf(z.y):
        infinite = vec2(ff.sign(z.x) if ff.isinf(z.x) else 0.0, ff.sign(z.y) if ff.isinf(z.y) else 0.0)
        return vec2(math.nan) if ff.isinf(z.x) & ff.isinf(z.y) else infinite
    scaled = z * (0.25 if largest > _LARGE else 1.0)
    return scaled / magnitude(scaled)  # type: ignore[no-any-return]


@ff.func
def product(a: vec2, b: vec2) -> vec2:
    return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x)


@ff.func
def square(z: vec2) -> vec2:
    return vec2((z.x - z.y) * (z.x + z.y), 2.0 * z.x * z.y)


@ff.func
def product_plus(a: vec2, b: vec2, c: vec2) -> Any:
    return product(a, b) + c


@ff.func
def sum_times(a: vec2, b: vec2, c: vec2) -> vec2:
    return product(a + b, c)


@ff.func
def quotient(a: vec2, b: vec2) -> Any:
    """Smith's method: dividing through by the larger part of `b` keeps its square from overflowing."""
    if abs(b.x) >= abs(b.y):
        if b.x == 0.0:
            return a / abs(b.x)
        slope = b.y / b.x
        return vec2(a.x + a.y * slope, a.y - a.x * slope) / (b.x + b.y * slope)
    slope = b.x / b.y
    return vec2(a.x * slope + a.y, a.y * slope - a.x) / (b.x * slope + b.y)


@ff.func
def reciprocal(z: vec2) -> Any:
    return quotient(vec2(1.0, 0.0), z)


@ff.func
def sqrt(z: vec2) -> vec2:
    """The principal root. Its larger part comes from a sum that can't cancel, and the other from that."""
    if ff.isinf(z.y):
        return vec2(math.inf, z.y)
    largest = max(abs(z.x), abs(z.y))
    if largest == 0.0:
        return vec2(0.0, z.y)
    shrinks = largest > _LARGE
    scaled = z * (0.25 if shrinks else 1.0)
    larger = ff.sqrt(0.5 * (abs(scaled.x) + magnitude(scaled))) * (2.0 if shrinks else 1.0)
    smaller = 0.5 * (abs(z.y) / larger)
    if z.x < 0.0:
        return vec2(smaller, ff.copysign(larger, z.y))
    return vec2(larger, ff.copysign(smaller, z.y))


@ff.func
def exp(z: vec2) -> Any:
    if z.y == 0.0:
        return vec2(ff.exp(z.x), z.y)
    turn = vec2(ff.cos(z.y), ff.sin(z.y))
    if z.x > _EXP_LIMIT:
        root = ff.exp(0.5 * z.x)
        return vec2(times_square(turn.x, root), times_square(turn.y, root))
    return turn * ff.exp(z.x)


@ff.func
def log(z: vec2) -> vec2:
    larger, smaller = max(abs(z.x), abs(z.y)), min(abs(z.x), abs(z.y))
    if 0.5 < larger < 2.0:
        # The magnitude itself would round away most of its distance from 1.
        real = 0.5 * ff.log1p((larger - 1.0) * (larger + 1.0) + smaller * smaller)
    elif larger > _LARGE:
        real = ff.log(magnitude(z * 0.25)) + math.log(4.0)
    else:
        real = ff.log(magnitude(z))
    return vec2(real, phase(z))


@ff.func
def _times(growing: Any, wave: Any) -> Any:
    """A wave that is exactly 0 stays so, though the other factor has overflowed."""
    return wave * ff.sign(growing) if wave == 0.0 else growing * wave


@ff.func
def sinh(z: vec2) -> vec2:
    return vec2(ff.sinh(z.x) * ff.cos(z.y), _times(ff.cosh(z.x), ff.sin(z.y)))


@ff.func
def cosh(z: vec2) -> vec2:
    return vec2(ff.cosh(z.x) * ff.cos(z.y), _times(ff.sinh(z.x), ff.sin(z.y)))


@ff.func
def sin(z: vec2) -> vec2:
    turned = sinh(vec2(-z.y, z.x))
    return vec2(turned.y, -turned.x)


@ff.func
def cos(z: vec2) -> vec2:
    return cosh(vec2(-z.y, z.x))


@ff.func
def power(base: vec2, exponent: vec2) -> Any:
    if exponent.y == 0.0 and abs(exponent.x) < _WHOLE_POWER_LIMIT and ff.trunc(exponent.x) == exponent.x:
        result, factor, rest = vec2(1.0, 0.0), base, int(abs(exponent.x))
        while rest:
            if rest & 1:
                result = product(result, factor)
            factor, rest = square(factor), rest >> 1
        return reciprocal(result) if exponent.x < 0.0 else result
    if base.x == 0.0 and base.y == 0.0:
        return vec2(0.0 if exponent.x > 0.0 else math.nan)
    return exp(product(exponent, log(base)))
