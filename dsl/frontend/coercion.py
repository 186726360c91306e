"""The rules for mixing and converting types."""

from __future__ import annotations

import math
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from .. import ir
from ..build import cast, literal, op
from ..language import Intrinsic
from ..types import BOOL, F32, F64, I32, I64, TYPES, U32, U64, Type, as_type, is_struct
from ..vectors import Vector
from .builder import Builder
from .values import Group, GroupType, Scalar, Static, Value, ValueType, describe, describe_type, number_of


def is_weak(value: Value) -> bool:
    return value.weak if isinstance(value, Scalar) else type(number_of(value)) not in (bool, type(None))


def is_choice(value: Value) -> bool:
    """Whether this is a run-time choice between literals, such as `1 if c else 0`."""
    return isinstance(value, Scalar) and value.weak and getattr(value.expr, "op", None) == "select"


def is_provisional(value: Value) -> bool:
    """Whether this comes from a variable whose type is still open. Only a probing pass has such values."""
    return isinstance(value, Scalar) and value.weak and not is_choice(value)


def natural_type(builder: Builder, value: Value) -> Type:
    """The type that a number has with nothing to adapt to."""
    if isinstance(value, Scalar):
        return value.expr.type if not value.weak else F32 if value.expr.type.is_float else I32
    number = number_of(value)
    if number is None:
        raise builder.error(f"expected a number, not {describe(value)}", _not_a_number_hint(value))
    return BOOL if isinstance(number, bool) else I32 if isinstance(number, int) else F32


def _not_a_number_hint(value: Value) -> str:
    if isinstance(value, Static) and hasattr(value.value, "__len__") and not isinstance(value.value, str):
        return "pass arrays as arguments; a table of constants can be a tuple"
    if isinstance(value, Static) and isinstance(value.value, Intrinsic):
        return f"call it: ff.{value.value.name}()"
    return "" if isinstance(value, Static) else "take one element of it"


def type_of(builder: Builder, value: Value) -> ValueType:
    if isinstance(value, Group):
        return GroupType(value.kind, tuple(type_of(builder, item) for item in value.items))
    return natural_type(builder, value)


def promote(builder: Builder, a: Type, b: Type) -> Type:
    if a is b or b is BOOL:
        return a
    if a is BOOL:
        return b
    if a.kind == b.kind:
        return a if a.size >= b.size else b
    if a.is_float or b.is_float:
        return a if a.is_float else b
    raise builder.error(f"{a} and {b} can't be mixed", f"cast one of them, as in {a}(x) or {b}(x)")


def common_type(builder: Builder, values: Sequence[Value]) -> Type:
    """The type that operands meet in. Literals follow the others, as in NumPy 2."""
    result = BOOL
    for value in values:
        if not is_weak(value):
            result = promote(builder, result, natural_type(builder, value))
    for value in filter(is_weak, values):
        natural = natural_type(builder, value)
        if result is BOOL or (natural.is_float and not result.is_float):
            result = natural
    return result


def fit_literal(builder: Builder, number: ir.Number, to: Type) -> ir.Literal:
    if to.is_float:
        rounded = literal(_as_float(number), to)
        if math.isfinite(rounded.value) or (isinstance(number, float) and not math.isfinite(number)):
            return rounded
        raise builder.error(f"{describe(Static(number))} does not fit in {to}", "write f64(...), or math.inf")
    if to.bounds[0] <= number <= to.bounds[1]:
        return literal(number, to)
    wider = next((t for t in (I32, U32, I64, U64) if t.bounds[0] <= number <= t.bounds[1]), None)
    hint = f"write {wider}({number})" if wider else "no integer type is wide enough"
    if wider and number < 0 and not to.is_signed:
        hint = f"write {to}({number}) to wrap it, or cast the other operand to a signed type"
    raise builder.error(f"{describe(Static(number))} does not fit in {to}", hint)


