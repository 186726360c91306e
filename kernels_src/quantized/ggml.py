"""To and from GGML's block formats, with the very bits that GGML's reference code gives."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, u8, u32

from ..arguments import row_length
from .formats import (
    BLOCK_BYTES,
    FLOATS,
    HEADER_BYTES,
    VALUES,
    blocks_in_row,
    format_name,
    magnitude,
    value_at,
)

__all__ = ["dequantize", "quantize"]

T = TypeVar("T")
_SIGN, _INFINITY, _LEADING_ONE = 0x80000000, 0x7F800000, 0x800000


@ff.func
def divide(a: f32, b: f32) -> f32:
    """`a / b` correctly rounded, which not every device's own is. It takes subnormals as zero."""
    top, bottom = magnitude(a), magnitude(b)
    rest, divisor = top % _LEADING_ONE + _LEADING_ONE, bottom % _LEADING_ONE + _LEADING_ONE
    exponent = i32(top >> 23) - i32(bottom >> 23) + 127
    if rest < divisor:
        rest, exponent = rest << 1, exponent - 1
    quotient, rest = u32(1), rest - divisor
    for _ in ff.unroll(range(3)):
        quotient, rest = (quotient << 8) + (rest << 8) // divisor, (rest << 8) % divisor
    # One bit is left to round by. No quotient of two floats lies just half way.
    bits = (u32(exponent - 1) << 23) + (quotient + 1 >> 1)
    if top >= _INFINITY:
        bits = top
    elif top < _LEADING_ONE or bottom < _LEADING_ONE or bottom >= _INFINITY or exponent < 1:
        bits = 0
    return f32(ff.bitcast(bits | (ff.bitcast(a, u32) ^ ff.bitcast(b, u32)) & _SIGN, f32))


@ff.func
def rounded(x: f32) -> f32:
    """`x`, by way of an integer step that changes no number, so that no compiler can fuse across it."""
    return f32(ff.bitcast(min(ff.bitcast(x, i32), _INFINITY + 1), f32))


@ff.func
def code_of(x: f32, least: f32, inverse: f32, FORMAT: Const[str]) -> i32:
    if FORMAT == "Q8_0":
        # Halves round away from zero.
        halves = i32(2.0 * rounded(x * inverse))
        return (halves + 1 if halves > 0 else halves) >> 1
    if FORMAT == "Q4_0":
        return min(i32(rounded(x * inverse) + 8.5), 15)
    return min(i32(rounded(rounded(x - least) * inverse) + 0.5), 15)


@ff.func
def store_half(data: Array[u8], block: i32, start: i32, value: f32) -> None:
    """The bytes of the nearest f16."""
    size = magnitude(value)
    if size > _INFINITY:
        bits = u32(0x7E00)
    elif abs(value) < 2.0**-14:
        bits = u32(round(abs(value) * 2.0**24))
    else:
        bits = min(size - (127 - 15 << 23) + 0xFFF + (size >> 13 & 1) >> 13, 0x7C00)
    bits |= ff.bitcast(value, u32) >> 31 << 15
    data[block, start], data[block, start + 1] = i32(bits), i32(bits >> 8)


@ff.kernel
def quantize_blocks(x: Array[T], data: Array[u8], FORMAT: Const[str]) -> None:
    """Each row of `x` is 32 values, and each row of `data` their block. Launch a thread for each."""
    block = ff.global_id()
    values = ff.local(f32, VALUES)
    for k in ff.unroll(range(VALUES)):
        values[k] = x[block, k]
    peak = least = most = values[0]
    for k in ff.unroll(range(1, VALUES)):
        peak = values[k] if magnitude(values[k]) > magnitude(peak) else peak
        least, most = min(least, values[k]), max(most, values[k])
    if FORMAT == "Q4_0":
        scale = divide(peak, -8.0)
    elif FORMAT == "Q4_1":
        scale = divide(most - least, 15.0)
        store_half(data, block, 2, least)
    else:
        scale = divide(abs(peak), 127.0)
    store_half(data, block, 0, scale)
    inverse = divide(1.0, scale)
    for k in ff.unroll(range(BLOCK_BYTES[FORMAT] - HEADER_BYTES[FORMAT])):
        code = code_of(values[k], least, inverse, FORMAT)
        if FORMAT != "Q8_0":
            code |= code_of(values[k + 16], least, inverse, FORMAT) << 4
        data[block, HEADER_BYTES[FORMAT] + k] = code


@ff.kernel
def dequantize_blocks(data: Array[u8], x: Array[T], FORMAT: Const[str]) -> None:
    """The reverse of `quantize_blocks`. Launch with threads=(blocks, 8): each takes four values."""
    block, first = ff.global_id(0), 4 * ff.global_id(1)
    for k in ff.unroll(range(4)):
        x[block, first + k] = value_at(data, block, 0, first + k, FORMAT)


quantize_q4_0_f32 = quantize_blocks.specialize(T=f32, FORMAT="Q4_0")
quantize_q4_1_f32 = quantize_blocks.specialize(T=f32, FORMAT="Q4_1")
quantize_q8_0_f32 = quantize_blocks.specialize(T=f32, FORMAT="Q8_0")
dequantize_q4_0_f32 = dequantize_blocks.specialize(T=f32, FORMAT="Q4_0")
dequantize_q4_1_f32 = dequantize_blocks.specialize(T=f32, FORMAT="Q4_1")
dequantize_q8_0_f32 = dequantize_blocks.specialize(T=f32, FORMAT="Q8_0")


def quantize(x: Any, format: Any, *, out: Any = None) -> Any:
    """The last axis, a multiple of 32 long, as the bytes of "Q4_0", "Q4_1" or "Q8_0" blocks."""
    op = "quantize"
    format = format_name(op, format)
    call = ff.Operands(op, x=x, out=out)
    (x,) = call.arrays
    blocks, rest = divmod(row_length(op, "x", x, FLOATS), VALUES)
    if rest:
        raise ValueError(f"{op}: the last axis of 'x' must be a multiple of {VALUES}, not {x.shape[-1]}")
    data = call.output((*x.shape[:-1], blocks * BLOCK_BYTES[format]), u8)
    if count := x.size // VALUES:
        quantize_blocks(x.reshape(count, VALUES), data.reshape(count, -1), format, threads=count)
    return call.finish()


def dequantize(data: Any, format: Any, dtype: Any = f32, *, out: Any = None) -> Any:
    """The values of the "Q4_0", "Q4_1" or "Q8_0" blocks along the last axis of an array of bytes."""
    op = "dequantize"
    format = format_name(op, format)
    call = ff.Operands(op, data=data, out=out)
    (data,) = call.arrays
    blocks = blocks_in_row(op, "data", data, format)
    x = call.output((*data.shape[:-1], blocks * VALUES), dtype)
    if x.dtype not in FLOATS:
        raise TypeError(f"{op}: 'dtype' must be f32, f16 or bf16, not {x.dtype}")
    if count := x.size // VALUES:
        dequantize_blocks(data.reshape(count, -1), x.reshape(count, VALUES), format, threads=(count, 8))
    return call.finish()
