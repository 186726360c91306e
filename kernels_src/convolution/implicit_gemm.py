"""Convolution as a matrix product whose first operand, a row of taps for each pixel, is never stored.

x is (batch, height, width, groups, channels), out is alike, and the weights are (taps, channels, groups,
filters). With the groups on an axis of their own, a tile that runs past its group is masked.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f16, f32, i32, tile

T = TypeVar("T", bound=float)


@ff.func
def _tap_and_channel(w: Any, step: int, offsets: Any, DEPTH: Const[int], PACKED: Const[bool]) -> Any:
    """What a step sums over: DEPTH channels of one tap or, if PACKED, all the channels of several."""
    channels = w.shape[1]
    if PACKED:
        index = step * DEPTH + offsets
        tap = index // channels
        return tap, index - tap * channels if tap < len(w) else channels
    chunks = (channels + DEPTH - 1) // DEPTH
    return step // chunks, step % chunks * DEPTH + offsets


@ff.func
def _convolved(
    x: Any,
    w: Any,
    corner: Any,
    group: int,
    first: int,
    kernel_width: int,
    dilation: Any,
    FILTERS: Const[int],
    DEPTH: Const[int],
    PACKED: Const[bool],
) -> Any:
    """Sums for the filters from `first`. `corner` has the image, row and column of each pixel's first tap."""
    taps, channels = w.shape[0], w.shape[1]
    steps = (taps * channels + DEPTH - 1) // DEPTH if PACKED else taps * ((channels + DEPTH - 1) // DEPTH)
    image, top, left = corner
    acc = 0.0
    for step in range(steps):
        tap, channel = _tap_and_channel(w, step, tile.cols(DEPTH), DEPTH, PACKED)
        row, col = top + tap // kernel_width * dilation[0], left + tap % kernel_width * dilation[1]
        pixels = tile.gather(x, (image, row, col, group, channel))
        weight_tap, weight_channel = _tap_and_channel(w, step, tile.rows(DEPTH), DEPTH, PACKED)
        weights = tile.gather(w, (weight_tap, weight_channel, group, first + tile.cols(FILTERS)))
        acc = tile.dot(pixels, weights, acc)
    return acc


@ff.kernel(block="THREADS")
def convolve(
    x: Array[T],
    w: Array[T],
    bias: Array[T],
    out: Array[T],
    kernel_width: i32,
    stride_y: i32,
    stride_x: i32,
    pad_top: i32,
    pad_left: i32,
    dilation_y: i32,
    dilation_x: i32,
    PIXELS: Const[int],
    FILTERS: Const[int],
    DEPTH: Const[int],
    THREADS: Const[int],
    BIASED: Const[bool] = True,
    PACKED: Const[bool] = False,
) -> None:
    """x and out are (batch, height, width, groups, channels); w is (taps, channels, groups, filters).

    bias is (groups, filters). Launch (ceil(out's pixels / PIXELS), groups, ceil(filters / FILTERS)) blocks.
    """
    group, first = ff.block_id(1), ff.block_id(2) * FILTERS
    pixel = ff.block_id(0) * PIXELS + tile.rows(PIXELS)
    line, col = divmod(pixel, out.shape[2])
    image, row = divmod(line, out.shape[1])
    corner = image, row * stride_y - pad_top, col * stride_x - pad_left
    acc = _convolved(
        x, w, corner, group, first, kernel_width, (dilation_y, dilation_x), FILTERS, DEPTH, PACKED
    )
    if BIASED:
        acc += tile.load(bias, (group, first), (1, FILTERS))
    tile.scatter(out, (image, row, col, group, first + tile.cols(FILTERS)), acc)


@ff.kernel(block="THREADS")
def convolve_boxes(
    x: Array[T],
    w: Array[T],
    bias: Array[T],
    out: Array[T],
    kernel_width: i32,
    pad_top: i32,
    pad_left: i32,
    dilation_y: i32,
    dilation_x: i32,
    BOX: Const[tuple[int, int, int]],
    FILTERS: Const[int],
    DEPTH: Const[int],
    THREADS: Const[int],
    BIASED: Const[bool] = True,
) -> None:
    """`convolve` at stride 1, on boxes of images, rows and columns, which a copy engine can fetch and pad.

    Launch a block for each box along those three axes, each group, and each FILTERS filters.
    """
    image, row, col = ff.block_id(0) * BOX[0], ff.block_id(1) * BOX[1], ff.block_id(2) * BOX[2]
    group, first = ff.block_id(3), ff.block_id(4) * FILTERS
    pixel = tile.rows(BOX[0] * BOX[1] * BOX[2])
    corner = (
        image + pixel // (BOX[1] * BOX[2]),
        row - pad_top + pixel // BOX[2] % BOX[1],
        col - pad_left + pixel % BOX[2],
    )
    acc = _convolved(
        x, w, corner, group, first, kernel_width, (dilation_y, dilation_x), FILTERS, DEPTH, False
    )
    if BIASED:
        acc += tile.load(bias, (group, first), (1, FILTERS))
    tile.store(out, (image, row, col, group, first), acc, (BOX[0], BOX[1], BOX[2], 1, FILTERS))


conv2d_f32 = convolve.specialize(T=f32, PIXELS=128, FILTERS=64, DEPTH=8, THREADS=128)
conv2d_f16 = convolve.specialize(T=f16, PIXELS=128, FILTERS=64, DEPTH=8, THREADS=128)
conv2d_few_channels_f32 = convolve.specialize(
    T=f32, PIXELS=128, FILTERS=64, DEPTH=8, THREADS=128, PACKED=True
)
