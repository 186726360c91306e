"""New arrays: constant ones, identity matrices and evenly spaced numbers."""

from __future__ import annotations

import math
import numbers
from typing import Any, TypeVar

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Array, f32, f64, i32, u32

from ..arguments import FLOATS, integer
from .checks import ANY, element, integers
from .copying import fill
from .layouts import WORDS, Halves

__all__ = ["arange", "eye", "full", "linspace"]

T = TypeVar("T")
Real = TypeVar("Real", bound=float)


@ff.kernel
def count_words(out: Array[T], start: u32, step: u32) -> None:
    """out[i] = start + i * step, which wraps, and so serves signed types too."""
    i = ff.global_id()
    out[i] = i32(start + u32(i) * step)


@ff.kernel
def count_halves(out: Array[Halves], start: Halves, step: Halves) -> None:
    """`count_words` in 64 bits."""
    i = u32(ff.global_id())
    low = start.low + i * step.low
    high = start.high + i * step.high + ff.mulhi(i, step.low) + u32(low < start.low)
    out[ff.global_id()] = Halves(low, high)


@ff.kernel
def space_evenly(
    out: Array[T], first: Real, last: Real, origin: i32, at_origin: Real, step: Real, step_rest: Real
) -> None:
    """Steps are counted from `origin`, the element nearest to zero, so that nothing cancels."""
    i = ff.global_id()
    steps: Any = f64(i - origin) if type(step) is f64 else f32(i - origin)
    value = ff.fma(steps, step, ff.fma(steps, step_rest, at_origin))
    out[i] = first if i == 0 else last if i == len(out) - 1 else value


arange_i32 = count_words.specialize(T=i32)
linspace_f32 = space_evenly.specialize(T=f32, Real=f32)
_IN_F32, _IN_F64 = space_evenly.specialize(Real=f32), space_evenly.specialize(Real=f64)


def full(shape: Any, value: Any, dtype: Any = None, *, device: Any = None) -> ff.DeviceArray:
    """An array of one value. By default it has a NumPy scalar's type, or else bool, i32, f32 or complex64."""
    if dtype is None:
        plain = (each for each in (bool, int, complex) if isinstance(value, each))
        dtype = value.dtype if isinstance(value, np.generic) else next(plain, float)
    result = ff.empty(integers("full", "shape", shape, 0), dtype, device)
    fill(result, element("full", "value", value, result.dtype))
    return result


def eye(
    n: int, m: int | None = None, k: int = 0, dtype: Any = float, *, device: Any = None
) -> ff.DeviceArray:
    """An n by m matrix of zeros, with ones on the diagonal that lies `k` above the main one."""
    n, k = integer("eye", "n", n, 0), integer("eye", "k", k, -ANY)
    m = n if m is None else integer("eye", "m", m, 0)
    result, row, col = ff.zeros((n, m), dtype, device), max(0, -k), max(0, k)
    if (length := min(n - row, m - col)) > 0:
        fill(result.reshape(-1)[row * m + col :: m + 1][:length], np.ones(1, result.dtype))
    return result


def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> ff.DeviceArray:
    """From `start` up to, but without, `stop`. The default type is i32 for three integers, else f32."""
    start, stop = (0, start) if stop is None else (start, stop)
    given = {"start": start, "stop": stop, "step": step}
    are_integers = all(isinstance(each, numbers.Integral) for each in given.values())
    start, stop, step = (
        int(each) if are_integers else _finite("arange", name, each) for name, each in given.items()
    )
    if step == 0:
        raise ValueError("arange: 'step' must not be 0")
    dtype = ff.element_dtype((int if are_integers else float) if dtype is None else dtype)
    if dtype not in FLOATS and not (are_integers and dtype.kind in "iu"):
        raise TypeError(f"arange: 'dtype' must be a float type, or an integer type for integers, not {dtype}")
    length = -((start - stop) // step) if are_integers else math.ceil(max(0, min((stop - start) / step, ANY)))
    result = ff.empty(max(0, length), dtype, device)
    if result.size:
        write = _space if dtype in FLOATS else _count
        write(result, start, start + (length - 1) * step, step)
    return result


def linspace(
    start: float, stop: float, num: int = 50, endpoint: bool = True, dtype: Any = float, *, device: Any = None
) -> ff.DeviceArray:
    """`num` evenly spaced floats from `start` to `stop`, which is the last unless `endpoint` is False."""
    start, stop = _finite("linspace", "start", start), _finite("linspace", "stop", stop)
    num, dtype = integer("linspace", "num", num, 0), ff.element_dtype(dtype)
    if dtype not in FLOATS:
        raise TypeError(f"linspace: 'dtype' must be a float type, not {dtype}")
    result, step = ff.empty(num, dtype, device), (stop - start) / max(1, num - bool(endpoint))
    if num:
        _space(result, start, stop if endpoint else start + (num - 1) * step, step)
    return result


def _finite(op: str, name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: '{name}' must be a real number, not {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{op}: '{name}' must be finite, not {value}")
    return float(value)


def _count(result: ff.DeviceArray, first: int, last: int, step: int) -> None:
    for name, value in ("start", first), ("the last value", last):
        element("arange", name, value, result.dtype)
    if (size := result.dtype.itemsize) == 8:
        halves = [(each % 2**32, (each >> 32) % 2**32) for each in (first, step)]
        count_halves(result.reshape(-1, 1).view(u32), *halves, threads=result.size)
    else:
        count_words(
            result.view(i32 if size == 4 else WORDS[size]), first % 2**32, step % 2**32, threads=result.size
        )


def _space(result: ff.DeviceArray, first: float, last: float, step: float) -> None:
    real = np.float64 if result.dtype == np.float64 else np.float32
    step = step if result.size > 2 else 0.0
    if max(abs(first), abs(last), abs(step)) > float(np.finfo(real).max):
        raise OverflowError(
            f"the values from {first} to {last}, or their step, do not fit in {real.__name__}"
        )
    origin = round(min(max(-first / step, 0), result.size - 1)) if step else 0
    at_origin = last if step and origin == result.size - 1 else first + origin * step
    rounded = float(real(step))
    kernel = _IN_F64 if real is np.float64 else _IN_F32
    kernel(result, first, last, origin, at_origin, rounded, step - rounded, threads=result.size)
