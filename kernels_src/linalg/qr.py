"""QR factors by Householder reflections, a panel at a time.

The kernels take each matrix transposed, as `columns`. A panel's reflections multiply to I - V T V.T, where
`vectors` holds the columns of V, and `triangles` each panel's T.
"""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, tile

from ..matmul.plans import specialized
from ..matmul.products import matmul
from ..matmul.tilings import count
from .checks import as_stack, check_matrices
from .magnitudes import inverse_of, unit_of
from .panels import PORTABLE, SIDE, T, tuning_for
from .structure import diagonal_of, triu

__all__ = ["qr"]

_MODES = ("reduced", "complete", "r")
# One block factors a panel, so a narrow matrix is cut into pieces of this height, if not too many.
_PIECE_ROWS, _MOST_PIECES = 2048, 256


@ff.func
def _reflection(columns: Any, vectors: Any, k: i32, THREADS: Const[int]) -> Any:
    """Writes the vector that clears column `k`. Gives its weight, and what it leaves on the diagonal."""
    matrix, first, height = ff.block_id(), k + 1 + ff.thread_id(), columns.shape[2]
    head = columns[matrix, k, k]
    largest = abs(head)
    for row in range(first, height, THREADS):
        largest = ff.fmax(largest, abs(columns[matrix, k, row]))
    # In these units no square overflows, and none that matters vanishes.
    unit = unit_of(ff.block_max(largest))
    scale, squares = inverse_of(unit), 0.0
    for row in range(first, height, THREADS):
        scaled = columns[matrix, k, row] * scale
        squares += scaled * scaled
    squares = ff.block_sum(squares)
    is_clear, scaled_head = squares == 0, head * scale
    length = -ff.copysign(ff.sqrt(squares + scaled_head * scaled_head), head)
    for row in range(first, height, THREADS):
        value = 0.0 if is_clear else columns[matrix, k, row] * scale / (scaled_head - length)
        columns[matrix, k, row] = vectors[matrix, k, row] = value
    if ff.thread_id() == 0:
        vectors[matrix, k, k] = 1.0
    return (0.0 if is_clear else (length - scaled_head) / length), (head if is_clear else length * unit)


