"""What batch and group norms share: the moments of each channel, and the pass that applies them."""

from __future__ import annotations

from typing import Any, TypeVar

from fourfold import lang as ff
from fourfold.lang import Array, Const, f32

from ..reductions.moments import as_moments, merge

T = TypeVar("T", bound=float)
S = TypeVar("S", bound=float)
V = TypeVar("V", bound=float)


@ff.func
def offset_and_variance(moments: Any, count: int) -> Any:
    _, offset, squares = moments
    return offset, squares / count


# The mean is kept as an offset from one of the elements, so that a large one cancels no digits.
MOMENTS = ff.reduction(merge, map=as_moments, finish=offset_and_variance, commutative=True, name="moments")
moments_parts_f32, moments_from_parts_f32 = MOMENTS.stages(f32, f32, per_row="origin")


@ff.kernel
def standardise_planes(
    x: Array[T],
    centre: Array[S],
    offset: Array[V],
    variance: Array[V],
    weight: Array[T],
    bias: Array[T],
    out: Array[T],
    eps: T,
    CHANNELS_LAST: Const[bool],
    PER_SAMPLE: Const[bool],
    OFFSET: Const[bool],
    WEIGHTED: Const[bool] = True,
    BIASED: Const[bool] = True,
) -> None:
    """out = (x - centre - offset) / sqrt(variance + eps) * weight + bias. Launch a thread for each element.

    x is (samples, channels, positions), or has the last two swapped. The statistics are flat, with one for
    each channel, or for each sample and channel.
    """
    sample, i, j = ff.global_id(0), ff.global_id(1), ff.global_id(2)
    channel = j if CHANNELS_LAST else i
    at = sample * x.shape[2 if CHANNELS_LAST else 1] + channel if PER_SAMPLE else channel
    value = x[sample, i, j] - centre[at]
    if OFFSET:
        value -= offset[at]
    value *= ff.rsqrt(variance[at] + eps)
    if WEIGHTED:
        value *= weight[channel]
    if BIASED:
        value += bias[channel]
    out[sample, i, j] = value


_TYPES = {"T": f32, "S": f32, "V": f32}
batch_norm_nchw_f32 = standardise_planes.specialize(
    **_TYPES, CHANNELS_LAST=False, PER_SAMPLE=False, OFFSET=False
)
batch_norm_nhwc_f32 = standardise_planes.specialize(
    **_TYPES, CHANNELS_LAST=True, PER_SAMPLE=False, OFFSET=False
)
group_norm_nchw_f32 = standardise_planes.specialize(
    **_TYPES, CHANNELS_LAST=False, PER_SAMPLE=True, OFFSET=True
)
group_norm_nhwc_f32 = standardise_planes.specialize(
    **_TYPES, CHANNELS_LAST=True, PER_SAMPLE=True, OFFSET=True
)


def as_planes(array: ff.DeviceArray, channels_last: bool = False) -> ff.DeviceArray:
    """A non-empty array with its positions on one axis: a view if its strides allow, or else a copy."""
    shape = array.shape
    return array.reshape(shape[0], -1, shape[-1]) if channels_last else array.reshape(*shape[:2], -1)
