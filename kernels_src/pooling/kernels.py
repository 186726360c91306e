"""Windows over a grid of cells: one kernel gathers for each window, and one for each cell.

Each is the other's gradient, so nothing needs atomics. Arrays are (batch, channels, rows, columns), of any
strides. A thread writes a PATCH of (channels, rows, columns), which share loads and go as vectors. The patch
divides the result's channels and columns. Launch the result's shape over the patch's, rounding rows up.

A MODE weighs a window's cells: "max", "mean" (of those inside the grid), "sum", or "tent" (bilinear).
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

T = TypeVar("T", bound=float)
Index = TypeVar("Index")
# The cells of the largest window that is unrolled, so that its loads can be merged.
UNROLLED_CELLS = 25
_MOST_CHOICES = 8


@ff.func
def nearest(index: int, extent: int) -> int:
    """The nearest place inside. Loads from it need no branch, so they are all in flight at once."""
    return max(min(index, extent - 1), 0)


@ff.func
def _inside(first: int, SIZE: Const[int], PAD: Const[int], cells: int) -> int:
    """How many of a window's cells are not padding."""
    return max(min(first + SIZE, cells) - max(first, 0), 1) if PAD else SIZE


@ff.func
def _share(like: Any, count: int, SIZE: Const[int]) -> Any:
    """1 / count, which is at most SIZE. A division has a branch, which would hold back the loads after it."""
    if SIZE > _MOST_CHOICES:
        return type(like)(1) / count
    share = type(like)(1)
    for each in ff.unroll(range(2, SIZE + 1)):
        share = 1 / each if count == each else share
    return share


