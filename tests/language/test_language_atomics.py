"""Atomics on global and shared arrays. Threads may meet in any order, so the checks hold for every order."""

import numpy as np
import pytest
from conformance import INTEGERS, check_rows, unless_missing

import fourfold as ff
from fourfold import Array, f32, f64, i32

BINS, BLOCK, BLOCKS = 5, 64, 6
COUNT = BLOCK * BLOCKS
UFUNCS = (np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
OPERATIONS = (ff.atomic_add, ff.atomic_min, ff.atomic_max, ff.atomic_and, ff.atomic_or, ff.atomic_xor)


def unless_atomics_are_missing(device, type):
    if device.backend.startswith("metal") and type in (ff.i64, ff.u64):
        return pytest.raises(ff.CompileError, match="no 64-bit atomics")
    return unless_missing(device, type)


def operands(type, rows):
    """Values of both signs, or with the top bit set, whose sums are exact in any order."""
    rng = np.random.default_rng(0)
    values = rng.integers(-1000, 1000, (rows, COUNT)) * (2**33 + 1 if type.size == 8 else 1)
    if not type.is_float:
        bits = np.int64(1) << rng.integers(0, type.bits, COUNT) * (rng.random(COUNT) < 0.2)
        values[3], values[4] = ~bits, bits
    return values.astype(type.dtype)


def starts(type, rows, copies):
    return np.array([3, 3, 3, -1, 0, 3][:rows]).astype(type.dtype)[:, None].repeat(copies * BINS, axis=1)


@pytest.mark.parametrize("type", [*INTEGERS, f32, f64], ids=str)
def test_atomics_that_combine(device, type):
    rows = 3 if type.is_float else 6

    @ff.kernel(block=BLOCK)
    def run(x: Array[type], whole: Array[type], by_block: Array[type]):
        i, t = ff.global_id(), ff.thread_id()
        own = ff.shared(type, (rows, BINS))
        if t < BINS:
            for row in range(rows):
                own[row, t] = by_block[row, ff.block_id() * BINS + t]
        ff.barrier()
        for k in ff.unroll(range(rows)):
            OPERATIONS[k](whole, (k, i % BINS), x[k, i])
            OPERATIONS[k](own, (k, i % BINS), x[k, i])
        ff.barrier()
        if t < BINS:
            for row in range(rows):
                by_block[row, ff.block_id() * BINS + t] = own[row, t]

    x, i = operands(type, rows), np.arange(COUNT)
    whole, by_block = starts(type, rows, 1), starts(type, rows, BLOCKS)
    expected = whole.copy(), by_block.copy()
    for row in range(rows):
        UFUNCS[row].at(expected[0][row], i % BINS, x[row])
        UFUNCS[row].at(expected[1][row], i // BLOCK * BINS + i % BINS, x[row])
    with unless_atomics_are_missing(device, type):
        run(x, whole, by_block, blocks=BLOCKS)
        check_rows(np.hstack([whole, by_block]), np.hstack(expected))


@ff.func
def meet(cells, old, i):
    """Tickets, a chain of exchanges, a race with one winner, and a counter made of a retry loop."""
    T = cells.dtype
    old[0, i] = ff.atomic_add(cells, 0, 1)
    old[1, i] = ff.atomic_exchange(cells, 1, T(i + 1))
    if T is not f32:
        old[2, i] = ff.atomic_compare_exchange(cells, 2, 0, T(i + 1))
        seen = T(0)
        while True:
            found = ff.atomic_compare_exchange(cells, -1, seen, seen + 1)
            if found == seen:
                break
            seen = found
        old[3, i] = seen


def check_meeting(cells, old, ids):
    count = len(ids)
    assert cells[0] == count and sorted(old[0]) == list(range(count))
    assert sorted([*old[1], cells[1]]) == [0, *(ids + 1)]
    if cells.dtype.kind != "f":
        (winner,) = ids[old[2] == 0] + 1
        assert cells[2] == winner and set(old[2]) == {0, winner}
        assert cells[3] == count and sorted(old[3]) == list(range(count))


@pytest.mark.parametrize("type", [i32, ff.u32, f32, ff.i64], ids=str)
def test_atomics_return_the_old_value(device, type):
    @ff.kernel(block=BLOCK)
    def run(cells: Array[type], old: Array[type], shared_cells: Array[type], shared_old: Array[type]):
        i, t = ff.global_id(), ff.thread_id()
        meet(cells, old, i)
        own = ff.shared(type, 4)
        if t < 4:
            own[t] = 0
        ff.barrier()
        meet(own, shared_old, i)
        ff.barrier()
        if t < 4:
            shared_cells[ff.block_id(), t] = own[t]

    cells, shared_cells = np.zeros(4, type.dtype), np.zeros((BLOCKS, 4), type.dtype)
    old, shared_old = np.zeros((4, COUNT), type.dtype), np.zeros((4, COUNT), type.dtype)
    with unless_atomics_are_missing(device, type):
        run(cells, old, shared_cells, shared_old, blocks=BLOCKS)
        check_meeting(cells, old, np.arange(COUNT))
        for block, ids in enumerate(np.arange(COUNT).reshape(BLOCKS, BLOCK)):
            check_meeting(shared_cells[block], shared_old[:, ids], ids)


def test_each_atomic_returns_what_was_there(device):
    @ff.kernel
    def run(cells: Array[i32], floats: Array[f32], old: Array[f32]):
        i = ff.global_id()
        for k in ff.unroll(range(6)):
            old[k, i] = OPERATIONS[k](cells, (k, i), i - 9)
        for k in ff.unroll(range(3)):
            old[6 + k, i] = OPERATIONS[k](floats, (k, i), i - 9)
        # Plain accesses mix with atomic ones.
        cells[0, i] = cells[0, i] + ff.atomic_add(cells, (0, i), 1) + cells[0, i]

    before = np.random.default_rng(1).integers(-20, 20, (6, 21), dtype=np.int32)
    cells, floats, old = before.copy(), before[:3].astype(np.float32), np.zeros((9, 21), np.float32)
    run(cells, floats, old, threads=21)
    after = [ufunc(row, np.arange(21) - 9) for ufunc, row in zip(UFUNCS, before, strict=True)]
    check_rows(old, [*before, *before[:3]])
    check_rows(floats, after[:3])
    check_rows(cells, [3 * after[0] + 1, *after[1:]])


def test_float_min_and_max_propagate_nan(device):
    @ff.kernel
    def run(x: Array[f32], low: Array[f32], high: Array[f32]):
        row, col = ff.global_id(0), ff.global_id(1)
        ff.atomic_min(low, row, x[row, col])
        ff.atomic_max(high, row, x[row, col])

    x = np.float32([[-8, -3, -5], [1, np.nan, -1], [1, -np.nan, -1], [np.inf, 0, -np.inf], [2, 3, 4]])
    low, high = np.float32([np.inf] * 4 + [np.nan]), np.float32([-np.inf] * 4 + [np.nan])
    run(x, low, high, threads=x.shape)
    nan = np.nan
    check_rows(np.array([low, high]), [[-8, nan, nan, -np.inf, nan], [-3, nan, nan, np.inf, nan]])


def test_a_histogram_and_a_compaction_of_many_threads(device):
    @ff.kernel
    def run(x: Array[ff.u8], counts: Array[i32], weights: Array[f32], length: Array[i32], kept: Array[i32]):
        i = ff.global_id()
        ff.atomic_add(counts, x[i], 1)
        ff.atomic_add(weights, x[i] % 64, 0.5)
        if x[i] < 9:
            kept[ff.atomic_add(length, 0, 1)] = i

    x = np.random.default_rng(2).integers(0, 256, 100_003, dtype=np.uint8)
    counts, weights = np.zeros(256, np.int32), np.zeros(64, np.float32)
    length, kept = np.zeros(1, np.int32), np.zeros(len(x), np.int32)
    run(x, counts, weights, length, kept, threads=len(x))
    np.testing.assert_array_equal(counts, np.bincount(x))
    np.testing.assert_array_equal(weights, np.bincount(x % 64) / 2)
    np.testing.assert_array_equal(np.sort(kept[: length[0]]), np.flatnonzero(x < 9))
