"""The kernels of every matrix product. They share one body, `multiply_tile`.

Their constants:
- `TILE` is the rows, columns and depth of a block's tile, and whether it is held transposed. Matrix units
  take 64 rows at least but as few as 8 columns, so that suits a product with few rows.
- `FLIPS` says of each operand whether it is stored transposed.
- `BATCH_AXES` axes come before each array's last two. In an operand, one of extent 1 is broadcast.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, bf16, f16, f32, i32, tile, u32

from .epilogues import slope, store_result
from .semirings import SEMIRINGS

T = TypeVar("T", bound=float)
Total = TypeVar("Total", bound=float)
Offset = TypeVar("Offset", bound=int)
# Blocks that run together take this many rows of tiles, so that they share operands in the cache.
_BAND = 8
SUM_WIDTH = 256


@ff.func
def _count(extent: Any, size: Any) -> Any:
    return (extent + size - 1) // size


@ff.func
def _place(number: i32, down: i32, across: i32) -> tuple[i32, i32]:
    """The row and column of a tile among `down` by `across`, which are numbered band by band."""
    band, within = divmod(u32(number), u32(min(_BAND, down) * across))
    col, row = divmod(within, u32(min(_BAND, down - i32(band) * _BAND)))
    return max(i32(band * _BAND + row), 0), max(i32(col), 0)


@ff.func
def _leading_index(number: i32, array: Any, AXES: Const[int]) -> Any:
    """The position on an array's first axes of its matrix with this number."""
    index: Any = ()
    for axis in ff.unroll(range(AXES - 1, -1, -1)):
        index = (max(number % array.shape[axis] if axis else number, 0), *index)
        number //= array.shape[axis]
    return index


@ff.func
def _block_corner(out: Any, AXES: Const[int], TILE: Const[Any]) -> Any:
    """This block's matrix of `out`, and the first row and column of its tile."""
    down, across = _count(out.shape[AXES], TILE[0]), _count(out.shape[AXES + 1], TILE[1])
    matrix, number = divmod(ff.block_id(), down * across) if AXES else (0, ff.block_id())
    row, col = _place(number, down, across)
    return _leading_index(matrix, out, AXES), row * TILE[0], col * TILE[1]


@ff.func
def _broadcast(batch: Any, operand: Any) -> Any:
    index: Any = ()
    for axis in ff.unroll(range(len(batch))):
        index = (*index, min(batch[axis], operand.shape[axis] - 1))
    return index


@ff.func
def _lines(x: Any, start: Any, k: i32, SHAPE: Const[Any], ALONG_ROWS: Const[bool], other: Any) -> Any:
    """Lines of an operand from `start`, a matrix and a line in it, as rows that begin at depth `k`."""
    matrix, line = start
    if ALONG_ROWS:
        return tile.load(x, (*matrix, line, k), SHAPE, other)
    return tile.load(x, (*matrix, k, line), (SHAPE[1], SHAPE[0]), other).T


@ff.func
def multiply_tile(
    a: Any,
    b: Any,
    a_start: Any,
    b_start: Any,
    TILE: Const[Any],
    FLIPS: Const[Any],
    SEMIRING: Const[str] = "",
    share: Any = None,
) -> Any:
    """A tile of the product, and the row and column of each element.

    Each start is a matrix of the operand, and the first row or column that it gives the tile.
    `share` is (i, n) for the sum over only the ith of n stretches of the depth.
    """
    first, last = 0, _count(a.shape[len(a_start[0]) + (0 if FLIPS[0] else 1)], TILE[2])
    if share is not None:
        steps = _count(last, share[1])
        first = max(share[0] * steps, 0)
        last = min(first + steps, last)
    empty = SEMIRINGS[SEMIRING][1] if SEMIRING else 0
    total = SEMIRINGS[SEMIRING][1] if SEMIRING else 0.0
    for step in range(first, last):
        left = _lines(a, a_start, step * TILE[2], (TILE[0], TILE[2]), not FLIPS[0], empty)
        right = _lines(b, b_start, step * TILE[2], (TILE[1], TILE[2]), FLIPS[1], empty)
        if SEMIRING:
            total = tile.contract(left, right.T, total, SEMIRINGS[SEMIRING][0])
        elif TILE[3]:
            total = tile.dot(right, left.T, total)
        else:
            total = tile.dot(left, right.T, total)
    if TILE[3]:
        return total, a_start[1] + tile.cols(TILE[0]), b_start[1] + tile.rows(TILE[1])
    return total, a_start[1] + tile.rows(TILE[0]), b_start[1] + tile.cols(TILE[1])


