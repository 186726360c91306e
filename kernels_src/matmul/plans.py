"""How a product is launched. All that shapes and strides decide is worked out once, and kept."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

from fourfold import lang as ff

from . import kernels
from .tilings import Problem, choose, count

Shape = tuple[int, ...]
_VECTOR_BYTES = 16
# An array has 8 axes at most: these, a matrix's, and one for partial sums.
_MAX_BATCH_AXES = 5
# A padded copy pays if each element is used this often, in a product of this many multiply-adds.
_REUSE_TO_PAD, _WORK_TO_PAD = 256, 2**26


class Form(NamedTuple):
    """What an op computes. `flips` says of each operand whether it is given transposed."""

    flips: tuple[bool, bool] = (False, False)
    bias: bool = False
    activation: str = "none"
    residual: bool = False
    semiring: str = ""
    # Whether the residual is a gradient, to be taken back through the activation.
    gradient: bool = False


@functools.cache
def specialized(kernel: ff.Kernel, **constants: Any) -> ff.Kernel:
    return kernel.specialize(**constants)


class Operand:
    """An operand's shape and strides (in elements), and the steps that lead there from the array given."""

    def __init__(self, shape: Shape, strides: Shape, itemsize: int, is_flipped: bool) -> None:
        self.shape, self.strides = shape, tuple(stride // itemsize for stride in strides)
        self.itemsize, self.is_flipped = itemsize, is_flipped
        self.steps: list[Callable[[ff.DeviceArray], ff.DeviceArray]] = []

    @property
    def matrix(self) -> Shape:
        return self.shape[:-3:-1] if self.is_flipped else self.shape[-2:]

    @property
    def is_aligned(self) -> bool:
        *outer, inner = self.strides
        sizes = self.shape[-1], *(s for s, extent in zip(outer, self.shape, strict=False) if extent > 1)
        return inner == 1 and all(size > 0 and size * self.itemsize % _VECTOR_BYTES == 0 for size in sizes)

    def reshape(self, shape: Shape, strides: Shape) -> None:
        if shape != self.shape:
            self.steps.append(methodcaller("reshape", shape))
        self.shape, self.strides = shape, strides

    def batch_strides(self, axes: int) -> Shape:
        """Its strides on the result's batch axes, with 0 where it is broadcast."""
        own = (s if extent > 1 else 0 for extent, s in zip(self.shape[:-2], self.strides, strict=False))
        return (0,) * (axes + 2 - len(self.shape)) + tuple(own)

    def drop_repeats(self) -> None:
        """Undo a broadcast that the caller made, as the copy engine takes no stride of 0."""
        kept = [n if stride else 1 for n, stride in zip(self.shape[:-2], self.strides, strict=False)]
        if (shape := (*kept, *self.shape[-2:])) != self.shape:
            self.steps.append(itemgetter(tuple(map(slice, kept))))
            self.shape = shape

    def orient(self) -> None:
        """See a transposed view as what it is a view of."""
        (*batch, rows, cols), (*outer, down, across) = self.shape, self.strides
        if down == 1 and rows > 1 and (across != 1 or cols == 1):
            axes = len(batch)
            self.steps.append(methodcaller("transpose", (*range(axes), axes + 1, axes)))
            self.shape, self.strides = (*batch, cols, rows), (*outer, across, down)
            self.is_flipped = not self.is_flipped

    def align(self, device: Any, reuse: int) -> None:
        """Go through a copy whose rows are whole vectors, if that pays."""
        in_vector = _VECTOR_BYTES // self.itemsize
        shape = *self.shape[:-1], count(self.shape[-1], in_vector) * in_vector
        fits = math.prod(shape) * self.itemsize <= min(device.limits.max_buffer_bytes, 2**31)
        if fits and not self.is_aligned and _pays_to_pad(device, math.prod(self.shape), reuse):
            self.steps.append(functools.partial(_padded, shape))
            self.shape, self.strides = shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def _pays_to_pad(device: Any, size: int, reuse: int) -> bool:
    return device.kind == "gpu" and reuse >= _REUSE_TO_PAD and size * reuse >= _WORK_TO_PAD


def _padded(shape: Shape, array: ff.DeviceArray) -> ff.DeviceArray:
    padded = ff.empty(shape, array.dtype, array.device)
    specialized(kernels.pad_rows, AXES=len(shape))(array, padded, threads=shape)
    return padded


def _batch_of(op: str, a: Shape, b: Shape) -> Shape:
    axes = max(len(a), len(b)) - 2
    pairs = list(zip(*((1,) * (axes + 2 - len(shape)) + shape[:-2] for shape in (a, b)), strict=True))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(f"{op}: the batches {a[:-2]} of 'a' and {b[:-2]} of 'b' can't be broadcast together")
    return tuple(y if x == 1 else x for x, y in pairs)


def _merge_batches(batch: Shape, a: Operand, b: Operand) -> Shape:
    """Give both operands the same, fewest, batch axes, and return the result's."""
    a.drop_repeats()
    b.drop_repeats()
    axes: list[Shape] = []
    for extent, *strides in zip(batch, a.batch_strides(len(batch)), b.batch_strides(len(batch)), strict=True):
        if extent > 1:
            merges = axes and axes[-1][1:] == tuple(stride * extent for stride in strides)
            axes.append((extent * (axes.pop()[0] if merges else 1), *strides))
    if len(axes) > _MAX_BATCH_AXES:
        for each in a, b:
            rows, cols = each.shape[-2:]
            each.steps.append(functools.partial(ff.broadcast_to, shape=(*batch, rows, cols)))
            each.steps.append(ff.DeviceArray.copy)
            each.reshape((math.prod(batch), rows, cols), (rows * cols, cols, 1))
        return (math.prod(batch),)
    rows, down = a.shape[-2], a.strides[-2]
    # Matrices that follow one another, and meet the same `b`, are one tall matrix.
    if (
        axes
        and not a.is_flipped
        and axes[-1][1]
        and not axes[-1][2]
        and (rows == 1 or axes[-1][1] == rows * down)
    ):
        extent, stride, _ = axes.pop()
        rows, down = rows * extent, stride // rows
    for side, each, last in (1, a, (rows, down)), (2, b, (b.shape[-2], b.strides[-2])):
        extents = (axis[0] if axis[side] else 1 for axis in axes)
        strides_kept = (axis[side] for axis in axes)
        each.reshape((*extents, last[0], each.shape[-1]), (*strides_kept, last[1], each.strides[-1]))
    return tuple(axis[0] for axis in axes)


@dataclass(frozen=True, slots=True)
class Plan:
    # The result's shape, as the caller and as the kernels see it.
    shape: Shape
    matrices: Shape = ()
    a_steps: tuple[Callable[[ff.DeviceArray], ff.DeviceArray], ...] = ()
    b_steps: tuple[Callable[[ff.DeviceArray], ff.DeviceArray], ...] = ()
    # None if the result is empty.
    kernel: ff.Kernel | None = None
    blocks: int = 0
    # If the depth is split: the kernel that adds the parts up, its blocks, and the parts' shape and type.
    summing: tuple[ff.Kernel, int, Shape, Any] | None = None

    def launch(self, call: Any, a: Any, b: Any, bias: Any, residual: Any, out: ff.DeviceArray) -> None:
        if self.kernel is None:
            return
        for step in self.a_steps:
            a = step(a)
        for step in self.b_steps:
            b = step(b)
        if self.matrices != self.shape:
            out = out.reshape(self.matrices)
            residual = None if residual is None else residual.reshape(self.matrices)
        if self.summing is not None:
            add_up, blocks, shape, dtype = self.summing
            parts = call.empty(shape, dtype)
            self.kernel(a, b, parts, blocks=self.blocks)
            add_up(
                parts,
                given_or_unread(call, bias, out),
                given_or_unread(call, residual, out),
                out,
                blocks=blocks,
            )
        elif bias is None:
            self.kernel(a, b, out, blocks=self.blocks)
        elif residual is None:
            self.kernel(a, b, bias, out, blocks=self.blocks)
        else:
            self.kernel(a, b, bias, residual, out, blocks=self.blocks)


def given_or_unread(call: Any, array: Any, like: ff.DeviceArray) -> Any:
    """A stand-in has a buffer of its own, which keeps a launch on its quickest path."""
    return call.empty((1,), like.dtype) if array is None else array


@functools.lru_cache(maxsize=1024)
def plan_product(
    op: str,
    form: Form,
    device: Any,
    itemsize: int,
    a_layout: tuple[Shape, Shape],
    b_layout: tuple[Shape, Shape],
) -> Plan:
    """Each layout is a shape and its strides. A vector is a row of `a`, or a column of `b`."""
    a, b = Operand(*a_layout, itemsize, form.flips[0]), Operand(*b_layout, itemsize, form.flips[1])
    for each in a, b:
        if len(each.shape) == 1:
            each.reshape((1, *each.shape), (0, *each.strides))
            each.is_flipped = each is b
    (rows, depth), (b_depth, cols) = a.matrix, b.matrix
    if depth != b_depth:
        shapes = f"{a_layout[0]} and {b_layout[0]}"
        raise ValueError(f"{op}: shapes {shapes} don't match: the axis to sum over has {depth} and {b_depth}")
    batch = _batch_of(op, a.shape, b.shape)
    shape = batch + (rows,) * (len(a_layout[0]) > 1) + (cols,) * (len(b_layout[0]) > 1)
    if 0 in shape:
        return Plan(shape)
    if depth:
        batch = _merge_batches(batch, a, b)
    else:
        a.is_flipped = b.is_flipped = False
        a.reshape((math.prod(batch) * rows, 0), (0, 1))
        b.reshape((0, cols), (cols, 1))
        batch = ()
    return _with_kernels(form, device, a, b, shape, (*batch, a.matrix[0], cols))


def _with_kernels(form: Form, device: Any, a: Operand, b: Operand, shape: Shape, matrices: Shape) -> Plan:
    *batch, rows, cols = matrices
    depth, is_plain = a.matrix[1], not form.semiring
    for each, reuse in (a, cols), (b, rows):
        each.orient()
        if is_plain:
            each.align(device, reuse)
    is_aligned = a.is_aligned and b.is_aligned
    can_split = is_plain and not form.gradient
    problem = Problem(math.prod(batch), rows, cols, depth, a.itemsize, is_plain, is_aligned, can_split)
    tiling, splits = choose(device, problem)
    blocks = splits * problem.matrices * count(rows, tiling.rows) * count(cols, tiling.cols)
    common = {**tiling.constants, "FLIPS": (a.is_flipped, b.is_flipped), "BATCH_AXES": len(batch)}
    summing = None
    if splits > 1:
        kernel = specialized(kernels.partial_products, **common)
        threads = min(kernels.SUM_WIDTH, tiling.threads)
        ending = {"BIAS": form.bias, "ACTIVATION": form.activation, "RESIDUAL": form.residual}
        summing = (
            specialized(kernels.sum_of_parts, THREADS=threads, BATCH_AXES=len(batch), **ending),
            problem.matrices * rows * count(cols, kernels.SUM_WIDTH),
            (splits, *matrices),
            ff.f64 if a.itemsize == 8 else ff.f32,
        )
    elif form.gradient:
        kernel = specialized(kernels.activation_gradient, **common, ACTIVATION=form.activation)
    elif form.residual:
        kernel = specialized(kernels.residual_product, **common)
    elif form.bias:
        kernel = specialized(kernels.biased_product, **common, ACTIVATION=form.activation)
    else:
        kernel = specialized(kernels.product, **common, SEMIRING=form.semiring)
    return Plan(shape, matrices, tuple(a.steps), tuple(b.steps), kernel, blocks, summing)
