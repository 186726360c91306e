"""A scalar function together with the kinds and types of one call's arguments."""

from __future__ import annotations

import numbers
import typing
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from ...dsl import ir
from ...dsl.definitions import Func, Parameter
from ...dsl.errors import CompileError
from ...dsl.frontend.values import (
    Group,
    Scalar,
    Static,
    Value,
    constant_key,
    describe,
    from_python,
    is_numeric,
)
from ...dsl.types import BOOL, F32, F64, I32, I64, TYPE_OF_DTYPE, Array, Type, as_type
from .. import scalars, tensors
from ..array import DeviceArray
from ..interop import dtype_of
from ..kernel import checked_constant
from .writer import Writer, subscript

if TYPE_CHECKING:
    from ...dsl.frontend.builder import Builder, Watch


@dataclass(frozen=True)
class Argument:
    """The function gets one element of an "each" array, and the whole of a "table"."""

    parameter: Parameter
    kind: Literal["each", "table", "scalar", "const"]
    type: Type = BOOL
    value: Any = None

    @property
    def name(self) -> str:
        return self.parameter.name

    @property
    def is_array(self) -> bool:
        return self.kind in ("each", "table")

    @property
    def key(self) -> Hashable:
        return self.kind, self.type, constant_key(self.value)

    def text(self, writer: Writer) -> str:
        """How a kernel that takes this argument names it."""
        return writer.outside(self.name, self.value) if self.kind == "const" else self.name


def classify(op: str, parameters: Sequence[Parameter], given: Sequence[Any]) -> tuple[Argument, ...]:
    """In `given`, a `Type` stands for an array, unless the parameter is a `Const`."""
    pairs = list(zip(parameters, given, strict=True))
    arrays = [value for parameter, value in pairs if parameter.kind == "value" and isinstance(value, Type)]

    def argument(parameter: Parameter, value: Any) -> Argument:
        where = f"{op}: '{parameter.name}'"
        if value is None:
            return Argument(parameter, "const")
        if parameter.kind == "const":
            return Argument(parameter, "const", value=checked_constant(op, parameter, value))
        if isinstance(value, Type):
            _check_declared(where, parameter, value)
            return Argument(parameter, "table" if parameter.kind == "array" else "each", value)
        if parameter.kind == "array" or not isinstance(value, numbers.Real | np.generic):
            wanted = "an array" if parameter.kind == "array" else "an array or a number"
            raise TypeError(f"{where} must be {wanted}, not {type(value).__name__}")
        return Argument(
            parameter, "scalar", as_type(parameter.annotation) or _scalar_type(where, value, arrays)
        )

    return tuple(argument(*pair) for pair in pairs)


def classify_types(op: str, parameters: Sequence[Parameter], given: Sequence[Any]) -> tuple[Argument, ...]:
    """As `classify`, where an array may also be itself, a fake tensor or a dtype."""
    pairs = zip(parameters, given, strict=True)
    return classify(op, parameters, [v if p.kind == "const" else _element_type(p.name, v) for p, v in pairs])


def is_array(value: Any) -> bool:
    return type(value) is DeviceArray or isinstance(value, np.ndarray) or tensors.is_tensor(value)


def _element_type(name: str, value: Any) -> Any:
    """A `Type` for an array, a fake tensor or a dtype. Anything else is left as it is."""
    if tensors.is_tensor(value) or type(value).__module__ == "torch":
        spelling = str(getattr(value, "dtype", value))
        found = next(
            (each for dtype, each in TYPE_OF_DTYPE.items() if spelling == f"torch.{dtype.name}"), None
        )
        if found is None:
            raise TypeError(f"'{name}' is a {spelling}, which a kernel can't take")
        return found
    return TYPE_OF_DTYPE[dtype_of(name, value)] if is_array(value) else as_type(value) or value


