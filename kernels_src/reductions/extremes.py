"""The greatest and least elements, where they are, and whether any or all are true."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import f32, i32, u32

from .calls import BOOL, one_axis, reduce_real

__all__ = ["all", "any", "argmax", "argmin", "max", "min"]

T = TypeVar("T")


@ff.func
def element(x: T) -> T:
    return x


@ff.func
def greater(a: Any, b: Any) -> Any:
    return a | b if type(a) is bool else ff.max(a, b)


@ff.func
def lesser(a: Any, b: Any) -> Any:
    return a & b if type(a) is bool else ff.min(a, b)


@ff.func
def is_true(x: Any) -> Any:
    # By its bits, as a device may flush subnormals, or assume that there is no NaN.
    return ff.bitcast(x, u32) << 1 != 0 if type(x) is f32 else x != 0


@ff.func
def with_index(index: int, x: Any) -> Any:
    return i32(x) if type(x) is bool else x, index


@ff.func
def is_nan(x: Any) -> bool:
    return ff.isnan(x) if type(x) is f32 or type(x) is ff.f64 else False


@ff.func
def _first_of(best: Any, a: Any, b: Any) -> Any:
    """`max` and `min` see to NaN in one instruction on CUDA, which saves a test of `b`."""
    return best, b[1] if (best != a[0]) & (not is_nan(a[0])) else a[1]


@ff.func
def first_greatest(a: Any, b: Any) -> Any:
    return _first_of(ff.max(a[0], b[0]), a, b)


@ff.func
def first_least(a: Any, b: Any) -> Any:
    return _first_of(ff.min(a[0], b[0]), a, b)


@ff.func
def index_of(best: Any) -> Any:
    return best[1]


MAX = ff.reduction(greater, map=element, commutative=True, name="max")
MIN = ff.reduction(lesser, map=element, commutative=True, name="min")
ANY = ff.reduction(greater, map=is_true, identity=False, commutative=True, name="any")
ALL = ff.reduction(lesser, map=is_true, identity=True, commutative=True, name="all")
ARGMAX = ff.reduction(first_greatest, map=with_index, finish=index_of, indexed=True, name="argmax")
ARGMIN = ff.reduction(first_least, map=with_index, finish=index_of, indexed=True, name="argmin")


def max(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The greatest element over some axes, or all. It is NaN if any is."""
    return reduce_real(MAX, x, axis, keepdims, out)


def min(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The least element over some axes, or all. It is NaN if any is."""
    return reduce_real(MIN, x, axis, keepdims, out)


def any(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """Whether any element is not zero, over some axes or all."""
    return reduce_real(ANY, x, axis, keepdims, out, BOOL)


def all(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """Whether no element is zero, over some axes or all."""
    return reduce_real(ALL, x, axis, keepdims, out, BOOL)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The index of the first NaN, or else of the first greatest element. With no axis, it is a flat index."""
    return reduce_real(ARGMAX, x, axis if axis is None else one_axis("argmax", axis), keepdims, out, i32)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The index of the first NaN, or else of the first least element. With no axis, it is a flat index."""
    return reduce_real(ARGMIN, x, axis if axis is None else one_axis("argmin", axis), keepdims, out, i32)
