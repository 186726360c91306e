"""Convolutions, with channels first or last."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..arguments import check_array
from .geometry import NCHW, NCL, NDHWC, NHWC, Convolution, Layout, check_operands, convolution, transposition
from .launches import launch_deformed, launch_forward, launch_transposed, launch_volumes

__all__ = [
    "conv1d",
    "conv2d",
    "conv2d_nhwc",
    "conv3d",
    "conv_1d",
    "conv_2d",
    "conv_transpose2d_nhwc",
    "conv_transpose_1d",
    "conv_transpose_2d",
    "deformable_conv2d_nhwc",
    "depthwise_conv2d",
    "depthwise_conv2d_nhwc",
    "separable_conv2d_nhwc",
]


def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Any:
    """The cross-correlation of `x` (N, C, L) with `weight` (filters, C / groups, K)."""
    call = ff.Operands("conv1d", x=x, weight=weight, bias=bias, out=out)
    return _convolution("conv1d", call, NCL, (stride, padding, dilation), groups)


conv_1d = conv1d


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Any:
    """The cross-correlation of `x` (N, C, H, W) with `weight` (filters, C / groups, KH, KW)."""
    call = ff.Operands("conv2d", x=x, weight=weight, bias=bias, out=out)
    return _convolution("conv2d", call, NCHW, (stride, padding, dilation), groups)


def conv2d_nhwc(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Any:
    """The cross-correlation of `x` (N, H, W, C) with `weight` (KH, KW, C / groups, filters)."""
    call = ff.Operands("conv2d_nhwc", x=x, weight=weight, bias=bias, out=out)
    return _convolution("conv2d_nhwc", call, NHWC, (stride, padding, dilation), groups)


def conv_2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    groups: int = 1,
    *,
    dilation: Any = 1,
    out: Any = None,
) -> Any:
    """`conv2d`, with `groups` before `dilation`."""
    call = ff.Operands("conv_2d", x=x, weight=weight, bias=bias, out=out)
    return _convolution("conv_2d", call, NCHW, (stride, padding, dilation), groups)


def conv3d(
    x: Any, weight: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, *, out: Any = None
) -> Any:
    """The cross-correlation of `x` (N, D, H, W, C) with `weight` (KD, KH, KW, C, filters)."""
    call = ff.Operands("conv3d", x=x, weight=weight, out=out)
    x, weight, axes, shape = convolution(
        "conv3d", NDHWC, (*call.arrays, None), (stride, padding, dilation), 1
    )
    launch_volumes(x, weight, call.output(shape, x.dtype), axes)
    return call.finish()


def depthwise_conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    out: Any = None,
) -> Any:
    """`conv2d` with a group for each channel. `weight` is (C * M, 1, KH, KW)."""
    op = "depthwise_conv2d"
    call = ff.Operands(op, x=x, weight=weight, bias=bias, out=out)
    x, weight, _ = call.arrays
    check_operands(op, NCHW, x, weight)
    if weight.shape[1] != 1 or len(weight) % x.shape[1]:
        raise ValueError(f"{op}: 'weight' must have shape ({x.shape[1]} * M, 1, KH, KW), not {weight.shape}")
    return _convolution(op, call, NCHW, (stride, padding, dilation), x.shape[1])


def depthwise_conv2d_nhwc(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    out: Any = None,
) -> Any:
    """Each channel c of `x` (N, H, W, C) with its own `weight` (KH, KW, C, M), into channels c * M + m."""
    op = "depthwise_conv2d_nhwc"
    call = ff.Operands(op, x=x, weight=weight, bias=bias, out=out)
    x, weight, axes, shape = _depthwise(op, call.arrays, (stride, padding, dilation), "weight", "bias")
    launch_forward(x, weight, call.arrays[2], call.output(shape, x.dtype), axes)
    return call.finish()


def separable_conv2d_nhwc(
    x: Any,
    depthwise: Any,
    depthwise_bias: Any,
    pointwise: Any,
    pointwise_bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    out: Any = None,
) -> Any:
    """`depthwise_conv2d_nhwc`, and then `conv2d_nhwc` with `pointwise` (1, 1, C * M, filters)."""
    op = "separable_conv2d_nhwc"
    call = ff.Operands(
        op,
        x=x,
        depthwise=depthwise,
        depthwise_bias=depthwise_bias,
        pointwise=pointwise,
        pointwise_bias=pointwise_bias,
        out=out,
    )
    depthwise_bias, pointwise, pointwise_bias = call.arrays[2:]
    options = stride, padding, dilation
    x, depthwise, axes, shape = _depthwise(op, call.arrays[:3], options, "depthwise", "depthwise_bias")
    check_operands(op, NHWC, x, pointwise, "pointwise")
    check_array(op, "pointwise", pointwise, x.dtype, (1, 1, shape[3], filters := pointwise.shape[3]))
    if pointwise_bias is not None:
        check_array(op, "pointwise_bias", pointwise_bias, x.dtype, (filters,))
    result, between = call.output((*shape[:3], filters), x.dtype), call.empty(shape, x.dtype)
    launch_forward(x, depthwise, depthwise_bias, between, axes)
    points = [axis._replace(taps=1, stride=1, padding=0) for axis in axes]
    launch_forward(between, pointwise, pointwise_bias, result, points)
    return call.finish()


def deformable_conv2d_nhwc(
    x: Any,
    weight: Any,
    offsets: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    out: Any = None,
) -> Any:
    """`conv2d_nhwc` with tap t moved down by `offsets[n, row, col, 2 * t]`, and across by the next."""
    op = "deformable_conv2d_nhwc"
    call = ff.Operands(op, x=x, weight=weight, bias=bias, offsets=offsets, out=out)
    *arrays, offsets = call.arrays
    x, weight, axes, shape = convolution(op, NHWC, arrays, (stride, padding, dilation), 1)
    check_array(op, "offsets", offsets, x.dtype, (*shape[:3], 2 * axes[0].taps * axes[1].taps))
    launch_deformed(x, weight, arrays[2], offsets, call.output(shape, x.dtype), axes)
    return call.finish()


def conv_transpose_1d(
    x: Any, weight: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, *, out: Any = None
) -> Any:
    """The transposed convolution of `x` (N, C, L) with `weight` (C, filters, K)."""
    call = ff.Operands("conv_transpose_1d", x=x, weight=weight, bias=None, out=out)
    return _transposed("conv_transpose_1d", call, NCL, (stride, padding, dilation))


def conv_transpose_2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    out: Any = None,
) -> Any:
    """The transposed convolution of `x` (N, C, H, W) with `weight` (C, filters, KH, KW)."""
    call = ff.Operands("conv_transpose_2d", x=x, weight=weight, bias=bias, out=out)
    return _transposed("conv_transpose_2d", call, NCHW, (stride, padding, dilation))


def conv_transpose2d_nhwc(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    out: Any = None,
) -> Any:
    """The transposed convolution of `x` (N, H, W, C) with `weight` (KH, KW, C, filters)."""
    call = ff.Operands("conv_transpose2d_nhwc", x=x, weight=weight, bias=bias, out=out)
    return _transposed("conv_transpose2d_nhwc", call, NHWC, (stride, padding, dilation))


def _convolution(op: str, call: ff.Operands, layout: Layout, options: tuple[Any, ...], groups: int) -> Any:
    x, weight, axes, shape = convolution(op, layout, call.arrays, options, groups)
    launch_forward(x, weight, call.arrays[2], layout.pixels(call.output(shape, x.dtype)), axes)
    return call.finish()


def _transposed(op: str, call: ff.Operands, layout: Layout, options: tuple[Any, ...]) -> Any:
    x, weight, axes, shape = transposition(op, layout, call.arrays, options)
    launch_transposed(x, weight, call.arrays[2], layout.pixels(call.output(shape, x.dtype)), axes)
    return call.finish()


def _depthwise(
    op: str, arrays: list[Any], options: tuple[Any, ...], name: str, bias_name: str
) -> Convolution:
    x, weight, bias = arrays
    check_operands(op, NHWC, x, weight, name)
    check_array(op, name, weight, x.dtype, (*weight.shape[:2], x.shape[3], weight.shape[3]))
    weight = weight.reshape(*weight.shape[:2], 1, -1)
    if bias is not None:
        check_array(op, bias_name, bias, x.dtype, weight.shape[3:])
    return convolution(op, NHWC, (x, weight, bias), options, x.shape[3])
