"""What the fused ops share: taking any kind of array, keeping plans, and giving results back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ...dsl.definitions import Parameter
from ...dsl.frontend.values import constant_key
from ...dsl.types import TYPE_OF_DTYPE, Type
from .. import tensors
from ..array import OPERATIONS, DeviceArray, identical, overlaps
from ..device import Device
from ..instance import MAX_PLANS
from ..interop import check_writable, dtype_of, on_host
from ..operands import Operands
from ..spec import Shape, Spec, spec_for
from .binding import Argument, are_current, classify, is_array

if TYPE_CHECKING:
    from ...dsl.frontend.builder import Watch

_Value = TypeVar("_Value")
# Queues the kernels, given every argument and where each result goes.
Run = Callable[[Sequence[Any], Sequence[DeviceArray]], None]


@dataclass(frozen=True)
class Plan:
    """A call with all decided but its buffers and scalars. `prepare` takes the specs of what it writes."""

    results: tuple[Spec, ...]
    prepare: Callable[[Sequence[Spec]], Run]
    watches: tuple[Watch, ...]
    # Whether one result is returned by itself, not in a tuple.
    is_single: bool
    # Whether a result may take the place of an argument.
    in_place: bool = False


@dataclass(frozen=True)
class Request:
    """A call to plan. `specs` has one for each argument that is broadcast."""

    device: Device
    arguments: tuple[Argument, ...]
    specs: dict[str, Spec]
    options: Any
    # The shape of each `out` that was given.
    out_shapes: tuple[Shape, ...]


def allocate(spec: Spec) -> DeviceArray:
    return DeviceArray(spec.device.pool.take(spec.reach[1]), spec)


def dense(device: Device, element: Type, shape: Shape) -> Spec:
    return spec_for(device, element.dtype, shape, None, 0)


def viewed(array: DeviceArray, spec: Spec) -> DeviceArray:
    return array if array._spec is spec else DeviceArray(array._buffer, spec)


def kernel_inputs(
    arguments: Sequence[Argument], views: Sequence[Spec]
) -> Callable[[Sequence[Any]], list[Any]]:
    """From a call's arguments to those that `Inputs` declared, given the views of the broadcast arrays."""
    each_view = iter(views)
    passed = [
        (position, next(each_view) if each.kind == "each" else None)
        for position, each in enumerate(arguments)
        if each.kind != "const"
    ]
    return lambda values: [
        values[k] if spec is None or values[k]._spec is spec else DeviceArray(values[k]._buffer, spec)
        for k, spec in passed
    ]


