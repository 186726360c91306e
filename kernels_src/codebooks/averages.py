"""Training a codebook by moving averages. Vectors are sorted by code and then summed, so the bits repeat."""

from __future__ import annotations

import math
from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32, f64, i32, u32

from ..arguments import check_array, check_dtype, integer, real
from ..experts.routing import plan_into
from ..indexing.indices import INTEGERS, usable
from ..matmul.runs import sum_runs
from .assignment import check_codebook

__all__ = ["vq_ema_update"]

T = TypeVar("T", bound=float)
Total = TypeVar("Total", bound=float)
_THREADS = 64


@ff.func
def _scrambled(code: i32, seed: u32) -> u32:
    bits = (u32(code + 1) * 2654435761) ^ (seed * 2246822519) ^ (seed >> 15)
    bits = (bits ^ (bits >> 13)) * 3266489917
    return bits ^ (bits >> 16)


@ff.kernel(block=_THREADS)
def update_codes(
    z: Array[T],
    counts: Array[i32],
    sums: Array[Total],
    embed_sum: Array[T],
    cluster_size: Array[T],
    new_sum: Array[T],
    new_size: Array[T],
    new_codebook: Array[T],
    decay: Total,
    uptake: Total,
    eps: Total,
    dead_threshold: Total,
    seed: u32,
    normalize: bool,
) -> None:
    """Launch a block for each code. `counts` and `sums` are of its vectors, and `uptake` is 1 - decay."""
    code, cols = ff.block_id(), z.shape[1]
    old, count = cluster_size[code], sums.dtype(counts[code])
    # Rounding must not take a steady size below the threshold.
    size = old if old == count else decay * old + uptake * count
    squares = 0.0
    for col in range(ff.thread_id(), cols if normalize else 0, _THREADS):
        mean = (decay * embed_sum[code, col] + uptake * sums[code, col]) / max(size, eps)
        squares += mean * mean
    rms = ff.sqrt(ff.block_sum(squares) / max(cols, 1))
    is_dead, spare = size < dead_threshold, i32(_scrambled(code, seed) % u32(len(z)))
    for col in range(ff.thread_id(), cols, _THREADS):
        total, fresh = decay * embed_sum[code, col] + uptake * sums[code, col], z[spare, col]
        new_sum[code, col] = fresh if is_dead else total
        new_codebook[code, col] = fresh if is_dead else total / max(size, eps) / (rms if rms > eps else 1.0)
    if ff.thread_id() == 0:
        new_size[code] = 1.0 if is_dead else size


vq_update_f32 = update_codes.specialize(T=f32, Total=f32)


def vq_ema_update(
    z: Any,
    indices: Any,
    embed_sum: Any,
    cluster_size: Any,
    codebook: Any,
    decay: float = 0.99,
    eps: float = 1e-5,
    dead_threshold: float = 1.0,
    seed: int = 0,
    normalize: bool = False,
) -> tuple[Any, Any, Any]:
    """New `(embed_sum, cluster_size, codebook)`, after the vectors `z` were given the codes `indices`.

    A code whose size falls below `dead_threshold` starts again at a vector that `seed` picks.
    """
    op = "vq_ema_update"
    call = ff.Operands(
        op, z=z, indices=indices, embed_sum=embed_sum, cluster_size=cluster_size, codebook=codebook
    )
    z, indices, embed_sum, cluster_size, codebook = call.arrays
    check_codebook(op, z, codebook)
    if not len(z):
        raise ValueError(f"{op}: 'z' must have at least one row, for dead codes to start from")
    check_dtype(op, "indices", indices, INTEGERS)
    check_array(op, "indices", indices, indices.dtype, (len(z),))
    check_array(op, "embed_sum", embed_sum, z.dtype, codebook.shape)
    check_array(op, "cluster_size", cluster_size, z.dtype, (len(codebook),))
    options = (
        *_rates(op, decay, eps, dead_threshold),
        integer(op, "seed", seed, 0, 2**32 - 1),
        bool(normalize),
    )
    results = [call.output(each.shape, z.dtype) for each in (embed_sum, cluster_size, codebook)]
    counts, offsets, order, *_ = plan_into(
        call, usable(op, "indices", indices)[:, None], len(codebook), call.empty
    )
    sums = call.empty(codebook.shape, f64 if z.itemsize == 8 else f32)
    sum_runs(call, z, order, offsets, sums)
    update_codes(z, counts, sums, embed_sum, cluster_size, *results, *options, blocks=len(codebook))
    return call.finish()  # type: ignore[no-any-return]


def _rates(op: str, decay: Any, eps: Any, dead_threshold: Any) -> tuple[float, float, float, float]:
    decay, eps, least = (
        real(op, "decay", decay),
        real(op, "eps", eps),
        real(op, "dead_threshold", dead_threshold),
    )
    if not 0 <= decay <= 1:
        raise ValueError(f"{op}: 'decay' must be from 0 to 1, not {decay}")
    if not 0 < eps < math.inf:
        raise ValueError(f"{op}: 'eps' must be finite and above 0, not {eps}")
    if not least >= 0:
        raise ValueError(f"{op}: 'dead_threshold' must be at least 0, not {least}")
    return decay, 1 - decay, eps, least
