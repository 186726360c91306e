"""The gradients of arithmetic that broadcasts and of sums, and `detach`."""

from __future__ import annotations

from typing import Any

import numpy as np

from fourfold import lang as ff

from ..arguments import FLOATS, check_dtype
from ..elementwise.arithmetic import minus, plus, times
from ..elementwise.casts import astype
from ..reductions.calls import axes_of, reduced_shape
from ..shapes.checks import is_number

__all__ = ["add_backward", "detach", "multiply_backward", "subtract_backward", "sum_backward"]

_ADD, _SUBTRACT, _MULTIPLY = (ff.elementwise(function) for function in (plus, minus, times))


def _check_dy(op: str, dy: ff.DeviceArray, shape: tuple[int, ...]) -> None:
    check_dtype(op, "dy", dy, FLOATS)
    if dy.shape != shape:
        raise ValueError(f"{op}: 'dy' must have shape {shape}, not {dy.shape}")


def _gradients(op: str, function: ff.Elementwise, dy: Any, a: Any, b: Any) -> Any:
    shapes = [tuple(getattr(each, "shape", ())) for each in (a, b)]
    try:
        shape = shapes[0] if shapes[0] == shapes[1] else np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{op}: 'a' and 'b' don't broadcast: {shapes[0]} and {shapes[1]}") from None
    for name, value in (("dy", dy), ("a", a), ("b", b)):
        if not hasattr(value, "shape") and (name == "dy" or not is_number(value)):
            raise TypeError(f"{op}: '{name}' must be an array, not {type(value).__name__}")
    if tuple(dy.shape) != shape:
        raise ValueError(f"{op}: 'dy' must have shape {shape}, not {tuple(dy.shape)}")
    found = [each for each in function.backward(dy, a, b) if each is not None]
    if not found:
        raise TypeError(f"{op}: 'a' or 'b' must be an array of floats")
    return found[0] if len(found) == 1 else tuple(found)


def add_backward(dy: Any, a: Any, b: Any) -> Any:
    """The gradient of each operand that is an array of floats, summed over the axes it is broadcast along."""
    return _gradients("add_backward", _ADD, dy, a, b)


def subtract_backward(dy: Any, a: Any, b: Any) -> Any:
    """As `add_backward`, for `a - b`."""
    return _gradients("subtract_backward", _SUBTRACT, dy, a, b)


def multiply_backward(dy: Any, a: Any, b: Any) -> Any:
    """As `add_backward`, for `a * b`."""
    return _gradients("multiply_backward", _MULTIPLY, dy, a, b)


def sum_backward(
    dy: Any, x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, out: Any = None
) -> Any:
    """`dy`, repeated along the axes that were summed, in the type of `x`."""
    op = "sum_backward"
    call = ff.Operands(op, dy=dy, x=x, out=out)
    dy, x = call.arrays
    check_dtype(op, "x", x, FLOATS)
    axes = axes_of(op, axis, x.ndim)
    _check_dy(op, dy, reduced_shape(x.shape, axes, keepdims))
    spread = ff.broadcast_to(dy.reshape(reduced_shape(x.shape, axes, True)), x.shape)
    astype(spread, x.dtype, out=call.output(x.shape, x.dtype))
    return call.finish()


def detach(x: Any) -> Any:
    """The same memory, cut from PyTorch's autograd if it is a tensor's."""
    if isinstance(x, ff.DeviceArray | np.ndarray):
        return x
    if not hasattr(x, "detach"):
        raise TypeError(f"detach: 'x' must be an array, not {type(x).__name__}")
    return x.detach()
