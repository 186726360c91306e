"""The INT4 matrix product at batch 1, as a language model runs it for each token, and at batch 256."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check

_ROWS, _COLS, _BATCH = 14336, 4096, 256
# PyTorch scales groups of weights. Its largest group is nearest to our one scale a row, and reads least.
_TORCH_GROUP = 256
_TORCH_INNER_K_TILES = 8


def _words(random: np.random.Generator, count: int) -> NDArray[Any]:
    return random.integers(2**32, size=count, dtype=np.uint32)


def _unpack(words: NDArray[Any]) -> NDArray[Any]:
    nibbles = (words.astype(np.int64)[..., None] >> np.arange(0, 32, 4)) & 15
    return np.where(nibbles < 8, nibbles, nibbles - 16).reshape(len(words), -1)


def _torch_operands(torch: Any, bench: Bench, weights: Any, activations: Any, row_scales: Any) -> list[Any]:
    """PyTorch's weights are biased by 8, with the first of each pair in the high half of its byte."""
    biased = weights.view(np.uint8) ^ 0x88
    groups = np.zeros((_COLS // _TORCH_GROUP, len(weights), 2), np.float32)
    groups[..., 0] = row_scales
    x, pairs, scales_and_zeros = bench.tensors(_unpack(activations), biased << 4 | biased >> 4, groups)
    packed = torch._convert_weight_to_int4pack(pairs, _TORCH_INNER_K_TILES)
    return [x.bfloat16(), packed, scales_and_zeros.bfloat16()]


def _matmul(bench: Bench) -> Iterator[Row]:
    # Smaller devices get about as many bytes of weights as they get elements elsewhere.
    rows = min(_ROWS, bench.scale.elements // (_COLS // 2))
    weights = inputs.tiled(_words, (rows, _COLS // 8))
    random = np.random.default_rng(1)
    activations = _words(random, _COLS // 8)[None]
    row_scales, batch_scales = (random.uniform(0.5, 1.5, count).astype(np.float32) for count in (rows, 1))
    sample = inputs.sample_of(rows, 8)
    sums = _unpack(inputs.take(weights, sample)) @ _unpack(activations)[0]
    scaled = (sums * inputs.take(row_scales, sample)).astype(np.float32)

    def launch(weights: Any, activations: Any, row_scales: Any, batch_scales: Any, out: Any) -> None:
        ops.i4x8_batched_matmul_f32_scaled(
            weights, activations, row_scales, batch_scales, 1, rows, _COLS, out
        )

    def with_torch(torch: Any) -> float:
        def multiply(x: Any, packed: Any, scales_and_zeros: Any) -> Any:
            return torch._weight_int4pack_mm(x, packed, _TORCH_GROUP, scales_and_zeros)

        tensors = _torch_operands(torch, bench, weights, activations, row_scales)
        # It rounds each scaled weight, and the result, to bf16.
        check(inputs.take(multiply(*tensors)[0].float(), sample), scaled, 0.02, 0.02 * float(scaled.std()))
        return bench.time_torch(multiply, tensors)

    arrays = [*bench.upload(weights, activations, row_scales, batch_scales), ff.zeros((1, rows), ff.f32)]
    launch(*arrays)
    # WGSL may swap the two multiplications. An error of 1 in any sum is still far more than this.
    check(inputs.take(arrays[-1][0], sample), scaled * batch_scales, 3e-7)
    traffic = sum(array.nbytes for array in arrays)
    row = functools.partial(Row, bench.time(launch, arrays), traffic, work=f"1x{rows}x{_COLS}")
    if bench.device.kind == "gpu":
        yield row(bench.torch_peer("int4", with_torch), bench.speed_target(1.5, 1.0))
    yield row(bench.copy_peer(traffic))


def _batched_matmul(bench: Bench) -> Iterator[Row]:
    rows, batch = (_ROWS, _BATCH) if bench.device.kind == "gpu" else (128, 32)
    weights = inputs.tiled(_words, (rows, _COLS // 8))
    random = np.random.default_rng(1)
    activations = _words(random, batch * _COLS // 8).reshape(batch, -1)
    scales = [random.uniform(0.5, 1.5, count).astype(np.float32) for count in (rows, batch)]
    sample = inputs.sample_of(rows)
    sums = _unpack(inputs.take(weights, sample)).astype(float) @ _unpack(activations).T

    def launch(weights: Any, activations: Any, row_scales: Any, batch_scales: Any, out: Any) -> None:
        ops.i4x8_batched_matmul_f32_scaled(
            weights, activations, row_scales, batch_scales, batch, rows, _COLS, out
        )

    def with_torch(torch: Any) -> float:
        def multiply(x: Any, dense: Any, out: Any) -> None:
            torch.matmul(x, dense.T, out=out)

        x, words = bench.tensors(_unpack(activations), weights.view(np.int32))
        dense = torch.stack([words << shift >> 28 for shift in range(28, -1, -4)], -1).flatten(1).bfloat16()
        tensors = x.bfloat16(), dense, dense.new_empty((batch, rows))
        multiply(*tensors)
        check(inputs.take(tensors[-1].T.float(), sample), sums, 0.01, 0.01 * float(sums.std()))
        return bench.time_torch(multiply, tensors)

    arrays = [*bench.upload(weights, activations, *scales), ff.zeros((batch, rows), ff.f32)]
    launch(*arrays)
    scaled = sums * inputs.take(scales[0], sample)[:, None] * scales[1]
    check(inputs.take(arrays[-1].numpy().T, sample), scaled, 3e-7)
    peer = bench.torch_peer("int4 as bf16", with_torch) if bench.device.kind == "gpu" else None
    seconds, work, flops = bench.time(launch, arrays), f"{batch}x{rows}x{_COLS}", 2 * batch * rows * _COLS
    yield Row(seconds, 0, peer, bench.speed_target(1.0), work=work, flops=flops, is_narrow=True)


CASES = [Case("int4 matmul", _matmul), Case("int4 batched matmul", _batched_matmul)]
