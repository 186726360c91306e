"""Device functions and kernels as the user wrote them, before they are compiled."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import numbers
import sys
import types
import typing
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from .errors import CompileError, Span
from .limits import MAX_BLOCK, MAX_NESTING, MAX_SOURCE_BYTES
from .types import CONST_MARK, Array, Const

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_First = TypeVar("_First")


@dataclass(frozen=True)
class Parameter:
    """`annotation` is the element type of an array, the Python type of a constant, or None if absent."""

    name: str
    kind: typing.Literal["array", "const", "value"]
    annotation: Any
    default: Any
    span: Span


class Source:
    """A Python function's text. It is taken when the function is defined, as the file may change later."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, types.FunctionType) or function.__name__ == "<lambda>":
            raise TypeError(f"expected a function defined with `def`, not {function!r}")
        self.function = function
        self.file = function.__code__.co_filename
        try:
            self._lines = inspect.findsource(function)[0]
        except OSError:
            self._lines = []
        self._enclosing = _enclosing_names(function)

    @functools.cached_property
    def node(self) -> ast.FunctionDef:
        code = self.function.__code__
        where = Span(self.file, code.co_firstlineno)
        text = "".join(self._lines)
        if len(text) > MAX_SOURCE_BYTES:
            raise CompileError(f"the source file is over the limit of {MAX_SOURCE_BYTES} characters", where)
        try:
            node = _definitions_in(text).get((code.co_firstlineno, code.co_name))
        except RecursionError:
            raise CompileError("the source file is nested too deeply for Python's `ast`", where) from None
        if node is None:
            raise CompileError(
                f"Python can't find the source of '{code.co_name}'",
                where,
                "define it with a plain `def` in a .py file, a notebook or IPython; "
                "code from exec() or an old interactive prompt keeps no source",
            )
        self._check_nesting(node)
        return node

    def _check_nesting(self, root: ast.AST) -> None:
        pending = [(root, 0)]
        while pending:
            node, depth = pending.pop()
            if depth > MAX_NESTING and isinstance(node, ast.expr | ast.stmt):
                message = f"this is nested deeper than the limit of {MAX_NESTING}"
                raise CompileError(message, self.span(node), "split it up with variables or device functions")
            pending += ((child, depth + 1) for child in ast.iter_child_nodes(node))

    def span(self, node: ast.expr | ast.stmt | ast.arg | ast.keyword) -> Span:
        text = self._lines[node.lineno - 1].rstrip("\r\n")
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        if text.isascii():
            return Span(self.file, node.lineno, node.col_offset, end or len(text), text)
        # `ast` counts UTF-8 bytes.
        encoded = text.encode()
        return Span(
            self.file,
            node.lineno,
            len(encoded[: node.col_offset].decode()),
            len(encoded[:end].decode()),
            text,
        )

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, follow_wrapped=False)

    @functools.cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        arguments = self.node.args
        if starred := arguments.vararg or arguments.kwarg:
            raise CompileError(
                "*args and **kwargs are not supported", self.span(starred), "name each argument"
            )
        nodes = (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
        if [node.arg for node in nodes] != list(self.signature.parameters):
            raise CompileError(
                f"this is no longer the source of '{self.function.__name__}'",
                self.span(self.node),
                "the file has changed since it was imported, so import it again",
            )
        return tuple(map(self._parameter, self.signature.parameters.values(), nodes))

    @functools.cached_property
    def returns(self) -> Any:
        return self._evaluate(self.signature.return_annotation, self.span(self.node.returns or self.node))

    def _parameter(self, parameter: inspect.Parameter, node: ast.arg) -> Parameter:
        span = self.span(node)
        annotation = self._evaluate(parameter.annotation, span)
        origin, args = typing.get_origin(annotation), typing.get_args(annotation)
        if annotation is Array or origin is Array:
            return Parameter(node.arg, "array", args[0] if args else None, parameter.default, span)
        if origin is typing.Annotated and CONST_MARK in args:
            return Parameter(
                node.arg, "const", None if annotation is Const else args[0], parameter.default, span
            )
        return Parameter(node.arg, "value", annotation, parameter.default, span)

    def _evaluate(self, annotation: Any, span: Span) -> Any:
        if not isinstance(annotation, str):
            return None if annotation is inspect.Parameter.empty else annotation
        try:
            return eval(annotation, self.function.__globals__, self._enclosing)
        except Exception as error:
            raise CompileError(f"can't evaluate the annotation: {error}", span) from None


def _enclosing_names(function: types.FunctionType) -> dict[str, Any]:
    """The locals that postponed annotations may name. They are no part of the function's closure."""
    names = {variable.__name__: variable for variable in getattr(function, "__type_params__", ())}
    texts = " ".join(text for text in function.__annotations__.values() if isinstance(text, str))
    frame: types.FrameType | None = sys._getframe()
    while texts and frame and "<locals>" in function.__qualname__:
        if frame.f_globals is function.__globals__ and frame.f_locals is not frame.f_globals:
            names = {name: value for name, value in frame.f_locals.items() if name in texts} | names
        frame = frame.f_back
    return names


@functools.lru_cache(maxsize=32)
def _definitions_in(text: str) -> dict[tuple[int, str], ast.FunctionDef]:
    """A file's functions, by first line and name. Parsing the whole file copes with any indentation."""
    try:
        # Python gave its warnings when it imported the file.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except SyntaxError:
        return {}
    return {
        ((node.decorator_list[0] if node.decorator_list else node).lineno, node.name): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    }


class Func(Generic[_Params, _Result]):
    """A device function. Called outside a kernel, it runs as plain Python."""

    rule: Func[..., Any] | None = None

    def __init__(self, function: Callable[_Params, _Result]) -> None:
        self.source = Source(function)
        self._function = function
        functools.update_wrapper(self, function)

    def derivative(self, rule: Callable[..., Any]) -> Func[..., Any]:
        """Decorates a function to use in place of this one's derivative.

        It takes the same arguments, and returns the slope along each: a tuple if there are several.
        """
        rule = rule if isinstance(rule, Func) else Func(rule)
        if len(rule.source.signature.parameters) != len(self.source.signature.parameters):
            raise TypeError(f"the derivative of {self!r} must take the arguments {self.source.signature}")
        self.rule = rule
        return rule

    def __call__(self, *args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        if kwargs and (launch := {"threads", "blocks"} & kwargs.keys() - {*self.source.signature.parameters}):
            raise TypeError(f"{self!r} can't be launched with {launch.pop()}=; decorate it with @ff.kernel")
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.source.function.__qualname__

    def __repr__(self) -> str:
        return f"<ff.func {self.source.function.__name__}>"


def func(function: Callable[_Params, _Result]) -> Func[_Params, _Result]:
    """Make a function callable from kernels. A parameter with no annotation takes any type."""
    return Func(function)


class Gradient(Func[..., Any]):
    """What `ff.grad` makes. It takes the arguments of `source`, and differentiates along `arguments`."""

    def __init__(self, of: Func[..., Any], argnum: int | tuple[int, ...]) -> None:
        self.source, self.of, self.argnum = of.source, of, argnum
        self.__name__ = self.__qualname__ = f"grad_{getattr(of, '__name__', '')}"
        self.__signature__ = of.source.signature
        names = list(of.source.signature.parameters)
        positions = argnum if isinstance(argnum, tuple) else (argnum,)
        if not positions or not all(type(position) is int for position in positions):
            raise TypeError(f"argnum must be an integer or a tuple of them, not {argnum!r}")
        if not all(0 <= position < len(names) for position in positions):
            raise ValueError(f"argnum={argnum} is out of range: {of!r} takes ({', '.join(names)})")
        self.arguments = tuple(names[position] for position in positions)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from .frontend.derivatives import call_on_host

        return call_on_host(self, args, kwargs)

    # Equal gradients make one instance of a kernel that takes them as a constant.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gradient) and (self.of, self.argnum) == (other.of, other.argnum)

    def __hash__(self) -> int:
        return hash((self.of, self.argnum))

    def __reduce__(self) -> Any:
        return Gradient, (self.of, self.argnum)

    def __repr__(self) -> str:
        return f"ff.grad({self.of!r}, {self.argnum})"


@overload
def grad(func: Callable[Concatenate[_First, _Params], Any]) -> Func[Concatenate[_First, _Params], _First]: ...
@overload
def grad(func: Func[_Params, Any], argnum: int | tuple[int, ...] = 0) -> Func[_Params, Any]: ...
def grad(func: Callable[..., Any], argnum: int | tuple[int, ...] = 0) -> Func[..., Any]:
    """The derivative of a device function that returns one float, along the argument at `argnum`.

    It is a device function with the same arguments. With a tuple as `argnum`, it returns a tuple.
    """
    if not isinstance(func, Func):
        raise TypeError(f"ff.grad takes a function decorated with @ff.func, not {func!r}")
    return Gradient(func, argnum)


BlockSpec = int | str | tuple[int | str, ...] | None


@dataclass(frozen=True)
class KernelDefinition:
    """`bindings` gives values to type variables and `Const` parameters, by name."""

    source: Source
    name: str
    block: BlockSpec = None
    fast_math: bool = False
    bindings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def type_variables(self) -> list[str]:
        annotations = (p.annotation for p in self.source.parameters if p.kind != "const")
        return list({found.__name__: None for found in annotations if isinstance(found, TypeVar)})

    @property
    def constants(self) -> list[Parameter]:
        return [parameter for parameter in self.source.parameters if parameter.kind == "const"]

    @property
    def unbound(self) -> list[str]:
        """What has to be specialised before the kernel can be compiled."""
        required = [p.name for p in self.constants if p.default is inspect.Parameter.empty]
        return [name for name in (*self.type_variables, *required) if name not in self.bindings]

    def block_shape(self, constants: Mapping[str, Any]) -> tuple[int, ...]:
        if self.block is None:
            return ()
        block = constants.get(self.block, self.block) if isinstance(self.block, str) else self.block
        sizes = block if isinstance(block, tuple) else (block,)
        shape = tuple(constants.get(size, size) if isinstance(size, str) else size for size in sizes)
        valid = 1 <= len(shape) <= 3 and all(isinstance(n, numbers.Integral) and int(n) > 0 for n in shape)
        if not valid or math.prod(map(int, shape)) > MAX_BLOCK:
            raise CompileError(
                f"block={shape[0] if len(shape) == 1 else shape!r} is not a block shape",
                self.source.span(self.source.node),
                f"give 1 to 3 positive integers or names of Const parameters, for up to {MAX_BLOCK} threads",
            )
        return tuple(map(int, shape))
