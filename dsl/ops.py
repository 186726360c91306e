"""Every pure operation, described once: its types, its meaning on NumPy values, and its summary.

All operands of an operation have one type, unless `operands` lists them. Signed overflow in
`add`, `sub`, `mul`, `neg`, `abs` and `floordiv` is a fault; the reference wraps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .types import BF16, BOOL, F16, F32, I32, U32, Type, convert

Domain = Literal["float", "integer", "number", "bits", "bool", "any"]
_KINDS: dict[Domain, tuple[str, ...]] = {
    "float": ("float",),
    "integer": ("signed", "unsigned"),
    "number": ("signed", "unsigned", "float"),
    "bits": ("signed", "unsigned", "bool"),
    "bool": ("bool",),
    "any": ("signed", "unsigned", "float", "bool"),
}


@dataclass(frozen=True)
class OpInfo:
    name: str
    arity: int
    domain: Domain
    reference: Callable[..., Any]
    summary: str  # empty for a public builtin, which maths.py describes
    result: Type | None = None  # None: the operands' type
    operands: tuple[Type, ...] | None = None

    def accepts(self, operand: Type) -> bool:
        return operand.kind in _KINDS[self.domain]


OPS: dict[str, OpInfo] = {}
# These take their result type from the node, and `select` takes a condition first.
CONVERSIONS = ("cast", "cast_in_range", "bitcast")
# Operands after the first are evaluated only where they decide the result.
LAZY = ("and", "or", "select")


def _define(
    name: str,
    arity: int,
    domain: Domain,
    reference: Callable[..., Any],
    summary: str = "",
    result: Type | None = None,
    operands: tuple[Type, ...] | None = None,
) -> None:
    OPS[name] = OpInfo(name, arity, domain, reference, summary, result, operands)


def result_type(name: str, operands: Sequence[Type]) -> Type | None:
    """The type of an operation other than a conversion, or None if it does not take these operands."""
    info = OPS[name]
    if len(operands) != info.arity:
        return None
    if info.operands is not None:
        return info.result if tuple(operands) == info.operands else None
    if name == "select":
        return operands[1] if operands[0] is BOOL and operands[1] is operands[2] else None
    if any(operand is not operands[0] for operand in operands) or not info.accepts(operands[0]):
        return None
    return info.result or operands[0]


def evaluate(name: str, operands: Sequence[Any], result: Type) -> Any:
    """Apply an operation to NumPy scalars or arrays. The caller silences NumPy's warnings."""
    if name in CONVERSIONS:
        return OPS[name].reference(operands[0], result)
    return OPS[name].reference(*operands).astype(result.dtype, copy=False)[()]


