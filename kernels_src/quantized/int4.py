"""Signed 4-bit integers, packed eight to a u32 with the first in the lowest bits."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, tile, u32

from ..arguments import as_rows, check_array, check_dtype, dtypes, integer, row_length
from .tiling import cpu_threads, has_matrix_units

__all__ = ["i4x8_batched_matmul_f32_scaled", "pack_i4x8", "unpack_i4x8"]

T = TypeVar("T")
HIGH_NIBBLES = 0xF0F0F0F0
# A word, padding included, adds at most 8 * 64 to a sum that must fit in i32.
_MAX_COLS = 8 * ((2**31 - 1) // (8 * 64))
# Past this many words a row gets a larger block, as some drivers end a thread's loops at 65,535 passes.
_LONG_ROW = 2**15
# Tiles sum 16 times each product, so their rows must be that much shorter.
_MAX_TILED_COLS = _MAX_COLS // 16
# Up to this batch, reading the weights once for each item is quicker than tiles.
_MAX_VECTORS = 7
_SIGNED = dtypes(ff.i8, ff.i16, i32, ff.i64)
_I32, _U32, _F32 = dtypes(i32, u32, f32)


@ff.kernel
def pack_words(values: Array[T], words: Array[u32]) -> None:
    """Pack each row, saturated to [-8, 7] and padded with zeros. Launch a thread for each word."""
    row, word = ff.global_id(0), ff.global_id(1)
    packed = u32(0)
    for nibble in ff.unroll(range(8)):
        col = 8 * word + nibble
        if col < values.shape[1]:
            packed |= (u32(ff.clamp(values[row, col], -8, 7)) & 15) << 4 * nibble
    words[row, word] = packed


@ff.kernel
def unpack_i4x8_i32(words: Array[u32], values: Array[i32]) -> None:
    """Unpack the start of each row. Launch a thread for each value."""
    row, col = ff.global_id(0), ff.global_id(1)
    values[row, col] = i32(words[row, col // 8]) << 28 - 4 * (col % 8) >> 28


@ff.func
def dot8_i4(a: u32, b: u32) -> i32:
    """The dot product of two words. A nibble in the high half of a byte reads as 16 times its value."""
    odd = ff.dot4_i8(a & HIGH_NIBBLES, b & HIGH_NIBBLES, 0)
    return ff.dot4_i8(a << 4 & HIGH_NIBBLES, b << 4 & HIGH_NIBBLES, odd) >> 8


@ff.kernel(block="BLOCK")
def matmul_words(
    weights: Array[u32],
    activations: Array[u32],
    row_scales: Array[f32],
    batch_scales: Array[f32],
    out: Array[f32],
    cols: i32,
    BLOCK: Const[int],
) -> None:
    """out[item, row] = dot(weights[row], activations[item]) * row_scales[row] * batch_scales[item].

    Launch with blocks=(rows, batch), so that blocks which read the same weights run together.
    """
    row, item = ff.block_id(0), ff.block_id(1)
    words = weights.shape[1]
    # Loaded first, these arrive while the sum runs.
    row_scale, batch_scale = row_scales[row], batch_scales[item]
    partial = 0
    for word in range(ff.thread_id(), words, BLOCK):
        partial += dot8_i4(weights[row, word], activations[item, word])
    total = ff.block_sum(partial)
    if ff.thread_id() == 0:
        # Taking the padding back out here keeps masks out of the loop.
        if cols % 8 != 0:
            padding = ~u32(0) << u32(4 * (cols % 8))
            total -= dot8_i4(weights[row, words - 1] & padding, activations[item, words - 1])
        out[item, row] = f32(total) * row_scale * batch_scale


@ff.kernel
def split_i4x8(words: Array[u32], planes: Array[u32], cols: i32) -> None:
    """Each word's even values as the bytes of planes[0], and its odd ones as those of planes[1].

    The padding past `cols` becomes zeros. Launch a thread for each word.
    """
    row, word = ff.global_id(0), ff.global_id(1)
    kept = words[row, word] & ~(~u32(0) << u32(4 * min(cols - 8 * word, 8)))
    for plane in ff.unroll(range(2)):
        nibbles = kept >> 4 * plane & 0x0F0F0F0F
        planes[plane, row, word] = nibbles | (nibbles & 0x08080808) * 30


@ff.kernel(block="THREADS")
def matmul_tiles(
    weights: Array[u32],
    planes: Array[u32],
    row_scales: Array[f32],
    batch_scales: Array[f32],
    out: Array[f32],
    BM: Const[int],
    BN: Const[int],
    BK: Const[int],
    THREADS: Const[int],
) -> None:
    """`matmul_words` after `split_i4x8`. Launch with blocks=(ceil(rows / BN), ceil(batch / BM))."""
    row, item = ff.block_id(0) * BN, ff.block_id(1) * BM
    row_scale = tile.gather(row_scales, row + tile.cols(BN))
    batch_scale = tile.gather(batch_scales, item + tile.rows(BM))
    acc = tile.zeros((BM, BN), i32)
    for k in range(0, weights.shape[1], BK):
        words = tile.load(weights, (row, k), (BN, BK))
        acc = tile.dot4(tile.load(planes, (0, item, k), (BM, BK)), (words << 4 & HIGH_NIBBLES).T, acc)
        acc = tile.dot4(tile.load(planes, (1, item, k), (BM, BK)), (words & HIGH_NIBBLES).T, acc)
    tile.store(out, (item, row), f32(acc >> 4) * row_scale * batch_scale)


pack_i4x8_i32 = pack_words.specialize(T=i32)
i4x8_batched_matmul_f32 = matmul_words.specialize(BLOCK=32)
i4x8_tiled_matmul_f32 = matmul_tiles.specialize(BM=32, BN=32, BK=8, THREADS=64)


def pack_i4x8(values: Any, *, out: Any = None) -> Any:
    """Signed integers saturated to [-8, 7] and packed along the last axis into u32, padded with zeros."""
    call = ff.Operands("pack_i4x8", values=values, out=out)
    (values,) = call.arrays
    count = row_length("pack_i4x8", "values", values, _SIGNED)
    words = call.output((*values.shape[:-1], _words_for(count)), _U32)
    if words.size:
        words = as_rows(words)
        pack_words(as_rows(values), words, threads=words.shape)
    return call.finish()


def unpack_i4x8(words: Any, n: int, *, out: Any = None) -> Any:
    """The first `n` values packed along the last axis, as i32."""
    op = "unpack_i4x8"
    call = ff.Operands(op, words=words, out=out)
    (words,) = call.arrays
    count = integer(op, "n", n, 0, 8 * row_length(op, "words", words, (_U32,)))
    values = call.output((*words.shape[:-1], count), _I32)
    if values.size:
        values = as_rows(values)
        unpack_i4x8_i32(as_rows(words), values, threads=values.shape)
    return call.finish()


def i4x8_batched_matmul_f32_scaled(
    weights: Any,
    activations: Any,
    row_scales: Any,
    batch_scales: Any,
    batch: int,
    rows: int,
    cols: int,
    out: Any = None,
) -> Any:
    """`out[b, r] = dot(weights[r], activations[b]) * row_scales[r] * batch_scales[b]`, the dot product exact.

    Each row is `cols` values packed in whole words. `weights`, `activations` and `out` may be flat or 2-D.
    """
    op = "i4x8_batched_matmul_f32_scaled"
    batch, rows = integer(op, "batch", batch, 0), integer(op, "rows", rows, 0)
    cols = integer(op, "cols", cols, 0, _MAX_COLS)
    call = ff.Operands(
        op,
        weights=weights,
        activations=activations,
        row_scales=row_scales,
        batch_scales=batch_scales,
        out=out,
    )
    weights, activations, row_scales, batch_scales = call.arrays
    words = _words_for(cols)
    weights = _matrix(op, "weights", weights, (rows, words))
    activations = _matrix(op, "activations", activations, (batch, words))
    check_array(op, "row_scales", row_scales, _F32, (rows,))
    check_array(op, "batch_scales", batch_scales, _F32, (batch,))
    if getattr(out, "ndim", 2) == 1:
        result = call.output((batch * rows,), _F32).reshape(batch, rows)
    else:
        result = call.output((batch, rows), _F32)
    if batch <= _MAX_VECTORS or not 0 < cols <= _MAX_TILED_COLS:
        block = 32 if words <= _LONG_ROW else 256
        matmul_words(
            weights, activations, row_scales, batch_scales, result, cols, block, blocks=(rows, batch)
        )
    elif rows:
        planes, sizes = call.empty((2, batch, words), _U32), _tile_sizes(call.device, batch, rows)
        split_i4x8(activations, planes, cols, threads=(batch, words))
        blocks = -(-rows // sizes[1]), -(-batch // sizes[0])
        matmul_tiles(weights, planes, row_scales, batch_scales, result, *sizes, blocks=blocks)
    return call.finish()


def _tile_sizes(device: Any, batch: int, rows: int) -> tuple[int, int, int, int]:
    """BM, BN, BK and THREADS."""
    if not has_matrix_units(device):
        return (64, 64, 8, 256) if device.kind == "gpu" else (32, 32, 8, cpu_threads(device))
    if batch <= 64 or device.limits.max_shared_bytes < 227 * 1024:
        return 64, 64, 32, 128
    items = 128 if batch <= 128 else 256

    def cost(width: int) -> int:
        """Each multiprocessor runs one block at a time, so a last round that is not full is wasted."""
        blocks = -(-rows // width) * -(-batch // items)
        return width * -(-blocks // int(device.target.multiprocessors))

    return items, min(128, 112, key=cost), 32, 256


def _words_for(count: int) -> int:
    return -(-count // 8)


def _matrix(op: str, name: str, words: ff.DeviceArray, shape: tuple[int, int]) -> ff.DeviceArray:
    check_dtype(op, name, words, (_U32,))
    if words.shape == shape:
        return words
    if words.shape != (flat := (shape[0] * shape[1],)):
        raise ValueError(f"{op}: '{name}' must have shape {shape} or {flat}, not {words.shape}")
    return words.reshape(shape)
