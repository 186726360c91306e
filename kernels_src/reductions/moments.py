"""Variance, skewness and kurtosis. Elements are taken from the first, so a large mean costs no accuracy."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import Const, f32, f64, i32, i64, u64

from ..arguments import real
from .calls import COMPLEX, MEAN, axes_of, check_real, computed, finish_reduction, reduced_shape
from .totals import add, unsigned

__all__ = ["kurtosis", "skew", "std", "var"]


@ff.func
def difference(x: Any, origin: Any) -> Any:
    """`x - origin` as a float. Integers are subtracted first, as they may have more digits."""
    if type(x) is f32 or type(x) is f64:
        return x - origin
    if type(x) is bool:
        return f32(i32(x) - i32(origin))
    gap = unsigned(max(x, origin)) - unsigned(min(x, origin))
    size = f64(gap) if type(x) is i64 or type(x) is u64 else f32(gap)
    return size if x >= origin else -size


@ff.func
def as_moments(x: Any, origin: Any) -> Any:
    """A count, a mean, and the sum of the squares about that mean."""
    offset = difference(x, origin)
    return type(offset)(1), offset, type(offset)(0)


@ff.func
def as_real_moments(x: Any, origin: Any, ddof: Any) -> Any:
    """`ddof` is only here to reach `variance`."""
    return as_moments(x, origin)


@ff.func
def as_complex_moments(real: f32, imag: f32, real_origin: f32, imag_origin: f32, ddof: f32) -> Any:
    return 1.0, ff.vec2(real - real_origin, imag - imag_origin), 0.0


@ff.func
def merge(a: Any, b: Any) -> Any:
    """Chan's formula, in which nothing cancels."""
    count, step = a[0] + b[0], b[1] - a[1]
    share = b[0] / count
    square = step * step if type(step) is f32 or type(step) is f64 else ff.dot(step, step)
    return count, a[1] + step * share, a[2] + b[2] + square * (a[0] * share)


@ff.func
def variance(moments: Any, count: int, ddof: Any) -> Any:
    _, mean, squares = moments
    is_finite = ff.isfinite(mean if type(mean) is f32 or type(mean) is f64 else mean.x + mean.y)
    freedom = type(squares)(count) - ddof
    # Spelled out, as WGSL leaves a division by zero open.
    undefined = math.inf if is_finite and squares > 0.0 else math.nan
    return squares / freedom if is_finite and freedom > 0.0 and count > 0 else type(squares)(undefined)


@ff.func
def deviation(moments: Any, count: int, ddof: Any) -> Any:
    return ff.sqrt(variance(moments, count, ddof))


@ff.func
def mean_and_scale(moments: Any, count: int) -> Any:
    """What makes the data standard. Their powers then stay within range, whatever their unit."""
    _, mean, squares = moments
    return mean, ff.rsqrt(squares / count) if squares > 0.0 and ff.isfinite(squares) else math.nan


@ff.func
def standard_power(
    x: Any, origin: Any, mean: Any, scale: Any, factor: Any, shift: Any, POWER: Const[int]
) -> Any:
    return ((difference(x, origin) - mean) * scale) ** POWER


@ff.func
def adjusted_mean(total: Any, count: int, factor: Any, shift: Any) -> Any:
    return total / count * factor + shift if count > 0 else math.nan


def _moments(name: str, finish: Any, map: Any = as_real_moments) -> Any:
    identity = (0,) * (4 if map is as_complex_moments else 3)
    return ff.reduction(merge, map=map, finish=finish, identity=identity, commutative=True, name=name)


VARIANCES = _moments("var", variance), _moments("var", variance, as_complex_moments)
DEVIATIONS = _moments("std", deviation), _moments("std", deviation, as_complex_moments)
MEAN_AND_SCALE = _moments("mean_and_scale", mean_and_scale, as_moments)
STANDARD_MOMENT = ff.reduction(
    add, map=standard_power, finish=adjusted_mean, identity=0, commutative=True, name="standard_moment"
)


