"""Sharing calls out among several devices."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from . import discovery, steps, tensors
from .array import DeviceArray, overlaps
from .device import Device
from .interop import asarray, check_writable, on_host
from .memory import Buffer

Strategy = Literal["round_robin", "data_parallel"] | int


class Replicas:
    """Copies of one array on a group's devices, which calls may read."""

    def __init__(self, copies: dict[Device, DeviceArray]) -> None:
        self.copies = copies


class DeviceGroup:
    """Devices of any backends that take turns at calls, or share each one. See docs/runtime.md.

    `strategy` is "round_robin", "data_parallel", or the index of the device that does everything.
    """

    __module__ = "fourfold"

    def __init__(
        self, devices: Iterable[Device | str] | None = None, strategy: Strategy = "round_robin"
    ) -> None:
        if isinstance(devices, str | Device):
            raise TypeError(f"a group takes a list of devices, such as [{str(devices)!r}]")
        self.devices = tuple(_fastest_kind() if devices is None else map(discovery.device, devices))
        if not self.devices or len(set(self.devices)) < len(self.devices):
            raise ValueError(f"a group needs one or more different devices, not {[*map(str, self.devices)]}")
        if type(strategy) is int and not 0 <= strategy < len(self.devices):
            raise IndexError(f"there is no device {strategy} in a group of {len(self.devices)}")
        if type(strategy) is not int and strategy not in ("round_robin", "data_parallel"):
            raise ValueError(
                f"a strategy is 'round_robin', 'data_parallel' or a device's index, not {strategy!r}"
            )
        self.strategy = strategy
        self._turns = itertools.cycle(self.devices)

    def __len__(self) -> int:
        return len(self.devices)

    def __getitem__(self, index: int) -> Device:
        return self.devices[index]

    def __repr__(self) -> str:
        return f"DeviceGroup({[*map(str, self.devices)]}, {self.strategy!r})"

    def with_strategy(self, strategy: Strategy) -> DeviceGroup:
        return DeviceGroup(self.devices, strategy)

    def replicate(self, array: Any) -> Replicas:
        """Copy an array, such as a weight, to every device once, rather than at each call."""
        return Replicas({device: asarray(array, device=device) for device in self.devices})

    def run(
        self, function: Callable[..., Any], /, *args: Any, split: Collection[int | str] = (0,), **named: Any
    ) -> Any:
        """Call `function` with its array arguments on the device whose turn it is, or on every device.

        With "data_parallel", each device gets some rows of the arguments whose positions or names are in
        `split`, and all of the others. The results are joined along their first axis.
        """
        steps.refuse_in_capture("move arrays among a group's devices")
        arguments: dict[int | str, Any] = dict([*enumerate(args), *named.items()])
        if self.strategy != "data_parallel":
            device = self.devices[self.strategy] if isinstance(self.strategy, int) else next(self._turns)
            parts = [_Part(device, arguments, ())]
        else:
            parts = list(self._shared_out(arguments, split))
        for part in parts:
            part.run(function)
        for part in parts:
            part.device.flush()
        like = next((value for value in arguments.values() if _is_array(value)), None)
        # A device array stays where it was made, unless it is part of a whole.
        stays = self.strategy != "data_parallel" and (like is None or isinstance(like, DeviceArray))
        result = parts[0].result if stays else _joined([part.result for part in parts], like)
        for part in parts:
            part.write_back()
        return result

    def _shared_out(self, arguments: dict[int | str, Any], split: Collection[int | str]) -> Iterator[_Part]:
        for key in split:
            if not (_is_array(arguments.get(key)) and arguments[key].ndim):
                raise TypeError(f"argument {key!r} is to be split, so it must be an array with an axis")
        lengths = {len(arguments[key]) for key in split}
        if len(lengths) != 1:
            raise ValueError(f"the arguments to split must have one length, not {sorted(lengths)}")
        length = lengths.pop()
        share = length // len(self)
        starts = [share * n for n in range(len(self))] if share else [0]
        for device, start, stop in zip(self.devices, starts, [*starts[1:], length], strict=False):
            rows = {key: arguments[key][start:stop] for key in split}
            yield _Part(device, arguments | rows, arguments.keys() - rows.keys())