@ff.kernel(block="THREADS")
def qr_panel(
    columns: Array[T], vectors: Array[T], triangles: Array[T], panel: i32, THREADS: Const[int]
) -> None:
    """Factors a panel in place. `vectors` must start as zeros. Launch a block for each matrix.

    A team of threads takes each column. Its product with a new vector updates it, or if it is done goes to T.
    """
    matrix, thread, height, top = ff.block_id(), ff.thread_id(), columns.shape[2], panel * SIDE
    team, member = divmod(thread, THREADS // SIDE)
    col, steps = top + team, min(SIDE, vectors.shape[1] - top)
    parts = ff.shared(columns.dtype, (SIDE, THREADS // SIDE + 1))
    products, triangle = (
        ff.shared(columns.dtype, (SIDE, SIDE + 1)),
        ff.shared(columns.dtype, (SIDE, SIDE + 1)),
    )
    for k in range(steps):
        here = top + k
        weight, diagonal = _reflection(columns, vectors, here, THREADS)
        ff.barrier()
        end, part = height if col < columns.shape[1] and team != k else 0, 0.0
        for row in range(here + member, end, THREADS // SIDE):
            part += vectors[matrix, here, row] * columns[matrix, col, row]
        parts[team, member] = part
        ff.shared_barrier()
        product = 0.0
        for each in range(THREADS // SIDE):
            product += parts[team, each]
        for row in range(here + member, end if team > k else 0, THREADS // SIDE):
            columns[matrix, col, row] -= weight * product * vectors[matrix, here, row]
        if member == 0:
            products[team, k] = weight if team == k else product
        if thread == 0:
            columns[matrix, here, here] = diagonal
        ff.barrier()
    if thread < SIDE:
        for k in range(SIDE):
            entry = 0.0
            if thread <= k < steps:
                entry = 1.0 if thread == k else 0.0
                for j in range(thread, k):
                    entry -= triangle[thread, j] * products[j, k]
                entry *= products[k, k]
            triangle[thread, k] = triangles[matrix, panel, thread, k] = entry


@ff.kernel(block="THREADS")
def qr_shares(
    vectors: Array[T],
    triangles: Array[T],
    columns: Array[T],
    shares: Array[T],
    panel: i32,
    first: i32,
    undo: bool,
    THREADS: Const[int],
) -> None:
    """How much of each of a panel's vectors its reflections, or their undoing, take from each column.

    Launch (matrices, panels from `first`) blocks.
    """
    matrix, top, col = ff.block_id(0), panel * SIDE, (first + ff.block_id(1)) * SIDE
    products = tile.zeros((SIDE, SIDE), columns.dtype)
    for row in range(top, columns.shape[2], SIDE // 2):
        stretch = tile.load(columns, (matrix, col, row), (SIDE, SIDE // 2))
        products = tile.dot(stretch, tile.load(vectors, (matrix, top, row), (SIDE, SIDE // 2)).T, products)
    down, across = tile.rows(SIDE), tile.cols(SIDE)
    triangle = tile.gather(triangles, (matrix, panel, across if undo else down, down if undo else across))
    tile.store(shares, (matrix, col, 0), tile.dot(products, triangle))


@ff.kernel(block="THREADS")
def qr_reflect(
    vectors: Array[T], shares: Array[T], columns: Array[T], panel: i32, first: i32, THREADS: Const[int]
) -> None:
    """Takes those shares. Launch (matrices, panels from `first`, groups of 32 rows from `panel`) blocks."""
    matrix, top, square = ff.block_id(0), panel * SIDE, (SIDE, SIDE)
    col, row = (first + ff.block_id(1)) * SIDE, top + ff.block_id(2) * SIDE
    weights = tile.load(shares, (matrix, col, 0), square)
    change = tile.dot(weights, tile.load(vectors, (matrix, top, row), square))
    at = matrix, col + tile.rows(SIDE), row + tile.cols(SIDE)
    tile.scatter(columns, at, tile.gather(columns, at) - change)


qr_panel_f32 = qr_panel.specialize(T=f32, THREADS=PORTABLE.panel_threads)
qr_shares_f32 = qr_shares.specialize(T=f32, THREADS=PORTABLE.tile_threads)
qr_reflect_f32 = qr_reflect.specialize(T=f32, THREADS=PORTABLE.tile_threads)


def qr(a: Any, mode: str = "reduced") -> Any:
    """`(q, r)`, as in NumPy. `q` is square if `mode` is "complete", and left out if it is "r"."""
    call = ff.Operands("qr", a=a)
    (a,) = call.arrays
    batch, height, width = check_matrices("qr", "a", a)
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"qr: 'mode' must be one of {', '.join(_MODES)}, not {mode!r}")
    inner = height if mode == "complete" else min(height, width)
    q = None if mode == "r" else as_stack(call.output((*batch, height, inner), a.dtype))
    r = as_stack(call.output((*batch, inner, width), a.dtype))
    if r.size:
        _factor(as_stack(a), q, r)
    elif q is not None and q.size:
        _make_identity(q)
    return call.finish()


def _make_identity(stack: ff.DeviceArray) -> None:
    stack.fill(0)
    diagonal_of(stack).fill(1)


def _factor(a: ff.DeviceArray, q: ff.DeviceArray | None, r: ff.DeviceArray) -> None:
    (matrices, height, width), inner = a.shape, r.shape[1]
    if inner == width and height > max(_PIECE_ROWS, 8 * width):
        _in_pieces(a, q, r)
        return
    tuning, panels = tuning_for(a.device, height), count(min(height, width), SIDE)
    factor_panel = specialized(qr_panel, THREADS=tuning.panel_threads)
    find_shares, take_shares = (
        specialized(each, THREADS=tuning.tile_threads) for each in (qr_shares, qr_reflect)
    )
    columns = a.mT.copy()
    vectors = ff.zeros((matrices, min(height, width), height), a.dtype, a.device)
    triangles = ff.empty((matrices, panels, SIDE, SIDE), a.dtype, a.device)
    shares = ff.empty((matrices, max(width, inner), SIDE), a.dtype, a.device)

    def reflect(target: ff.DeviceArray, panel: int, first: int, undo: bool) -> None:
        if (later := count(target.shape[1], SIDE) - first) > 0:
            find_shares(vectors, triangles, target, shares, panel, first, undo, blocks=(matrices, later))
            below = count(height, SIDE) - panel
            take_shares(vectors, shares, target, panel, first, blocks=(matrices, later, below))

    for panel in range(panels):
        factor_panel(columns, vectors, triangles, panel, blocks=matrices)
        reflect(columns, panel, panel + 1, undo=False)
    triu(columns.mT[:, :inner], out=r)
    if q is not None:
        _make_identity(basis := ff.empty((matrices, inner, height), a.dtype, a.device))
        for panel in reversed(range(panels)):
            reflect(basis, panel, panel, undo=True)
        q[...] = basis.mT


def _in_pieces(a: ff.DeviceArray, q: ff.DeviceArray | None, r: ff.DeviceArray) -> None:
    """Factors pieces of the rows side by side, and then all their triangles as one matrix."""
    matrices, height, width = a.shape
    pieces = min(count(height, max(_PIECE_ROWS, 4 * width)), _MOST_PIECES)
    rows, mode = count(height, pieces), "r" if q is None else "reduced"
    # The few rows of zeros lie below the last piece's diagonal, so they are zeros in its Q too.
    padded = ff.zeros((matrices, pieces * rows, width), a.dtype, a.device)
    padded[:, :height] = a
    each = qr(padded.reshape(matrices, pieces, rows, width), mode)
    if q is None:
        _factor(each.reshape(matrices, -1, width), None, r)
        return
    joining = ff.empty((matrices, pieces * width, width), a.dtype, a.device)
    _factor(each[1].reshape(joining.shape), joining, r)
    q[...] = matmul(each[0], joining.reshape(each[1].shape)).reshape(padded.shape)[:, :height]
