"""What tiles mean, on every device."""

import math
from typing import TypeVar

import numpy as np
import pytest

import fourfold as ff
from fourfold import Array, Const, bf16, f16, f32, i8, i32, tile, u32

T, A = TypeVar("T"), TypeVar("A")


def whole(*shape, dtype=np.float32, seed=0, size=4):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-size, size + 1, shape).astype(dtype)


@ff.func
def loaded(x, row, col, ROWS: Const[int], COLS: Const[int], FLIPPED: Const[bool]):
    if FLIPPED:
        return tile.load(x, (col, row), (COLS, ROWS)).T
    return tile.load(x, (row, col), (ROWS, COLS))


@ff.kernel(block="THREADS")
def product(
    a: Array[T],
    b: Array[T],
    out: Array[A],
    depth: i32,
    SHAPE: Const[tuple],
    THREADS: Const[int],
    FLIPS: Const[tuple] = (False, False),
    STAGES: Const[int] = 0,
):
    row, col = ff.block_id(0) * SHAPE[0], ff.block_id(1) * SHAPE[1]
    acc = 0
    for k in tile.range(0, depth, SHAPE[2], stages=STAGES):
        left = loaded(a, row, k, SHAPE[0], SHAPE[2], FLIPS[0])
        acc = tile.dot(left, loaded(b, k, col, SHAPE[2], SHAPE[1], FLIPS[1]), acc)
    tile.store(out, (row, col), acc)