def _in_f64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rounding once from f64 makes the reference accurate, and the same on every CPU."""
    return lambda *values: np.asarray(function(*(value.astype(np.float64) for value in values)))


def _unsigned(values: Any) -> Any:
    return values.astype(f"u{values.dtype.itemsize}")


def _shift_left(value: Any, count: Any) -> Any:
    bits = 8 * value.dtype.itemsize
    return np.where(_unsigned(count) < bits, _unsigned(value) << (_unsigned(count) % bits), 0)


def _shift_right(value: Any, count: Any) -> Any:
    bits = 8 * value.dtype.itemsize
    shifted = value >> np.minimum(_unsigned(count), bits - 1).astype(value.dtype)
    return np.where(_unsigned(count) < bits, shifted, shifted >> 1)


def _leading_zeros(value: Any) -> Any:
    smeared = _unsigned(value)
    for step in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> step)
    return np.bitwise_count(~smeared)


def _trailing_zeros(value: Any) -> Any:
    return np.bitwise_count(~_unsigned(value) & (_unsigned(value) - 1))


def _high_product(a: Any, b: Any) -> Any:
    if a.dtype.itemsize == 4:
        wide = f"{a.dtype.kind}8"
        return (a.astype(wide) * b.astype(wide)) >> 32
    exact = np.asarray(a).astype(object) * np.asarray(b).astype(object)
    return np.asarray(exact >> (8 * a.dtype.itemsize), dtype=object)


def _packed_dot(a: Any, b: Any, total: Any) -> Any:
    for shift in (0, 8, 16, 24):
        total = total + (a >> shift).astype(np.int8).astype(np.int32) * (b >> shift).astype(np.int8)
    return total


def _power(base: Any, exponent: Any) -> Any:
    # For a scalar exponent of 0.5 NumPy takes a square root, which differs at -inf and -0.
    return np.where(
        exponent == 0.5, np.power(np.where(np.isinf(base), np.inf, base + 0.0), 0.5), base**exponent
    )


def _encoder(narrow: Type) -> Callable[[Any], Any]:
    return lambda value: np.asarray(value).astype(narrow.dtype).view(np.uint16)


def _decoder(narrow: Type) -> Callable[[Any], Any]:
    return lambda bits: np.asarray(bits).astype(np.uint16).view(narrow.dtype)


_define("add", 2, "number", np.add, "a + b")
_define("sub", 2, "number", np.subtract, "a - b")
_define("mul", 2, "number", np.multiply, "a * b")
_define("div", 2, "float", np.divide, "a / b")
_define("floordiv", 2, "number", np.floor_divide, "a // b; an integer divided by 0 gives 0")
_define("mod", 2, "number", np.remainder, "a % b, with the sign of b; an integer modulo 0 gives 0")
_define("neg", 1, "number", np.negative, "-a")
_define("abs", 1, "number", np.abs)
_define("sign", 1, "number", np.sign)
_define("min", 2, "number", np.minimum)
_define("max", 2, "number", np.maximum)
_define("fmin", 2, "float", np.fmin)
_define("fmax", 2, "float", np.fmax)
_define("clamp", 3, "number", lambda x, low, high: np.minimum(np.maximum(x, low), high))

_define("bitand", 2, "bits", np.bitwise_and, "a & b")
_define("bitor", 2, "bits", np.bitwise_or, "a | b")
_define("bitxor", 2, "bits", np.bitwise_xor, "a ^ b")
_define("invert", 1, "integer", np.invert, "~a")
_define("shl", 2, "integer", _shift_left, "a << b, wrapping; 0 if b is negative or at least the width")
_define("shr", 2, "integer", _shift_right, "a >> b; 0 or the sign if b is negative or at least the width")
_define("popcount", 1, "integer", lambda a: np.bitwise_count(_unsigned(a)), result=I32)
_define("clz", 1, "integer", _leading_zeros, result=I32)
_define("ctz", 1, "integer", _trailing_zeros, result=I32)
_define("mulhi", 2, "integer", _high_product)
_define("dot4_i8", 3, "integer", _packed_dot, result=I32, operands=(U32, U32, I32))

for _name, _compare in {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}.items():
    _define(_name, 2, "any" if _name in ("eq", "ne") else "number", _compare, _compare.__name__, BOOL)
_define("not", 1, "bool", np.logical_not, "not a")
_define("and", 2, "bool", np.logical_and, "a and b")
_define("or", 2, "bool", np.logical_or, "a or b")
_define("select", 3, "any", np.where, "b if a else c. Neither b nor c holds a load or a call.")

_define("cast", 1, "any", convert, "Integers wrap; floats truncate and saturate, and NaN gives 0.")
_define("bitcast", 1, "number", lambda a, to: np.asarray(a).view(to.dtype)[()], "The same bits.")
for _narrow in (F16, BF16):
    _define(f"encode_{_narrow}", 1, "float", _encoder(_narrow), "Bits, rounded to even.", U32, (F32,))
    _define(
        f"decode_{_narrow}", 1, "integer", _decoder(_narrow), "The value in the low 16 bits.", F32, (U32,)
    )

# What hardware does without fix-ups. Only a pass that has proved the stated condition makes these.
_define("quot", 2, "integer", np.floor_divide, "a // b where a >= 0 and b > 0")
_define("rem", 2, "integer", np.remainder, "a % b where a >= 0 and b > 0")
_define("shl_in_range", 2, "integer", _shift_left, "a << b where 0 <= b < width")
_define("shr_in_range", 2, "integer", _shift_right, "a >> b where 0 <= b < width")
_define("cast_in_range", 1, "float", convert, "Truncation of a float that fits the integer type.")

_define("floor", 1, "float", np.floor)
_define("ceil", 1, "float", np.ceil)
_define("trunc", 1, "float", np.trunc)
_define("round", 1, "float", np.rint)
_define("copysign", 2, "float", np.copysign)
_define("fmod", 2, "float", np.fmod)
_define("isnan", 1, "float", np.isnan, result=BOOL)
_define("isinf", 1, "float", np.isinf, result=BOOL)
_define("isfinite", 1, "float", np.isfinite, result=BOOL)
_define("fma", 3, "float", _in_f64(lambda a, b, c: a * b + c))
_define("pow", 2, "float", _in_f64(_power))
_define("atan2", 2, "float", _in_f64(np.arctan2))
_define("hypot", 2, "float", _in_f64(np.hypot))

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1.0 / np.sqrt(x),
    "cbrt": np.cbrt,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
}
for _name, _function in _FUNCTIONS.items():
    _define(_name, 1, "float", _in_f64(_function))
