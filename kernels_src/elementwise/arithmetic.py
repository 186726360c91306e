"""Arithmetic on two or three operands. Integers wrap, as in NumPy."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Loop, Ufunc, f32, i32, i64, u32, u64

from . import complex_maths
from .promotion import Choose, Kinds, Wide, f32_kernels, is_integer, like
from .signatures import Binary, Ternary
from .unary import wrapping_negated

__all__ = [
    "add", "add_mul", "affine", "arctan2", "divide", "fma", "maximum", "minimum", "multiply", "power",
    "subtract",
]  # fmt: skip


@ff.func
def plus(a: Any, b: Any) -> Any:
    return a + b


@ff.func
def minus(a: Any, b: Any) -> Any:
    return a - b


@ff.func
def times(a: Any, b: Any) -> Any:
    return a * b


@ff.func
def over(a: Any, b: Any) -> Any:
    return a / b


@ff.func
def floored_quotient(a: Any, b: Any) -> Any:
    if type(a) is i32 or type(a) is i64:
        return wrapping_negated(a) if b == -1 else a // (1 if b == -1 else b)
    return a // b


@ff.func
def modulo(a: Any, b: Any) -> Any:
    return a % b


@ff.func
def integer_power(a: Any, b: Any) -> Any:
    if b < 0:
        ff.fail(ValueError, "an integer to a negative power; cast the base to a float")
    if type(a) is i64 or type(a) is u64:
        return u64(a) ** u64(b)
    return u32(a) ** u32(b)


@ff.func
def first_squared(a: Any, b: Any) -> Any:
    return a * a


@ff.func
def first_complex_squared(a: Any, b: Any) -> Any:
    return complex_maths.square(a)


@ff.func
def first_root(a: Any, b: Any) -> Any:
    return ff.sqrt(a)


@ff.func
def first_complex_root(a: Any, b: Any) -> Any:
    return complex_maths.sqrt(a)


@ff.func
def product_plus(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


@ff.func
def sum_times(a: Any, b: Any, c: Any) -> Any:
    return (a + b) * c


@ff.func
def bits_of_both(a: Any, b: Any) -> Any:
    return a & b


@ff.func
def bits_of_either(a: Any, b: Any) -> Any:
    return a | b


@ff.func
def bits_that_differ(a: Any, b: Any) -> Any:
    return a ^ b


@ff.func
def shifted_left(a: Any, b: Any) -> Any:
    return a << b


@ff.func
def shifted_right(a: Any, b: Any) -> Any:
    return a >> b


@ff.func
def inverted(x: Any) -> Any:
    return (not x) if type(x) is bool else ~x


def _binary(name: str, choose: Choose, doc: str) -> Binary:
    return Ufunc(name, "a b", choose, doc)


def _not_negative(exponent: int) -> int:
    if exponent < 0:
        raise ValueError(f"power: an integer to the negative power {exponent}; cast the base to a float")
    return exponent


def _choose_power(kinds: Kinds, wide: Wide) -> Loop:
    loop = like(np.power, ff.pow, integer=integer_power, complex=complex_maths.power)(kinds, wide)
    return dataclasses.replace(loop, adjust={1: _not_negative}) if is_integer(loop.result) else loop


_multiply_add = like(None, ff.fma, integer=product_plus, complex=complex_maths.product_plus, wraps=True)

add = _binary("add", like(np.add, plus, complex=plus, wraps=True), "a + b")
subtract = _binary("subtract", like(np.subtract, minus, complex=minus, wraps=True), "a - b")
multiply = _binary("multiply", like(np.multiply, times, complex=complex_maths.product, wraps=True), "a * b")
divide = _binary("divide", like(np.divide, over, complex=complex_maths.quotient), "a / b")
maximum = _binary("maximum", like(np.maximum, ff.max), "The greater; NaN if either is NaN.")
minimum = _binary("minimum", like(np.minimum, ff.min), "The lesser; NaN if either is NaN.")
arctan2: Binary = Ufunc("arctan2", "y x", like(np.arctan2, ff.atan2), "The angle of the point (x, y).")
fma: Ternary = Ufunc("fma", "a b c", _multiply_add, "a * b + c, rounded once where the device can.")
affine: Ternary = Ufunc("affine", "x scale shift", _multiply_add, "x * scale + shift")
add_mul: Ternary = Ufunc(
    "add_mul", "a b c", like(None, sum_times, complex=complex_maths.sum_times, wraps=True), "(a + b) * c"
)
_power = _binary("power", _choose_power, "a to the power of b.")
_FIXED_POWERS = {
    2: _binary("power", like(np.power, first_squared, complex=first_complex_squared, wraps=True), "a * a"),
    0.5: _binary("power", like(np.power, first_root, complex=first_complex_root), "sqrt(a)"),
}

# Only the operators of device arrays reach these.
floor_divide = _binary("floor_divide", like(np.floor_divide, floored_quotient), "a // b")
remainder = _binary("remainder", like(np.remainder, modulo), "a % b")
bitwise_and = _binary("bitwise_and", like(np.bitwise_and, bits_of_both), "a & b")
bitwise_or = _binary("bitwise_or", like(np.bitwise_or, bits_of_either), "a | b")
bitwise_xor = _binary("bitwise_xor", like(np.bitwise_xor, bits_that_differ), "a ^ b")
left_shift = _binary("left_shift", like(np.left_shift, shifted_left), "a << b")
right_shift = _binary("right_shift", like(np.right_shift, shifted_right), "a >> b")
invert = Ufunc("invert", "x", like(np.invert, inverted), "~x")


def power(a: Any, b: Any, /, *, out: Any = None) -> Any:
    """`a ** b`. As in NumPy, the numbers 2 and 0.5 as `b` give a square and a root, which are quicker."""
    return (_FIXED_POWERS.get(b, _power) if type(b) in (int, float) else _power)(a, b, out=out)


power_f32, affine_f32 = _power.kernel(f32, f32), affine.kernel(f32, float, float)
globals().update(f32_kernels(globals()))
