"""Layer norm across the channels of (B, C, T), forward and backward.

A block takes LANES neighbouring positions, so that its reads are contiguous. The threads that share a
position hold HELD channels each; if there are more (LONG), each pass reads them again.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

T = TypeVar("T", bound=float)
S = TypeVar("S", bound=float)


@ff.func
def position(x: Any, tile: int, LANES: Const[int]) -> Any:
    """This thread's b and t, and whether they are its own. Past the end, the last position repeats."""
    wanted, count = tile * LANES + ff.thread_id() % LANES, x.shape[0] * x.shape[2]
    b, t = divmod(min(wanted, count - 1), x.shape[2])
    return b, t, wanted < count


@ff.func
def channel_of(x: Any, start: int, k: int, LANES: Const[int]) -> Any:
    """A thread's channel k, and whether there is one. Past the end, the last repeats."""
    wanted = start + k * (ff.block_size() // LANES) + ff.thread_id() // LANES
    return min(wanted, x.shape[1] - 1), wanted < x.shape[1]


@ff.func
def fetch(x: Any, at: Any, start: int, LANES: Const[int], HELD: Const[int]) -> Any:
    """A thread's elements, which are zero past either end."""
    values: Any = ()
    for k in ff.unroll(range(HELD)):
        channel, is_inside = channel_of(x, start, k, LANES)
        value = x[at[0], channel, at[1]]
        values = (*values, value if is_inside and at[2] else 0.0)
    return values


@ff.func
def sum_over_channels(values: Any, shares: Any, totals: Any, LANES: Const[int]) -> Any:
    """Each of a few values, summed over the threads that share a position."""
    part, lane = divmod(ff.thread_id(), LANES)
    for k in ff.unroll(range(len(values))):
        shares[part, k * LANES + lane] = values[k]
    ff.barrier()
    if part < len(values):
        total = shares[0, ff.thread_id()]
        for other in range(1, ff.block_size() // LANES):
            total += shares[other, ff.thread_id()]
        totals[ff.thread_id()] = total
    ff.barrier()
    sums: Any = ()
    for k in ff.unroll(range(len(values))):
        sums = (*sums, totals[k * LANES + lane])
    return sums


@ff.func
def scaled(
    normal: Any, weight: Any, bias: Any, channel: int, WEIGHTED: Const[bool], BIASED: Const[bool]
) -> Any:
    value = normal * weight[channel] if WEIGHTED else normal
    return value + bias[channel] if BIASED else value


@ff.func
def statistics(x: Any, xs: Any, at: Any, scratch: Any, eps: Any, LANES: Const[int], LONG: Const[bool]) -> Any:
    """The centre, offset and scale for which `(x - centre - offset) * scale` is normalised.

    `xs` are the thread's first elements. The mean is in two parts, so that a large one cancels no digits.
    """
    channels, span = x.shape[1], len(xs) * (ff.block_size() // LANES)
    stop, total = channels if LONG else 1, sum(xs)
    for start in range(span, stop, span):
        total += sum(fetch(x, at, start, LANES, len(xs)))
    centre = sum_over_channels((total,), scratch[0], scratch[1], LANES)[0] / channels
    offsets, squares = type(eps)(0), type(eps)(0)
    for start in range(0, stop, span):
        values = fetch(x, at, start, LANES, len(xs)) if LONG else xs
        for k in ff.unroll(range(len(xs))):
            d = values[k] - centre if channel_of(x, start, k, LANES)[1] else 0.0
            offsets, squares = offsets + d, squares + d * d
    offsets, squares = sum_over_channels((offsets, squares), scratch[0], scratch[1], LANES)
    offset = offsets / channels
    return centre, offset, ff.rsqrt(max(squares / channels - offset * offset, 0.0) + eps)


@ff.kernel(block="BLOCK")
def channel_norm_tiles(
    x: Array[T],
    weight: Array[T],
    bias: Array[T],
    out: Array[T],
    eps: T,
    BLOCK: Const[int],
    LANES: Const[int],
    HELD: Const[int],
    LONG: Const[bool],
    RELU: Const[bool],
    WEIGHTED: Const[bool] = True,
    BIASED: Const[bool] = True,
) -> None:
    """Layer norm across the channels of (B, C, T). Launch a block for each LANES of the B * T positions."""
    shares, totals = ff.shared(type(eps), (BLOCK // LANES, 2 * LANES)), ff.shared(type(eps), 2 * LANES)
    at = position(x, ff.block_id(), LANES)
    xs = fetch(x, at, 0, LANES, HELD)
    centre, offset, scale = statistics(x, xs, at, (shares, totals), eps, LANES, LONG)
    for start in range(0, x.shape[1] if LONG else 1, HELD * BLOCK // LANES):
        if LONG:
            xs = fetch(x, at, start, LANES, HELD)
        for k in ff.unroll(range(HELD)):
            channel, is_inside = channel_of(x, start, k, LANES)
            value = scaled((xs[k] - centre - offset) * scale, weight, bias, channel, WEIGHTED, BIASED)
            if is_inside and at[2]:
                out[at[0], channel, at[1]] = max(value, 0.0) if RELU else value


@ff.func
def put_sums(
    parts: Any, x: Any, dweight: Any, dbias: Any, start: int, LANES: Const[int], ADD: Const[bool]
) -> None:
    block, lane = ff.block_id(), ff.thread_id() % LANES
    for k in ff.unroll(range(len(dweight))):
        channel, is_inside = channel_of(x, start, k, LANES)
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
    HELD: Const[int],
    LONG: Const[bool],
    RELU: Const[bool],
    WEIGHTED: Const[bool] = True,
    BIASED: Const[bool] = True,
) -> None:
    """The gradients of a norm across channels. Launch any number of blocks.

    parts is (2, blocks, C, LANES), and gets the sums for dweight and dbias. If LONG, it must start as zeros.
    """
    shares, totals = ff.shared(S, (BLOCK // LANES, 2 * LANES)), ff.shared(S, 2 * LANES)
    channels, span = x.shape[1], HELD * BLOCK // LANES
    stop = channels if LONG else 1
    dweight, dbias = ff.local(S, HELD), ff.local(S, HELD)
    for tile in range(ff.block_id(), (x.shape[0] * x.shape[2] + LANES - 1) // LANES, ff.grid_size()):
        at = position(x, tile, LANES)
        xs, dys = fetch(x, at, 0, LANES, HELD), fetch(dy, at, 0, LANES, HELD)
        centre, offset, scale = statistics(x, xs, at, (shares, totals), eps, LANES, LONG)
        levels, slopes = S(0), S(0)
        for start in range(0, stop, span):
            if LONG:
                xs, dys = fetch(x, at, start, LANES, HELD), fetch(dy, at, start, LANES, HELD)
            for k in ff.unroll(range(HELD)):
                channel, normal = channel_of(x, start, k, LANES)[0], (xs[k] - centre - offset) * scale
                is_cut = RELU and scaled(normal, weight, bias, channel, WEIGHTED, BIASED) <= 0.0
                g = scaled(0.0 if is_cut else dys[k], weight, bias, channel, WEIGHTED, False)
                levels, slopes = levels + g, slopes + g * normal
        levels, slopes = sum_over_channels((levels, slopes), shares, totals, LANES)
        level, slope = levels / channels, slopes / channels
        for start in range(0, stop, span):
            if LONG:
                xs, dys = fetch(x, at, start, LANES, HELD), fetch(dy, at, start, LANES, HELD)
            for k in ff.unroll(range(HELD)):
                channel, is_inside = channel_of(x, start, k, LANES)
                normal = (xs[k] - centre - offset) * scale
                is_cut = RELU and scaled(normal, weight, bias, channel, WEIGHTED, BIASED) <= 0.0
                dnormed = 0.0 if is_cut else dys[k]
                g = scaled(dnormed, weight, bias, channel, WEIGHTED, False)
                dweight[k] = dnormed * normal + (0.0 if LONG else dweight[k])
                dbias[k] = dnormed + (0.0 if LONG else dbias[k])
                if is_inside and at[2]:
                    dx[at[0], channel, at[1]] = scale * (g - level - slope * normal)
            if LONG:
                put_sums(parts, x, dweight, dbias, start, LANES, True)
    if not LONG:
        put_sums(parts, x, dweight, dbias, 0, LANES, False)


_ANY_LENGTH = {"T": f32, "BLOCK": 256, "LANES": 32, "HELD": 8, "LONG": True}
channel_norm_f32 = channel_norm_tiles.specialize(**_ANY_LENGTH, RELU=False)
channel_norm_relu_f32 = channel_norm_tiles.specialize(**_ANY_LENGTH, RELU=True)
channel_norm_backward_f32 = channel_norm_tiles_backward.specialize(**_ANY_LENGTH, S=f32, RELU=False)
channel_norm_relu_backward_f32 = channel_norm_tiles_backward.specialize(**_ANY_LENGTH, S=f32, RELU=True)
