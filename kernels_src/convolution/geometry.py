"""A convolution's arguments, checked and seen one way: channels last, and at least two axes of pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fourfold import lang as ff

from ..arguments import FLOATS, check_array, check_dtype, integer, pair

# With this, no position overflows an i32.
_MAX_STEP = 65535


class Axis(NamedTuple):
    """Tap t of output i reads input `i * stride + t * dilation - padding`."""

    taps: int
    stride: int
    padding: int
    dilation: int
    outputs: int


class Layout(NamedTuple):
    """How a caller holds pixels. Weights are (filters, channels, *taps) or (*taps, channels, filters)."""

    rank: int
    channels_first: bool

    def pixels(self, array: ff.DeviceArray) -> ff.DeviceArray:
        """A view as (batch, rows, columns, channels). A sequence is one row."""
        return self._view(array, (0, 2, 3, 1))

    def taps(self, weight: ff.DeviceArray) -> ff.DeviceArray:
        """A view as (rows, columns, channels, filters)."""
        return self._view(weight, (2, 3, 1, 0))

    def shape(self, batch: int, extents: Sequence[int], channels: int) -> tuple[int, ...]:
        own = extents[-self.rank :]
        return (batch, channels, *own) if self.channels_first else (batch, *own, channels)

    def _view(self, array: ff.DeviceArray, order: tuple[int, ...]) -> ff.DeviceArray:
        if not self.channels_first:
            return array
        return (array[:, :, None] if self.rank == 1 else array).transpose(order)


NCL, NCHW, NHWC, NDHWC = Layout(1, True), Layout(2, True), Layout(2, False), Layout(3, False)


def check_operands(op: str, layout: Layout, x: Any, weight: Any, name: str = "weight") -> None:
    check_dtype(op, "x", x, FLOATS)
    check_dtype(op, name, weight, (x.dtype,))
    for label, array, extents in ("x", x, x.shape[1:]), (name, weight, weight.shape):
        if array.ndim != layout.rank + 2:
            raise ValueError(f"{op}: '{label}' must have {layout.rank + 2} axes, not shape {array.shape}")
        if 0 in extents:
            raise ValueError(f"{op}: only the batch may be empty, but '{label}' has shape {array.shape}")


def check_channels(op: str, x: ff.DeviceArray, channels: int, groups: int = 1) -> None:
    if x.shape[-1] != channels * groups:
        each = f" ({channels} of 'weight' in each of {groups} groups)" if groups > 1 else ", as 'weight' does"
        raise ValueError(f"{op}: 'x' must have {channels * groups} channels{each}, not {x.shape[-1]}")


class Convolution(NamedTuple):
    """Views with channels last."""

    x: ff.DeviceArray
    weight: ff.DeviceArray
    axes: tuple[Axis, ...]
    # The result's, in the caller's layout.
    shape: tuple[int, ...]


def convolution(
    op: str, layout: Layout, arrays: Sequence[Any], options: Sequence[Any], groups: int
) -> Convolution:
    """`arrays` are x, weight and bias; `options` are stride, padding and dilation."""
    x, weight, bias = arrays
    check_operands(op, layout, x, weight)
    x, weight = layout.pixels(x), layout.taps(weight)
    groups, (channels, filters) = integer(op, "groups", groups, 1), weight.shape[-2:]
    check_channels(op, x, channels, groups)
    if filters % groups:
        raise ValueError(f"{op}: 'groups' ({groups}) must divide the {filters} filters of 'weight'")
    if bias is not None:
        check_array(op, "bias", bias, x.dtype, (filters,))
    each = zip(x.shape[1:-1], weight.shape[:-2], *_by_axis(op, layout, *options), strict=True)
    axes = tuple(_axis(op, *values) for values in each)
    return Convolution(x, weight, axes, layout.shape(len(x), [axis.outputs for axis in axes], filters))


def transposition(op: str, layout: Layout, arrays: Sequence[Any], options: Sequence[Any]) -> Convolution:
    """The weight and the axes are those of the convolution that goes from the result to `x`."""
    x, weight, bias = arrays
    check_operands(op, layout, x, weight)
    x, weight = layout.pixels(x), layout.taps(weight) if layout.channels_first else weight.mT
    filters, channels = weight.shape[2:]
    check_channels(op, x, channels)
    if bias is not None:
        check_array(op, "bias", bias, x.dtype, (filters,))
    axes, extents = [], []
    for length, taps, *given in zip(
        x.shape[1:3], weight.shape[:2], *_by_axis(op, layout, *options), strict=True
    ):
        stride, dilation = _steps(op, given[0], given[2])
        before, after = _sides(op, given[1])
        if (whole := (length - 1) * stride + dilation * (taps - 1) + 1) <= before + after:
            raise ValueError(f"{op}: 'padding' takes {before + after} pixels from a result of {whole}")
        axes.append(Axis(taps, stride, before, dilation, length))
        extents.append(whole - before - after)
    return Convolution(x, weight, tuple(axes), layout.shape(len(x), extents, filters))


def _by_axis(op: str, layout: Layout, stride: Any, padding: Any, dilation: Any) -> Iterator[Sequence[Any]]:
    for name, value, plain in ("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1):
        if layout.rank == 2:
            yield pair(op, name, value)
        elif not isinstance(value, tuple | list) or (layout.rank, name, len(value)) == (1, "padding", 2):
            yield (plain, value) if layout.rank == 1 else (value,) * 3
        elif len(value) == layout.rank:
            yield (plain, *value) if layout.rank == 1 else value
        else:
            raise ValueError(f"{op}: '{name}' must be one value, or one for each axis of pixels, not {value}")


def _steps(op: str, stride: Any, dilation: Any) -> tuple[int, int]:
    return integer(op, "stride", stride, 1, _MAX_STEP), integer(op, "dilation", dilation, 1, _MAX_STEP)


def _sides(op: str, padding: Any) -> tuple[int, int]:
    before, after = pair(op, "padding", padding)
    return integer(op, "padding", before, 0, _MAX_STEP), integer(op, "padding", after, 0, _MAX_STEP)


def _axis(op: str, length: int, taps: int, stride: Any, padding: Any, dilation: Any) -> Axis:
    stride, dilation = _steps(op, stride, dilation)
    reach = dilation * (taps - 1) + 1
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"{op}: 'padding' must be 'same', 'valid' or numbers, not {padding!r}")
        total = max(0, (length - 1) // stride * stride + reach - length) if padding == "same" else 0
        padding = total // 2, -(-total // 2)
    before, after = _sides(op, padding)
    if reach > (padded := before + length + after):
        raise ValueError(f"{op}: 'weight' reaches over {reach} pixels, but 'x' has {padded} with its padding")
    return Axis(taps, stride, before, dilation, (padded - reach) // stride + 1)


class Phase(NamedTuple):
    """Every stride-th input, and the taps that read them. Among those, the convolution has a stride of 1."""

    inputs: slice
    taps: slice
    axis: Axis


def phases(axis: Axis) -> list[Phase]:
    """Those that any tap reads. There are fewer than `stride` if some inputs are never read."""
    common = math.gcd(axis.stride, axis.dilation)
    period, found = axis.stride // common, []
    for tap in range(min(period, axis.taps)):
        shift, first = divmod(tap * axis.dilation - axis.padding, axis.stride)
        within = Axis(len(range(tap, axis.taps, period)), 1, -shift, axis.dilation // common, axis.outputs)
        found.append(Phase(slice(first, None, axis.stride), slice(tap, None, period), within))
    return found
