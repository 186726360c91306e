"""Comparisons, logic, and choosing between numbers."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Loop, Ufunc, f32, i32, i64, u32, u64

from .arithmetic import bits_of_both, bits_of_either, bits_that_differ, inverted
from .promotion import (
    BOOL,
    COMPLEX,
    F32,
    F64,
    I32,
    Kinds,
    Wide,
    check_present,
    f32_kernels,
    is_complex,
    is_integer,
    loop_types,
    numpy_types,
)
from .signatures import Binary, Comparison, Ternary, Unary

__all__ = [
    "clip", "equal", "greater", "greater_equal", "less", "less_equal", "logical_and", "logical_not",
    "logical_or", "logical_xor", "not_equal", "where",
]  # fmt: skip

# An f32 that is further from 0 than any integer of an array.
_BEYOND_INTEGERS = 1e38


@ff.func
def is_less(a: Any, b: Any) -> Any:
    """Like `is_equal`, it is exact for a signed integer and an unsigned one of the same width."""
    if type(a) is type(b):
        return a < b
    if type(a) is i32 or type(a) is i64:
        return (a < 0) | (type(b)(a) < b)
    return (b >= 0) & (a < type(a)(b))


@ff.func
def is_equal(a: Any, b: Any) -> Any:
    if type(a) is u32 and type(b) is i32 or type(a) is u64 and type(b) is i64:  # noqa: RUF021
        return (b >= 0) & (a == type(a)(b))
    if type(a) is i32 and type(b) is u32 or type(a) is i64 and type(b) is u64:  # noqa: RUF021
        return (a >= 0) & (type(b)(a) == b)
    return a == b


@ff.func
def is_unequal(a: Any, b: Any) -> Any:
    return not is_equal(a, b)


@ff.func
def is_greater(a: Any, b: Any) -> Any:
    return is_less(b, a)


@ff.func
def is_at_most(a: Any, b: Any) -> Any:
    return a <= b if type(a) is type(b) else not is_less(b, a)


@ff.func
def is_at_least(a: Any, b: Any) -> Any:
    return is_at_most(b, a)


@ff.func
def chosen(condition: bool, x: Any, y: Any) -> Any:
    return x if condition else y


@ff.func
def clipped(x: Any, low: Any, high: Any) -> Any:
    raised = x if low is None else max(x, low)
    return raised if high is None else min(raised, high)


def _compared_types(kinds: Kinds, wide: Wide) -> tuple[np.dtype[Any], ...]:
    """Types in which the two compare as they do in NumPy, however wide those are."""
    common = numpy_types(kinds)[0]
    if not all(map(is_integer, kinds)):
        return (
            COMPLEX if common.kind == "c" else F32 if common == F64 and "f64" not in wide else common,
        ) * 2
    dtypes = [kind for kind in kinds if kind is not int]
    size = max([4, *(dtype.itemsize for dtype in dtypes)])
    if len(dtypes) == 2 and common.kind != "b" and (common.kind == "f" or common.itemsize > size):
        return tuple(np.dtype(f"{dtype.kind}{size}") for dtype in dtypes)
    return (common if common.itemsize == size else I32,) * 2


def _comparison_loop(function: Any, kinds: Kinds, wide: Wide) -> Loop:
    if function not in (is_equal, is_unequal) and any(map(is_complex, kinds)):
        raise TypeError("complex64 numbers have no order")
    return Loop(function, _compared_types(kinds, wide), BOOL)


def _comparison(name: str, function: Any, doc: str) -> tuple[Comparison, ff.Kernel]:
    op = Ufunc(name, "a b", functools.partial(_comparison_loop, function), doc)

    def compare(a: Any, b: Any, /, *, out: Any = None) -> Any:
        try:
            return op(a, b, out=out)
        except OverflowError:
            # An integer that the array's type can't hold is above, or below, all of its elements.
            if not isinstance(a, numbers.Integral) and not isinstance(b, numbers.Integral):
                raise
        beyond = [
            math.copysign(_BEYOND_INTEGERS, x) if isinstance(x, numbers.Integral) else x for x in (a, b)
        ]
        return op(*beyond, out=out)

    compare.__name__ = compare.__qualname__ = name
    compare.__doc__ = doc
    return compare, op.kernel(f32, f32)


def _logical(name: str, operands: str, function: Any, doc: str) -> Ufunc:
    def choose(kinds: Kinds, wide: Wide) -> Loop:
        check_present(kinds)
        return Loop(function, (BOOL,) * len(kinds), BOOL)

    return Ufunc(name, operands, choose, f"{doc}, where all but 0 is true.")


def _where_loop(kinds: Kinds, wide: Wide) -> Loop:
    check_present(kinds)
    common = loop_types(kinds[1:], wide)[0]
    return Loop(chosen, (BOOL, common, common), common)


def _clip_loop(kinds: Kinds, wide: Wide) -> Loop:
    if any(map(is_complex, kinds)):
        raise TypeError("complex64 numbers have no order")
    common = loop_types((kinds[0], *(kind for kind in kinds[1:] if kind is not None)), wide)[0]
    if common.kind not in "iu":
        return Loop(clipped, (common,) * 3, common)
    # A bound that lies beyond the type changes nothing.
    limits = np.iinfo(common)
    adjust = {1: functools.partial(max, limits.min), 2: functools.partial(min, limits.max)}
    return Loop(clipped, (common,) * 3, common, adjust=adjust)


equal, equal_f32 = _comparison("equal", is_equal, "a == b")
not_equal, not_equal_f32 = _comparison("not_equal", is_unequal, "a != b")
less, less_f32 = _comparison("less", is_less, "a < b")
less_equal, less_equal_f32 = _comparison("less_equal", is_at_most, "a <= b")
greater, greater_f32 = _comparison("greater", is_greater, "a > b")
greater_equal, greater_equal_f32 = _comparison("greater_equal", is_at_least, "a >= b")
logical_and: Binary = _logical("logical_and", "a b", bits_of_both, "a and b")
logical_or: Binary = _logical("logical_or", "a b", bits_of_either, "a or b")
logical_xor: Binary = _logical("logical_xor", "a b", bits_that_differ, "a or b but not both")
logical_not: Unary = _logical("logical_not", "x", inverted, "not x")
where: Ternary = Ufunc(
    "where", "condition x y", _where_loop, "x where the condition is not 0, and y elsewhere."
)
_clip = Ufunc("clip", "x low high", _clip_loop, "min(max(x, low), high)")


def clip(x: Any, min: Any = None, max: Any = None, *, out: Any = None) -> Any:
    """`minimum(maximum(x, min), max)`. None is no bound."""
    return _clip(x, min, max, out=out)


where_f32, clip_f32 = where.kernel(bool, f32, f32), _clip.kernel(f32, float, float)
globals().update(f32_kernels(globals()))
