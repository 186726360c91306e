"""The gradient of `logsumexp`. It is made of other families' ops, which `softmax` should not have to load."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..arguments import FLOATS, check_array, check_dtype
from ..elementwise.arithmetic import multiply
from ..elementwise.casts import astype
from ..reductions.calls import axes_of, computed, reduced_shape
from .softmax import softmax

__all__ = ["logsumexp_backward"]


def logsumexp_backward(
    dy: Any, x: Any, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False, out: Any = None
) -> Any:
    """`dy` times the softmax of `x` over the same axes."""
    op = "logsumexp_backward"
    call = ff.Operands(op, dy=dy, x=x, out=out)
    dy, x = call.arrays
    check_dtype(op, "x", x, FLOATS)
    axes = axes_of(op, axis, x.ndim)
    check_array(op, "dy", dy, x.dtype, reduced_shape(x.shape, axes, keepdims))
    result = call.output(x.shape, x.dtype)
    if x.size:
        order = (*(each for each in range(x.ndim) if each not in axes), *axes)
        moved = x.transpose(order)
        # Not exp(x - logsumexp(x)), which loses the digits that a large x takes. Narrow types round once.
        weights = softmax(astype(moved, computed(x.dtype)).reshape(dy.size, -1))
        multiply(weights, astype(dy, weights.dtype).reshape(-1, 1), out=weights)
        astype(weights.reshape(moved.shape), x.dtype, out=result.transpose(order))
    return call.finish()
