"""All time steps in one launch, for a layer whose weights fit in a block's registers.

The arrays are those of `stepping`. The layer has `WIDTH` units at most. `THREADS / WIDTH` threads share a
unit, and each holds a stretch of its weights.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

from .gates import next_state, step_gradients

T = TypeVar("T", bound=float)
Wide = TypeVar("Wide", bound=float)
Out = TypeVar("Out", bound=float)


@ff.func
def _own_weights(
    weights: Any, part: Any, unit: Any, GATES: Const[int], SPAN: Const[int], DOWN: Const[bool]
) -> Any:
    """A stretch of a row of each gate's matrix, or of a column, with zeros past its edges."""
    last = weights.shape[1] - 1
    held: Any = ()
    for gate in ff.unroll(range(GATES)):
        for k in ff.unroll(range(SPAN)):
            near, far = min(unit, last), min(part * SPAN + k, last)
            weight = weights[gate, far, near] if DOWN else weights[gate, near, far]
            held = (*held, weight if max(unit, part * SPAN + k) <= last else 0.0)
    return held


@ff.func
def _gates_at(array: Any, item: Any, step: Any, unit: Any, GATES: Const[int]) -> Any:
    values: Any = ()
    for gate in ff.unroll(range(GATES)):
        values = (*values, array[item, step, gate, unit])
    return values


@ff.kernel(block="THREADS")
def scan(
    gi: Array[T],
    weights: Array[T],
    bias: Array[T],
    out: Array[Out],
    biased: bool,
    GATES: Const[int],
    WIDTH: Const[int],
    THREADS: Const[int],
) -> None:
    """Writes every state, starting from zeros. Launch a block for each batch item."""
    item, (part, unit) = ff.block_id(), divmod(ff.thread_id(), WIDTH)
    steps, span = gi.shape[1], WIDTH * WIDTH // THREADS
    own, leads = min(unit, gi.shape[3] - 1), part == 0 and unit < gi.shape[3]
    held = _own_weights(weights, part, unit, GATES, span, False)
    h = type(held[0])(0.0)
    state, sums = ff.shared(type(h), WIDTH), ff.shared(type(h), (GATES, THREADS))
    offsets: Any = ()
    for gate in ff.unroll(range(GATES)):
        offsets = (*offsets, bias[gate, own] if biased and part == 0 else 0.0)
    if part == 0:
        state[unit] = h
    given = _gates_at(gi, item, 0, own, GATES)
    for step in range(steps):
        # Loaded a step early, as nothing else can hide the wait.
        upcoming = _gates_at(gi, item, min(step + 1, steps - 1), own, GATES)
        ff.barrier()
        totals = offsets
        for k in ff.unroll(range(span)):
            source = state[part * span + k]
            for gate in ff.unroll(range(GATES)):
                totals = (*totals[1:], totals[0] + held[gate * span + k] * source)
        for gate in ff.unroll(range(GATES)):
            sums[gate, ff.thread_id()] = totals[gate]
        ff.barrier()
        if leads:
            for other in ff.unroll(range(WIDTH, THREADS, WIDTH)):
                for gate in ff.unroll(range(GATES)):
                    totals = (*totals[1:], totals[0] + sums[gate, other + unit])
            h = next_state(given, totals, h)
            state[unit], out[item, step, unit] = h, h
        given = upcoming


@ff.kernel(block="THREADS")
def scan_backward(
    dy: Array[T],
    gi: Array[T],
    weights: Array[Wide],
    earlier: Array[Wide],
    gh: Array[Wide],
    dgi: Array[T],
    GATES: Const[int],
    WIDTH: Const[int],
    THREADS: Const[int],
) -> None:
    """Writes `dgi`, and replaces `gh` by its gradient. Launch a block for each batch item."""
    item, (part, unit) = ff.block_id(), divmod(ff.thread_id(), WIDTH)
    last, span = gi.shape[1] - 1, WIDTH * WIDTH // THREADS
    leads = part == 0 and unit < gi.shape[3]
    held = _own_weights(weights, part, unit, GATES, span, True)
    zero = type(held[0])(0.0)
    dgh, sums = ff.shared(type(zero), (GATES, WIDTH)), ff.shared(type(zero), THREADS)
    if part == 0:
        for gate in ff.unroll(range(GATES)):
            dgh[gate, unit] = zero
    zeros = (zero, zero, zero)[:GATES]
    given, summed, h, incoming, carried = zeros, zeros, zero, zero, zero
    # The first pass only loads. Each later one loads for the next, while the block multiplies.
    for step in range(last + 1, -1, -1):
        if leads and step <= last:
            for other in ff.unroll(range(0, THREADS, WIDTH)):
                carried += sums[other + unit]
            dgiven, dsummed, carried = step_gradients(given, summed, h, carried + incoming)
            for gate in ff.unroll(range(GATES)):
                dgi[item, step, gate, unit], gh[item, step, gate, unit] = dgiven[gate], dsummed[gate]
                dgh[gate, unit] = dsummed[gate]
        if leads and step > 0:
            given, summed = (
                _gates_at(gi, item, step - 1, unit, GATES),
                _gates_at(gh, item, step - 1, unit, GATES),
            )
            h, incoming = earlier[item, step - 1, unit], dy[item, step - 1, unit]
        ff.barrier()
        total = zero
        for gate in ff.unroll(range(GATES)):
            for k in ff.unroll(range(span)):
                total += held[gate * span + k] * dgh[gate, part * span + k]
        sums[ff.thread_id()] = total
        ff.barrier()


_PORTABLE: dict[str, Any] = {"T": f32, "WIDTH": 32, "THREADS": 128}
rnn_scan_f32 = scan.specialize(Out=f32, GATES=1, **_PORTABLE)
gru_scan_f32 = scan.specialize(Out=f32, GATES=3, **_PORTABLE)
rnn_scan_backward_f32 = scan_backward.specialize(Wide=f32, GATES=1, **_PORTABLE)
gru_scan_backward_f32 = scan_backward.specialize(Wide=f32, GATES=3, **_PORTABLE)
