"""Splitting Mamba-3's input projection into the operands of a scan, and the gradient of that."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, f32

from ..arguments import FLOATS, check_array, check_dtype, integer, real
from ..reductions.totals import SUMS
from .layout import LANES, sigmoid

__all__ = ["mamba3_preprocess", "mamba3_preprocess_backward"]

T = TypeVar("T", bound=float)
Wide = TypeVar("Wide", bound=float)
_COLUMNS = ("z", "x", "b", "c", "dt", "adt", "trap", "angle")
_RESULTS = ("x", "z", *_COLUMNS[2:])
_COPIED = ("x", "z", "trap", "angle")


@ff.func
def _inverse_rms(runs: Any, eps: Any) -> Any:
    squares = 0.0
    for col in range(ff.thread_id(), runs.shape[2], LANES):
        value = runs[ff.block_id(0), ff.block_id(1), col]
        squares += value * value
    return ff.rsqrt(ff.block_sum(squares) / runs.shape[2] + eps)


@ff.kernel(block=LANES)
def normalize_runs(runs: Array[T], out: Array[T], eps: T) -> None:
    """The RMS norm along the last of three axes. Launch a block for each run."""
    row, run, scale = ff.block_id(0), ff.block_id(1), _inverse_rms(runs, eps)
    for col in range(ff.thread_id(), runs.shape[2], LANES):
        out[row, run, col] = runs[row, run, col] * scale


@ff.kernel(block=LANES)
def normalize_runs_backward(dy: Array[T], runs: Array[T], out: Array[T], eps: T) -> None:
    """out = the gradient of `runs`. Launch a block for each run."""
    row, run, scale = ff.block_id(0), ff.block_id(1), _inverse_rms(runs, eps)
    share = 0.0
    for col in range(ff.thread_id(), runs.shape[2], LANES):
        share += dy[row, run, col] * (runs[row, run, col] * scale)
    along = ff.block_sum(share) / runs.shape[2]
    for col in range(ff.thread_id(), runs.shape[2], LANES):
        out[row, run, col] = scale * (dy[row, run, col] - runs[row, run, col] * scale * along)


@ff.func
def _softplus(x: Any) -> Any:
    return max(x, 0.0) + ff.log1p(ff.exp(-abs(x)))


@_softplus.derivative
def _softplus_slope(x: Any) -> Any:
    return sigmoid(x)


@ff.func
def _step_sizes(biased: Any, raw_a: Any, limits: Any) -> Any:
    dt = ff.clamp(_softplus(biased), limits[0], limits[1])
    rate = 1.0 + raw_a if raw_a >= 0.0 else 1.0 / (1.0 - raw_a)
    return dt, -(limits[2] if rate <= limits[2] else rate) * dt


@ff.func
def _weighed(biased: Any, raw_a: Any, limits: Any, ddt: Any, dadt: Any) -> Any:
    dt, adt = _step_sizes(biased, raw_a, limits)
    return dt * ddt + adt * dadt


_step_gradients = ff.grad(_weighed, (0, 1))


@ff.kernel
def step_sizes(
    raw: Array[T], dt_bias: Array[T], dt: Array[T], adt: Array[T], dt_min: T, dt_max: T, a_floor: T
) -> None:
    """`raw` has a column of raw_dt for each head, and then those of raw_a. Launch (rows, heads) threads."""
    row, head = ff.global_id(0), ff.global_id(1)
    biased, raw_a = raw[row, head] + dt_bias[head], raw[row, len(dt_bias) + head]
    dt[row, head], adt[row, head] = _step_sizes(biased, raw_a, (dt_min, dt_max, a_floor))


@ff.kernel
def step_sizes_backward(
    raw: Array[T],
    dt_bias: Array[T],
    ddt: Array[T],
    dadt: Array[T],
    draw: Array[T],
    dbiases: Array[Wide],
    dt_min: T,
    dt_max: T,
    a_floor: T,
) -> None:
    """Writes `draw`, and each row's gradient of `dt_bias`. Launch (rows, heads) threads."""
    row, head = ff.global_id(0), ff.global_id(1)
    biased, raw_a = raw[row, head] + dt_bias[head], raw[row, len(dt_bias) + head]
    dbiased, draw_a = _step_gradients(
        biased, raw_a, (dt_min, dt_max, a_floor), ddt[row, head], dadt[row, head]
    )
    draw[row, head], draw[row, len(dt_bias) + head], dbiases[row, head] = dbiased, draw_a, dbiased


mamba3_normalize_f32 = normalize_runs.specialize(T=f32)
mamba3_normalize_backward_f32 = normalize_runs_backward.specialize(T=f32)
mamba3_step_sizes_f32 = step_sizes.specialize(T=f32)
mamba3_step_sizes_backward_f32 = step_sizes_backward.specialize(T=f32, Wide=f32)


class _Config(NamedTuple):
    """Where each part lies in a row, and the options."""

    columns: dict[str, slice]
    state_size: int
    eps: float
    limits: tuple[float, ...]

    def shape(self, rows: int, name: str) -> tuple[int, int]:
        return rows, self.columns[name].stop - self.columns[name].start

    def runs(self, array: ff.DeviceArray) -> ff.DeviceArray:
        return array.reshape(len(array), -1, self.state_size)

    def raw(self, array: ff.DeviceArray) -> ff.DeviceArray:
        return array[:, self.columns["dt"].start : self.columns["adt"].stop]