def _check_declared(where: str, parameter: Parameter, held: Type) -> None:
    if (declared := as_type(parameter.annotation)) is None or declared is held:
        return
    given, wanted = held.computed, declared.computed
    widens = given.kind == wanted.kind and given.size <= wanted.size
    if parameter.kind == "array" or not (widens or given is BOOL or (given.is_integer and wanted.is_float)):
        raise TypeError(f"{where} must hold {declared}, not {held}")


def _scalar_type(where: str, value: Any, arrays: Sequence[Type]) -> Type:
    """Python's numbers follow the arrays, as literals do."""
    if isinstance(value, scalars.Scalar):
        return value._type.computed
    if isinstance(value, np.generic) and value.dtype not in (np.float64, np.int64):
        if value.dtype not in TYPE_OF_DTYPE:
            raise TypeError(f"{where} is a {value.dtype}, which a kernel can't take")
        return TYPE_OF_DTYPE[value.dtype].computed
    if isinstance(value, bool):
        return BOOL
    if not isinstance(value, numbers.Integral):
        return F64 if F64 in arrays else F32
    integers = [each.computed for each in arrays if each.is_integer]
    # Dividing by an i32 would leave an f64 result with the precision of f32.
    return max(integers, key=lambda each: (each.size, each.is_signed), default=I64 if F64 in arrays else I32)


class Probe:
    """Runs functions through the front end, only to learn the types of their results."""

    def __init__(self) -> None:
        # Loaded only now, to keep `import fourfold` quick.
        from ...dsl.build import Names
        from ...dsl.frontend.builder import Builder

        self.builder: Builder = Builder(Names(()), (256,))

    def value(self, type: Type) -> Value:
        return Scalar(self.builder.names.var("value", type.computed))

    def argument(self, argument: Argument) -> Value:
        from ...dsl.frontend import arrays

        if argument.kind == "table":
            return arrays.declare_argument(
                self.builder, self.builder.names.fresh(argument.name), argument.type
            )
        return from_python(argument.value) if argument.kind == "const" else self.value(argument.type)

    def call(self, function: Func[..., Any], values: Sequence[Value]) -> Value:
        from ...dsl.analysis.usage import written_arrays
        from ...dsl.frontend import calls
        from ...dsl.traverse import expressions

        source, builder = function.source, self.builder
        span = builder.span = source.span(source.node)
        by_name = _keyword_only(function)
        named = dict(zip(by_name, values[len(values) - len(by_name) :], strict=True))
        result = calls.call(builder, Static(function), values[: len(values) - len(by_name)], named)
        name = source.function.__name__
        if not is_numeric(result) or result == Group(tuple, ()):
            raise CompileError(f"'{name}' must return a number or several, not {describe(result)}", span)
        body = tuple(builder.statements)
        writes = any(builder.arrays[each].decl.space == "global" for each in written_arrays(body))
        if writes or builder.cooperative or any(isinstance(each, ir.Query) for each in expressions(body)):
            hint = "use @ff.kernel to write to arrays, to ask for a thread's position, or to cooperate"
            raise CompileError(f"'{name}' must do nothing but compute its result", span, hint)
        return result

    def types(self, result: Value) -> tuple[Type, ...]:
        from ...dsl.frontend.coercion import natural_type
        from ...dsl.frontend.values import leaves

        return tuple(natural_type(self.builder, leaf) for leaf in leaves(result))

    def wider(self, a: Type, b: Type) -> Type:
        from ...dsl.frontend.coercion import promote

        return promote(self.builder, a, b)

    @property
    def watches(self) -> tuple[Watch, ...]:
        return tuple(self.builder.watches.values())


def are_current(watches: Sequence[Watch]) -> bool:
    for read, value in watches:
        if read() is not value and constant_key(read()) != constant_key(value):
            return False
    return True


def _keyword_only(function: Func[..., Any]) -> list[str]:
    return [p.name for p in function.source.signature.parameters.values() if p.kind is p.KEYWORD_ONLY]