def _as_float(number: ir.Number) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def coerce(builder: Builder, value: Value, to: Type) -> ir.Expr:
    """A number as a `to`, where that needs no cast."""
    source = natural_type(builder, value)
    if source.is_float and not to.is_float:
        raise builder.error(f"{describe(value)} does not convert to {to} by itself", f"cast it: {to}(...)")
    if to is BOOL and source is not BOOL:
        raise builder.error(f"expected a bool, not {describe(value)}", "compare it, or write bool(...)")
    if isinstance(value, Static):
        return fit_literal(builder, value.value, to)
    assert isinstance(value, Scalar)
    if value.weak:
        return _retype(builder, value.expr, to)
    if value.rounded is not None and to is not I32:
        return _from_rounded(builder, value.rounded, to)
    widens = source.kind == to.kind and source.size <= to.size
    if not (widens or source is BOOL or (source.is_integer and to.is_float)):
        raise builder.error(f"{source} does not convert to {to} by itself", f"cast it: {to}(...)")
    return cast(value.expr, to)


def _from_rounded(builder: Builder, whole: ir.Expr, to: Type) -> ir.Expr:
    """A whole float as the integer that it stands for would convert: no -0.0, and negatives wrap."""
    if to.is_float:
        return cast(op("add", whole, 0.0), to)
    if to.is_signed:
        return cast(whole, to)
    whole = builder.temporary(whole, "~whole")
    # One of the two saturates to 0.
    return op("bitor", cast(whole, to), cast(cast(op("fmin", whole, 0.0), TYPES[f"i{to.bits}"]), to))


def _retype(builder: Builder, weak: ir.Expr, to: Type) -> ir.Expr:
    if isinstance(weak, ir.Literal):
        return fit_literal(builder, weak.value, to)
    if isinstance(weak, ir.Op) and weak.op == "select":
        return ir.Op("select", (weak.args[0], *(_retype(builder, arm, to) for arm in weak.args[1:])), to)
    return cast(weak, to)


def weak_expr(value: Value) -> ir.Expr:
    """A weak value at full precision, to be narrowed once its type is known."""
    if isinstance(value, Scalar):
        return value.expr
    assert isinstance(value, Static)
    return ir.Literal(value.value, F64 if isinstance(value.value, float) else I64)


def to_expr(builder: Builder, value: Value) -> ir.Expr:
    return coerce(builder, value, natural_type(builder, value))


def truth(builder: Builder, value: Value) -> ir.Expr:
    if isinstance(value, Static) and not _has_own_truth(value.value):
        return literal(bool(value.value), BOOL)
    if isinstance(value, Group) and value.kind is not Vector:
        return literal(bool(value.items), BOOL)
    expr = to_expr(builder, value)
    return expr if expr.type is BOOL else op("ne", expr, 0)


def _has_own_truth(value: object) -> bool:
    """Whether an object's truth may change with no launch noticing."""
    plain = value is None or isinstance(value, int | float | str)
    return not plain and any(hasattr(type(value), method) for method in ("__bool__", "__len__"))


def for_store(builder: Builder, value: Value, element: Type) -> ir.Expr:
    """A number as it is handed to a store, which wraps any integer into a narrow one."""
    if element.is_narrow and element.is_integer and natural_type(builder, value).is_integer:
        return explicit_cast(builder, value, I32).expr
    if element.is_narrow and element.is_integer and natural_type(builder, value).is_float:
        # A cast to the computed type would wrap at the store, where one to the element's saturates.
        raise builder.error(
            f"{describe(value)} does not convert to {element} by itself", f"cast it: {element}(...)"
        )
    return coerce(builder, value, element.computed)


