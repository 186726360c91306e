"""A launch for each time step, which spreads a large layer over the whole device.

`gi` and its kin are (batch, steps, gates, units), `weights` is (gates, units, units), and states are
(batch, steps, units). `TILE` is the batch items, the units and the depth of a block's tile. Launch a block
for each tile of a state.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, tile

from .gates import next_state, step_gradients

T = TypeVar("T", bound=float)
Wide = TypeVar("Wide", bound=float)
Out = TypeVar("Out", bound=float)


@ff.kernel(block="THREADS")
def advance(
    gi: Array[T],
    weights: Array[T],
    bias: Array[T],
    before: Array[Wide],
    after: Array[Wide],
    out: Array[Out],
    step: i32,
    biased: bool,
    GATES: Const[int],
    TILE: Const[Any],
    THREADS: Const[int],
) -> None:
    """Writes the state that follows `before` to `after`, and to its step of `out`."""
    item, unit = ff.block_id(0) * TILE[0], ff.block_id(1) * TILE[1]
    items, units = item + tile.rows(TILE[0]), unit + tile.cols(TILE[1])
    first, second, third = 0.0, 0.0, 0.0
    for k in range(0, before.shape[1], TILE[2]):
        h = tile.load(before, (item, k), (TILE[0], TILE[2]))
        first = tile.dot(h, tile.load(weights, (0, unit, k), TILE[1:]).T, first)
        if GATES > 1:
            second = tile.dot(h, tile.load(weights, (1, unit, k), TILE[1:]).T, second)
            third = tile.dot(h, tile.load(weights, (2, unit, k), TILE[1:]).T, third)
    given: Any = ()
    gh: Any = ()
    for gate in ff.unroll(range(GATES)):
        given = (*given, tile.gather(gi, (items, step, gate, units)))
        gh = (*gh, (first, second, third)[gate] + tile.gather(bias, (gate if biased else -1, units)))
    state = next_state(given, gh, tile.gather(before, (items, units)))
    tile.scatter(after, (items, units), state)
    tile.scatter(out, (items, step, units), state)


@ff.kernel(block="THREADS")
def retreat(
    dy: Array[T],
    gi: Array[T],
    weights: Array[Wide],
    earlier: Array[Wide],
    gh: Array[Wide],
    dh: Array[Wide],
    dgi: Array[T],
    step: i32,
    GATES: Const[int],
    TILE: Const[Any],
    THREADS: Const[int],
) -> None:
    """Writes a step of `dgi`, and replaces that of `gh` by its gradient. `earlier` has the state before each.

    Launch it for each step from the last. `dh` carries a part of the state's gradient between launches, and
    one more with a step of -1 leaves the first state's there.
    """
    item, unit = ff.block_id(0) * TILE[0], ff.block_id(1) * TILE[1]
    items, units = item + tile.rows(TILE[0]), unit + tile.cols(TILE[1])
    is_last = step + 1 == gh.shape[1]
    carried = tile.gather(dh, (-1 if is_last else items, units))
    for k in range(0, 0 if is_last else gh.shape[3], TILE[2]):
        for gate in ff.unroll(range(GATES)):
            later = tile.load(gh, (item, step + 1, gate, k), (TILE[0], 1, 1, TILE[2]))
            carried = tile.dot(later, tile.load(weights, (gate, k, unit), (TILE[2], TILE[1])), carried)
    given: Any = ()
    summed: Any = ()
    for gate in ff.unroll(range(GATES)):
        given = (*given, tile.gather(gi, (items, step, gate, units)))
        summed = (*summed, tile.gather(gh, (items, step, gate, units)))
    at = items, step, units
    dgiven, dsummed, direct = step_gradients(
        given, summed, tile.gather(earlier, at), carried + tile.gather(dy, at)
    )
    for gate in ff.unroll(range(GATES)):
        tile.scatter(dgi, (items, step, gate, units), dgiven[gate])
        tile.scatter(gh, (items, step, gate, units), dsummed[gate])
    tile.scatter(dh, (items, units), carried if step < 0 else direct)


_PORTABLE: dict[str, Any] = {"T": f32, "Wide": f32, "GATES": 3, "TILE": (16, 16, 8), "THREADS": 256}
gru_step_f32 = advance.specialize(Out=f32, **_PORTABLE)
gru_step_backward_f32 = retreat.specialize(**_PORTABLE)
