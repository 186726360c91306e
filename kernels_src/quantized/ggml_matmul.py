"""Products with a matrix that stays in one of GGML's block formats."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, tile, u8, u32

from ..arguments import as_rows, row_length
from .formats import BLOCK_BYTES, FLOATS, VALUES, blocks_in_row, format_name, value_at
from .tiling import has_matrix_units

__all__ = ["quantized_matmul"]

T = TypeVar("T")
W = TypeVar("W")
# Up to this batch, reading the weights once for each item is quicker than tiles.
_MAX_VECTORS = 8
_CODE_BITS = {"Q4_0": 4, "Q4_1": 4, "Q8_0": 8}
_CODE_BIAS = {"Q4_0": 8, "Q4_1": 0, "Q8_0": 128}


@ff.func
def word_at(weights: Any, row: i32, start: i32, COUNT: Const[int] = 4) -> u32:
    """`COUNT` bytes from `start`, in an array of bytes."""
    word = u32(0)
    for k in ff.unroll(range(COUNT)):
        word |= u32(weights[row, start + k]) << 8 * k
    return word


@ff.func
def read_block(weights: Any, row: i32, block: i32, codes: Any, FORMAT: Const[str]) -> u32:
    """Fill `codes` with a block's words, and return its header.

    Where blocks take an odd number of half words, the codes of every other one start in mid-word. They are
    not shifted into line: their first two bytes come last instead.
    """
    COUNT = _CODE_BITS[FORMAT]
    if weights.dtype is u8:
        start = block * BLOCK_BYTES[FORMAT]
        for k in ff.unroll(range(COUNT)):
            codes[k] = word_at(weights, row, start + BLOCK_BYTES[FORMAT] - 4 * (COUNT - k))
        return word_at(weights, row, start)
    first = block * (BLOCK_BYTES[FORMAT] // 2) // 2
    header = weights[row, first]
    for k in ff.unroll(range(COUNT)):
        codes[k] = weights[row, first + 1 + k]
    if FORMAT != "Q4_1":
        shared = u32(0xFFFF0000) if block % 2 == 0 else u32(0)
        codes[COUNT - 1] = codes[COUNT - 1] & ~shared | header & shared
        header >>= u32(16 * (block % 2))
    return header


@ff.func
def code_in(word: u32, FIELD: Const[int], unit: u32, FORMAT: Const[str]) -> f32:
    """A word's code, less its bias. Masking it into a float's fraction is quicker than converting it."""
    BITS = _CODE_BITS[FORMAT]
    SHIFT = FIELD * BITS % 16
    half = (word ^ 0x80808080 if FORMAT == "Q8_0" else word) >> FIELD * BITS - SHIFT
    biased = ff.bitcast(half & (2**BITS - 1 << SHIFT) | unit - (SHIFT << 23), f32)
    return biased - (2.0 ** (23 - SHIFT) + _CODE_BIAS[FORMAT])


@ff.kernel(block="THREADS")
def matvec_blocks(
    x: Array[T], weights: Array[W], out: Array[T], FORMAT: Const[str], ROWS: Const[int], THREADS: Const[int]
) -> None:
    """out[item] = weights @ x[item]. Launch with blocks=(ceil(rows / ROWS), batch).

    `weights` is bytes or, if its rows are whole words, u32. A thread keeps 32 values of `x` for all its rows.
    """
    top, item = ff.block_id(0) * ROWS, ff.block_id(1)
    WORDS, FIELDS = _CODE_BITS[FORMAT], 32 // _CODE_BITS[FORMAT]
    # The bits of 2^23. Seen as a constant, it would cost an instruction for each weight.
    unit = u32(0x4B000000) | u32(ff.grid_size(0)) >> 31
    totals = ff.local(f32, ROWS)
    for block in range(ff.thread_id(), x.shape[1] // VALUES, THREADS):
        plain, values, codes = ff.local(f32, VALUES), ff.local(f32, VALUES), ff.local(u32, WORDS)
        total_x = 0.0
        for k in ff.unroll(range(VALUES)):
            plain[k] = x[item, block * VALUES + k]
            total_x += plain[k]
        is_turned = weights.dtype is u32 and FORMAT != "Q4_1" and block % 2 == 0
        for k in ff.unroll(range(VALUES)):
            BYTE, HIGH = k * 4 // FIELDS, k % (FIELDS // 4) * 16
            values[k] = plain[(BYTE + 2) % (4 * WORDS) + HIGH] if is_turned else plain[BYTE + HIGH]
        for r in ff.unroll(range(ROWS)):
            header = read_block(weights, min(top + r, weights.shape[0] - 1), block, codes, FORMAT)
            total = 0.0
            for k in ff.unroll(range(VALUES)):
                total += code_in(codes[k // FIELDS], k % FIELDS, unit, FORMAT) * values[k]
            totals[r] += ff.bitcast(header, ff.f16) * total
            if FORMAT == "Q4_1":
                totals[r] += ff.bitcast(header >> 16, ff.f16) * total_x
    partials = ff.shared(f32, (ROWS, THREADS))
    for r in ff.unroll(range(ROWS)):
        partials[r, ff.thread_id()] = totals[r]
    ff.barrier()
    # One pass through shared memory is far fewer steps than a block's sum for each row.
    SHARE = THREADS // ROWS
    own, lane = ff.thread_id() // SHARE, ff.thread_id() % SHARE
    total = 0.0
    for k in ff.unroll(range(ROWS)):
        total += partials[own, (k + own) % ROWS * SHARE + lane]
    sums = ff.shared(f32, (SHARE, ROWS))
    sums[lane, own] = total
    ff.barrier()
    if ff.thread_id() < min(ROWS, weights.shape[0] - top):
        total = 0.0
        for k in ff.unroll(range(SHARE)):
            total += sums[k, ff.thread_id()]
        out[item, top + ff.thread_id()] = total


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
    """out = x @ weights.T, each weight rounded to T. Launch with blocks=(ceil(rows / BN), ceil(batch / BM))."""
    row, item = ff.block_id(0) * BN, ff.block_id(1) * BM
    rows = min(row + tile.rows(BN), weights.shape[0] - 1)
    acc = tile.zeros((BM, BN))
    for k in range(0, x.shape[1], BK):
        cols = k + tile.cols(BK)
        block = min(cols // VALUES, x.shape[1] // VALUES - 1)
        values = value_at(weights, rows, block, cols % VALUES, FORMAT)
        values = values if BK <= VALUES or cols < x.shape[1] else 0.0
        acc += tile.dot(tile.load(x, (item, k), (BM, BK)), x.dtype(values).T)
    tile.store(out, (item, row), acc)


matvec_q4_0_f32 = matvec_blocks.specialize(T=f32, W=u32, FORMAT="Q4_0", ROWS=4, THREADS=64)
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
        together, threads = (8, 128) if device.kind == "gpu" else (2, 16)
        matvec_blocks(x, _as_words(weights), out, format, together, threads, blocks=(-(-rows // together), batch))
        return
    if has_matrix_units(device) and x.dtype.itemsize == 2:
        sizes = (64, 64, 64, 128) if batch <= 64 else (256, 64, 64, 256)
    else:
        sizes = (64, 64, 16, 256) if device.kind == "gpu" else (32, 32, 16, 64)
    matmul_blocks(x, weights, out, format, *sizes, blocks=(-(-rows // sizes[1]), -(-batch // sizes[0])))


def _as_words(weights: ff.DeviceArray) -> ff.DeviceArray:
    """The same memory as u32, if its rows are whole, aligned words."""
    try:
        return weights.view(u32)
    except ValueError:
        return weights
