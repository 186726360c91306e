"""Device functions: each is compiled for the arguments that it is called with."""

from __future__ import annotations

import typing
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from .. import ir
from ..analysis.usage import exits_of, falls_through
from ..analysis.webs import rename_webs
from ..definitions import Parameter, Source
from ..errors import NOWHERE, CompileError
from ..inlining import inline_call, remove_returns
from ..limits import MAX_CALL_DEPTH
from ..traverse import at_span, expand, expressions, statements
from ..types import Type, as_type
from ..vectors import Vector
from . import calls
from . import statements as python_statements
from .builder import Builder
from .coercion import (
    coerce_to,
    common_type,
    field_annotations,
    is_provisional,
    is_weak,
    resolve_type,
    to_expr,
    type_of,
)
from .scope import RESULT, Scope, is_builtin
from .values import (
    NONE,
    ArrayRef,
    Group,
    Scalar,
    Static,
    Value,
    ValueType,
    constant_key,
    constant_of,
    describe,
    describe_type,
    is_none,
    is_numeric,
    leaf_names,
    leaves,
    with_leaves,
)

# No target's limit is lower. A function with more is inlined.
_MAX_PARAMETERS = 255
_PURE_STATEMENTS = (ir.Assign, ir.If, ir.For, ir.While, ir.Break, ir.Continue, ir.Return)
_MAX_PROBES, _MAX_PASSES = 8, 20
# What a bare `return` inside a run-time branch assigns.
_NOTHING = Group(tuple, ())


@dataclass
class Body:
    """A compiled body. Each of its returns comes just after `result` has been assigned."""

    statements: ir.Block
    result: Value


def compile_body(
    builder: Builder, source: Source, arguments: Mapping[str, Value], type_variables: dict[str, ValueType]
) -> Body:
    """Compile a function as often as it takes for the types of its variables to settle."""
    if source in builder.call_stack or len(builder.call_stack) > MAX_CALL_DEPTH:
        what = (
            "calls itself" if source in builder.call_stack else f"is called more than {MAX_CALL_DEPTH} deep"
        )
        raise builder.error(
            f"'{source.function.__name__}' {what}", "a GPU has no call stack, so write it as a loop"
        )
    key, provisional = _instance_key(builder, source, arguments), _any_provisional(arguments)
    probing = provisional or key not in builder.slot_facts
    facts = builder.slot_facts.setdefault(key, {})
    call_site, expansion = builder.span, builder.expansion
    builder.call_stack.append(source)
    for count in range(_MAX_PASSES):
        builder.expansion = expansion
        scope = Scope(builder, source, type_variables, facts, probing)
        with builder.collect() as block:
            scope.at(source.node)
            for name, value in arguments.items():
                scope.bind(name, value)
            python_statements.compile_block(scope, source.node.body)
            scope.at(source.node)
            result = _result_of(scope, tuple(block))
        probing = probing and scope.learnt_a_type and count < _MAX_PROBES
        # A caller that is still probing wants only the type of the result.
        if not scope.needs_another_pass or (provisional and not probing):
            builder.call_stack.pop()
            builder.span = call_site
            return Body(tuple(block), result)
    raise builder.error(
        "the types of this function's variables do not settle", "start them with casts, as f64(0)"
    )


def _any_provisional(arguments: Mapping[str, Value]) -> bool:
    return any(is_provisional(leaf) for value in arguments.values() for leaf in leaves(value))


def _result_of(scope: Scope, block: ir.Block) -> Value:
    if scope.returned is not None:
        return scope.returned
    if not scope.has_variable(RESULT) or scope.returns_nothing:
        return NONE
    if falls_through(block):
        raise scope.builder.error("this function can end without returning a value", "end it with a `return`")
    scope.forget((RESULT,))
    return scope.read(RESULT)


def give_back(scope: Scope, value: Value) -> None:
    """`return value`."""
    builder = scope.builder
    if scope.source is builder.kernel and not is_none(value):
        raise builder.error("a kernel can't return a value", "write it to an array argument")
    value = as_annotated(builder, value, scope.source.returns, scope.type_variables)
    if not scope.depth and not scope.has_variable(RESULT):
        scope.returned = builder.snapshot(value)
    elif not is_numeric(value) and not is_none(value):
        raise builder.error(f"{describe(value)} can't be returned from inside a run-time branch or loop")
    elif scope.has_variable(RESULT) and is_none(value) != scope.returns_nothing:
        raise builder.error("only some of this function's returns give a value", "return a value from each")
    else:
        scope.returns_nothing = is_none(value)
        scope.bind(RESULT, _NOTHING if is_none(value) else value)
    builder.emit(ir.Return)


