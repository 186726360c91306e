"""Calls: to Python's builtins, to types, and on to maths, intrinsics and device functions."""

from __future__ import annotations

import ast
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import ir, language, maths, ops, suggestions
from ..build import negate
from ..definitions import Func, grad
from ..types import F32, F64, Type, as_type, is_struct
from ..vectors import Vector, vector
from . import arrays, derivatives, expressions, functions, intrinsics
from .arithmetic import MAX_CHAIN, apply, conjunction, round_to_integer
from .builder import Builder
from .coercion import coerce_to, explicit_cast, field_annotations, natural_type, resolve_type, truth, type_of
from .scope import Scope
from .values import (
    NONE,
    ArrayRef,
    Group,
    GroupType,
    Method,
    Scalar,
    Static,
    Value,
    constant_of,
    describe,
    from_python,
    number_of,
    spelling_of,
)

Keywords = Mapping[str, Value]
_ROUNDINGS: dict[object, str] = {round: "round", math.floor: "floor", math.ceil: "ceil", math.trunc: "trunc"}
_OPS_OF_PYTHON: dict[object, str] = {
    **{getattr(math, name): name for name in ops.OPS if hasattr(math, name)},
    **{function: function.__name__ for function in (abs, min, max, pow)},
    math.fabs: "abs",
}


def constant_integer(builder: Builder, value: Value, what: str) -> int:
    fixed = constant_of(value)
    if not isinstance(fixed, int):
        raise builder.error(
            f"{what} must be an integer known at compile time", "use a literal, or a Const[int] parameter"
        )
    return int(fixed)


def evaluate_call(scope: Scope, node: ast.Call) -> Value:
    builder = scope.builder
    callee = expressions.evaluate(scope, node.func)
    if any(keyword.arg is None for keyword in node.keywords):
        raise builder.error("** is not supported in a call", "name each argument")
    if isinstance(callee, Static) and callee.value is print:
        return _print(scope, node)
    if isinstance(callee, Static) and not _is_callable(callee.value):
        # What is wrong with the callee says more than what may be wrong with its arguments.
        raise _uncallable(builder, callee)
    values = expressions.evaluate_all(scope, [*node.args, *(keyword.value for keyword in node.keywords)])
    positional = len(values) - len(node.keywords)
    keywords = {
        str(keyword.arg): value for keyword, value in zip(node.keywords, values[positional:], strict=True)
    }
    if isinstance(callee, Static) and isinstance(callee.value, language.Intrinsic):
        arguments = bind(builder, callee.value.name, callee.value.signature, values[:positional], keywords)
        name_hint = target.id if isinstance(target := scope.targets.get(node), ast.Name) else "~array"
        return intrinsics.lower(scope, callee.value.name, arguments, name_hint)
    return call(builder, callee, values[:positional], keywords)


def bind(
    builder: Builder, name: str, signature: inspect.Signature, args: Sequence[Value], keywords: Keywords
) -> dict[str, Value]:
    try:
        given = signature.bind(*args, **keywords).arguments
    except TypeError as error:
        raise builder.error(f"{name}(): {error}") from None
    return {
        p.name: given[p.name] if p.name in given else from_python(p.default)
        for p in signature.parameters.values()
    }


def call(builder: Builder, callee: Value, args: Sequence[Value], keywords: Keywords) -> Value:
    if isinstance(callee, Method):
        return _method(builder, callee, args, keywords)
    if not isinstance(callee, Static):
        raise builder.error(f"{describe(callee)} can't be called")
    target = callee.value
    name = getattr(target, "__name__", None) or describe(callee)
    if isinstance(target, Func):
        return derivatives.call(builder, target, bind(builder, name, target.source.signature, args, keywords))
    if target is grad:
        return derivatives.make_gradient(
            builder, bind(builder, name, inspect.signature(grad), args, keywords)
        )
    if isinstance(target, ir.Function):
        return functions.call_compiled(builder, target, args)
    if is_struct(target):
        fields = bind(builder, name, inspect.signature(target), args, keywords)
        return _make_struct(builder, target, fields.values())
    handler = _handler_for(target)
    if handler is None:
        raise _uncallable(builder, callee)
    if keywords:
        raise builder.error(f"{name}() takes no keyword arguments in a kernel")
    try:
        inspect.signature(handler).bind(builder, *args)
    except TypeError:
        raise builder.error(f"{name}() does not take {_arguments(len(args))} in a kernel") from None
    return handler(builder, *args)


def _arguments(count: int) -> str:
    return "1 argument" if count == 1 else f"{count} arguments"


