"""Sums, products and means, and their running forms."""

from __future__ import annotations

from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Const, bf16, f16, f32, i32, i64, u32, u64

from ..arguments import FLOATS
from .calls import (
    COMPLEX,
    MEAN,
    NUMBERS,
    TOTAL,
    axes_of,
    check_real,
    chosen_type,
    finish_reduction,
    one_axis,
    parts,
)

__all__ = ["cumprod", "cumsum", "exclusive_scan", "mean", "prod", "sum"]

# Elements that have such a type already need no rounding to it.
_LOADED: dict[Any, Any] = {f16: f32, bf16: f32}


@ff.func
def converted(x: Any, TO: Const[Any]) -> Any:
    return TO(x)


@ff.func
def as_pair(real: f32, imag: f32) -> Any:
    return ff.vec2(real, imag)


@ff.func
def unsigned(x: Any) -> Any:
    """Signed overflow is a fault, but unsigned arithmetic wraps, to the same bits."""
    return u32(x) if type(x) is i32 else u64(x) if type(x) is i64 else x


@ff.func
def add(a: Any, b: Any) -> Any:
    return type(a)(unsigned(a) + unsigned(b))


@ff.func
def multiply(a: Any, b: Any) -> Any:
    return type(a)(unsigned(a) * unsigned(b))


@ff.func
def add_complex(a: Any, b: Any) -> Any:
    return a + b


@ff.func
def multiply_complex(a: Any, b: Any) -> Any:
    return ff.vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x)


@ff.func
def average(total: Any, count: int) -> Any:
    return total / count


def _pair(make: Any, name: str, is_product: bool = False, **options: Any) -> tuple[Any, Any]:
    """The folds of real and of complex numbers."""
    real, complex_ = (multiply, multiply_complex) if is_product else (add, add_complex)
    identity = int(is_product)
    return (
        make(real, map=converted, identity=identity, commutative=True, name=name, **options),
        make(complex_, map=as_pair, identity=(identity, 0), commutative=True, name=name, **options),
    )


SUMS = _pair(ff.reduction, "sum")
MEANS = _pair(ff.reduction, "mean", finish=average)
PRODUCTS = _pair(ff.reduction, "prod", is_product=True)
RUNNING_SUMS = _pair(ff.scan, "cumsum")
RUNNING_PRODUCTS = _pair(ff.scan, "cumprod", is_product=True)
EARLIER_SUMS = _pair(ff.scan, "exclusive_scan", exclusive=True)


def sum(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The sum over some axes, or all. Integers of under 32 bits are summed in 32, and sums wrap."""
    return _reduce(SUMS, x, axis, dtype, keepdims, out)


def prod(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The product over some axes, or all. Its type is that of `sum`."""
    return _reduce(PRODUCTS, x, axis, dtype, keepdims, out)


def mean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The mean over some axes, or all. Integers give f32, or f64 if they have 64 bits."""
    return _reduce(MEANS, x, axis, dtype, keepdims, out)


def cumsum(x: Any, axis: int | None = None, dtype: Any = None, *, out: Any = None) -> Any:
    """The sum of each element and those before it, along an axis or else in the flattened array."""
    return _scan(RUNNING_SUMS, x, axis, dtype, out)


def cumprod(x: Any, axis: int | None = None, dtype: Any = None, *, out: Any = None) -> Any:
    """As `cumsum`, for products."""
    return _scan(RUNNING_PRODUCTS, x, axis, dtype, out)


def exclusive_scan(x: Any, axis: int | None = None, dtype: Any = None, *, out: Any = None) -> Any:
    """As `cumsum`, but each sum leaves out its own element, so the first is 0."""
    return _scan(EARLIER_SUMS, x, axis, dtype, out)


def _prepared(folds: tuple[Any, Any], x: ff.DeviceArray, dtype: Any) -> tuple[Any, tuple[Any, ...], Any]:
    """The fold that suits an array, its arguments, and the type of its result."""
    op = folds[0].__name__
    if x is not None and x.dtype == COMPLEX:
        if dtype is not None and dtype != COMPLEX:
            raise TypeError(f"{op}: 'dtype' must be complex64, as 'x' is, not {dtype!r}")
        return folds[1], parts(x), COMPLEX
    check_real(op, "x", x)
    usual, allowed = (MEAN, FLOATS) if folds is MEANS else (TOTAL, NUMBERS)
    to = usual[x.dtype] if dtype is None else chosen_type(op, dtype, allowed)
    return folds[0], (x, _LOADED.get(to, to) if dtype is None else to), np.dtype(to)


def _reduce(folds: tuple[Any, Any], x: Any, axis: Any, dtype: Any, keepdims: bool, out: Any) -> Any:
    is_plain = type(x) is ff.DeviceArray and out is None and dtype is None
    if is_plain and (to := (MEAN if folds is MEANS else TOTAL).get(x.dtype)):
        return folds[0](x, _LOADED.get(to, to), axis=axis, keepdims=keepdims)
    call = ff.Operands(folds[0].__name__, x=x, out=out)
    fold, arguments, result_type = _prepared(folds, call.arrays[0], dtype)
    return finish_reduction(call, fold, arguments, axis, keepdims, result_type)


def _scan(folds: tuple[Any, Any], x: Any, axis: Any, dtype: Any, out: Any) -> Any:
    if type(x) is ff.DeviceArray and out is None and dtype is None and (to := TOTAL.get(x.dtype)):
        to = _LOADED.get(to, to)
        return folds[0](x.reshape(-1), to) if axis is None else folds[0](x, to, axis=axis)
    op = folds[0].__name__
    call = ff.Operands(op, x=x, out=out)
    (x,) = call.arrays
    if axis is None and x is not None:
        x, axis = x.reshape(-1), 0
    fold, arguments, result_type = _prepared(folds, x, dtype)
    (axis,) = axes_of(op, one_axis(op, axis), x.ndim)
    result = call.output(x.shape, result_type)
    fold(*arguments, axis=axis, out=parts(result) if result_type == COMPLEX else result)
    return call.finish()
