"""Pooling over windows, upsampling, and their gradients."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fourfold import lang as ff

from ..arguments import FLOATS, check_array, check_dtype, integer, pair
from ..reductions.totals import mean
from .kernels import UNROLLED_CELLS, pool, pool_bins, spread

__all__ = [
    "adaptive_avg_pool_2d",
    "adaptive_avg_pool_2d_backward",
    "avg_pool2d_nhwc",
    "avg_pool_2d",
    "avg_pool_2d_backward",
    "max_pool2d_nhwc",
    "max_pool_2d",
    "max_pool_2d_backward",
    "upsample_2d",
    "upsample_2d_backward",
]

Pair = tuple[int, int]
# The rows that a thread takes, of windows and of cells, unless its patch would have too many terms.
POOLED_ROWS, SPREAD_ROWS, MOST_TERMS = 4, 8, 160
_VECTOR_BYTES = 16
# With these, no position overflows an i32.
_MAX_STEP, _MAX_PRODUCT = 65535, 2**31 - 1


class _Windows(NamedTuple):
    mode: str
    size: Pair
    stride: Pair
    padding: Pair


def avg_pool_2d(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *, out: Any = None) -> Any:
    """The mean of each window of `x` (N, C, H, W). Padding is not counted."""
    return _pooling("avg_pool_2d", "mean", x, kernel_size, stride, padding, out)


def max_pool_2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *,
    return_indices: bool = False,
    out: Any = None,
) -> Any:
    """The maximum of each window of `x` (N, C, H, W), and if asked its index in the flattened `x`."""
    return _pooling("max_pool_2d", "both" if return_indices else "max", x, kernel_size, stride, padding, out)


def avg_pool2d_nhwc(
    x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *, out: Any = None
) -> Any:
    """`avg_pool_2d` of `x` (N, H, W, C)."""
    return _pooling("avg_pool2d_nhwc", "mean", x, kernel_size, stride, padding, out, channels_last=True)


def max_pool2d_nhwc(
    x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *, out: Any = None
) -> Any:
    """`max_pool_2d` of `x` (N, H, W, C)."""
    return _pooling("max_pool2d_nhwc", "max", x, kernel_size, stride, padding, out, channels_last=True)


def avg_pool_2d_backward(
    dy: Any, x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *, out: Any = None
) -> Any:
    """The gradient of `x`, of which only the shape is used."""
    op = "avg_pool_2d_backward"
    call = ff.Operands(op, dy=dy, x=x, out=out)
    dy, x = call.arrays
    windows, shape = _sliding(op, "mean", _images(op, x), kernel_size, stride, padding)
    check_array(op, "dy", dy, x.dtype, shape)
    _spread(dy, call.output(x.shape, x.dtype), windows)
    return call.finish()


def max_pool_2d_backward(
    dy: Any,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *,
    indices: Any = None,
    out: Any = None,
) -> Any:
    """The gradient of `x`. With the forward's `indices`, `x` is not read."""
    op = "max_pool_2d_backward"
    call = ff.Operands(op, dy=dy, x=x, indices=indices, out=out)
    dy, x, indices = call.arrays
    windows, shape = _sliding(op, "max", _images(op, x), kernel_size, stride, padding)
    check_array(op, "dy", dy, x.dtype, shape)
    if indices is not None:
        check_array(op, "indices", indices, ff.element_dtype(ff.i32), shape)
    dx = call.output(x.shape, x.dtype)
    if indices is None:
        _pool(x, dy, windows._replace(mode="index"), indices := call.empty(shape, ff.i32))
    _spread(dy, dx, windows, indices)
    return call.finish()


def adaptive_avg_pool_2d(x: Any, out_h: int, out_w: int, *, out: Any = None) -> Any:
    """The means of `out_h` by `out_w` bins that cover each plane of `x` (N, C, H, W), and may overlap."""
    op = "adaptive_avg_pool_2d"
    call = ff.Operands(op, x=x, out=out)
    (x,) = call.arrays
    windows, shape = _bins(op, _images(op, x), out_h, out_w)
    result = call.output(shape, x.dtype)
    if not windows:
        pool_bins(x, result, False, threads=shape)
    elif math.prod(windows.size) <= UNROLLED_CELLS:
        _pool(x, result, windows)
    else:
        mean(x.reshape(*shape[:3], windows.size[0], shape[3], windows.size[1]), (3, 5), out=result)
    return call.finish()


