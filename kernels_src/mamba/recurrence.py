"""The one scan behind SISO, MIMO and their gradients.

A block takes `LANES` rows of a head's state, and keeps them in registers, `SPAN` elements to a thread. It
stages `STAGED` steps in shared memory, runs them with no barrier between, and then adds up its threads'
shares of the results. Launch (batch, heads, ceil(width of `v` / 32)) blocks.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

from .layout import DECAY, INTERVAL, LANES, MIX, NEXT_DECAY, SLICES, WEIGHT

Q = TypeVar("Q", bound=float)
K = TypeVar("K", bound=float)
V = TypeVar("V", bound=float)
Wide = TypeVar("Wide", bound=float)
_THREADS = LANES * SLICES


@ff.func
def _stage(staged: Any, array: Any, row: Any, count: Any, first: Any, SHAPE: Const[Any]) -> None:
    """Copies a box of (steps, rank, columns). No load has a branch, so all of a thread's wait together."""
    size, last = SHAPE[0] * SHAPE[1] * SHAPE[2], array.shape[3] - 1
    for start in range(0, size, _THREADS):
        at = start + ff.thread_id()
        line, col = divmod(at, SHAPE[2])
        step, rank = divmod(line, SHAPE[1])
        value = array[row + min(step, count - 1), ff.block_id(1), rank, min(first + col, last)]
        if size % _THREADS == 0 or at < size:
            staged[line, col] = value if first + col <= last else 0.0


@ff.func
def _advance(state: Any, staged: Any, shares: Any, step: Any, RANK: Const[int], SPAN: Const[int]) -> None:
    """state *= decay; shares = state q; state += weight v k^T."""
    queries, keys, values, scales = staged
    part, lane = divmod(ff.thread_id(), LANES)
    decay, weight = scales[step, 0], scales[step, 1]
    for n in ff.unroll(range(SPAN)):
        state[n] *= decay
    for r in range(RANK):
        share = 0.0
        for n in ff.unroll(range(SPAN)):
            share += state[n] * queries[step * RANK + r, part * SPAN + n]
        shares[step * RANK + r, part, lane] = share
    for r in range(RANK):
        value = weight * values[step * RANK + r, lane]
        for n in ff.unroll(range(SPAN)):
            state[n] += value * keys[step * RANK + r, part * SPAN + n]


@ff.func
def _store_results(
    out: Any, shares: Any, values: Any, factors: Any, row: Any, count: Any, mixes: Any, RANK: Const[int]
) -> None:
    head, (part, lane) = ff.block_id(1), divmod(ff.thread_id(), LANES)
    for line in range(part, count * RANK, SLICES):
        step, r = divmod(line, RANK)
        total = 0.0
        for each in ff.unroll(range(SLICES)):
            total += shares[line, each, lane]
        if mixes:
            for other in range(RANK):
                total += factors[row + step, head, MIX + r * RANK + other] * values[step * RANK + other, lane]
        out[row + step, head, r, ff.block_id(2) * LANES + lane] = total


@ff.func
def _save(saved: Any, checkpoint: Any, state: Any, SPAN: Const[int]) -> None:
    part, lane = divmod(ff.thread_id(), LANES)
    own = ff.block_id(2) * LANES + lane
    if own < saved.shape[4]:
        for n in ff.unroll(range(SPAN)):
            saved[ff.block_id(0), ff.block_id(1), checkpoint, part * SPAN + n, own] = state[n]


@ff.kernel(block=_THREADS)
def scan(
    q: Array[Q],
    k: Array[K],
    v: Array[V],
    factors: Array[Wide],
    out: Array[Wide],
    saved: Array[Wide],
    backwards: bool,
    mixes: bool,
    RANK: Const[int],
    SPAN: Const[int],
    STAGED: Const[int],
) -> None:
    """out = what earlier steps give a query, or with `backwards` the later. `mixes` adds its own step.

    `saved[batch, head, i]` gets the transposed state between steps 64 i + 63 and 64 i + 64, if it has room.
    That has `4 * SPAN` rows, with zeros past the width of `q`.
    """
    head, thread, first = ff.block_id(1), ff.thread_id(), ff.block_id(2) * LANES
    length, state = len(out) // ff.grid_size(0), ff.local(out.dtype, SPAN)
    queries = ff.shared(out.dtype, (STAGED * RANK, SLICES * SPAN))
    keys = ff.shared(out.dtype, (STAGED * RANK, SLICES * SPAN))
    values, scales = ff.shared(out.dtype, (STAGED * RANK, LANES)), ff.shared(out.dtype, (STAGED, 2))
    shares = ff.shared(out.dtype, (STAGED * RANK, SLICES, LANES))
    chunks = (length + STAGED - 1) // STAGED
    for chunk in range(chunks):
        start = (chunks - 1 - chunk if backwards else chunk) * STAGED
        row, count = ff.block_id(0) * length + start, min(STAGED, length - start)
        _stage(queries, q, row, count, 0, (STAGED, RANK, SLICES * SPAN))
        _stage(keys, k, row, count, 0, (STAGED, RANK, SLICES * SPAN))
        _stage(values, v, row, count, first, (STAGED, RANK, LANES))
        if thread < count:
            scales[thread, 0] = factors[row + thread, head, NEXT_DECAY if backwards else DECAY]
            scales[thread, 1] = 1.0 if backwards else factors[row + thread, head, WEIGHT]
        ff.barrier()
        for done in range(count):
            step = count - 1 - done if backwards else done
            _advance(state, (queries, keys, values, scales), shares, step, RANK, SPAN)
        ff.barrier()
        if first + thread % LANES < out.shape[3]:
            _store_results(out, shares, values, factors, row, count, mixes, RANK)
        checkpoint, past = divmod(start if backwards else start + STAGED, INTERVAL)
        if past == 0 and 0 < checkpoint <= saved.shape[2]:
            _save(saved, checkpoint - 1, state, SPAN)
        ff.barrier()


# For a rank of 1 and up to 64 columns.
mamba3_scan_f32 = scan.specialize(Wide=f32, Q=f32, K=f32, V=f32, RANK=1, SPAN=16, STAGED=8)
