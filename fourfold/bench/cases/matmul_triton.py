"""A matrix product in Triton, as a peer. Importing this needs Triton."""

# mypy: disable-error-code="untyped-decorator, misc, unused-ignore"

from typing import Any

import triton
import triton.language as tl

_CONFIGS = [
    triton.Config({"BM": rows, "BN": cols, "BK": 64}, num_warps=warps, num_stages=stages)
    for rows, cols, warps, stages in ((128, 256, 8, 3), (128, 256, 8, 4), (256, 128, 8, 4), (128, 128, 4, 3))
]


@triton.autotune(_CONFIGS, key=["size"])
@triton.jit
def _square_product(a, b, out, size, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):  # type: ignore
    # Eight rows of tiles run together, to share the cache.
    rows = (tl.program_id(2) * 8 + tl.program_id(0)) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    left = a + rows * size + tl.arange(0, BK)[None, :]
    right = b + tl.arange(0, BK)[:, None] * size + cols
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, size, BK):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += BK
        right += BK * size
    tl.store(out + rows * size + cols, total.to(out.dtype.element_ty))


def multiply(a: Any, b: Any, out: Any) -> None:
    """For square matrices whose size is a multiple of 2048, which spares it all masks."""
    size = len(a)
    _square_product[lambda tile: (8, size // tile["BN"], size // (8 * tile["BM"]))](a, b, out, size)
