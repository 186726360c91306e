"""What the norms' backward ops share: their arguments, and the last step of a parameter's gradient."""

from __future__ import annotations

from typing import Any

from fourfold import lang as ff

from ..reductions.totals import add

SUM = ff.reduction(add, commutative=True, name="sum_parts")
sum_parts_f32 = SUM.kernel(ff.f32)


def each_gradient(op: str, dy: Any, count: int) -> tuple[Any, ...]:
    """The gradient of each of `count` results, from that of the first or a tuple. None stands for zero."""
    if not isinstance(dy, tuple | list):
        return dy, *[None] * (count - 1)
    if len(dy) != count:
        raise ValueError(f"{op}: 'dy' must be an array or a tuple of {count}, not of {len(dy)}")
    return tuple(dy)


def gradient_outputs(call: ff.Operands, *arguments: ff.DeviceArray | None) -> list[Any]:
    """A result like each argument that is not None."""
    return [None if each is None else call.output(each.shape, each.dtype) for each in arguments]


def clear(*gradients: ff.DeviceArray | None) -> None:
    for gradient in gradients:
        if gradient is not None:
            gradient[...] = 0


def sum_parts(parts: ff.DeviceArray, *gradients: ff.DeviceArray | None) -> None:
    """Add up (len(gradients), blocks, elements, lanes), in an order that depends only on the shape."""
    for position, gradient in enumerate(gradients):
        if gradient is not None:
            SUM(parts[position], axis=(0, 2), out=gradient.reshape(-1))
