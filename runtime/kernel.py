"""The callable kernel that `@ff.kernel` makes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, overload

import numpy as np

from ..dsl.definitions import BlockSpec, KernelDefinition, Parameter, Source
from ..dsl.frontend.values import constant_key
from ..dsl.types import as_type
from .instance import Instance
from .interop import dtype_of
from .launcher import Launcher


class Kernel(Launcher):
    """A kernel. Call it with its arguments and `threads=` or `blocks=`."""

    __module__ = "fourfold"

    def __init__(self, definition: KernelDefinition, generic: Kernel | None = None) -> None:
        functools.update_wrapper(self, definition.source.function, updated=())
        super().__init__(definition.name)
        self.definition, self._generic = definition, generic
        self._instances: dict[Hashable, Instance] = {}

    def __repr__(self) -> str:
        bindings = ", ".join(f"{name}={value!r}" for name, value in self.definition.bindings.items())
        return f"<ff.kernel {self.__name__}{f'[{bindings}]' if bindings else ''}>"

    def __reduce__(self) -> Any:
        if self._generic is not None:
            return _specialize, (self._generic, dict(self.definition.bindings))
        function = self.definition.source.function
        if getattr(sys.modules.get(function.__module__), function.__qualname__, None) is function:
            return Kernel._of_function, (function, self.definition.block, self.definition.fast_math)
        return function.__qualname__

    @staticmethod
    def _of_function(function: Callable[..., Any], block: BlockSpec, fast_math: bool) -> Kernel:
        source = Source(function)
        return Kernel(KernelDefinition(source, function.__name__, block, fast_math))

    def specialize(self, /, **bindings: Any) -> Kernel:
        """This kernel with type variables and `Const` parameters bound, by name."""
        definition = self.definition
        constants = {parameter.name: parameter for parameter in definition.constants}
        checked = dict(definition.bindings)
        for name, value in bindings.items():
            if name in constants and name not in checked:
                checked[name] = self._constant(constants[name], value)
            elif name in definition.type_variables and name not in checked:
                checked[name] = as_type(value) or value
            else:
                free = [n for n in (*definition.type_variables, *constants) if n not in definition.bindings]
                raise TypeError(
                    f"{self.__name__} has no '{name}' to specialise; it has {', '.join(free) or 'nothing'}"
                )
        return Kernel(dataclasses.replace(definition, bindings=checked), self._generic or self)

    def backward(
        self,
        /,
        *args: Any,
        grads: Mapping[str, Any],
        before: Mapping[str, Any] | None = None,
        threads: Any = None,
        blocks: Any = None,
        **named: Any,
    ) -> None:
        """Add into the gradients of the inputs, given those of the outputs. Call it as the kernel was called.

        `grads` has the gradients by the names of the arguments. That of an array which is both read and
        written is replaced by the gradient of its old values; `before` has those, where they are needed.
        """
        from .backward import Call, run_backward

        run_backward(self, Call(args, named, grads, before or {}, threads, blocks))

    def _constant(self, parameter: Parameter, value: Any) -> Any:
        return checked_constant(self.__name__, parameter, value)

    def _free_parameters(self) -> list[Parameter]:
        bound = self.definition.bindings
        return [p for p in self.definition.source.parameters if p.kind != "const" or p.name not in bound]

    def _describe(self) -> tuple[inspect.Signature, Mapping[str, str]]:
        free = self._free_parameters()
        kinds: dict[str, str] = {parameter.name: parameter.kind for parameter in free}
        decided = {*self.definition.bindings, *(_type_variable(p) for p in free if p.kind == "array"), None}
        kinds |= {p.name: "generic" for p in free if p.kind == "value" and _type_variable(p) not in decided}
        declared = self.definition.source.signature
        return declared.replace(parameters=[declared.parameters[name] for name in kinds]), kinds

    def _instance(self, arguments: Mapping[str, Any], differentiating: bool = False) -> Instance:
        bindings = dict(self.definition.bindings)
        # Arrays decide a type variable; a scalar does only where no array has.
        for parameter in sorted(self._free_parameters(), key=lambda p: p.kind != "array"):
            value = arguments[parameter.name]
            if parameter.kind == "const":
                bindings[parameter.name] = self._constant(parameter, value)
            elif (variable := _type_variable(parameter)) and variable not in bindings:
                found = dtype_of(parameter.name, value) if parameter.kind == "array" else type(value)
                bindings[variable] = as_type(found) or found
        key = constant_key(tuple(bindings.values())), differentiating
        instance = self._instances.get(key)
        if instance is None or not instance.is_current():
            # Loaded only now, to keep `import fourfold` quick.
            from ..codegen.signature import signature_of
            from ..dsl.frontend.kernel import compile_kernel

            compiled = compile_kernel(
                dataclasses.replace(self.definition, bindings=bindings), differentiating
            )
            instance = Instance(signature_of(compiled.kernel), compiled.kernel, compiled.watches)
            self._instances[key] = instance
        return instance


def checked_constant(owner: str, parameter: Parameter, value: Any) -> Any:
    wanted = parameter.annotation
    scalar = as_type(wanted)
    if scalar is not None:
        kind = numbers.Real if scalar.is_float else numbers.Integral if scalar.is_integer else bool | np.bool_
        if isinstance(value, kind):
            return (wanted if wanted in (int, float, bool) else scalar)(value)
    elif wanted is not str or isinstance(value, str):
        with contextlib.suppress(TypeError):
            hash(value)
            return value
        wanted = "value that can't change, such as a tuple"
    wanted_name = getattr(wanted, "__name__", wanted)
    raise TypeError(f"{owner}: '{parameter.name}' must be a constant {wanted_name}, not {value!r}")


def _type_variable(parameter: Parameter) -> str | None:
    return parameter.annotation.__name__ if isinstance(parameter.annotation, TypeVar) else None


def _specialize(generic: Kernel, bindings: dict[str, Any]) -> Kernel:
    return generic.specialize(**bindings)


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(*, block: BlockSpec = None, fast_math: bool = False) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None, /, *, block: BlockSpec = None, fast_math: bool = False
) -> Any:
    """Make a function a kernel.

    `block` is the number of threads in a block, or its shape; a string names a `Const` parameter.
    `fast_math` lets the device trade accuracy, and care for NaN and infinity, for speed.
    """
    if function is None:
        return functools.partial(kernel, block=block, fast_math=fast_math)
    if isinstance(function, int | tuple):
        raise TypeError(f"give the block by name, as in @ff.kernel(block={function})")
    return Kernel._of_function(function, block, fast_math)
