"""Layer norm across the channels of (B, C, T), forward and backward.

A block takes LANES neighbouring runs of WIDTH positions, so that its reads are wide and contiguous. A run is
a vector, or a number if WIDTH is 1. The threads that share a run hold HELD channels of it each; if there are
more (LONG), each pass reads them again.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

T = TypeVar("T", bound=float)
S = TypeVar("S", bound=float)


@ff.func
def as_run(values: Any) -> Any:
    return values[0] if len(values) == 1 else ff.vector(type(values[0]), len(values))(*values)


@ff.func
def zero_run(number: Any, WIDTH: Const[int]) -> Any:
    return number(0) if WIDTH == 1 else ff.vector(number, WIDTH)(0.0)


@ff.func
def item(run: Any, j: Const[int], WIDTH: Const[int]) -> Any:
    return run if WIDTH == 1 else run[j]


@ff.func
def position(x: Any, tile: int, LANES: Const[int], WIDTH: Const[int]) -> Any:
    """The b and t of this thread's run, and whether it is its own. Past the end, the last run repeats."""
    wanted, runs = tile * LANES + ff.thread_id() % LANES, x.shape[2] // WIDTH
    b, run = divmod(min(wanted, x.shape[0] * runs - 1), runs)
    return b, run * WIDTH, wanted < x.shape[0] * runs


