"""The gradient of a convolution's weights: a matrix product that sums over pixels.

Weights are few and pixels many, so blocks share the pixels, and a second kernel adds their parts in order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, tile

from .depthwise import depthwise_gradient
from .geometry import Axis
from .implicit_gemm import in_box, unravel
from .launches import dense, fold
from .tiling import choose_box, choose_gradient_tiling, copies_boxes, count_parts, wants_dense

T = TypeVar("T", bound=float)
Total = TypeVar("Total", bound=float)
# The sums that a thread keeps going at once over the parts.
_STRANDS = 8
# With fewer channels, a tile of one tap would be mostly padding.
_LEAST_CHANNELS = 32


@ff.kernel(block="THREADS")
def correlate(
    x: Array[T],
    dy: Array[T],
    parts: Array[Total],
    stride_y: i32,
    stride_x: i32,
    pad_top: i32,
    pad_left: i32,
    dilation_y: i32,
    dilation_x: i32,
    ROWS: Const[int],
    FILTERS: Const[int],
    DEPTH: Const[int],
    THREADS: Const[int],
    PACKED: Const[bool] = False,
    BOX: Const[Any] = (),
) -> None:
    """parts[i] (rows, columns, channels, groups, filters) is the gradient from the ith stretch of pixels.

    x and dy are (batch, height, width, groups, channels). A block takes ROWS channels of one tap, or if
    PACKED those of several. Launch (len(parts), groups, enough for the taps, filters / FILTERS) blocks.
    With a BOX, x is folded as for `convolve_boxes`, a group's channels are a multiple of 8, and pixels come
    in boxes that a copy engine can fetch and pad.
    """
    part, group, first = ff.block_id(0), ff.block_id(1), ff.block_id(3) * FILTERS
    channels, width = max(parts.shape[3], 1), max(parts.shape[2], 1)
    if PACKED:
        tap, channel = divmod(ff.block_id(2) * ROWS + tile.cols(ROWS), channels)
    else:
        tap, chunk = divmod(ff.block_id(2), (channels - 1) // ROWS + 1)
        channel = chunk * ROWS + tile.cols(ROWS)
    down, across = tap // width * dilation_y - pad_top, tap % width * dilation_x - pad_left
    if BOX:
        (rows, row_phase), (cols, col_phase) = divmod(down, stride_y), divmod(across, stride_x)
        # Seen to be aligned. Channels past the group's are another's, and give rows that are not stored.
        channel += (col_phase * parts.shape[4] + group) * (channels // 8) * 8
        bands, strips = max((dy.shape[1] - 1) // BOX[1] + 1, 1), max((dy.shape[2] - 1) // BOX[2] + 1, 1)
        steps = (len(dy) + BOX[0] - 1) // BOX[0] * bands * strips
    else:
        steps = (len(dy) * dy.shape[1] * dy.shape[2] + DEPTH - 1) // DEPTH
    stretch = max(steps - 1, 0) // max(len(parts), 1) + 1
    acc = 0.0
    for step in range(part * stretch, min((part + 1) * stretch, steps)):
        if BOX:
            line, strip = divmod(step, strips)
            image, row, col = in_box((line // bands * BOX[0], line % bands * BOX[1], strip * BOX[2]), BOX)
            pixels = tile.gather(x, (image, row + rows, row_phase, col + cols, channel))
        else:
            image, row, col = unravel(step * DEPTH + tile.rows(DEPTH), dy)
            pixels = tile.gather(x, (image, row * stride_y + down, col * stride_x + across, group, channel))
        acc = tile.dot(pixels.T, tile.gather(dy, (image, row, col, group, first + tile.cols(FILTERS))), acc)
    if PACKED:
        own_tap, own_channel = divmod(ff.block_id(2) * ROWS + tile.rows(ROWS), channels)
    else:
        own_tap, own_channel = tap, chunk * ROWS + tile.rows(ROWS)
    tile.scatter(parts, (part, *divmod(own_tap, width), own_channel, group, first + tile.cols(FILTERS)), acc)


@ff.kernel
def add_parts(parts: Array[Total], out: Array[T]) -> None:
    """out = parts.sum(0), for an `out` of four axes. Launch its shape."""
    place = ff.global_id(0), ff.global_id(1), ff.global_id(2), ff.global_id(3)
    total = 0.0
    for first in range(0, len(parts), _STRANDS):
        some = 0.0
        for k in ff.unroll(range(_STRANDS)):
            value = parts[(min(first + k, len(parts) - 1), *place)]
            some += value if first + k < len(parts) else 0.0
        total += some
    out[place] = total


# With few threads the loads stay in loops. A browser's software renderer can't compile them in a row.
weight_gradient_f32 = correlate.specialize(T=f32, Total=f32, ROWS=32, FILTERS=32, DEPTH=16, THREADS=32)
add_parts_f32 = add_parts.specialize(T=f32, Total=f32)


def launch_weight_gradient(
    x: ff.DeviceArray, dy: ff.DeviceArray, dw: ff.DeviceArray, axes: Sequence[Axis]
) -> None:
    """The arrays have their channels last, whatever their strides."""
    if not dy.size:
        dw[...] = 0
        return
    if wants_dense(x.device):
        x, dy = dense(x), dense(dy)
    total = x.dtype if x.dtype.itemsize == 8 else f32
    if dw.shape[2] == 1 < x.shape[3]:
        parts = depthwise_gradient(x, dy, axes, total)
    else:
        parts = _parts(x, dy, dw.shape, axes, total)
    add_parts(parts, dw, threads=dw.shape)


def _parts(
    x: ff.DeviceArray, dy: ff.DeviceArray, shape: tuple[int, ...], axes: Sequence[Axis], dtype: Any
) -> ff.DeviceArray:
    device, itemsize, taps, channels = x.device, x.dtype.itemsize, shape[0] * shape[1], shape[2]
    groups, (_, stride, padding, dilation, _) = x.shape[3] // channels, zip(*axes, strict=True)
    filters, extents = shape[3] // groups, (len(dy), axes[0].outputs, axes[1].outputs)
    packed = channels < _LEAST_CHANNELS
    is_boxed = copies_boxes(device, itemsize, math.gcd(channels, filters)) and not packed
    is_boxed &= x.shape[1] % stride[0] == x.shape[2] % stride[1] == 0
    tiling = choose_gradient_tiling(device, itemsize, taps * channels if packed else channels, filters)
    box: tuple[int, ...] = ()
    if is_boxed:
        box, counts = choose_box(extents, tiling.depth)
        x, steps = fold(x, stride), math.prod(counts)
    else:
        x, steps = x.reshape(*x.shape[:3], groups, channels), -(-math.prod(extents) // tiling.depth)
    down = -(-taps * channels // tiling.pixels) if packed else taps * -(-channels // tiling.pixels)
    blocks = groups, down, -(-filters // tiling.filters)
    # A block that the copy engine feeds has a multiprocessor to itself.
    count = count_parts(device, math.prod(blocks) / (1 if is_boxed else 2), steps, 256)
    parts = ff.empty((count, *shape), dtype, device)
    arrays = x, dy.reshape(*extents, groups, filters), parts.reshape(count, *shape[:3], groups, filters)
    correlate(*arrays, *stride, *padding, *dilation, *tiling, packed, box, blocks=(count, *blocks))
    return parts
