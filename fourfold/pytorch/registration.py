"""Registering an op, its fake version and its gradient with torch.library."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..runtime.fusion.elementwise import Elementwise
from ..runtime.kernel import Kernel
from . import adapters, library, schema
from .adapters import SEVERAL, Adapter, Gradients, as_tuple

_uses_of_name: collections.Counter[str] = collections.Counter()


def torch_op(
    function: Callable[..., Any],
    /,
    backward: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    outputs: Mapping[str, Callable[..., Any]] | None = None,
    threads: Callable[..., Any] | None = None,
    blocks: Callable[..., Any] | None = None,
    mutates: Sequence[str] = (),
    fake: Callable[..., Any] | None = None,
) -> Any:
    """Make a PyTorch custom op of an elementwise function, a kernel or a Python function.

    `backward(grad, *inputs)` gives a gradient for each tensor input, in place of the derived ones. A kernel
    needs `outputs` or `mutates`, and `threads` or `blocks`. See docs/pytorch.md.
    """
    mutated = (mutates,) if isinstance(mutates, str) else tuple(mutates)
    launch = {key: value for key, value in (("threads", threads), ("blocks", blocks)) if value is not None}
    if isinstance(function, Kernel):
        adapter = adapters.of_kernel(function, outputs or {}, mutated, launch)
    elif outputs or launch:
        raise TypeError("outputs=, threads= and blocks= are for kernels")
    elif library.is_library_op(function):
        own = backward or (None if mutated else library.backward_of(function))
        if own and library.is_library_op(own):
            adapter, backward = library.of_op(function, own, mutated), None
        else:
            adapter = library.of_op(function, None, mutated)
    elif isinstance(function, Elementwise):
        adapter = adapters.of_elementwise(function)
    else:
        adapter = adapters.of_function(function, mutated)
    if mutated and backward:
        raise TypeError("PyTorch can't differentiate a custom op that mutates its inputs")
    if not any(each.is_tensor for each in adapter.inputs):
        raise TypeError(
            f"{function.__name__} takes no tensor: a parameter annotated with Python's float, int or bool is "
            "a number here, so annotate tensors with a type such as ff.f32, or not at all"
        )
    name = name or _fresh_name(function.__name__)
    returns = {1: "Tensor", SEVERAL: "Tensor[]"}.get(
        adapter.results, f"({', '.join(['Tensor'] * adapter.results)})"
    )

    def run(*values: Any) -> Any:
        results = adapter.run(*schema.completed(adapter.inputs, values))
        if adapter.results == 1:
            return _unshared([results], values)[0]
        return results and type(results)(_unshared(results, values))

    op = torch.library.custom_op(
        name, run, mutates_args=mutated, schema=f"({schema.declared(adapter.inputs, mutated)}) -> {returns}"
    )
    op.register_fake(lambda *values: (fake or adapter.fake)(*schema.completed(adapter.inputs, values)))
    if gradients := _given_gradients(name, backward, adapter) if backward else adapter.gradients:
        _register_gradients(op, name, adapter, gradients)
    return op


def _fresh_name(wanted: str) -> str:
    """A second op of one name would silently replace the first."""
    plain = re.sub(r"\W", "", wanted, flags=re.ASCII).lstrip("_0123456789") or "op"
    _uses_of_name[plain] += 1
    return f"fourfold::{plain}" + f"__{_uses_of_name[plain]}" * (_uses_of_name[plain] > 1)


def _unshared(results: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """A custom op's results may share memory neither with its inputs nor with one another."""
    taken = {value.untyped_storage().data_ptr() for value in values if isinstance(value, torch.Tensor)}
    own = []
    for result in results:
        address = result.untyped_storage().data_ptr()
        own.append(result.clone() if address in taken else result)
        taken.add(address)
    return own


def _given_gradients(name: str, backward: Callable[..., Any], adapter: Adapter) -> Gradients:
    tensors = [position for position, each in enumerate(adapter.inputs) if each.is_tensor]

    def gradients(grads: Sequence[Any], values: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        found = as_tuple(backward(grads[0] if len(grads) == 1 else tuple(grads), *values))
        if len(found) not in (len(tensors), len(values)):
            raise TypeError(f"the backward of {name} gave {len(found)} gradients for {len(tensors)} tensors")
        by_position = dict(
            zip(tensors if len(found) == len(tensors) else range(len(values)), found, strict=True)
        )
        return [by_position.get(position) for position in range(len(values))]

    return gradients


def _register_gradients(op: Any, name: str, adapter: Adapter, gradients: Gradients) -> None:
    """The backward is a custom op too, so that torch.compile need not look inside it."""
    inputs = adapter.inputs
    # A suffix that makes a name longer than any of the user's.
    taken = "_" * max(len(each.name) for each in inputs)
    declared = schema.declared(inputs, defaults=False)
    signature = f"(Tensor[] grads{taken}, bool[] wanted{taken}, {declared}) -> Tensor[]"

    def run(grads: Sequence[Any], wanted: Sequence[bool], *values: Any) -> list[Any]:
        results = []
        for each, value, found, is_wanted in zip(
            inputs, values, gradients(grads, schema.completed(inputs, values), wanted), wanted, strict=True
        ):
            if is_wanted:
                if found is not None and found.shape != value.shape:
                    shapes = f"shape {tuple(value.shape)}, not {tuple(found.shape)}"
                    raise ValueError(f"{name}: the gradient of '{each.name}' must have {shapes}")
                results.append(
                    value.new_zeros(value.shape) if found is None else found.to(value).contiguous()
                )
        return _unshared(results, (*grads, *values))

    def fake(grads: Sequence[Any], wanted: Sequence[bool], *values: Any) -> list[Any]:
        return [
            value.new_empty(value.shape) for value, is_wanted in zip(values, wanted, strict=True) if is_wanted
        ]

    backward_op = torch.library.custom_op(f"{name}__backward", run, mutates_args=(), schema=signature)
    backward_op.register_fake(fake)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*(value if torch.is_tensor(value) else None for value in inputs))
        ctx.numbers = [None if torch.is_tensor(value) else value for value in inputs]

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        values = [n if t is None else t for t, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
        given = len(ctx.needs_input_grad)
        wanted = [*(each is True for each in ctx.needs_input_grad), *[False] * (len(values) - given)]
        each_grad = grads[0] if adapter.results == SEVERAL else grads
        found = iter(backward_op(list(each_grad), wanted, *values))
        return tuple(next(found) if is_wanted else None for is_wanted in wanted[:given])

    op.register_autograd(backward, setup_context=setup_context)
