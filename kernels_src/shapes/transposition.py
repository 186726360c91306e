"""Copies that change which axis is the fastest. Shared memory keeps both reads and writes contiguous."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, tile, u16, u32

from .layouts import Axis, Shape, specialized

T = TypeVar("T")
# Runs of this many bytes use memory well, whatever order they come in.
LONG_RUN = 128
# Squares are used if the array fills this share of them, and else boxes that follow its shape.
_LEAST_FILL = 0.7
_BOX_WORDS = 4096
_BOX_THREADS = 256, 224, 192, 160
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


@ff.func
def locate(origin: Any, FIRST: Const[int], BOX: Const[Any], PITCHES: Const[Any], ORDER: Const[Any]) -> Any:
    """The index and the shared slot of a thread's element, where the block walks a box's axes in `ORDER`."""
    index: Any = ()
    slot, period = 0, 1
    for k in ff.unroll(range(len(ORDER) - 1, -1, -1)):
        axis = ORDER[k]
        # In this form, most of the arithmetic is the same for each of a thread's elements.
        step = (FIRST // period % BOX[axis] + (FIRST % period + ff.thread_id()) // period) % BOX[axis]
        index = (origin[axis] + step, *index)
        slot += step * PITCHES[axis]
        period *= BOX[axis]
    return index, slot


@ff.kernel(block="THREADS")
def permute_boxes(
    x: Array[T],
    out: Array[T],
    ORDER: Const[Any],
    BOX: Const[Any],
    RAGGED: Const[Any],
    PITCHES: Const[Any],
    WORDS: Const[int],
    THREADS: Const[int],
) -> None:
    """Axis k of `x` is axis `ORDER[k]` of `out`. Launch a block for each box. `out` holds at least one.

    `BOX` need not divide the `RAGGED` axes. A last box moves back inside, and leaves out what it then shares.
    """
    staged = ff.shared(x.dtype, PITCHES[ORDER[0]] * BOX[ORDER[0]])
    origin: Any = ()
    in_order: Any = ()
    for axis in ff.unroll(range(len(BOX))):
        start = ff.block_id(axis) * BOX[axis]
        origin = (*origin, min(start, out.shape[axis] - BOX[axis]) if axis in RAGGED else start)
        in_order = (*in_order, axis)
    for first in ff.unroll(range(0, WORDS, THREADS)):
        if first + ff.thread_id() < WORDS:
            source, slot = locate(origin, first, BOX, PITCHES, ORDER)
            staged[slot] = x[source]
    ff.barrier()
    for first in ff.unroll(range(0, WORDS, THREADS)):
        target, slot = locate(origin, first, BOX, PITCHES, in_order)
        is_own = first + ff.thread_id() < WORDS
        for axis in RAGGED:
            is_own = is_own and target[axis] >= ff.block_id(axis) * BOX[axis]
        if is_own:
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
    is_long = order[-1] == last and shape[last] * word >= LONG_RUN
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
    ragged = tuple(axis for axis, extent in enumerate(shape) if extent % box[axis])
    return Transposition(_for_box(box, order, ragged), order, tuple(range(len(shape))), blocks)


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


def _for_box(box: Shape, order: Shape, ragged: Shape) -> ff.Kernel:
    pitches, slots = [0] * len(box), 1
    for axis in reversed(order):
        # Odd pitches spread the other order's neighbours over the banks.
        pitches[axis] = slots | 1 if slots >= _BANKS and box[axis] > 1 else slots
        slots = pitches[axis] * box[axis]
    walks = box, [box[axis] for axis in order]
    periods = {math.prod(extents[axis:]) for extents in walks for axis in range(1, len(box))}
    # A block that is in step with the box's rows leaves a thread little to work out for each element.
    threads = min(
        _BOX_THREADS, key=lambda n: sum(min(period, n) // math.gcd(period, n) for period in periods)
    )
    shape = {"ORDER": order, "BOX": box, "RAGGED": ragged, "PITCHES": tuple(pitches), "WORDS": math.prod(box)}
    return specialized(permute_boxes, THREADS=threads, **shape)


transpose_u32 = transpose_tiles.specialize(T=u32, SIZE=32, THREADS=128, BATCH_AXES=0)
transpose_u16 = transpose_tiles.specialize(T=u16, SIZE=32, THREADS=128, BATCH_AXES=0)
# Three planes, of 512 words or more, into pixels of three words.
interleave_3_u32 = _for_box((512, 3), (1, 0), (0,)).specialize(T=u32)
