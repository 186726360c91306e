"""Products with a matrix that stays in one of GGML's block formats."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f16, f32, i32, tile, u8, u32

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
def word_at(weights: Any, row: i32, index: i32) -> u32:
    """Past the row's end it gives some other bits of the row."""
    last = weights.shape[1] - 1
    if weights.dtype is u32:
        return weights[row, min(index, last)]
    word = u32(0)
    for byte in ff.unroll(range(4)):
        word |= u32(weights[row, min(4 * index + byte, last)]) << 8 * byte
    return word


@ff.func
def code_in(word: u32, FIELD: Const[int], unit: u32, FORMAT: Const[str]) -> f32:
    """A word's code, less its bias. Masking it into a float's fraction is quicker than converting it."""
    BITS = _CODE_BITS[FORMAT]
    SHIFT = FIELD * BITS % 16
    half = (word ^ 0x80808080 if FORMAT == "Q8_0" else word) >> FIELD * BITS - SHIFT
    biased = ff.bitcast(half & (2**BITS - 1 << SHIFT) | unit - (SHIFT << 23), f32)
    return biased - (2.0 ** (23 - SHIFT) + _CODE_BIAS[FORMAT])


@ff.func
def is_turned(FORMAT: Const[str]) -> bool:
    """Whether the codes of this thread's block start in mid-word. If so, their first two bytes go last."""
    return FORMAT != "Q4_1" and ff.thread_id() % 2 == 0


@ff.func
def dot_block(staged: Any, start: i32, values: Any, total_x: f32, unit: u32, FORMAT: Const[str]) -> f32:
    """This thread's block of the row staged at `start`, times `values`, which are in the order of its codes."""
    WORDS, FIELDS = _CODE_BITS[FORMAT], 32 // _CODE_BITS[FORMAT]
    first = start + ff.thread_id() * BLOCK_BYTES[FORMAT] // 4
    header, total = staged[first], 0.0
    for w in ff.unroll(range(WORDS)):
        word = staged[first + 1 + w]
        if w == WORDS - 1:
            from_header = u32(0xFFFF0000) if is_turned(FORMAT) else u32(0)
            word = word & ~from_header | header & from_header
        for field in ff.unroll(range(FIELDS)):
            total += code_in(word, field, unit, FORMAT) * values[w * FIELDS + field]
    if FORMAT == "Q4_1":
        return ff.bitcast(header, f16) * total + ff.bitcast(header >> 16, f16) * total_x
    return ff.bitcast(header >> u32(16 * (ff.thread_id() % 2)), f16) * total


@ff.func
def stage(
    weights: Any, top: i32, part: i32, staged: Any, WHOLE: Const[bool], VECTORS: Const[int], TURNS: Const[int]
) -> None:
    """Copy one part of each row from `top` on, `VECTORS` times 16 bytes long, with all loads in flight at once."""
    words = ff.local(u32, (TURNS, 4))
    for turn in ff.unroll(range(TURNS)):
        r, vector = divmod(turn * ff.block_size() + ff.thread_id(), VECTORS)
        row, first = min(top + r, weights.shape[0] - 1), part * VECTORS + vector
        start = 4 * (min(first, weights.shape[1] // 4 - 1) if WHOLE else first)
        for k in ff.unroll(range(4)):
            words[turn, k] = weights[row, start + k] if WHOLE else word_at(weights, row, start + k)
    ff.barrier()
    for turn in ff.unroll(range(TURNS)):
        for k in ff.unroll(range(4)):
            staged[4 * (turn * ff.block_size() + ff.thread_id()) + k] = words[turn, k]
    ff.barrier()


@ff.func
def sum_rows(totals: Any, ROWS: Const[int], THREADS: Const[int]) -> f32:
    """Gives thread r the sum of totals[r, :], in far fewer steps than a `block_sum` for each row."""
    SHARE, thread, sums = THREADS // ROWS, ff.thread_id(), ff.shared(f32, THREADS)
    ff.barrier()
    row, lane, total = thread // SHARE, thread % SHARE, 0.0
    for k in range(ROWS):
        # Each row starts at another bank.
        total += totals[row, (k + row) % ROWS * SHARE + lane]
    sums[lane * ROWS + row] = total
    ff.barrier()
    total = 0.0
    if thread < ROWS:
        for k in range(SHARE):
            total += sums[k * ROWS + thread]
    return total


@ff.kernel(block="THREADS")
def matvec_blocks(
    x: Array[T],
    weights: Array[W],
    out: Array[T],
    FORMAT: Const[str],
    WHOLE: Const[bool],
    ROWS: Const[int],
    THREADS: Const[int],
) -> None:
    """out[item] = weights @ x[item]. Launch with blocks=(ceil(rows / ROWS), batch); 8 divides ROWS.

    `weights` is bytes, or u32; `WHOLE` says that it is u32 in rows of whole 16-byte vectors. They pass through shared
    memory so that the loads are wide. Each thread then takes the same block of every row.
    """
    top, item, thread = ff.block_id(0) * ROWS, ff.block_id(1), ff.thread_id()
    BYTES, VECTORS = 4 * _CODE_BITS[FORMAT], THREADS * BLOCK_BYTES[FORMAT] // 16
    blocks, last_row = x.shape[1] // VALUES, weights.shape[0] - 1
    # Always the bits of 2^23. Seen as a constant, it would cost an instruction for each weight.
    unit = u32(max(last_row, 0x4B000000))
    staged, totals = ff.shared(u32, ROWS * 4 * VECTORS), ff.shared(f32, (ROWS, THREADS))
    plain, values = ff.local(f32, VALUES), ff.local(f32, VALUES)
    for r in range(ROWS):
        totals[r, thread] = 0.0
    for part in range((blocks + THREADS - 1) // THREADS):
        block, total_x = part * THREADS + thread, 0.0
        for k in ff.unroll(range(VALUES)):
            plain[k] = x[item, min(block, blocks - 1) * VALUES + k]
            total_x += plain[k]
        stage(weights, top, part, staged, WHOLE, VECTORS, ROWS * VECTORS // THREADS)
        for k in ff.unroll(range(VALUES)):
            BYTE, HIGH = k * BYTES // VALUES, k % (VALUES // BYTES) * 16
            values[k] = plain[(BYTE + 2) % BYTES + HIGH] if is_turned(FORMAT) else plain[BYTE + HIGH]
        # A branch here would draw the loads of `x` down into it, behind the barriers.
        kept = ~u32(0) if block < blocks else u32(0)
        for r in range(ROWS):
            product = dot_block(staged, r * 4 * VECTORS, values, total_x, unit, FORMAT)
            totals[r, thread] += ff.bitcast(ff.bitcast(product, u32) & kept, f32)
    total = sum_rows(totals, ROWS, THREADS)
    if thread < ROWS and top + thread <= last_row:
        out[item, top + thread] = total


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


matvec_q4_0_f32 = matvec_blocks.specialize(T=f32, W=u32, FORMAT="Q4_0", WHOLE=False, ROWS=8, THREADS=64)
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
        words, blocks = _as_words(weights), x.shape[1] // VALUES
        is_roomy = device.kind == "gpu" and device.limits.max_shared_bytes >= 40 * 1024
        threads = 32 if blocks <= 32 or not is_roomy else 64 if blocks <= 64 else 128
        is_whole = words is not weights and words.shape[1] % 4 == 0
        matvec_blocks(x, words, out, format, is_whole, 8, threads, blocks=(-(-rows // 8), batch))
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
