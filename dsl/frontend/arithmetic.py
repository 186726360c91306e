"""Operators and maths builtins applied to values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .. import ir, ops
from ..build import all_of, cast, literal, op
from ..types import BOOL, F32, F64, I32, Type
from ..vectors import Vector
from .builder import Builder
from .coercion import coerce, common_type, is_choice, is_provisional, is_weak, natural_type, to_expr
from .values import Group, Scalar, Static, Value, constant_of, describe, number_of

_MAX_CONSTANT_BITS = 4096
# Python keeps a long chain of operands flat, but the IR nests it. So it is cut into pieces of this length.
MAX_CHAIN = 16
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# On integers with no width yet, these mean exactly what they do in Python.
_ON_PYTHON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "invert", *_COMPARISONS)
    },
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "shl": lambda a, b: a << min(b, _MAX_CONSTANT_BITS + 1) if b >= 0 else 0,
    "shr": lambda a, b: a >> b if b >= 0 else -(a < 0),
    "min": min,
    "max": max,
    "clamp": lambda x, low, high: min(max(x, low), high),
    "sign": lambda a: (a > 0) - (a < 0),
}


def apply(builder: Builder, name: str, args: Sequence[Value]) -> Value:
    """An operation of `ops.OPS` on numbers, or componentwise on vectors."""
    if any(isinstance(arg, Group) and arg.kind is Vector for arg in args):
        return _componentwise(builder, name, args)
    if name == "pow" and (power := _integer_power(builder, *args)) is not None:
        return _result(power.expr, args) if isinstance(power, Scalar) else power
    numbers = [number for arg in args if (number := number_of(arg)) is not None]
    if len(numbers) == len(args) and (folded := _fold(builder, name, numbers)) is not None:
        return Static(folded)
    info = ops.OPS[name]
    if info.operands is not None:
        return Scalar(op(name, *(coerce(builder, *pair) for pair in zip(args, info.operands, strict=True))))
    if name in ("shl", "shr"):
        return _shift(builder, name, *args)
    shared = common_type(builder, args)
    if name in _ROUNDINGS and not shared.is_float:
        return args[0]
    if shared is BOOL and name in ("min", "max"):
        return Scalar(op("bitand" if name == "min" else "bitor", *(to_expr(builder, arg) for arg in args)))
    operand = _operand_type(builder, info, shared)
    result = op(name, *(coerce(builder, arg, operand) for arg in args))
    return _result(result, args) if info.result is None else Scalar(result)


def _result(expr: ir.Expr, args: Sequence[Value]) -> Scalar:
    """What is made only of literals and of variables whose type is still open has an open type too."""
    weak = all(is_weak(arg) and not is_choice(arg) for arg in args)
    return Scalar(expr, weak=weak and any(map(is_provisional, args)))


def conjunction(builder: Builder, conditions: Iterable[ir.Expr]) -> ir.Expr:
    """Whether all hold. Any of them may be evaluated."""
    listed = list(conditions)
    while len(listed) > MAX_CHAIN:
        pieces = (all_of(listed[start : start + MAX_CHAIN]) for start in range(0, len(listed), MAX_CHAIN))
        listed = [piece if isinstance(piece, ir.Literal) else builder.temporary(piece) for piece in pieces]
    return all_of(listed)


def _operand_type(builder: Builder, info: ops.OpInfo, shared: Type) -> Type:
    if info.accepts(shared):
        return shared
    if info.domain == "float":
        return F64 if shared.size == 8 else F32
    if shared is BOOL:
        return I32
    hint = "cast with i32(...), or take the bits with ff.bitcast"
    raise builder.error(
        f"this needs integers, not {shared}", hint + "; a power is `**`" * (info.name == "bitxor")
    )


def _fold(builder: Builder, name: str, numbers: list[ir.Number]) -> ir.Number | None:
    info = ops.OPS[name]
    if all(isinstance(number, int) for number in numbers):
        if name in _ROUNDINGS:
            return numbers[0]
        if name in _ON_PYTHON_INTEGERS:
            return _check_size(builder, _ON_PYTHON_INTEGERS[name](*numbers))
    if not info.accepts(F64) or info.operands is not None:
        return None
    try:
        with np.errstate(all="ignore"):
            result: ir.Number = ops.evaluate(
                name, [np.float64(n) for n in numbers], info.result or F64
            ).item()
    except OverflowError:
        raise builder.error("this integer is too large for a float") from None
    return result


def _check_size(builder: Builder, number: int) -> int:
    if number.bit_length() > _MAX_CONSTANT_BITS:
        raise builder.error(f"this constant has more than {_MAX_CONSTANT_BITS} bits")
    return number


def _componentwise(builder: Builder, name: str, args: Sequence[Value]) -> Value:
    lengths = {len(arg.items) for arg in args if isinstance(arg, Group)}
    if len(lengths) > 1:
        raise builder.error(f"{' and '.join(map(describe, args))} differ in length")
    length = lengths.pop()
    columns = [arg.items if isinstance(arg, Group) else (builder.share(arg),) * length for arg in args]
    return Group(Vector, tuple(apply(builder, name, row) for row in zip(*columns, strict=True)))


def _shift(builder: Builder, name: str, value: Value, count: Value) -> Value:
    """The result has the type of the value, and the count may be any integer."""
    info = ops.OPS[name]
    count_type = _operand_type(builder, info, natural_type(builder, count))
    operand = _operand_type(
        builder, info, common_type(builder, (value, count) if is_weak(value) else (value,))
    )
    if (fixed := constant_of(count)) is not None:
        amount: ir.Expr = literal(fixed if 0 <= fixed < operand.bits else operand.bits, operand)
    else:
        amount = coerce(builder, count, count_type)
        if count_type.size > operand.size:
            amount = op("min", cast(amount, count_type.unsigned), operand.bits)
    return _result(op(name, coerce(builder, value, operand), cast(amount, operand)), (value, count))


def _integer_power(builder: Builder, base: Value, exponent: Value) -> Value | None:
    """`base ** exponent` by multiplication, where that is its meaning or plainly better."""
    shared, fixed = common_type(builder, (base, exponent)), constant_of(exponent)
    if (number := number_of(base)) is not None and isinstance(exponent, Static):
        if shared.is_float or exponent.value < 0:
            return None
        # A greater exponent gives the same for 0, 1 and -1, and is as surely too large for the rest.
        enough = _MAX_CONSTANT_BITS // max(1, int(number).bit_length() - 1) // 2 * 2 + 2
        return Static(_check_size(builder, int(number) ** min(exponent.value, enough + exponent.value % 2)))
    if shared.is_float and fixed not in (0, 1, 2, 3, 4):
        return None
    operand = I32 if shared is BOOL else shared
    if fixed is not None and fixed < 0:
        return None
    count = coerce(builder, exponent, operand)
    if fixed is None:
        return _power_loop(builder, coerce(builder, base, operand), count)
    factor = builder.share(Scalar(coerce(builder, base, operand)))
    result: Value = factor if fixed else Scalar(literal(1, operand))
    for bit in bin(int(fixed))[3:]:
        result = builder.share(result)
        result = apply(builder, "mul", (result, result))
        result = apply(builder, "mul", (result, factor)) if bit == "1" else result
    return result


def _power_loop(builder: Builder, base: ir.Expr, exponent: ir.Expr) -> Value:
    factor, rest = builder.temporary(base, "~factor"), builder.temporary(exponent, "~exponent")
    power = builder.temporary(literal(1, base.type), "~power")
    if rest.type.is_signed:
        with builder.collect() as failure:
            builder.emit(ir.Fail, "ValueError", "an integer to a negative power; cast the base to a float")
        builder.emit(ir.If, op("lt", rest, 0), tuple(failure))
    span = builder.span
    body = (
        ir.If(op("ne", op("bitand", rest, 1), 0), (ir.Assign(power, op("mul", power, factor), span=span),)),
        ir.Assign(rest, op("shr", rest, 1)),
        # Squaring once more than is needed could overflow.
        ir.If(op("gt", rest, 0), (ir.Assign(factor, op("mul", factor, factor), span=span),)),
    )
    builder.emit(ir.While, op("gt", rest, 0), body)
    return Scalar(power)


def round_to_integer(builder: Builder, name: str, value: Value) -> Value:
    """Python's `int`, `round`, `math.floor`, `math.ceil` and `math.trunc`, which give integers."""
    if isinstance(value, Group) and value.kind is Vector:
        return Group(Vector, tuple(round_to_integer(builder, name, item) for item in value.items))
    if not natural_type(builder, value).is_float:
        is_bool = natural_type(builder, value) is BOOL
        return apply(builder, "add", (value, Static(0))) if is_bool else value
    rounded = apply(builder, name, (value,))
    if isinstance(rounded, Static) and math.isfinite(rounded.value):
        return Static(int(rounded.value))
    expr = to_expr(builder, rounded)
    # A cast truncates by itself.
    return Scalar(cast(to_expr(builder, value) if name == "trunc" else expr, I32), rounded=expr)
