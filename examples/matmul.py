"""A matrix product in tiles. Run it to check it against NumPy on the best device."""

from typing import TypeVar

import numpy as np

import fourfold as ff
from fourfold import Array, Const, f16, f32, tile

T = TypeVar("T")
# Blocks that run together take this many rows of tiles, so that they share operands in the cache.
GROUP = 8


@ff.kernel(block="THREADS")
def matmul(
    a: Array[T],
    b: Array[T],
    out: Array[T],
    BM: Const[int],
    BN: Const[int],
    BK: Const[int],
    THREADS: Const[int],
) -> None:
    """out = a @ b. Launch with blocks=(ceil(M / (GROUP * BM)), ceil(N / BN), GROUP)."""
    row = (ff.block_id(0) * GROUP + ff.block_id(2)) * BM
    col = ff.block_id(1) * BN
    if row >= a.shape[0]:
        return
    acc = tile.zeros((BM, BN))
    for k in range(0, a.shape[1], BK):
        acc += tile.dot(tile.load(a, (row, k), (BM, BK)), tile.load(b, (k, col), (BK, BN)))
    tile.store(out, (row, col), acc)


# Matrix units want large tiles. These smaller ones fit every device, a browser's too.
matmul_f16_hopper = matmul.specialize(T=f16, BM=128, BN=256, BK=64, THREADS=256)
matmul_f32 = matmul.specialize(T=f32, BM=64, BN=64, BK=8, THREADS=64)

if __name__ == "__main__":
    x, y = np.random.default_rng(0).standard_normal((2, 300, 300), np.float32)
    product = np.empty_like(x)
    matmul_f32(x, y, product, blocks=(-(-300 // (GROUP * 64)), -(-300 // 64), GROUP))
    np.testing.assert_allclose(product, x.astype(float) @ y, atol=1e-3)
    print(f"The product on {ff.device()} matches NumPy's.")
