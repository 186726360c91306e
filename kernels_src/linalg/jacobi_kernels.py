"""Kernels that diagonalise by Jacobi rotations.

`work` has the shape (matrices, planes, side, side), and is padded with zeros to whole tiles. Plane 0 is the
matrix. With GRAM, its rows are rotated until they are orthogonal; without, it is symmetric, and its rows and
columns are rotated until it is diagonal. Plane 1, if there is one, gathers the rotations of the rows.

Rows are in bands of half a tile. In each step of a sweep, a tournament puts the bands in pairs.
"""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32

from .checks import LinAlgError
from .magnitudes import inverse_of, unit_of
from .rotations import QUARTERS, opponents, plus, product, put, sweep, taken, zeros

T = TypeVar("T")
NO_CONVERGENCE = "linalg: Jacobi rotations did not converge"


@ff.func
def tile_shape() -> tuple[int, int]:
    """An odd pitch spreads a column over all banks."""
    return 2 * ff.block_size(0), 2 * ff.block_size(0) + 1


@ff.func
def bands_of(work: Array[Any], pair: i32, step: i32) -> tuple[i32, i32]:
    return opponents(pair, step, work.shape[2] // ff.block_size(0))


@ff.func
def element(plane: Any, rows: Any, cols: Any, QUARTER: Const[tuple[int, int]]) -> Any:
    """Where one of this thread's elements lies in `work`. `rows` and `cols` are pairs of bands."""
    half = ff.block_size(0)
    return *plane, rows[QUARTER[0]] * half + ff.thread_id(0), cols[QUARTER[1]] * half + ff.thread_id(1)


@ff.func
def load(work: Array[Any], plane: Any, rows: Any, cols: Any) -> Any:
    values: Any = ()
    for k in ff.unroll(range(4)):
        values = (*values, work[element(plane, rows, cols, QUARTERS[k])])
    return values


@ff.func
def store(work: Array[Any], plane: Any, rows: Any, cols: Any, values: Any) -> None:
    for k in ff.unroll(range(4)):
        work[element(plane, rows, cols, QUARTERS[k])] = values[k]


@ff.func
def gram_of(values: Any, tile: Array[Any]) -> Any:
    put(tile, values)
    ff.shared_barrier()
    total = product(tile, tile, True)
    ff.shared_barrier()
    return total


@ff.func
def turned(values: Any, turn: Array[Any], tile: Array[Any], COLUMNS: Const[bool]) -> Any:
    put(tile, values)
    ff.shared_barrier()
    total = product(tile, turn, True) if COLUMNS else product(turn, tile, False)
    ff.shared_barrier()
    return plus(values, total)


@ff.kernel(block=("HALF", "HALF"))
def diagonalise_tiles(work: Array[T], n: i32, sweeps: i32, HALF: Const[int], GRAM: Const[bool]) -> None:
    """All the sweeps of matrices of one tile. A block for each."""
    matrix, both = ff.block_id(), (0, 1)
    tile = ff.shared(work.dtype, tile_shape())
    turn = ff.shared(work.dtype, tile_shape())
    unsettled = 1
    for _ in range(sweeps):
        values = load(work, (matrix, 0), both, both)
        put(tile, gram_of(values, tile) if GRAM else values)
        unsettled = ff.block_max(i32(sweep(tile, turn, n + n % 2, 1 / work.dtype(n), GRAM)))
        if not GRAM:
            store(work, (matrix, 0), both, both, taken(tile))
        for plane in range(0 if GRAM else 1, work.shape[1]):
            values = load(work, (matrix, plane), both, both)
            store(work, (matrix, plane), both, both, turned(values, turn, tile, False))
        if unsettled == 0:
            break
    if unsettled != 0:
        ff.fail(LinAlgError, NO_CONVERGENCE)


@ff.kernel(block=("HALF", "HALF"))
def gram_parts(work: Array[T], parts: Array[T], step: i32, HALF: Const[int]) -> None:
    """Parts of each pair's Gram matrix: (matrices, pairs, parts, tile, tile). A block for each."""
    matrix, pair, part = ff.block_id(0), ff.block_id(1), ff.block_id(2)
    tile = ff.shared(work.dtype, tile_shape())
    rows, total = bands_of(work, pair, step), zeros(work)
    for chunk in range(part, parts.shape[1], parts.shape[2]):
        total = plus(total, gram_of(load(work, (matrix, 0), rows, (2 * chunk, 2 * chunk + 1)), tile))
    store(parts, (matrix, pair, part), (0, 1), (0, 1), total)


@ff.kernel(block=("HALF", "HALF"))
def find_turns(
    source: Array[T],
    turns: Array[T],
    unsettled: Array[i32],
    n: i32,
    step: i32,
    HALF: Const[int],
    GRAM: Const[bool],
) -> None:
    """Sweep each pair's own tile. `turns` is (matrices, pairs, tile, tile), and a block takes each pair.

    With GRAM, `source` is the parts. Without, it is `work`, where the swept tile is stored.
    """
    matrix, pair, both = ff.block_id(0), ff.block_id(1), (0, 1)
    tile = ff.shared(turns.dtype, tile_shape())
    turn = ff.shared(turns.dtype, tile_shape())
    if GRAM:
        values = zeros(turns)
        for part in range(source.shape[2]):
            values = plus(values, load(source, (matrix, pair, part), both, both))
    else:
        bands = bands_of(source, pair, step)
        values = load(source, (matrix, 0), bands, bands)
    put(tile, values)
    if sweep(tile, turn, 2 * HALF, 1 / turns.dtype(n), GRAM):
        ff.atomic_max(unsettled, 0, 1)
    store(turns, (matrix, pair), both, both, taken(turn))
    if not GRAM:
        store(source, (matrix, 0), bands, bands, taken(tile))


@ff.kernel(block=("HALF", "HALF"))
def apply_turns(work: Array[T], turns: Array[T], step: i32, HALF: Const[int], GRAM: Const[bool]) -> None:
    """Takes (matrices, planes, pairs, pairs) blocks."""
    matrix, plane, down, across = ff.block_id(0), ff.block_id(1), ff.block_id(2), ff.block_id(3)
    both, is_symmetric = (0, 1), not GRAM and plane == 0
    if is_symmetric and down == across:
        return
    tile = ff.shared(work.dtype, tile_shape())
    turn = ff.shared(work.dtype, tile_shape())
    rows, cols = bands_of(work, down, step), bands_of(work, across, step)
    put(turn, load(turns, (matrix, down), both, both))
    values = turned(load(work, (matrix, plane), rows, cols), turn, tile, False)
    if is_symmetric:
        put(turn, load(turns, (matrix, across), both, both))
        values = turned(values, turn, tile, True)
    store(work, (matrix, plane), rows, cols, values)


@ff.kernel
def start_work(a: Array[T], work: Array[T]) -> None:
    """Pad each matrix, and put the identity behind it. A thread for each element of `work`."""
    matrix, plane, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2), ff.global_id(3)
    last = a.shape[1] - 1
    value = a[matrix, min(row, last), min(col, last)]
    padded = value if max(row, col) <= last else 0
    work[matrix, plane, row, col] = padded if plane == 0 else a.dtype(row == col)


