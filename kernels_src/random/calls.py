"""What every random op does on the host: it reads a seed and parameters, and finds room for its result."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fourfold import lang as ff

from ..arguments import FLOATS, check_dtype, dtypes, integer, real
from .words import split

Size = int | Sequence[int] | None
# An `ff.scalar` is for graphs, and None draws a fresh seed.
Seed = int | ff.Scalar | None

INTEGERS = dtypes(ff.i32, ff.i8, ff.i16, ff.i64, ff.u32, ff.u8, ff.u16, ff.u64)
NUMBERS = (*FLOATS, *INTEGERS, np.dtype(np.bool_))
INDICES = dtypes(ff.i32)
F32_MAX = float(np.finfo(np.float32).max)
_BY_TORCH_NAME = {f"torch.{dtype.name}": dtype for dtype in NUMBERS}


def seed_words(op: str, name: str, seed: Any, count: int, parts: int = 0) -> tuple[Any, ...]:
    """A seed, key or counter as `count` u32 arguments. It may come in `parts` integers, the lowest first."""
    if seed is None:
        return ff.fresh_words(op, name, count)
    if type(seed) is not int:
        if isinstance(seed, ff.Scalar) and isinstance(seed, numbers.Integral):
            return (seed, *(0,) * (count - 1))
        if parts and np.ndim(seed):
            if len(seed) != parts:
                raise ValueError(f"{op}: '{name}' must be one integer or {parts}, not {len(seed)}")
            each = count // parts
            return tuple(word for part in seed for word in _checked_words(op, name, part, each))
    return _checked_words(op, name, seed, count)


def _checked_words(op: str, name: str, value: Any, count: int) -> tuple[int, ...]:
    return split(integer(op, name, value, 0, (1 << 32 * count) - 1), count)


def parameter(op: str, name: str, value: Any, least: float, most: float) -> float:
    number = real(op, name, value)
    if isinstance(number, ff.Scalar):
        raise TypeError(f"{op}: '{name}' must be a number; only the seed can be an ff.scalar")
    if not least <= number <= most:
        raise ValueError(f"{op}: '{name}' must be from {least:g} to {most:g}, not {number!r}")
    return number


def shape_of(op: str, name: str, size: Any) -> tuple[int, ...]:
    if isinstance(size, tuple | list) or (isinstance(size, np.ndarray) and size.ndim):
        return tuple([integer(op, name, extent, 0) for extent in size])
    return (integer(op, name, size, 0),)


def operands(op: str, device: Any, out: Any, **arrays: Any) -> ff.Operands:
    """The op runs where its arrays are, or else on `device`, or else on the current one."""
    if device is None:
        return ff.Operands(op, out=out, **arrays)
    with ff.device(device) as wanted:
        call = ff.Operands(op, out=out, **arrays)
    if call.device is not wanted:
        raise ff.DeviceError(f"{op}: 'device' is {wanted}, but its arrays are on {call.device}")
    return call


def begin(
    op: str,
    size: Any,
    dtype: Any,
    device: Any,
    out: Any,
    allowed: Collection[Any] = FLOATS,
    name: str = "size",
) -> tuple[ff.Operands, ff.DeviceArray]:
    """The call, and its result along one axis. `out` gives the shape and type that are not given.

    Without either, the type is the first that is allowed.
    """
    call = operands(op, device, out)
    shape = tuple(getattr(out, "shape", ())) if size is None else shape_of(op, name, size)
    if dtype is None:
        dtype = _dtype_of_out(op, out, allowed) if out is not None else next(iter(allowed))
    else:
        try:
            probe = call.empty((0,), dtype)
        except TypeError as error:
            raise TypeError(f"{op}: bad 'dtype': {error}") from None
        check_dtype(op, "dtype", probe, allowed)
    result = call.output(shape, dtype)
    return call, result if len(shape) == 1 else result.reshape(result.size)


def _dtype_of_out(op: str, out: Any, allowed: Collection[Any]) -> Any:
    held = getattr(out, "dtype", type(out).__name__)
    dtype = held if isinstance(held, np.dtype) else _BY_TORCH_NAME.get(str(held))
    if dtype is None or dtype not in allowed:
        raise TypeError(f"{op}: 'out' must be an array of {' or '.join(map(str, allowed))}, not {held}")
    return dtype


def typed(result: ff.DeviceArray, value: float) -> float:
    """A kernel's generic scalar, in the type that `result` is computed in."""
    return np.float64(value) if result.dtype.itemsize == 8 else value