@ff.func
def _tent(like: Any, window: int, offset: int, windows: int, SCALE: Const[int]) -> Any:
    """The weight of a window's cell. A cell beyond the outermost centres has only that window."""
    distance = 2 * (offset - SCALE // 2) + 1 - SCALE
    weight = type(like)(2 * SCALE - abs(distance)) * (0.5 / SCALE)
    return 1.0 if window == (0 if distance < 0 else windows - 1) else weight


@ff.func
def laid(place: Any, CHANNELS_LAST: Const[bool]) -> Any:
    """An image, a channel, a row and a column, in the order of the arrays' axes."""
    return (place[0], place[2], place[3], place[1]) if CHANNELS_LAST else place


@ff.func
def plane_of(x: Any, CHANNELS_LAST: Const[bool]) -> Any:
    """The rows and the columns."""
    return (x.shape[1], x.shape[2]) if CHANNELS_LAST else (x.shape[2], x.shape[3])


@ff.func
def _windows(
    x: Any,
    where: Any,
    counts: Any,
    SIZE: Const[Any],
    STRIDE: Const[Any],
    PAD: Const[Any],
    MODE: Const[str],
    PATCH: Const[Any],
    WHOLE: Const[bool],
    CHANNELS_LAST: Const[bool],
) -> Any:
    """For each window in a row of a patch: its sum or maximum, and where its first maximum or last NaN is.

    `where` has the image, the first channel, the row and the strip of columns. Padding repeats a real cell.
    """
    (image, first, window_row, strip), (height, width) = where, plane_of(x, CHANNELS_LAST)
    lanes, span, is_small = PATCH[0] * PATCH[2], PATCH[2] * STRIDE[1], SIZE[0] * SIZE[1] <= UNROLLED_CELLS
    top, totals, places = (
        window_row * STRIDE[0] - PAD[0],
        ff.local(type(x.dtype(0)), lanes),
        ff.local(i32, lanes),
    )
    for down in ff.unroll(range(SIZE[0])) if is_small else range(SIZE[0]):
        # Windows that share a line of cells share its sum.
        row, lines = nearest(top + down, height), ff.local(totals.dtype, lanes)
        for across in ff.unroll(range(SIZE[1])) if is_small else range(SIZE[1]):
            for step in ff.unroll(range(PATCH[2])):
                offset, is_first = step * STRIDE[1] + across - PAD[1], (down == 0) & (across == 0)
                wanted = strip * span + offset
                col = wanted if WHOLE and is_small and 0 <= offset < span else nearest(wanted, width)
                for lane in ff.unroll(range(step * PATCH[0], (step + 1) * PATCH[0])):
                    value = x[laid((image, first + lane % PATCH[0], row, col), CHANNELS_LAST)]
                    best, place, here = totals[lane], places[lane], row * width + col
                    if MODE == "max":
                        totals[lane] = value if is_first else max(best, value)
                    elif MODE in ("index", "both"):
                        wins = is_first | (value > best) | ff.isnan(value)
                        totals[lane], places[lane] = (value if wins else best), (here if wins else place)
                    else:
                        if MODE == "tent":
                            value *= _tent(value, strip * PATCH[2] + step, across, counts[1], STRIDE[1])
                        lines[lane] += value if not PAD[1] or col == wanted else 0.0
        for lane in ff.unroll(range(lanes if MODE in ("mean", "sum", "tent") else 0)):
            line = lines[lane]
            if MODE == "tent":
                line *= _tent(line, window_row, down, counts[0], STRIDE[0])
            totals[lane] += line if not PAD[0] or row == top + down else 0.0
    found: Any = ()
    for lane in ff.unroll(range(lanes)):
        found = (*found, (totals[lane], places[lane]))
    return found


@ff.kernel
def pool(
    x: Array[T],
    out: Array[T],
    indices: Array[Index],
    SIZE: Const[Any],
    STRIDE: Const[Any],
    PAD: Const[Any],
    MODE: Const[str],
    PATCH: Const[Any],
    WHOLE: Const[bool],
    CHANNELS_LAST: Const[bool],
) -> None:
    """out has a value for each window of x. With CHANNELS_LAST, the arrays and the launch have theirs last.

    A MODE of "index" writes only `indices`: where each maximum is in an x with its channels first, flattened.
    "both" writes the maxima too. WHOLE promises that x has the stride times out's columns, or more.
    """
    image, first = ff.global_id(0), ff.global_id(3 if CHANNELS_LAST else 1) * PATCH[0]
    band, strip = ff.global_id(1 if CHANNELS_LAST else 2), ff.global_id(2 if CHANNELS_LAST else 3)
    (height, width), counts = plane_of(x, CHANNELS_LAST), plane_of(out, CHANNELS_LAST)
    found: Any = ()
    for k in ff.unroll(range(PATCH[1])):
        where = image, first, band * PATCH[1] + k, strip
        found = (*found, _windows(x, where, counts, SIZE, STRIDE, PAD, MODE, PATCH, WHOLE, CHANNELS_LAST))
    for k in ff.unroll(range(PATCH[1])):
        row = band * PATCH[1] + k
        if row < counts[0]:
            for lane in ff.unroll(range(PATCH[0] * PATCH[2])):
                channel, col = first + lane % PATCH[0], strip * PATCH[2] + lane // PATCH[0]
                (total, place), own = found[k][lane], laid((image, channel, row, col), CHANNELS_LAST)
                if MODE == "mean":
                    cells = type(total)(_inside(row * STRIDE[0] - PAD[0], SIZE[0], PAD[0], height))
                    total /= cells * _inside(col * STRIDE[1] - PAD[1], SIZE[1], PAD[1], width)
                if MODE != "index":
                    out[own] = total
                if MODE in ("index", "both"):
                    channels = x.shape[3 if CHANNELS_LAST else 1]
                    indices[own] = (image * channels + channel) * height * width + place


@ff.func
def _last_window(part: int, k: Const[int], COUNT: Const[int], STRIDE: Const[int], PAD: Const[int]) -> Any:
    """The last window to start by cell k of a part of COUNT, and the cell's place in it."""
    if COUNT % STRIDE == 0:
        return part * (COUNT // STRIDE) + (k + PAD) // STRIDE, (k + PAD) % STRIDE
    return divmod(max(part * COUNT + k + PAD, 0), STRIDE)


@ff.func
def _cell(
    x: Any,
    indices: Any,
    out: Any,
    own: int,
    last: Any,
    SIZE: Const[Any],
    STRIDE: Const[Any],
    PAD: Const[Any],
    MODE: Const[str],
) -> Any:
    """The shares of the cell with index `own`. `last` has `_last_window` of its row and of its column."""
    image, channel, total = ff.global_id(0), ff.global_id(1), 0.0
    (last_row, row_phase), (last_col, col_phase) = last
    for up in range(-(-SIZE[0] // STRIDE[0])):
        row, down, line = nearest(last_row - up, x.shape[2]), row_phase + up * STRIDE[0], 0.0
        for back in range(-(-SIZE[1] // STRIDE[1])):
            col, across = nearest(last_col - back, x.shape[3]), col_phase + back * STRIDE[1]
            value = x[image, channel, row, col]
            covers = (col == last_col - back) & (across < SIZE[1])
            if MODE == "max":
                covers &= indices[image, channel, row, col] == own
            elif MODE == "mean":
                width = _inside(col * STRIDE[1] - PAD[1], SIZE[1], PAD[1], out.shape[3])
                value *= _share(value, width, SIZE[1])
            elif MODE == "tent":
                value *= _tent(value, col, across, x.shape[3], STRIDE[1])
            line += value if covers else 0.0
        if MODE == "mean":
            line *= _share(line, _inside(row * STRIDE[0] - PAD[0], SIZE[0], PAD[0], out.shape[2]), SIZE[0])
        elif MODE == "tent":
            line *= _tent(line, row, down, x.shape[2], STRIDE[0])
        total += line if (row == last_row - up) & (down < SIZE[0]) else 0.0
    return total


@ff.kernel
def spread(
    x: Array[T],
    indices: Array[Index],
    out: Array[T],
    SIZE: Const[Any],
    STRIDE: Const[Any],
    PAD: Const[Any],
    MODE: Const[str],
    PATCH: Const[Any],
) -> None:
    """Each cell of out sums its share of the windows, x, that cover it. Only "max" reads `indices`."""
    image, channel, band, strip = ff.global_id(0), ff.global_id(1), ff.global_id(2), ff.global_id(3)
    top, left, plane = band * PATCH[1], strip * PATCH[2], (image * out.shape[1] + channel) * out.shape[2]
    found: Any = ()
    for k in ff.unroll(range(PATCH[1] * PATCH[2])):
        down, across = k // PATCH[2], k % PATCH[2]
        own = (plane + min(top + down, out.shape[2] - 1)) * out.shape[3] + left + across
        last_row = _last_window(band, down, PATCH[1], STRIDE[0], PAD[0])
        last_col = _last_window(strip, across, PATCH[2], STRIDE[1], PAD[1])
        found = (*found, _cell(x, indices, out, own, (last_row, last_col), SIZE, STRIDE, PAD, MODE))
    for down in ff.unroll(range(PATCH[1])):
        if top + down < out.shape[2]:
            for across in ff.unroll(range(PATCH[2])):
                out[image, channel, top + down, left + across] = found[down * PATCH[2] + across]


@ff.func
def _overlapped(part: int, parts: int, others: int) -> Any:
    """If a length is cut into `parts`, and also into `others`, the range of those that a part overlaps."""
    return part * others // max(parts, 1), ((part + 1) * others - 1) // max(parts, 1) + 1


@ff.kernel
def pool_bins(x: Array[T], out: Array[T], BACKWARD: Const[bool]) -> None:
    """The mean of each of out's bins of x, or its gradient if x has the bins. Launch out's shape."""
    image, channel, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2), ff.global_id(3)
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


_STEM: dict[str, Any] = {"T": f32, "Index": i32, "SIZE": (3, 3), "STRIDE": (2, 2), "PAD": (1, 1)}
max_pool_3x3_f32 = pool.specialize(MODE="both", PATCH=(1, 1, 1), WHOLE=False, CHANNELS_LAST=False, **_STEM)
max_pool_3x3_backward_f32 = spread.specialize(MODE="max", PATCH=(1, 2, 1), **_STEM)
adaptive_avg_pool_f32 = pool_bins.specialize(T=f32, BACKWARD=False)
