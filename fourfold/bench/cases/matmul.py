"""Matrix products against cuBLAS, Triton and NumPy, and transposition against a copy."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import lang as ff
from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Peer, Row, Target, check, with_mean
from ..timing import time_launches, wall_clock

# Tokens, outputs and inputs of linear layers: from Llama 3 8B, Qwen2 7B, ViT-L, Whisper and GPT-2.
_LAYERS = (
    (1, 4096, 4096),
    (1, 14336, 4096),
    (16, 4096, 14336),
    (50, 6144, 4096),
    (128, 14336, 4096),
    (333, 3584, 18944),
    (577, 3072, 1024),
    (1000, 50257, 768),
    (1500, 5120, 1280),
    (2048, 4096, 14336),
    (4100, 6144, 4096),
    (8192, 14336, 4096),
)
_FULL_SIDE = 8192
_CHECKED_LINES = 16
# By type: the relative error of a stored result. That of a sum is about as much of a usual result.
_TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


@functools.cache
def _draw(dtype: Any) -> inputs.Draw:
    return lambda random, count: inputs.normal(random, count).astype(dtype)


def _lines(extent: int) -> list[int]:
    return sorted(
        {0, extent - 1, *np.random.default_rng(extent).integers(extent, size=_CHECKED_LINES).tolist()}
    )


class _Product:
    """Random operands, and a sample of the right result. With `is_linear`, `b` is stored transposed."""

    def __init__(self, bench: Bench, type: Any, shape: tuple[int, ...], is_linear: bool = False) -> None:
        (rows, cols, depth), draw = shape, _draw(type.dtype)
        self.bench, self.work = bench, f"{type} {rows}x{cols}x{depth}"
        a, b = (
            inputs.tiled(draw, (rows, depth)),
            inputs.tiled(draw, (cols, depth)[:: 1 if is_linear else -1], 1),
        )
        self.hosts, self._shape, self._rows, self.cols = [a, b], (rows, cols), _lines(rows), _lines(cols)
        sampled = b[self.cols].T if is_linear else b[:, self.cols]
        self.expected = a[self._rows].astype(np.float64) @ sampled.astype(np.float64)
        self._tolerance, self._usual = _TOLERANCES[a.dtype.name], math.sqrt(depth)

    def _check(self, read_row: Callable[[int], NDArray[Any]]) -> None:
        found = [read_row(row)[self.cols].astype(np.float64) for row in self._rows]
        check(found, self.expected, self._tolerance, self._tolerance * self._usual)

    def time(self, op: Callable[..., object]) -> float:
        def launch(*arrays: Any) -> None:
            op(*arrays[:-1], out=arrays[-1])

        arrays = [*self.bench.upload(*self.hosts), ff.zeros(self._shape, self.hosts[0].dtype)]
        launch(*arrays)
        self._check(lambda row: arrays[-1][row].numpy())
        return self.bench.time(launch, arrays)

    def row(self, op: Callable[..., object]) -> Callable[..., Row]:
        """Times `op`. The row has yet to be given a peer and a target."""
        (rows, cols), (a, b, *_) = self._shape, self.hosts
        traffic, flops = a.nbytes + b.nbytes + rows * cols * a.itemsize, 2 * a.size * cols
        return functools.partial(
            Row, self.time(op), traffic, work=self.work, flops=flops, is_narrow=a.itemsize == 2
        )

    def torch_peer(self, name: str, launch: Callable[..., object]) -> Peer:
        """`launch` takes the torch module, the operands and the result."""

        def measure() -> float:
            torch, dtype = importlib.import_module("torch"), self.hosts[0].dtype
            words = self.bench.tensors(*(host.view(f"i{dtype.itemsize}") for host in self.hosts))
            tensors = [each.view(getattr(torch, dtype.name)) for each in words]
            tensors.append(tensors[0].new_zeros(self._shape))
            launch(torch, *tensors)
            self._check(lambda row: tensors[-1][row].float().cpu().numpy())
            return self.bench.time_torch(functools.partial(launch, torch), tensors)

        if self.bench.torch_device is None:
            return Peer(name, problem="PyTorch is not installed, or can't use this device")
        return self.bench.peer(name, (launch, self.work), measure)

    def blas_peer(self, launch: Callable[..., object]) -> Peer | None:
        """PyTorch's narrow products are far too slow on many CPUs to say anything."""
        return self.torch_peer("cuBLAS", launch) if self.bench.device.kind == "gpu" else None

    def numpy_peer(self) -> Peer:
        def measure() -> float:
            arrays = [*self.hosts, np.zeros(self._shape, self.hosts[0].dtype)]
            np.matmul(*arrays)
            self._check(arrays[-1].__getitem__)
            return time_launches(wall_clock(), np.matmul, [arrays], self.bench.scale.repeats)

        return self.bench.peer("NumPy", self.work, measure)


def _torch_matmul(torch: Any, a: Any, b: Any, out: Any) -> None:
    torch.matmul(a, b, out=out)