def _is_callable(target: object) -> bool:
    known = isinstance(target, Func | ir.Function | language.Intrinsic) or is_struct(target)
    return known or target is grad or _handler_for(target) is not None


def _uncallable(builder: Builder, callee: Static) -> Exception:
    target, hint = callee.value, "use the maths in `ff` or `math`, or compute it outside the kernel"
    if target is range or target is language.unroll:
        hint = "it only works as the subject of a `for` loop"
    elif any(target is function for function in (enumerate, reversed, zip)):
        hint = "loop over a range, and index with its counter"
    elif isinstance(target, language.Intrinsic):
        hint = "give a function of two values that is decorated with @ff.func"
    elif (module := str(getattr(target, "__module__", ""))).startswith("fourfold.kernels_src"):
        hint = "an op takes whole arrays, so call it outside the kernel and pass the result in"
    elif hasattr(target, "specialize"):
        hint = "only the host launches kernels; put the code that they share in an @ff.func"
    elif isinstance(target, np.ufunc) or module.partition(".")[0] in ("numpy", "torch"):
        hint = _instead_of_array_function(str(getattr(target, "__name__", ""))) or hint
    elif inspect.isfunction(getattr(target, "__wrapped__", target)):
        hint = "decorate it with @ff.func, or call it outside the kernel and use the result"
    return builder.error(
        f"{describe(callee)} can't be called from a kernel", hint if callable(target) else ""
    )


def _instead_of_array_function(name: str) -> str:
    if name in ("zeros", "empty", "ones", "array"):
        return "use a tuple, or ff.local(type, n) for an array"
    ours = name.replace("arc", "a")
    return f"use ff.{ours}" if ours in maths.__all__ else suggestions.equivalent(name)


def _handler_for(target: Any) -> Callable[..., Value] | None:
    if isinstance(target, maths.Builtin):
        return functools.partial(_operation, target.info.name)
    if isinstance(target, GroupType) or (isinstance(target, type) and issubclass(target, Vector)):
        return functools.partial(_construct, target)
    if target is int:
        return lambda builder, value: round_to_integer(builder, "trunc", value)
    if target is float:
        return _float
    if (scalar := as_type(target)) is not None:
        return functools.partial(_cast, scalar)
    if not inspect.isbuiltin(target) and target is not type and target is not vector:
        return None
    if target in _ROUNDINGS:
        return lambda builder, value: round_to_integer(builder, _ROUNDINGS[target], value)
    if target in _SPECIAL:
        return _SPECIAL[target]
    if target in (math.pow, math.fabs):
        return lambda builder, *args: _operation(
            _OPS_OF_PYTHON[target], builder, *(_float(builder, a) for a in args)
        )
    return functools.partial(_operation, _OPS_OF_PYTHON[target]) if target in _OPS_OF_PYTHON else None


def _float(builder: Builder, value: Value) -> Value:
    """Python's `float` sets no width, so it does not narrow what has one."""
    if isinstance(value, Group) and value.kind is Vector:
        return Group(Vector, tuple(_float(builder, item) for item in value.items))
    if isinstance(value, Static) and isinstance(value.value, str):
        try:
            return Static(float(value.value))
        except ValueError as error:
            raise builder.error(str(error)) from None
    if number_of(value) is not None:
        return apply(builder, "mul", (value, Static(1.0)))
    source = natural_type(builder, value)
    return value if source.is_float else explicit_cast(builder, value, F64 if source.size == 8 else F32)


def _operation(name: str, builder: Builder, *args: Value) -> Value:
    if name in ("min", "max") and args:
        return _fold_items(
            builder, name, expressions.unpack(builder, args[0], None) if len(args) == 1 else args
        )
    if len(args) != ops.OPS[name].arity:
        raise builder.error(f"{name}() takes {_arguments(ops.OPS[name].arity)}, not {len(args)}")
    return apply(builder, name, args)


def _fold_items(builder: Builder, name: str, items: Sequence[Value]) -> Value:
    if not items:
        raise builder.error(f"{name}() of an empty tuple")
    result = items[0]
    for count, item in enumerate(items[1:], start=1):
        result = apply(builder, name, (builder.share(result) if count % MAX_CHAIN == 0 else result, item))
    return result


def _cast(to: Type, builder: Builder, value: Value) -> Value:
    if isinstance(value, Group) and value.kind is Vector:
        return Group(Vector, tuple(explicit_cast(builder, item, to) for item in value.items))
    return explicit_cast(builder, value, to)


