"""`ff.tile`: two-dimensional values that a whole block holds and works on together.

A tile acts as a number does. Operators, maths, casts, `if` and device functions apply to each element, and
an extent of 1 stretches to match another. Everything that goes into a tile is the same for the whole block.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from .language import Intrinsic
from .types import F32, Array

__all__ = [
    "cols", "contract", "dot", "dot4", "full", "gather", "load", "max", "min", "range", "rows", "scatter",
    "store", "sum", "transpose", "zeros",
]  # fmt: skip

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_Extents = tuple[int, ...]


def _intrinsic(declaration: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    declared = Intrinsic(declaration)
    declared.name = f"tile.{declared.name}"
    return declared


@_intrinsic
def rows(count: int) -> Any:
    """The numbers from 0, as a tile of `count` rows and one column."""


@_intrinsic
def cols(count: int) -> Any:
    """The numbers from 0, as a tile of one row and `count` columns."""


@_intrinsic
def zeros(shape: _Extents, type: Any = F32) -> Any:
    """A tile of zeros, of the type that `type` is computed in."""


@_intrinsic
def full(shape: _Extents, value: Any) -> Any:
    """A number, or a tile with an extent of 1, stretched to a shape."""


@_intrinsic
def load(array: Array[Any], origin: int | _Extents, shape: _Extents, other: Any = 0) -> Any:
    """The box of an array that starts at `origin`, with `other` wherever it lies outside the array.

    `shape` gives the box's extents on the last axes. The last makes the tile's columns, and the rest,
    in C order, its rows.
    """


@_intrinsic
def store(array: Array[Any], origin: int | _Extents, value: Any, shape: _Extents | None = None) -> None:
    """Write a tile to the box that starts at `origin`, leaving out what lies outside the array.

    `shape` is as for `load`, and is the tile's own if it is left out.
    """


@_intrinsic
def gather(array: Array[Any], indices: Any, other: Any = 0) -> Any:
    """`array[indices]` for indices that are tiles, with `other` wherever one is out of bounds."""


@_intrinsic
def scatter(array: Array[Any], indices: Any, value: Any) -> None:
    """`array[indices] = value` for indices that are tiles, wherever they are all in bounds."""


@_intrinsic
def dot(a: Any, b: Any, acc: Any = 0) -> Any:
    """`acc + a @ b`. Matrix units do it if both were loaded as, or cast to, f16, bf16 or (loaded) i8."""


@_intrinsic
def dot4(a: Any, b: Any, acc: Any = 0) -> Any:
    """As `dot`, for u32 elements that each pack four int8. The result is i32."""


@_intrinsic
def contract(a: Any, b: Any, acc: Any, func: Callable[[Any, Any, Any], Any]) -> Any:
    """As `dot`, with `acc = func(acc, a[i, k], b[k, j])` for each k in turn."""


@_intrinsic
def transpose(value: Any) -> Any:
    """Rows as columns. `value.T` is the same."""


@_intrinsic
def sum(value: Any, axis: int | None = None) -> Any:
    """The sum along an axis, which is left with an extent of 1. With no axis, a plain number."""


@_intrinsic
def max(value: Any, axis: int | None = None) -> Any:
    """As `sum`, for the maximum."""


@_intrinsic
def min(value: Any, axis: int | None = None) -> Any:
    """As `sum`, for the minimum."""


def range(*bounds: int, stages: int = 0) -> Iterable[int]:
    """A `range` to loop over, with the dot operands of `stages` passes at most on their way at once.

    A plain `range` leaves the number to the compiler. 1 turns pipelining off.
    """
    return builtins.range(*bounds)