def _torch_linear(torch: Any, x: Any, weight: Any, out: Any) -> None:
    torch.matmul(x, weight.T, out=out)


def _torch_bias_silu(torch: Any, a: Any, b: Any, bias: Any, out: Any) -> None:
    torch.nn.functional.silu(torch.addmm(bias, a, b, out=out), inplace=True)


def _triton_matmul(torch: Any, a: Any, b: Any, out: Any) -> None:
    with torch.cuda.device(a.device):
        importlib.import_module(".matmul_triton", __package__).multiply(a, b, out)


def _side(bench: Bench) -> int:
    """The side of the largest square product. Only CUDA, with its matrix units, gets the full size."""
    side = math.isqrt(bench.scale.elements)
    return side if (bench.device.backend, bench.device.kind) == ("cuda", "gpu") else side // 4


def flops_per_second(bench: Bench, is_narrow: bool) -> float | None:
    """The pace of a large square product on this hardware: by its BLAS, or with none to be had, by ours."""
    is_gpu, side = bench.device.kind == "gpu", math.isqrt(bench.scale.elements) // 2
    type = ff.bf16 if is_narrow and is_gpu else ff.f32

    def measure() -> float:
        product = _Product(bench, type, (side,) * 3)
        peer = product.blas_peer(_torch_matmul) or product.numpy_peer()
        with bench.card:
            return peer.seconds or _Product(Bench(bench.card, {}), type, (side,) * 3).time(ops.matmul)

    seconds = bench.peer("product", type, measure).seconds
    return 2 * side**3 / seconds if seconds else None


def _square(bench: Bench) -> Iterator[Row]:
    side = _side(bench)
    is_full = side == _FULL_SIDE
    for type in (ff.bf16, ff.f16) if is_full else (ff.bf16,):
        for size in (side // 2, side) if is_full else (side,):
            product = _Product(bench, type, (size,) * 3)
            row = product.row(ops.matmul)
            yield row(peer=product.blas_peer(_torch_matmul), target=bench.speed_target(0.9))
            if is_full:
                yield row(peer=product.torch_peer("Triton", _triton_matmul), target=bench.speed_target(1.0))


def _layers(bench: Bench) -> Iterator[Row]:
    side = _side(bench)
    shapes = _LAYERS if side == _FULL_SIDE else ((1, side, side),)
    products = (_Product(bench, ff.bf16, shape, is_linear=True) for shape in shapes)
    rows = (product.row(ops.linear)(product.blas_peer(_torch_linear)) for product in products)
    return with_mean(rows, bench.speed_target(0.8))


def _bias_silu(bench: Bench) -> Iterator[Row]:
    size = _side(bench) // 2
    product = _Product(bench, ff.bf16, (size,) * 3)
    product.hosts.append(bias := inputs.tiled(_draw(product.hosts[0].dtype), (size,), 2))
    biased = product.expected + bias[product.cols].astype(np.float64)
    product.expected = biased * (1.0 + np.tanh(biased / 2)) / 2
    row = product.row(functools.partial(ops.matmul_bias_activation, activation="silu"))
    peer = product.torch_peer("torch", _torch_bias_silu) if bench.device.kind == "gpu" else None
    yield row(peer, bench.speed_target(1.0))


def _single(bench: Bench) -> Iterator[Row]:
    device = bench.device
    is_native = device.kind == "gpu" or device.backend == "opencl"
    product = _Product(bench, ff.f32, (math.isqrt(bench.scale.elements) // (2 if is_native else 4),) * 3)
    row = functools.partial(product.row(ops.matmul), work=product.work.removeprefix("f32 "))
    if device.kind == "gpu":
        # The check of the peer's result would fail if it used TF32.
        target = bench.speed_target(0.85, {"opencl": 0.7, "webgpu": 0.55}.get(device.backend))
        yield row(peer=product.blas_peer(_torch_matmul), target=target)
    else:
        yield row(peer=product.numpy_peer(), target=Target("speed", 0.35) if is_native else None)


def _transpose(bench: Bench) -> Iterator[Row]:
    side = math.isqrt(bench.scale.elements)
    host = inputs.tiled(inputs.normal, (side * 2, side // 2))
    arrays = [*bench.upload(host), ff.zeros(host.T.shape, host.dtype)]

    def launch(x: Any, out: Any) -> None:
        ops.transpose(x, out=out)

    launch(*arrays)
    sample = inputs.sample_of(side // 2)
    check(inputs.take(arrays[1], sample), inputs.take(host.T, sample))
    traffic = 2 * host.nbytes
    yield Row(bench.time(launch, arrays), traffic, bench.copy_peer(traffic), work=f"{side * 2}x{side // 2}")


CASES = [
    Case("matmul square", _square),
    Case("matmul layers", _layers),
    Case("matmul bias silu", _bias_silu),
    Case("matmul f32", _single),
    Case("transpose", _transpose),
]