def _is_declared(annotation: Any, type_variables: Mapping[str, ValueType]) -> bool:
    """Whether an annotation names one type. `Any` and unbound type variables take what they are given."""
    if isinstance(annotation, TypeVar):
        return annotation.__name__ in type_variables
    if typing.get_origin(annotation) is tuple:
        return all(_is_declared(item, type_variables) for item in typing.get_args(annotation))
    return all(annotation is not loose for loose in (None, Any, tuple)) and not typing.get_origin(annotation)


def _instance_key(builder: Builder, source: Source, arguments: Mapping[str, Value]) -> Hashable:
    def key(value: Value) -> Hashable:
        if isinstance(value, Group):
            return value.kind, tuple(map(key, value.items))
        if isinstance(value, Scalar):
            return value.expr if isinstance(value.expr, ir.Literal) else (value.expr.type, value.weak)
        if isinstance(value, ArrayRef):
            # The shape of a shared or local array is a constant to the function.
            decl = builder.arrays[value.names[0]].decl
            return "array", value.element, None if decl.space == "global" else decl.shape
        return constant_key(value.value) if isinstance(value, Static) else value

    return source, builder.differentiating, tuple(map(key, arguments.values()))


def _bind_type_variables(
    builder: Builder, source: Source, given: Mapping[str, Value]
) -> dict[str, ValueType]:
    """An array decides a type variable. Without one, its values meet as an operator's operands do."""
    uses: dict[str, list[Value]] = {}
    for parameter in source.parameters:
        if parameter.kind != "const" and isinstance(parameter.annotation, TypeVar):
            uses.setdefault(parameter.annotation.__name__, []).append(given[parameter.name])

    def decide(values: list[Value]) -> ValueType:
        if array := next((value for value in values if isinstance(value, ArrayRef)), None):
            return array.element
        if groups := [value for value in values if isinstance(value, Group)]:
            return type_of(builder, min(groups, key=lambda group: sum(map(is_weak, leaves(group)))))
        return common_type(builder, values)

    return {name: decide(values) for name, values in uses.items()}


def _check_argument(
    builder: Builder, parameter: Parameter, value: Value, types: dict[str, ValueType]
) -> Value:
    if parameter.kind == "const":
        if any(isinstance(leaf, Scalar) and constant_of(leaf) is None for leaf in leaves(value)):
            raise builder.error(f"'{parameter.name}' is a Const, but its value is not known at compile time")
        return as_constant(builder, parameter, value)
    annotation = parameter.annotation
    if parameter.kind == "array":
        declared = resolve_type(builder, annotation, types) if _is_declared(annotation, types) else None
        if not isinstance(value, ArrayRef) or declared not in (None, value.element):
            got = _describe_array(value.element) if isinstance(value, ArrayRef) else describe(value)
            raise builder.error(f"'{parameter.name}' takes {_describe_array(declared)}, not {got}")
        return value
    return as_annotated(builder, value, annotation, types)


def _describe_array(element: ValueType | None) -> str:
    if element is None:
        return "an array"
    return (
        f"an array of {element}"
        if isinstance(element, Type)
        else f"an array with {describe_type(element)} each"
    )


def as_constant(builder: Builder, parameter: Parameter, value: Value) -> Value:
    """`Const[int]` and `Const[float]` adapt like literals, but `Const[u32]` and the like have that type."""
    if not isinstance(parameter.annotation, Type):
        return value
    return as_annotated(builder, value, parameter.annotation, {})


def as_annotated(builder: Builder, value: Value, annotation: Any, types: Mapping[str, ValueType]) -> Value:
    if is_none(value) or not _is_declared(annotation, types):
        return value
    # A struct with a field of any type is generic, and its fields were converted when it was made.
    if (
        isinstance(value, Group)
        and value.kind is annotation
        and Any in field_annotations(builder, annotation)
    ):
        return value
    # Such as `mode: str`: what is no number exists only at compile time, and needs no conversion.
    is_class = isinstance(annotation, type) and as_type(annotation) is None
    if is_class and not issubclass(annotation, tuple) and not is_numeric(value):
        return value
    # A generic value is computed with, so a storage type must not round it.
    computed = {name: found.computed if isinstance(found, Type) else found for name, found in types.items()}
    return coerce_to(builder, value, resolve_type(builder, annotation, computed))


def as_declared(builder: Builder, source: Source, given: Mapping[str, Value]) -> dict[str, Value]:
    """The arguments of a call, in the types that the function takes them in."""
    types = _bind_type_variables(builder, source, given)
    return {p.name: _check_argument(builder, p, given[p.name], types) for p in source.parameters}


