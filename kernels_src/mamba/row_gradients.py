"""What a backward does to each row around its scans. `layout` has the arrays' axes.

A parameter's gradient is left in `parts`, one for each `STRETCH` rows, so that it is summed in a fixed order.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from .layout import (
    D_GAMMA,
    D_MIX,
    D_SKIP,
    D_WEIGHT,
    DECAY,
    FROM_EARLIER,
    GAMMA,
    INTERVAL,
    LANES,
    MAX_RANK,
    MIX,
    STRETCH,
    WEIGHT,
    add_to,
    sigmoid,
)
from .rows import load_pair, norm_scale, store_turned, turn_of

T = TypeVar("T", bound=float)
Wide = TypeVar("Wide", bound=float)


@ff.kernel(block=LANES)
def finish_backward(
    dy: Array[T],
    o: Array[Wide],
    z: Array[T],
    mimo_z: Array[T],
    mimo_o: Array[T],
    norm_weight: Array[T],
    dz: Array[T],
    parts: Array[Wide],
    gated: bool,
    normed: bool,
    mimo: bool,
) -> None:
    """Replaces `o` by its gradient. Launch (stretches, heads) blocks.

    With `mimo`, `parts[0]`, `parts[1]` and `parts[2]` are for `mimo_z`, `mimo_o` and `norm_weight`.
    """
    stretch, head, rank, width = ff.block_id(0), ff.block_id(1), o.shape[2], o.shape[3]
    first = stretch * STRETCH
    for row in range(first, min(first + STRETCH, len(o))):
        scales, shares = ff.local(o.dtype, MAX_RANK), ff.local(o.dtype, MAX_RANK)
        for r in range(rank if normed else 0):
            scales[r] = norm_scale(o, row, head, r)
        for col in range(ff.thread_id(), width, LANES):
            weight = norm_weight[head, col] if normed else 1.0
            dweight, dgiven = 0.0, 0.0
            for r in range(rank):
                unit = o[row, head, r, col] * (scales[r] if normed else 1.0)
                into = mimo_z[head, r, col] if mimo and gated else 1.0
                out_of = mimo_o[head, r, col] if mimo else 1.0
                given = z[row, head, col] if gated else 0.0
                gate, slope = _silu_and_slope(given * into) if gated else (1.0, 0.0)
                dnormed = dy[row, head, col] * out_of * gate
                dgate = dy[row, head, col] * out_of * unit * weight * slope
                dweight += dnormed * unit
                dgiven += dgate * into
                shares[r] += dnormed * weight * unit
                if mimo:
                    dout_of = dy[row, head, col] * unit * weight * gate
                    add_to(parts, (0, stretch, head, r, col), dgate * given, row == first)
                    add_to(parts, (1, stretch, head, r, col), dout_of, row == first)
                if not normed:
                    o[row, head, r, col] = dnormed
            if gated:
                dz[row, head, col] = dgiven
            if normed:
                add_to(parts, (2, stretch, head, 0, col), dweight, row == first)
        for r in range(rank if normed else 0):
            along = ff.block_sum(shares[r]) / width * scales[r]
            for col in range(ff.thread_id(), width, LANES):
                gate = _silu_and_slope(z[row, head, col] * mimo_z[head, r, col])[0] if gated else 1.0
                dunit = dy[row, head, col] * mimo_o[head, r, col] * gate * norm_weight[head, col]
                o[row, head, r, col] = scales[r] * (dunit - o[row, head, r, col] * along)


@ff.func
def _silu_and_slope(x: Any) -> Any:
    share = sigmoid(x)
    return x * share, share + share * (1.0 - share) * x


@ff.kernel(block=LANES)
def values_backward(
    do: Array[Wide],
    later: Array[Wide],
    x: Array[T],
    mimo_x: Array[T],
    factors: Array[Wide],
    dx: Array[T],
    parts: Array[Wide],
    sums: Array[Wide],
    mimo: bool,
) -> None:
    """Writes `dx`, and the sums over a value's width. Launch (stretches, heads) blocks.

    `later` is the gradient of `weight * v`, which comes from the later steps.
    """
    stretch, head, rank, width = ff.block_id(0), ff.block_id(1), do.shape[2], do.shape[3]
    first = stretch * STRETCH
    for row in range(first, min(first + STRETCH, len(do))):
        share = 0.0
        for col in range(ff.thread_id(), width, LANES):
            total = 0.0
            for r in range(rank):
                scale = mimo_x[head, r, col] if mimo else 1.0
                share += later[row, head, r, col] * x[row, head, col] * scale
                dv = factors[row, head, WEIGHT] * later[row, head, r, col]
                for other in range(rank):
                    dv += factors[row, head, MIX + other * rank + r] * do[row, head, other, col]
                total += dv * scale
                if mimo:
                    add_to(parts, (stretch, head, r, col), dv * x[row, head, col], row == first)
            dx[row, head, col] = total
        dweight, dskip = ff.block_sum(share), 0.0
        for entry in range(rank * rank):
            r, other = divmod(entry, rank)
            share = 0.0
            for col in range(ff.thread_id(), width, LANES):
                share += (
                    do[row, head, r, col] * x[row, head, col] * (mimo_x[head, other, col] if mimo else 1.0)
                )
            dmix = ff.block_sum(share)
            dskip += dmix if r == other else 0.0
            if ff.thread_id() == 0:
                sums[row, head, D_MIX + entry] = dmix
        if ff.thread_id() == 0:
            sums[row, head, D_WEIGHT], sums[row, head, D_SKIP] = dweight, dskip


@ff.kernel(block=LANES)
def rotate_backward(
    q: Array[Wide],
    k: Array[Wide],
    factors: Array[Wide],
    dq: Array[Wide],
    dk: Array[Wide],
    theta: Array[Wide],
    sums: Array[Wide],
) -> None:
    """Replaces `theta` by its gradient, and completes `dq`, `dk` and `sums`. Launch (rows, heads) blocks.

    `dq` and `dk` come from the scans, and leave as gradients of the vectors before they were turned.
    """
    row, head, rank = ff.block_id(0), ff.block_id(1), q.shape[2]
    gamma, weight = factors[row, head, GAMMA], factors[row, head, WEIGHT]
    earlier, dgamma = 0.0, 0.0
    for pair in range(ff.thread_id(), (q.shape[3] + 1) // 2, LANES):
        cos, sin = turn_of(theta, row, head, pair)
        dtheta = 0.0
        for r in range(rank):
            at = row, head, r
            query, key = load_pair(q, at, pair), load_pair(k, at, pair)
            dquery, dkey = load_pair(dq, at, pair), load_pair(dk, at, pair)
            dkey = weight * dkey[0], weight * dkey[1]
            earlier += query[0] * dquery[0] + query[1] * dquery[1]
            # A step's own query and key turn together, so only other steps give its angle a gradient.
            dtheta += query[0] * dquery[1] - query[1] * dquery[0] + key[0] * dkey[1] - key[1] * dkey[0]
            for other in range(rank):
                across, down = (
                    sums[row, head, D_MIX + r * rank + other],
                    sums[row, head, D_MIX + other * rank + r],
                )
                its_query, its_key = (
                    load_pair(q, (row, head, other), pair),
                    load_pair(k, (row, head, other), pair),
                )
                dgamma += across * (query[0] * its_key[0] + query[1] * its_key[1])
                dquery = dquery[0] + gamma * across * its_key[0], dquery[1] + gamma * across * its_key[1]
                dkey = dkey[0] + gamma * down * its_query[0], dkey[1] + gamma * down * its_query[1]
            store_turned(dq, at, pair, dquery, cos, -sin)
            store_turned(dk, at, pair, dkey, cos, -sin)
        if pair < theta.shape[2]:
            theta[row, head, pair] = dtheta
    totals = ff.block_sum((earlier, dgamma))
    if ff.thread_id() == 0:
        sums[row, head, FROM_EARLIER], sums[row, head, D_GAMMA] = totals


@ff.kernel(block=INTERVAL)
def decays_backward(
    states: Array[Wide], dstates: Array[Wide], factors: Array[Wide], sums: Array[Wide], dadt: Array[T]
) -> None:
    """Writes `dadt`. Launch (batch, heads, ceil(length / 64)) blocks.

    A decay's gradient is all that passes through it: the next one's, plus what its step reads, less what its
    step writes. That sum cancels, so it starts afresh at each checkpoint, from the two scans' states there.
    """
    item, head, interval = ff.block_id(0), ff.block_id(1), ff.block_id(2)
    length, end = len(dadt) // len(states), (interval + 1) * INTERVAL
    share = 0.0
    for at in range(ff.thread_id(), states.shape[3] if end < length else 0, INTERVAL):
        share += states[item, head, interval, at] * dstates[item, head, interval, at]
    passing = ff.block_sum(share)
    step = end - 1 - ff.thread_id()
    row, change = item * length + step, 0.0
    if step < length:
        change = sums[row, head, FROM_EARLIER] - factors[row, head, WEIGHT] * sums[row, head, D_WEIGHT]
    if ff.thread_id() == 0 and end < length:
        change += passing * factors[row + 1, head, DECAY]
    total = ff.block_scan(change)
    if step < length:
        # Nothing passes through the first.
        dadt[row, head] = total if step > 0 else 0.0


@ff.kernel(block=LANES)
def steps_backward(
    dt: Array[T],
    trap: Array[T],
    angle: Array[T],
    sums: Array[Wide],
    dturn: Array[Wide],
    ddt: Array[T],
    dtrap: Array[T],
    length: i32,
) -> None:
    """Replaces `dturn`, the gradient of `dt * angle`, by the head's of `angle`.

    Launch (rows, heads) blocks.
    """
    row, head = ff.block_id(0), ff.block_id(1)
    is_first, share = row % length == 0, 0.0
    for pair in range(ff.thread_id(), dturn.shape[2], LANES):
        # The first turn moves all queries and keys alike.
        gradient = 0.0 if is_first else dturn[row, head, pair]
        share += gradient * angle[row, pair]
        dturn[row, head, pair] = gradient * dt[row, head]
    turning = ff.block_sum(share)
    if ff.thread_id() == 0:
        now, before = sigmoid(trap[row, head]), sigmoid(-trap[row, head])
        dgamma = sums[row, head, D_GAMMA] + sums[row, head, D_WEIGHT]
        dbeta = 0.0 if is_first else sums[row - 1, head, D_WEIGHT]
        ddt[row, head] = now * dgamma + before * dbeta + turning
        dtrap[row, head] = dt[row, head] * now * before * (dgamma - dbeta)


mamba3_finish_backward_f32 = finish_backward.specialize(T=f32, Wide=f32)
mamba3_values_backward_f32 = values_backward.specialize(T=f32, Wide=f32)
mamba3_rotate_backward_f32 = rotate_backward.specialize(Wide=f32)
mamba3_decays_backward_f32 = decays_backward.specialize(T=f32, Wide=f32)
mamba3_steps_backward_f32 = steps_backward.specialize(T=f32, Wide=f32)
