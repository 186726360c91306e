"""Calls to `ff.grad(func)`, and to functions with a custom rule.

Every call of a device function passes through here, so autodiff is imported only where it is used.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import ir
from ..build import Names, literal
from ..definitions import Func, Gradient, grad
from ..errors import CompileError
from ..types import F32, F64, Type
from ..vectors import Vector, vector
from . import functions
from .builder import Builder
from .coercion import coerce, is_weak, natural_type, to_expr
from .values import (
    ArrayRef,
    Group,
    Scalar,
    Static,
    Value,
    constant_of,
    describe,
    from_python,
    is_none,
    is_numeric,
    leaf_names,
    leaves,
    map_leaves,
    with_leaves,
)


def call(builder: Builder, func: Func[..., Any], given: Mapping[str, Value]) -> Value:
    if builder.differentiating:
        builder.watches[id(func), "rule"] = lambda: func.rule, func.rule
    if builder.differentiating and func.rule is not None:
        return _call_with_rule(builder, func, func.rule, given)
    return _call_itself(builder, func, given)


def _call_itself(builder: Builder, func: Func[..., Any], given: Mapping[str, Value]) -> Value:
    if isinstance(func, Gradient):
        return _call_gradient(builder, func, given)
    return functions.call(builder, func.source, given)


def make_gradient(builder: Builder, given: Mapping[str, Value]) -> Value:
    """`ff.grad(...)` inside a kernel."""
    func, argnum = given["func"], given["argnum"]
    positions: Any = (
        tuple(map(constant_of, argnum.items)) if isinstance(argnum, Group) else constant_of(argnum)
    )
    target: Any = func.value if isinstance(func, Static) else describe(func)
    try:
        return Static(grad(target, positions))
    except (TypeError, ValueError) as error:
        raise builder.error(str(error)) from None


def _is_float(builder: Builder, value: Value) -> bool:
    return is_numeric(value) and not isinstance(value, Group) and natural_type(builder, value).is_float


def _call_gradient(builder: Builder, gradient: Gradient, given: Mapping[str, Value]) -> Value:
    from ..autodiff.functions import slopes_of, without_rules

    name = gradient.source.function.__name__
    arguments = functions.as_declared(builder, gradient.source, given)
    inputs: list[ir.Var] = []

    def make_input(leaf: Value, hint: str) -> Value:
        if not is_numeric(leaf) or not (is_weak(leaf) or _is_float(builder, leaf)):
            raise builder.error(f"ff.grad({name}) needs a float for '{hint}', not {describe(leaf)}")
        expr = to_expr(builder, leaf) if _is_float(builder, leaf) else coerce(builder, leaf, F32)
        inputs.append(builder.temporary(expr, hint))
        return Scalar(inputs[-1])

    varied = list(dict.fromkeys(gradient.arguments))
    for argument in varied:
        value = arguments[argument]
        arguments[argument] = with_leaves(value, map(make_input, leaves(value), leaf_names(argument, value)))
    outer_arrays = set(builder.arrays)
    builder.differentiating += 1
    with builder.collect() as body:
        result = call(builder, gradient.of, arguments)
        if (
            not is_numeric(result)
            or isinstance(result, Group)
            or not (is_weak(result) or _is_float(builder, result))
        ):
            raise builder.error(
                f"ff.grad needs a function that returns one float, but {name}() gives {describe(result)}"
            )
        output = to_expr(builder, result) if _is_float(builder, result) else coerce(builder, result, F32)
    builder.differentiating -= 1
    own = {n: a.decl for n, a in builder.arrays.items() if n not in outer_arrays and a.decl.space == "local"}
    block, slopes = slopes_of(tuple(body), inputs, output, builder.names, builder.functions, own)
    builder.charge(len(block))
    builder.extend(block if builder.differentiating else without_rules(block))
    remaining = (Scalar(builder.temporary(slope)) for slope in slopes)
    found = {argument: with_leaves(arguments[argument], remaining) for argument in varied}
    results = tuple(found[argument] for argument in gradient.arguments)
    return Group(tuple, results) if isinstance(gradient.argnum, tuple) else results[0]


def _marker(builder: Builder, name: str, *args: ir.Expr) -> ir.Expr:
    key = name, *(arg.type for arg in args)
    if key not in builder.instances:
        params = tuple(builder.names.var("~t", arg.type) for arg in args)
        function = ir.Function(builder.names.fresh(name), params, (args[0].type,), (ir.Return(params[:1]),))
        builder.instances[key] = builder.functions[function.name] = function
    return ir.Call(builder.instances[key].name, args, args[0].type)


def _call_with_rule(
    builder: Builder, func: Func[..., Any], rule: Func[..., Any], given: Mapping[str, Value]
) -> Value:
    from ..autodiff.rules import DETACHED, WITH_SLOPE

    name = func.source.function.__name__
    declared = functions.as_declared(builder, func.source, given)
    arguments = {argument: builder.snapshot(value) for argument, value in declared.items()}
    if any(isinstance(leaf, ArrayRef) for value in arguments.values() for leaf in leaves(value)):
        raise builder.error(
            f"{name}() has a derivative rule, so it can't take arrays", "pass it the elements"
        )
    order, callers = builder.differentiating, builder.call_stack
    builder.differentiating = 0
    result = builder.snapshot(_call_itself(builder, func, arguments))
    if not _is_float(builder, result):
        raise builder.error(
            f"{name}() has a derivative rule, so it must return one float, not {describe(result)}"
        )
    # The rule is differentiated once less than its function, so calling that is no endless recursion.
    builder.differentiating, builder.call_stack = order - 1, [c for c in callers if c is not rule.source]
    renamed = dict(zip(rule.source.signature.parameters, arguments.values(), strict=True))
    slopes = builder.snapshot(call(builder, rule, renamed))
    builder.differentiating, builder.call_stack = order, callers
    total = _marker(builder, DETACHED, to_expr(builder, result))
    for argument, slope in _pair_slopes(builder, name, arguments, slopes):
        for leaf, part in zip(leaves(argument), leaves(slope), strict=True):
            if isinstance(leaf, Scalar) and _is_float(builder, leaf):
                along = to_expr(builder, leaf)
                total = builder.temporary(
                    _marker(builder, WITH_SLOPE, total, along, coerce(builder, part, total.type))
                )
    return Scalar(total)


def _pair_slopes(
    builder: Builder, name: str, arguments: Mapping[str, Value], slopes: Value
) -> list[tuple[Value, Value]]:
    """Each argument with its slope, leaving out those whose slope is None."""
    parts = slopes.items if len(arguments) > 1 and isinstance(slopes, Group) else (slopes,)
    pairs = [(a, s) for a, s in zip(arguments.values(), parts, strict=False) if not is_none(s)]
    if len(parts) != len(arguments) or not all(
        is_numeric(s) and len(list(leaves(a))) == len(list(leaves(s))) for a, s in pairs
    ):
        raise builder.error(
            f"the derivative rule of {name}() gives {describe(slopes)}",
            f"return a slope, or None, for each of: {', '.join(arguments)}",
        )
    return pairs


def call_on_host(gradient: Gradient, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    bound = gradient.source.signature.bind(*args, **keywords)
    bound.apply_defaults()
    if arrays := [name for name, value in bound.arguments.items() if isinstance(value, np.ndarray)]:
        raise TypeError(f"outside a kernel, {gradient!r} takes numbers, but '{arrays[0]}' is an array")
    try:
        return _evaluate(gradient, bound, F64)
    except CompileError:
        # Python's floats are doubles, but the function may hand them to one that takes f32.
        return _evaluate(gradient, bound, F32)


def _evaluate(gradient: Gradient, bound: inspect.BoundArguments, float_type: Type) -> Any:
    from ..autodiff.host import Evaluator

    builder = Builder(Names(), (1,), span=gradient.source.span(gradient.source.node))

    def widen(leaf: Value) -> Value:
        is_float = isinstance(leaf, Static) and isinstance(leaf.value, float)
        return Scalar(literal(leaf.value, float_type)) if isinstance(leaf, Static) and is_float else leaf

    given = {name: from_python(value) for name, value in bound.arguments.items()}
    given |= {
        p.name: map_leaves(given[p.name], widen) for p in gradient.source.parameters if p.kind == "value"
    }
    result = call(builder, gradient, given)
    evaluator = Evaluator()
    evaluator.run(tuple(builder.statements))

    def to_python(value: Value) -> Any:
        if not isinstance(value, Group):
            return evaluator.value(to_expr(builder, value))
        items = [to_python(item) for item in value.items]
        if value.kind is Vector:
            return vector(items[0].dtype, len(items))(*items)
        return tuple(items) if value.kind is tuple else value.kind(*items)

    return to_python(result)
