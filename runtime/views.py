"""Views of any geometry, for ops that plan theirs once and keep the plan. They reach this as `ff.views`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from .array import DeviceArray, element_dtype, overlaps
from .spec import Spec, spec_for

__all__ = ["Spec", "overlaps", "restride", "spec_of", "through"]

# All of an array but its memory. It hashes quickly, so it makes a good key for a plan.
spec_of: Callable[[DeviceArray], Spec] = operator.attrgetter("_spec")


def restride(spec: Spec, dtype: Any, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Spec:
    """Other elements in the stretch of memory that `spec` spans. `strides` and `shift` count bytes."""
    dtype, start = element_dtype(dtype), spec.offset * spec.dtype.itemsize + shift
    size = dtype.itemsize
    if any(step % size for step in (start, *strides)):
        raise ValueError(f"a view as {dtype} must start, and step, on multiples of {size} bytes")
    view = spec_for(spec.device, dtype, tuple(shape), tuple(step // size for step in strides), start // size)
    if view.size and not spec.reach[0] <= view.reach[0] + shift <= view.reach[1] + shift <= spec.reach[1]:
        raise ValueError(f"a view of shape {view.shape} reaches outside the array of shape {spec.shape}")
    return view


def through(array: DeviceArray, view: Spec) -> DeviceArray:
    """The array's memory, as `restride` described it for the array's spec."""
    return array if view is array._spec else DeviceArray(array._buffer, view)
