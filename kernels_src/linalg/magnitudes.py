"""Euclidean lengths whose squares neither overflow nor vanish, and exact scaling by powers of two."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import f32, f64, u32, u64


@ff.func
def unit_of(x: Any) -> Any:
    """The power of two at or below `abs(x)`, clamped so that it and its reciprocal are normal numbers."""
    if type(x) is f64:
        return ff.bitcast(ff.clamp(ff.bitcast(x, u64) >> 52 & 2047, 1, 2045) << 52, f64)
    return ff.bitcast(ff.clamp(ff.bitcast(x, u32) >> 23 & 255, 1, 253) << 23, f32)


@ff.func
def inverse_of(unit: Any) -> Any:
    """Exact on every device, which a division is not."""
    if type(unit) is f64:
        return ff.bitcast((u64(2046) << 52) - ff.bitcast(unit, u64), f64)
    return ff.bitcast((u32(254) << 23) - ff.bitcast(unit, u32), f32)


@ff.func
def square_in_units(x: Any) -> Any:
    unit = unit_of(x)
    scaled = x * inverse_of(unit)
    return unit, scaled * scaled


@ff.func
def add_squares(a: Any, b: Any) -> Any:
    unit = ff.fmax(a[0], b[0])
    first, second = a[0] * inverse_of(unit), b[0] * inverse_of(unit)
    return unit, a[1] * (first * first) + b[1] * (second * second)


@ff.func
def root_of_squares(total: Any) -> Any:
    return total[0] * ff.sqrt(total[1])


euclidean = ff.reduction(
    add_squares,
    map=square_in_units,
    finish=root_of_squares,
    identity=(0, 0),
    commutative=True,
    name="linalg.norm",
)
euclidean_f32 = euclidean.kernel(f32)
