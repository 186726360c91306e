"""A GRU layer and Mamba-3's scan. Both sides are timed by the wall clock, as launches are part of a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import ops
from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check, with_mean
from ..timing import time_host_loop

# By the least `elements` of a device's scale: each layer's type, batch, steps and units.
_LAYERS: dict[int, list[tuple[Any, int, int, int]]] = {
    2**26: [(dtype, 64, 256, units) for dtype in (np.float32, np.float16) for units in (128, 512, 1024)],
    2**22: [(np.float32, 16, 64, 128), (np.float32, 16, 64, 256)],
    0: [(np.float32, 2, 4, 16)],
}
# Likewise: batch, length, heads, and the widths of a value and of a key.
_SCANS = {2**26: (4, 2048, 16, 64, 128), 2**22: (1, 512, 4, 64, 64), 0: (2, 8, 2, 8, 8)}


def _sizes(bench: Bench, table: dict[int, Any]) -> Any:
    return next(sizes for least, sizes in table.items() if bench.scale.elements >= least)


def _time(bench: Bench, launch: Callable[[], object], finish: Callable[[], object], calls: int) -> float:
    return time_host_loop(launch, finish, replace(bench.scale, host_launches=calls))


def _normals(*shapes: tuple[int, ...]) -> list[NDArray[Any]]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def _sigmoid(xp: Any, x: Any) -> Any:
    return 1 / (1 + xp.exp(-x))


def _last_items_states(hosts: list[NDArray[Any]]) -> NDArray[Any]:
    x, w_ih, w_hh, b_ih, b_hh = (each.astype(np.float64) for each in (hosts[0][-1], *hosts[1:]))
    states = [np.zeros(w_hh.shape[1])]
    for gi in (x @ w_ih.T + b_ih).reshape(len(x), 3, -1):
        gh = (w_hh @ states[-1] + b_hh).reshape(3, -1)
        reset, keep = _sigmoid(np, gi[:2] + gh[:2])
        states.append((1 - keep) * np.tanh(gi[2] + reset * gh[2]) + keep * states[-1])
    return np.array([states[1:]])


def _gru_layer(bench: Bench, dtype: Any, batch: int, steps: int, units: int) -> Row:
    """With the projection of its input, which cuDNN can't leave out."""
    x, *parameters = _normals((batch, steps, units), *[(3 * units, units)] * 2, *[(3 * units,)] * 2)
    hosts = [each.astype(dtype) for each in (x, *(each / units**0.5 for each in parameters))]
    expected, tolerance = _last_items_states(hosts), 1e-4 if dtype == np.float32 else 1e-2
    arrays = bench.upload(*hosts)

    def check_states(states: Any) -> None:
        check(inputs.take(states, [slice(batch - 1, batch)]), expected, atol=tolerance)

    def launch() -> Any:
        x, w_ih, w_hh, b_ih, b_hh = arrays
        return ops.gru_scan(ops.linear(x, w_ih, b_ih), w_hh, b_hh)

    def with_torch(torch: Any) -> float:
        x, *parameters = bench.tensors(*hosts)
        layer = torch.nn.GRU(units, units, batch_first=True, device=x.device, dtype=x.dtype)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for own, given in zip(layer.parameters(), parameters, strict=True):
                own.copy_(given)
            check_states(layer(x)[0])
            return _time(bench, lambda: layer(x), bench.card.finish, 4)

    check_states(launch())
    work = f"f{8 * hosts[0].itemsize} {batch}x{steps}x{units}"
    seconds = _time(bench, launch, bench.device.finish, 4)
    return Row(seconds, peer=bench.torch_peer(("gru", work), with_torch), work=work)


def _gru(bench: Bench) -> Iterator[Row]:
    return with_mean((_gru_layer(bench, *layer) for layer in _sizes(bench, _LAYERS)), bench.speed_target(0.5))


def _turned(xp: Any, u: Any, theta: Any) -> Any:
    turning = 2 * theta.shape[3]
    even, odd, cos, sin = u[..., 0:turning:2], u[..., 1:turning:2], xp.cos(theta), xp.sin(theta)
    # Queries and keys only meet one another, so their columns may be in any order.
    return xp.concatenate([even * cos - odd * sin, even * sin + odd * cos, u[..., turning:]], 3)


def _siso_loop(xp: Any, operands: list[Any]) -> Any:
    """In NumPy or PyTorch. The loop holds only what must go step by step."""
    c, b, x, z, adt, dt, trap, angle, c_bias, b_bias, d = operands
    theta = (dt[..., None] * angle[:, :, None]).cumsum(1)
    q, k = _turned(xp, c + c_bias, theta)[..., None], _turned(xp, b + b_bias, theta)[..., None, :]
    factors = xp.exp(adt), dt * _sigmoid(xp, -trap), dt * _sigmoid(xp, trap)
    along_time = (q, k, x[..., None], *(each[..., None, None] for each in factors))
    state, update, read = 0.0, 0.0, []
    for query, key, value, decay, beta, gamma in zip(*(e.swapaxes(0, 1) for e in along_time), strict=True):
        state = decay * (state + beta * update)
        update = value * key
        state = state + gamma * update
        read.append(state @ query)
    return (xp.stack(read, 1)[..., 0] + d[:, None] * x) * z * _sigmoid(xp, z)


def _siso(bench: Bench) -> Iterator[Row]:
    batch, length, heads, width, state = sizes = _sizes(bench, _SCANS)
    along_time = *[(1, state)] * 2, *[(heads, width)] * 2, *[(heads,)] * 3, (state // 4,)
    hosts = _normals(*((batch, length, *rest) for rest in along_time), *[(heads, state)] * 2, (heads,))
    hosts[4], hosts[5] = -0.05 * abs(hosts[4]), 0.001 + 0.05 * abs(hosts[5])
    last_item = [*(each[-1:] for each in hosts[: len(along_time)]), *hosts[len(along_time) :]]
    expected = _siso_loop(np, [each.astype(np.float64) for each in last_item])
    arrays = bench.upload(*hosts)

    def check_result(y: Any) -> None:
        check(inputs.take(y, [slice(batch - 1, batch)]), expected, 1e-4, 1e-3 * float(expected.std()))

    def with_torch(torch: Any) -> float:
        tensors = bench.tensors(*hosts)
        check_result(_siso_loop(torch, tensors))
        return _time(bench, lambda: _siso_loop(torch, tensors), bench.card.finish, 1)

    check_result(ops.mamba3_siso(*arrays))
    seconds = _time(bench, lambda: ops.mamba3_siso(*arrays), bench.device.finish, 4)
    peer, work = bench.torch_peer("mamba3_siso", with_torch), "x".join(map(str, sizes))
    yield Row(seconds, peer=peer, target=bench.speed_target(20), work=work)


CASES = [Case("gru_scan", _gru), Case("mamba3_siso", _siso)]
