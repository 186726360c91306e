"""The gradients of convolutions: of `x`, of `weight`, and of `bias` if there is one."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..arguments import check_array
from ..reductions.totals import sum as sum_over
from .geometry import NCHW, NCL, NHWC, Layout, convolution, transposition
from .launches import dense, launch_forward, launch_transposed
from .tiling import wants_dense
from .weight_gradient import launch_weight_gradient

__all__ = [
    "conv2d_nhwc_backward",
    "conv_1d_backward",
    "conv_2d_backward",
    "conv_transpose_1d_backward",
    "conv_transpose_2d_backward",
]


def conv_1d_backward(
    dy: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Any, ...]:
    """The gradients of `conv_1d`."""
    return _gradients("conv_1d_backward", NCL, (dy, x, weight, bias), (stride, padding, dilation), groups)


def conv_2d_backward(
    dy: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    groups: int = 1,
    *,
    dilation: Any = 1,
) -> tuple[Any, ...]:
    """The gradients of `conv_2d`."""
    return _gradients("conv_2d_backward", NCHW, (dy, x, weight, bias), (stride, padding, dilation), groups)


def conv2d_nhwc_backward(
    dy: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Any, ...]:
    """The gradients of `conv2d_nhwc`."""
    return _gradients(
        "conv2d_nhwc_backward", NHWC, (dy, x, weight, bias), (stride, padding, dilation), groups
    )


def conv_transpose_1d_backward(
    dy: Any, x: Any, weight: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1
) -> tuple[Any, ...]:
    """The gradients of `conv_transpose_1d`."""
    options = stride, padding, dilation
    return _gradients("conv_transpose_1d_backward", NCL, (dy, x, weight, None), options, transposed=True)


def conv_transpose_2d_backward(
    dy: Any, x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1
) -> tuple[Any, ...]:
    """The gradients of `conv_transpose_2d`."""
    options = stride, padding, dilation
    return _gradients("conv_transpose_2d_backward", NCHW, (dy, x, weight, bias), options, transposed=True)


def _gradients(
    op: str,
    layout: Layout,
    given: tuple[Any, ...],
    options: tuple[Any, ...],
    groups: int = 1,
    transposed: bool = False,
) -> tuple[Any, ...]:
    call = ff.Operands(op, dy=given[0], x=given[1], weight=given[2], bias=given[3])
    dy, *arrays = call.arrays
    x, weight, axes, shape = (
        transposition(op, layout, arrays, options)
        if transposed
        else convolution(op, layout, arrays, options, groups)
    )
    check_array(op, "dy", dy, x.dtype, shape)
    dx, dw, *dbias = (call.output(array.shape, x.dtype) for array in arrays if array is not None)
    dx, dw, pixels = layout.pixels(dx), layout.taps(dw), layout.pixels(dy)
    # Both products read the same copy.
    shared = dense(pixels) if wants_dense(x.device) and weight.shape[2] > 1 else pixels
    if transposed:
        launch_forward(shared, weight, None, dx, axes)
        launch_weight_gradient(shared, x, dw, axes)
    else:
        launch_transposed(shared, weight, None, dx, axes)
        launch_weight_gradient(x, shared, dw, axes)
    if dbias:
        sum_over(pixels, (0, 1, 2), out=dbias[0])
    gradients: tuple[Any, ...] = call.finish()
    return gradients
