"""Taking tokens to their experts' rows, and back. Each way is the other's gradient, and neither scatters."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, tile

from ..arguments import FLOATS, check_array, check_dtype, check_matrix
from ..indexing.gathering import gather_into
from ..indexing.indices import INTEGERS, Index, resolved, usable

__all__ = ["moe_combine", "moe_combine_backward", "moe_gather", "moe_gather_backward"]

T = TypeVar("T", bound=float)
Slot = TypeVar("Slot")
# A thread takes this many columns at a step. Narrow rows get the smaller block.
_EACH, _FEW_THREADS, _THREADS = 8, 32, 128


@ff.kernel(block="THREADS")
def combine(
    packed: Array[T],
    gate: Array[T],
    inverse: Array[Index],
    out: Array[T],
    picks: i32,
    THREADS: Const[int],
    GATED: Const[bool],
) -> None:
    """out[t] = the sum of gate[t, k] * packed[inverse[t * picks + k]].

    Launch (tokens, columns / (8 * THREADS)) blocks.
    """
    token, col = ff.block_id(0), ff.block_id(1) * (_EACH * THREADS)
    total = tile.zeros((1, _EACH * THREADS), packed.dtype)
    for pick in range(picks):
        row, _ = resolved(inverse[token * picks + pick], len(packed), False)
        values = tile.load(packed, (row, col), (1, _EACH * THREADS))
        total += gate[token, pick] * values if GATED else values
    tile.store(out, (token, col), total)


@ff.kernel(block="THREADS")
def combine_gradients(
    dy: Array[T],
    packed: Array[T],
    gate: Array[T],
    inverse: Array[Index],
    packed_slot: Array[Slot],
    dpacked: Array[T],
    dgate: Array[T],
    THREADS: Const[int],
) -> None:
    """Launch (tokens, picks) blocks."""
    token, pick = ff.block_id(0), ff.block_id(1)
    slot = token * gate.shape[1] + pick
    row, is_valid = resolved(inverse[slot], len(packed), False)
    # So no row has two writers, and each has one.
    is_own = resolved(packed_slot[row], len(packed), False)[0] == slot
    if is_valid and not is_own:
        ff.fail(ValueError, "'packed_slot' must undo 'inverse'")
    total = tile.zeros((1, _EACH * THREADS), packed.dtype)
    for col in range(0, dy.shape[1] if is_valid and is_own else 0, _EACH * THREADS):
        incoming = tile.load(dy, (token, col), (1, _EACH * THREADS))
        total += incoming * tile.load(packed, (row, col), (1, _EACH * THREADS))
        tile.store(dpacked, (row, col), incoming * gate[token, pick])
    tile.store(dgate, (token, pick), tile.sum(total, 1))


moe_combine_f32 = combine.specialize(T=f32, Index=i32, THREADS=_FEW_THREADS, GATED=True)
moe_combine_gradients_f32 = combine_gradients.specialize(T=f32, Index=i32, Slot=i32, THREADS=_FEW_THREADS)


def moe_gather(x: Any, packed_token: Any, inverse: Any, *, out: Any = None) -> Any:
    """`x[packed_token]`: a row for each slot, in the order of the experts. `inverse` is for the gradient."""
    op = "moe_gather"
    call = ff.Operands(op, x=x, packed_token=packed_token, inverse=inverse, out=out)
    x, packed_token, inverse = call.arrays
    result = call.output(_gathered_shape(op, x, packed_token, inverse), x.dtype)
    gather_into(op, result, x, 0, usable(op, "packed_token", packed_token))
    return call.finish()


def moe_gather_backward(dy: Any, x: Any, packed_token: Any, inverse: Any) -> Any:
    """The gradient of `x`: the sum of each token's rows, in the order of its picks."""
    op = "moe_gather_backward"
    call = ff.Operands(op, dy=dy, x=x, packed_token=packed_token, inverse=inverse)
    dy, x, packed_token, inverse = call.arrays
    shape = _gathered_shape(op, x, packed_token, inverse)
    check_array(op, "dy", dy, x.dtype, shape)
    _combine_into(call, dy, None, usable(op, "inverse", inverse), call.output(x.shape, x.dtype))
    return call.finish()


