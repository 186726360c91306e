"""What the host function of an op does before and after its kernels. Ops reach it as `ff.Operands`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import tensors
from .array import OPERATIONS, DeviceArray, element_dtype, identical, overlaps
from .device import Device
from .discovery import current_device
from .interop import Transfer, check_writable, device_of, held_dtype, on_host
from .spec import DTYPE_NAMES, Shape, spec_for


class Operands:
    """An op's arrays as device arrays on one device, and its results as the kind of array it was given.

        def rms_norm(x, weight=None, *, out=None):
            call = ff.Operands("rms_norm", x=x, weight=weight, out=out)
            x, weight = call.arrays                  # in the order given, without `out`; None stays None
            result = call.output(x.shape, x.dtype, in_place=True)
            rows = x.reshape(-1, x.shape[-1])
            kernel(rows, result.reshape(rows.shape), blocks=len(rows))
            return call.finish()

        def add_inplace(a, b):
            call = ff.Operands("add_inplace", a=a, b=b, updates="a")
            a, b = call.arrays
            ...
            return call.finish()                     # the caller's own `a`

    Each array may be a device array, a NumPy array or a PyTorch tensor. CUDA tensors are not copied. Results
    take the first of these kinds that an argument has: CUDA tensor, device array, CPU tensor, NumPy array.

    `updates` names the argument that the op writes. It keeps its strides. Another argument that overlaps it
    without being the very same elements is copied first, so it is read as it was before the op. An op that
    writes several gives a tuple of names, and returns outputs. Those arguments must not overlap one another.

    The op checks its inputs' shapes and dtypes itself. `ff.broadcast_to` gives a broadcast view.
    """

    __slots__ = ("_like", "_name", "_out", "_outputs", "_transfer", "_updated", "arrays", "device")

    def __init__(
        self, name: str, /, *, out: Any = None, updates: str | tuple[str, ...] = (), **given: Any
    ) -> None:
        self._name, self._out = name, out
        self._updated = given[updates] if isinstance(updates, str) else None
        # Each result, and where it goes; None if it is handed back as it is.
        self._outputs: list[tuple[DeviceArray, Any]] = []
        # The argument whose kind the results take, unless that is a device array.
        self._like: Any = None
        self._transfer: Transfer | None = None
        self.arrays: list[Any] = [*given.values()]
        device = None
        for value in self.arrays if out is None else (*self.arrays, out):
            if type(value) is DeviceArray and (device is None or device is value._spec.device):
                device = value._spec.device
            elif value is not None:
                device = self._borrow() or self._move(given, updates)
                break
        self.device: Device = device or current_device()
        if isinstance(updates, str):
            updated = self._updated
            if updated is None:
                raise TypeError(f"{name}: '{updates}' must be an array, not None")
            if type(updated) is not DeviceArray:
                updated = self.arrays[[*given].index(updates)]
            for array in self.arrays:
                if array is not updated and array is not None and overlaps(array, updated):
                    self._copy_what_overlaps(updated)
                    break
        elif updates:
            self._update_several(dict(zip(given, self.arrays, strict=True)), updates)

    def _update_several(self, arrays: dict[str, Any], updates: Sequence[str]) -> None:
        """Each is checked here, as a launch that refused one would come after others were written."""
        for name in updates:
            if arrays[name] is None:
                raise TypeError(f"{self._name}: '{name}' must be an array, not None")
            check_writable(name, arrays[name])
        for first, second in itertools.combinations(updates, 2):
            if overlaps(arrays[first], arrays[second]):
                raise ValueError(f"{self._name}: '{first}' and '{second}' must not share memory")
        for position, (name, array) in enumerate(arrays.items()):
            if name not in updates and array is not None and any(overlaps(array, arrays[u]) for u in updates):
                self.arrays[position] = array.copy()

    def _borrow(self) -> Device | None:
        """The quick way for CUDA tensors on one device. It leaves all else, and every error, to `_move`."""
        arrays, first = [], None
        for value in (*self.arrays, self._out):
            array = None if value is None else tensors.try_borrow(value)
            first = array if first is None else first
            if value is not None and (array is None or first is None or array.device is not first.device):
                return None
            arrays.append(array)
        assert first is not None
        first._buffer.before_use(first.device)
        self.arrays, self._like = arrays[:-1], first._buffer.owner
        return first.device

    def _move(self, given: dict[str, Any], updates: str | tuple[str, ...]) -> Device:
        present = {name: value for name, value in given.items() if value is not None}
        everything = present if self._out is None else {**present, "out": self._out}
        self._like = min(everything.values(), key=_precedence, default=None)
        if isinstance(self._like, DeviceArray):
            self._like = None
        written = [name for name in ((updates,) if isinstance(updates, str) else updates) if name in present]
        try:
            self._transfer = Transfer(present, written, device_of(everything))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self._name}: {error}") from None
        self.arrays = [self._transfer.arrays.get(name) for name in given]
        return self._transfer.device

    def _copy_what_overlaps(self, updated: DeviceArray) -> None:
        for position, array in enumerate(self.arrays):
            if array is not updated and array is not None and _clash(array, updated, in_place=True):
                self.arrays[position] = array.copy()

    def empty(self, shape: Shape, dtype: Any) -> DeviceArray:
        """Scratch memory on the op's device."""
        spec = spec_for(self.device, element_dtype(dtype), shape, None, 0)
        return DeviceArray(self.device.pool.take(spec.reach[1]), spec)

    def output(self, shape: Shape, dtype: Any, in_place: bool = False) -> DeviceArray:
        """Where the kernels write a result, all of it. It is contiguous, and overlaps no input.

        The first one is `out` if that was given, or stands in for it until `finish`. With `in_place`, it may
        also be the very same elements as an input.
        """
        out, like = None if self._outputs else self._out, self._like
        if out is None and like is not None and _precedence(like) == 0:
            out = tensors.empty_like(like, shape, element_dtype(dtype))
            array = tensors.borrow(out)
        elif out is None:
            array = self.empty(shape, dtype)
        else:
            array = self._for_out(out, shape, element_dtype(dtype), in_place)
        self._outputs.append((array, out))
        return array

    def _for_out(self, out: Any, shape: Shape, dtype: np.dtype[Any], in_place: bool) -> DeviceArray:
        found = out._spec.dtype if type(out) is DeviceArray else held_dtype("out", out)
        if found != dtype:
            wanted, held = DTYPE_NAMES[dtype], DTYPE_NAMES[found]
            raise TypeError(f"{self._name}: 'out' must hold {wanted}, not {held}")
        if out.shape != shape:
            raise ValueError(f"{self._name}: 'out' must have shape {shape}, not {tuple(out.shape)}")
        array = _resident(out)
        if array is None or not array._spec.contiguous:
            check_writable("out", on_host(out) if array is None else array)
            return self.empty(shape, dtype)
        for other in self.arrays:
            if other is not None and _clash(other, array, in_place):
                return self.empty(shape, dtype)
        return array

    def finish(self) -> Any:
        """The op's result: one output, a tuple of several, or with none the argument that it updates."""
        results = []
        for array, out in self._outputs:
            results.append(array if out is None and self._like is None else self._deliver(array, out))
        if self._transfer is not None:
            self._transfer.finish()
        return results[0] if len(results) == 1 else tuple(results) or self._updated

    def _deliver(self, array: DeviceArray, out: Any) -> Any:
        if out is None:
            return tensors.from_numpy(array.numpy()) if tensors.is_tensor(self._like) else array.numpy()
        if array is out or array._buffer.owner is out:
            return out
        if (resident := _resident(out)) is not None:
            OPERATIONS["assign"](resident, array)
        else:
            on_host(out)[...] = array.numpy()
            if tensors.is_tensor(out):
                tensors.mark_changed(out)
        return out


def _precedence(value: Any) -> int:
    if tensors.is_tensor(value):
        return 0 if value.is_cuda else 2
    return 1 if isinstance(value, DeviceArray) else 3


def _resident(value: Any) -> DeviceArray | None:
    """The array's own memory, if that is on a device."""
    if type(value) is DeviceArray:
        return value
    return tensors.borrow(value) if _precedence(value) == 0 else None


def _clash(read: DeviceArray, written: DeviceArray, in_place: bool) -> bool:
    return overlaps(read, written) and not (in_place and identical(read, written))
