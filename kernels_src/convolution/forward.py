"""Two-dimensional convolution, with channels first or last."""

from __future__ import annotations

from typing import Any, NamedTuple

from fourfold import lang as ff

from ..arguments import FLOATS, check_array, check_dtype, integer
from ..shapes.rearranging import transpose
from .implicit_gemm import convolve, convolve_boxes
from .tiling import choose_box, choose_tiling, copies_boxes

__all__ = ["conv2d", "conv2d_nhwc"]

# With this, no position overflows an i32.
_MAX_STEP = 65535


class _Axis(NamedTuple):
    """How the kernel moves along the rows or the columns."""

    taps: int
    stride: int
    padding: int
    dilation: int
    outputs: int


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Any:
    """The cross-correlation of `x` (N, C, H, W) with `weight` (filters, C / groups, KH, KW)."""
    call = ff.Operands("conv2d", x=x, weight=weight, bias=bias, out=out)
    return _convolution("conv2d", call, stride, padding, dilation, groups, channels_first=True)


def conv2d_nhwc(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    out: Any = None,
) -> Any:
    """The cross-correlation of `x` (N, H, W, C) with `weight` (KH, KW, C / groups, filters)."""
    call = ff.Operands("conv2d_nhwc", x=x, weight=weight, bias=bias, out=out)
    return _convolution("conv2d_nhwc", call, stride, padding, dilation, groups, channels_first=False)


def _convolution(
    op: str, call: ff.Operands, stride: Any, padding: Any, dilation: Any, groups: int, channels_first: bool
) -> Any:
    x, weight, bias = call.arrays
    check_dtype(op, "x", x, FLOATS)
    check_dtype(op, "weight", weight, (x.dtype,))
    for name, array in ("x", x), ("weight", weight):
        if array.ndim != 4:
            raise ValueError(f"{op}: '{name}' must have 4 axes, not shape {array.shape}")
    if 0 in x.shape[1:] or not weight.size:
        name, array = ("x", x) if weight.size else ("weight", weight)
        raise ValueError(f"{op}: only the batch may be empty, but '{name}' has shape {array.shape}")
    if channels_first:
        x, weight = x.transpose(0, 2, 3, 1), weight.transpose(2, 3, 1, 0)
    groups, (channels, filters) = integer(op, "groups", groups, 1), weight.shape[2:]
    if x.shape[3] != channels * groups:
        wanted = f"{channels * groups} channels ({channels} of 'weight' in each of {groups} groups)"
        raise ValueError(f"{op}: 'x' must have {wanted}, not {x.shape[3]}")
    if filters % groups:
        raise ValueError(f"{op}: 'groups' ({groups}) must divide the {filters} filters of 'weight'")
    if bias is not None:
        check_array(op, "bias", bias, x.dtype, (filters,))
    options = _pair(op, "stride", stride), _pair(op, "padding", padding), _pair(op, "dilation", dilation)
    rows, cols = (_axis(op, *each) for each in zip(x.shape[1:3], weight.shape[:2], *options, strict=True))
    if channels_first:
        result = call.output((len(x), filters, rows.outputs, cols.outputs), x.dtype).transpose(0, 2, 3, 1)
    else:
        result = call.output((len(x), rows.outputs, cols.outputs, filters), x.dtype)
    if result.size:
        _launch(x, weight, bias, result, rows, cols)
    return call.finish()


def _pair(op: str, name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{op}: '{name}' must be one value or a pair, not {value}")
    return value[0], value[1]


def _axis(op: str, length: int, taps: int, stride: Any, padding: Any, dilation: Any) -> _Axis:
    stride = integer(op, "stride", stride, 1, _MAX_STEP)
    dilation = integer(op, "dilation", dilation, 1, _MAX_STEP)
    reach = dilation * (taps - 1) + 1
    if not isinstance(padding, str):
        before, after = (integer(op, "padding", side, 0, _MAX_STEP) for side in _pair(op, "padding", padding))
    elif padding in ("same", "valid"):
        total = max(0, (length - 1) // stride * stride + reach - length) if padding == "same" else 0
        before, after = (integer(op, "padding", side, 0, _MAX_STEP) for side in (total // 2, -(-total // 2)))
    else:
        raise ValueError(f"{op}: 'padding' must be 'same', 'valid' or numbers, not {padding!r}")
    padded = before + length + after
    if reach > padded:
        raise ValueError(f"{op}: 'weight' reaches over {reach} pixels, but 'x' has {padded} with its padding")
    return _Axis(taps, stride, before, dilation, (padded - reach) // stride + 1)


def _launch(
    x: ff.DeviceArray,
    weight: ff.DeviceArray,
    bias: ff.DeviceArray | None,
    result: ff.DeviceArray,
    rows: _Axis,
    cols: _Axis,
) -> None:
    """The arrays have their channels last, whatever their strides."""
    device, itemsize, channels = x.device, x.dtype.itemsize, weight.shape[2]
    groups, extents = x.shape[3] // channels, (len(x), rows.outputs, cols.outputs)
    filters, pixels = weight.shape[3] // groups, result.size // weight.shape[3]
    tiling = choose_tiling(device, itemsize, pixels, groups, channels, filters)
    packed, biased = 2 * channels <= tiling.depth, bias is not None
    # Each pixel and weight is read many times, so it pays to have them come as vectors.
    if x.strides[3] != itemsize and device.kind == "gpu" and not packed:
        x = transpose(x, (0, 1, 2, 3))
    if weight.strides[3] != itemsize:
        weight = weight.copy()
    weight = weight.reshape(-1, channels, groups, filters)
    others = (
        weight,
        weight if bias is None else bias.reshape(groups, filters),
        result.reshape(*extents, groups, filters, copy=False),
        cols.taps,
    )
    placing = rows.padding, cols.padding, rows.dilation, cols.dilation
    across = groups, -(-filters // tiling.filters)
    grouped, strides = x.reshape(*x.shape[:3], groups, channels), (rows.stride, cols.stride)
    folded = strides != (1, 1)
    can_fold = channels % tiling.depth == x.shape[1] % rows.stride == x.shape[2] % cols.stride == 0
    if copies_boxes(device, itemsize, channels) and not packed and (can_fold or not folded):
        box, counts = choose_box(extents, tiling.pixels)
        x = (
            x.reshape(len(x), -1, rows.stride, x.shape[2] // cols.stride, cols.stride * x.shape[3])
            if folded
            else grouped
        )
        convolve_boxes(x, *others, *placing, box, *tiling[1:], biased, folded, blocks=(*counts, *across))
    else:
        blocks = -(-pixels // tiling.pixels), *across
        convolve(grouped, *others, *strides, *placing, *tiling, biased, packed, blocks=blocks)
