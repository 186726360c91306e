"""Arrays as unsigned words on as few axes as can be.

Words keep every bit of a NaN, and let one kernel move all types. Each axis costs a thread a division.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fourfold import lang as ff
from fourfold.lang import Const, i32, u32

Shape = tuple[int, ...]
Spec = ff.views.Spec

MAX_AXES = 8
VECTOR_BYTES = 16
WORDS: dict[int, Any] = {1: ff.u8, 2: ff.u16, 4: ff.u32, 8: ff.u64}


class Halves(NamedTuple):
    """A 64-bit integer, on any device."""

    low: u32
    high: u32


class Axis(NamedTuple):
    """One axis of several arrays that are walked together."""

    extent: int
    # In bytes, for each array.
    strides: Shape


@ff.func
def position(RANK: Const[int]) -> Any:
    """This thread's place in a launch of `RANK` axes."""
    place: Any = ()
    for axis in ff.unroll(range(RANK)):
        place = (*place, ff.global_id(axis))
    return place


@ff.func
def moved(place: Any, AXIS: Const[int], to: i32) -> Any:
    return (*place[:AXIS], to, *place[AXIS + 1 :])


@functools.cache
def specialized(kernel: ff.Kernel, **constants: Any) -> ff.Kernel:
    return kernel.specialize(**constants)


def axes_of(shape: Shape, *specs: Spec) -> list[Axis]:
    return [
        Axis(extent, tuple(spec.strides[axis] * spec.dtype.itemsize for spec in specs))
        for axis, extent in enumerate(shape)
    ]


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The same elements in the same order. An axis of one element is dropped."""
    result: list[Axis] = []
    for extent, strides in axes:
        if extent > 1:
            continues = result and result[-1].strides == tuple(stride * extent for stride in strides)
            result.append(Axis(extent * (result.pop().extent if continues else 1), strides))
    return result


def alignment(axes: Sequence[Axis], specs: Sequence[Spec]) -> int:
    """The bytes, up to a vector's, that the rows can be cut into. 0 unless all arrays' rows are contiguous.

    `specs` has the arrays of the first strides.
    """
    count, size = len(specs), specs[0].dtype.itemsize
    if not axes or axes[-1].strides[:count] != (size,) * count:
        return 0
    steps = (stride for axis in axes[:-1] for stride in axis.strides[:count])
    return math.gcd(VECTOR_BYTES, axes[-1].extent * size, *(spec.offset * size for spec in specs), *steps)


def in_units(axes: Sequence[Axis], size: int, unit: int) -> list[Axis]:
    """The axes with `unit` bytes of a contiguous row as one element, in place of `size`."""
    extent, strides = axes[-1]
    wider = Axis(extent * size // unit, tuple(stride * unit // size for stride in strides))
    return [*axes[:-1], wider] if wider.extent > 1 else [*axes[:-1]]


def widest_word(spec: Spec) -> int:
    """Wider words are no faster, but an array of 8-byte elements may have too many halves to count."""
    return 8 if spec.dtype.itemsize == 8 and "u64" in spec.device.limits.wide_types else 4


def as_words(axes: Sequence[Axis], specs: Sequence[Spec]) -> tuple[list[Axis], int]:
    """At least one axis, and the bytes of a word. Narrow elements share a word where the layouts allow."""
    axes, size, word = merged(axes), specs[0].dtype.itemsize, widest_word(specs[0])
    if size > word:
        return merged([*axes, Axis(size // word, (word,) * len(specs))]), word
    if size < word <= alignment(axes, specs):
        axes, size = in_units(axes, size, word), word
    return axes or [Axis(1, (0,) * len(specs))], size


def view_of(spec: Spec, dtype: Any, axes: Sequence[Axis], which: int, shift: int = 0) -> Spec:
    shape, strides = [axis.extent for axis in axes], [axis.strides[which] for axis in axes]
    return ff.views.restride(spec, dtype, shape, strides, shift)


class Unit(NamedTuple):
    """What one access moves: a word, or a vector of them, for which an array has a last axis."""

    word: int
    lanes: int

    @staticmethod
    def of(spec: Spec, size: int) -> Unit:
        word = min(size, widest_word(spec))
        return Unit(word, size // word)

    @property
    def type(self) -> Any:
        return WORDS[self.word] if self.lanes == 1 else ff.vector(WORDS[self.word], self.lanes)

    def view(self, spec: Spec, axes: Sequence[Axis], which: int) -> Spec:
        lanes = [Axis(self.lanes, (self.word,) * (which + 1))] if self.lanes > 1 else []
        return view_of(spec, WORDS[self.word], [*axes, *lanes], which)


def slices(axes: Sequence[Axis]) -> tuple[list[Axis], list[Shape]]:
    """As many of the longest axes as a launch can have, and each array's shift for each launch."""
    axes, shifts = list(axes), [(0,) * len(axes[0].strides)]
    while len(axes) > MAX_AXES:
        extent, strides = axes.pop(min(range(len(axes) - 1), key=lambda axis: axes[axis].extent))
        shifts = [
            tuple(start + step * stride for start, stride in zip(shift, strides, strict=True))
            for shift in shifts
            for step in range(extent)
        ]
    return axes, shifts


def check_rank(op: str, axes: Sequence[Axis]) -> None:
    if len(axes) > MAX_AXES:
        raise ValueError(
            f"{op}: the arrays have {len(axes)} axes that can't be merged; the limit is {MAX_AXES}"
        )


def part(array: ff.DeviceArray, axis: int, start: int, stop: int) -> ff.DeviceArray:
    """A view of a stretch of one axis."""
    return ff.views.through(array, _part(ff.views.spec_of(array), axis, start, stop))


@functools.lru_cache(maxsize=4096)
def _part(spec: Spec, axis: int, start: int, stop: int) -> Spec:
    strides = [stride * spec.dtype.itemsize for stride in spec.strides]
    shape = with_extent(spec.shape, axis, stop - start)
    return ff.views.restride(spec, spec.dtype, shape, strides, start * strides[axis] if all(shape) else 0)


def with_extent(shape: Shape, axis: int, *extents: int) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])
