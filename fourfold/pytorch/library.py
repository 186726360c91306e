"""The ops of `ff.ops`, whose gradients follow from their `_backward` ops with no code for each."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Any

from .. import ops
from . import adapters, schema
from .adapters import Adapter, as_tuple
from .schema import Input

# Options that take several types, and so may be annotated as loosely as arrays are.
_OPTIONS = {
    *("axis", "axes", "shape", "dtype", "size", "seed", "scale_factor", "output_size"),
    *("kernel_size", "stride", "padding", "output_padding", "dilation"),
}


def _names(function: Callable[..., Any]) -> list[str]:
    """What the library calls an op: two spellings may be one function."""
    module = getattr(function, "__module__", None) or ""
    if ".kernels_src." in module:
        return [name for name, value in vars(sys.modules[module]).items() if value is function]
    name = getattr(function, "__name__", "")
    return [name] if name in dir(ops) and getattr(ops, name) is function else []


def is_library_op(function: Callable[..., Any]) -> bool:
    return bool(_names(function))


def backward_of(function: Callable[..., Any]) -> Callable[..., Any] | None:
    known = [name for each in _names(function) if (name := f"{each}_backward") in dir(ops)]
    return getattr(ops, known[0]) if known else None


def _input(name: str, annotation: Any, default: Any) -> Input:
    if annotation not in (Any, inspect.Parameter.empty):
        found = schema.of_python(name, annotation, default)
        is_plain = not found.is_tensor and len({*typing.get_args(annotation)} - {type(None)}) < 2
        if is_plain or "DeviceArray" in str(annotation):
            return found
    elif name not in _OPTIONS and default in (None, inspect.Parameter.empty):
        # An array with no default may be None too, as a norm's bias is.
        return Input(name, "Tensor?", default)
    return Input(name, "Any", default)


def of_op(
    function: Callable[..., Any], backward: Callable[..., Any] | None, mutated: Sequence[str]
) -> Adapter:
    adapter = adapters.of_function(function, mutated, _input)
    if backward is None:
        return adapter
    parameters = inspect.signature(function).parameters

    def gradients(grads: Sequence[Any], values: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        given = {each.name: value for each, value in zip(adapter.inputs, values, strict=True)}
        options = {name for name in given if parameters[name].kind is inspect.Parameter.KEYWORD_ONLY}
        floats = tuple(grad for grad in grads if grad.is_floating_point())
        results = backward(
            floats[0] if len(floats) == 1 else floats,
            *(value for name, value in given.items() if name not in options),
            **{name: given[name] for name in options if given[name] is not parameters[name].default},
        )
        found = match_gradients(
            as_tuple(results), {e.name: given[e.name] for e in adapter.inputs if e.is_tensor}
        )
        for name, is_wanted in zip(given, wanted, strict=True):
            if is_wanted and found.get(name) is None:
                raise ValueError(f"{backward.__name__} gives no gradient for '{name}', so detach that tensor")
        return [found.get(name) for name in given]

    return dataclasses.replace(adapter, gradients=gradients)


def match_gradients(results: Sequence[Any], tensors: dict[str, Any]) -> dict[str, Any]:
    """Whose each gradient is. An argument that is None or holds integers has None, or is left out."""
    if len(results) == len(tensors):
        return dict(zip(tensors, results, strict=True))
    left, found = list(results), {}
    for name, tensor in tensors.items():
        if left and (left[0] is None if tensor is None else tensor.is_floating_point()):
            found[name] = left.pop(0)
    if any(each is not None for each in left):
        raise TypeError(f"a backward gave {len(results)} gradients, too many for {', '.join(tensors)}")
    return found
