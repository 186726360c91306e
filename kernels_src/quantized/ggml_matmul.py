"""Products with a matrix that stays in one of GGML's block formats."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, tile, u8

from ..arguments import as_rows, row_length
from .formats import FLOATS, VALUES, blocks_in_row, format_name, value_at
from .ggml_matvec import multiply_vectors
from .tiling import cpu_threads, has_matrix_units

__all__ = ["quantized_matmul"]

T = TypeVar("T")
# Up to this batch, reading the weights once for each item is quicker than tiles.
_MAX_VECTORS = 8


@ff.kernel(block="THREADS")
def matmul_blocks(
    x: Array[T],
    weights: Array[u8],
    out: Array[T],
    FORMAT: Const[str],
    BM: Const[int],
    BN: Const[int],
    BK: Const[int],
    THREADS: Const[int],
) -> None:
    """out = x @ T(weights).T. Launch with blocks=(ceil(rows / BN), ceil(batch / BM))."""
    row, item = ff.block_id(0) * BN, ff.block_id(1) * BM
    rows = min(row + tile.rows(BN), weights.shape[0] - 1)
    acc = tile.zeros((BM, BN))
    for k in range(0, x.shape[1], BK):
        cols = k + tile.cols(BK)
        block = min(cols // VALUES, x.shape[1] // VALUES - 1)
        values = value_at(weights, rows, block, cols % VALUES, FORMAT)
        values = values if BK <= VALUES or cols < x.shape[1] else 0.0
        items, rounded = tile.load(x, (item, k), (BM, BK)), x.dtype(values).T
        if x.dtype is f32:
            # Summing each slice apart loses a quarter as much to rounding as one long sum.
            part = tile.dot(items, rounded)
            acc += part
        else:
            acc += tile.dot(items, rounded)
    tile.store(out, (item, row), acc)


matmul_q4_0_f32 = matmul_blocks.specialize(T=f32, FORMAT="Q4_0", BM=32, BN=32, BK=16, THREADS=64)


def quantized_matmul(x: Any, weights: Any, format: Any, *, out: Any = None) -> Any:
    """`x @ dequantize(weights, format).T`, summed in f32, with no copy of the weights as floats."""
    op = "quantized_matmul"
    format = format_name(op, format)
    call = ff.Operands(op, x=x, weights=weights, out=out)
    x, weights = call.arrays
    cols, blocks = row_length(op, "x", x, FLOATS), blocks_in_row(op, "weights", weights, format)
    if weights.ndim != 2:
        raise ValueError(f"{op}: 'weights' must have two axes, not shape {weights.shape}")
    if cols != blocks * VALUES:
        raise ValueError(f"{op}: a row of 'x' has {cols} values, but one of 'weights' has {blocks * VALUES}")
    result = call.output((*x.shape[:-1], len(weights)), x.dtype)
    if result.size and not cols:
        result[...] = 0
    elif result.size:
        _multiply(as_rows(x), weights, as_rows(result), format)
    return call.finish()


def _multiply(x: ff.DeviceArray, weights: ff.DeviceArray, out: ff.DeviceArray, format: str) -> None:
    (batch, rows), device = out.shape, out.device
    if batch <= _MAX_VECTORS:
        multiply_vectors(x, weights, out, format)
        return
    if has_matrix_units(device) and x.dtype.itemsize == 2:
        sizes = (64, 64, 64, 128) if batch <= 64 else (256, 64, 64, 256)
    else:
        sizes = (64, 64, 16, 256) if device.kind == "gpu" else (32, 32, 32, cpu_threads(device))
    matmul_blocks(x, weights, out, format, *sizes, blocks=(-(-rows // sizes[1]), -(-batch // sizes[0])))
