"""One view of the three things that can become a custom op."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..dsl.errors import CompileError
from ..dsl.types import F32, I32, as_type
from ..runtime.fusion.elementwise import Elementwise
from ..runtime.kernel import Kernel
from . import schema
from .schema import Input

# Takes the results' gradients, the inputs, and which inputs want one. Gives one or None for each input.
Gradients = Callable[[Sequence[Any], Sequence[Any], Sequence[bool]], Sequence[Any]]
# As a number of results: as many as a call gives.
SEVERAL = -1


@dataclass(frozen=True)
class Adapter:
    """`run` and `fake` take every input in order, and give a tensor, a tuple of `results` tensors or None."""

    inputs: Sequence[Input]
    results: int
    run: Callable[..., Any]
    fake: Callable[..., Any]
    gradients: Gradients | None = None


def _packed(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else () if results is None else (results,)


def _first_tensor(values: Sequence[Any]) -> Any:
    """The one whose device the results are on."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return next((tensor for tensor in tensors if tensor.is_cuda), tensors[0])


def of_elementwise(function: Elementwise) -> Adapter:
    parameters, declared = function.source.parameters, function.source.signature.parameters
    inputs = [
        schema.of_number(function.__name__, p, declared[p.name].default)
        if p.kind == "const"
        else schema.of_python(p.name, p.annotation if p.kind == "value" else None, declared[p.name].default)
        for p in parameters
    ]
    call = _by_position(function, function.source.signature)
    result_types = _by_position(function.result_types, function.source.signature)

    def fake(*values: Any) -> Any:
        shapes = [
            v.shape
            for p, v in zip(parameters, values, strict=True)
            if p.kind == "value" and torch.is_tensor(v)
        ]
        plain = [_stand_in(each) if _is_symbolic(v) else v for each, v in zip(inputs, values, strict=True)]
        model, shape = _first_tensor(values), torch.broadcast_shapes(*shapes)
        return _packed([model.new_empty(shape, dtype=getattr(torch, t.name)) for t in result_types(*plain)])

    def count_results(untyped: Any) -> int:
        pairs = zip(inputs, parameters, strict=True)
        examples = [
            as_type(p.annotation) or untyped if each.is_tensor else _stand_in(each) for each, p in pairs
        ]
        return len(result_types(*examples))

    try:
        results = count_results(F32)
    except CompileError:
        results = count_results(I32)

    def gradients(grads: Sequence[Any], values: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return function.gradients(_packed(grads), values, wanted)

    return Adapter(inputs, results, lambda *values: _packed(as_tuple(call(*values))), fake, gradients)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def _stand_in(number: Input) -> Any:
    """A value of the right type, for finding the types of results."""
    if number.default is not inspect.Parameter.empty:
        return number.default
    return {"float": 1.0, "bool": True, "str": ""}.get(number.type, 1)


def _by_position(function: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    """A schema's arguments all come by position."""
    named = [p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
    if not named:
        return function
    split = -len(named)
    return lambda *values, **more: function(
        *values[:split], **dict(zip(named, values[split:], strict=True)), **more
    )


def _by_name(op: str, what: str, function: Any, known: Sequence[str]) -> Callable[[Mapping[str, Any]], Any]:
    """A user's function, which names the arguments that it needs."""
    if not callable(function) or inspect.isbuiltin(function):
        raise TypeError(
            f"{op}: {what} must be a function of the kernel's arguments, such as a lambda that names them, "
            f"not {function!r}"
        )
    names = list(inspect.signature(function).parameters)
    if unknown := [name for name in names if name not in known]:
        raise TypeError(f"{op}: {what} asks for '{unknown[0]}', but can have only {', '.join(known)}")
    return lambda arguments: function(**{name: arguments[name] for name in names})


class _KernelOp:
    def __init__(
        self, kernel: Kernel, outputs: Mapping[str, Any], mutated: Sequence[str], launch: Mapping[str, Any]
    ) -> None:
        self.kernel, self.name, self.mutated = kernel, kernel.__name__, mutated
        signature, self.kinds = kernel._describe()
        self.names, self.call = list(self.kinds), _by_position(kernel, signature)
        self.backward = _by_position(kernel.backward, signature)
        self.inputs = [
            Input(p.name, "Tensor")
            if p.kind == "array"
            else schema.of_number(self.name, p, signature.parameters[p.name].default)
            for p in kernel._free_parameters()
            if p.name not in outputs
        ]
        if not isinstance(outputs, Mapping):
            example = '{"out": lambda x: torch.empty_like(x)}'
            raise TypeError(
                f"{self.name}: outputs= maps each name to a function that makes it, as in {example}"
            )
        if wrong := [name for name in (*outputs, *mutated) if self.kinds.get(name) != "array"]:
            raise TypeError(f"{self.name} has no array called '{wrong[0]}'")
        if len(launch) != 1 or not (outputs or mutated):
            raise TypeError(
                f"{self.name}: a kernel needs outputs= or mutates=, and one of threads= and blocks=, such as "
                'outputs={"out": lambda x: torch.empty_like(x)}, threads=lambda out: len(out)'
            )
        self.given = [each.name for each in self.inputs]
        self.outputs = {n: _by_name(self.name, f"outputs['{n}']", f, self.given) for n, f in outputs.items()}
        self.launch = {n: _by_name(self.name, n, f, self.names) for n, f in launch.items()}
        self.checked: set[Hashable] = set()

    def _bind(self, values: Sequence[Any]) -> dict[str, Any]:
        arguments = dict(zip(self.given, values, strict=True))
        made = {name: make(arguments) for name, make in self.outputs.items()}
        for name, output in made.items():
            if not torch.is_tensor(output):
                raise TypeError(f"{self.name}: outputs['{name}'] must return a new tensor, not {output!r}")
        return arguments | made

    def _grid(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: extents(arguments) for name, extents in self.launch.items()}

    def fake(self, *values: Any) -> Any:
        arguments = self._bind(values)
        return _packed([arguments[name] for name in self.outputs])

    def run(self, *values: Any) -> Any:
        arguments = self._bind(values)
        self._check_writes(arguments)
        self.call(*(arguments[name] for name in self.names), **self._grid(arguments))
        return _packed([arguments[name] for name in self.outputs])

    def _check_writes(self, arguments: Mapping[str, Any]) -> None:
        """A compiled graph would silently lose a write that the schema does not declare."""
        constants = tuple(arguments[name] for name, kind in self.kinds.items() if kind == "const")
        if constants not in self.checked:
            for array in self.kernel._instance(arguments).signature.arrays:
                if array.is_written and array.name not in (*self.outputs, *self.mutated):
                    raise TypeError(f"{self.name} writes '{array.name}', so name it in outputs= or mutates=")
            self.checked.add(constants)

    def gradients(self, grads: Sequence[Any], values: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        arguments = self._bind(values)
        triples = zip(self.given, values, wanted, strict=True)
        sums = {name: value.new_zeros(value.shape) for name, value, is_wanted in triples if is_wanted}
        # If the kernel also reads an output, its backward overwrites that gradient.
        seeds = {
            name: grad.clone(memory_format=torch.contiguous_format)
            for name, grad in zip(self.outputs, grads, strict=True)
            if grad.is_floating_point()
        }
        before = {name: arguments[name] for name in self.outputs}
        ordered = [arguments[name] for name in self.names]
        self.backward(*ordered, grads=sums | seeds, before=before, **self._grid(arguments))
        return [sums.get(name) for name in self.given]


def of_kernel(
    kernel: Kernel, outputs: Mapping[str, Any], mutated: Sequence[str], launch: Mapping[str, Any]
) -> Adapter:
    op = _KernelOp(kernel, outputs, mutated, launch)
    return Adapter(op.inputs, len(outputs), op.run, op.fake, None if mutated else op.gradients)


def of_function(
    function: Callable[..., Any], mutated: Sequence[str], declare: Callable[..., Input] = schema.of_python
) -> Adapter:
    signature = inspect.signature(function, eval_str=True)
    # A custom op makes its own results.
    parameters = [p for p in signature.parameters.values() if (p.name, p.default) != ("out", None)]
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise TypeError(f"{function.__name__}: a custom op can't take *args or **kwargs")
    inputs = [declare(p.name, p.annotation, p.default) for p in parameters]
    call, returns = (
        _by_position(function, signature.replace(parameters=parameters)),
        signature.return_annotation,
    )
    if typing.get_origin(returns) is tuple:
        results = SEVERAL if ... in typing.get_args(returns) else len(typing.get_args(returns))
    else:
        results = int(not (returns is None or (mutated and returns in (Any, signature.empty))))

    pack: Callable[[Sequence[Any]], Any] = list if results == SEVERAL else _packed

    def run(*values: Any) -> Any:
        found = as_tuple(call(*values))[: None if results else 0]
        if results not in (len(found), SEVERAL) or not all(map(torch.is_tensor, found)):
            raise TypeError(
                f"{function.__name__} must return {results} tensor{'s' * (results != 1)}; to return another "
                "number, annotate it as in `-> tuple[Tensor, Tensor]`"
            )
        return pack(found)

    def fake(*values: Any) -> Any:
        """Only running the function tells its results' shapes, which then hold for these sizes alone."""
        if not results:
            return None
        with torch.utils._python_dispatch._disable_current_modes():
            found = as_tuple(run(*map(_example, values)))
        return pack([torch.empty_strided(r.shape, r.stride(), dtype=r.dtype, device=r.device) for r in found])

    return Adapter(inputs, results, run, fake)


def _example(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_example, value))
    if not torch.is_tensor(value):
        return (int if isinstance(value, torch.SymInt) else float)(value) if _is_symbolic(value) else value
    shape, strides = [*map(int, value.shape)], [*map(int, value.stride())]
    example = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    example.untyped_storage().fill_(0)
    return example
