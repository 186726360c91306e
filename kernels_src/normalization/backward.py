"""The backward ops of the norms of rows."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..arguments import FLOATS, as_rows, check_array, row_length
from .blocks import choose_runs, resident_blocks
from .fused import check_gated
from .gradients import clear, each_gradient, gradient_outputs, sum_parts
from .parameters import affine, computed, epsilon
from .row_gradients import norm_rows_backward

__all__ = [
    "fused_add_layer_norm_backward",
    "fused_add_rms_norm_backward",
    "layer_norm_backward",
    "rms_norm_backward",
    "rms_norm_gated_backward",
]


def rms_norm_backward(dy: Any, x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    """The gradients of `x` and, if there is one, of `weight`."""
    return _backward("rms_norm_backward", False, "none", (dy, None), x, None, weight, None, eps)


def layer_norm_backward(dy: Any, x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """The gradients of `x`, and of whichever of `weight` and `bias` there are."""
    return _backward("layer_norm_backward", True, "none", (dy, None), x, None, weight, bias, eps)


def rms_norm_gated_backward(dy: Any, x: Any, weight: Any, bias: Any, gate: Any, eps: float = 1e-5) -> Any:
    """The gradients of `x`, of whichever of `weight` and `bias` there are, and of `gate`."""
    return _backward("rms_norm_gated_backward", False, "gate", (dy, None), x, gate, weight, bias, eps)


def fused_add_rms_norm_backward(dy: Any, x: Any, residual: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    """The gradients of `x`, `residual` and any `weight`. `dy` is the norm's, or a pair with that of `h`."""
    op = "fused_add_rms_norm_backward"
    return _backward(op, False, "residual", each_gradient(op, dy, 2), x, residual, weight, None, eps)


def fused_add_layer_norm_backward(
    dy: Any, x: Any, residual: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """As `fused_add_rms_norm_backward`, and then the gradient of any `bias`."""
    op = "fused_add_layer_norm_backward"
    return _backward(op, True, "residual", each_gradient(op, dy, 2), x, residual, weight, bias, eps)


def _backward(
    op: str, centred: bool, role: str, dys: Any, x: Any, other: Any, weight: Any, bias: Any, eps: float
) -> Any:
    """`role` is what the forward op calls `other`."""
    given: dict[str, Any] = {"dy": dys[0], "dy[1]": dys[1], "x": x, role: other}
    call = ff.Operands(op, **given, weight=weight, bias=bias)
    dy, dh, x, other, weight, bias = call.arrays
    cols, eps = row_length(op, "x", x, FLOATS), epsilon(op, eps)
    check_array(op, "dy", dy, x.dtype, x.shape)
    if dh is not None:
        check_array(op, "dy[1]", dh, x.dtype, x.shape)
    if role == "gate":
        check_gated(op, x, weight, bias, other)
        dx, dweight, dbias, dother = gradient_outputs(call, x, weight, bias, other)
    else:
        if role == "residual":
            check_array(op, role, other, x.dtype, x.shape)
        affine(op, weight, bias, x)
        dx, dother, dweight, dbias = gradient_outputs(call, x, other, weight, bias)
    if not x.size:
        clear(dweight, dbias)
        return call.finish()
    block, runs, width, is_long = choose_runs(call.device, cols, x.dtype.itemsize)
    groups = next((each.size // cols for each in (weight, bias) if each is not None), 1)
    blocks = -(-resident_blocks(block, x.size // cols) // groups) * groups
    parts = call.empty((blocks * (1 if bias is None else 2), cols), computed(x))
    if is_long:
        clear(parts)
    x = as_rows(x)
    arrays = [x if each is None else as_rows(each) for each in (dy, dh, x, other, weight, bias, dx, dother)]
    flags = weight is not None, bias is not None, dh is not None
    norm_rows_backward(*arrays, parts, eps, block, runs, width, is_long, centred, role, *flags, blocks=blocks)
    sum_parts(parts.reshape(-1, blocks // groups, groups * cols, 1), dweight, dbias)
    return call.finish()
