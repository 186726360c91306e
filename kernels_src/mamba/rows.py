"""What is done to each row before and after the scan. `layout` has the arrays' axes."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from .layout import BETA, DECAY, GAMMA, LANES, MAX_RANK, MIX, NEXT_DECAY, SKIP, WEIGHT, sigmoid

T = TypeVar("T", bound=float)
Wide = TypeVar("Wide", bound=float)
_NORM_EPS = 1e-5


@ff.kernel
def fill_factors(
    adt: Array[T], dt: Array[T], trap: Array[T], d: Array[T], factors: Array[Wide], length: i32, skips: bool
) -> None:
    """Writes all of `factors` but the matrix. Launch (rows, heads) threads."""
    row, head = ff.global_id(0), ff.global_id(1)
    gamma = dt[row, head] * sigmoid(trap[row, head])
    next_decay, weight = 0.0, gamma
    if (row + 1) % length != 0:
        next_decay = ff.exp(adt[row + 1, head])
        weight += dt[row + 1, head] * sigmoid(-trap[row + 1, head])
    factors[row, head, DECAY], factors[row, head, NEXT_DECAY] = ff.exp(adt[row, head]), next_decay
    factors[row, head, WEIGHT], factors[row, head, GAMMA] = weight, gamma
    factors[row, head, BETA] = dt[row, head] * sigmoid(-trap[row, head])
    factors[row, head, SKIP] = d[head] if skips else 0.0


@ff.func
def turn_of(theta: Any, row: Any, head: Any, pair: Any) -> Any:
    """A pair's cosine and sine."""
    angle = theta[row, head, pair] if pair < theta.shape[2] else 0.0
    return ff.cos(angle), ff.sin(angle)


@ff.func
def load_pair(array: Any, at: Any, pair: Any) -> Any:
    """An odd width ends in half a pair."""
    return array[(*at, 2 * pair)], array[(*at, 2 * pair + 1)] if 2 * pair + 1 < array.shape[len(at)] else 0.0


@ff.func
def store_turned(array: Any, at: Any, pair: Any, value: Any, cos: Any, sin: Any) -> None:
    array[(*at, 2 * pair)] = value[0] * cos - value[1] * sin
    if 2 * pair + 1 < array.shape[len(at)]:
        array[(*at, 2 * pair + 1)] = value[0] * sin + value[1] * cos


@ff.func
def _biased_pair(grouped: Any, bias: Any, r: Any, pair: Any) -> Any:
    row, head = ff.block_id(0), ff.block_id(1)
    value = load_pair(grouped, (row, r, head // (len(bias) // grouped.shape[2])), pair)
    offset = load_pair(bias, (head, r), pair)
    return value[0] + offset[0], value[1] + offset[1]


@ff.kernel(block=LANES)
def rotate(
    c: Array[T],
    b: Array[T],
    c_bias: Array[T],
    b_bias: Array[T],
    theta: Array[Wide],
    q: Array[Wide],
    k: Array[Wide],
    factors: Array[Wide],
) -> None:
    """Writes `q`, `k` and the matrix in `factors`. Launch (rows, heads) blocks.

    `c` and `b` are (rows, rank, groups, width).
    """
    row, head = ff.block_id(0), ff.block_id(1)
    rank, pairs = q.shape[2], (q.shape[3] + 1) // 2
    for pair in range(ff.thread_id(), pairs, LANES):
        cos, sin = turn_of(theta, row, head, pair)
        for r in range(rank):
            store_turned(q, (row, head, r), pair, _biased_pair(c, c_bias, r, pair), cos, sin)
            store_turned(k, (row, head, r), pair, _biased_pair(b, b_bias, r, pair), cos, sin)
    for entry in range(rank * rank):
        r, other = divmod(entry, rank)
        share = 0.0
        # Turning both changes no product.
        for pair in range(ff.thread_id(), pairs, LANES):
            query, key = _biased_pair(c, c_bias, r, pair), _biased_pair(b, b_bias, other, pair)
            share += query[0] * key[0] + query[1] * key[1]
        product = ff.block_sum(share)
        if ff.thread_id() == 0:
            skip = factors[row, head, SKIP] if r == other else 0.0
            factors[row, head, MIX + entry] = factors[row, head, GAMMA] * product + skip


@ff.kernel
def spread(x: Array[T], mimo_x: Array[T], v: Array[Wide]) -> None:
    """v = x * mimo_x, for each rank. Launch a thread for each element of `v`."""
    row, head, r, col = ff.global_id(0), ff.global_id(1), ff.global_id(2), ff.global_id(3)
    v[row, head, r, col] = x[row, head, col] * mimo_x[head, r, col]


@ff.func
def norm_scale(o: Any, row: Any, head: Any, r: Any) -> Any:
    squares = 0.0
    for col in range(ff.thread_id(), o.shape[3], LANES):
        squares += o[row, head, r, col] * o[row, head, r, col]
    return ff.rsqrt(ff.block_sum(squares) / o.shape[3] + _NORM_EPS)


@ff.kernel(block=LANES)
def finish(
    o: Array[Wide],
    z: Array[T],
    mimo_z: Array[T],
    mimo_o: Array[T],
    norm_weight: Array[T],
    y: Array[T],
    gated: bool,
    normed: bool,
    mimo: bool,
) -> None:
    """y = the sum over ranks of mimo_o * norm(o) * silu(z * mimo_z). Launch (rows, heads) blocks."""
    row, head = ff.block_id(0), ff.block_id(1)
    scales = ff.local(o.dtype, MAX_RANK)
    for r in range(o.shape[2] if normed else 0):
        scales[r] = norm_scale(o, row, head, r)
    for col in range(ff.thread_id(), o.shape[3], LANES):
        total = 0.0
        for r in range(o.shape[2]):
            value = o[row, head, r, col] * (mimo_o[head, r, col] if mimo else 1.0)
            if normed:
                value *= scales[r] * norm_weight[head, col]
            if gated:
                gate = z[row, head, col] * (mimo_z[head, r, col] if mimo else 1.0)
                value *= gate * sigmoid(gate)
            total += value
        y[row, head, col] = total


mamba3_factors_f32 = fill_factors.specialize(T=f32, Wide=f32)
mamba3_rotate_f32 = rotate.specialize(T=f32, Wide=f32)
mamba3_spread_f32 = spread.specialize(T=f32, Wide=f32)
mamba3_finish_f32 = finish.specialize(T=f32, Wide=f32)
