"""Checks of the arguments that the shape and indexing ops share."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fourfold import lang as ff

from ..arguments import integer

# Far past any extent, so that an array's own limit is what refuses a large number.
ANY = 2**63


def required(op: str, name: str, array: ff.DeviceArray | None) -> ff.DeviceArray:
    if array is None:
        raise TypeError(f"{op}: '{name}' must be an array, not None")
    return array


def axis_of(op: str, axis: Any, rank: int, name: str = "axis") -> int:
    if type(axis) is int and 0 <= axis < rank:
        return axis
    if not rank:
        raise ValueError(f"{op}: the array must have at least one axis")
    return integer(op, name, axis, -rank, rank - 1) % rank


def integers(op: str, name: str, given: Any, least: int = -ANY) -> tuple[int, ...]:
    """One integer or a sequence of them."""
    is_sequence = isinstance(given, Iterable) and getattr(given, "ndim", None) != 0
    return tuple(integer(op, name, each, least) for each in (given if is_sequence else (given,)))


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number | np.generic) and not isinstance(value, str | bytes)


def element(op: str, name: str, value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A number, or an array with no axes, as one element. An integer that doesn't fit is refused."""
    # NumPy would wrap one of its own integers.
    number = value.item() if getattr(value, "shape", None) == () else value
    if not is_number(number):
        raise TypeError(f"{op}: '{name}' must be a number, not {type(value).__name__}")
    try:
        with np.errstate(over="ignore"):
            return np.array([number], dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise type(error)(f"{op}: '{name}' is {number}, which {dtype} can't hold") from None
