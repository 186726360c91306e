"""Trying a kernel's candidates: each is compiled, checked and timed, on copies of the arguments."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from ..dsl.errors import CompileError
from . import steps
from .array import DeviceArray
from .checks import Grid, check_array, launch_grid
from .device import Device
from .errors import DeviceError
from .instance import Instance, Request
from .interop import Transfer, overlapping
from .kernel import Kernel
from .plan import find_sharing
from .settings import checking
from .spec import spec_for

_REPEATS, _MAX_LAUNCHES, _SECONDS_PER_REPEAT = 5, 64, 0.005
# Summing in another order moves a float by a few of its last bits; a fault moves it by far more.
_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 2**-9, "bfloat16": 2**-6}


@dataclass(frozen=True)
class Trial:
    """One candidate's outcome: the seconds that a launch takes, or why it can't be used."""

    constants: dict[str, Any]
    seconds: float | None
    problem: str = ""


@dataclass
class Candidate:
    constants: dict[str, Any]
    kernel: Kernel
    # `threads` or `blocks`, as a keyword argument.
    extents: dict[str, Any]
    # Set once it has compiled.
    instance: Instance | None = None
    grid: Grid = ()
    error: Exception | None = None


class Search:
    """`arguments` holds all of a call's by name, and `arrays` names those that are arrays."""

    def __init__(self, arguments: Mapping[str, Any], arrays: Sequence[str], tolerance: float | None) -> None:
        steps.refuse_in_capture("tune a kernel")
        self._arguments, self._tolerance = arguments, tolerance
        self._host_arrays = {name: arguments[name] for name in arrays}

    def run(
        self, name: str, candidates: list[Candidate], reference: Callable[..., Any] | None, progress: bool
    ) -> list[Trial]:
        """The first candidate is the default."""
        signature = candidates[0].kernel._instance(self._arguments).signature
        for argument in signature.arrays:
            check_array(name, argument, self._arguments[argument.name])
        # It is never finished, so nothing goes back to the host's arrays.
        transfer = Transfer(self._host_arrays, [each.name for each in signature.arrays if each.is_written])
        self._device: Device = transfer.device
        self._originals = transfer.arrays
        # A failure of earlier work must not be blamed on a candidate.
        self._device.synchronize()
        console = Console(stderr=True)
        is_shown = progress and (console.is_terminal or console.is_jupyter)
        with Progress(console=console, transient=True, disable=not is_shown) as bar:
            self._compile_all(candidates, bar, bar.add_task(f"Compiling {name}", total=len(candidates)))
            if reference is None and candidates[0].error:
                raise candidates[0].error
            self._make_copies([each.instance for each in candidates if each.instance])
            expected = self._expected(reference) if reference else self._result(candidates[0])
            return [self._try(each, expected) for each in bar.track(candidates, description=f"Timing {name}")]

    def _compile_all(self, candidates: list[Candidate], bar: Progress, task: Any) -> None:
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            for done in as_completed([pool.submit(self._compile, each) for each in candidates]):
                done.result()
                bar.advance(task)
        finally:
            pool.shutdown(cancel_futures=True)

    def _compile(self, candidate: Candidate) -> None:
        arrays, extents = list(self._originals.values()), candidate.extents
        try:
            instance = candidate.kernel._instance(self._arguments)
            grid = launch_grid(instance.signature, extents.get("threads"), extents.get("blocks"))
            if 0 in grid:
                raise ValueError("its launch is empty, so there is nothing to time")
            instance.plan(
                Request(self._device, arrays, find_sharing(arrays, instance.written), grid, checking())
            )
        except (CompileError, DeviceError, ValueError) as error:
            candidate.error = error
        else:
            candidate.instance, candidate.grid = instance, grid

    def _make_copies(self, instances: Sequence[Instance]) -> None:
        """Of what any candidate writes, with the same strides, alignment and overlaps."""
        uses = [argument for instance in instances for argument in instance.signature.arrays]
        self._written = [n for n in self._originals if any(u.name == n and u.is_written for u in uses)]
        read = {use.name for use in uses if "read" in use.access}
        buffers = [array._buffer for array in self._originals.values()]
        starts = {
            name: array._handle
            if type(array._handle) is int
            else (buffers.index(array._buffer) << 48) + array._spec.offset * array.dtype.itemsize
            for name, array in self._originals.items()
        }
        spans = {
            n: (starts[n] + a._spec.reach[0], starts[n] + a._spec.reach[1])
            for n, a in self._originals.items()
        }
        self._copies: dict[str, DeviceArray] = {}
        self._outputs: set[str] = set()
        for group in overlapping(spans):
            if set(group).isdisjoint(self._written):
                continue
            low = min(spans[name][0] for name in group) // 16 * 16
            buffer = self._device.pool.take(max(spans[name][1] for name in group) - low)
            for name in group:
                spec = self._originals[name]._spec
                offset = (starts[name] - low) // spec.dtype.itemsize
                self._copies[name] = DeviceArray(
                    buffer, spec_for(self._device, spec.dtype, spec.shape, spec.strides, offset)
                )
            self._outputs.update(group if read.isdisjoint(group) else ())

    def _reset(self) -> None:
        """Outputs start as rubbish: the caller's may hold the answer that a candidate fails to write."""
        for name, copy in self._copies.items():
            rubbish = np.nan if copy.dtype.name in _TOLERANCES else 0x5A
            copy[...] = rubbish if name in self._outputs else self._originals[name]

    def _launcher(self, candidate: Candidate) -> Callable[[], None]:
        signature, _ = candidate.kernel._describe()
        call = signature.bind_partial()
        call.arguments.update({**self._arguments, **self._originals, **self._copies})
        args, named = call.args, call.kwargs | candidate.extents
        return lambda: candidate.kernel(*args, **named)

    def _result(self, candidate: Candidate) -> list[NDArray[Any]]:
        self._reset()
        self._launcher(candidate)()
        self._device.synchronize()
        return [self._copies[name].numpy() for name in self._written]

    def _expected(self, reference: Callable[..., Any]) -> list[NDArray[Any]]:
        self._reset()
        hosts = {name: array.numpy() for name, array in (self._originals | self._copies).items()}
        returned = reference(*{**self._arguments, **hosts}.values())
        results = [np.asarray(each) for each in (returned if isinstance(returned, tuple) else (returned,))]
        wanted = [hosts[name].shape for name in self._written]
        if wanted and (returned is None or [each.shape for each in results] != wanted):
            arrays = ", ".join(f"'{name}' of shape {hosts[name].shape}" for name in self._written)
            raise ValueError(f"the reference must return what the kernel writes: {arrays}")
        return results

    def _try(self, candidate: Candidate, expected: Sequence[NDArray[Any]]) -> Trial:
        if candidate.error:
            return Trial(candidate.constants, None, f"skipped: {_first_line(candidate.error)}")
        try:
            found = self._result(candidate)
        except (TypeError, MemoryError):
            raise
        except Exception as error:
            # `ff.fail` may raise any class.
            return Trial(candidate.constants, None, f"failed: {_first_line(error)}")
        for name, result, wanted in zip(self._written, found, expected, strict=True):
            if count := _count_wrong(result, wanted, self._tolerance):
                return Trial(
                    candidate.constants, None, f"wrong: {count} of the {result.size} values of '{name}'"
                )
        return Trial(candidate.constants, self._time(self._launcher(candidate)))

    def _time(self, launch: Callable[[], None]) -> float:
        # A kernel that reads what it writes may be safe to run only once on the same data.
        can_repeat = self._outputs.issuperset(self._written)

        def repeat(count: int) -> None:
            for _ in range(count):
                launch()

        def mean_of(count: int) -> float:
            if not can_repeat:
                self._reset()
            return self._device.time(lambda: repeat(count)) / count

        fitting = 1 + int(_SECONDS_PER_REPEAT / max(mean_of(1), 1e-9))
        return statistics.median(
            mean_of(min(fitting, _MAX_LAUNCHES) if can_repeat else 1) for _ in range(_REPEATS)
        )


def _count_wrong(found: NDArray[Any], expected: NDArray[Any], tolerance: float | None) -> int:
    if found.dtype.name not in _TOLERANCES:
        return int(np.count_nonzero(found != expected))
    tolerance = _TOLERANCES[found.dtype.name] if tolerance is None else tolerance
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    # Terms cancel in some sums, so the typical value counts too. A few huge ones don't move the median.
    typical = float(np.median(sizes)) if sizes.size else 0.0
    return int(np.count_nonzero(~np.isclose(found, expected, tolerance, tolerance * typical, equal_nan=True)))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
