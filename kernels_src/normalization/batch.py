"""Batch normalisation, with given statistics or with the batch's own."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff
from fourfold.lang import f32

from ..arguments import FLOATS, check_array, check_dtype, dtypes, real
from .parameters import affine, check_axes, computed, epsilon
from .planes import MOMENTS, as_planes, standardise_planes

__all__ = ["batch_norm", "batch_norm_2d", "batch_norm_2d_running_update", "batch_norm_2d_with_stats"]


@ff.elementwise
def join_mean(origin: Any, offset: Any) -> Any:
    return origin + offset


@ff.elementwise
def running_update(running_mean: Any, running_variance: Any, mean: Any, variance: Any, momentum: Any) -> Any:
    """Each running statistic, moved towards the batch's by the share `momentum`."""
    kept = 1.0 - momentum
    return kept * running_mean + momentum * mean, kept * running_variance + momentum * variance


join_mean_f32 = join_mean.kernel(f32, f32)
batch_norm_running_update_f32 = running_update.kernel(f32, f32, f32, f32, 0.1)


def batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with the channels on the last axis."""
    return _with_statistics("batch_norm", True, x, mean, variance, weight, bias, eps, out)


def batch_norm_2d_with_stats(
    x: Any,
    mean: Any,
    variance: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    out: Any = None,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for each channel of (N, C, H, W)."""
    return _with_statistics("batch_norm_2d_with_stats", False, x, mean, variance, weight, bias, eps, out)


def _with_statistics(
    op: str, last: bool, x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: float, out: Any
) -> Any:
    call = ff.Operands(op, x=x, mean=mean, variance=variance, weight=weight, bias=bias, out=out)
    x, mean, variance, weight, bias = call.arrays
    check_axes(op, x, *((2,) if last else (4, 4)))
    axis, eps = -1 if last else 1, epsilon(op, eps)
    check_statistics(op, x, axis, mean=mean, variance=variance)
    vectors, flags = affine(op, weight, bias, x, axis)
    result = call.output(x.shape, x.dtype, in_place=True)
    if x.size:
        x = as_planes(x, last)
        arrays = x, mean, variance, variance, *vectors, result.reshape(x.shape)
        standardise_planes(*arrays, eps, last, False, False, *flags, threads=x.shape)
    return call.finish()


def check_statistics(op: str, x: ff.DeviceArray, axis: int, **vectors: ff.DeviceArray) -> None:
    """Each has a value for each channel, of the type of `x` or the one that `x` is computed in."""
    for name, vector in vectors.items():
        if vector is None or vector.dtype != x.dtype:
            check_dtype(op, name, vector, [*dict.fromkeys((x.dtype, *dtypes(computed(x))))])
        check_array(op, name, vector, vector.dtype, (x.shape[axis],))


def batch_norm_2d(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> tuple[Any, Any, Any]:
    """Each channel of (N, C, H, W) normalised by its own statistics, then its mean and biased variance."""
    op = "batch_norm_2d"
    call = ff.Operands(op, x=x, weight=weight, bias=bias, out=out)
    x, weight, bias = call.arrays
    check_axes(op, x, 4, 4)
    eps, channels, wide = epsilon(op, eps), x.shape[1:2], computed(x)
    vectors, flags = affine(op, weight, bias, x, 1)
    # Not in place, as every thread reads its channel's first element.
    result = call.output(x.shape, x.dtype)
    mean, variance = call.output(channels, wide), call.output(channels, wide)
    if x.size:
        x = as_planes(x)
        origin, offset = x[0, :, 0], call.empty(channels, wide)
        MOMENTS(x, origin[:, None], axis=(0, 2), out=(offset, variance))
        join_mean(origin, offset, out=mean)
        arrays = x, origin, offset, variance, *vectors, result.reshape(x.shape)
        standardise_planes(*arrays, eps, False, False, True, *flags, threads=x.shape)
    else:
        mean[...] = variance[...] = math.nan
    results: tuple[Any, Any, Any] = call.finish()
    return results


def batch_norm_2d_running_update(
    running_mean: Any, running_variance: Any, mean: Any, variance: Any, momentum: float = 0.1
) -> tuple[Any, Any]:
    """`(1 - momentum) * running + momentum * batch` for both statistics. The variance gets no n / (n - 1)."""
    op = "batch_norm_2d_running_update"
    given = {"running_mean": running_mean, "running_variance": running_variance}
    call = ff.Operands(op, **given, mean=mean, variance=variance)
    running_mean, running_variance, mean, variance = call.arrays
    check_dtype(op, "running_mean", running_mean, FLOATS)
    if running_mean.ndim != 1:
        raise ValueError(f"{op}: 'running_mean' must have one axis, not shape {running_mean.shape}")
    shape, dtype = running_mean.shape, running_mean.dtype
    check_array(op, "running_variance", running_variance, dtype, shape)
    check_statistics(op, running_mean, 0, mean=mean, variance=variance)
    momentum = real(op, "momentum", momentum)
    if not isinstance(momentum, ff.Scalar) and not 0.0 <= momentum <= 1.0:
        raise ValueError(f"{op}: 'momentum' must be from 0 to 1, not {momentum}")
    running_update(*call.arrays, momentum, out=(call.output(shape, dtype), call.output(shape, dtype)))
    results: tuple[Any, Any] = call.finish()
    return results
