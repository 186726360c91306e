"""GGML's block formats: 32 values that share an f16 scale."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, Const, f16, f32, i32, u8, u32

from ..arguments import dtypes, row_length

VALUES = 32
# A block's bytes: its scale, Q4_1's minimum, and then the codes.
HEADER_BYTES = {"Q4_0": 2, "Q4_1": 4, "Q8_0": 2}
BLOCK_BYTES = {"Q4_0": 18, "Q4_1": 20, "Q8_0": 34}
FLOATS = dtypes(ff.f32, ff.f16, ff.bf16)
BYTES = dtypes(u8)


@ff.func
def magnitude(x: f32) -> u32:
    """Bits that order as the absolute value does, with NaN on top."""
    return u32(ff.bitcast(x, u32) & 0x7FFFFFFF)


@ff.func
def half_at(data: Array[u8], row: i32, start: i32) -> f32:
    return f32(ff.bitcast(u32(data[row, start] | data[row, start + 1] << 8), f16))


@ff.func
def value_at(data: Array[u8], row: i32, block: i32, position: i32, FORMAT: Const[str]) -> f32:
    """A scale times a code is exact in f32, so it can't matter if the device fuses Q4_1's sum."""
    start = block * BLOCK_BYTES[FORMAT]
    scale, codes = half_at(data, row, start), start + HEADER_BYTES[FORMAT]
    if FORMAT == "Q8_0":
        return scale * f32(ff.i8(data[row, codes + position]))
    nibble = data[row, codes + position % 16] >> position // 16 * 4 & 15
    if FORMAT == "Q4_0":
        return scale * f32(nibble - 8)
    return scale * f32(nibble) + half_at(data, row, start + 2)


def format_name(op: str, format: Any) -> str:
    """From a string, or from one of the `gguf` package's constants."""
    name = getattr(format, "name", format)
    if not isinstance(name, str):
        raise TypeError(f"{op}: 'format' must be a name such as 'Q4_0', not {type(format).__name__}")
    if name.upper() not in BLOCK_BYTES:
        raise ValueError(f"{op}: 'format' must be one of {', '.join(BLOCK_BYTES)}, not {name!r}")
    return name.upper()


def blocks_in_row(op: str, name: str, data: ff.DeviceArray, format: str) -> int:
    blocks, rest = divmod(row_length(op, name, data, BYTES), BLOCK_BYTES[format])
    if rest:
        raise ValueError(
            f"{op}: the last axis of '{name}' must be whole {format} blocks of {BLOCK_BYTES[format]} bytes,"
            f" not {data.shape[-1]} bytes"
        )
    return blocks