@ff.func
def _own_tile(
    a: Any, b: Any, out: Any, TILE: Const[Any], FLIPS: Const[Any], AXES: Const[int], SEMIRING: Const[str] = ""
) -> Any:
    """Where this block's tile of the product goes in `out`, and the tile."""
    batch, row, col = _block_corner(out, AXES, TILE)
    a_start, b_start = (_broadcast(batch, a), row), (_broadcast(batch, b), col)
    total, rows, cols = multiply_tile(a, b, a_start, b_start, TILE, FLIPS, SEMIRING)
    return (*batch, rows, cols), total


@ff.kernel(block="THREADS")
def product(
    a: Array[T],
    b: Array[T],
    out: Array[T],
    TILE: Const[Any],
    THREADS: Const[int],
    FLIPS: Const[Any],
    BATCH_AXES: Const[int],
    SEMIRING: Const[str],
) -> None:
    """out = a @ b. Launch a block for each tile of `out`."""
    at, total = _own_tile(a, b, out, TILE, FLIPS, BATCH_AXES, SEMIRING)
    tile.scatter(out, at, total)


@ff.kernel(block="THREADS")
def biased_product(
    a: Array[T],
    b: Array[T],
    bias: Array[T],
    out: Array[T],
    TILE: Const[Any],
    THREADS: Const[int],
    FLIPS: Const[Any],
    BATCH_AXES: Const[int],
    ACTIVATION: Const[str],
) -> None:
    """out = activation(a @ b + bias). Launch a block for each tile of `out`."""
    at, total = _own_tile(a, b, out, TILE, FLIPS, BATCH_AXES)
    store_result(out, at, total, bias, (), None, ACTIVATION)


@ff.kernel(block="THREADS")
def residual_product(
    a: Array[T],
    b: Array[T],
    bias: Array[T],
    residual: Array[T],
    out: Array[T],
    TILE: Const[Any],
    THREADS: Const[int],
    FLIPS: Const[Any],
    BATCH_AXES: Const[int],
) -> None:
    """out = a @ b + bias + residual. Launch a block for each tile of `out`."""
    at, total = _own_tile(a, b, out, TILE, FLIPS, BATCH_AXES)
    store_result(out, at, total, bias, (), residual, "none")


@ff.kernel(block="THREADS")
def activation_gradient(
    a: Array[T],
    b: Array[T],
    bias: Array[T],
    dy: Array[T],
    out: Array[T],
    TILE: Const[Any],
    THREADS: Const[int],
    FLIPS: Const[Any],
    BATCH_AXES: Const[int],
    ACTIVATION: Const[str],
) -> None:
    """out = dy * the activation's slope at a @ b + bias. Launch a block for each tile of `out`."""
    at, total = _own_tile(a, b, out, TILE, FLIPS, BATCH_AXES)
    before = total + tile.gather(bias, (at[-1],))
    tile.scatter(out, at, tile.gather(dy, at) * slope(before, ACTIVATION, a.dtype is f16 or a.dtype is bf16))


@ff.kernel(block="THREADS")
def partial_products(
    a: Array[T],
    b: Array[T],
    parts: Array[Total],
    TILE: Const[Any],
    THREADS: Const[int],
    FLIPS: Const[Any],
    BATCH_AXES: Const[int],
) -> None:
    """parts[i] = a @ b over the ith stretch of the depth. Launch a block for each tile of `parts`."""
    matrix, row, col = _block_corner(parts, BATCH_AXES + 1, TILE)
    a_start, b_start = (_broadcast(matrix[1:], a), row), (_broadcast(matrix[1:], b), col)
    total, rows, cols = multiply_tile(a, b, a_start, b_start, TILE, FLIPS, "", (matrix[0], len(parts)))
    tile.scatter(parts, (*matrix, rows, cols), total)