def paths_of(value: Value) -> list[str]:
    """For each number in a value, the subscripts that reach it."""
    if not isinstance(value, Group):
        return [""]
    return [f"[{k}]{path}" for k, item in enumerate(value.items) for path in paths_of(item)]


def stored_types(
    computed: Sequence[Type], annotation: Any, arguments: Sequence[Argument]
) -> tuple[Type, ...]:
    """The element types of the results: as declared, or else as narrow as the floats that they came from."""
    declared = _annotation_leaves(annotation)
    floats = {each.type for each in arguments if each.is_array and each.type.is_float}

    def stored(type: Type, declared: Any) -> Type:
        sources = floats
        if isinstance(declared, TypeVar):
            sources = {a.type for a in arguments if a.is_array and a.parameter.annotation is declared}
        elif declared is not float and (fixed := as_type(declared)):
            return fixed
        common = next(iter(sources)) if len(sources) == 1 else type
        return common if common.computed is type else type

    return tuple(
        map(stored, computed, declared if len(declared) == len(computed) else [None] * len(computed))
    )


def _annotation_leaves(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is tuple:
        return [leaf for item in typing.get_args(annotation) for leaf in _annotation_leaves(item)]
    if isinstance(annotation, type) and hasattr(annotation, "_fields"):
        return [
            leaf for item in typing.get_type_hints(annotation).values() for leaf in _annotation_leaves(item)
        ]
    return [annotation]


class Inputs:
    """A call's arguments as parameters of a kernel that is being written."""

    def __init__(self, writer: Writer, arguments: Sequence[Argument]) -> None:
        self._writer, self._arguments = writer, arguments
        for each in arguments:
            if each.kind != "const":
                writer.parameter(each.name, array_of(each.type) if each.is_array else each.type)

    def at(self, axes_of_each: Sequence[Sequence[int]], indices: Sequence[str]) -> list[str]:
        """The text of each argument at one position, given the axes that each broadcast array has."""
        own_axes, texts = iter(axes_of_each), []
        for each in self._arguments:
            if each.kind == "each":
                texts.append(subscript(each.name, (indices[k] for k in next(own_axes))))
            else:
                texts.append(each.text(self._writer))
        return texts

    def loaded(self, axes_of_each: Sequence[Sequence[int]], indices: Sequence[str]) -> list[str]:
        """As `at`, with each element read into a variable."""
        pairs = zip(self._arguments, self.at(axes_of_each, indices), strict=True)
        return [self._writer.let(f"{a.name}_value", text) if a.kind == "each" else text for a, text in pairs]


def call_text(writer: Writer, function: Func[..., Any], values: Sequence[str]) -> str:
    by_name = _keyword_only(function)
    count = len(values) - len(by_name)
    named = (f"{name}={value}" for name, value in zip(by_name, values[count:], strict=True))
    callee = writer.outside(function.source.function.__name__, function)
    return f"{callee}({', '.join((*values[:count], *named))})"


def array_of(element: Type) -> Any:
    generic: Any = Array
    return generic[element]


def binder(name: str, function: Func[..., Any], skipped: int = 0) -> Callable[..., tuple[Any, ...]]:
    """A function that takes the arguments of `function`, and gives them in order. `inspect` is too slow."""
    signature = function.source.signature
    parameters = list(signature.parameters.values())[skipped:]
    bare = signature.replace(
        parameters=[p.replace(annotation=p.empty, default=p.empty) for p in parameters],
        return_annotation=signature.empty,
    )
    scope: dict[str, Any] = {}
    exec(f"def bind{bare}: return ({''.join(f'{p.name}, ' for p in parameters)})", scope)
    bind, original = scope["bind"], function.source.function
    bind.__defaults__, bind.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    bind.__qualname__ = name
    return typing.cast("Callable[..., tuple[Any, ...]]", bind)
