"""One kernel with its types and constants fixed, and how it is made to run on given arrays."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..codegen.manifest import EntryPoint, Signature
from ..dsl import ir
from ..dsl.collection import collector_paused
from ..dsl.errors import UnsupportedError
from ..dsl.frontend.values import constant_key
from . import steps
from .array import DeviceArray
from .checks import Grid, check_coverage, scalar_values
from .device import Device
from .errors import DeviceError
from .plan import Plan, Sharing, find_sharing, layout_of, shader_plan
from .scalars import snapshot
from .settings import checking
from .spec import spec_for

if TYPE_CHECKING:
    from ..dsl.frontend.builder import Watch

MAX_PLANS = 512
# The most elements that a GPU's thread takes. A grid that this divides leaves no thread short.
_WHOLE_RUN = 16
_PASSES = {"none": 0, "read": 1, "write": 1, "read_write": 2}


@dataclass(frozen=True)
class Request:
    """A launch to plan. `checked` asks for every access to be checked."""

    device: Device
    arrays: Sequence[DeviceArray]
    sharing: Sharing
    grid: Grid
    checked: bool


class Instance:
    """Compiles its IR for the layouts that it meets."""

    def __init__(
        self, signature: Signature, kernel: ir.Kernel | None, watches: tuple[Watch, ...] = ()
    ) -> None:
        self.signature, self._kernel, self.watches = signature, kernel, watches
        self.written = [argument.is_written for argument in signature.arrays]
        self._shaders: dict[Hashable, dict[int, tuple[str, EntryPoint]]] = {}
        self._plans: dict[Hashable, Plan] = {}

    @property
    def kernel(self) -> ir.Kernel:
        assert self._kernel is not None
        return self._kernel

    def is_current(self) -> bool:
        """Whether the names that the kernel reads from outside still hold what it was compiled with."""
        return all(
            read() is value or constant_key(read()) == constant_key(value) for read, value in self.watches
        )

    def launch(
        self, device: Device, arrays: Sequence[DeviceArray], scalars: Sequence[Any], grid: Grid
    ) -> Plan | None:
        """Returns the plan, if it suits any arrays that have these specs and share memory as these do."""
        reusable = all(array.size for array in arrays)
        # No driver can bind nothing.
        arrays = [array if array.size else DeviceArray(device.pool.take(16), array._spec) for array in arrays]
        checked = checking()
        request = Request(device, arrays, find_sharing(arrays, self.written), grid, checked)
        key = device, grid, checked, request.sharing, *(array._spec for array in arrays)
        if (plan := self._plans.get(key)) is None:
            check_coverage(self.signature, grid, [array.shape for array in arrays])
            # A plan outlives any capture, and so must what it allocates.
            with steps.recording(None):
                plan = self.plan(request)
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        if steps.observers:
            self._submit(device, plan, arrays, scalars)
            return None
        plan(arrays, scalars)
        return plan if reusable else None

    def _submit(
        self, device: Device, plan: Plan, arrays: Sequence[DeviceArray], scalars: Sequence[Any]
    ) -> None:
        """Run a plan where captures and profiles see it."""
        if hasattr(plan, "is_staged"):
            plan(arrays, scalars)
            return
        signature = self.signature
        scalar_values(signature.name, signature.scalars, scalars)
        held = [DeviceArray(steps.lasting(array._buffer), array._spec) for array in arrays]
        traffic = sum(
            min(array.nbytes, array._spec.reach[1] - array._spec.reach[0]) * _PASSES[argument.access]
            for array, argument in zip(arrays, signature.arrays, strict=True)
        )
        buffers = [array._buffer for array in held]
        written = list(itertools.compress(buffers, self.written))
        arguments = held, list(snapshot(scalars))
        steps.submit(steps.Step(signature.name, device, plan, arguments, buffers, written, traffic, True))

    def plan(self, request: Request) -> Plan:
        if request.device.target is None:
            from .interpreter.device import Interpreter

            assert isinstance(request.device, Interpreter)
            plan = request.device.plan(self.kernel, self.signature, request.grid, request.checked)
            vars(plan)["pack"] = functools.partial(scalar_values, self.signature.name, self.signature.scalars)
            return plan
        return self.plan_shader(request, *self._shader(request))

    def _shader(self, request: Request) -> tuple[str, EntryPoint]:
        with collector_paused():
            from ..codegen.compiler import compile_variant

        device, target, sharing = request.device, request.device.target, request.sharing
        assert target is not None
        layouts = tuple(
            layout_of(array._spec, group, target.offset_pointers, self.kernel.cooperative)
            for array, group in zip(request.arrays, sharing.groups, strict=True)
        )
        facts = target, layouts, sharing.same_as, request.checked
        by_multiple = self._shaders.setdefault(facts, {})
        multiple = 1 if target.cpu or request.grid[-1] % _WHOLE_RUN else _WHOLE_RUN
        if multiple not in by_multiple:
            try:
                source, entry = compile_variant(self.kernel, *facts, multiple)
            except UnsupportedError as error:
                raise UnsupportedOnDevice(f"on {device}, {error.message}", error.span, error.hint) from None
            # With one element a thread, the same shader suits any grid.
            for each in (1, _WHOLE_RUN) if entry.dispatch.lanes == 1 else (multiple,):
                by_multiple[each] = source, entry
        return by_multiple[multiple]

    def plan_shader(
        self, request: Request, source: str, entry: EntryPoint, stage: Sequence[int] = ()
    ) -> Plan:
        """`stage` lists the arrays that go through a contiguous copy, as do all that share a binding."""
        names = [argument.name for argument in self.signature.arrays]
        bindings = [[names.index(name) for name in binding.arrays] for binding in entry.bindings]
        groups = request.sharing.groups
        staged = [
            members
            for members in bindings
            if any(i in stage for i in members) or (len(members) > 1 and not groups[members[0]])
        ]
        specs = [array._spec for array in request.arrays]
        sizes = []
        for members in staged:
            sizes.append(0)
            for i in members:
                specs[i] = spec_for(
                    request.device, specs[i].dtype, specs[i].shape, None, sizes[-1] // specs[i].dtype.itemsize
                )
                sizes[-1] += math.ceil(max(1, request.arrays[i].nbytes) / 16) * 16
        plan = shader_plan(request.device, source, entry, self.signature, specs, request.grid)
        device, written = request.device, self.written

        def run_staged(arrays: Sequence[DeviceArray], scalars: Sequence[Any]) -> None:
            copies = list(arrays)
            for members, size in zip(staged, sizes, strict=True):
                buffer = device.pool.take(size)
                for i in members:
                    copies[i] = DeviceArray(buffer, specs[i])
                    copies[i][...] = arrays[i]
            if steps.observers:
                self._submit(device, plan, copies, scalars)
            else:
                plan(copies, scalars)
            for original, copy, is_written in zip(arrays, copies, written, strict=True):
                if is_written and copy is not original:
                    original[...] = copy

        vars(run_staged)["is_staged"] = True
        return run_staged if staged else plan


class UnsupportedOnDevice(UnsupportedError, DeviceError):
    """A kernel needs more than this device has. It is as much the one's error as the other's."""
