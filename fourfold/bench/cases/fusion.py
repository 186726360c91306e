"""Ops made from scalar functions: a chain of ten operations, and its gradient."""

from __future__ import annotations

import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from ... import lang as ff
from .. import inputs
from ..harness import Bench, Case
from ..processes import time_in_new_processes
from ..results import Row, Target, check
from ..timing import time_host_loops, wall_clock

_COLUMNS = 4096
_SCALE, _CUBIC = 0.7978845608028654, 0.044715


@ff.elementwise
def bias_gelu(x: Any, bias: Any) -> Any:
    h = x + bias
    return 0.5 * h * (1.0 + ff.tanh(_SCALE * (h + _CUBIC * h * h * h)))


def _with_tanh(tanh: Callable[[Any], Any], x: Any, bias: Any) -> Any:
    h = x + bias
    return 0.5 * h * (1.0 + tanh(_SCALE * (h + _CUBIC * h * h * h)))


def _slope(h: NDArray[Any]) -> Any:
    tanh = np.tanh(_SCALE * (h + _CUBIC * h * h * h))
    return 0.5 * (1 + tanh) + 0.5 * h * (1 - tanh * tanh) * _SCALE * (1 + 3 * _CUBIC * h * h)


def _matrix(bench: Bench, seed: int = 0) -> NDArray[Any]:
    return inputs.tiled(inputs.normal, (bench.scale.elements // _COLUMNS, _COLUMNS), seed)


def _bias(shape: tuple[int, ...] = (_COLUMNS,)) -> NDArray[Any]:
    return np.random.default_rng(2).standard_normal(shape, np.float32)


def _size(x: NDArray[Any]) -> str:
    return "x".join(map(str, x.shape))


def time_first_result(device: str, rows: int) -> float:
    """For a new process, whose compiler has yet to load."""
    x, bias = ff.zeros((rows, _COLUMNS), device=device), ff.asarray(_bias(), device=device)
    results = []
    seconds = wall_clock(x.device.finish)(lambda: results.append(bias_gelu(x, bias)))
    _check_first(results[0][-1])
    return seconds


def _compiled_chain(torch: Any) -> Any:
    return torch.compile(lambda x, bias: _with_tanh(torch.tanh, x, bias), fullgraph=True)


def time_peers_first_result(device: str, rows: int) -> float:
    """For a new process too: a second `torch.compile` takes half as long, so other cases would sway it."""
    torch, results = importlib.import_module("torch"), []
    with (
        tempfile.TemporaryDirectory(prefix="fourfold-bench-") as folder,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=folder),
    ):
        importlib.import_module("torch._inductor.compile_fx")
        x, bias = torch.zeros((rows, _COLUMNS), device=device), torch.tensor(_bias(), device=device)
        launch, finish = _compiled_chain(torch), torch.get_device_module(device).synchronize
        seconds = wall_clock(lambda: finish(device))(lambda: results.append(launch(x, bias)))
    _check_first(results[0][-1].cpu().numpy())
    return seconds


def _check_first(row: Any) -> None:
    check(row, _with_tanh(np.tanh, 0.0, _bias().astype(np.float64)), 1e-5, 1e-6)


def _chain(bench: Bench) -> Iterator[Row]:
    x, bias = _matrix(bench), _bias()
    sample = inputs.sample_of(len(x))
    expected = _with_tanh(np.tanh, inputs.take(x, sample), bias)

    def compiled() -> float:
        launch, tensors = _compiled_chain(importlib.import_module("torch")), bench.tensors(x, bias)
        check(inputs.take(launch(*tensors), sample), expected, 1e-5, 1e-6)
        return bench.time_torch(launch, tensors)

    def afresh(timer: Callable[[str, int], float], device: object) -> float:
        code = f"import {__name__} as case; print(case.{timer.__name__}({str(device)!r}, {len(x)}))"
        return time_in_new_processes(code, 1)

    arrays = bench.upload(x, bias)
    check(inputs.take(bias_gelu(*arrays), sample), expected, 1e-5, 1e-6)
    row = functools.partial(Row, bench.time(bias_gelu, arrays), 2 * x.nbytes, work=_size(x))
    yield row(bench.copy_peer(2 * x.nbytes), bench.speed_target(0.95))
    if bench.device.backend != "cuda" or bench.torch_device is None:
        return
    yield row(bench.peer("torch.compile", "chain", compiled), bench.speed_target(1.0))
    peer = bench.peer("torch.compile", "first", lambda: afresh(time_peers_first_result, bench.torch_device))
    seconds = afresh(time_first_result, bench.device)
    yield Row(seconds, peer=peer, target=Target("speed", 10.0), work="to first result")


def _backward(bench: Bench) -> Iterator[Row]:
    x, grad = _matrix(bench), _matrix(bench, 1)
    arrays = bench.upload(grad, x)
    for summed, shape in enumerate([(_COLUMNS,), (len(x), 1)]):
        bias = _bias(shape)
        # Whole lines along the summed axis, so that both gradients can be checked from them.
        lines = (slice(None), slice(-8, None))[:: 1 if summed == 0 else -1]
        expected = grad[lines] * _slope(x[lines] + np.broadcast_to(bias, x.shape)[lines].astype(np.float64))
        arguments = [*arrays, *bench.upload(bias)]
        dx, dbias = bias_gelu.backward(*arguments)
        check(dx[lines], expected, 1e-4, 1e-5)
        check(dbias.reshape(-1)[-8:], expected.sum(summed), 1e-5, 1e-3)
        seconds, traffic = bench.time(bias_gelu.backward, arguments), 3 * x.nbytes
        work = f"{_size(x)}, bias {_size(bias)}"
        yield Row(seconds, traffic, bench.copy_peer(traffic), bench.speed_target(0.90), work=work)


@ff.elementwise
def _plus(a: Any, b: Any) -> Any:
    return a + b


def _warm_call(bench: Bench) -> Iterator[Row]:
    hosts, times = (_bias((8, 128)), _bias((128,))), []
    a, b = bench.upload(*hosts)
    check(_plus(a, b), hosts[0] + hosts[1])

    def finish() -> None:
        bench.device.finish()
        bench.card.finish()

    def in_turns(torch: Any) -> float:
        x, y = bench.tensors(*hosts)
        times.extend(time_host_loops([lambda: _plus(a, b), lambda: x + y], finish, bench.scale))
        return times[1]

    peer = bench.torch_peer("broadcast launch", in_turns) if bench.device.backend == "cuda" else None
    times = times or time_host_loops([lambda: _plus(a, b)], finish, bench.scale)
    yield Row(times[0], peer=peer, target=Target("time", 1.5) if peer else None)


CASES = [
    Case("elementwise chain", _chain),
    Case("elementwise chain, backward", _backward),
    Case("elementwise call", _warm_call),
]