def _checked(op: str, projected: Any, dt_bias: Any, sizes: tuple[Any, ...], **options: Any) -> _Config:
    check_dtype(op, "projected", projected, FLOATS)
    check_dtype(op, "dt_bias", dt_bias, (projected.dtype,))
    if dt_bias.ndim != 1 or not dt_bias.size:
        raise ValueError(f"{op}: 'dt_bias' must have an element for each head, not shape {dt_bias.shape}")
    heads = len(dt_bias)
    inner, state_size = integer(op, "inner", sizes[0], 1), integer(op, "state_size", sizes[1], 1)
    angles, groups = (
        integer(op, "angles", sizes[2], 0, state_size // 2),
        integer(op, "groups", sizes[3], 0) or heads,
    )
    keys = integer(op, "rank", sizes[4], 1) * groups * state_size
    if inner % heads:
        raise ValueError(f"{op}: 'inner' must be a multiple of the {heads} heads, not {inner}")
    if heads % groups:
        raise ValueError(f"{op}: 'groups' must divide the {heads} heads, not be {groups}")
    edges = [0, *itertools.accumulate((inner, inner, keys, keys, heads, heads, heads, angles))]
    if projected.ndim != 2 or projected.shape[1] != edges[-1]:
        raise ValueError(f"{op}: 'projected' must have shape (rows, {edges[-1]}), not {projected.shape}")
    for name, value in options.items():
        if not 0.0 < real(op, name, value) < math.inf:
            raise ValueError(f"{op}: '{name}' must be finite and above 0, not {value}")
    eps, *limits = map(float, options.values())
    if limits[0] > limits[1]:
        raise ValueError(f"{op}: 'dt_min' must be at most 'dt_max', {limits[1]}, not {limits[0]}")
    return _Config(
        dict(zip(_COLUMNS, map(slice, edges, edges[1:]), strict=True)), state_size, eps, tuple(limits)
    )


def mamba3_preprocess(
    projected: Any, dt_bias: Any, *, inner: int, state_size: int, angles: int, groups: int = 0, rank: int = 1,
    eps: float = 1e-5, dt_min: float = 0.001, dt_max: float = 0.1, a_floor: float = 1e-4,
) -> tuple[Any, Any, Any, Any, Any, Any, Any, Any]:  # fmt: skip
    """`x, z, b, c, dt, adt, trap, angle`, from the columns z, x, b, c, raw_dt, raw_a, trap, angle."""
    op, sizes = "mamba3_preprocess", (inner, state_size, angles, groups, rank)
    call = ff.Operands(op, projected=projected, dt_bias=dt_bias)
    projected, dt_bias = call.arrays
    config = _checked(op, projected, dt_bias, sizes, eps=eps, dt_min=dt_min, dt_max=dt_max, a_floor=a_floor)
    parts = {name: call.output(config.shape(len(projected), name), projected.dtype) for name in _RESULTS}
    if len(projected):
        for name in _COPIED:
            parts[name][...] = projected[:, config.columns[name]]
        for name in "b", "c":
            runs = config.runs(projected[:, config.columns[name]])
            normalize_runs(runs, config.runs(parts[name]), config.eps, blocks=runs.shape[:2])
        dt, adt = parts["dt"], parts["adt"]
        step_sizes(config.raw(projected), dt_bias, dt, adt, *config.limits, threads=dt.shape)
    results: tuple[Any, Any, Any, Any, Any, Any, Any, Any] = call.finish()
    return results


def mamba3_preprocess_backward(
    dy: Any, projected: Any, dt_bias: Any, *, inner: int, state_size: int, angles: int, groups: int = 0,
    rank: int = 1, eps: float = 1e-5, dt_min: float = 0.001, dt_max: float = 0.1, a_floor: float = 1e-4,
) -> Any:  # fmt: skip
    """The gradients of `projected` and `dt_bias`. `dy` has one for each of the eight results."""
    op, sizes = "mamba3_preprocess_backward", (inner, state_size, angles, groups, rank)
    if not isinstance(dy, tuple | list) or len(dy) != len(_RESULTS):
        raise TypeError(f"{op}: 'dy' must be a tuple of {len(_RESULTS)} arrays")
    named = {f"dy[{position}]": each for position, each in enumerate(dy)}
    call = ff.Operands(op, projected=projected, dt_bias=dt_bias, **named)
    projected, dt_bias, *given = call.arrays
    config = _checked(op, projected, dt_bias, sizes, eps=eps, dt_min=dt_min, dt_max=dt_max, a_floor=a_floor)
    grads = dict(zip(_RESULTS, given, strict=True))
    for label, (name, grad) in zip(named, grads.items(), strict=True):
        check_array(op, label, grad, projected.dtype, config.shape(len(projected), name))
    dprojected, dbias = (
        call.output(projected.shape, projected.dtype),
        call.output(dt_bias.shape, dt_bias.dtype),
    )
    if not len(projected):
        dbias.fill(0)
        return call.finish()
    for name in _COPIED:
        dprojected[:, config.columns[name]] = grads[name]
    for name in "b", "c":
        runs, druns = (config.runs(each[:, config.columns[name]]) for each in (projected, dprojected))
        normalize_runs_backward(config.runs(grads[name]), runs, druns, config.eps, blocks=runs.shape[:2])
    wide = ff.f64 if projected.itemsize == 8 else ff.f32
    dbiases = call.empty(grads["dt"].shape, wide)
    arrays = config.raw(projected), dt_bias, grads["dt"], grads["adt"], config.raw(dprojected), dbiases
    step_sizes_backward(*arrays, *config.limits, threads=dbiases.shape)
    SUMS[0](dbiases, wide, axis=0, out=dbias)
    return call.finish()
