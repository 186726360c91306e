"""2:4 sparsity: of each group of four along a row, two elements are kept.

A matrix is a pair. `values` has the kept elements in column order. `meta` has a 4-bit mask for each group,
eight to a word, with the first group in the lowest bits.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, u32

from ..arguments import FLOATS, as_rows, check_array, check_matrix, row_length
from ..matmul.products import matmul_bt

__all__ = ["decompress_24", "matmul_24", "prune_24"]

T = TypeVar("T", bound=float)
_GROUPS_IN_WORD = 8
# Up to this many rows of `x`, reading the packed weights for each is quicker than expanding them once.
_MAX_VECTORS = 4
# Rows of weights that share a block, and so its reads of `x`.
_ROWS = 4
_THREADS = 128


@ff.func
def _outranks(later: Any, earlier: Any) -> i32:
    """NaN ranks highest, so that pruning never hides one."""
    return i32(not ff.isnan(earlier) and (ff.isnan(later) or abs(later) > abs(earlier)))


@ff.kernel
def prune_groups(w: Array[T], values: Array[T], meta: Array[u32]) -> None:
    """Launch a thread for each word of `meta`."""
    row, word = ff.global_id(0), ff.global_id(1)
    first, masks = word * _GROUPS_IN_WORD, u32(0)
    for group in range(first, min(first + _GROUPS_IN_WORD, w.shape[1] // 4)):
        a, b, c, d = w[row, 4 * group], w[row, 4 * group + 1], w[row, 4 * group + 2], w[row, 4 * group + 3]
        ba, ca, da = _outranks(b, a), _outranks(c, a), _outranks(d, a)
        cb, db, dc = _outranks(c, b), _outranks(d, b), _outranks(d, c)
        # An element stays if it beats two of the other three.
        keep = ba + ca + da < 2, ba > cb + db - 1, ca + cb > dc, da + db + dc > 1
        values[row, 2 * group] = a if keep[0] else b if keep[1] else c
        values[row, 2 * group + 1] = d if keep[3] else c if keep[2] else b
        mask = u32(keep[0]) | u32(keep[1]) << 1 | u32(keep[2]) << 2 | u32(keep[3]) << 3
        masks |= mask << u32(4 * (group - first))
    meta[row, word] = masks


@ff.func
def _expanded(values: Any, meta: Any, row: i32, group: i32) -> Any:
    """A group's four elements, and whether its mask is valid."""
    mask = meta[row, group // _GROUPS_IN_WORD] >> u32(group % _GROUPS_IN_WORD * 4) & 15
    first, second = values[row, 2 * group], values[row, 2 * group + 1]
    elements = (
        first if mask & 1 != 0 else 0.0,
        second if mask == 3 else first if mask & 2 != 0 else 0.0,
        first if mask == 12 else second if mask & 4 != 0 else 0.0,
        second if mask & 8 != 0 else 0.0,
    )
    return elements, ff.popcount(mask) == 2


@ff.func
def _require_valid(is_valid: bool) -> None:
    if not is_valid:
        ff.fail(ValueError, "each mask in 'meta' must keep two elements of four")


@ff.kernel
def expand_groups(values: Array[T], meta: Array[u32], out: Array[T]) -> None:
    """Launch with threads=(rows, columns of `out` / 4)."""
    row, group = ff.global_id(0), ff.global_id(1)
    elements, is_valid = _expanded(values, meta, row, group)
    for k in ff.unroll(range(4)):
        out[row, 4 * group + k] = elements[k]
    _require_valid(is_valid)


@ff.kernel(block="THREADS")
def multiply_groups(
    x: Array[T], values: Array[T], meta: Array[u32], out: Array[T], THREADS: Const[int]
) -> None:
    """out = x @ w.T, for few rows of `x`. Launch with blocks=(ceil(len(values) / 4), len(x))."""
    first, item = ff.block_id(0) * _ROWS, ff.block_id(1)
    totals, all_valid = ff.local(type(x.dtype(0)), _ROWS), True
    for group in range(ff.thread_id(), x.shape[1] // 4, THREADS):
        for r in ff.unroll(range(_ROWS)):
            elements, is_valid = _expanded(values, meta, min(first + r, len(values) - 1), group)
            all_valid = all_valid and is_valid
            for k in ff.unroll(range(4)):
                totals[r] += elements[k] * x[item, 4 * group + k]
    _require_valid(all_valid)
    sums: Any = ()
    for r in ff.unroll(range(_ROWS)):
        sums = (*sums, totals[r])
    sums = ff.block_sum(sums)
    if ff.thread_id() < min(_ROWS, len(values) - first):
        out[item, first + ff.thread_id()] = sums[ff.thread_id()]


prune_24_f32 = prune_groups.specialize(T=f32)
decompress_24_f32 = expand_groups.specialize(T=f32)
matvec_24_f32 = multiply_groups.specialize(T=f32, THREADS=_THREADS)


def prune_24(w: Any) -> Any:
    """`(values, meta)`: the two largest magnitudes of each four along a row, the earlier on a tie."""
    call = ff.Operands("prune_24", w=w)
    (w,) = call.arrays
    rows, cols = check_matrix("prune_24", "w", w, FLOATS, "(M, K)")
    if cols % 4:
        raise ValueError(f"prune_24: the rows of 'w' must have a multiple of 4 elements, not {cols}")
    values, meta = call.output((rows, cols // 2), w.dtype), call.output(_meta_shape(rows, cols), u32)
    if w.size:
        prune_groups(w, values, meta, threads=meta.shape)
    return call.finish()


def decompress_24(w: Any, *, out: Any = None) -> Any:
    """The matrix that the pair `(values, meta)` stands for, with zeros where it was pruned."""
    call = ff.Operands("decompress_24", **_parts("decompress_24", w), out=out)
    values, meta = call.arrays
    rows, cols = _checked_shape("decompress_24", values, meta)
    result = call.output((rows, cols), values.dtype)
    if result.size:
        expand_groups(values, meta, result, threads=(rows, cols // 4))
    return call.finish()


def matmul_24(x: Any, w: Any, *, out: Any = None) -> Any:
    """`x @ decompress_24(w).T`, where `x` has any leading axes."""
    op = "matmul_24"
    call = ff.Operands(op, x=x, **_parts(op, w), out=out)
    x, values, meta = call.arrays
    rows, cols = _checked_shape(op, values, meta)
    if (length := row_length(op, "x", x, (values.dtype,))) != cols:
        raise ValueError(f"{op}: a row of 'x' has {length} elements, but one of 'w' has {cols}")
    result = call.output((*x.shape[:-1], rows), x.dtype)
    if result.size and not cols:
        result[...] = 0
    elif result.size > _MAX_VECTORS * rows:
        matmul_bt(x, decompress_24((values, meta)), out=result)
    elif result.size:
        blocks = -(-rows // _ROWS), result.size // rows
        multiply_groups(as_rows(x), values, meta, as_rows(result), _THREADS, blocks=blocks)
    return call.finish()


def _parts(op: str, w: Any) -> dict[str, Any]:
    if not isinstance(w, tuple | list) or len(w) != 2:
        raise TypeError(f"{op}: 'w' must be the pair (values, meta) that prune_24 gives")
    return {"values": w[0], "meta": w[1]}


def _meta_shape(rows: int, cols: int) -> tuple[int, int]:
    return rows, -(-cols // (4 * _GROUPS_IN_WORD))


def _checked_shape(op: str, values: ff.DeviceArray, meta: ff.DeviceArray) -> tuple[int, int]:
    rows, kept = check_matrix(op, "values", values, FLOATS, "(M, K / 2)")
    if kept % 2:
        raise ValueError(f"{op}: the rows of 'values' must have an even number of elements, not {kept}")
    check_array(op, "meta", meta, ff.element_dtype(u32), _meta_shape(rows, 2 * kept))
    return rows, 2 * kept
