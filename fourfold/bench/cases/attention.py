"""Attention as a language model runs it: causally over a prompt, and then for one token over its cache."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Peer, Row, check

_BF16 = np.dtype(ml_dtypes.bfloat16)
_Shape = tuple[int, int, int, int]


def _normal(random: np.random.Generator, count: int) -> NDArray[Any]:
    return inputs.normal(random, count).astype(_BF16)


def _check(result: Any, hosts: list[NDArray[Any]], causal: bool) -> None:
    """Some rows of the first and the last head."""
    for head in 0, -1:
        q, k, v = (host[head, head].astype(np.float64) for host in hosts)
        sample = inputs.sample_of(len(q))
        scores = inputs.take(q, sample) @ k.T * q.shape[1] ** -0.5
        if causal:
            scores[np.arange(len(k)) > inputs.take(np.arange(len(q)), sample)[:, None]] = -np.inf
        weights = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
        found = result[head, head]
        # The weights and the result are each rounded to bf16.
        errors = inputs.take(found.float() if hasattr(found, "float") else found, sample) - weights @ v
        check(errors / (weights @ abs(v)), np.zeros(errors.shape), atol=2**-7)


def _rows(bench: Bench, queries: _Shape, keys: _Shape, causal: bool, target: float) -> Iterator[Row]:
    hosts = [inputs.tiled(_normal, shape, seed) for seed, shape in enumerate((queries, keys, keys))]

    def launch(q: Any, k: Any, v: Any, out: Any) -> None:
        ops.scaled_dot_product_attention(q, k, v, causal=causal, out=out)

    def with_torch(backend: str) -> float:
        torch, choice = (importlib.import_module(name) for name in ("torch", "torch.nn.attention"))
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            is_causal=causal,
            enable_gqa=queries[1] > keys[1],
        )
        tensors = [bits.view(torch.bfloat16) for bits in bench.tensors(*(x.view(np.int16) for x in hosts))]
        with choice.sdpa_kernel(getattr(choice.SDPBackend, backend)):
            _check(attend(*tensors), hosts, causal)
            return bench.time_torch(attend, tensors)

    def peer(name: str, backend: str) -> Peer:
        if bench.torch_device is None:
            return Peer(name, problem="PyTorch is not installed, or can't use this device")
        return bench.peer(name, (queries, keys), functools.partial(with_torch, backend))

    arrays = [*bench.upload(*hosts), ff.zeros(queries, ff.bf16)]
    launch(*arrays)
    _check(arrays[-1], hosts, causal)
    traffic, work = sum(array.nbytes for array in arrays), "x".join(map(str, (*queries[:2], *keys[2:])))
    row = functools.partial(Row, bench.time(launch, arrays), traffic, work=f"bf16 {work}")
    name = "FlashAttention-2" if bench.device.kind == "gpu" else "torch"
    yield row(peer(name, "FLASH_ATTENTION"), bench.speed_target(target) if target else None)
    if _is_full_size(bench):
        yield row(peer("cuDNN", "CUDNN_ATTENTION") if causal else bench.copy_peer(traffic))


def _is_full_size(bench: Bench) -> bool:
    """Without matrix units, the full size takes too long to repeat."""
    return bench.device.backend == "cuda" and bench.scale.elements >= 2**26


def _causal(bench: Bench) -> Iterator[Row]:
    side = round(bench.scale.elements**0.25)
    shape = (4, 32, 4096, 128) if _is_full_size(bench) else (1, 8, max(32, side * side // 8), 64)
    return _rows(bench, shape, shape, causal=True, target=1.4)


def _decoding(bench: Bench) -> Iterator[Row]:
    """Four heads of queries share each head of keys."""
    batch, heads, size = (4, 8, 128) if bench.device.kind == "gpu" else (1, 1, 64)
    length = max(256, bench.scale.elements // (2 * 4 * 8 * 128))
    queries, keys = (batch, 4 * heads, 1, size), (batch, heads, length, size)
    return _rows(bench, queries, keys, causal=False, target=0)


CASES = [Case("attention causal", _causal), Case("attention decoding", _decoding)]
