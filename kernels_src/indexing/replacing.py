"""Replacing the part of an array that a mask or a slice marks."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, Const, u32

from ..arguments import check_array, check_dtype, integer
from ..shapes.checks import axis_of, element, required
from ..shapes.copying import copy_into
from ..shapes.layouts import (
    WORDS,
    Axis,
    Spec,
    axes_of,
    merged,
    part,
    position,
    slices,
    specialized,
    view_of,
    widest_word,
    with_extent,
)

__all__ = ["masked_fill", "slice_assign"]

T = TypeVar("T")
_BOOL = (np.dtype(bool),)


@ff.kernel
def fill_masked(x: Array[T], mask: Array[bool], out: Array[T], even: T, odd: T, RANK: Const[int]) -> None:
    """Two words take turns along the last axis, so that they can be the halves of an 8-byte element."""
    place = position(RANK)
    word = x[place]
    out[place] = (odd if place[-1] % 2 else even) if mask[place] else word


masked_fill_u32 = fill_masked.specialize(T=u32, RANK=1)


def masked_fill(x: Any, mask: Any, value: Any, *, out: Any = None) -> Any:
    """`value` where `mask`, which broadcasts to the shape of `x`, is true, and `x` elsewhere."""
    call = ff.Operands("masked_fill", x=x, mask=mask, out=out)
    x, mask = required("masked_fill", "x", call.arrays[0]), call.arrays[1]
    check_dtype("masked_fill", "mask", mask, _BOOL)
    try:
        mask = ff.broadcast_to(mask, x.shape)
    except ValueError:
        raise ValueError(f"masked_fill: 'mask' of shape {mask.shape} must broadcast to {x.shape}") from None
    bits = element("masked_fill", "value", value, x.dtype).tobytes()
    arrays = x, mask, call.output(x.shape, x.dtype, in_place=True)
    if x.size:
        kernel, launches = _plan(*map(ff.views.spec_of, arrays))
        even, odd = np.frombuffer(bits * 2, launches[0][0].dtype, 2).tolist()
        for views in launches:
            kernel(*map(ff.views.through, arrays, views), even, odd, threads=views[0].shape)
    return call.finish()


@functools.lru_cache(maxsize=1024)
def _plan(x: Spec, mask: Spec, out: Spec) -> tuple[ff.Kernel, list[list[Spec]]]:
    word = min(x.dtype.itemsize, widest_word(x))
    halves = Axis(x.dtype.itemsize // word, (word, 0, word))
    axes, shifts = slices(merged([*axes_of(x.shape, x, mask, out), halves]) or [halves])
    typed = list(enumerate(((x, WORDS[word]), (mask, mask.dtype), (out, WORDS[word]))))
    launches = [[view_of(spec, dtype, axes, k, shift[k]) for k, (spec, dtype) in typed] for shift in shifts]
    return specialized(fill_masked, RANK=len(axes)), launches


def slice_assign(dst: Any, src: Any, axis: int, start: int, *, out: Any = None) -> Any:
    """A copy of `dst`, with `src` in its place along `axis`, from `start` on."""
    call, out_is_dst = ff.Operands("slice_assign", dst=dst, src=src, out=out), out is dst
    dst, src = (
        required("slice_assign", "dst", call.arrays[0]),
        required("slice_assign", "src", call.arrays[1]),
    )
    axis, start = axis_of("slice_assign", axis, dst.ndim), integer("slice_assign", "start", start, 0)
    if src.ndim != dst.ndim:
        raise ValueError(f"slice_assign: 'src' must have as many axes as 'dst', {dst.ndim}, not {src.ndim}")
    check_array("slice_assign", "src", src, dst.dtype, with_extent(dst.shape, axis, src.shape[axis]))
    stop, extent = start + src.shape[axis], dst.shape[axis]
    if stop > extent:
        raise ValueError(f"slice_assign: 'src' would fill {start} to {stop} of an axis of {extent}")
    in_place = out_is_dst and not ff.views.overlaps(dst, src)
    result = call.output(dst.shape, dst.dtype, in_place)
    if not (in_place and ff.views.overlaps(result, dst)):
        for kept in (0, start), (stop, extent):
            copy_into(part(result, axis, *kept), part(dst, axis, *kept))
    copy_into(part(result, axis, start, stop), src)
    return call.finish()