def adaptive_avg_pool_2d_backward(dy: Any, x: Any, out_h: int, out_w: int, *, out: Any = None) -> Any:
    """The gradient of `x`, of which only the shape is used."""
    op = "adaptive_avg_pool_2d_backward"
    call = ff.Operands(op, dy=dy, x=x, out=out)
    dy, x = call.arrays
    windows, shape = _bins(op, _images(op, x), out_h, out_w)
    check_array(op, "dy", dy, x.dtype, shape)
    dx = call.output(x.shape, x.dtype)
    if windows:
        _spread(dy, dx, windows)
    else:
        pool_bins(dy, dx, True, threads=x.shape)
    return call.finish()


def upsample_2d(x: Any, scale_factor: Any, mode: str = "nearest", *, out: Any = None) -> Any:
    """`x` (N, C, H, W) enlarged a whole number of times. `mode` is "nearest" or "bilinear"."""
    op = "upsample_2d"
    call = ff.Operands(op, x=x, out=out)
    (x,) = call.arrays
    windows, shape = _enlarging(op, _images(op, x), scale_factor, mode)
    _spread(x, call.output(shape, x.dtype), windows)
    return call.finish()


def upsample_2d_backward(
    dy: Any, x: Any, scale_factor: Any, mode: str = "nearest", *, out: Any = None
) -> Any:
    """The gradient of `x`, of which only the shape is used."""
    op = "upsample_2d_backward"
    call = ff.Operands(op, dy=dy, x=x, out=out)
    dy, x = call.arrays
    windows, shape = _enlarging(op, _images(op, x), scale_factor, mode)
    check_array(op, "dy", dy, x.dtype, shape)
    _pool(dy, call.output(x.shape, x.dtype), windows)
    return call.finish()


def _pooling(
    op: str,
    mode: str,
    x: Any,
    size: Any,
    stride: Any,
    padding: Any,
    out: Any,
    channels_last: bool = False,
) -> Any:
    call = ff.Operands(op, x=x, out=out)
    x = _images(op, call.arrays[0], channels_last)
    windows, shape = _sliding(op, mode, x, size, stride, padding)
    if channels_last:
        result = call.output((shape[0], *shape[2:], shape[1]), x.dtype).transpose(0, 3, 1, 2)
    else:
        result = call.output(shape, x.dtype)
    _pool(x, result, windows, call.output(shape, ff.i32) if mode == "both" else None)
    return call.finish()


def _images(op: str, x: ff.DeviceArray, channels_last: bool = False) -> ff.DeviceArray:
    """`x`, checked, with its channels first."""
    check_dtype(op, "x", x, FLOATS)
    if x.ndim != 4:
        raise ValueError(f"{op}: 'x' must have 4 axes, not shape {x.shape}")
    images = x.transpose(0, 3, 1, 2) if channels_last else x
    if 0 in images.shape[2:]:
        raise ValueError(f"{op}: 'x' must have rows and columns, but has shape {x.shape}")
    return images


def _integers(op: str, name: str, value: Any, least: int) -> Pair:
    rows, cols = pair(op, name, value)
    return integer(op, name, rows, least, _MAX_STEP), integer(op, name, cols, least, _MAX_STEP)


