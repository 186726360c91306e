"""A matrix in one of GGML's block formats times a vector, in about two instructions for each weight.

A thread takes the same block of several rows. It turns that block's 32 values of the vector into 22-bit fixed
point once, as three signed bytes each, and then needs only `dot4_i8` on the codes.
"""

from __future__ import annotations

import contextlib
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f16, f32, i32, u32

from .formats import BLOCK_BYTES, VALUES, magnitude

T = TypeVar("T")
W = TypeVar("W")
_CODE_WORDS = {"Q4_0": 4, "Q4_1": 4, "Q8_0": 8}
# Adding this to a number below 2^21 rounds it, and leaves its digits, plus 128, 128 and 64, in the low bytes.
_ROUNDER = 1.5 * 2**23 + 0x8080
# How many threads have room for their registers on one multiprocessor, and how many of those a large GPU has.
_RESIDENT_THREADS, _USUAL_MULTIPROCESSORS = 768, 128


@ff.func
def word_at(weights: Any, row: i32, index: i32) -> u32:
    """A row of bytes may end in mid-word. The rest of that word is then any bits."""
    if weights.dtype is u32:
        return u32(weights[row, index])
    word = u32(0)
    for byte in ff.unroll(range(4)):
        word |= u32(weights[row, min(4 * index + byte, weights.shape[1] - 1)]) << 8 * byte
    return word


