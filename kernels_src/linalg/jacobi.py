"""Steering block Jacobi sweeps over a stack of square matrices."""

from __future__ import annotations

from fourfold import lang as ff

from ..matmul.products import matmul
from . import jacobi_kernels as kernels
from .checks import LinAlgError
from .magnitudes import euclidean

# Half the sides of the tiles. A matrix that fits none is cut into the last.
HALVES = (4, 8, 16)
# The most blocks that share one pair's Gram matrix.
GRAM_PARTS = 8
MAX_SWEEPS = 60


def in_units(call: ff.Operands, a: ff.DeviceArray) -> tuple[ff.DeviceArray, ff.DeviceArray]:
    """The matrices, scaled to norms near 1, and the norms that they had."""
    norms, scaled = euclidean(a, axis=(1, 2)), call.empty(a.shape, a.dtype)
    kernels.to_units(a, norms, scaled, threads=a.shape)
    return scaled, norms


def diagonalise(
    call: ff.Operands,
    a: ff.DeviceArray,
    norms: ff.DeviceArray,
    values: ff.DeviceArray,
    *,
    gram: bool,
    planes: int,
) -> ff.DeviceArray:
    """Rotate matrices that are `in_units`. Gives `work` without its padding, in the order of `values`.

    Those are set to the eigenvalues, ascending, or with `gram` to the singular values, descending.
    """
    count, n, _ = a.shape
    half = next((each for each in HALVES if n <= 2 * each), HALVES[-1])
    side = n + -n % (2 * half)
    work = call.empty((count, planes, side, side), a.dtype)
    kernels.start_work(a, work, threads=work.shape)

    def in_order(work: ff.DeviceArray, is_refined: bool = False) -> ff.DeviceArray:
        if gram:
            keys = euclidean(work[:, 0, :n], axis=2)
        elif is_refined:
            # The diagonal was rounded at each of thousands of rotations, but these are rounded once.
            vectors = work[:, 1, :n, :n]
            keys = kernels.rayleigh(vectors, matmul(vectors, a), axis=2)
        else:
            keys = work.reshape(count, -1)[:, : n * (side + 1) : side + 1]
        order, result = call.empty((count, n), ff.i32), call.empty(work.shape, work.dtype)
        kernels.rank_keys(keys, norms, order, values, gram, threads=order.shape)
        kernels.reorder_work(work, order, result, gram, threads=work.shape)
        return result

    if side == 2 * half:
        kernels.diagonalise_tiles(work, n, MAX_SWEEPS, half, gram, blocks=count)
        return in_order(work)[..., :n, :n]
    for _ in range(MAX_SWEEPS):
        if not _sweep(call, work, n, half, gram).item():
            return in_order(work, is_refined=True)[..., :n, :n]
        # Close values converge quadratically only if they are neighbours.
        work = in_order(work)
    raise LinAlgError(kernels.NO_CONVERGENCE)


def _sweep(call: ff.Operands, work: ff.DeviceArray, n: int, half: int, gram: bool) -> ff.DeviceArray:
    """Let each band meet every other. Gives a flag that calls for another sweep."""
    count, planes, side, _ = work.shape
    pairs, tile = side // (2 * half), (2 * half, 2 * half)
    turns, unsettled = call.empty((count, pairs, *tile), work.dtype), ff.zeros(1, ff.i32, call.device)
    source = call.empty((count, pairs, min(pairs, GRAM_PARTS), *tile), work.dtype) if gram else work
    for step in range(2 * pairs - 1):
        if gram:
            kernels.gram_parts(work, source, step, half, blocks=source.shape[:3])
        kernels.find_turns(source, turns, unsettled, n, step, half, gram, blocks=(count, pairs))
        kernels.apply_turns(work, turns, step, half, gram, blocks=(count, planes, pairs, pairs))
    return unsettled
