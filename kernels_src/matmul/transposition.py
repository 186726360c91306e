"""Permuting an array's axes into a new array, with reads and writes that are both contiguous."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, tile, u16, u32

from ..arguments import integer
from .plans import Shape, specialized
from .tilings import count

__all__ = ["transpose"]

T = TypeVar("T")
# Unsigned words keep every bit of a NaN.
_WORDS: dict[int, Any] = {1: ff.u8, 2: ff.u16, 4: ff.u32, 8: ff.u64}
_MAX_AXES = 8
# Along a shorter axis, most of a tile would be empty.
_LEAST_EXTENT = 8


@ff.kernel(block="THREADS")
def transpose_tiles(
    x: Array[T], out: Array[T], SIZE: Const[int], THREADS: Const[int], BATCH_AXES: Const[int]
) -> None:
    """out[..., j, i] = x[..., i, j]. Launch a block for each tile: (..., down, across) of `x`."""
    batch: Any = ()
    for axis in ff.unroll(range(BATCH_AXES)):
        batch = (*batch, ff.block_id(axis))
    row, col = ff.block_id(BATCH_AXES) * SIZE, ff.block_id(BATCH_AXES + 1) * SIZE
    values = tile.load(x, (*batch, row, col), (SIZE, SIZE))
    # The odd pitch puts a column's elements in different banks.
    staged = ff.shared(type(values), (SIZE, SIZE + 1))
    tile.store(staged, (0, 0), values)
    tile.store(out, (*batch, col, row), tile.gather(staged, (tile.cols(SIZE), tile.rows(SIZE))))


transpose_u32 = transpose_tiles.specialize(T=u32, SIZE=32, THREADS=128, BATCH_AXES=0)
transpose_u16 = transpose_tiles.specialize(T=u16, SIZE=32, THREADS=128, BATCH_AXES=0)


class _Plan(NamedTuple):
    kernel: ff.Kernel
    # A shape with the fewest axes, in the result's order, and how each side's are ordered for the kernel.
    shape: Shape
    source_order: Shape
    target_order: Shape
    blocks: Shape


def transpose(x: Any, axes: Sequence[int] | None = None, *, out: Any = None) -> Any:
    """A contiguous array whose ith axis is axis `axes[i]` of `x`. By default the axes are reversed."""
    call = ff.Operands("transpose", x=x, out=out)
    (x,) = call.arrays
    if x is None:
        raise TypeError("transpose: 'x' must be an array, not None")
    source = x.T if axes is None else x.transpose(_permutation(axes, x.ndim))
    result, size = call.output(source.shape, x.dtype), x.dtype.itemsize
    if (plan := _plan(call.device, size, source.shape, source.strides)) is None:
        result[...] = source
    else:
        source, target = (each.view(_WORDS[size]).reshape(plan.shape) for each in (source, result))
        plan.kernel(
            source.transpose(plan.source_order), target.transpose(plan.target_order), blocks=plan.blocks
        )
    return call.finish()


def _permutation(axes: Any, rank: int) -> Shape:
    if not isinstance(axes, Iterable):
        raise TypeError(f"transpose: 'axes' must be a sequence of integers, not {type(axes).__name__}")
    order = tuple(integer("transpose", "axes", axis, -rank, rank - 1) % rank for axis in axes)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"transpose: 'axes' must name each of {rank} axes once, not {order}")
    return order


@functools.lru_cache(maxsize=1024)
def _plan(device: Any, itemsize: int, extents: Shape, strides: Shape) -> _Plan | None:
    """None where an element-by-element copy is as good, or is all that the device can do."""
    axes: list[tuple[int, int]] = []
    for extent, stride in zip(extents, strides, strict=True):
        if extent > 1:
            merges = axes and axes[-1][1] == stride * extent
            axes.append((extent * (axes.pop()[0] if merges else 1), stride))
    lacks_type = itemsize == 8 and "u64" not in device.limits.wide_types
    if not math.prod(extents) or not 2 <= len(axes) <= _MAX_AXES or lacks_type:
        return None
    shape, last = tuple(extent for extent, _ in axes), len(axes) - 1
    inner = min(range(len(axes)), key=lambda axis: abs(axes[axis][1]) or math.inf)
    if inner == last or min(shape[inner], shape[last]) < _LEAST_EXTENT:
        return None
    is_roomy = device.kind == "gpu" and device.limits.max_shared_bytes >= 65 * 64 * max(itemsize, 4)
    size, threads = (64, 256) if is_roomy and min(shape[inner], shape[last]) > 32 else (32, 128)
    threads = 1 if device.target and device.target.cpu else threads
    batch = [axis for axis in range(last) if axis != inner]
    return _Plan(
        specialized(transpose_tiles, SIZE=size, THREADS=threads, BATCH_AXES=len(batch)),
        shape,
        (*batch, last, inner),
        (*batch, inner, last),
        (*(shape[axis] for axis in batch), count(shape[last], size), count(shape[inner], size)),
    )
