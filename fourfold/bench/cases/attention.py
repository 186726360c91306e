"""Attention in a language model: causally over a prompt, for one token over its cache, and backward."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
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
_PEERS = {"FLASH_ATTENTION": "FlashAttention-2", "CUDNN_ATTENTION": "cuDNN"}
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


def _peer(bench: Bench, backend: str, hosts: list[NDArray[Any]], measure: Callable[..., float]) -> Peer:
    """PyTorch, held to one of its kernels. `measure` is given the module, and the arrays as tensors."""
    name = _PEERS[backend] if bench.device.kind == "gpu" else "torch"
    if bench.torch_device is None:
        return Peer(name, problem="PyTorch is not installed, or can't use this device")

    def held() -> float:
        torch, choice = (importlib.import_module(each) for each in ("torch", "torch.nn.attention"))
        tensors = [bits.view(torch.bfloat16) for bits in bench.tensors(*(x.view(np.int16) for x in hosts))]
        with choice.sdpa_kernel(getattr(choice.SDPBackend, backend)):
            return measure(torch, tensors)

    return bench.peer(name, ("attention", *(host.shape for host in hosts)), held)


def _rows(bench: Bench, queries: _Shape, keys: _Shape, causal: bool, target: float) -> Iterator[Row]:
    hosts = [inputs.tiled(_normal, shape, seed) for seed, shape in enumerate((queries, keys, keys))]

    def launch(q: Any, k: Any, v: Any, out: Any) -> None:
        ops.scaled_dot_product_attention(q, k, v, causal=causal, out=out)

    def with_torch(torch: Any, tensors: list[Any]) -> float:
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            is_causal=causal,
            enable_gqa=queries[1] > keys[1],
        )
        _check(attend(*tensors), hosts, causal)
        return bench.time_torch(attend, tensors)

    arrays = [*bench.upload(*hosts), ff.zeros(queries, ff.bf16)]
    launch(*arrays)
    _check(arrays[-1], hosts, causal)
    traffic, work = sum(array.nbytes for array in arrays), "x".join(map(str, (*queries[:2], *keys[2:])))
    seconds, flops = bench.time(launch, arrays), (2 if causal else 4) * hosts[0].size * keys[2]
    row = functools.partial(Row, seconds, traffic, work=f"bf16 {work}", flops=flops, is_narrow=True)
    yield row(
        _peer(bench, "FLASH_ATTENTION", hosts, with_torch), bench.speed_target(target) if target else None
    )
    if _is_full_size(bench):
        yield row(_peer(bench, "CUDNN_ATTENTION", hosts, with_torch) if causal else bench.copy_peer(traffic))


def _is_full_size(bench: Bench) -> bool:
    """Without matrix units, the full size takes too long to repeat."""
    return bench.device.backend == "cuda" and bench.scale.elements >= 2**26


def _prompt(bench: Bench, heads: int = 8) -> _Shape:
    side = round(bench.scale.elements**0.25)
    return (4, 32, 4096, 128) if _is_full_size(bench) else (1, heads, max(32, side * side // 8), 64)


def _causal(bench: Bench) -> Iterator[Row]:
    shape = _prompt(bench)
    return _rows(bench, shape, shape, causal=True, target=1.4)


def _decoding(bench: Bench) -> Iterator[Row]:
    """Four heads of queries share each head of keys."""
    batch, heads, size = (4, 8, 128) if bench.device.kind == "gpu" else (1, 1, 64)
    length = max(256, bench.scale.elements // (2 * 4 * 8 * 128))
    queries, keys = (batch, 4 * heads, 1, size), (batch, heads, length, size)
    return _rows(bench, queries, keys, causal=False, target=0)


def _gradient_check(hosts: list[NDArray[Any]]) -> Callable[[Any], None]:
    """All of the last head's dq, dk and dv, each to within two roundings of the terms that it sums."""
    dy, q, k, v = (host[-1, -1].astype(np.float64) for host in hosts)
    scale = q.shape[1] ** -0.5
    weights = np.tril(np.exp(q @ k.T * scale))
    weights /= weights.sum(1, keepdims=True)
    pulls, drifts = dy @ v.T, dy * (weights @ v)
    slopes = scale * weights * (pulls - drifts.sum(1, keepdims=True))
    sizes = scale * weights * (abs(pulls) + abs(drifts).sum(1, keepdims=True))
    expected = slopes @ k, slopes.T @ q, weights.T @ dy
    bounds = sizes @ abs(k), sizes.T @ abs(q), weights.T @ abs(dy)

    def check_gradients(gradients: Any) -> None:
        for gradient, exact, bound in zip(gradients, expected, bounds, strict=True):
            head = gradient[-1, -1]
            found = inputs.take(head.float() if hasattr(head, "float") else head, [slice(None)])
            check((found - exact) / bound, np.zeros(exact.shape), atol=2**-7)

    return check_gradients


def _backward(bench: Bench) -> Iterator[Row]:
    """The peer keeps its forward result. Ours is timed with that too, and then working it out again."""
    shape = _prompt(bench, heads=8 if bench.device.kind == "gpu" else 2)
    hosts = [inputs.tiled(_normal, shape, seed) for seed in (3, 0, 1, 2)]
    check_gradients = _gradient_check(hosts)

    def launch(dy: Any, q: Any, k: Any, v: Any, out: Any = None) -> Any:
        return ops.flash_attention_causal_backward(dy, q, k, v, out=out)

    def with_torch(torch: Any, tensors: list[Any]) -> float:
        @functools.cache
        def forward(*operands: Any) -> tuple[Any, list[Any]]:
            leaves = [each.detach().requires_grad_() for each in operands]
            return torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True), leaves

        def backward(dy: Any, *operands: Any) -> Any:
            return torch.autograd.grad(*forward(*operands), dy, retain_graph=True)

        check_gradients(backward(*tensors))
        return bench.time_torch(backward, tensors)

    arrays, work = bench.upload(*hosts), f"bf16 {'x'.join(map(str, shape))}"
    peer, nbytes = _peer(bench, "FLASH_ATTENTION", hosts, with_torch), arrays[0].nbytes
    saved = [*arrays, ops.flash_attention_causal(arrays[1], arrays[2], arrays[3])]
    check_gradients(launch(*saved))
    # Five products, each over half the square.
    row = functools.partial(Row, flops=5 * hosts[0].size * shape[2], is_narrow=True)
    yield row(bench.time(launch, saved), 8 * nbytes, peer, bench.speed_target(0.8), work=work)
    if _is_full_size(bench):
        check_gradients(launch(*arrays))
        yield row(bench.time(launch, arrays), 7 * nbytes, peer, work=f"{work}, without out=")


CASES = [
    Case("attention causal", _causal),
    Case("attention decoding", _decoding),
    Case("attention backward", _backward),
]
