"""The arguments that the norms have in common."""

from __future__ import annotations

import math
from typing import Any

from fourfold import lang as ff

from ..arguments import FLOATS, check_array, check_dtype, real


def epsilon(op: str, eps: Any) -> float:
    if not 0.0 < (number := real(op, "eps", eps)) < math.inf:
        raise ValueError(f"{op}: 'eps' must be finite and above 0, not {eps}")
    return number


def optional_vector(
    op: str, name: str, vector: ff.DeviceArray | None, x: ff.DeviceArray, axis: int = -1
) -> tuple[ff.DeviceArray, bool]:
    """What to pass for a vector along an axis of `x`, and whether to read it. `x` stands in for None."""
    if vector is None:
        return x, False
    check_array(op, name, vector, x.dtype, (x.shape[axis],))
    return vector, True


def affine(
    op: str, weight: ff.DeviceArray | None, bias: ff.DeviceArray | None, x: ff.DeviceArray, axis: int = -1
) -> tuple[tuple[ff.DeviceArray, ff.DeviceArray], tuple[bool, bool]]:
    """`optional_vector` for a weight and a bias: the two arrays, and the two flags."""
    weight, weighted = optional_vector(op, "weight", weight, x, axis)
    bias, biased = optional_vector(op, "bias", bias, x, axis)
    return (weight, bias), (weighted, biased)


def check_axes(op: str, x: ff.DeviceArray, least: int, most: int | None = None) -> None:
    """That `x` is an array of floats with a suitable number of axes."""
    check_dtype(op, "x", x, FLOATS)
    if x.ndim < least or (most is not None and x.ndim > most):
        wanted = least if most == least else f"at least {least}"
        raise ValueError(f"{op}: 'x' must have {wanted} axes, not shape {x.shape}")


def computed(x: ff.DeviceArray) -> Any:
    """The type in which statistics of `x` are kept."""
    return ff.f64 if x.dtype.itemsize == 8 else ff.f32
