"""The implicit matrix product for volumes, and for taps that each pixel moves."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, tile

from .implicit_gemm import in_box, tap_and_channel, unravel

T = TypeVar("T", bound=float)
# Further than any image reaches, and near enough that positions fit an i32.
_FAR = 2.0**30


@ff.kernel(block="THREADS")
def convolve_volumes(
    x: Array[T],
    w: Array[T],
    out: Array[T],
    taps: tuple[i32, i32, i32],
    stride: tuple[i32, i32, i32],
    padding: tuple[i32, i32, i32],
    dilation: tuple[i32, i32, i32],
    BOX: Const[tuple[int, int, int]],
    FILTERS: Const[int],
    DEPTH: Const[int],
    THREADS: Const[int],
    PACKED: Const[bool],
    STRIDED: Const[bool],
) -> None:
    """x and out are (batch, depth, height, width, channels); w is (all the taps, channels, filters).

    Launch a block for each image, each box along the three axes, and each FILTERS filters.
    """
    image, first, channels = ff.block_id(0), ff.block_id(4) * FILTERS, w.shape[1]
    corner = ff.block_id(1) * BOX[0], ff.block_id(2) * BOX[1], ff.block_id(3) * BOX[2]
    place = in_box(corner, BOX)
    start = (place[0] * stride[0], place[1] * stride[1], place[2] * stride[2]) if STRIDED else place
    steps = (len(w) * channels + DEPTH - 1) // DEPTH if PACKED else len(w) * ((channels + DEPTH - 1) // DEPTH)
    acc = 0.0
    for step in range(steps):
        tap, channel = tap_and_channel(w, step, tile.cols(DEPTH), DEPTH, PACKED)
        line, tap_col = divmod(tap, max(taps[2], 1))
        plane, tap_row = divmod(line, max(taps[1], 1))
        source = (
            start[0] + (plane * dilation[0] - padding[0]),
            start[1] + (tap_row * dilation[1] - padding[1]),
            start[2] + (tap_col * dilation[2] - padding[2]),
        )
        pixels = tile.gather(x, (image, *source, channel))
        weight_place = tap_and_channel(w, step, tile.rows(DEPTH), DEPTH, PACKED)
        acc = tile.dot(pixels, tile.gather(w, (*weight_place, first + tile.cols(FILTERS))), acc)
    tile.store(out, (image, *corner, first), acc, (*BOX, FILTERS))


@ff.func
def _moved(start: Any, offset: Any) -> Any:
    """The pixel before a moved tap, and how far the tap is past it. Summing first would round that."""
    near = ff.clamp(offset, -_FAR, _FAR)
    whole = ff.floor(near)
    return start + i32(whole), near - whole


@ff.kernel(block="THREADS")
def convolve_deformed(
    x: Array[T],
    w: Array[T],
    bias: Array[T],
    offsets: Array[T],
    out: Array[T],
    stride: tuple[i32, i32],
    padding: tuple[i32, i32],
    dilation: tuple[i32, i32],
    PIXELS: Const[int],
    FILTERS: Const[int],
    DEPTH: Const[int],
    THREADS: Const[int],
    BIASED: Const[bool],
    UNROLLED: Const[bool] = True,
) -> None:
    """The arrays of `deformable_conv2d_nhwc`. Launch (out's pixels / PIXELS, filters / FILTERS) blocks."""
    image, row, col = unravel(ff.block_id(0) * PIXELS + tile.rows(PIXELS), out)
    first, chunks = ff.block_id(1) * FILTERS, max((w.shape[2] + DEPTH - 1) // DEPTH, 1)
    acc = 0.0
    for step in range(w.shape[0] * w.shape[1] * chunks):
        tap, start = step // chunks, step % chunks * DEPTH
        tap_row, tap_col = divmod(tap, max(w.shape[1], 1))
        top = row * stride[0] + tap_row * dilation[0] - padding[0]
        left = col * stride[1] + tap_col * dilation[1] - padding[1]
        above, down = _moved(top, tile.gather(offsets, (image, row, col, 2 * tap)))
        before, across = _moved(left, tile.gather(offsets, (image, row, col, 2 * tap + 1)))
        samples = 0.0
        for corner in ff.unroll(range(4)) if UNROLLED else range(4):
            share = (down if corner // 2 else 1 - down) * (across if corner % 2 else 1 - across)
            place = image, above + corner // 2, before + corner % 2, start + tile.cols(DEPTH)
            samples += share * tile.gather(x, place)
        acc = tile.dot(samples, tile.load(w, (tap_row, tap_col, start, first), (DEPTH, FILTERS)), acc)
    filters = first + tile.cols(FILTERS)
    if BIASED:
        acc += tile.gather(bias, (filters,))
    tile.scatter(out, (image, row, col, filters), acc)


_PORTABLE: dict[str, Any] = {"T": f32, "FILTERS": 32, "DEPTH": 16, "THREADS": 32}
conv3d_f32 = convolve_volumes.specialize(BOX=(2, 4, 4), PACKED=False, STRIDED=True, **_PORTABLE)
# With its corners unrolled, it has more branches than a browser's software renderer can compile.
deformable_conv2d_f32 = convolve_deformed.specialize(PIXELS=32, BIASED=True, UNROLLED=False, **_PORTABLE)