class Dispatcher:
    """Runs an op's calls. It makes one plan for each set of specs, scalar types, constants and options."""

    def __init__(
        self, name: str, parameters: Sequence[Parameter], make_plan: Callable[[Request], Plan] | None
    ) -> None:
        """A subclass with a `_new_plan` of its own needs no `make_plan`."""
        self._name, self._parameters, self._make_plan = name, parameters, make_plan
        self._constants = [k for k, parameter in enumerate(parameters) if parameter.kind == "const"]
        self._variables = [k for k, parameter in enumerate(parameters) if parameter.kind != "const"]
        self._plans: dict[Hashable, tuple[Plan, dict[Hashable, Run]]] = {}
        # The calls that had only device arrays, and at most one `out`, which the kernels wrote themselves.
        self._quick: dict[Hashable, tuple[Plan, Run]] = {}

    def _key(self, values: Sequence[Any], options: Any) -> Hashable:
        key: list[Any] = [value._spec if type(value) is DeviceArray else type(value) for value in values]
        if self._constants:
            return options, *key, *[constant_key(values[k]) for k in self._constants]
        return options, *key

    def __call__(self, values: Sequence[Any], options: Hashable = None, out: Any = None) -> Any:
        key = self._key(values, options), out if out is None else type(out) is DeviceArray and out._spec
        found = self._quick.get(key)
        if found is None or not are_current(found[0].watches):
            return self._general(values, options, out, key)
        plan, run = found
        if out is None:
            results = [DeviceArray(spec.device.pool.take(spec.reach[1]), spec) for spec in plan.results]
            run(values, results)
            return results[0] if plan.is_single else tuple(results)
        for k in self._variables:
            if type(value := values[k]) is DeviceArray and not self._may_write(plan, k, value, out):
                return self._general(values, options, out, key)
        run(values, (out,))
        return out

    def _may_write(self, plan: Plan, position: int, argument: DeviceArray, out: DeviceArray) -> bool:
        """Whether the kernels may write `out` while they read this argument."""
        return not overlaps(argument, out) or (
            plan.in_place and self._parameters[position].kind == "value" and identical(argument, out)
        )

    def _general(self, given: Sequence[Any], options: Hashable, out: Any, key: Hashable) -> Any:
        outs = () if out is None else tuple(out) if isinstance(out, tuple | list) else (out,)
        positions = [k for k in self._variables if is_array(given[k])]
        arrays = {self._parameters[k].name: given[k] for k in positions}
        if outs:
            arrays |= {f"out[{k}]": each for k, each in enumerate(outs) if _is_resident(each)}
        call = Operands(self._name, **_renamed(arrays))
        values = list(given)
        for k, array in zip(positions, call.arrays, strict=False):
            values[k] = array
        shapes = tuple(self._shape_of_out(each) for each in outs if each is not None)
        plan, runs = self._plan(call.device, values, options, shapes)
        if outs:
            results = self._into(outs, iter(call.arrays[len(positions) :]), plan, values, positions)
        else:
            results = [call.output(spec.shape, spec.dtype) for spec in plan.results]
        specs = tuple([result._spec for result in results])
        if (run := runs.get(specs)) is None:
            run = _kept(runs, specs, plan.prepare(specs) if any(spec.size for spec in specs) else _nothing)
        run(values, results)
        is_direct = out is None or (plan.is_single and results[0] is out)
        if is_direct and all(values[k] is given[k] for k in positions):
            _kept(self._quick, key, (plan, run))
        if outs:
            _deliver(outs, results)
            return outs[0] if plan.is_single else outs
        delivered = call.finish() if results else ()
        return (delivered,) if len(results) == 1 and not plan.is_single else delivered

    def _shape_of_out(self, out: Any) -> Shape:
        if type(out) is DeviceArray and out._spec.dtype in TYPE_OF_DTYPE:
            return out._spec.shape
        self._element("out", out)
        return tuple(out.shape)

    def _element(self, name: str, array: Any) -> Type:
        try:
            return TYPE_OF_DTYPE[dtype_of(name, array)]
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None

    def _plan(
        self, device: Device, values: Sequence[Any], options: Hashable, shapes: tuple[Shape, ...]
    ) -> tuple[Plan, dict[Hashable, Run]]:
        key = self._key(values, options), device, shapes
        found = self._plans.get(key)
        if found is None or not are_current(found[0].watches):
            runs: dict[Hashable, Run] = {}
            found = _kept(self._plans, key, (self._new_plan(device, values, options, shapes), runs))
        return found

    def _new_plan(self, device: Device, values: Sequence[Any], options: Any, outs: tuple[Shape, ...]) -> Plan:
        assert self._make_plan is not None
        pairs = list(zip(self._parameters, values, strict=True))
        arguments = classify(self._name, self._parameters, [self._stand_in(*pair) for pair in pairs])
        specs = {a.name: v._spec for a, v in zip(arguments, values, strict=True) if a.kind == "each"}
        return self._make_plan(Request(device, arguments, specs, options, outs))

    def _stand_in(self, parameter: Parameter, value: Any) -> Any:
        if parameter.kind == "const":
            if is_array(value):
                raise TypeError(f"{self._name}: '{parameter.name}' must be a constant, not an array")
        elif isinstance(value, Type):
            raise TypeError(f"{self._name}: '{parameter.name}' must be an array or a number, not a type")
        return self._element(parameter.name, value) if type(value) is DeviceArray else value

    def _into(
        self, outs: Sequence[Any], residents: Any, plan: Plan, values: Sequence[Any], positions: Sequence[int]
    ) -> list[DeviceArray]:
        """Where the kernels write: each `out` itself, or scratch memory if they can't."""
        if len(outs) != len(plan.results) or any(out is None for out in outs):
            raise ValueError(
                f"{self._name}: 'out' must have an array for each of {len(plan.results)} results"
            )
        places: list[Any] = [next(residents) if _is_resident(out) else on_host(out) for out in outs]
        for k, (place, spec) in enumerate(zip(places, plan.results, strict=True)):
            self._check_out(place, spec)
            if any(_share_elements(place, other) for other in places[:k]):
                raise ValueError(f"{self._name}: the arrays of 'out' overlap one another")
        results = []
        for place, spec in zip(places, plan.results, strict=True):
            is_direct = type(place) is DeviceArray and (plan.in_place or place._spec.contiguous)
            if not (is_direct and all(self._may_write(plan, k, values[k], place) for k in positions)):
                place = allocate(spec_for(spec.device, place.dtype, spec.shape, None, 0))
            results.append(place)
        return results

    def _check_out(self, out: Any, spec: Spec) -> None:
        wanted, held = TYPE_OF_DTYPE[spec.dtype], TYPE_OF_DTYPE[out.dtype]
        if held.computed is not wanted.computed:
            raise TypeError(f"{self._name}: 'out' must hold {wanted}, not {held}")
        if out.shape != spec.shape:
            raise ValueError(f"{self._name}: 'out' must have shape {spec.shape}, not {out.shape}")
        if not (type(out) is DeviceArray and out._spec.contiguous):
            check_writable("out", out)