def _fastest_kind() -> list[Device]:
    """The best backend's GPUs, as other backends list the same cards. With no GPU, every driver's CPU."""
    found = discovery.devices()
    if found[0].kind == "gpu":
        return [one for one in found if (one.kind, one.backend) == ("gpu", found[0].backend)]
    return found[:-1] or found


def _is_array(value: Any) -> bool:
    return isinstance(value, DeviceArray | np.ndarray) or tensors.is_tensor(value)


def _resident(value: Any) -> Any:
    """A device array or NumPy array over the same memory."""
    if isinstance(value, DeviceArray):
        return value
    return asarray(value) if tensors.is_tensor(value) and value.is_cuda else on_host(value)


class _Part:
    """One device's share of a call. `whole` names the arguments that other devices are given too."""

    def __init__(self, device: Device, given: dict[int | str, Any], whole: Collection[int | str]) -> None:
        self.device, self.given, self.result = device, given, None
        self.placed: dict[int | str, DeviceArray] = {}
        self._written: set[Buffer] = set()
        copies: dict[int, DeviceArray] = {}
        for key, value in given.items():
            if isinstance(value, Replicas):
                if device not in value.copies:
                    raise ValueError(f"argument {key!r} was replicated by a group without {device}")
                self.placed[key] = value.copies[device]
            elif _is_array(value):
                if id(value) not in copies:
                    copies[id(value)] = asarray(value, device=device)
                self.placed[key] = copies[id(value)]
        self._read_only = [k for k in self.placed if k in whole or isinstance(given[k], Replicas)]
        homes = {key: _resident(given[key]) for key in self.placed.keys() - self._read_only}
        self._moved = {
            key: home for key, home in homes.items() if getattr(home, "device", None) is not device
        }

    def run(self, function: Callable[..., Any]) -> None:
        arguments = self.given | self.placed
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        named = {key: value for key, value in arguments.items() if isinstance(key, str)}
        watching = steps.observing(self._note) if self._moved or self._read_only else contextlib.nullcontext()
        with self.device, watching:
            self.result = function(*args, **named)

    def _note(self, step: steps.Step, run: Callable[[], object]) -> None:
        for key, array in self.placed.items():
            if array._buffer in step.written and (key in self._read_only or key in self._moved):
                self._check_write(key, step.name)
                self._written.add(array._buffer)
        run()

    def _check_write(self, key: int | str, writer: str) -> None:
        if key in self._read_only:
            raise ValueError(
                f"{writer} writes argument {key!r}, of which each device has its own copy; split it"
            )
        home = self._moved[key]
        check_writable(str(key), home)
        for other, value in self.given.items():
            if _is_array(value) and value is not self.given[key] and _overlap(home, _resident(value)):
                raise ValueError(f"{writer} writes argument {key!r}, which overlaps {other!r}; pass a copy")

    def write_back(self) -> None:
        for key, home in self._moved.items():
            if self.placed[key]._buffer in self._written:
                home[...] = self.placed[key].numpy()
                if tensors.is_tensor(self.given[key]):
                    tensors.mark_changed(self.given[key])


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        return a.device is b.device and overlaps(a, b)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)


def _joined(results: Sequence[Any], like: Any) -> Any:
    """One result from each device's, as the kind of array that the call was given."""
    first = results[0]
    if isinstance(first, tuple):
        return tuple(_joined(each, like) for each in zip(*results, strict=True))
    if not isinstance(first, DeviceArray):
        if first is not None and len(results) > 1:
            raise TypeError(
                f"a data-parallel call must give device arrays to join, not {type(first).__name__}"
            )
        return first
    if len(results) > 1 and not first.ndim:
        raise ValueError("a data-parallel call must give arrays with an axis to join them along")
    host = first.numpy() if len(results) == 1 else np.concatenate([result.numpy() for result in results])
    if isinstance(like, DeviceArray):
        return asarray(host, device=like.device)
    return tensors.from_numpy(host).to(like.device) if tensors.is_tensor(like) else host
