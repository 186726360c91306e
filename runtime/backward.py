"""`kernel.backward`: checking its arguments, and staging those that can't be used as they are given."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..codegen.signature import signature_of
from ..dsl import ir
from ..dsl import language as ff
from ..dsl.analysis.usage import loaded_arrays, written_arrays
from ..dsl.autodiff.kernels import Backward, differentiate, float_arguments
from ..dsl.errors import CompileError
from ..dsl.types import TYPE_OF_DTYPE, Array, Const
from .array import DeviceArray, overlaps, zeros
from .checks import check_array, check_coverage, launch_grid, scalar_values
from .instance import Instance
from .interop import Transfer, dtype_of, on_host, plain_elements
from .kernel import Kernel, kernel
from .scalars import Scalar
from .tensors import borrow, is_tensor

T = TypeVar("T")
U = TypeVar("U")


@kernel
def convert_elements(target: Array[T], source: Array[U], RANK: Const[int], ADD: Const[bool]) -> None:
    index: Any = ()
    for axis in ff.unroll(range(RANK)):
        index = (*index, ff.global_id(axis))
    target[index] = target[index] + source[index] if ADD else source[index]


def _convert(target: DeviceArray, source: DeviceArray, add: bool) -> None:
    if not target.ndim:
        target, source = target[None], source[None]
    convert_elements(target, source, target.ndim, add, threads=target.shape)


class _Derivatives:
    """One instance of a kernel, and its backward kernels by the gradients that were asked for."""

    def __init__(self, forward: ir.Kernel) -> None:
        self._forward, self.floats = forward, float_arguments(forward)
        self.loaded, self.written = loaded_arrays(forward.body), written_arrays(forward.body)
        self._made: dict[Hashable, tuple[Backward, Instance]] = {}

    def get(self, wanted: frozenset[str], wide: frozenset[str]) -> tuple[Backward, Instance]:
        if (wanted, wide) not in self._made:
            backward = differentiate(self._forward, wanted, wide)
            self._made[wanted, wide] = backward, Instance(signature_of(backward.kernel), backward.kernel)
        return self._made[wanted, wide]


_DERIVATIVES: weakref.WeakKeyDictionary[Instance, _Derivatives] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Call:
    args: Sequence[Any]
    named: Mapping[str, Any]
    grads: Mapping[str, Any]
    before: Mapping[str, Any]
    threads: Any
    blocks: Any


def _shape(value: Any) -> tuple[int, ...]:
    return tuple((plain_elements(value) if isinstance(value, np.ndarray) else value).shape)


def _label(name: str) -> str:
    return f"grads[{name!r}]"


def run_backward(forward: Kernel, call: Call) -> None:
    where = f"{forward.__name__}.backward"
    if not isinstance(call.grads, Mapping) or not isinstance(call.before, Mapping):
        raise TypeError(f"{where}: grads and before must be dicts, from the names of arguments to arrays")
    try:
        bound = forward._describe()[0].bind(*call.args, **call.named)
    except TypeError as error:
        raise TypeError(f"{where}: {error}") from None
    bound.apply_defaults()
    arguments = bound.arguments
    typed = {
        name: value._type.dtype.type(0) for name, value in arguments.items() if isinstance(value, Scalar)
    }
    original = forward._instance(arguments | typed, differentiating=True)
    if original not in _DERIVATIVES:
        _DERIVATIVES[original] = _Derivatives(original.kernel)
    derivatives, signature = _DERIVATIVES[original], original.signature
    for argument in signature.arrays:
        check_array(where, argument, arguments[argument.name])
    grid = launch_grid(signature, call.threads, call.blocks)
    values = {argument.name: arguments[argument.name] for argument in signature.arrays}
    values |= _check_before(where, derivatives, values, call.before)
    _refuse_aliases(where, derivatives, values)
    grads = {name: value for name, value in call.grads.items() if value is not None}
    wide = _check_gradients(where, derivatives, values, grads)
    backward, instance = derivatives.get(frozenset(grads), wide)
    for name, span in backward.needs_before.items():
        if name not in call.before:
            message = f"the derivative needs what '{name}' held before {forward.__name__} overwrote it"
            raise CompileError(message, span, f"keep a copy, and pass before={{{name!r}: copy}}")
    scalars = [arguments[argument.name] for argument in signature.scalars]
    scalar_values(where, signature.scalars, scalars)
    if 0 in grid:
        return
    check_coverage(signature, grid, [_shape(value) for value in values.values()])
    results = [name for name in grads if name in derivatives.loaded or name not in derivatives.written]
    transfer = Transfer(values | {_label(n): g for n, g in grads.items()}, [_label(n) for n in results])
    arrays, staged = _stage(where, derivatives, backward, instance, transfer, results)
    instance.launch(transfer.device, [arrays[each.name] for each in instance.signature.arrays], scalars, grid)
    for name in results:
        given = transfer.arrays[_label(name)]
        if name in staged:
            used = arrays[backward.gradients[name]]
            _convert(given, used.reshape(given.shape), add=name not in derivatives.written)
        given._buffer.after_write()
    transfer.finish()


def _check_before(
    where: str, derivatives: _Derivatives, values: Mapping[str, Any], before: Mapping[str, Any]
) -> Mapping[str, Any]:
    for name, old in before.items():
        if name not in derivatives.written or name not in values:
            raise ValueError(f"{where}: before names {name!r}, which is no array that the kernel writes")
        if (dtype_of(f"before[{name!r}]", old), _shape(old)) != (
            dtype_of(name, values[name]),
            _shape(values[name]),
        ):
            raise TypeError(f"{where}: before[{name!r}] must have the type and shape of '{name}'")
    return before


def _share_memory(a: Any, b: Any) -> bool:
    a, b = (borrow(x) if is_tensor(x) and x.is_cuda else x for x in (a, b))
    if isinstance(a, DeviceArray) or isinstance(b, DeviceArray):
        return isinstance(a, DeviceArray) and isinstance(b, DeviceArray) and overlaps(a, b)
    return np.shares_memory(on_host(a), on_host(b))


def _refuse_aliases(where: str, derivatives: _Derivatives, values: Mapping[str, Any]) -> None:
    """The derivative was worked out for arrays that are apart, and the launch has overwritten its input."""
    used = [name for name in values if name in derivatives.loaded or name in derivatives.written]
    for a, b in itertools.combinations(used, 2):
        if not derivatives.written.isdisjoint((a, b)) and _share_memory(values[a], values[b]):
            raise ValueError(
                f"{where}: '{a}' and '{b}' share memory, and the kernel writes to it; "
                "launch it with an output of its own"
            )


def _check_gradients(
    where: str, derivatives: _Derivatives, values: Mapping[str, Any], grads: Mapping[str, Any]
) -> frozenset[str]:
    """Returns the arguments of narrow floats whose gradients are f32."""
    wide = set()
    for name, gradient in grads.items():
        if (place := derivatives.floats.get(name)) is None:
            raise ValueError(f"{where}: {name!r} has no gradient; only {', '.join(derivatives.floats)} have")
        element = place.type if isinstance(place, ir.Var) else place.element
        given = TYPE_OF_DTYPE[dtype_of(_label(name), gradient)]
        if given not in (element, element.computed):
            types = " or ".join(dict.fromkeys((element.name, element.computed.name)))
            raise TypeError(f"{where}: {_label(name)} must hold {types}, not {given}")
        shapes = [(1,), ()] if isinstance(place, ir.Var) else [_shape(values[name])]
        if _shape(gradient) not in shapes:
            raise ValueError(f"{where}: {_label(name)} must have shape {shapes[0]}, not {_shape(gradient)}")
        wide |= {name} if given is not element else set()
    outputs = derivatives.written.intersection(grads)
    if not outputs or not any(name in derivatives.loaded or name not in outputs for name in grads):
        missing = "that the kernel reads" if outputs else "that the kernel writes"
        raise ValueError(f"{where}: grads needs the gradient of an argument {missing}")
    return frozenset(wide)


def _stage(
    where: str,
    derivatives: _Derivatives,
    backward: Backward,
    instance: Instance,
    transfer: Transfer,
    results: Sequence[str],
) -> tuple[dict[str, DeviceArray], set[str]]:
    """The backward kernel's arrays, and the arguments whose gradients go through one of our own.

    Nothing but the gradients in `results` may change, and those only as if they shared no memory.
    """
    declared, given = backward.kernel.arrays, transfer.arrays
    changed = {argument.name for argument in instance.signature.arrays if argument.is_written}
    arrays = {n: array.copy() if n in changed else array for n, array in given.items() if n in declared}
    staged = set()
    for name, twin in backward.gradients.items():
        dtype, gradient = declared[twin].element.dtype, given.get(_label(name))
        if gradient is None:
            arrays[twin] = zeros(given[name].shape, dtype, transfer.device)
            continue
        arrays[twin] = gradient if name in given else gradient.reshape(1)
        others = [
            other for other, array in given.items() if other != _label(name) and overlaps(gradient, array)
        ]
        if others and name in results and name in derivatives.written:
            raise ValueError(f"{where}: {_label(name)} is overwritten, but shares memory with {others[0]}")
        if gradient.dtype != dtype or (bool(others) if name in results else twin in changed):
            staged.add(name)
            arrays[twin] = zeros(arrays[twin].shape, dtype, transfer.device)
            if name in derivatives.written:
                _convert(arrays[twin], gradient, add=False)
    return arrays, staged
