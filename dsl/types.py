"""Scalar types, and the markers that annotations are written with."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeAlias, TypeVar, overload

import ml_dtypes
import numpy as np

if TYPE_CHECKING:
    from .vectors import Vector

Kind = Literal["bool", "signed", "unsigned", "float"]


@dataclass(frozen=True, eq=False, repr=False)
class Type:
    """A scalar type. Each exists once, so `is` compares them.

    `lanes` is above 1 only for the machine vectors that code generation loads and stores.
    """

    name: str
    kind: Kind
    dtype: np.dtype[Any]
    lanes: int = 1

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_signed(self) -> bool:
        return self.kind == "signed"

    @property
    def is_narrow(self) -> bool:
        """Whether an element is smaller than a 32-bit word."""
        return self.size < 4

    @property
    def computed(self) -> Type:
        """The type that an element of this type loads as."""
        if self.is_narrow and self.kind != "bool":
            return F32 if self.is_float else I32
        return self

    @property
    def unsigned(self) -> Type:
        """The unsigned integer of the same width."""
        return TYPES[f"u{self.bits}"]

    @property
    def scalar(self) -> Type:
        return TYPES[self.name]

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        if self.is_signed:
            return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else 2**self.bits - 1

    def wrap(self, value: int) -> int:
        low, high = self.bounds
        return (value - low) % (high - low + 1) + low

    def __call__(self, value: Any) -> Any:
        """Cast on the host as a kernel would."""
        if type(value) is int and self.is_integer:
            return self.computed.dtype.type(self.wrap(value))
        if isinstance(value, tuple) and hasattr(value, "_cast"):
            return value._cast(self)
        with np.errstate(all="ignore"):
            return convert(np.asarray(value), self).astype(self.computed.dtype)[()]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[..., Type], tuple[str, int]]:
        return machine_vector, (self.name, self.lanes)


BOOL = Type("bool", "bool", np.dtype(np.bool_))
I8, I16, I32, I64 = (Type(f"i{bits}", "signed", np.dtype(f"int{bits}")) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type(f"u{bits}", "unsigned", np.dtype(f"uint{bits}")) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type(f"f{bits}", "float", np.dtype(f"float{bits}")) for bits in (16, 32, 64))
BF16 = Type("bf16", "float", np.dtype(ml_dtypes.bfloat16))

TYPES = {t.name: t for t in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)}
TYPE_OF_DTYPE = {t.dtype: t for t in TYPES.values()}
_PYTHON_TYPES: dict[type, Type] = {bool: BOOL, int: I32, float: F32}


@functools.cache
def machine_vector(name: str, lanes: int) -> Type:
    scalar = TYPES[name]
    return scalar if lanes == 1 else Type(name, scalar.kind, scalar.dtype, lanes)


def as_type(spelling: object) -> Type | None:
    """The type meant by `f32`, `float`, `np.float32` or a dtype; None for anything else."""
    if isinstance(spelling, Type):
        return spelling
    if isinstance(spelling, np.dtype):
        return TYPE_OF_DTYPE.get(spelling)
    if isinstance(spelling, type):
        numpy_types = (t for t in TYPES.values() if t.dtype.type is spelling)
        return _PYTHON_TYPES.get(spelling) or next(numpy_types, None)
    return None


def convert(values: Any, to: Type) -> Any:
    """The meaning of a cast: floats truncate and saturate into integers (NaN gives 0); integers wrap."""
    if not to.is_integer or values.dtype.kind in "biu":
        return values.astype(to.dtype)
    low, high = to.bounds
    wide = np.nan_to_num(values.astype(np.float64), nan=0.0)
    # `high` itself may not be a float64, but `high + 1` is.
    too_high = wide >= float(high + 1)
    inside = np.where(too_high, 0.0, np.maximum(wide, float(low))).astype(to.dtype)
    return np.where(too_high, to.dtype.type(high), inside)[()]


def is_struct(candidate: object) -> bool:
    """Whether this is a NamedTuple class."""
    return isinstance(candidate, type) and issubclass(candidate, tuple) and hasattr(candidate, "_fields")


_Element = TypeVar("_Element")
_Index = int | tuple[int, ...]


class Array(Generic[_Element]):
    """Annotates an array argument of a kernel or device function: `x: Array[f32]`."""

    if TYPE_CHECKING:
        shape: tuple[int, ...]
        size: int
        dtype: Any

        def __len__(self) -> int: ...

        # Anything else is `Any`, as a checker would refuse arithmetic on a `T`, and `structs[i].x = ...`.
        @overload
        def __getitem__(self: Array[bool], index: _Index) -> bool: ...
        @overload
        def __getitem__(self: Array[int], index: _Index) -> int: ...
        @overload
        def __getitem__(self: Array[float], index: _Index) -> float: ...
        @overload
        def __getitem__(self: Array[Vector[float]], index: _Index) -> Vector[float]: ...
        @overload
        def __getitem__(self, index: _Index) -> Any: ...
        def __getitem__(self, index: _Index) -> _Element | Any: ...
        def __setitem__(self, index: _Index, value: Any) -> None: ...

    else:

        def __class_getitem__(cls, element: Any) -> Any:
            if isinstance(element, tuple):
                raise TypeError("Array takes one type, as in Array[f32]; the kernel's indices set its rank")
            return super().__class_getitem__(element)


CONST_MARK = "fixed at compile time"
Const: TypeAlias = Annotated[_Element, CONST_MARK]
