"""A scatter that combines the values which meet, with atomics."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, f64, i32

from ..arguments import FLOATS, check_dtype
from ..elementwise.casts import astype
from ..shapes.layouts import WORDS, moved, position, specialized
from .addressing import addressing, entry
from .indices import INTEGERS, Index, refuse_empty_axis, resolved
from .scattering import output_like_x, repeated, scatter_operands

__all__ = ["scatter_reduce"]

T = TypeVar("T")
Total = TypeVar("Total")
_REDUCTIONS = {
    "sum": "sum",
    "prod": "prod",
    "mean": "mean",
    "max": "max",
    "min": "min",
    "amax": "max",
    "amin": "min",
}
_NUMBERS = dict.fromkeys([*FLOATS, *INTEGERS])


@ff.func
def multiply_into(words: Any, target: Any, factor: Any) -> None:
    """`words` holds the product's bits, as only integers can be compared and exchanged."""
    seen = ff.atomic_or(words, target, 0)
    while True:
        if type(factor) is f32 or type(factor) is f64:
            product = ff.bitcast(ff.bitcast(seen, type(factor)) * factor, words.dtype)
        else:
            product = seen * words.dtype(factor)
        found = ff.atomic_compare_exchange(words, target, seen, product)
        if found == seen:
            break
        seen = found


@ff.kernel
def scatter_atomically(
    source: Array[T],
    index: Array[Index],
    totals: Array[Total],
    HOW: Const[str],
    RANK: Const[int],
    AXIS: Const[int],
    SELECTS: Const[bool],
) -> None:
    """Launch a thread for each element of `source`."""
    place = position(RANK)
    value = source[place]
    at, is_valid = resolved(entry(index, place, AXIS, SELECTS), totals.shape[AXIS], False)
    target = moved(place, AXIS, at)
    if is_valid:
        if HOW == "sum":
            ff.atomic_add(totals, target, totals.dtype(value))
        elif HOW == "max":
            ff.atomic_max(totals, target, value)
        elif HOW == "min":
            ff.atomic_min(totals, target, value)
        elif HOW == "prod":
            multiply_into(totals, target, value)
        else:
            ff.atomic_exchange(totals, target, value)


scatter_add_f32 = scatter_atomically.specialize(
    T=f32, Index=i32, Total=f32, HOW="sum", RANK=1, AXIS=0, SELECTS=True
)


@ff.elementwise
def _mean(total: Any, count: Any, own: i32) -> Any:
    terms = type(total)(max(1, count + own))
    if type(total) is f32 or type(total) is f64:
        return total if terms == 1 else total / terms
    else:
        return total // terms


scatter_mean_f32 = _mean.kernel(f32, i32, 1)


def scatter_reduce(
    x: Any, axis: int, index: Any, src: Any, reduce: str, include_self: bool = True, *, out: Any = None
) -> Any:
    """As `scatter`, but the values that meet give their "sum", "prod", "mean", "max" or "min"."""
    op = "scatter_reduce"
    if (how := _REDUCTIONS.get(reduce) if isinstance(reduce, str) else None) is None:
        raise ValueError(f"{op}: 'reduce' must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
    call, axis, index, source = scatter_operands(op, x, axis, index, src, out)
    if not (is_bool := source.dtype == bool and how != "mean"):
        check_dtype(op, "x", source, _NUMBERS)
    refuse_empty_axis(op, call.arrays[0].shape[axis], index)
    result = output_like_x(call, out is x)
    if is_bool:
        result, source, how = (
            result.view(ff.u8),
            source.view(ff.u8),
            "max" if how in ("sum", "max") else "min",
        )
    if index.size:
        _reduce(result, axis, index, source, how, bool(include_self))
    return call.finish()


def _reduce(
    result: ff.DeviceArray,
    axis: int,
    index: ff.DeviceArray,
    source: ff.DeviceArray,
    how: str,
    include_self: bool,
) -> None:
    totals, is_float = result, result.dtype in FLOATS
    if result.dtype.itemsize < 4:
        # Storage types have no atomics, and this way a sum is rounded only once.
        totals = astype(result, f32 if is_float else i32)

    def scatter(target: ff.DeviceArray, values: Any, how: str) -> None:
        if not isinstance(values, ff.DeviceArray):
            values = repeated("scatter_reduce", "src", values, target, index.shape)
        spec_of, through, kernel = (
            ff.views.spec_of,
            ff.views.through,
            specialized(scatter_atomically, HOW=how),
        )
        specs = spec_of(target), spec_of(values), spec_of(index)
        plan = addressing("scatter_reduce", kernel, *specs, axis, index.ndim == 1, False)
        arrays = through(values, plan.walked), through(index, plan.entries), through(target, plan.indexed)
        plan.kernel(*arrays, threads=plan.threads)

    if not include_self:
        low, high = (
            (-math.inf, math.inf) if is_float else (np.iinfo(totals.dtype).min, np.iinfo(totals.dtype).max)
        )
        scatter(totals, {"prod": 1, "max": low, "min": high}.get(how, 0), "set")
    # Unsigned integers wrap, as NumPy's signed ones do.
    as_words = how == "prod" or (how in ("sum", "mean") and not is_float)
    scatter(
        totals.view(WORDS[totals.dtype.itemsize]) if as_words else totals, source, how.replace("mean", "sum")
    )
    if how == "mean":
        scatter(counts := ff.zeros(result.shape, i32, result.device), 1, "sum")
        _mean(totals, counts, int(include_self), out=result)
    elif totals is not result:
        astype(totals, result.dtype, out=result)