def check_product(m, n, k, shape, threads, type=f32, result=None, flips=(False, False), stages=0):
    a, b = whole(m, k, dtype=type.dtype), whole(k, n, dtype=type.dtype, seed=1)
    out = np.full((m, n), 99, (result or type.computed).dtype)
    given = (x.T.copy() if flip else x for x, flip in zip((a, b), flips, strict=True))
    product(*given, out, k, shape, threads, flips, stages, blocks=(-(-m // shape[0]), -(-n // shape[1])))
    np.testing.assert_array_equal(out, (a.astype(float) @ b.astype(float)).astype(out.dtype))


def tile_for(device):
    """Only matrix units need large tiles, and they take long elsewhere."""
    return ((128, 64, 64), 256) if device.backend == "cuda" else ((16, 16, 8), 16)


@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize("type", [f32, bf16], ids=str)
def test_products_in_each_orientation(device, type, flips):
    shape, threads = tile_for(device)
    check_product(2 * shape[0] + 16, shape[1] + 16, 5 * shape[2] + 8, shape, threads, type, type, flips)


@pytest.mark.parametrize("type", [f16, i8], ids=str)
def test_products_of_ragged_and_misaligned_arrays(device, type):
    shape, threads = tile_for(device)
    check_product(37, 19, 83, shape, threads, type)
    check_product(48, 32, 320, shape, threads, type, flips=(False, True))


@pytest.mark.parametrize("stages", [0, 1, 3])
@pytest.mark.parametrize("type", [f32, f16], ids=str)
def test_pipelined_loops_of_any_length(device, type, stages):
    shape, threads = tile_for(device)
    for passes in (0, 1, 2, 3, 4, 11):
        check_product(shape[0], shape[1], passes * shape[2], shape, threads, type, stages=stages)


@pytest.mark.parametrize(
    ("shape", "threads"),
    [
        ((6, 10, 3), 7),
        ((1, 24, 4), 32),
        ((8, 1, 8), 64),
        ((4, 4, 1), 64),
        ((8, 32, 4), 1),
        ((32, 64, 8), 256),
    ],
    ids=str,
)
def test_any_tile_suits_any_block(device, shape, threads):
    check_product(13, 44, 20, shape, threads)


@pytest.mark.parametrize(
    ("shape", "threads"),
    [
        ((64, 8, 64), 128),
        ((128, 256, 64), 128),
        ((192, 48, 32), 384),
        ((32, 24, 16), 64),
        ((256, 64, 128), 256),
    ],
    ids=str,
)
@pytest.mark.parametrize("architecture", [0, 80, 90])
def test_each_cuda_form_gives_the_same_product(cuda_as, architecture, shape, threads):
    if architecture == 0:
        shape = (*shape[:2], 8)
    with cuda_as(architecture):
        for flips in (False, True), (True, False):
            check_product(40 * shape[0] + 8, 4 * shape[1] + 8, 200, shape, threads, f16, flips=flips)


def test_elementwise_work_reductions_and_broadcasting(device):
    @ff.func
    def collatz_steps(n):
        steps = 0
        while n > 1:
            n = 3 * n + 1 if n % 2 else n // 2
            steps += 1
        return steps

    @ff.kernel(block=32)
    def run(x: Array[i32], bias: Array[i32], out: Array[i32], lines: Array[i32], total: Array[i32]):
        values = tile.load(x, (0, 0), (12, 24), other=1) + tile.load(bias, 0, 24)
        if values < 0:
            values = -values
        steps = collatz_steps(values) + tile.rows(12) * tile.cols(24)
        tile.store(out, (0, 0, 0), steps - tile.max(steps, 1) + tile.min(steps, 0))
        tile.store(out, (1, 0, 0), (steps - tile.sum(steps, 1)).T)
        tile.store(lines, 1, tile.sum(steps, axis=-1).T)
        everything = tile.sum(steps)
        ff.atomic_add(total, 1, tile.max(steps, 1))
        if ff.thread_id() == 5:
            total[0] = everything

    def reference(n):
        return 0 if n <= 1 else 1 + reference(3 * n + 1 if n % 2 else n // 2)

    x, bias = whole(11, 24, dtype=np.int32), whole(24, dtype=np.int32)
    out, lines, total = np.zeros((2, 24, 24), np.int32), np.zeros(12, np.int32), np.zeros(2, np.int32)
    run(x, bias, out, lines, total, blocks=1)
    steps = np.vectorize(reference)(abs(np.vstack([x, [1] * 24]) + bias)) + np.outer(range(12), range(24))
    np.testing.assert_array_equal(out[0, :12], steps - steps.max(1, keepdims=True) + steps.min(0))
    np.testing.assert_array_equal(out[1, :, :12], steps.T - steps.sum(1))
    assert not out[0, 12:].any() and not out[1, :, 12:].any()
    assert lines.tolist() == [0, *steps.sum(1)[:11]]
    assert total.tolist() == [steps.sum(), steps.max(1).sum()]


@pytest.mark.parametrize("type", [f32, f16], ids=str)
def test_gathered_rows_computed_operands_and_chained_products(device, type):
    (rows, size, _), threads = tile_for(device)

    @ff.kernel(block=threads)
    def run(x: Array[type], order: Array[i32], w: Array[type], out: Array[f32]):
        picked = tile.gather(order, tile.rows(rows), other=-1)
        acc, start = tile.zeros((rows, size)), 0
        while start < x.shape[1]:
            left = tile.gather(x, (picked, start + tile.cols(size)))
            right = type(2.0 * tile.load(w, (start, 0), (size, size)))
            start += size
            acc += tile.dot(left, right)
        hidden = type(max(acc, 0.0) % 4.0)
        tile.scatter(
            out, (picked, tile.cols(size)), tile.dot(hidden, tile.load(w, (0, 0), (size, size)), acc)
        )

    x, w = whole(200, 3 * size, dtype=type.dtype), whole(3 * size, size, dtype=type.dtype)
    order, out = (
        np.random.default_rng(0).permutation(200)[: rows - 3].astype(np.int32),
        np.zeros((200, size), "f"),
    )
    run(x, order, w, out, blocks=1)
    expected, first = np.zeros(out.shape), x[order].astype(float) @ (2.0 * w)
    expected[order] = first + (np.maximum(first, 0) % 4) @ w[:size].astype(float)
    np.testing.assert_array_equal(out, expected)


def test_a_box_of_several_axes_pads_a_convolution(device):
    (rows, size, _), threads = tile_for(device)
    box = (rows // 16, 2, 8, size)

    @ff.kernel(block=threads)
    def run(x: Array[f16], w: Array[f16], out: Array[f16]):
        y, col = ff.block_id(0) * 2, ff.block_id(1) * 8
        acc = 0.0
        for tap in range(9):
            pixels = tile.load(x, (0, y + tap // 3 - 1, col + tap % 3 - 1, 0), box)
            acc += tile.dot(pixels, tile.load(w, (tap, 0, 0), (size, size)))
        tile.store(out, (0, y, col, 0), acc, box)

    x, w = (
        whole(box[0], 5, 11, size, dtype=np.float16, size=1),
        whole(9, size, size, dtype=np.float16, size=1),
    )
    out, padded = np.zeros_like(x), np.pad(x.astype(float), [(0, 0), (1, 1), (1, 1), (0, 0)])
    run(x, w, out, blocks=(3, 2))
    np.testing.assert_array_equal(out, sum(padded[:, t // 3 :, t % 3 :][:, :5, :11] @ w[t] for t in range(9)))


def test_packed_and_semiring_products(device):
    (rows, cols, _), threads = tile_for(device)

    @ff.kernel(block=threads)
    def packed(a: Array[u32], b: Array[u32], out: Array[i32]):
        acc = 0
        for k in range(0, a.shape[1], 32):
            acc += tile.dot4(
                tile.load(a, (0, k), (rows, 32)) & 0xF0F0F0F0, tile.load(b, (0, k), (cols, 32)).T
            )
        tile.store(out, (0, 0), acc)

    a, b = whole(rows, 400, dtype=np.int8, size=127), whole(cols, 400, dtype=np.int8, size=127, seed=1)
    out = np.zeros((rows, cols), np.int32)
    packed(a.view(np.uint32), b.view(np.uint32), out, blocks=1)
    np.testing.assert_array_equal(out, (a & -16).astype(int) @ b.T.astype(int))

    @ff.func
    def shorter(best, x, y):
        return min(best, x + y)

    @ff.kernel(block=16)
    def square(paths: Array[f32]):
        known = tile.load(paths, (0, 0), (8, 8), math.inf)
        for _ in range(2):
            known = tile.contract(known, known, known, shorter)
        tile.store(paths, (0, 0), known)

    paths = expected = abs(whole(7, 7, size=50))
    for _ in range(2):
        expected = np.minimum(expected, (expected[:, :, None] + expected).min(1))
    square(paths, blocks=1)
    np.testing.assert_array_equal(paths, expected)


def test_tiles_mix_with_threads_through_shared_memory(device):
    @ff.kernel(block=32)
    def run(out: Array[f32]):
        table = ff.shared(f32, (4, 8))
        table[ff.thread_id() // 8, ff.thread_id() % 8] = ff.thread_id() + ff.block_sum(1.0)
        values = tile.load(table, (0, 0), (4, 8))
        tile.store(table, (0, 0), tile.dot(values, values.T))
        ff.barrier()
        out[ff.thread_id()] = table[ff.thread_id() // 8, ff.thread_id() % 8]

    out, expected = np.zeros(32, np.float32), np.arange(32.0).reshape(4, 8) + 32
    run(out, blocks=1)
    expected[:, :4] = expected @ expected.T
    np.testing.assert_array_equal(out, expected.ravel())
