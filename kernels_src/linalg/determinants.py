"""Determinants, from LU factors."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, f32, f64, i32, i64

from .checks import as_stack, check_square
from .lu import factored
from .magnitudes import inverse_of, unit_of
from .panels import T

__all__ = ["det", "slogdet"]


@ff.func
def _split(x: Any) -> Any:
    """A fraction near 1, and the power of two that makes it `x`."""
    unit = unit_of(x)
    if type(x) is f64:
        return x * inverse_of(unit), i32(ff.bitcast(unit, i64) >> 52) - 1023
    return x * inverse_of(unit), (ff.bitcast(unit, i32) >> 23) - 127


@ff.func
def _joined(fraction: Any, exponent: i32) -> Any:
    """In two steps, as the power of two may lie outside the type's range while the result does not."""
    half = exponent >> 1
    for step in half, exponent - half:
        if type(fraction) is f64:
            fraction *= ff.bitcast(i64(ff.clamp(step, -1022, 1023) + 1023) << 52, f64)
        else:
            fraction *= ff.bitcast((ff.clamp(step, -126, 127) + 127) << 23, f32)
    return fraction


@ff.func
def _determinant(lu: Any, pivots: Any) -> Any:
    """Split as `_split` does, so that no partial product overflows."""
    matrix, fraction, exponent = ff.global_id(), lu.dtype(1), 0
    for k in range(pivots.shape[1]):
        pivot, shift = _split(lu[matrix, k, k])
        fraction, carry = _split(fraction * (pivot if pivots[matrix, k] == k else -pivot))
        exponent += shift + carry
    return (0.0, 0) if fraction == 0 else (fraction, exponent)


@ff.kernel
def determinants(lu: Array[T], pivots: Array[i32], out: Array[T]) -> None:
    """Launch a thread for each matrix."""
    fraction, exponent = _determinant(lu, pivots)
    out[ff.global_id()] = _joined(fraction, exponent)


@ff.kernel
def log_determinants(lu: Array[T], pivots: Array[i32], signs: Array[T], logs: Array[T]) -> None:
    """Launch a thread for each matrix."""
    fraction, exponent = _determinant(lu, pivots)
    signs[ff.global_id()] = ff.sign(fraction)
    logs[ff.global_id()] = ff.log(abs(fraction)) + lu.dtype(exponent) * math.log(2.0)


determinants_f32 = determinants.specialize(T=f32)
log_determinants_f32 = log_determinants.specialize(T=f32)


def det(a: Any, *, out: Any = None) -> Any:
    """The determinant of each matrix."""
    return _from_factors("det", ff.Operands("det", a=a, out=out), determinants, (1,))


def slogdet(a: Any) -> Any:
    """The sign of each determinant and the logarithm of its magnitude: 0 and -inf if it is singular."""
    return _from_factors("slogdet", ff.Operands("slogdet", a=a), log_determinants, (1, 0))


def _from_factors(op: str, call: ff.Operands, kernel: ff.Kernel, if_empty: tuple[int, ...]) -> Any:
    (a,) = call.arrays
    batch, _ = check_square(op, "a", a)
    results = [call.output(batch, a.dtype).reshape(-1) for _ in if_empty]
    if a.size:
        factors = factored(as_stack(a), strict=False)
        kernel(factors.lu, factors.pivots, *results, threads=len(factors.lu))
    else:
        for result, value in zip(results, if_empty, strict=True):
            result.fill(value)
    return call.finish()
