"""`@ff.elementwise`: a scalar function as an op on arrays, in one kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import numpy as np

from ...dsl.definitions import Func
from ...dsl.types import TYPE_OF_DTYPE, Type, as_type
from ..array import DeviceArray
from ..kernel import Kernel
from ..spec import Spec
from . import axes as geometry
from .binding import (
    Argument,
    Inputs,
    Probe,
    are_current,
    array_of,
    binder,
    call_text,
    classify_types,
    is_array,
    paths_of,
    stored_types,
)
from .launches import AxesOfEach, Launch, arrange
from .op import Dispatcher, Plan, Request, Run, dense
from .writer import Writer, subscript


class Typed:
    """The function for given types and constants, and its kernels for each way of broadcasting."""

    def __init__(self, op: Elementwise, arguments: tuple[Argument, ...]) -> None:
        self.op, self.arguments = op, arguments
        probe = Probe()
        result = probe.call(op, [probe.argument(each) for each in arguments])
        self.paths, self.watches = paths_of(result), probe.watches
        self.results = stored_types(probe.types(result), op.source.returns, arguments)
        self.kernels: dict[Hashable, Kernel] = {}

    def kernel(self, rank: int, axes_of_each: AxesOfEach, results: tuple[Type, ...]) -> Kernel:
        key = rank, axes_of_each, results
        if key not in self.kernels:
            self.kernels[key] = self.write(*key)
        return self.kernels[key]

    def write(self, rank: int, axes_of_each: AxesOfEach, results: tuple[Type, ...]) -> Kernel:
        """Each thread takes one element. The compiler widens that to vectors."""
        writer = Writer(self.op.__name__, (each.name for each in self.arguments if each.kind != "const"))
        inputs = Inputs(writer, self.arguments)
        outs = [writer.parameter(writer.fresh("out"), array_of(each)) for each in results]
        indices = writer.positions("global_id", rank)
        result = writer.let("result", call_text(writer, self.op, inputs.at(axes_of_each, indices)))
        for out, path in zip(outs, self.paths, strict=True):
            writer.line(f"{subscript(out, indices)} = {result}{path}")
        return writer.kernel(fast_math=self.op.fast_math, doc=self.op.__doc__)


class Elementwise(Func[..., Any]):
    """A device function that, given arrays, runs on each element. See docs/fusion.md."""

    __module__ = "fourfold"
    __name__: str

    def __init__(self, function: Callable[..., Any], fast_math: bool = False) -> None:
        super().__init__(function)
        self.fast_math = fast_math
        self._typed: dict[Hashable, Typed] = {}
        # For `fourfold compile`: the module that defines it, and what `kernel` has made.
        self.home: dict[str, Any] = function.__globals__
        self.named_kernels: list[Kernel] = []

    def __repr__(self) -> str:
        return f"<ff.elementwise {self.__name__}>"

    @functools.cached_property
    def _bind(self) -> Callable[..., tuple[Any, ...]]:
        return binder(self.__name__, self)

    @functools.cached_property
    def _dispatch(self) -> Dispatcher:
        return Dispatcher(self.__name__, self.source.parameters, self._plan)

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """With no array at all, it runs as plain Python, as any device function does."""
        values = self._bind(*args, **named)
        for value in values:
            if type(value) is DeviceArray or is_array(value):
                break
        else:
            if out is None and list not in map(type, values):
                return self._function(*args, **named)
        return self._dispatch(values, None, out)

    def result_types(self, /, *args: Any, **named: Any) -> tuple[np.dtype[Any], ...]:
        """The dtype of each result. It takes a call's arguments; an array may be given by its dtype alone."""
        return tuple(each.dtype for each in self._typed_like(self._bind(*args, **named)).results)

    def returns_tuple(self, /, *args: Any, **named: Any) -> bool:
        """Whether a call gives a tuple of arrays. It takes what `result_types` does."""
        return self._typed_like(self._bind(*args, **named)).paths != [""]

    def kernel(self, /, *args: Any, **named: Any) -> Kernel:
        """The kernel for arrays of one axis, with the results last. Call this as `result_types`."""
        typed = self._typed_like(self._bind(*args, **named))
        kernel = typed.write(1, tuple((0,) for each in typed.arguments if each.kind == "each"), typed.results)
        self.named_kernels.append(kernel)
        return kernel

    def declared_kernel(self) -> Kernel | None:
        """`kernel` for the annotated types, if none is open. An argument with a default is no array."""
        given = {}
        for each in self.source.parameters:
            has_default, declared = each.default is not inspect.Parameter.empty, as_type(each.annotation)
            if each.kind == "const" and has_default:
                given[each.name] = each.default
            elif each.kind == "const" or declared is None:
                return None
            else:
                given[each.name] = 0 if has_default and each.kind == "value" else declared
        by_position = self.source.function.__code__.co_argcount
        return self.kernel(*[*given.values()][:by_position], **dict([*given.items()][by_position:]))

    def backward(self, grad_outputs: Any, /, *args: Any, **named: Any) -> tuple[Any, ...]:
        """The gradient of each argument that is an array of floats, and None for each other.

        `grad_outputs` is the gradient of the result, or a tuple with that of each; None stands for zero.
        """
        return self.gradients(grad_outputs, self._bind(*args, **named))

    def gradients(
        self, grad_outputs: Any, args: Sequence[Any], wanted: Sequence[bool] | None = None
    ) -> tuple[Any, ...]:
        """As `backward`, given every argument in order. Only the `wanted` gradients are computed."""
        return self._backward(grad_outputs, args, wanted)

    @functools.cached_property
    def _backward(self) -> Callable[..., tuple[Any, ...]]:
        from .backward import Backward

        return Backward(self)

    def typed(self, arguments: tuple[Argument, ...]) -> Typed:
        key = tuple(each.key for each in arguments)
        if key not in self._typed or not are_current(self._typed[key].watches):
            self._typed[key] = Typed(self, arguments)
        return self._typed[key]

    def _typed_like(self, values: Sequence[Any]) -> Typed:
        return self.typed(classify_types(self.__name__, self.source.parameters, values))

    def _plan(self, request: Request) -> Plan:
        typed, specs = self.typed(request.arguments), list(request.specs.values())
        shapes = {name: spec.shape for name, spec in request.specs.items()}
        # As in NumPy, the arguments broadcast to `out`.
        shape = geometry.common_shape(self.__name__, shapes | {"out": next(iter(request.out_shapes), ())})

        def prepare(results: Sequence[Spec]) -> Run:
            arranged, launch = arrange(self.__name__, shape, specs, results), Launch()
            views = iter(arranged.views)
            for k, each in enumerate(typed.arguments):
                if each.kind == "each":
                    launch.array(k, request.specs[each.name], next(views))
                elif each.kind != "const":
                    launch.value(k)
            for k, spec in enumerate(results):
                launch.array(k, spec, next(views), is_result=True)
            stored = tuple(TYPE_OF_DTYPE[spec.dtype] for spec in results)
            kernel = typed.kernel(len(arranged.extents), arranged.axes_of_each, stored)
            return launch.of(kernel, arranged.extents)

        results = tuple(dense(request.device, each, shape) for each in typed.results)
        return Plan(results, prepare, typed.watches, typed.paths == [""], in_place=True)


@overload
def elementwise(function: Callable[..., Any], /) -> Elementwise: ...
@overload
def elementwise(*, fast_math: bool = False) -> Callable[[Callable[..., Any]], Elementwise]: ...
def elementwise(function: Callable[..., Any] | None = None, /, *, fast_math: bool = False) -> Any:
    """Make a scalar function an op that broadcasts over arrays, in one kernel. It stays a device function."""
    if function is None:
        return functools.partial(elementwise, fast_math=fast_math)
    if type(function) is not Func:
        return Elementwise(function, fast_math)
    op = Elementwise(function.source.function, fast_math)
    op.rule = function.rule
    return op
