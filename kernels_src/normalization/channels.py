"""Layer normalisation across the channels of (B, C, T)."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..arguments import check_array
from .blocks import BACKWARD_ELEMENTS, FORWARD_ELEMENTS, choose_lanes, resident_blocks
from .channel_kernels import channel_norm_tiles, channel_norm_tiles_backward
from .gradients import clear, gradient_outputs, sum_parts
from .parameters import affine, check_axes, computed, epsilon

__all__ = ["channel_norm", "channel_norm_backward", "channel_norm_relu", "channel_norm_relu_backward"]


def channel_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None) -> Any:
    """`layer_norm` across the channels of (B, C, T), at each b and t."""
    return _forward("channel_norm", False, x, weight, bias, eps, out)


def channel_norm_relu(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """`relu(channel_norm(x, weight, bias, eps))`."""
    return _forward("channel_norm_relu", True, x, weight, bias, eps, out)


def channel_norm_backward(dy: Any, x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """The gradients of `x`, and of whichever of `weight` and `bias` there are."""
    return _backward("channel_norm_backward", False, dy, x, weight, bias, eps)


def channel_norm_relu_backward(
    dy: Any, x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """As `channel_norm_backward`, with `dy` dropped where the result is 0."""
    return _backward("channel_norm_relu_backward", True, dy, x, weight, bias, eps)


def _forward(op: str, relu: bool, x: Any, weight: Any, bias: Any, eps: float, out: Any) -> Any:
    call = ff.Operands(op, x=x, weight=weight, bias=bias, out=out)
    x, weight, bias = call.arrays
    check_axes(op, x, 3, 3)
    eps, (vectors, flags) = epsilon(op, eps), affine(op, weight, bias, x, 1)
    # Not in place, as threads past the end read what others write.
    result = call.output(x.shape, x.dtype)
    if x.size:
        _, lanes, width, *_ = layout = choose_lanes(call.device, *x.shape[1:], FORWARD_ELEMENTS)
        tiles = -(-x.shape[0] * x.shape[2] // (lanes * width))
        channel_norm_tiles(x, *vectors, result, eps, *layout, relu, *flags, blocks=tiles)
    return call.finish()


def _backward(op: str, relu: bool, dy: Any, x: Any, weight: Any, bias: Any, eps: float) -> Any:
    call = ff.Operands(op, dy=dy, x=x, weight=weight, bias=bias)
    dy, x, weight, bias = call.arrays
    check_axes(op, x, 3, 3)
    check_array(op, "dy", dy, x.dtype, x.shape)
    eps, (vectors, flags) = epsilon(op, eps), affine(op, weight, bias, x, 1)
    dx, dweight, dbias = gradient_outputs(call, x, weight, bias)
    if not x.size:
        clear(dweight, dbias)
        return call.finish()
    block, lanes, width, _, is_long = layout = choose_lanes(call.device, *x.shape[1:], BACKWARD_ELEMENTS)
    blocks = resident_blocks(block, -(-x.shape[0] * x.shape[2] // (lanes * width)))
    parts = call.empty((2, blocks, x.shape[1], lanes), computed(x))
    if is_long:
        clear(parts)
    channel_norm_tiles_backward(dy, x, *vectors, dx, parts, eps, *layout, relu, *flags, blocks=blocks)
    sum_parts(parts, dweight, dbias)
    return call.finish()
