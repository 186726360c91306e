"""The Q4_0 matrix-vector product, as a language model runs it for each token."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

_ROWS, _COLS = 14336, 4096
_BLOCK = np.dtype([("scale", np.float16), ("codes", np.uint8, 16)])
_TORCH_INNER_K_TILES = 8


def _blocks(random: np.random.Generator, count: int) -> NDArray[Any]:
    blocks = random.integers(256, size=count * _BLOCK.itemsize, dtype=np.uint8).view(_BLOCK)
    blocks["scale"] = random.uniform(0.5, 1.5, count)
    return blocks


def _time_torch(bench: Bench, blocks: Any, x: Any, verify: Any, torch: Any) -> float:
    """The same weights in groups of 32. PyTorch keeps the first of each pair in the high half of its byte."""

    def multiply(x: Any, packed: Any, scales_and_zeros: Any) -> Any:
        return torch._weight_int4pack_mm(x, packed, 32, scales_and_zeros)

    x, codes, scales = bench.tensors(x.astype(np.float32), blocks["codes"].copy(), blocks["scale"].T.copy())
    nibbles = torch.cat([codes & 15, codes >> 4], -1).flatten(1)
    packed = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], _TORCH_INNER_K_TILES)
    tensors = x.bfloat16(), packed, torch.stack([scales, 0 * scales], -1).bfloat16()
    verify(multiply(*tensors)[0].float(), 0.02)
    return bench.time_torch(multiply, tensors)


def _matvec(bench: Bench) -> Iterator[Row]:
    # Smaller devices get about as many bytes of weights as they get elements elsewhere.
    rows = min(_ROWS, bench.scale.elements // (_COLS // 2))
    blocks = inputs.tiled(_blocks, (rows, _COLS // 32))
    x = inputs.normal(np.random.default_rng(1), _COLS)[None].astype(ml_dtypes.bfloat16)
    sample = inputs.sample_of(rows, 8)
    codes = inputs.take(blocks["codes"], sample)
    values = (np.concatenate([codes % 16, codes // 16], -1) - 8) * inputs.take(blocks["scale"], sample)[
        ..., None
    ]
    expected = values.reshape(-1, _COLS) @ x[0].astype(np.float64)

    def verify(found: Any, noise: float) -> None:
        check(inputs.take(found, sample), expected, 2**-8, noise * float(expected.std()))

    def launch(x: Any, weights: Any, out: Any) -> None:
        ops.quantized_matmul(x, weights, "Q4_0", out=out)

    arrays = [*bench.upload(x, blocks.view(np.uint8)), ff.zeros((1, rows), ff.bf16)]
    launch(*arrays)
    verify(arrays[-1].numpy()[0], 1e-5)
    traffic = sum(array.nbytes for array in arrays)
    row = functools.partial(Row, bench.time(launch, arrays), traffic, work=f"1x{rows}x{_COLS} bf16")
    if bench.device.kind == "gpu":
        peer = bench.torch_peer("q4_0", functools.partial(_time_torch, bench, blocks, x, verify))
        yield row(peer, bench.speed_target(1.3))
    yield row(bench.copy_peer(traffic))


CASES = [Case("q4_0 matvec", _matvec)]
