"""The backward of batch normalisation: one pass for each channel's sums, and one for dx."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

from ..arguments import check_array
from .batch import check_statistics
from .gradients import clear, each_gradient, gradient_outputs
from .parameters import affine, check_axes, computed, epsilon
from .planes import as_planes

__all__ = ["batch_norm_2d_backward"]

T = TypeVar("T", bound=float)
S = TypeVar("S", bound=float)


@ff.func
def as_comoments(dy: Any, x: Any, origin: Any) -> Any:
    """A count; the means of x - origin and of dy; and about those, the sums of x * x and of x * dy."""
    return type(x)(1), x - origin, dy, type(x)(0), type(x)(0)


@ff.func
def merge_comoments(a: Any, b: Any) -> Any:
    """Chan's formula, in which a large mean cancels nothing."""
    count, x_step, dy_step = a[0] + b[0], b[1] - a[1], b[2] - a[2]
    share = b[0] / count
    spread = x_step * (a[0] * share)
    means = a[1] + x_step * share, a[2] + dy_step * share
    return count, *means, a[3] + b[3] + spread * x_step, a[4] + b[4] + spread * dy_step


@ff.func
def mean_comoments(sums: Any, count: int) -> Any:
    return sums[1], sums[2], sums[3] / count, sums[4] / count


COMOMENTS = ff.reduction(
    merge_comoments, map=as_comoments, finish=mean_comoments, commutative=True, name="comoments"
)


@ff.elementwise
def training_terms(
    offset: Any,
    level: Any,
    variance: Any,
    covariance: Any,
    weight: Any,
    dmean: Any,
    dvariance: Any,
    count: Any,
    eps: Any,
) -> Any:
    """For a channel: dweight, dbias, and the gain, slope and shift that `batch_norm_dx` takes."""
    scale = ff.rsqrt(variance + eps)
    # One element's gradient is exactly 0, which a fused product less its own mean is not.
    gain = 0.0 if count == 1 else scale if weight is None else scale * weight
    slope = -gain * covariance * scale * scale + (0.0 if dvariance is None else 2.0 * dvariance / count)
    shift = -gain * level - slope * offset + (0.0 if dmean is None else dmean / count)
    return covariance * scale * count, level * count, gain, slope, shift


@ff.elementwise
def inference_terms(
    offset: Any,
    level: Any,
    covariance: Any,
    origin: Any,
    mean: Any,
    variance: Any,
    weight: Any,
    count: Any,
    eps: Any,
) -> Any:
    """As `training_terms` for statistics that are constants, which leave only the gain."""
    scale = ff.rsqrt(variance + eps)
    dweight = (covariance + (origin - mean + offset) * level) * scale * count
    return dweight, level * count, scale if weight is None else scale * weight


@ff.kernel
def batch_norm_dx(
    dy: Array[T],
    x: Array[T],
    origin: Array[T],
    gain: Array[S],
    slope: Array[S],
    shift: Array[S],
    dx: Array[T],
    TRAINING: Const[bool] = True,
) -> None:
    """dx = gain * dy + slope * (x - origin) + shift on (N, C, positions). Launch a thread for each."""
    sample, channel, i = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    value = gain[channel] * dy[sample, channel, i]
    if TRAINING:
        value += slope[channel] * (x[sample, channel, i] - origin[channel]) + shift[channel]
    dx[sample, channel, i] = value


comoments_parts_f32, comoments_from_parts_f32 = COMOMENTS.stages(f32, f32, f32, per_row="origin")
batch_norm_terms_f32 = training_terms.kernel(f32, f32, f32, f32, f32, None, None, 1.0, 1.0)
batch_norm_inference_terms_f32 = inference_terms.kernel(f32, f32, f32, f32, f32, f32, f32, 1.0, 1.0)
batch_norm_dx_f32 = batch_norm_dx.specialize(T=f32, S=f32)


def batch_norm_2d_backward(
    dy: Any,
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    mean: Any = None,
    variance: Any = None,
    training: bool = True,
) -> Any:
    """The gradients of `x`, and of whichever of `weight` and `bias` there are.

    `dy` is that of the output, or a tuple with those of the mean and variance. With `training=False` this is
    the backward of `batch_norm_2d_with_stats`, whose `mean` and `variance` are constants.
    """
    op = "batch_norm_2d_backward"
    dys = dict(zip(("dy", "dy[1]", "dy[2]"), each_gradient(op, dy, 3), strict=True))
    call = ff.Operands(op, **dys, x=x, weight=weight, bias=bias, mean=mean, variance=variance)
    dy, dmean, dvariance, x, weight, bias, mean, variance = call.arrays
    check_axes(op, x, 4, 4)
    check_array(op, "dy", dy, x.dtype, x.shape)
    affine(op, weight, bias, x, 1)
    eps = epsilon(op, eps)
    vectors = {"dy[1]": dmean, "dy[2]": dvariance, "mean": mean, "variance": variance}
    check_statistics(op, x, 1, **{name: each for name, each in vectors.items() if each is not None})
    if not training:
        check_statistics(op, x, 1, mean=mean, variance=variance)
        if dmean is not None or dvariance is not None:
            raise ValueError(f"{op}: with training=False there is one result, so 'dy' must be one array")
    dx, dweight, dbias = gradient_outputs(call, x, weight, bias)
    if not x.size:
        clear(dweight, dbias)
        return call.finish()

    def vector() -> ff.DeviceArray:
        return call.empty(x.shape[1:2], computed(x))

    dy, x, count = as_planes(dy), as_planes(x), float(x.size // x.shape[1])
    origin, (offset, level, spread, covariance) = x[0, :, 0], [vector() for _ in range(4)]
    # The batch's statistics come from the same pass, so saved ones would save nothing.
    COMOMENTS(dy, x, origin[:, None], axis=(0, 2), out=(offset, level, spread, covariance))
    sums = [vector() if each is None else each for each in (dweight, dbias)]
    if training:
        terms = vector(), vector(), vector()
        training_terms(
            offset, level, spread, covariance, weight, dmean, dvariance, count, eps, out=(*sums, *terms)
        )
    else:
        terms = (gain := vector()), gain, gain
        inference_terms(
            offset, level, covariance, origin, mean, variance, weight, count, eps, out=(*sums, gain)
        )
    batch_norm_dx(dy, x, origin, *terms, dx.reshape(x.shape), bool(training), threads=x.shape)
    return call.finish()