def _sliding(
    op: str, mode: str, x: ff.DeviceArray, size: Any, stride: Any, padding: Any
) -> tuple[_Windows, tuple[int, ...]]:
    """The windows, and the shape of their results."""
    size, padding = _integers(op, "kernel_size", size, 1), _integers(op, "padding", padding, 0)
    stride, shape = size if stride is None else _integers(op, "stride", stride, 1), x.shape[:2]
    for cells, side, step, margin in zip(x.shape[2:], size, stride, padding, strict=True):
        if 2 * margin > side:
            raise ValueError(f"{op}: 'padding' must be at most half of 'kernel_size' ({side}), not {margin}")
        if side > (padded := cells + 2 * margin):
            raise ValueError(f"{op}: 'kernel_size' is {side}, but 'x' has {padded} pixels with its padding")
        shape += ((padded - side) // step + 1,)
    return _Windows(mode, size, stride, padding), shape


def _bins(op: str, x: ff.DeviceArray, out_h: int, out_w: int) -> tuple[_Windows | None, tuple[int, ...]]:
    """Bins of one size are windows, which are quicker."""
    height, width = x.shape[2:]
    rows = integer(op, "out_h", out_h, 1, _MAX_PRODUCT // height)
    cols = integer(op, "out_w", out_w, 1, _MAX_PRODUCT // width)
    size = height // rows, width // cols
    is_even = height % rows == width % cols == 0
    return _Windows("mean", size, size, (0, 0)) if is_even else None, (*x.shape[:2], rows, cols)


def _enlarging(op: str, x: ff.DeviceArray, scale: Any, mode: str) -> tuple[_Windows, tuple[int, ...]]:
    """The windows of the result that each pixel of `x` reaches, and the result's shape."""
    down, across = scale = _integers(op, "scale_factor", scale, 1)
    if mode not in ("nearest", "bilinear"):
        raise ValueError(f"{op}: 'mode' must be 'nearest' or 'bilinear', not {mode!r}")
    shape = *x.shape[:2], x.shape[2] * down, x.shape[3] * across
    if mode == "nearest":
        return _Windows("sum", scale, scale, (0, 0)), shape
    top, left = down // 2, across // 2
    return _Windows("tent", (down + 2 * top, across + 2 * left), scale, (top, left)), shape


def takes_patches(device: Any) -> bool:
    """Whether a thread takes several results. Only a GPU gains enough to pay for compiling that."""
    return bool(device.kind == "gpu")


def _pool(
    x: ff.DeviceArray, result: ff.DeviceArray, windows: _Windows, indices: ff.DeviceArray | None = None
) -> None:
    mode, size, stride, padding = windows
    (images, channels, rows, cols), itemsize, cells = result.shape, x.dtype.itemsize, size[0] * size[1]
    vector = _VECTOR_BYTES // itemsize if cells <= UNROLLED_CELLS else 1
    channels_last = x.strides[1] == itemsize and channels > 1
    lanes = math.gcd(channels, vector) if channels_last else math.gcd(cols, max(1, vector // stride[1]))
    height = max(1, min(POOLED_ROWS, MOST_TERMS // (cells * lanes)))
    height, lanes = (height, lanes) if takes_patches(x.device) else (1, 1)
    bands, is_whole = -(-rows // height), cols * stride[1] <= x.shape[3]
    arrays = [x, result, x if indices is None else indices]
    if channels_last:
        # The compiler looks for vectors along the last axis.
        arrays = [array.transpose(0, 2, 3, 1) for array in arrays]
        patch, threads = (lanes, height, 1), (images, bands, cols, channels // lanes)
    else:
        patch, threads = (1, height, lanes), (images, channels, bands, cols // lanes)
    pool(*arrays, size, stride, padding, mode, patch, is_whole, channels_last, threads=threads)


def _spread(
    x: ff.DeviceArray, result: ff.DeviceArray, windows: _Windows, indices: ff.DeviceArray | None = None
) -> None:
    mode, size, stride, padding = windows
    images, channels, rows, cols = result.shape
    covering = -(-size[0] // stride[0]) * -(-size[1] // stride[1])
    lanes = math.gcd(cols, _VECTOR_BYTES // x.dtype.itemsize)
    height = max(1, min(SPREAD_ROWS, MOST_TERMS // (max(4, covering) * lanes)))
    # With whole strides, which windows cover each row is known at compile time.
    height, lanes = (height // stride[0] * stride[0] or height, lanes) if takes_patches(x.device) else (1, 1)
    threads = images, channels, -(-rows // height), cols // lanes
    constants = size, stride, padding, mode, (1, height, lanes)
    spread(x, x if indices is None else indices, result, *constants, threads=threads)
