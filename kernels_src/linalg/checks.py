"""What all dense ops check. Each takes the names of the op and of the argument, for its message.

`LinAlgError` is NumPy's. A kernel raises it with `ff.fail`, and so the host need not wait to find out.
"""

from __future__ import annotations

import math

from numpy.linalg import LinAlgError as LinAlgError

from fourfold import lang as ff

from ..arguments import check_dtype, dtypes

REALS = dtypes(ff.f32, ff.f64)


def check_matrices(op: str, name: str, array: ff.DeviceArray) -> tuple[tuple[int, ...], int, int]:
    """The batch's shape, and the rows and columns of each matrix."""
    check_dtype(op, name, array, REALS)
    if len(shape := array.shape) < 2:
        raise ValueError(f"{op}: '{name}' must have at least two axes, not shape {shape}")
    return shape[:-2], shape[-2], shape[-1]


def check_square(op: str, name: str, array: ff.DeviceArray) -> tuple[tuple[int, ...], int]:
    """The batch's shape, and the side of each matrix."""
    batch, rows, cols = check_matrices(op, name, array)
    if rows != cols:
        raise ValueError(f"{op}: '{name}' must be square in its last two axes, not of shape {array.shape}")
    return batch, rows


def as_stack(array: ff.DeviceArray, axes: int = 2) -> ff.DeviceArray:
    """With one batch axis before its last `axes`: a view if its strides allow, or else a copy."""
    shape = array.shape
    return array if len(shape) == axes + 1 else array.reshape(math.prod(shape[:-axes]), *shape[-axes:])