def call(builder: Builder, source: Source, given: Mapping[str, Value]) -> Value:
    types = _bind_type_variables(builder, source, given)
    passed: dict[ir.Var, ir.Expr] = {}

    def pass_leaf(leaf: Value, hint: str) -> Value:
        if not isinstance(leaf, Scalar) or is_provisional(leaf):
            return leaf
        expr = to_expr(builder, leaf)
        passed[param := builder.names.var(hint, expr.type)] = expr
        return Scalar(param)

    arguments: dict[str, Value] = {}
    for parameter in source.parameters:
        value = _check_argument(builder, parameter, given[parameter.name], types)
        if parameter.kind != "const":
            value = with_leaves(value, map(pass_leaf, leaves(value), leaf_names(parameter.name, value)))
        arguments[parameter.name] = value
    if _any_provisional(arguments):
        return _compile_callee(builder, source, arguments, types).result
    key = _instance_key(builder, source, arguments)
    if key not in builder.instances:
        body = _compile_callee(builder, source, arguments, types)
        if not _stands_alone(body) or len(passed) > _MAX_PARAMETERS:
            # Removing early returns could hide a read of an unassigned variable.
            if ir.Return in exits_of(stmt for stmt in body.statements if stmt.BLOCKS):
                rename_webs(body.statements, tuple(passed))
            builder.extend(ir.Assign(param, expr, span=builder.span) for param, expr in passed.items())
            builder.extend(remove_returns(body.statements, builder.names))
            return body.result
        made = _as_function(builder, source.function.__name__, tuple(passed), body)
        if is_builtin(source):
            # It serves every call, so it belongs to the line of none.
            made = replace(made, body=at_span(made.body, NOWHERE), span=NOWHERE)
            builder.functions[made.name] = made
        builder.instances[key] = made
    function = builder.instances[key]
    return Scalar(ir.Call(function.name, tuple(passed.values()), function.results[0]))


def _compile_callee(
    builder: Builder, source: Source, arguments: dict[str, Value], types: dict[str, ValueType]
) -> Body:
    call_site = builder.span
    try:
        return compile_body(builder, source, arguments, types)
    except CompileError as error:
        kinds = [value.kind for value in arguments.values() if isinstance(value, Group)]
        if is_builtin(source) and Vector not in kinds:
            given = " and ".join(map(describe, arguments.values()))
            message = f"ff.{source.function.__name__} can't take {given}"
            raise CompileError(message, call_site, "it takes vectors, such as ff.vec3(x, y, z)") from None
        if error.span != call_site and call_site.line:
            error.callers.append(f"in {source.function.__name__}(), called at {call_site}")
        raise


def _is_pure(block: ir.Block) -> bool:
    return all(isinstance(stmt, _PURE_STATEMENTS) for stmt in statements(block)) and not any(
        isinstance(expr, ir.Load | ir.Query | ir.Dimension) for expr in expressions(block)
    )


def _stands_alone(body: Body) -> bool:
    """Whether a body can be a function on every target."""
    return (
        isinstance(body.result, Scalar) and isinstance(body.result.expr, ir.Var) and _is_pure(body.statements)
    )


def _as_function(builder: Builder, name: str, params: tuple[ir.Var, ...], body: Body) -> ir.Function:
    results = tuple(to_expr(builder, leaf) for leaf in leaves(body.result))

    def return_results(stmt: ir.Stmt) -> tuple[ir.Stmt]:
        return (ir.Return(results, span=stmt.span) if isinstance(stmt, ir.Return) else stmt,)

    block = rename_webs(expand(body.statements, return_results), params)
    span = next((stmt.span for stmt in block if stmt.span.line), builder.span)
    function = ir.Function(
        builder.names.fresh(name), params, tuple(result.type for result in results), block, span
    )
    builder.functions[function.name] = function
    return function


def combiner(
    builder: Builder, callee: Value, example: Value, sides: Sequence[str] = ("left", "right")
) -> str:
    """A function that applies `callee` to a value like `example` for each of `sides`."""
    params: list[ir.Var] = []

    def operand(side: str) -> Value:
        types = (to_expr(builder, leaf).type for leaf in leaves(example))
        own = list(map(builder.names.var, leaf_names(side, example), types))
        params.extend(own)
        return with_leaves(example, map(Scalar, own))

    with builder.collect() as block:
        combined = calls.call(builder, callee, [operand(side) for side in sides], {})
        result = coerce_to(builder, combined, type_of(builder, example))
        builder.emit(ir.Return)
    if not _is_pure(tuple(block)):
        raise builder.error(
            "the function of a reduction or scan must depend on its two arguments alone",
            "it can't use arrays or thread positions, or anything that prints or can fail",
        )
    return _as_function(builder, "combine", tuple(params), Body(tuple(block), result)).name


def call_compiled(builder: Builder, combiner: ir.Function, args: Sequence[Value]) -> Value:
    """Apply a combiner that is already IR. Its result has the structure of its first argument."""
    scalars = tuple(to_expr(builder, leaf) for arg in args for leaf in leaves(arg))
    if len(combiner.results) == 1:
        return with_leaves(args[0], iter([Scalar(ir.Call(combiner.name, scalars, combiner.results[0]))]))
    block, results = inline_call(combiner, scalars, builder.names)
    builder.extend(block)
    return with_leaves(args[0], map(Scalar, results))
