"""A stable counting sort of one block's tile by an 8-bit digit: the step that every radix kernel repeats.

A team of 32 threads holds `32 * ITEMS` consecutive elements, and counts its digits 32 at a time.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, i32, u32

from .keys import Order, key_of

T = TypeVar("T")
DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS
TEAM = 32


@ff.func
def place_of(item: i32, ITEMS: Const[int]) -> i32:
    """Where in the tile one of this thread's items lies."""
    return ff.thread_id() // TEAM * (TEAM * ITEMS) + ff.thread_id() % TEAM + item * TEAM


@ff.func
def digit_of(key: u32, shift: i32) -> i32:
    return i32((key >> u32(shift & 31)) & (DIGITS - 1))


@ff.func
def load_items(x: Array[T], row: i32, first: i32, ITEMS: Const[int]) -> Any:
    """This thread's items of the tile that starts at `first`. Past the row's end they repeat its last."""
    items: Any = ()
    for item in ff.unroll(range(ITEMS)):
        items = (*items, u32(x[row, min(first + place_of(item, ITEMS), x.shape[1] - 1)]))
    return items


@ff.func
def count_by_votes(key: u32, shift: i32, previous: i32, counters: Array[i32]) -> i32:
    """How many earlier elements of the team have the same digit. The team is a subgroup."""
    lane, digit = ff.thread_id() % TEAM, digit_of(key, shift)
    peers = ~u32(0)
    for bit in ff.unroll(range(DIGIT_BITS)):
        # Testing the digit's own bits would cost three more instructions for each on NVIDIA's compiler.
        is_set = key & (u32(1 << bit) << u32(shift & 31)) != 0
        votes: Any = ff.subgroup_ballot(is_set)
        peers = peers & votes if is_set else peers & ~votes
    below = ff.popcount(peers & ((u32(1) << u32(lane)) - 1))
    last = TEAM - 1 - ff.clz(peers)
    earlier = 0
    if lane == last:
        # `previous >> 31` is 0. It makes this addition wait for the last round's result, so rounds keep their
        # order. It also makes the compiler finish that result now, instead of keeping its parts in registers.
        count = below + 1 + (previous >> 31)
        earlier = ff.atomic_add(counters, ff.thread_id() // TEAM * DIGITS + digit, count)
    return ff.subgroup_shuffle(earlier, last) + below


@ff.func
def count_by_masks(digit: i32, counters: Array[i32], masks: Array[i32]) -> i32:
    """The same with no subgroups: each thread sets its bit in its digit's mask, and the last clears all."""
    lane = ff.thread_id() % TEAM
    slot = ff.thread_id() // TEAM * DIGITS + digit
    ff.atomic_xor(masks, slot, 1 << lane)
    ff.barrier()
    peers, earlier = masks[slot], counters[slot]
    ff.barrier()
    below = ff.popcount(peers & ~(-1 << lane))
    if lane == TEAM - 1 - ff.clz(peers):
        ff.atomic_xor(masks, slot, peers)
        counters[slot] = earlier + below + 1
    return int(earlier + below)


@ff.func
def count_in_teams(
    items: Any,
    length: i32,
    order: Order,
    shift: i32,
    counters: Array[i32],
    masks: Array[i32],
    VOTES: Const[bool],
) -> Any:
    """For each item, `DIGITS` times its rank among its team's equal digits, plus its digit.

    Items past `length` take the highest digit, and so stay last. `masks` is scratch memory.
    """
    for first in ff.unroll(range(0, len(counters), ff.block_size())):
        counters[first + ff.thread_id()] = 0
        if not VOTES:
            masks[first + ff.thread_id()] = 0
    ff.barrier()
    ranked: Any = ()
    for item in ff.unroll(range(len(items))):
        key = key_of(items[item], order) | (u32(0) if place_of(item, len(items)) < length else ~u32(0))
        digit = digit_of(key, shift)
        if VOTES:
            rank = count_by_votes(key, shift, ranked[-1] if item else 0, counters)
        else:
            rank = count_by_masks(digit, counters, masks)
        ranked = (*ranked, (rank << DIGIT_BITS) + digit)
    return ranked


@ff.func
def own_digit(k: i32) -> i32:
    """Each thread looks after `DIGITS // block_size` consecutive digits."""
    return ff.thread_id() * (DIGITS // ff.block_size()) + k


@ff.func
def scan_counters(counters: Array[i32]) -> None:
    """Turn each team's count of a digit into the place of its first such element in the sorted tile."""
    ff.barrier()
    total = 0
    for k in ff.unroll(range(DIGITS // ff.block_size())):
        for team in ff.unroll(range(0, len(counters), DIGITS)):
            total += counters[team + own_digit(k)]
    start = ff.block_scan(total) - total
    for k in ff.unroll(range(DIGITS // ff.block_size())):
        for team in ff.unroll(range(0, len(counters), DIGITS)):
            count = counters[team + own_digit(k)]
            counters[team + own_digit(k)] = start
            start += count
    ff.barrier()


@ff.func
def sorted_place(ranked: i32, counters: Array[i32]) -> i32:
    return int(counters[ff.thread_id() // TEAM * DIGITS + (ranked & (DIGITS - 1))] + (ranked >> DIGIT_BITS))