def _kept(cache: dict[Hashable, _Value], key: Hashable, value: _Value) -> _Value:
    if len(cache) >= MAX_PLANS:
        cache.clear()
    cache[key] = value
    return value


def _nothing(values: Sequence[Any], results: Sequence[DeviceArray]) -> None:
    """There is no element to compute."""


def _renamed(arrays: dict[str, Any]) -> dict[str, Any]:
    """`Operands` has keywords of its own."""
    if "out" in arrays or "updates" in arrays:
        return {f"{name} " if name in ("out", "updates") else name: each for name, each in arrays.items()}
    return arrays


def _is_resident(value: Any) -> bool:
    return type(value) is DeviceArray or (tensors.is_tensor(value) and value.is_cuda)


def _share_elements(a: Any, b: Any) -> bool:
    """Views that interleave, such as two columns, share none."""
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return type(a) is type(b) and bool(np.shares_memory(a, b))
    if not overlaps(a, b):
        return False
    base = np.empty(1, np.uint8)

    def stand_in(array: DeviceArray) -> Any:
        start = array._handle if type(array._handle) is int else array._spec.offset * array.dtype.itemsize
        # Only its addresses are looked at, never its memory.
        bytes_of = (*array.shape, array.dtype.itemsize), (*array.strides, 1)
        return np.lib.stride_tricks.as_strided(base, (2, *bytes_of[0]), (start, *bytes_of[1]))[1]

    return bool(np.shares_memory(stand_in(a), stand_in(b)))


def _deliver(outs: Sequence[Any], results: Sequence[DeviceArray]) -> None:
    # Everything is read before anything is written, so that a failure leaves the host's arrays whole.
    hosts = [None if _is_resident(out) else result.numpy() for out, result in zip(outs, results, strict=True)]
    for out, result, host in zip(outs, results, hosts, strict=True):
        if host is not None:
            on_host(out)[...] = host
            if tensors.is_tensor(out):
                tensors.mark_changed(out)
        elif result is not out and result._buffer.owner is not out:
            OPERATIONS["assign"](out if type(out) is DeviceArray else tensors.borrow(out), result)
