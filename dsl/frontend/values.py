"""What a Python expression can stand for while a kernel is compiled."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import ir
from ..build import literal
from ..errors import CompileError
from ..limits import MAX_EXPANSION
from ..types import BOOL, TYPE_OF_DTYPE, Type, is_struct
from ..vectors import Vector, vector


@dataclass(frozen=True)
class Static:
    """A Python object known at compile time. A number here has no width yet, like a literal."""

    value: Any


@dataclass(frozen=True)
class Scalar:
    """A run-time number. A `weak` one, such as `1 if c else 0`, adapts its type like a literal.

    `rounded` is the float behind an integer from `int`, `round` or `math.floor`. It may be too large for i32.
    """

    expr: ir.Expr
    weak: bool = False
    rounded: ir.Expr | None = None


@dataclass(frozen=True)
class Group:
    """A tuple. `kind` is `tuple`, `Vector` or a NamedTuple class."""

    kind: type
    items: tuple[Value, ...]

    @property
    def field_names(self) -> tuple[str, ...]:
        if self.kind is Vector:
            return tuple("xyzw"[: len(self.items)])
        return getattr(self.kind, "_fields", None) or tuple(map(str, range(len(self.items))))


@dataclass(frozen=True)
class GroupType:
    kind: type
    items: tuple[ValueType, ...]


ValueType = Type | GroupType


@dataclass(frozen=True)
class ArrayRef:
    """An argument is one IR array; a shared or local array has one for each scalar in its element."""

    names: tuple[str, ...]
    element: ValueType


@dataclass(frozen=True)
class ShapeOf:
    array: ArrayRef


@dataclass(frozen=True)
class Method:
    owner: Value
    name: str


Value = Static | Scalar | Group | ArrayRef | ShapeOf | Method
NONE = Static(None)


def is_none(value: Value) -> bool:
    """`==` would not do: it runs the comparison of whatever object a `Static` holds."""
    return isinstance(value, Static) and value.value is None


def from_python(value: object) -> Value:
    pending, items = [value], 0
    while pending:
        if isinstance(inner := pending.pop(), tuple):
            if (items := items + len(inner)) > MAX_EXPANSION:
                message = f"this kernel uses a tuple with more than the limit of {MAX_EXPANSION} items"
                raise CompileError(message, hint="pass a large table as an array")
            pending.extend(inner)
    return _from_python(value)


def _from_python(value: object) -> Value:
    if isinstance(value, np.generic) and value.dtype in TYPE_OF_DTYPE:
        # A NumPy float64 or int64 is mostly the accident of a host calculation, so it acts as a literal.
        if value.dtype in (np.float64, np.int64):
            return Static(value.item())
        return Scalar(literal(value.item(), TYPE_OF_DTYPE[value.dtype].computed))
    if isinstance(value, Vector):
        return Group(Vector, tuple(Scalar(literal(item.item(), value.element)) for item in value))
    if isinstance(value, tuple):
        return Group(type(value) if is_struct(type(value)) else tuple, tuple(map(_from_python, value)))
    return Static(value)


def number_of(value: Value) -> ir.Number | None:
    """The Python number in a value that has no width yet."""
    return value.value if isinstance(value, Static) and isinstance(value.value, int | float) else None


def constant_of(value: Value) -> ir.Number | None:
    """The number in any value known at compile time."""
    if isinstance(value, Scalar) and isinstance(value.expr, ir.Literal):
        return value.expr.value
    return number_of(value)


def is_numeric(value: Value) -> bool:
    """Whether variables can hold this."""
    return all(isinstance(leaf, Scalar) or number_of(leaf) is not None for leaf in leaves(value))


def leaves(value: Value) -> Iterator[Value]:
    if isinstance(value, Group):
        for item in value.items:
            yield from leaves(item)
    else:
        yield value


def leaf_names(name: str, value: Value) -> Iterator[str]:
    if isinstance(value, Group):
        for field, item in zip(value.field_names, value.items, strict=True):
            yield from leaf_names(f"{name}_{field}", item)
    else:
        yield name


def map_leaves(value: Value, function: Callable[[Value], Value]) -> Value:
    if isinstance(value, Group):
        return Group(value.kind, tuple([map_leaves(item, function) for item in value.items]))
    return function(value)


def with_leaves(value: Value, replacements: Iterator[Value]) -> Value:
    return map_leaves(value, lambda _: next(replacements))


def structure_of(value: Value) -> Hashable:
    return (value.kind, tuple(map(structure_of, value.items))) if isinstance(value, Group) else None


def blank(type: ValueType) -> Value:
    """A value with a type's structure, whose leaves hold their types."""
    return Group(type.kind, tuple(map(blank, type.items))) if isinstance(type, GroupType) else Static(type)


def leaf_types(type: ValueType) -> list[Type]:
    return (
        [leaf for item in type.items for leaf in leaf_types(item)] if isinstance(type, GroupType) else [type]
    )


def spelling_of(type: ValueType) -> object:
    """What a kernel would write for this type, where there is a way."""
    if type is BOOL:
        return bool
    if isinstance(type, GroupType) and type.kind is Vector:
        return vector(type.items[0], len(type.items))
    return type.kind if isinstance(type, GroupType) and is_struct(type.kind) else type


def describe(value: Value) -> str:
    """A value's kind, for an error message."""
    if isinstance(value, Scalar):
        return (
            ("a float" if value.expr.type.is_float else "an integer") if value.weak else f"{value.expr.type}"
        )
    if isinstance(value, Group):
        if is_struct(value.kind):
            return _with_article(value.kind.__name__)
        return f"a {'vector' if value.kind is Vector else 'tuple'} of {len(value.items)}"
    if isinstance(value, Static):
        return _describe_object(value.value)
    return {ArrayRef: "an array", ShapeOf: "a shape", Method: "a method"}[type(value)]


def describe_type(type: ValueType) -> str:
    return describe(blank(type))


def _describe_object(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:
        return "this number"
    if value is None or value is ... or isinstance(value, int | float | str | Type):
        return repr(value)
    if isinstance(value, np.ndarray):
        return "a NumPy array"
    name = getattr(value, "__name__", None)
    return f"'{name}'" if isinstance(name, str) else _with_article(type(value).__name__)


def _with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiouAEIOU' else 'a'} {noun}"


def constant_key(value: object) -> Hashable:
    """Tells constants apart where `==` would not: 1, 1.0 and True; 0.0 and -0.0."""
    kind: object = type(value)
    if isinstance(value, tuple):
        return kind, tuple(map(constant_key, value))
    if isinstance(value, float | np.generic):
        return kind, repr(value)
    return (kind, value) if is_immutable(value) else id(value)


def is_immutable(value: object) -> bool:
    """Whether what this equals can't change, as Python's rule for hashing promises."""
    try:
        hash(value)
    except TypeError:
        return False
    return True