def explicit_cast(builder: Builder, value: Value, to: Type) -> Scalar:
    """`to(value)`. A narrow type gives its computed type, with the value that a store would leave."""
    source = natural_type(builder, value)
    if to is BOOL:
        return Scalar(truth(builder, value))
    if isinstance(value, Static):
        cast_number = to(_as_float(value.value) if to.is_float or source.is_float else int(value.value))
        return Scalar(literal(cast_number.item(), to.computed))
    assert isinstance(value, Scalar)
    if is_choice(value) and isinstance(value.expr, ir.Op):
        arms = (
            Static(arm.value) if isinstance(arm, ir.Literal) else Scalar(arm, True)
            for arm in value.expr.args[1:]
        )
        return Scalar(
            op("select", value.expr.args[0], *(explicit_cast(builder, arm, to).expr for arm in arms))
        )
    if value.rounded is not None and not to.is_narrow:
        return Scalar(coerce(builder, value, to))
    if not to.is_narrow:
        return Scalar(cast(value.expr, to))
    if to.is_float:
        if source is F64:
            raise builder.error(f"f64 does not round to {to} in one step", f"write {to}(f32(...))")
        return Scalar(op(f"decode_{to}", op(f"encode_{to}", explicit_cast(builder, value, F32).expr)))
    whole = cast(value.expr, I32)
    return Scalar(op("clamp", whole, *to.bounds) if source.is_float else wrap_to(whole, to))


def wrap_to(value: ir.Expr, narrow: Type) -> ir.Expr:
    """The low bits of an i32, extended as `narrow` would load."""
    if narrow.is_signed:
        return op("shr", op("shl", value, 32 - narrow.bits), 32 - narrow.bits)
    return op("bitand", value, narrow.bounds[1])


def coerce_to(builder: Builder, value: Value, to: ValueType) -> Value:
    """Any value as a `to`. A narrow type rounds or wraps, as a store would."""
    if isinstance(to, Type):
        converted = Scalar(for_store(builder, value, to))
        return explicit_cast(builder, converted, to) if to.computed is not to else converted
    check_structure(builder, value, to)
    assert isinstance(value, Group)
    return Group(
        to.kind, tuple(coerce_to(builder, *pair) for pair in zip(value.items, to.items, strict=True))
    )


def check_structure(builder: Builder, value: Value, to: GroupType) -> None:
    if (
        not isinstance(value, Group)
        or len(value.items) != len(to.items)
        or value.kind not in (to.kind, tuple)
    ):
        raise builder.error(f"expected {describe_type(to)}, not {describe(value)}")


def resolve_type(builder: Builder, spelling: Any, variables: Mapping[str, ValueType]) -> ValueType:
    """The type that an annotation or a type argument spells."""
    if isinstance(spelling, TypeVar) and spelling.__name__ in variables:
        return variables[spelling.__name__]
    if isinstance(spelling, GroupType):
        return spelling
    if (scalar := as_type(spelling)) is not None:
        return scalar
    if isinstance(spelling, type) and issubclass(spelling, Vector) and spelling is not Vector:
        return GroupType(Vector, (spelling.element,) * spelling.length)
    if is_struct(spelling) and (fields := field_annotations(builder, spelling)) and None not in fields:
        return GroupType(spelling, tuple(resolve_type(builder, field, variables) for field in fields))
    if typing.get_origin(spelling) is tuple and typing.get_args(spelling):
        return GroupType(
            tuple, tuple(resolve_type(builder, item, variables) for item in typing.get_args(spelling))
        )
    hint = (
        "use f32, i32 and the like, or a vector, tuple or NamedTuple of those; anything else can be a Const"
    )
    origin = typing.get_origin(spelling) or spelling
    if origin is list or hasattr(origin, "__dlpack__"):
        hint = "annotate any kind of array with its element, as in Array[f32]"
    raise builder.error(f"{describe(Static(spelling))} is not a type that a kernel can hold", hint)


def field_annotations(builder: Builder, struct: Any) -> list[Any]:
    """None stands for a field that has no annotation."""
    try:
        hints = typing.get_type_hints(struct)
    except Exception as error:
        raise builder.error(f"can't evaluate the annotations of {struct.__name__}: {error}") from None
    return [hints.get(name) for name in struct._fields]
