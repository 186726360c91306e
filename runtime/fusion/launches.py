"""The launch of a kernel whose threads each take one element of some broadcast arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..array import DeviceArray
from ..kernel import Kernel
from ..spec import Shape, Spec
from . import axes as geometry
from .op import Run

AxesOfEach = tuple[tuple[int, ...], ...]


class Arrangement(NamedTuple):
    """The arguments and then the results, seen through as few axes as they can share, in memory's order."""

    views: list[Spec]
    # The axes that each argument varies along.
    axes_of_each: AxesOfEach
    extents: Shape


def arrange(op: str, shape: Shape, arguments: Sequence[Spec], results: Sequence[Spec]) -> Arrangement:
    every = [*arguments, *results]
    in_memory_order = sorted(geometry.axes_of(shape, every), key=lambda axis: -abs(axis.strides[-1]))
    single = geometry.Axis(1, (0,) * len(arguments) + (1,) * len(results))
    axes = geometry.merged(in_memory_order) or [single]
    geometry.check_rank(op, len(axes))
    return Arrangement(
        [geometry.view_along(spec, axes, k) for k, spec in enumerate(every)],
        tuple(geometry.varying(axes, k) for k in range(len(arguments))),
        tuple(axis.extent for axis in axes),
    )


class Launch:
    """Writes out a `Run`, as loops over the arguments would cost more than all the rest of a call."""

    def __init__(self) -> None:
        self._arguments: list[str] = []
        self._held: list[Any] = []

    def _hold(self, value: Any) -> str:
        self._held.append(value)
        return f"held{len(self._held) - 1}"

    def value(self, position: int, convert: Callable[[Any], Any] | None = None) -> None:
        """Pass an argument of the call, or what a function makes of it."""
        given = f"values[{position}]"
        self._arguments.append(given if convert is None else f"{self._hold(convert)}({given})")

    def array(self, position: int, spec: Spec, view: Spec, is_result: bool = False) -> None:
        """Pass an array that has `spec` as `view`."""
        given = f"{'results' if is_result else 'values'}[{position}]"
        self._arguments.append(given if view is spec else f"DeviceArray({given}._buffer, {self._hold(view)})")

    def of(self, kernel: Kernel, extents: Shape) -> Run:
        make = _run_maker(tuple(self._arguments), len(self._held))
        return make(kernel._call, extents if len(extents) > 1 else extents[0], *self._held)


@functools.lru_cache(maxsize=256)
def _run_maker(arguments: tuple[str, ...], held: int) -> Callable[..., Run]:
    names = "".join(f", held{k}" for k in range(held))
    call = f"launch({', '.join(arguments)}, threads=threads)"
    text = f"lambda launch, threads{names}: lambda values, results: {call}"
    make: Callable[..., Run] = eval(compile(text, "<fourfold run>", "eval"), {"DeviceArray": DeviceArray})
    return make
