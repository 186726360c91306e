"""Functions of one number."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Loop, Ufunc, f32, f64, i32, i64

from ..arguments import integer
from . import complex_maths
from .promotion import BOOL, F32, Choose, Kinds, Wide, f32_kernels, is_integer, like
from .signatures import Unary

__all__ = [
    "abs", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "cbrt", "ceil", "cos", "cosh",
    "exp", "exp2", "expm1", "floor", "isinf", "isnan", "log", "log1p", "log2", "log10", "negative",
    "reciprocal", "round", "rsqrt", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh", "trunc",
]  # fmt: skip

# Ten to a greater power is no f32.
_MAX_DECIMALS = 38


@ff.func
def same(x: Any) -> Any:
    return x


@ff.func
def negated(x: Any) -> Any:
    return -x


@ff.func
def wrapping_negated(x: Any) -> Any:
    """The least signed integer is its own negative."""
    if type(x) is i32:
        return i32(-ff.u32(x))
    if type(x) is i64:
        return i64(-ff.u64(x))
    return -x


@ff.func
def integer_magnitude(x: Any) -> Any:
    return wrapping_negated(x) if x < 0 else x


@ff.func
def squared(x: Any) -> Any:
    return x * x


@ff.func
def one_over(x: Any) -> Any:
    return 1.0 / x


@ff.func
def never(x: Any) -> bool:
    return False


@ff.func
def round_away(x: Any) -> Any:
    # Adding a half first would round up the float just below it.
    whole = ff.trunc(x)
    return whole + ff.copysign(1.0, x) if ff.abs(x - whole) >= 0.5 else whole


def _in_decimals(rounding: Callable[[Any], Any]) -> Any:
    @ff.func
    def round_scaled(x: Any, scale: Any) -> Any:
        scaled = x * scale
        # From here on, every float is whole.
        return rounding(scaled) / scale if ff.abs(scaled) < 2.0 ** (52 if type(x) is f64 else 23) else x

    return round_scaled


def _unary(name: str, choose: Choose, doc: str) -> Unary:
    return Ufunc(name, "x", choose, doc)


def _on_floats(name: str, function: Any, doc: str, complex: Any = None) -> Unary:
    return _unary(name, like(np.sqrt, function, complex=complex), doc)


def _to_whole(name: str, function: Any, doc: str) -> Unary:
    return _unary(name, like(None, function, integer=same), doc)


negative = _unary("negative", like(np.negative, negated, complex=negated, wraps=True), "-x")
positive = _unary("positive", like(np.positive, same, complex=same), "+x")
abs = _unary(
    "abs", like(np.abs, ff.abs, integer=integer_magnitude, complex=complex_maths.magnitude), "The magnitude."
)
sign = _unary("sign", like(np.sign, ff.sign, complex=complex_maths.direction), "x / abs(x), or 0 for 0.")
square = _unary("square", like(np.square, squared, complex=complex_maths.square, wraps=True), "x * x")
reciprocal = _on_floats("reciprocal", one_over, "1 / x", complex_maths.reciprocal)
sqrt = _on_floats("sqrt", ff.sqrt, "The square root.", complex_maths.sqrt)
rsqrt = _on_floats("rsqrt", ff.rsqrt, "1 / sqrt(x)")
cbrt = _on_floats("cbrt", ff.cbrt, "The cube root.")
exp = _on_floats("exp", ff.exp, "e to the x.", complex_maths.exp)
exp2 = _on_floats("exp2", ff.exp2, "2 to the x.")
expm1 = _on_floats("expm1", ff.expm1, "exp(x) - 1, accurate near 0.")
log = _on_floats("log", ff.log, "The natural logarithm.", complex_maths.log)
log2 = _on_floats("log2", ff.log2, "The logarithm to base 2.")
log10 = _on_floats("log10", ff.log10, "The logarithm to base 10.")
log1p = _on_floats("log1p", ff.log1p, "log(1 + x), accurate near 0.")
sin = _on_floats("sin", ff.sin, "The sine.", complex_maths.sin)
cos = _on_floats("cos", ff.cos, "The cosine.", complex_maths.cos)
tan = _on_floats("tan", ff.tan, "The tangent.")
arcsin = _on_floats("arcsin", ff.asin, "The inverse sine.")
arccos = _on_floats("arccos", ff.acos, "The inverse cosine.")
arctan = _on_floats("arctan", ff.atan, "The inverse tangent.")
sinh = _on_floats("sinh", ff.sinh, "The hyperbolic sine.", complex_maths.sinh)
cosh = _on_floats("cosh", ff.cosh, "The hyperbolic cosine.", complex_maths.cosh)
tanh = _on_floats("tanh", ff.tanh, "The hyperbolic tangent.")
arcsinh = _on_floats("arcsinh", ff.asinh, "The inverse hyperbolic sine.")
arccosh = _on_floats("arccosh", ff.acosh, "The inverse hyperbolic cosine.")
arctanh = _on_floats("arctanh", ff.atanh, "The inverse hyperbolic tangent.")
floor = _to_whole("floor", ff.floor, "The nearest whole number that is no greater.")
ceil = _to_whole("ceil", ff.ceil, "The nearest whole number that is no less.")
trunc = _to_whole("trunc", ff.trunc, "The nearest whole number that is no further from 0.")
isnan = _unary("isnan", like(np.isnan, ff.isnan, integer=never, complex=complex_maths.has_nan), "x is NaN.")
isinf = _unary(
    "isinf", like(np.isinf, ff.isinf, integer=never, complex=complex_maths.has_infinity), "x is infinite."
)
_round_even = _to_whole("round", ff.round, "The nearest whole number; a tie goes to the even one.")
_round_away = _to_whole("round", round_away, "The nearest whole number; a tie goes away from 0.")
_ROUNDINGS: dict[str, tuple[Unary, Any]] = {
    "even": (_round_even, ff.round),
    "away": (_round_away, round_away),
}


@functools.cache
def _round_to_decimals(ties: str) -> Ufunc:
    rounding = like(None, _in_decimals(_ROUNDINGS[ties][1]), integer=_first)

    def choose(kinds: Kinds, wide: Wide) -> Loop:
        loop = rounding((kinds[0], BOOL), wide)
        scale = F32 if is_integer(loop.result) or loop.result.itemsize < 4 else loop.result
        return Loop(loop.function, (loop.result, scale), loop.result)

    return Ufunc("round", "x scale", choose, "The nearest multiple of 1 / scale.")


@ff.func
def _first(x: Any, scale: Any) -> Any:
    return x


def round(x: Any, decimals: int = 0, *, ties: str = "even", out: Any = None) -> Any:
    """The nearest number with so many decimals. A tie goes to the "even" one, or "away" from 0."""
    if ties not in ("even", "away"):
        raise ValueError(f'round: \'ties\' must be "even" or "away", not {ties!r}')
    if decimals := integer("round", "decimals", decimals, 0, _MAX_DECIMALS):
        return _round_to_decimals(ties)(x, 10.0**decimals, out=out)
    return _ROUNDINGS[ties][0](x, out=out)


round_f32, round_away_f32 = _round_even.kernel(f32), _round_away.kernel(f32)
globals().update(f32_kernels(globals()))