def var(x: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False, out: Any = None) -> Any:
    """The sum of the squared distances from the mean, over the count less `ddof`."""
    return _spread(VARIANCES, x, axis, ddof, keepdims, out)


def std(x: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False, out: Any = None) -> Any:
    """The square root of `var`."""
    return _spread(DEVIATIONS, x, axis, ddof, keepdims, out)


def skew(x: Any, axis: Any = 0, bias: bool = True, *, keepdims: bool = False, out: Any = None) -> Any:
    """The third standard moment, as in SciPy. Constant data give NaN."""
    call = ff.Operands("skew", x=x, out=out)
    axes, n = _axes_and_count("skew", call, axis)
    factor = 1.0 if bias or n <= 2 else math.sqrt(n * (n - 1)) / (n - 2)
    return _standard_moment(call, axes, keepdims, 3, factor, 0.0)


def kurtosis(
    x: Any, axis: Any = 0, fisher: bool = True, bias: bool = True, *, keepdims: bool = False, out: Any = None
) -> Any:
    """The fourth standard moment, less 3 if `fisher`, as in SciPy. Constant data give NaN."""
    call = ff.Operands("kurtosis", x=x, out=out)
    axes, n = _axes_and_count("kurtosis", call, axis)
    factor, shift = 1.0, -3.0
    if not bias and n > 3:
        factor, shift = (n * n - 1) / ((n - 2) * (n - 3)), -3 * (n - 1) ** 2 / ((n - 2) * (n - 3))
    return _standard_moment(call, axes, keepdims, 4, factor, shift if fisher else shift + 3)


def _firsts(x: ff.DeviceArray, axes: tuple[int, ...]) -> ff.DeviceArray:
    return x[tuple([slice(1 if k in axes else None) for k in range(x.ndim)])]


def _spread(folds: tuple[Any, Any], x: Any, axis: Any, ddof: Any, keepdims: bool, out: Any) -> Any:
    op = folds[0].__name__
    call, ddof = ff.Operands(op, x=x, out=out), real(op, "ddof", ddof)
    (x,) = call.arrays
    if x is not None and x.dtype == COMPLEX:
        origin = _firsts(x, axes_of(op, axis, x.ndim))
        arguments = x.real, x.imag, origin.real, origin.imag, ddof
        return finish_reduction(call, folds[1], arguments, axis, keepdims, f32)
    check_real(op, "x", x)
    origin = _firsts(x, axes_of(op, axis, x.ndim))
    return finish_reduction(call, folds[0], (x, origin, ddof), axis, keepdims, MEAN[x.dtype])


def _axes_and_count(op: str, call: ff.Operands, axis: Any) -> tuple[tuple[int, ...], int]:
    (x,) = call.arrays
    check_real(op, "x", x)
    axes = axes_of(op, axis, x.ndim)
    return axes, math.prod(x.shape[k] for k in axes)


def standardisers(call: ff.Operands, x: ff.DeviceArray, axes: tuple[int, ...]) -> tuple[ff.DeviceArray, ...]:
    """The origin, mean and scale, for which `(x - origin - mean) * scale` has mean 0 and variance 1."""
    origin, shape = _firsts(x, axes), reduced_shape(x.shape, axes, True)
    results = call.empty(shape, computed(x.dtype)), call.empty(shape, computed(x.dtype))
    return origin, *MEAN_AND_SCALE(x, origin, axis=axes, keepdims=True, out=results)


def _standard_moment(
    call: ff.Operands, axes: tuple[int, ...], keepdims: bool, power: int, factor: float, shift: float
) -> Any:
    (x,) = call.arrays
    arguments = x, *standardisers(call, x, axes), factor, shift, power
    return finish_reduction(call, STANDARD_MOMENT, arguments, axes, keepdims, MEAN[x.dtype])
