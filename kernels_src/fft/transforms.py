"""The transforms of `ops.fft`: their arguments, and the order of their axes."""

from __future__ import annotations

import math
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import bf16, f16, f32, i8, i16, i32, i64, u8, u16, u32, u64

from ..arguments import dtypes, integer
from .launches import COMPLEX, End, transform, transform_pairs
from .packing import read_mirrored, read_packed, read_plain, write_pair, write_plain

__all__ = ["fft", "fft2", "ifft", "ifft2", "irfft", "irfft2", "rfft", "rfft2"]

# Bluestein's method needs arrays of up to four times a length, and an array has under 2^30 complex numbers.
MAX_LENGTH = 2**28

_REAL = {*dtypes(f32, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64), np.dtype(bool)}
# The power of 1 / n that scales the forward transform, and the inverse.
_NORMS = {None: (0, 1), "backward": (0, 1), "ortho": (0.5, 0.5), "forward": (1, 0), "unscaled": (0, 0)}


def _as_signals(array: ff.DeviceArray, axis: int) -> ff.DeviceArray:
    """The array with `axis` as axis 1, and a third axis only if needed: a view, or else a copy."""
    shape = array.shape
    rows, columns = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    wanted = (rows, shape[axis], columns) if columns > 1 else (rows, shape[axis])
    return array if shape == wanted else array.reshape(wanted)


def _padded(x: ff.DeviceArray, length: int) -> ff.DeviceArray:
    longer = ff.zeros((len(x), length, *x.shape[2:]), x.dtype, x.device)
    longer[:, : x.shape[1]] = x
    return longer


def _along(
    call: ff.Operands, x: ff.DeviceArray, out: ff.DeviceArray, n: int, inverse: bool, real: bool, scale: float
) -> None:
    """One transform, along axis 1."""
    needed = n // 2 + 1 if real and inverse else n
    paired = real and n % 2 == 0
    if x.shape[1] > needed:
        x = x[:, :needed]
    elif x.shape[1] < needed and (not x.size or (real and inverse) or (paired and x.shape[1] % 2)):
        x = _padded(x, needed)
    if paired and inverse:
        transform(call, End(x, read_packed), End(out, write_pair), n // 2, True, scale, n // 2)
    elif paired:
        transform_pairs(call, x, out, scale)
    elif real and inverse:
        transform(call, End(x, read_mirrored), End(out, write_plain), n, True, scale, n)
    else:
        transform(call, End(x, read_plain), End(out, write_plain), n, inverse, scale, x.shape[1])


def _check_input(op: str, a: ff.DeviceArray | None, norm: Any, real_only: bool) -> None:
    if a is None:
        raise TypeError(f"{op}: 'a' must be an array, not None")
    if a.dtype not in _REAL and (real_only or a.dtype != COMPLEX):
        wanted = f"{'' if real_only else 'complex64, '}f32, f16, bf16, integers or bool"
        raise TypeError(f"{op}: 'a' must hold {wanted}, not {a.dtype}")
    if not a.ndim:
        raise ValueError(f"{op}: 'a' must have at least one axis")
    if not isinstance(norm, str | None) or norm not in _NORMS:
        raise ValueError(f"{op}: 'norm' must be 'backward', 'ortho', 'forward' or 'unscaled', not {norm!r}")


def _length(op: str, name: str, given: Any, extent: int, from_bins: bool) -> int:
    if given is not None:
        return integer(op, name, given, 1, MAX_LENGTH)
    if not 1 <= (n := 2 * (extent - 1) if from_bins else extent) <= MAX_LENGTH:
        raise ValueError(
            f"{op}: an axis of {extent} gives a length of {n}, which must be from 1 to {MAX_LENGTH}"
        )
    return n


def _run(call: ff.Operands, steps: Sequence[tuple[int, int, bool]], inverse: bool, norm: str | None) -> Any:
    """Each step is an axis, a length, and whether the signals on one side of it are real."""
    (x,) = call.arrays
    for index, (axis, n, real) in enumerate(steps):
        shape = (*x.shape[:axis], n // 2 + 1 if real and not inverse else n, *x.shape[axis + 1 :])
        make = call.output if index == len(steps) - 1 else call.empty
        out = make(shape, f32 if real and inverse else COMPLEX)
        if out.size:
            scale = float(n) ** -_NORMS[norm][inverse]
            _along(call, _as_signals(x, axis), _as_signals(out, axis), n, inverse, real, scale)
        x = out
    return call.finish()


def _one_axis(op: str, a: Any, n: Any, axis: Any, norm: Any, out: Any, inverse: bool, real: bool) -> Any:
    call = ff.Operands(op, a=a, out=out)
    (a,) = call.arrays
    _check_input(op, a, norm, real and not inverse)
    axis = integer(op, "axis", axis, -a.ndim, a.ndim - 1) % a.ndim
    return _run(call, [(axis, _length(op, "n", n, a.shape[axis], real and inverse), real)], inverse, norm)


def _several_axes(op: str, a: Any, s: Any, axes: Any, norm: Any, out: Any, inverse: bool, real: bool) -> Any:
    call = ff.Operands(op, a=a, out=out)
    (a,) = call.arrays
    _check_input(op, a, norm, real and not inverse)
    for name, value in (("s", s), ("axes", axes)):
        if value is not None and not (isinstance(value, Sized) and len(value)):
            raise ValueError(f"{op}: '{name}' must be a sequence of one or more integers, not {value!r}")
    axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{op}: 's' has {len(s)} lengths, but 'axes' has {len(axes)}")
    steps = []
    for index, each in enumerate(axes):
        axis = integer(op, "axes", each, -a.ndim, a.ndim - 1) % a.ndim
        halved = real and index == len(axes) - 1
        given = None if s is None else a.shape[axis] if s[index] == -1 else s[index]
        steps.append((axis, _length(op, "s", given, a.shape[axis], halved and inverse), halved))
    return _run(call, steps if real and inverse else steps[::-1], inverse, norm)


def fft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
    """The discrete Fourier transform along an axis, which is first cut or padded with zeros to `n`."""
    return _one_axis("fft", a, n, axis, norm, out, inverse=False, real=False)


def ifft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
    """The inverse of `fft`."""
    return _one_axis("ifft", a, n, axis, norm, out, inverse=True, real=False)


def rfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
    """The first `n // 2 + 1` bins of the transform of a real array."""
    return _one_axis("rfft", a, n, axis, norm, out, inverse=False, real=True)


def irfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
    """The inverse of `rfft`. The result has length `n`, by default `2 * (bins - 1)`."""
    return _one_axis("irfft", a, n, axis, norm, out, inverse=True, real=True)


def fft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None) -> Any:
    """`fft` along each of `axes`, with the lengths in `s`."""
    return _several_axes("fft2", a, s, axes, norm, out, inverse=False, real=False)


def ifft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None) -> Any:
    """The inverse of `fft2`."""
    return _several_axes("ifft2", a, s, axes, norm, out, inverse=True, real=False)


def rfft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None) -> Any:
    """`rfft` along the last of `axes`, and then `fft` along the others."""
    return _several_axes("rfft2", a, s, axes, norm, out, inverse=False, real=True)


def irfft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None) -> Any:
    """The inverse of `rfft2`."""
    return _several_axes("irfft2", a, s, axes, norm, out, inverse=True, real=True)
