"""Causal flash attention in tiles. Run it to check it against NumPy on the best device."""

import math
from typing import TypeVar

import numpy as np

import fourfold as ff
from fourfold import Array, Const, bf16, f32, tile

T = TypeVar("T")
# Fast maths need not honour infinities, so a masked score is merely very low.
MASKED = -1e30


@ff.kernel(block="THREADS", fast_math=True)
def attention(
    q: Array[T],
    k: Array[T],
    v: Array[T],
    out: Array[T],
    D: Const[int],
    BM: Const[int],
    BN: Const[int],
    THREADS: Const[int],
) -> None:
    """Arrays are (heads, length, D). Launch with blocks=(heads, ceil(length / BM))."""
    head, part = ff.block_id(0), ff.block_id(1)
    # Later queries see more keys. Going both ways by turns spreads the work evenly.
    first = (part if head % 2 else ff.grid_size(1) - 1 - part) * BM
    scale = math.log2(math.e) / math.sqrt(D)
    queries = tile.load(q, (head, first, 0), (BM, D))
    peak = tile.full((BM, 1), MASKED)
    total = tile.zeros((BM, 1))
    acc = tile.zeros((BM, D))
    for start in range(0, first + BM, BN):
        scores = tile.dot(queries, tile.load(k, (head, start, 0), (BN, D)).T)
        if start + BN > first:
            scores = scores if start + tile.cols(BN) <= first + tile.rows(BM) else MASKED
        new_peak = max(peak, tile.max(scores, 1) * scale)
        weights = ff.exp2(scores * scale - new_peak)
        fade = ff.exp2(peak - new_peak)
        total = total * fade + tile.sum(weights, 1)
        peak = new_peak
        acc = tile.dot(q.dtype(weights), tile.load(v, (head, start, 0), (BN, D)), acc * fade)
    tile.store(out, (head, first, 0), acc * (1.0 / total))


# Matrix units want large tiles. These smaller ones fit every device, a browser's too.
attention_bf16_hopper = attention.specialize(T=bf16, D=128, BM=128, BN=128, THREADS=256)
attention_f32 = attention.specialize(T=f32, D=32, BM=32, BN=16, THREADS=64)

if __name__ == "__main__":
    x, y, z = np.random.default_rng(0).standard_normal((3, 2, 100, 32), np.float32)
    result = np.empty_like(x)
    attention_f32(x, y, z, result, blocks=(2, -(-100 // 32)))
    exact = np.tril(np.exp(x.astype(float) @ y.transpose(0, 2, 1) / math.sqrt(32)))
    np.testing.assert_allclose(result, exact / exact.sum(2, keepdims=True) @ z, atol=1e-4)
    print(f"Attention on {ff.device()} matches NumPy's.")
