"""Broadcasting, and seeing several arrays through as few axes as their strides allow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...dsl.limits import MAX_RANK
from ..spec import Shape, Spec, spec_for


@dataclass(frozen=True)
class Axis:
    """An axis that some arrays share, with the stride of each. That is 0 where one is broadcast."""

    extent: int
    strides: tuple[int, ...]


def common_shape(op: str, shapes: Mapping[str, Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"'{name}' {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(f"{op}: the shapes of {listed} don't broadcast together") from None


def axes_of(shape: Shape, specs: Sequence[Spec]) -> list[Axis]:
    def stride(spec: Spec, from_end: int) -> int:
        return spec.strides[from_end] if -from_end <= len(spec.shape) and spec.shape[from_end] > 1 else 0

    return [Axis(shape[k], tuple(stride(spec, k) for spec in specs)) for k in range(-len(shape), 0)]


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The same elements in the same order. Each axis that is left costs a thread a division."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].strides == tuple(stride * axis.extent for stride in axis.strides):
            result[-1] = Axis(result[-1].extent * axis.extent, axis.strides)
        elif axis.extent != 1:
            result.append(axis)
    return result


def check_rank(op: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise ValueError(
            f"{op}: these arrays have {rank} axes that can't be merged, and the limit is {MAX_RANK}"
        )


def varying(axes: Sequence[Axis], array: int) -> tuple[int, ...]:
    """The axes along which an array's elements differ."""
    return tuple(k for k, axis in enumerate(axes) if axis.strides[array])


def view_along(spec: Spec, axes: Sequence[Axis], array: int) -> Spec:
    """An array with only its varying axes, so that the compiler can tell what is broadcast."""
    own = [axes[k] for k in varying(axes, array)]
    shape, strides = tuple(axis.extent for axis in own), tuple(axis.strides[array] for axis in own)
    return spec if (shape, strides) == (spec.shape, spec.strides) else restrided(spec, shape, strides)


def restrided(spec: Spec, shape: Shape, strides: Shape | None, shift: int = 0) -> Spec:
    return spec_for(spec.device, spec.dtype, shape, strides, spec.offset + shift)