@ff.func
def channels_from(start: int, count: int, LANES: Const[int], HELD: Const[int]) -> Any:
    """Each of a thread's channels, and whether there is one. Past the end, the last repeats."""
    channels: Any = ()
    for k in ff.unroll(range(HELD)):
        wanted = start + k * (ff.block_size() // LANES) + ff.thread_id() // LANES
        channels = (*channels, (min(wanted, count - 1), wanted < count))
    return channels


@ff.func
def fetch(x: Any, at: Any, channels: Any, WIDTH: Const[int]) -> Any:
    runs: Any = ()
    for channel, _ in channels:
        values: Any = ()
        for j in ff.unroll(range(WIDTH)):
            values = (*values, x[at[0], channel, at[1] + j])
        runs = (*runs, as_run(values))
    return runs


@ff.func
def store(out: Any, at: Any, channel: int, run: Any, WIDTH: Const[int]) -> None:
    for j in ff.unroll(range(WIDTH)):
        out[at[0], channel, at[1] + j] = item(run, j, WIDTH)


@ff.func
def sum_over_channels(runs: Any, scratch: Any, LANES: Const[int], WIDTH: Const[int]) -> Any:
    """Each of one or two runs, summed over the threads that share it.

    `scratch` has a row for each number: every thread's share, and then each lane's total. That length also
    keeps the rows that a warp adds up in different banks.
    """
    block, thread = ff.block_size(), ff.thread_id()
    for row in ff.unroll(range(len(runs) * WIDTH)):
        scratch[row, thread] = item(runs[row // WIDTH], row % WIDTH, WIDTH)
    ff.barrier()
    for job in range(thread, len(runs) * WIDTH * LANES, block):
        own_row, lane = divmod(job, LANES)
        total = scratch[own_row, lane]
        for part in range(1, block // LANES):
            total += scratch[own_row, part * LANES + lane]
        scratch[own_row, block + lane] = total
    ff.barrier()
    sums: Any = ()
    for k in ff.unroll(range(len(runs))):
        values: Any = ()
        for j in ff.unroll(range(WIDTH)):
            values = (*values, scratch[k * WIDTH + j, block + thread % LANES])
        sums = (*sums, as_run(values))
    return sums


@ff.func
def statistics(
    x: Any, xs: Any, at: Any, scratch: Any, eps: Any, LANES: Const[int], WIDTH: Const[int], LONG: Const[bool]
) -> Any:
    """The centre, offset and scale for which `(x - centre - offset) * scale` is normalised.

    `xs` are the thread's first runs. The mean is in two parts, so that a large one cancels no digits.
    """
    count, span, zero = x.shape[1], len(xs) * (ff.block_size() // LANES), zero_run(type(eps), WIDTH)
    share, total = 1.0 / type(eps)(count), zero
    for start in range(0, count if LONG else 1, span):
        channels = channels_from(start, count, LANES, len(xs))
        runs = fetch(x, at, channels, WIDTH) if LONG else xs
        for k in ff.unroll(range(len(xs))):
            total += runs[k] if channels[k][1] else zero
    centre = sum_over_channels((total,), scratch, LANES, WIDTH)[0] * share
    offsets, squares = zero, zero
    for start in range(0, count if LONG else 1, span):
        channels = channels_from(start, count, LANES, len(xs))
        runs = fetch(x, at, channels, WIDTH) if LONG else xs
        for k in ff.unroll(range(len(xs))):
            d = runs[k] - centre if channels[k][1] else zero
            offsets, squares = offsets + d, squares + d * d
    offsets, squares = sum_over_channels((offsets, squares), scratch, LANES, WIDTH)
    offset = offsets * share
    return centre, offset, ff.rsqrt(max(squares * share - offset * offset, 0.0) + eps)


@ff.kernel(block="BLOCK")
def channel_norm_tiles(
    x: Array[T],
    weight: Array[T],
    bias: Array[T],
    out: Array[T],
    eps: T,
    BLOCK: Const[int],
    LANES: Const[int],
    WIDTH: Const[int],
    HELD: Const[int],
    LONG: Const[bool],
    RELU: Const[bool],
    WEIGHTED: Const[bool] = True,
    BIASED: Const[bool] = True,
) -> None:
    """Layer norm across the channels of (B, C, T), where WIDTH divides T.

    Launch a block for each LANES * WIDTH of the B * T positions.
    """
    scratch = ff.shared(type(eps), (2 * WIDTH, BLOCK + LANES))
    at, channels = position(x, ff.block_id(), LANES, WIDTH), channels_from(0, x.shape[1], LANES, HELD)
    xs = fetch(x, at, channels, WIDTH)
    centre, offset, scale = statistics(x, xs, at, scratch, eps, LANES, WIDTH, LONG)
    for start in range(0, x.shape[1] if LONG else 1, HELD * BLOCK // LANES):
        if LONG:
            channels = channels_from(start, x.shape[1], LANES, HELD)
            xs = fetch(x, at, channels, WIDTH)
        for k in ff.unroll(range(HELD)):
            channel, is_inside = channels[k]
            value = (xs[k] - centre - offset) * scale
            if WEIGHTED:
                value *= weight[channel]
            if BIASED:
                value += bias[channel]
            if is_inside and at[2]:
                store(out, at, channel, max(value, 0.0) if RELU else value, WIDTH)


@ff.func
def through_relu(dy: Any, y: Any, WIDTH: Const[int]) -> Any:
    values: Any = ()
    for j in ff.unroll(range(WIDTH)):
        passed = item(dy, j, WIDTH)
        values = (*values, 0.0 if item(y, j, WIDTH) <= 0.0 else passed)
    return as_run(values)


@ff.func
def element_terms(x: Any, dy: Any, moments: Any, affine: Any, channel: int, RELU: Any, WIDTH: Any) -> Any:
    """For a run: its normalised values, the gradient of those times weight plus bias, and their own."""
    (centre, offset, scale), (weight, bias) = moments, affine
    normal, w = (x - centre - offset) * scale, 1.0 if weight is None else weight[channel]
    if RELU:
        dy = through_relu(dy, normal * w + (0.0 if bias is None else bias[channel]), WIDTH)
    return normal, dy, dy * w


@ff.func
def put_sums(
    parts: Any, dweight: Any, dbias: Any, channels: Any, ADD: Const[bool], LANES: Const[int]
) -> None:
    block, lane = ff.block_id(), ff.thread_id() % LANES
    for k in ff.unroll(range(len(channels))):
        channel, is_inside = channels[k]
        if is_inside:
            parts[0, block, channel, lane] = dweight[k] + (parts[0, block, channel, lane] if ADD else 0.0)
            parts[1, block, channel, lane] = dbias[k] + (parts[1, block, channel, lane] if ADD else 0.0)


@ff.kernel(block="BLOCK")
def channel_norm_tiles_backward(
    dy: Array[T],
    x: Array[T],
    weight: Array[T],
    bias: Array[T],
    dx: Array[T],
    parts: Array[S],
    eps: T,
    BLOCK: Const[int],
    LANES: Const[int],
    WIDTH: Const[int],
    HELD: Const[int],
    LONG: Const[bool],
    RELU: Const[bool],
    WEIGHTED: Const[bool] = True,
    BIASED: Const[bool] = True,
) -> None:
    """The gradients of a norm across the channels of (B, C, T), where WIDTH divides T. Launch any blocks.

    parts is (2, blocks, C, LANES), and gets the sums for dweight and dbias. If LONG, it must start as zeros.
    """
    number = type(eps)
    scratch, zero = ff.shared(number, (2 * WIDTH, BLOCK + LANES)), zero_run(number, WIDTH)
    affine = weight if WEIGHTED else None, bias if BIASED else None
    count, span = x.shape[1], HELD * BLOCK // LANES
    stop, share = count if LONG else 1, 1.0 / number(count)
    dweight, dbias = ff.local(number, HELD), ff.local(number, HELD)
    for tile in range(ff.block_id(), (x.shape[0] * x.shape[2] - 1) // (LANES * WIDTH) + 1, ff.grid_size()):
        at, channels = position(x, tile, LANES, WIDTH), channels_from(0, count, LANES, HELD)
        xs, dys = fetch(x, at, channels, WIDTH), fetch(dy, at, channels, WIDTH)
        moments = statistics(x, xs, at, scratch, eps, LANES, WIDTH, LONG)
        levels, slopes = zero, zero
        for start in range(0, stop, span):
            if LONG:
                channels = channels_from(start, count, LANES, HELD)
                xs, dys = fetch(x, at, channels, WIDTH), fetch(dy, at, channels, WIDTH)
            for k in ff.unroll(range(HELD)):
                normal, _, g = element_terms(xs[k], dys[k], moments, affine, channels[k][0], RELU, WIDTH)
                g = g if channels[k][1] else zero
                levels, slopes = levels + g, slopes + g * normal
        levels, slopes = sum_over_channels((levels, slopes), scratch, LANES, WIDTH)
        level, slope = levels * share, slopes * share
        # One element's gradient is exactly 0, which a fused product less its own mean is not.
        gain = zero if count == 1 else moments[2]
        for start in range(0, stop, span):
            if LONG:
                channels = channels_from(start, count, LANES, HELD)
                xs, dys = fetch(x, at, channels, WIDTH), fetch(dy, at, channels, WIDTH)
            for k in ff.unroll(range(HELD)):
                channel, is_inside = channels[k]
                normal, dnormed, g = element_terms(xs[k], dys[k], moments, affine, channel, RELU, WIDTH)
                if is_inside and at[2]:
                    store(dx, at, channel, gain * (g - level - slope * normal), WIDTH)
                    for j in ff.unroll(range(WIDTH)):
                        dweight[k] += item(dnormed * normal, j, WIDTH)
                        dbias[k] += item(dnormed, j, WIDTH)
            if LONG:
                put_sums(parts, dweight, dbias, channels, True, LANES)
                for k in ff.unroll(range(HELD)):
                    dweight[k] = dbias[k] = 0.0
    if not LONG:
        put_sums(parts, dweight, dbias, channels_from(0, count, LANES, HELD), False, LANES)


_ANY_SHAPE = {"T": f32, "BLOCK": 256, "LANES": 32, "WIDTH": 1, "HELD": 4, "LONG": True}
channel_norm_f32 = channel_norm_tiles.specialize(**_ANY_SHAPE, RELU=False)
channel_norm_relu_f32 = channel_norm_tiles.specialize(**_ANY_SHAPE, RELU=True)
channel_norm_backward_f32 = channel_norm_tiles_backward.specialize(**_ANY_SHAPE, S=f32, RELU=False)