@ff.func
def fetch(weights: Any, row: i32, block: i32, words: Any, SLOT: Const[int], FORMAT: Const[str]) -> None:
    """Load the words that a block lies in."""
    first = block * (BLOCK_BYTES[FORMAT] // 2) // 2
    for k in ff.unroll(range(1 + _CODE_WORDS[FORMAT])):
        words[SLOT, k] = word_at(weights, min(row, weights.shape[0] - 1), first + k)


@ff.func
def is_turned(block: i32, FORMAT: Const[str]) -> bool:
    """Whether a block's codes start in mid-word. To save shifting them all, their first two bytes go last."""
    return FORMAT != "Q4_1" and block % 2 == 0


@ff.func
def to_digits(x: Any, item: i32, block: i32, digits: Any, FORMAT: Const[str]) -> f32:
    """Fill digits[place, :] with a block of `x` in base 256, in the order of the codes. Returns the unit."""
    BYTES, values, peak = 4 * _CODE_WORDS[FORMAT], ff.local(f32, VALUES), u32(0)
    for k in ff.unroll(range(VALUES)):
        values[k] = x[item, block * VALUES + k]
        peak = max(peak, magnitude(values[k]))
    exponent = max(peak >> 23, 21)
    inverse, bits = ff.bitcast(274 - exponent << 23, f32), ff.local(u32, 4)
    for word in ff.unroll(range(8)):
        for k in ff.unroll(range(4)):
            AT = 4 * word + k
            # Both are read first, so that the choice is no branch.
            turned, plain = values[AT // BYTES * BYTES + (AT + 2) % BYTES], values[AT]
            value = turned if is_turned(block, FORMAT) else plain
            bits[k] = ff.bitcast(value * inverse + _ROUNDER, u32)
        even, odd = bits[0] & 0xFFFF | bits[2] << 16, bits[1] & 0xFFFF | bits[3] << 16
        top = bits[0] >> 16 & 0xFF | bits[2] & 0xFF0000 | (bits[1] >> 16 & 0xFF | bits[3] & 0xFF0000) << 8
        digits[0, word] = (even & 0x00FF00FF | odd << 8 & 0xFF00FF00) ^ 0x80808080
        digits[1, word] = (even >> 8 & 0x00FF00FF | odd & 0xFF00FF00) ^ 0x80808080
        digits[2, word] = top + 0x40404040 ^ 0x80808080
    return f32(ff.bitcast(exponent - 20 << 23 if exponent < 255 else 0x7FC00000, f32))


@ff.func
def dot_digits(codes: Any, digits: Any, start: tuple[i32, i32]) -> tuple[i32, i32]:
    """The sum for the lowest digit, and that for the two above it."""
    (low, middle), high = start, 0
    for word in ff.unroll(range(8)):
        low = ff.dot4_i8(codes[word], digits[0, word], low)
        middle = ff.dot4_i8(codes[word], digits[1, word], middle)
        high = ff.dot4_i8(codes[word], digits[2, word], high)
    return low, 256 * high + middle


@ff.func
def unpack(words: Any, SLOT: Const[int], block: i32, codes: Any, FORMAT: Const[str]) -> u32:
    """Fill `codes` with a byte for each of a fetched block's. Returns its scale, below any minimum."""
    header, from_header = words[SLOT, 0], u32(0xFFFF0000) if is_turned(block, FORMAT) else u32(0)
    for k in ff.unroll(range(_CODE_WORDS[FORMAT])):
        word = words[SLOT, 1 + k]
        if k == _CODE_WORDS[FORMAT] - 1:
            word = word & ~from_header | header & from_header
        if FORMAT == "Q8_0":
            codes[k] = word
        else:
            codes[k], codes[4 + k] = word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F
    return u32(header if FORMAT == "Q4_1" else header >> u32(16 * (block % 2)))


@ff.func
def sum_rows(totals: Any, ROWS: Const[int], THREADS: Const[int]) -> f32:
    """Gives thread r the sum of totals[r, :], in far fewer steps than a `block_sum` for each row."""
    SHARE = THREADS // (4 if ROWS <= 4 else 8 if ROWS <= 8 else 16 if ROWS <= 16 else 32)
    thread, sums = ff.thread_id(), ff.shared(f32, (SHARE, ROWS))
    row, lane, total = thread // SHARE, thread % SHARE, 0.0
    ff.barrier()
    if row < ROWS:
        for k in range(THREADS // SHARE):
            # Each row starts at another bank.
            total += totals[row, ((k + row) * SHARE + lane) % THREADS]
        sums[lane, row] = total
    ff.barrier()
    total = 0.0
    if thread < ROWS:
        for k in range(SHARE):
            total += sums[k, thread]
    return total


@ff.kernel(block="THREADS")
def matvec_blocks(
    x: Array[T],
    weights: Array[W],
    out: Array[T],
    FORMAT: Const[str],
    ROWS: Const[int],
    AHEAD: Const[int],
    THREADS: Const[int],
) -> None:
    """out[item] = weights @ x[item]. Launch with blocks=(ceil(rows / ROWS), batch).

    `weights` is bytes or, if its rows are whole words, u32. The loads of `AHEAD` rows are always in flight.
    """
    assert ROWS % AHEAD == 0 and min(THREADS, 32) >= ROWS and THREADS & THREADS - 1 == 0
    top, item, thread = ff.block_id(0) * ROWS, ff.block_id(1), ff.thread_id()
    totals, words = ff.shared(f32, (ROWS, THREADS)), ff.local(u32, (AHEAD, 1 + _CODE_WORDS[FORMAT]))
    digits, codes = ff.local(u32, (3, 8)), ff.local(u32, 8)
    for r in range(ROWS):
        totals[r, thread] = 0.0
    for block in range(thread, x.shape[1] // VALUES, THREADS):
        for slot in ff.unroll(range(AHEAD)):
            fetch(weights, top + slot, block, words, slot, FORMAT)
        unit = to_digits(x, item, block, digits, FORMAT)
        for k in ff.unroll(range(8)):
            codes[k] = 0x01010101
        sum_low, sum_high = dot_digits(codes, digits, (0, 0))
        bias = (-8 * sum_low, -8 * sum_high) if FORMAT == "Q4_0" else (0, 0)
        for first in range(0, ROWS, AHEAD):
            for slot in ff.unroll(range(AHEAD)):
                header = unpack(words, slot, block, codes, FORMAT)
                if first + AHEAD < ROWS:
                    fetch(weights, top + first + AHEAD + slot, block, words, slot, FORMAT)
                low, high = dot_digits(codes, digits, bias)
                product = ff.bitcast(header, f16) * (256.0 * f32(high) + f32(low))
                if FORMAT == "Q4_1":
                    product += ff.bitcast(header >> 16, f16) * f32(256 * sum_high + sum_low)
                totals[first + slot, thread] += product * unit
    total = sum_rows(totals, ROWS, THREADS)
    if thread < min(ROWS, weights.shape[0] - top):
        out[item, top + thread] = total


matvec_q4_0_f32 = matvec_blocks.specialize(T=f32, W=u32, FORMAT="Q4_0", ROWS=16, AHEAD=2, THREADS=64)


def multiply_vectors(x: ff.DeviceArray, weights: ff.DeviceArray, out: ff.DeviceArray, format: str) -> None:
    (batch, rows), blocks = out.shape, x.shape[1] // VALUES
    if out.device.kind == "gpu":
        threads = 128 if blocks > 64 else 64 if blocks > 32 else 32
        sizes = _rows_together(out.device, rows * batch, threads), 4, threads
    else:
        sizes = 12, 2, 16
    with contextlib.suppress(ValueError):
        weights = weights.view(u32)
    matvec_blocks(x, weights, out, format, *sizes, blocks=(-(-rows // sizes[0]), batch))


def _rows_together(device: Any, rows: int, threads: int) -> int:
    """Enough for all blocks to run at once, as a few that came late would each wait on memory alone."""
    resident = int(device.target.multiprocessors or _USUAL_MULTIPROCESSORS) * _RESIDENT_THREADS // threads
    return min(4 * -(-rows // (4 * resident)), 32, int(device.limits.max_shared_bytes) // (32 * threads) * 4)
