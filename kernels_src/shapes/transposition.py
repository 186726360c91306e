"""Copies that change which axis is the fastest. Shared memory keeps both reads and writes contiguous."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, tile, u16, u32

from .layouts import Axis, Shape, specialized

T = TypeVar("T")
# Runs of this many bytes use memory well, whatever order they come in.
_LONG_RUN = 128
# Squares are used if the array fills this share of them, and else boxes that follow its shape.
_LEAST_FILL = 0.7
_BOX_WORDS = 4096
_BOX_THREADS = 256
_BANKS = 32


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


class Walk(NamedTuple):
    """How the threads of a block go through a box of one array. Each field has an item for each axis."""

    extents: Shape
    # The elements that pass in this walk for each step along the axis.
    periods: Shape
    # The steps in shared memory.
    pitches: Shape
    # Which axis of the launch it is.
    block_axes: Shape


@ff.func
def locate(array: Any, count: i32, WALK: Const[Any]) -> Any:
    """A box's `count`th element: its index, held inside the array; whether it was inside; and its slot."""
    index: Any = ()
    is_inside, slot = True, 0
    extents, periods, pitches, block_axes = WALK
    for axis in ff.unroll(range(len(extents))):
        at = ff.block_id(block_axes[axis]) * extents[axis]
        if extents[axis] > 1:
            step = count // periods[axis] % extents[axis]
            slot += step * pitches[axis]
            is_inside = is_inside and at + step < array.shape[axis]
            at = min(at + step, array.shape[axis] - 1)
        index = (*index, at)
    return index, is_inside, slot


@ff.kernel(block="THREADS")
def permute_boxes(
    x: Array[T],
    out: Array[T],
    READS: Const[Any],
    WRITES: Const[Any],
    WORDS: Const[int],
    SLOTS: Const[int],
    THREADS: Const[int],
) -> None:
    """`out` is `x` with its axes in another order. Launch a block for each box of `out`."""
    staged = ff.shared(x.dtype, SLOTS)
    for first in ff.unroll(range(0, WORDS, THREADS)):
        if first + ff.thread_id() < WORDS:
            # With no branch at the edges, all of a thread's loads are in flight together.
            source, _, slot = locate(x, first + ff.thread_id(), READS)
            staged[slot] = x[source]
    ff.barrier()
    for first in ff.unroll(range(0, WORDS, THREADS)):
        target, is_inside, slot = locate(out, first + ff.thread_id(), WRITES)
        if is_inside and first + ff.thread_id() < WORDS:
            out[target] = staged[slot]


class Transposition(NamedTuple):
    kernel: ff.Kernel
    # The order in which the kernel takes the axes of each array.
    source_order: Shape
    target_order: Shape
    blocks: Shape


def plan_transposition(device: Any, axes: Sequence[Axis], word: int) -> Transposition | None:
    """For the axes of (source, target), in the target's order. None if a plain copy reads as well."""
    shape, last = tuple(axis.extent for axis in axes), len(axes) - 1
    order = tuple(sorted(range(len(axes)), key=lambda axis: -abs(axes[axis].strides[0]) or -math.inf))
    is_long = order[-1] == last and shape[last] * word >= _LONG_RUN
    if is_long or not axes[last].strides[0] or order == tuple(range(len(axes))):
        return None
    return _squares(device, shape, order[-1], word) or _boxes(device, shape, order, word)


def _squares(device: Any, shape: Shape, inner: int, word: int) -> Transposition | None:
    last, is_cpu = len(shape) - 1, device.target and device.target.cpu
    is_roomy = device.kind == "gpu" and device.limits.max_shared_bytes >= 65 * 64 * max(word, 4)
    for size, threads in ((64, 256), (32, 128)) if is_roomy else ((32, 128),):
        down, across = -(-shape[last] // size), -(-shape[inner] // size)
        if inner != last and shape[last] * shape[inner] >= _LEAST_FILL * down * across * size**2:
            batch = [axis for axis in range(last) if axis != inner]
            threads = 1 if is_cpu else threads
            kernel = specialized(transpose_tiles, SIZE=size, THREADS=threads, BATCH_AXES=len(batch))
            blocks = (*(shape[axis] for axis in batch), down, across)
            return Transposition(kernel, (*batch, last, inner), (*batch, inner, last), blocks)
    return None


def _boxes(device: Any, shape: Shape, order: Shape, word: int) -> Transposition | None:
    if device.target and device.target.cpu:
        # A CPU's cache holds the few streams that short axes make.
        return None
    # Half of shared memory leaves room for the padding. WGSL holds a narrow element in a whole word there.
    box = _box(shape, order, min(_BOX_WORDS, device.limits.max_shared_bytes // max(word, 4) // 2))
    blocks = tuple(-(-extent // side) for extent, side in zip(shape, box, strict=True))
    return Transposition(_for_box(box, order), order, tuple(range(len(shape))), blocks)


def _box(shape: Shape, order: Shape, most: int) -> Shape:
    """Extents that give long runs in both orders: whichever has the shorter runs grows next."""
    box = [1] * len(shape)

    def run_and_next(fastest_first: Sequence[int]) -> tuple[int, int]:
        run = 1
        for axis in fastest_first:
            run *= box[axis]
            if box[axis] < shape[axis]:
                return run, axis
        return run, -1

    while True:
        _, axis = min(run_and_next(order[::-1]), run_and_next(range(len(shape))[::-1]))
        grown = min(2 * box[axis], shape[axis])
        if axis < 0 or math.prod(box) // box[axis] * grown > most:
            break
        box[axis] = grown
    counts = [-(-extent // side) for extent, side in zip(shape, box, strict=True)]
    # Along an axis of few boxes, a last one that is nearly empty would waste much of the launch.
    return tuple(
        -(-n // count) if count < 4 else side for n, count, side in zip(shape, counts, box, strict=True)
    )


def _for_box(box: Shape, order: Shape) -> ff.Kernel:
    pitches, slots = [0] * len(box), 1
    for axis in reversed(order):
        # Odd pitches spread the other order's neighbours over the banks.
        pitches[axis] = slots | 1 if slots >= _BANKS and box[axis] > 1 else slots
        slots = pitches[axis] * box[axis]

    def walk(axes: Shape) -> tuple[Shape, ...]:
        extents = tuple(box[axis] for axis in axes)
        periods = tuple(math.prod(extents[each + 1 :]) for each in range(len(axes)))
        return tuple(Walk(extents, periods, tuple(pitches[axis] for axis in axes), axes))

    reads, writes = walk(order), walk(tuple(range(len(box))))
    return specialized(
        permute_boxes, READS=reads, WRITES=writes, WORDS=math.prod(box), SLOTS=slots, THREADS=_BOX_THREADS
    )


transpose_u32 = transpose_tiles.specialize(T=u32, SIZE=32, THREADS=128, BATCH_AXES=0)
transpose_u16 = transpose_tiles.specialize(T=u16, SIZE=32, THREADS=128, BATCH_AXES=0)
# Three planes into pixels of three words.
interleave_3_u32 = _for_box((512, 3), (1, 0)).specialize(T=u32)
