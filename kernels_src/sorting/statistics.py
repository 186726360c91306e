"""Statistics that are read off sorted rows: quantiles and the mode."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, u32

from ..arguments import FLOATS
from ..reductions.calls import MEAN, axes_of, computed, reduced_shape
from ..reductions.extremes import argmax
from .keys import Order, bits_of, load_key, order_of, take, words_in
from .marks import starts_run
from .rows import check_ordered, rows_along
from .search import bisect
from .sort import Rows, sort_into

__all__ = ["median", "mode", "percentile", "quantile"]

T = TypeVar("T")
Float = TypeVar("Float")
Result = TypeVar("Result")
_ROUNDINGS: dict[str, Any] = {"lower": np.floor, "higher": np.ceil, "nearest": np.round}
_METHODS = ("linear", "midpoint", *_ROUNDINGS)


@ff.kernel
def pick_ranks(
    x: Array[T], ranks: Array[i32], out: Array[T], sign: u32, infinity: u32, WORDS: Const[int]
) -> None:
    """`out[k, row] = x[row, ranks[k]]` on the bits of sorted rows, or NaN if the row has one."""
    k, row = ff.global_id(0), ff.global_id(1)
    last = x.shape[1] // WORDS - 1
    highest, _ = load_key(x, row, last, Order(sign, infinity, u32(0)), WORDS)
    col = last if highest > sign + infinity else ranks[k]
    for word in ff.unroll(range(WORDS)):
        out[k, WORDS * row + word] = x[row, WORDS * col + word]


@ff.kernel
def interpolate_ranks(ends: Array[T], weights: Array[Float], out: Array[Result]) -> None:
    """`out[k]` lies `weights[k]` of the way from `ends[2 * k]` to `ends[2 * k + 1]`."""
    k, row = ff.global_id(0), ff.global_id(1)
    weight: Any = weights[k]
    low, high = type(weight)(ends[2 * k, row]), type(weight)(ends[2 * k + 1, row])
    # Unlike `low + weight * (high - low)`, this can't overflow, and holds at an infinity.
    out[k, row] = low if weight == 0 else ff.clamp((1 - weight) * low + weight * high, low, high)


@ff.kernel
def run_lengths(x: Array[T], out: Array[i32], sign: u32, infinity: u32, flip: u32, WORDS: Const[int]) -> None:
    """On the bits of sorted rows: the length of the run of equal keys that starts at each element, or 0."""
    row, col, order = ff.global_id(0), ff.global_id(1), Order(sign, infinity, flip)
    length = i32(starts_run(x, row, col, order, WORDS))
    if length == 1 and col + 1 < out.shape[1] and not starts_run(x, row, col + 1, order, WORDS):
        length = bisect(x, row, col + 2, load_key(x, row, col, order, WORDS), True, order, WORDS) - col
    out[row, col] = length


pick_ranks_u32 = pick_ranks.specialize(T=u32, WORDS=1)
interpolate_ranks_f32 = interpolate_ranks.specialize(T=f32, Float=f32, Result=f32)
run_lengths_u32 = run_lengths.specialize(T=u32, WORDS=1)


def quantile(
    x: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False, out: Any = None
) -> Any:
    """The quantiles `q`, from 0 to 1, over some axes or all. The axes of `q` come first in the result."""
    return _quantile("quantile", x, _fractions("quantile", q, 1), axis, method, keepdims, out)


def percentile(
    x: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False, out: Any = None
) -> Any:
    """`quantile`, with `q` from 0 to 100."""
    return _quantile("percentile", x, _fractions("percentile", q, 100), axis, method, keepdims, out)


def median(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None) -> Any:
    """The middle element over some axes or all, or the mean of the middle two."""
    return _quantile("median", x, np.array(0.5), axis, "linear", keepdims, out)


def _fractions(op: str, q: Any, whole: int) -> NDArray[np.float64]:
    given = np.asarray(q.detach().cpu().double() if hasattr(q, "detach") else q)
    if given.dtype.kind not in "iuf" and given.dtype not in FLOATS:
        raise TypeError(f"{op}: 'q' must be a number or an array of them, not {q!r}")
    levels = given.astype(np.float64)
    if (outside := ~((levels >= 0) & (levels <= whole))).any():
        raise ValueError(f"{op}: 'q' must be from 0 to {whole}, not {levels[outside][0]}")
    return levels / whole


def _quantile(
    op: str, x: Any, fractions: NDArray[np.float64], axis: Any, method: str, keepdims: bool, out: Any
) -> Any:
    if method not in _METHODS:
        raise ValueError(f"{op}: 'method' must be one of {', '.join(_METHODS)}, not {method!r}")
    call = ff.Operands(op, x=x, out=out)
    (x,) = call.arrays
    check_ordered(op, "x", x)
    axes = axes_of(op, axis, x.ndim)
    shape = *fractions.shape, *reduced_shape(x.shape, axes, keepdims)
    result = call.output(shape, x.dtype if method in _ROUNDINGS else MEAN[x.dtype])
    if not result.size or not x.size:
        _fill_with_nan(op, result)
        return call.finish()
    ordered, target = _sorted_rows(call, x, axes), result.reshape(fractions.size, -1)
    places = (ordered.shape[1] - 1) * fractions.reshape(-1)
    if method in _ROUNDINGS:
        _pick(ordered, _ROUNDINGS[method](places), target)
    else:
        ends = call.empty((2 * len(places), len(ordered)), x.dtype)
        _pick(ordered, np.stack([np.floor(places), np.ceil(places)], axis=1).reshape(-1), ends)
        weights = places % 1 if method == "linear" else np.ceil(places % 1) / 2
        interpolate_ranks(
            ends, ff.asarray(weights, computed(x.dtype), call.device), target, threads=target.shape
        )
    return call.finish()


def _pick(ordered: Rows, ranks: NDArray[Any], out: Rows) -> None:
    sign, infinity, _ = order_of(ordered.dtype)
    table = ff.asarray(ranks.astype(np.int32), device=out.device)
    pick_ranks(bits_of(ordered), table, bits_of(out), sign, infinity, words_in(out), threads=out.shape)


def _sorted_rows(call: ff.Operands, x: ff.DeviceArray, axes: tuple[int, ...]) -> Rows:
    rows = rows_along(x, *axes)
    sort_into(call, rows, False, ordered := call.empty(rows.shape, x.dtype), None)
    return ordered


def _fill_with_nan(op: str, result: ff.DeviceArray) -> None:
    if result.size and result.dtype not in FLOATS:
        raise ValueError(f"{op}: 'x' has no elements along the axis, and {result.dtype} has no NaN to say so")
    if result.size:
        result[...] = math.nan


def mode(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """`(value, count)` of the commonest element over some axes or all. The least wins a tie."""
    call = ff.Operands("mode", x=x)
    (x,) = call.arrays
    check_ordered("mode", "x", x)
    axes = axes_of("mode", axis, x.ndim)
    shape = reduced_shape(x.shape, axes, keepdims)
    values, counts = call.output(shape, x.dtype), call.output(shape, i32)
    if not x.size:
        _fill_with_nan("mode", values)
        counts[...] = 0
        return call.finish()
    ordered = _sorted_rows(call, x, axes)
    lengths = call.empty(ordered.shape, i32)
    run_lengths(bits_of(ordered), lengths, *order_of(x.dtype), words_in(x), threads=lengths.shape)
    longest = argmax(lengths, 1, keepdims=True)
    take(ordered, longest, values.reshape(-1, 1))
    take(lengths, longest, counts.reshape(-1, 1))
    return call.finish()