@ff.kernel(block="THREADS")
def sum_of_parts(
    parts: Array[Total],
    bias: Array[T],
    residual: Array[T],
    out: Array[T],
    THREADS: Const[int],
    BATCH_AXES: Const[int],
    BIAS: Const[bool],
    ACTIVATION: Const[str],
    RESIDUAL: Const[bool],
) -> None:
    """out = activation(sum(parts) + bias) + residual. Launch a block for each 256 of a row."""
    row, stretch = divmod(ff.block_id(), _count(out.shape[BATCH_AXES + 1], SUM_WIDTH))
    at = (*_leading_index(row, out, BATCH_AXES + 1), stretch * SUM_WIDTH + tile.cols(SUM_WIDTH))
    total = 0.0
    for part in range(len(parts)):
        total += tile.gather(parts, (part, *at))
    store_result(out, at, total, bias if BIAS else None, (), residual if RESIDUAL else None, ACTIVATION)


@ff.kernel
def group_tiles(offsets: Array[Offset], table: Array[i32], rows: i32, HEIGHT: Const[int]) -> None:
    """table[i] = the group, first row and group's end of the ith row of tiles. Launch a thread for each.

    Those that are left over get an end of 0, as do all if the offsets are wrong.
    """
    number = ff.global_id()
    is_valid = offsets[0] == 0 and i32(offsets[len(offsets) - 1]) == rows
    group, first, end, start, before = 0, 0, 0, 0, 0
    for each in range(len(offsets) - 1):
        stop = i32(offsets[each + 1])
        is_valid = is_valid and start <= stop <= rows and offsets.dtype(stop) == offsets[each + 1]
        if is_valid:
            after = before + _count(stop - start, HEIGHT)
            if before <= number < after:
                group, first, end = each, start + (number - before) * HEIGHT, stop
            start, before = stop, after
    if not is_valid:
        ff.fail(ValueError, "'offsets' must run from 0 to the number of rows without decreasing")
    table[number, 0], table[number, 1], table[number, 2] = group, first, end if is_valid else 0


@ff.kernel(block="THREADS")
def grouped_product(
    x: Array[T],
    weights: Array[T],
    bias: Array[T],
    table: Array[i32],
    out: Array[T],
    TILE: Const[Any],
    THREADS: Const[int],
    FLIPS: Const[Any],
    BIAS: Const[bool],
) -> None:
    """Rows of `x` times their group's weights. Launch a block for each row of `table` and column of tiles."""
    number, col = _place(ff.block_id(), len(table), _count(out.shape[1], TILE[1]))
    group, row, end = table[number, 0], table[number, 1], table[number, 2]
    if row < end:
        total, rows, cols = multiply_tile(x, weights, ((), row), ((group,), col * TILE[1]), TILE, FLIPS)
        at = rows if rows < end else -1, cols
        store_result(out, at, total, bias if BIAS else None, (group,), None, "none")


@ff.kernel
def pad_rows(x: Array[T], out: Array[T], AXES: Const[int]) -> None:
    """Copies `x` to an array with longer rows, which end in zeros. Launch a thread for each element."""
    index: Any = ()
    for axis in ff.unroll(range(AXES)):
        index = (*index, ff.global_id(axis))
    out[index] = x[index] if index[-1] < x.shape[AXES - 1] else 0.0


# These fit every device, a browser's too.
_PORTABLE: dict[str, Any] = {"TILE": (64, 64, 8, False), "THREADS": 128}
_PLAIN = {**_PORTABLE, "FLIPS": (False, False), "BATCH_AXES": 0}
_LINEAR = {**_PLAIN, "FLIPS": (False, True)}
matmul_f32 = product.specialize(T=f32, SEMIRING="", **_PLAIN)
matmul_f16 = product.specialize(T=f16, SEMIRING="", **_PLAIN)
matmul_bt_bf16 = product.specialize(T=bf16, SEMIRING="", **_LINEAR)
linear_f32 = biased_product.specialize(T=f32, ACTIVATION="none", **_LINEAR)
matmul_bias_residual_f32 = residual_product.specialize(T=f32, **_PLAIN)
matmul_gelu_gradient_f32 = activation_gradient.specialize(T=f32, ACTIVATION="gelu", **_PLAIN)
matmul_parts_f32 = partial_products.specialize(T=f32, Total=f32, **_PLAIN)
sum_of_parts_f32 = sum_of_parts.specialize(
    T=f32, Total=f32, THREADS=SUM_WIDTH, BATCH_AXES=0, BIAS=False, ACTIVATION="none", RESIDUAL=False
)
group_tiles_i32 = group_tiles.specialize(Offset=i32, HEIGHT=64)
grouped_linear_f32 = grouped_product.specialize(T=f32, FLIPS=(False, True), BIAS=True, **_PORTABLE)
pad_rows_f32 = pad_rows.specialize(T=f32, AXES=2)
