"""What is done to each point before its distances are taken."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import f32, f64, i64, u64

from ..reductions.calls import computed
from ..reductions.extremes import is_true
from ..reductions.moments import difference, standardisers
from ..reductions.totals import add


@ff.func
def as_float(x: Any) -> Any:
    return f64(x) if type(x) is f64 or type(x) is i64 or type(x) is u64 else f32(x)


@ff.elementwise
def scaled(x: Any, scale: Any) -> Any:
    """`x * scale`, as a float."""
    return as_float(x) * scale


@ff.elementwise
def standardised(x: Any, origin: Any, mean: Any, scale: Any) -> Any:
    """`(x - origin - mean) * scale`."""
    return (difference(x, origin) - mean) * scale


@ff.elementwise
def indicator(x: Any) -> Any:
    """0 for zero, and 1 for anything else."""
    return type(as_float(x))(is_true(x))


@ff.func
def square(x: Any) -> Any:
    return as_float(x) * as_float(x)


@ff.func
def inverse_rms(total: Any, count: int) -> Any:
    return ff.rsqrt(total / count) if ff.isfinite(total) and total > 0.0 else math.nan


SQUARES = ff.reduction(add, map=square, identity=0, commutative=True, name="sum_of_squares")
INVERSE_RMS = ff.reduction(
    add, map=square, finish=inverse_rms, identity=0, commutative=True, name="inverse_rms"
)


def prepared(call: ff.Operands, x: ff.DeviceArray, metric: str) -> Any:
    """The points as the kernels take them for a metric."""
    dtype = computed(x.dtype)
    if metric == "jaccard":
        return indicator(x, out=call.empty(x.shape, dtype))
    if metric == "correlation":
        return standardised(x, *standardisers(call, x, (1,)), out=call.empty(x.shape, dtype))
    if metric == "cosine":
        scale = INVERSE_RMS(x, axis=1, keepdims=True, out=call.empty((len(x), 1), dtype))
        return scaled(x, scale, out=call.empty(x.shape, dtype))
    # As floats, large integers that differ could be equal.
    if x.dtype == dtype.dtype or (metric == "hamming" and x.dtype.itemsize >= 4):
        return x
    return scaled(x, 1.0, out=call.empty(x.shape, dtype))
