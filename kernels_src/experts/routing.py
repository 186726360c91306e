"""Which rows go to each expert, and with what weight. A token's kth pick is slot `token * picks + k`."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32, u8, u16, u32

from ..arguments import FLOATS, check_array, check_matrix, integer
from ..indexing.indices import INTEGERS, Index, resolved, usable
from ..sorting.sort import sort_into

__all__ = ["moe_expert_plan", "moe_route_weights", "moe_route_weights_backward"]

T = TypeVar("T", bound=float)
Key = TypeVar("Key", bound=int)
_MAX_EXPERTS = 2**30


@ff.kernel
def expert_keys(idx: Array[Index], keys: Array[Key], experts: i32) -> None:
    """Checks the picks, and narrows them to what is sorted. Launch a thread for each."""
    slot = ff.global_id()
    expert, _ = resolved(idx[slot], experts, False)
    keys[slot] = keys.dtype(expert)


@ff.func
def _count_below(keys: Any, expert: i32) -> i32:
    low, high = 0, len(keys)
    while low < high:
        middle = low + (high - low) // 2
        is_below = i32(keys[middle]) < expert
        low, high = middle + 1 if is_below else low, high if is_below else middle
    return low


@ff.kernel
def expert_maps(
    keys: Array[Key],
    packed_slot: Array[i32],
    counts: Array[i32],
    offsets: Array[i32],
    packed_token: Array[i32],
    packed_expert: Array[i32],
    inverse: Array[i32],
    picks: i32,
) -> None:
    """The rest of a plan, from the sorted keys and their slots. Launch max(slots, experts) threads."""
    i = ff.global_id()
    if i < len(keys):
        slot = packed_slot[i]
        packed_token[i], packed_expert[i], inverse[slot] = slot // picks, i32(keys[i]), i
    if i < len(counts):
        end = _count_below(keys, i + 1)
        counts[i], offsets[i + 1] = end - _count_below(keys, i), end
    if i == 0:
        offsets[0] = 0


@ff.func
def _picked(probs: Any, idx: Any, token: i32, pick: i32) -> Any:
    expert, _ = resolved(idx[token, pick], probs.shape[1], False)
    return expert, probs[token, expert]


@ff.kernel
def route_weights(probs: Array[T], idx: Array[Index], out: Array[T]) -> None:
    """Launch a thread for each element of `out`."""
    token, own = ff.global_id(0), ff.global_id(1)
    total = 0.0
    for pick in range(idx.shape[1]):
        total += _picked(probs, idx, token, pick)[1]
    _, prob = _picked(probs, idx, token, own)
    out[token, own] = 0.0 if total <= 0.0 else prob / total


@ff.kernel
def route_gradients(dy: Array[T], probs: Array[T], idx: Array[Index], dprobs: Array[T]) -> None:
    """Launch a thread for each element of `dprobs`."""
    token, own = ff.global_id(0), ff.global_id(1)
    total, weighted, incoming, times = 0.0, 0.0, 0.0, 0
    for pick in range(idx.shape[1]):
        expert, prob = _picked(probs, idx, token, pick)
        gradient = dy[token, pick]
        total += prob
        weighted += gradient * prob
        incoming += gradient if expert == own else 0.0
        times += 1 if expert == own else 0
    is_zero = times == 0 or total <= 0.0
    dprobs[token, own] = 0.0 if is_zero else (incoming - times * (weighted / total)) / total


moe_keys_i32 = expert_keys.specialize(Index=i32, Key=u32)
moe_maps_u32 = expert_maps.specialize(Key=u32)
moe_route_weights_f32 = route_weights.specialize(T=f32, Index=i32)
moe_route_gradients_f32 = route_gradients.specialize(T=f32, Index=i32)


def moe_expert_plan(idx: Any, num_experts: int) -> tuple[Any, Any, Any, Any, Any, Any]:
    """Sorts the slots of `idx`, which is (tokens, picks), stably by expert.

    The results are i32: `counts`, `offsets`, `packed_slot`, `packed_token`, `packed_expert` and `inverse`.
    """
    op = "moe_expert_plan"
    call = ff.Operands(op, idx=idx)
    (idx,) = call.arrays
    check_matrix(op, "idx", idx, INTEGERS, "(tokens, picks)")
    experts = integer(op, "num_experts", num_experts, 1, _MAX_EXPERTS)
    plan_into(call, usable(op, "idx", idx), experts, call.output)
    return call.finish()  # type: ignore[no-any-return]


def plan_into(call: ff.Operands, idx: ff.DeviceArray, experts: int, new: Any) -> list[ff.DeviceArray]:
    """The arrays of `moe_expert_plan`, which `new(shape, dtype)` makes."""
    slots = idx.size
    plan = [new((length,), i32) for length in (experts, experts + 1, slots, slots, slots, slots)]
    counts, offsets, packed_slot, *maps = plan
    # The sort makes a pass for each byte.
    key = u8 if experts <= 2**8 else u16 if experts <= 2**16 else u32
    keys, in_order = call.empty((slots,), key), call.empty((slots,), key)
    if slots:
        expert_keys(idx.reshape(slots), keys, experts, threads=slots)
        sort_into(call, keys[None], False, in_order[None], packed_slot[None])
    expert_maps(in_order, packed_slot, counts, offsets, *maps, idx.shape[1], threads=max(slots, experts))
    return plan


def moe_route_weights(probs: Any, idx: Any, *, out: Any = None) -> Any:
    """Each token's picked probabilities, over their sum. Where that is not above 0, they are zeros."""
    op = "moe_route_weights"
    call = ff.Operands(op, probs=probs, idx=idx, out=out)
    probs, idx = call.arrays
    _check_picks(op, probs, idx)
    route_weights(probs, usable(op, "idx", idx), call.output(idx.shape, probs.dtype), threads=idx.shape)
    return call.finish()


def moe_route_weights_backward(dy: Any, probs: Any, idx: Any) -> Any:
    """The gradient of `probs`. An expert that is picked twice gets both parts."""
    op = "moe_route_weights_backward"
    call = ff.Operands(op, dy=dy, probs=probs, idx=idx)
    dy, probs, idx = call.arrays
    _check_picks(op, probs, idx)
    check_array(op, "dy", dy, probs.dtype, idx.shape)
    dprobs = call.output(probs.shape, probs.dtype)
    route_gradients(dy, probs, usable(op, "idx", idx), dprobs, threads=probs.shape)
    return call.finish()


def _check_picks(op: str, probs: ff.DeviceArray, idx: ff.DeviceArray) -> None:
    tokens, experts = check_matrix(op, "probs", probs, FLOATS, "(tokens, experts)")
    rows, picks = check_matrix(op, "idx", idx, INTEGERS, "(tokens, picks)")
    if rows != tokens or not 1 <= picks <= experts:
        raise ValueError(
            f"{op}: 'idx' must have {tokens} rows of 1 to {experts} picks, not shape {idx.shape}"
        )