def _vector_type(builder: Builder, element: Value, length: Value) -> Value:
    spelling = element.value if isinstance(element, Static) else describe(element)
    try:
        return Static(vector(spelling, constant_integer(builder, length, "a vector's length")))
    except TypeError as error:
        raise builder.error(str(error)) from None


def _make_struct(builder: Builder, struct: type, fields: Iterable[Value]) -> Value:
    pairs = zip(fields, field_annotations(builder, struct), strict=True)
    return Group(struct, tuple(functions.as_annotated(builder, *pair, {}) for pair in pairs))


def _construct(spelling: object, builder: Builder, *args: Value) -> Value:
    made = resolve_type(builder, spelling, {})
    assert isinstance(made, GroupType)
    if made.kind is not Vector:
        return coerce_to(builder, Group(tuple, args), made)
    items = [item for arg in args for item in (arg.items if isinstance(arg, Group) else (arg,))]
    if len(items) == 1:
        items = [builder.share(items[0])] * len(made.items)
    if len(items) != len(made.items):
        raise builder.error(f"this vector has {len(made.items)} components, not {len(items)}")
    element = made.items[0]
    assert isinstance(element, Type)
    return Group(Vector, tuple(explicit_cast(builder, item, element) for item in items))


def _method(builder: Builder, method: Method, args: Sequence[Value], keywords: Keywords) -> Value:
    owner = method.owner
    if isinstance(owner, Static) and not args and not keywords:
        return Static(owner.value.bit_length())
    if not isinstance(owner, Group) or args or not set(keywords) <= set(owner.field_names):
        raise builder.error(f"wrong arguments for {method.name}()")
    return _make_struct(builder, owner.kind, map(keywords.get, owner.field_names, owner.items))


def _length(builder: Builder, value: Value) -> Value:
    if isinstance(value, ArrayRef):
        return arrays.extent(builder, value, 0)
    return Static(len(expressions.unpack(builder, value, None)))


def _sum(builder: Builder, items: Value) -> Value:
    listed = expressions.unpack(builder, items, None)
    return _fold_items(builder, "add", listed if len(listed) > 1 else (Static(0), *listed))


def _all(builder: Builder, items: Value) -> Value:
    return Scalar(
        conjunction(builder, (truth(builder, item) for item in expressions.unpack(builder, items, None)))
    )


def _any(builder: Builder, items: Value) -> Value:
    misses = (negate(truth(builder, item)) for item in expressions.unpack(builder, items, None))
    return Scalar(negate(conjunction(builder, misses)))


def _divmod(builder: Builder, a: Value, b: Value) -> Value:
    operands = builder.share(a), builder.share(b)
    return Group(tuple, (apply(builder, "floordiv", operands), apply(builder, "mod", operands)))


def _log(builder: Builder, x: Value, base: Value | None = None) -> Value:
    natural = apply(builder, "log", (x,))
    return natural if base is None else apply(builder, "div", (natural, apply(builder, "log", (base,))))


_SPECIAL: dict[object, Callable[..., Value]] = {
    len: _length,
    sum: _sum,
    all: _all,
    any: _any,
    divmod: _divmod,
    type: lambda builder, value: Static(spelling_of(type_of(builder, value))),
    vector: _vector_type,
    math.log: _log,
    math.degrees: lambda builder, x: apply(builder, "mul", (x, Static(math.degrees(1.0)))),
    math.radians: lambda builder, x: apply(builder, "mul", (x, Static(math.radians(1.0)))),
}


def _print(scope: Scope, node: ast.Call) -> Value:
    builder = scope.builder
    if node.keywords:
        raise builder.error("print() takes no keyword arguments in a kernel")
    pieces, values = [""], []

    def add(value: Value) -> None:
        if isinstance(value, Group):
            for position, item in enumerate(value.items):
                pieces[-1] += ", " if position else "("
                add(item)
            pieces[-1] += ")"
        elif isinstance(value, Static):
            pieces[-1] += str(value.value)
        else:
            values.append(builder.temporary(explicit_cast(builder, value, natural_type(builder, value)).expr))
            pieces.append("")

    # The arguments are evaluated outside the debug block, as they may have effects.
    for position, argument in enumerate(node.args):
        pieces[-1] += " " if position else ""
        for part in argument.values if isinstance(argument, ast.JoinedStr) else (argument,):
            if isinstance(part, ast.FormattedValue) and part.format_spec is not None:
                raise builder.error(
                    "print() has no format specifications in a kernel", "print the bare value"
                )
            add(expressions.evaluate(scope, part.value if isinstance(part, ast.FormattedValue) else part))
    builder.emit(ir.Debug, (ir.Print(tuple(pieces), tuple(values), span=builder.span),))
    return NONE