def moe_combine(packed: Any, gate: Any, inverse: Any, packed_slot: Any, *, out: Any = None) -> Any:
    """The sum of each token's rows of `packed`, weighted by `gate`. `packed_slot` is for the gradient."""
    op = "moe_combine"
    call = ff.Operands(op, packed=packed, gate=gate, inverse=inverse, packed_slot=packed_slot, out=out)
    packed, gate, inverse, _ = call.arrays
    result = call.output(_combined_shape(op, *call.arrays), packed.dtype)
    _combine_into(call, packed, gate, usable(op, "inverse", inverse), result)
    return call.finish()


def moe_combine_backward(dy: Any, packed: Any, gate: Any, inverse: Any, packed_slot: Any) -> Any:
    """The gradients of `packed` and `gate`."""
    op = "moe_combine_backward"
    call = ff.Operands(op, dy=dy, packed=packed, gate=gate, inverse=inverse, packed_slot=packed_slot)
    dy, packed, gate, inverse, packed_slot = call.arrays
    shape = _combined_shape(op, packed, gate, inverse, packed_slot)
    check_array(op, "dy", dy, packed.dtype, shape)
    maps = usable(op, "inverse", inverse), usable(op, "packed_slot", packed_slot)
    gradients = call.output(packed.shape, packed.dtype), call.output(gate.shape, gate.dtype)
    combine_gradients(dy, packed, gate, *maps, *gradients, _threads(dy), blocks=gate.shape)
    return call.finish()


def _threads(rows: ff.DeviceArray) -> int:
    return _THREADS if rows.shape[1] > 2 * _EACH * _FEW_THREADS else _FEW_THREADS


def _combine_into(call: ff.Operands, packed: Any, gate: Any, inverse: Any, out: ff.DeviceArray) -> None:
    (tokens, cols), threads = out.shape, _threads(out)
    arrays = packed, call.empty((1, 1), out.dtype) if gate is None else gate, inverse, out
    blocks = tokens, -(-cols // (_EACH * threads))
    combine(*arrays, len(packed) // max(tokens, 1), threads, gate is not None, blocks=blocks)


def _check_map(op: str, name: str, array: ff.DeviceArray, slots: int) -> None:
    check_dtype(op, name, array, INTEGERS)
    check_array(op, name, array, array.dtype, (slots,))


def _gathered_shape(op: str, x: Any, packed_token: Any, inverse: Any) -> tuple[int, int]:
    tokens, cols = check_matrix(op, "x", x, FLOATS, "(tokens, columns)")
    check_dtype(op, "packed_token", packed_token, INTEGERS)
    slots = packed_token.size
    if packed_token.ndim != 1 or (slots % tokens if tokens else slots):
        raise ValueError(
            f"{op}: 'packed_token' must have shape ({tokens} * picks,), not {packed_token.shape}"
        )
    _check_map(op, "inverse", inverse, slots)
    return slots, cols


def _combined_shape(op: str, packed: Any, gate: Any, inverse: Any, packed_slot: Any) -> tuple[int, int]:
    slots, cols = check_matrix(op, "packed", packed, FLOATS, "(tokens * picks, columns)")
    tokens, picks = check_matrix(op, "gate", gate, (packed.dtype,), "(tokens, picks)")
    if tokens * picks != slots:
        raise ValueError(
            f"{op}: 'gate' {gate.shape} must have an element for each of the {slots} rows of 'packed'"
        )
    _check_map(op, "inverse", inverse, slots)
    _check_map(op, "packed_slot", packed_slot, slots)
    return tokens, cols