@ff.kernel
def rank_keys(
    keys: Array[T], norms: Array[T], order: Array[i32], values: Array[T], GRAM: Const[bool]
) -> None:
    """Sort each row of `keys`, downward with GRAM, and undo `to_units`. A thread for each key."""
    matrix, row = ff.global_id(0), ff.global_id(1)
    key, rank = keys[matrix, row], 0
    for other in range(keys.shape[1]):
        rival = keys[matrix, other]
        rank += i32(other < row if rival == key else rival > key if GRAM else rival < key)
    order[matrix, rank] = row
    values[matrix, rank] = key * unit_of(norms[matrix])


@ff.kernel
def reorder_work(work: Array[T], order: Array[i32], result: Array[T], GRAM: Const[bool]) -> None:
    """A thread for each element."""
    matrix, plane, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2), ff.global_id(3)
    last = order.shape[1] - 1
    from_row, from_col = order[matrix, min(row, last)], order[matrix, min(col, last)]
    from_row = from_row if row <= last else row
    from_col = from_col if not GRAM and plane == 0 and col <= last else col
    result[matrix, plane, row, col] = work[matrix, plane, from_row, from_col]


@ff.kernel
def to_units(a: Array[T], norms: Array[T], result: Array[T]) -> None:
    """Bring each matrix's norm to between 1 and 2, and refuse what is not finite. A thread an element."""
    matrix, row, col = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    value = a[matrix, row, col] * inverse_of(unit_of(norms[matrix]))
    if not ff.isfinite(a[matrix, row, col]):
        ff.fail(LinAlgError, "linalg: the matrix holds NaN or infinity")
        value = 0
    result[matrix, row, col] = value


@ff.func
def rayleigh_terms(vector: Any, image: Any) -> Any:
    return vector * image, vector * vector


@ff.func
def add_terms(a: Any, b: Any) -> Any:
    return a[0] + b[0], a[1] + b[1]


@ff.func
def quotient(totals: Any) -> Any:
    return totals[0] / totals[1]


rayleigh = ff.reduction(add_terms, map=rayleigh_terms, finish=quotient, commutative=True, name="eigh")

rayleigh_f32 = rayleigh.kernel(f32, f32)
to_units_f32 = to_units.specialize(T=f32)
start_work_f32 = start_work.specialize(T=f32)
gram_parts_f32 = gram_parts.specialize(T=f32, HALF=16)
eigh_tiles_f32 = diagonalise_tiles.specialize(T=f32, HALF=16, GRAM=False)
eigh_find_turns_f32 = find_turns.specialize(T=f32, HALF=16, GRAM=False)
eigh_apply_turns_f32 = apply_turns.specialize(T=f32, HALF=16, GRAM=False)
eigh_rank_f32 = rank_keys.specialize(T=f32, GRAM=False)
eigh_reorder_f32 = reorder_work.specialize(T=f32, GRAM=False)
svd_tiles_f32 = diagonalise_tiles.specialize(T=f32, HALF=16, GRAM=True)
svd_find_turns_f32 = find_turns.specialize(T=f32, HALF=16, GRAM=True)
svd_apply_turns_f32 = apply_turns.specialize(T=f32, HALF=16, GRAM=True)
svd_rank_f32 = rank_keys.specialize(T=f32, GRAM=True)
svd_reorder_f32 = reorder_work.specialize(T=f32, GRAM=True)
