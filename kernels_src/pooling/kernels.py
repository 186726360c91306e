"""Windows over a grid of cells: one kernel gathers for each window, and one for each cell.

Each is the other's gradient, so nothing needs atomics. Arrays are (batch, channels, rows, columns), of any
strides. A thread takes ROWS rows of one column, which share loads and keep many in flight. Launch (batch,
channels, bands of ROWS, columns) threads, or with CHANNELS_LAST (batch, bands, columns, channels).

A MODE weighs a window's cells: "max", "mean" (of those inside the grid), "sum", or "tent" (bilinear).
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

T = TypeVar("T", bound=float)
Index = TypeVar("Index")


@ff.func
def _place(CHANNELS_LAST: Const[bool]) -> Any:
    """This thread's image, channel, band and column."""
    if CHANNELS_LAST:
        return ff.global_id(0), ff.global_id(3), ff.global_id(1), ff.global_id(2)
    return ff.global_id(0), ff.global_id(1), ff.global_id(2), ff.global_id(3)


@ff.func
def _nearest(x: Any, row: int, col: int) -> Any:
    """The nearest place inside. Loads from it need no branch, so they are all in flight at once."""
    return max(min(row, x.shape[2] - 1), 0), max(min(col, x.shape[3] - 1), 0)


@ff.func
def _inside(first: int, size: int, cells: int) -> int:
    return max(min(first + size, cells) - max(first, 0), 1)


