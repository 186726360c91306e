"""Sums over each run of rows: of the rows themselves, and of their outer products."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, tile

from .tilings import count

T = TypeVar("T", bound=float)
Total = TypeVar("Total", bound=float)
Offset = TypeVar("Offset", bound=int)
# The rows that a block adds at each step, its columns, and its threads. Rows are most, as runs may be few.
_GPU_SUMS, _CPU_SUMS = (64, 32, 256), (8, 32, 32)


@ff.func
def _run(offsets: Any, number: i32, rows: i32) -> tuple[i32, i32]:
    """Wrong offsets are reported elsewhere. Here they only have to stay in bounds."""
    return ff.clamp(i32(offsets[number]), 0, rows), ff.clamp(i32(offsets[number + 1]), 0, rows)


@ff.kernel(block="THREADS")
def run_products(
    a: Array[T], b: Array[T], offsets: Array[Offset], out: Array[T], TILE: Const[Any], THREADS: Const[int]
) -> None:
    """out[i] = a[run].T @ b[run], for the ith run. Launch (runs, tiles down, tiles across) blocks."""
    run, row, col = ff.block_id(0), ff.block_id(1) * TILE[0], ff.block_id(2) * TILE[1]
    first, end = _run(offsets, run, len(a))
    total = 0.0
    for start in range(first, end, TILE[2]):
        line = start + tile.rows(TILE[2]) if tile.rows(TILE[2]) < end - start else -1
        left = tile.gather(a, (line, row + tile.cols(TILE[0])))
        right = tile.gather(b, (line, col + tile.cols(TILE[1])))
        total = tile.dot(right.T, left, total) if TILE[3] else tile.dot(left.T, right, total)
    if TILE[3]:
        tile.scatter(out, (run, row + tile.cols(TILE[0]), col + tile.rows(TILE[1])), total)
    else:
        tile.store(out, (run, row, col), total)


@ff.kernel(block="THREADS")
def run_sums(
    x: Array[T],
    order: Array[i32],
    offsets: Array[Offset],
    out: Array[Total],
    ROWS: Const[int],
    COLS: Const[int],
    THREADS: Const[int],
    ORDERED: Const[bool],
) -> None:
    """out[i] = the sum of the ith run of x, or with ORDERED of x[order].

    Launch (runs, ceil(columns / COLS)) blocks.
    """
    run, col = ff.block_id(0), ff.block_id(1) * COLS
    first, end = _run(offsets, run, len(x))
    total = tile.zeros((ROWS, COLS), x.dtype)
    for start in range(first, end, ROWS):
        line = start + tile.rows(ROWS)
        source = tile.gather(order, (line,)) if ORDERED else line
        total += tile.gather(x, (source if line < end else -1, col + tile.cols(COLS)))
    tile.store(out, (run, col), tile.sum(total, 0))


def sum_runs(call: ff.Operands, x: Any, order: Any, offsets: Any, out: ff.DeviceArray) -> None:
    rows, cols, threads = _GPU_SUMS if call.device.kind == "gpu" else _CPU_SUMS
    arrays = x, call.empty((1,), i32) if order is None else order, offsets, out
    run_sums(*arrays, rows, cols, threads, order is not None, blocks=(len(out), count(out.shape[1], cols)))


run_products_f32 = run_products.specialize(T=f32, Offset=i32, TILE=(64, 64, 8, False), THREADS=128)
run_sums_f32 = run_sums.specialize(T=f32, Total=f32, Offset=i32, ROWS=8, COLS=32, THREADS=64, ORDERED=True)
