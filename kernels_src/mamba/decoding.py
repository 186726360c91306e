"""One step from stored states. `layout` has the arrays' axes, and here a row is a batch item."""

from __future__ import annotations

from typing import TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

from .layout import BETA, DECAY, GAMMA, LANES, SKIP

T = TypeVar("T", bound=float)
V = TypeVar("V", bound=float)
State = TypeVar("State", bound=float)
Wide = TypeVar("Wide", bound=float)


@ff.kernel
def advance_angles(dt: Array[T], angle: Array[T], angles: Array[State], theta: Array[Wide]) -> None:
    """angles += dt * angle, and `theta` gets that before it is rounded. Launch a thread for each."""
    row, head, pair = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    turned = angles[row, head, pair] + dt[row, head] * angle[row, pair]
    angles[row, head, pair], theta[row, head, pair] = turned, turned


@ff.kernel(block=LANES)
def advance_states(
    q: Array[Wide],
    k: Array[Wide],
    v: Array[V],
    factors: Array[Wide],
    last_k: Array[State],
    last_v: Array[State],
    states: Array[State],
    out: Array[Wide],
    RANK: Const[int],
) -> None:
    """Updates `states`, and writes what each query reads. Launch (rows, heads, width of `v`) blocks."""
    row, head, col = ff.block_id(0), ff.block_id(1), ff.block_id(2)
    decay, beta, gamma = factors[row, head, DECAY], factors[row, head, BETA], factors[row, head, GAMMA]
    shares = ff.local(out.dtype, RANK)
    for n in range(ff.thread_id(), states.shape[3], LANES):
        before, now = 0.0, 0.0
        for r in range(RANK):
            before += last_v[row, head, r, col] * last_k[row, head, r, n]
            now += v[row, head, r, col] * k[row, head, r, n]
        state = decay * (states[row, head, col, n] + beta * before) + gamma * now
        states[row, head, col, n] = state
        for r in range(RANK):
            shares[r] += state * q[row, head, r, n]
    for r in range(RANK):
        total = ff.block_sum(shares[r])
        if ff.thread_id() == 0:
            out[row, head, r, col] = total + factors[row, head, SKIP] * v[row, head, r, col]


mamba3_step_angles_f32 = advance_angles.specialize(T=f32, State=f32, Wide=f32)
mamba3_step_f32 = advance_states.specialize(Wide=f32, State=f32, V=f32, RANK=1)