@ff.func
def _tent(window: int, offset: int, windows: int, SCALE: Const[int]) -> int:
    """2 * SCALE times the weight of a window's cell. Cells beyond the outermost centres have just one."""
    distance = 2 * (offset - SCALE // 2) + 1 - SCALE
    is_beyond = window == (0 if distance < 0 else windows - 1)
    return 2 * SCALE - (0 if is_beyond else abs(distance))


@ff.func
def _greatest(x: Any, image: int, channel: int, top: int, left: int, SIZE: Const[Any]) -> Any:
    """A window's first maximum or last NaN, and its place in the plane. Padding repeats a real cell."""
    row, col = _nearest(x, top, left)
    best, place = x[image, channel, row, col], row * x.shape[3] + col
    for down in range(SIZE[0]):
        for across in range(SIZE[1]):
            row, col = _nearest(x, top + down, left + across)
            value, here = x[image, channel, row, col], row * x.shape[3] + col
            wins = (value > best) | ff.isnan(value)
            best, place = (value if wins else best), (here if wins else place)
    return best, place


@ff.kernel
def pool(
    x: Array[T],
    out: Array[T],
    pad_top: i32,
    pad_left: i32,
    SIZE: Const[Any],
    STRIDE: Const[Any],
    MODE: Const[str],
    ROWS: Const[int],
    CHANNELS_LAST: Const[bool],
) -> None:
    """out has a value for each window of x. Launch (batch, channels, out's rows / ROWS, its columns)."""
    image, channel, band, col = _place(CHANNELS_LAST)
    left = col * STRIDE[1] - pad_left
    results: Any = ()
    for k in ff.unroll(range(ROWS)):
        top = band * (ROWS * STRIDE[0]) - pad_top + k * STRIDE[0]
        total = x[(image, channel, *_nearest(x, top, left))] if MODE == "max" else 0.0
        for down in range(SIZE[0]):
            for across in range(SIZE[1]):
                near_row, near_col = _nearest(x, top + down, left + across)
                value = x[image, channel, near_row, near_col]
                if MODE == "tent":
                    value *= _tent(band * ROWS + k, down, out.shape[2], STRIDE[0]) / type(value)(
                        2 * STRIDE[0]
                    )
                    value *= _tent(col, across, out.shape[3], STRIDE[1]) / type(value)(2 * STRIDE[1])
                if MODE == "max":
                    total = max(total, value)
                else:
                    total += value if (near_row == top + down) & (near_col == left + across) else 0.0
        if MODE == "mean":
            total /= _inside(top, SIZE[0], x.shape[2]) * _inside(left, SIZE[1], x.shape[3])
        results = (*results, total)
    for k in ff.unroll(range(ROWS)):
        if band * ROWS + k < out.shape[2]:
            out[image, channel, band * ROWS + k, col] = results[k]


@ff.kernel
def locate_maxima(
    x: Array[T],
    indices: Array[i32],
    pad_top: i32,
    pad_left: i32,
    SIZE: Const[Any],
    STRIDE: Const[Any],
    ROWS: Const[int],
    CHANNELS_LAST: Const[bool],
) -> None:
    """Where each window's maximum is in x, counted through all its axes. Launch as `pool`."""
    image, channel, band, col = _place(CHANNELS_LAST)
    plane = (image * x.shape[1] + channel) * x.shape[2] * x.shape[3]
    results: Any = ()
    for k in ff.unroll(range(ROWS)):
        top = band * (ROWS * STRIDE[0]) - pad_top + k * STRIDE[0]
        results = (*results, _greatest(x, image, channel, top, col * STRIDE[1] - pad_left, SIZE)[1])
    for k in ff.unroll(range(ROWS)):
        if band * ROWS + k < indices.shape[2]:
            indices[image, channel, band * ROWS + k, col] = plane + results[k]


@ff.kernel
def spread(
    x: Array[T],
    indices: Array[Index],
    out: Array[T],
    pad_top: i32,
    pad_left: i32,
    SIZE: Const[Any],
    STRIDE: Const[Any],
    MODE: Const[str],
    ROWS: Const[int],
) -> None:
    """Each cell of out sums its share of the windows, x, that cover it. Only "max" reads `indices`.

    Launch (batch, channels, (pad_top + out's rows) / ROWS, its columns).
    ROWS is 1 or a multiple of the stride.
    """
    image, channel, band, col = _place(False)
    last_col, col_phase = divmod(max(col + pad_left, 0), STRIDE[1])
    plane = (image * out.shape[1] + channel) * out.shape[2]
    results: Any = ()
    for k in ff.unroll(range(ROWS)):
        if ROWS == 1:
            last_row, row_phase = divmod(band, STRIDE[0])
        else:
            last_row, row_phase = band * (ROWS // STRIDE[0]) + k // STRIDE[0], k % STRIDE[0]
        own = (plane + ff.clamp(band * ROWS + k - pad_top, 0, out.shape[2] - 1)) * out.shape[3] + col
        total = 0.0
        for up in range(-(-SIZE[0] // STRIDE[0])):
            for back in range(-(-SIZE[1] // STRIDE[1])):
                down, across = row_phase + up * STRIDE[0], col_phase + back * STRIDE[1]
                row, column = _nearest(x, last_row - up, last_col - back)
                value = x[image, channel, row, column]
                covers = (row == last_row - up) & (column == last_col - back)
                covers &= (down < SIZE[0]) & (across < SIZE[1])
                if MODE == "max":
                    covers &= indices[image, channel, row, column] == own
                elif MODE == "mean":
                    height = _inside(row * STRIDE[0] - pad_top, SIZE[0], out.shape[2])
                    value /= height * _inside(column * STRIDE[1] - pad_left, SIZE[1], out.shape[3])
                elif MODE == "tent":
                    value *= _tent(column, across, x.shape[3], STRIDE[1]) / type(value)(2 * STRIDE[1])
                    value *= _tent(row, down, x.shape[2], STRIDE[0]) / type(value)(2 * STRIDE[0])
                total += value if covers else 0.0
        results = (*results, total)
    for k in ff.unroll(range(ROWS)):
        if 0 <= band * ROWS + k - pad_top < out.shape[2]:
            out[image, channel, band * ROWS + k - pad_top, col] = results[k]


@ff.func
def _overlapped(part: int, parts: int, others: int) -> Any:
    """If a length is cut into `parts`, and also into `others`, the range of those that a part overlaps."""
    return part * others // max(parts, 1), ((part + 1) * others - 1) // max(parts, 1) + 1


@ff.kernel
def pool_bins(x: Array[T], out: Array[T], BACKWARD: Const[bool]) -> None:
    """The mean of each of out's bins of x, or its gradient if x has the bins. Launch out's shape."""
    image, channel, row, col = _place(False)
    top, bottom = _overlapped(row, out.shape[2], x.shape[2])
    left, right = _overlapped(col, out.shape[3], x.shape[3])
    total = 0.0
    for down in range(top, bottom):
        line = 0.0
        for across in range(left, right):
            first, end = _overlapped(across, x.shape[3], out.shape[3]) if BACKWARD else (0, 1)
            line += x[image, channel, down, across] / (end - first)
        first, end = _overlapped(down, x.shape[2], out.shape[2]) if BACKWARD else (0, 1)
        total += line / (end - first)
    out[image, channel, row, col] = total if BACKWARD else total / ((bottom - top) * (right - left))


_STEM: dict[str, Any] = {"T": f32, "SIZE": (3, 3), "STRIDE": (2, 2), "ROWS": 2}
max_pool_3x3_f32 = pool.specialize(MODE="max", CHANNELS_LAST=False, **_STEM)
locate_maxima_3x3_f32 = locate_maxima.specialize(CHANNELS_LAST=False, **_STEM)
max_pool_3x3_backward_f32 = spread.specialize(MODE="max", Index=i32, **_STEM)
adaptive_avg_pool_f32 = pool_bins.specialize(T=f32, BACKWARD=False)
