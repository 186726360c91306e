"""Norms of vectors and matrices, and condition numbers."""

from __future__ import annotations

import math
import numbers
from typing import Any

from fourfold import lang as ff
from fourfold.lang import f32

from ..arguments import check_dtype
from ..reductions.calls import axes_of, reduced_shape
from ..reductions.extremes import greater, lesser
from ..reductions.totals import add
from .checks import REALS, check_matrices, check_square
from .least_squares import solve_factored
from .magnitudes import euclidean
from .spectra import decompose, singular_values

MATRIX_ORDERS = (None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


@ff.func
def magnitude(x: Any) -> Any:
    return abs(x)


@ff.func
def is_nonzero(x: Any) -> Any:
    return type(x)(x != 0)


@ff.func
def relative_power(x: Any, pivot: Any, power: Any) -> Any:
    return (abs(x) / pivot) ** power


@ff.elementwise
def root_times_pivot(total: Any, pivot: Any, exponent: Any) -> Any:
    return pivot * total**exponent if pivot != 0 and ff.isfinite(pivot) else pivot


@ff.elementwise
def quotient_or_infinity(top: Any, bottom: Any) -> Any:
    return top / bottom if bottom != 0 else math.inf


@ff.elementwise
def product_or_infinity(first: Any, second: Any, least: Any) -> Any:
    return first * second if least != 0 and ff.isfinite(second) else math.inf


def _fold(func: Any, each: Any, identity: Any = 0) -> Any:
    return ff.reduction(func, map=each, identity=identity, commutative=True, name="linalg.norm")


greatest, least = _fold(greater, magnitude), _fold(lesser, magnitude, None)
taxicab, nonzeros, powers = _fold(add, magnitude), _fold(add, is_nonzero), _fold(add, relative_power)
_VECTOR_FOLDS = {None: euclidean, 2: euclidean, 1: taxicab, 0: nonzeros, math.inf: greatest, -math.inf: least}

greatest_magnitude_f32 = greatest.kernel(f32)
least_magnitude_f32 = least.kernel(f32)
taxicab_f32 = taxicab.kernel(f32)
nonzeros_f32 = nonzeros.kernel(f32)
relative_powers_f32 = powers.kernel(f32, f32, 1.0, per_row="pivot")
root_times_pivot_f32 = root_times_pivot.kernel(f32, f32, 1.0)
quotient_or_infinity_f32 = quotient_or_infinity.kernel(f32, f32)
product_or_infinity_f32 = product_or_infinity.kernel(f32, f32, f32)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Any:
    """As in NumPy: of vectors along one axis, of matrices along two, or with no `ord` of all elements."""
    call = ff.Operands("norm", x=x, out=out)
    (x,) = call.arrays
    check_dtype("norm", "x", x, REALS)
    axes = axes_of("norm", axis, x.ndim)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ValueError(f"norm: 'axis' must name one or two axes of 'x', not {len(axes)}")
    if len(axes) == 2:
        _check_matrix_order("norm", "ord", ord)
    elif ord is not None and not (isinstance(ord, numbers.Real) and not math.isnan(ord)):
        raise ValueError(f"norm: 'ord' must be a number for vectors, not {ord!r}")
    result = call.output(reduced_shape(x.shape, axes, keepdims), x.dtype)
    result = result.reshape(reduced_shape(x.shape, axes, False))
    if len(axes) == 2:
        _matrix_norm(call, x.transpose((*(k for k in range(x.ndim) if k not in axes), *axes)), ord, result)
    elif ord in _VECTOR_FOLDS:
        _VECTOR_FOLDS[ord](x, axis=axes, out=result)
    else:
        # Taken relative to the element that counts most, no power overflows.
        pivot = (greatest if ord > 0 else least)(x, axis=axes, keepdims=True)
        total = powers(x, pivot, float(ord), axis=axes)
        root_times_pivot(total, pivot.reshape(result.shape), 1 / float(ord), out=result)
    return call.finish()


def cond(a: Any, p: Any = None) -> Any:
    """`norm(a, p) * norm(inv(a), p)`, or infinity if `a` is singular. For 2 and -2 it need not be square."""
    call = ff.Operands("cond", a=a)
    (a,) = call.arrays
    batch, m, n = check_matrices("cond", "a", a)
    _check_matrix_order("cond", "p", p)
    if m * n == 0:
        raise ValueError(f"cond: 'a' must have rows and columns, not shape {a.shape}")
    result = call.output(batch, a.dtype)
    if p in (None, 2, -2):
        values = singular_values(call, a)
        ends = values[..., 0], values[..., -1]
        quotient_or_infinity(*(ends[::-1] if p == -2 else ends), out=result)
    else:
        check_square("cond", "a", a)
        (u, values, vh), inverse = decompose(call, a), call.empty(a.shape, a.dtype)
        solve_factored(call, values, vh, u.mT.copy(), 0.0, inverse)
        # The nuclear norm of an inverse that overflowed would raise.
        second = (
            taxicab(quotient_or_infinity(1.0, values), axis=-1)
            if p == "nuc"
            else _matrix_norm(call, inverse, p)
        )
        product_or_infinity(_matrix_norm(call, a, p), second, values[..., -1], out=result)
    return call.finish()


def _check_matrix_order(op: str, name: str, order: Any) -> None:
    if order not in MATRIX_ORDERS:
        wanted = ", ".join(map(repr, MATRIX_ORDERS))
        raise ValueError(f"{op}: '{name}' must be one of {wanted} for matrices, not {order!r}")


def _matrix_norm(call: ff.Operands, a: ff.DeviceArray, order: Any, out: Any = None) -> Any:
    if order in (None, "fro"):
        return euclidean(a, axis=(-2, -1), out=out)
    if order in ("nuc", 2, -2):
        sizes = singular_values(call, a)
    else:
        sizes = taxicab(a, axis=-2 if abs(order) == 1 else -1)
    return (taxicab if order == "nuc" else greatest if order > 0 else least)(sizes, axis=-1, out=out)
