"""From vectors to the numbers of their nearest codes, and back."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32, i32, tile

from ..arguments import FLOATS, check_matrix
from ..indexing.gathering import gather_into
from ..indexing.indices import MOST, usable

__all__ = ["vq_assign", "vq_lookup"]

T = TypeVar("T", bound=float)
# Vectors in a block, codes and columns in a step, and threads.
_GPU, _GPU_FEW, _CPU, _PORTABLE = (64, 64, 16, 128), (16, 128, 8, 128), (16, 32, 16, 1), (16, 32, 16, 64)
# Below this many vectors, the larger tile leaves much of a GPU idle.
_FEW_VECTORS = 2**14


@ff.func
def _add_square(total: Any, a: Any, b: Any) -> Any:
    return total + (a - b) * (a - b)


@ff.kernel(block="THREADS")
def nearest_codes(
    z: Array[T],
    codebook: Array[T],
    indices: Array[i32],
    VECTORS: Const[int],
    CODES: Const[int],
    DEPTH: Const[int],
    THREADS: Const[int],
) -> None:
    """Launch ceil(len(z) / VECTORS) blocks.

    It squares differences. A matrix product would be quicker, but cancels where vectors are far from 0.
    """
    first = ff.block_id() * VECTORS
    # Each column keeps its own best, so threads compare notes only at the end.
    least = tile.zeros((VECTORS, CODES), z.dtype) + math.inf
    nearest = tile.zeros((VECTORS, CODES), i32)
    for start in range(0, len(codebook), CODES):
        total = tile.zeros((VECTORS, CODES), z.dtype)
        for col in range(0, z.shape[1], DEPTH):
            vectors = tile.load(z, (first, col), (VECTORS, DEPTH))
            total = tile.contract(
                vectors, tile.load(codebook, (start, col), (CODES, DEPTH)).T, total, _add_square
            )
        # The first NaN wins, as in NumPy's argmin.
        distance = -1.0 if ff.isnan(total) else total
        is_nearer = distance < least and tile.cols(CODES) < len(codebook) - start
        least = distance if is_nearer else least
        nearest = start + tile.cols(CODES) if is_nearer else nearest
    best = tile.min(least, 1)
    tile.scatter(indices, (first + tile.rows(VECTORS),), tile.min(nearest if least == best else MOST, 1))


vq_assign_f32 = nearest_codes.specialize(T=f32, VECTORS=16, CODES=32, DEPTH=16, THREADS=64)


def vq_assign(z: Any, codebook: Any) -> tuple[Any, Any]:
    """The i32 number of each vector's nearest code, the lowest if they tie, and those codes."""
    op = "vq_assign"
    call = ff.Operands(op, z=z, codebook=codebook)
    z, codebook = call.arrays
    check_codebook(op, z, codebook)
    indices = call.output((len(z),), i32)
    tiling = _tiling(call.device, z)
    nearest_codes(z, codebook, indices, *tiling, blocks=-(-len(z) // tiling[0]))
    gather_into(op, call.output(z.shape, z.dtype), codebook, 0, indices)
    return call.finish()  # type: ignore[no-any-return]


def vq_lookup(codebook: Any, indices: Any, *, out: Any = None) -> Any:
    """`codebook[indices]`, for indices of any shape."""
    op = "vq_lookup"
    call = ff.Operands(op, codebook=codebook, indices=indices, out=out)
    codebook, indices = call.arrays
    _, cols = check_matrix(op, "codebook", codebook, FLOATS, "(codes, columns)")
    indices = usable(op, "indices", indices)
    result = call.output((*indices.shape, cols), codebook.dtype)
    gather_into(op, result.reshape(indices.size, cols), codebook, 0, indices.reshape(indices.size))
    return call.finish()


def check_codebook(op: str, z: ff.DeviceArray, codebook: ff.DeviceArray) -> None:
    _, cols = check_matrix(op, "z", z, FLOATS, "(vectors, columns)")
    codes, width = check_matrix(op, "codebook", codebook, (z.dtype,), "(codes, columns)")
    if not codes or width != cols:
        raise ValueError(f"{op}: 'codebook' must have one or more rows of {cols}, not shape {codebook.shape}")


def _tiling(device: Any, z: ff.DeviceArray) -> tuple[int, int, int, int]:
    if device.kind != "gpu":
        return _CPU if device.target and device.target.cpu else _PORTABLE
    return _GPU_FEW if len(z) < _FEW_VECTORS or z.itemsize == 8 else _GPU
