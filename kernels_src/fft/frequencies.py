"""The frequency of each bin, and moving the zero frequency to the middle."""

from __future__ import annotations

from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, f32, i32

from ..arguments import integer, real
from ..shapes.rearranging import roll

__all__ = ["fftfreq", "fftshift", "ifftshift", "rfftfreq"]


@ff.kernel
def bin_frequencies(out: Array[f32], first_negative: i32, step: f32) -> None:
    """Multiples of `step`, which wrap round at `first_negative`. Launch a thread for each."""
    k = ff.global_id()
    out[k] = f32(k if k < first_negative else k - len(out)) * step


def _frequencies(op: str, n: Any, d: Any, device: Any, one_sided: bool) -> ff.DeviceArray:
    n, d = integer(op, "n", n, 1), real(op, "d", d)
    if d == 0:
        raise ValueError(f"{op}: 'd' must not be zero")
    out = ff.empty(n // 2 + 1 if one_sided else n, f32, device)
    bin_frequencies(out, len(out) if one_sided else (n + 1) // 2, 1 / (n * d), threads=len(out))
    return out


def fftfreq(n: int, d: float = 1.0, device: Any = None) -> ff.DeviceArray:
    """The frequency of each bin of `fft`, for `n` samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, device, one_sided=False)


def rfftfreq(n: int, d: float = 1.0, device: Any = None) -> ff.DeviceArray:
    """The frequency of each bin of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies("rfftfreq", n, d, device, one_sided=True)


def _shift(op: str, x: Any, axes: Any, out: Any, direction: int) -> Any:
    if not hasattr(x, "ndim"):
        raise TypeError(f"{op}: 'x' must be an array, not {type(x).__name__}")
    given = range(x.ndim) if axes is None else axes if np.iterable(axes) else (axes,)
    chosen = [integer(op, "axes", each, -x.ndim, x.ndim - 1) for each in given]
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen, out=out)


def fftshift(x: Any, axes: Any = None, *, out: Any = None) -> Any:
    """Move the zero frequency to the middle of each of `axes`, by default all."""
    return _shift("fftshift", x, axes, out, 1)


def ifftshift(x: Any, axes: Any = None, *, out: Any = None) -> Any:
    """The inverse of `fftshift`."""
    return _shift("ifftshift", x, axes, out, -1)
