"""Checks of an op's arguments. Each takes the names of the op and of the argument, for its message."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Collection
from typing import Any, cast

from fourfold import lang as ff

_TYPES: Any = (ff.f32, ff.f16, ff.bf16, ff.f64, ff.i32, ff.i8, ff.i16, ff.i64, ff.u32, ff.u8, ff.u16, ff.u64)
_NAMES = {each.dtype: str(each) for each in _TYPES}


def dtypes(*types: Any) -> Collection[Any]:
    return dict.fromkeys(each.dtype for each in types)


FLOATS = dtypes(ff.f32, ff.f16, ff.bf16, ff.f64)


def check_dtype(op: str, name: str, array: ff.DeviceArray | None, allowed: Collection[Any]) -> None:
    if array is None:
        raise TypeError(f"{op}: '{name}' must be an array, not None")
    if array.dtype not in allowed:
        wanted = " or ".join(_NAMES.get(dtype, str(dtype)) for dtype in allowed)
        raise TypeError(f"{op}: '{name}' must hold {wanted}, not {_NAMES.get(array.dtype, array.dtype)}")


def check_array(op: str, name: str, array: ff.DeviceArray, dtype: Any, shape: tuple[int, ...]) -> None:
    if array is None or array.dtype != dtype:
        check_dtype(op, name, array, (dtype,))
    if array.shape != shape:
        raise ValueError(f"{op}: '{name}' must have shape {shape}, not {array.shape}")


def row_length(op: str, name: str, array: ff.DeviceArray, allowed: Collection[Any]) -> int:
    """The extent of the last axis, once the array is checked."""
    check_dtype(op, name, array, allowed)
    if not (shape := array.shape):
        raise ValueError(f"{op}: '{name}' must have at least one axis")
    return shape[-1]


def as_rows(array: ff.DeviceArray) -> ff.DeviceArray:
    """A non-empty array with its leading axes as one: a view if its strides allow, or else a copy."""
    shape = array.shape
    return array if len(shape) == 2 else array.reshape(-1, shape[-1])


def integer(op: str, name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: '{name}' must be an integer, not {type(value).__name__}") from None
    if number < least or (most is not None and number > most):
        wanted = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{op}: '{name}' must be {wanted}, not {number}")
    return number


def real(op: str, name: str, value: Any) -> float:
    if type(value) is float or isinstance(value, ff.Scalar):
        # Only a kernel can read an `ff.scalar`, which changes between the replays of a graph.
        return cast(float, value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"{op}: '{name}' must be a number, not {type(value).__name__}")


def pair(op: str, name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{op}: '{name}' must be one value or a pair, not {value}")
    return value[0], value[1]


def check_matrix(
    op: str, name: str, array: ff.DeviceArray, allowed: Collection[Any], axes: str
) -> tuple[int, int]:
    """Its shape. `axes` names the two, for the message."""
    check_dtype(op, name, array, allowed)
    if array.ndim != 2:
        raise ValueError(f"{op}: '{name}' must have shape {axes}, not {array.shape}")
    return array.shape[0], array.shape[1]
