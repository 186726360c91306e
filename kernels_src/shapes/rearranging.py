"""Copies of one array with its elements in other places."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fourfold import lang as ff

from .checks import axis_of, element, integers, required
from .copying import copy_into, fill
from .layouts import part

__all__ = ["ascontiguousarray", "pad", "roll", "tile", "transpose"]


def ascontiguousarray(x: Any, *, out: Any = None) -> Any:
    """`x` in row-major order, with at least one axis. Unless `out` is given, that may be `x` itself."""
    if out is None and _is_contiguous(x):
        return x if x.ndim else x.reshape(1)
    call = ff.Operands("ascontiguousarray", x=x, out=out)
    x = required("ascontiguousarray", "x", call.arrays[0])
    x = x if x.ndim else x.reshape(1)
    copy_into(call.output(x.shape, x.dtype), x)
    return call.finish()


def _is_contiguous(x: Any) -> bool:
    if isinstance(x, ff.DeviceArray):
        return ff.views.spec_of(x).contiguous
    return (
        x.flags.c_contiguous
        if isinstance(x, np.ndarray)
        else hasattr(x, "is_contiguous") and x.is_contiguous()
    )


def transpose(x: Any, axes: Sequence[int] | None = None, *, out: Any = None) -> Any:
    """A contiguous array whose ith axis is axis `axes[i]` of `x`. By default the axes are reversed."""
    call = ff.Operands("transpose", x=x, out=out)
    x = required("transpose", "x", call.arrays[0])
    source = x.T if axes is None else x.transpose(_permutation(axes, x.ndim))
    copy_into(call.output(source.shape, x.dtype), source)
    return call.finish()


def _permutation(axes: Any, rank: int) -> tuple[int, ...]:
    if not isinstance(axes, Iterable):
        raise TypeError(f"transpose: 'axes' must be a sequence of integers, not {type(axes).__name__}")
    order = tuple(axis_of("transpose", axis, rank, "axes") for axis in axes)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"transpose: 'axes' must name each of {rank} axes once, not {order}")
    return order


def tile(x: Any, reps: int | Sequence[int], *, out: Any = None) -> Any:
    """Copies of `x` side by side, `reps[k]` along axis k. The shorter of the two gains leading ones."""
    call = ff.Operands("tile", x=x, out=out)
    x, counts = required("tile", "x", call.arrays[0]), integers("tile", "reps", reps, 0)
    pairs = [*itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1)][::-1]
    result = call.output(tuple(map(math.prod, pairs)), x.dtype)
    if result.size:
        spread = x.reshape([each for _, extent in pairs for each in (1, extent)])
        shape = tuple(itertools.chain.from_iterable(pairs))
        copy_into(result.reshape(shape), ff.broadcast_to(spread, shape))
    return call.finish()


def roll(
    x: Any, shift: int | Sequence[int], axis: int | Sequence[int] | None = None, *, out: Any = None
) -> Any:
    """Elements move `shift` places along `axis`, and those that leave come in at the other end."""
    call = ff.Operands("roll", x=x, out=out)
    x, shifts = required("roll", "x", call.arrays[0]), integers("roll", "shift", shift)
    source = x.reshape(-1) if axis is None else x
    axes = [
        axis_of("roll", each, source.ndim) for each in integers("roll", "axis", 0 if axis is None else axis)
    ]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: 'shift' has {len(shifts)} items, but 'axis' has {len(axes)}")
    totals = [0] * source.ndim
    for each, amount in zip(axes * len(shifts) if len(axes) == 1 else axes, itertools.cycle(shifts)):
        totals[each] += amount
    blocks = [(call.output(x.shape, x.dtype).reshape(source.shape), source)]
    for each, (extent, total) in enumerate(zip(source.shape, totals, strict=True)):
        if x.size and (by := total % extent):
            moves = ((by, extent), (0, extent - by)), ((0, by), (extent - by, extent))
            blocks = [(part(a, each, *to), part(b, each, *start)) for a, b in blocks for to, start in moves]
    for target, block in blocks:
        copy_into(target, block)
    return call.finish()


def pad(x: Any, widths: Sequence[int], value: Any = 0, *, out: Any = None) -> Any:
    """`value` around `x`. `widths` has (before, after) for the last axis, then the one before, and so on."""
    call = ff.Operands("pad", x=x, out=out)
    x, widths = required("pad", "x", call.arrays[0]), integers("pad", "widths", widths)
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ValueError(f"pad: 'widths' must hold a pair for each of at most {x.ndim} axes, not {widths}")
    border = element("pad", "value", value, x.dtype)
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + [*zip(widths[-2::-2], widths[::-2], strict=True)]
    for axis, (before, after) in enumerate(pairs):
        start, stop = max(0, -before), x.shape[axis] + min(0, after)
        if start > stop:
            raise ValueError(
                f"pad: the widths {before} and {after} cut more than axis {axis} has, {x.shape[axis]}"
            )
        x, pairs[axis] = part(x, axis, start, stop), (max(0, before), max(0, after))
    inner = call.output(
        tuple(extent + sum(pair) for extent, pair in zip(x.shape, pairs, strict=True)), x.dtype
    )
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            stop = before + x.shape[axis]
            fill(part(inner, axis, 0, before), border)
            fill(part(inner, axis, stop, stop + after), border)
            inner = part(inner, axis, before, stop)
    copy_into(inner, x)
    return call.finish()
