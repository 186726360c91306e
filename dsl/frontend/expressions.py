"""Python expressions to values."""

from __future__ import annotations

import ast
import functools
import operator
import types
from collections.abc import Callable, Sequence

import numpy as np

from .. import ir, language, suggestions
from ..analysis.usage import can_speculate
from ..build import negate, op
from ..types import BOOL
from ..vectors import Vector
from . import arrays, calls, tiles
from .arithmetic import MAX_CHAIN, apply, conjunction
from .builder import Builder
from .coercion import coerce, common_type, is_weak, natural_type, to_expr, truth, weak_expr
from .scope import MISSING, Scope, is_fixed_module
from .values import (
    ArrayRef,
    Group,
    Method,
    Scalar,
    ShapeOf,
    Static,
    Value,
    constant_key,
    constant_of,
    describe,
    from_python,
    is_immutable,
    is_numeric,
    leaves,
    spelling_of,
    structure_of,
    with_leaves,
)

BINARY_OPS: dict[type[ast.operator], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "shl",
    ast.RShift: "shr",
    ast.BitAnd: "bitand",
    ast.BitOr: "bitor",
    ast.BitXor: "bitxor",
}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_UNSUPPORTED: dict[type[ast.expr], tuple[str, str]] = {
    ast.List: ("a list", "use a tuple, or ff.local(type, n) for an array"),
    ast.Set: ("a set", "use a tuple"),
    ast.Dict: ("a dict", "use a NamedTuple"),
    ast.ListComp: ("a comprehension", "fill an ff.local array in a loop"),
    ast.GeneratorExp: ("a generator expression", "write a `for` loop"),
    ast.Lambda: ("`lambda`", "define it outside the kernel with @ff.func"),
    ast.NamedExpr: ("`:=`", "assign on a line of its own"),
    ast.Slice: ("a slice", "slice the array before passing it in, or add an offset to the index"),
    ast.JoinedStr: ("an f-string outside print()", "use a constant string"),
    ast.Starred: ("`*` in this place", "name each item"),
    ast.Yield: ("`yield`", "write the value to an array"),
}


def evaluate(scope: Scope, node: ast.expr) -> Value:
    builder = scope.builder
    builder.count_node()
    outer = builder.span
    scope.at(node)
    value = _evaluate(scope, node)
    builder.span = outer
    return value


def _evaluate(scope: Scope, node: ast.expr) -> Value:
    match node:
        case ast.Constant():
            return Static(node.value)
        case ast.Name():
            return scope.read(node.id)
        case ast.Tuple():
            return Group(tuple, tuple(evaluate_all(scope, node.elts)))
        case ast.BinOp():
            return binary(scope.builder, node.op, *evaluate_all(scope, (node.left, node.right)))
        case ast.UnaryOp():
            return _unary(scope, node)
        case ast.BoolOp():
            return _boolean(scope, node, as_condition=False)
        case ast.Compare():
            return _comparison(scope, evaluate(scope, node.left), node.ops, node.comparators)
        case ast.IfExp():
            arms = (functools.partial(evaluate, scope, arm) for arm in (node.body, node.orelse))
            return choose(scope.builder, condition(scope, node.test), *arms)
        case ast.Attribute():
            return _attribute(scope, evaluate(scope, node.value), node.attr)
        case ast.Subscript():
            return _subscript(scope, node)
        case ast.Call():
            return calls.evaluate_call(scope, node)
    what, hint = _UNSUPPORTED.get(type(node), ("this expression", "compute it on the host and pass it in"))
    raise scope.builder.error(f"{what} is not supported in a kernel", hint)


def evaluate_all(scope: Scope, nodes: Sequence[ast.expr], earlier: Sequence[Value] = ()) -> list[Value]:
    """Evaluate left to right, after `earlier`. Loads are kept ahead of the effects of later calls."""
    builder, values = scope.builder, list(earlier)
    for node in nodes:
        with builder.collect() as effects:
            value = evaluate(scope, node.value if isinstance(node, ast.Starred) else node)
        if not all(isinstance(stmt, ir.Assign) for stmt in effects):
            values = [builder.read_now(value) for value in values]
        builder.extend(effects)
        values += unpack(builder, value, None) if isinstance(node, ast.Starred) else (value,)
    return values


def unpack(builder: Builder, value: Value, count: int | None) -> tuple[Value, ...]:
    if isinstance(value, ShapeOf):
        value = arrays.whole_shape(builder, value.array, count)
    if not isinstance(value, Group) or count not in (None, len(value.items)):
        hint = "loop over its indices" if isinstance(value, ArrayRef) else _axis_hint(value)
        raise builder.error(
            f"can't unpack {describe(value)}" + (f" into {count} names" if count else ""), hint
        )
    return value.items


def condition(scope: Scope, node: ast.expr) -> ir.Expr:
    """An expression of which only the truth matters."""
    outer = scope.builder.span
    scope.at(node)
    value = (
        _boolean(scope, node, as_condition=True) if isinstance(node, ast.BoolOp) else evaluate(scope, node)
    )
    result = truth(scope.builder, value)
    scope.builder.span = outer
    return result


def binary(builder: Builder, operator_node: ast.operator, left: Value, right: Value) -> Value:
    if type(operator_node) not in BINARY_OPS:
        raise builder.error("`@` is not supported in a kernel", "for vectors, use ff.dot")
    return apply(builder, BINARY_OPS[type(operator_node)], (left, right))


def _unary(scope: Scope, node: ast.UnaryOp) -> Value:
    if isinstance(node.op, ast.Not):
        return Scalar(negate(condition(scope, node.operand)))
    operand = evaluate(scope, node.operand)
    if isinstance(node.op, ast.UAdd):
        return apply(scope.builder, "mul", (operand, Static(1)))
    return apply(scope.builder, "neg" if isinstance(node.op, ast.USub) else "invert", (operand,))


def choose(builder: Builder, test: ir.Expr, first: Callable[[], Value], second: Callable[[], Value]) -> Value:
    """`first() if test else second()`, running only the side that is taken."""
    if isinstance(test, ir.Literal):
        return first() if test.value else second()
    with builder.collect() as then:
        a = first()
    with builder.collect() as otherwise:
        b = second()
    if not (is_numeric(a) and is_numeric(b) and structure_of(a) == structure_of(b)):
        raise builder.error(f"a run-time condition can't choose between {describe(a)} and {describe(b)}")
    pairs = list(zip(leaves(a), leaves(b), strict=True))
    if not then and not otherwise and all(is_weak(x) and is_weak(y) for x, y in pairs):
        weak = [(weak_expr(x), weak_expr(y)) for x, y in pairs]
        if not can_speculate(*(arm for pair in weak for arm in pair)):
            test = builder.temporary(test, "~test")
        return with_leaves(a, (_weak_select(builder, test, *pair) for pair in weak))
    arms = [[coerce(builder, leaf, common_type(builder, pair)) for leaf in pair] for pair in pairs]
    if not then and not otherwise and can_speculate(*(arm for pair in arms for arm in pair)):
        test = builder.temporary(test, "~test") if len(arms) > 1 else test
        return with_leaves(a, (Scalar(op("select", test, *pair)) for pair in arms))
    results = [builder.names.var("~chosen", x.type) for x, _ in arms]
    for result, (x, y) in zip(results, arms, strict=True):
        then.append(ir.Assign(result, x, span=builder.span))
        otherwise.append(ir.Assign(result, y, span=builder.span))
    builder.emit(ir.If, test, tuple(then), tuple(otherwise))
    return with_leaves(a, map(Scalar, results))


def _weak_select(builder: Builder, test: ir.Expr, a: ir.Expr, b: ir.Expr) -> Scalar:
    def guarded(arm: ir.Expr, taken: ir.Expr) -> ir.Expr:
        """Both arms of a `select` may be evaluated, so a load in an inner choice's condition moves out."""
        if not isinstance(arm, ir.Op) or arm.op != "select" or can_speculate(arm):
            return arm
        inner = builder.temporary(op("and", taken, arm.args[0]), "~test")
        return ir.Op("select", (inner, *arm.args[1:]), arm.type)

    a, b = guarded(a, test), guarded(b, negate(test))
    return Scalar(ir.Op("select", (test, a, b), a.type if a.type.is_float else b.type), weak=True)


def _short_circuit(builder: Builder, name: str, left: ir.Expr, right: Callable[[], Value]) -> Value:
    """`left and right()` or `left or right()`, for a bool on the left."""
    if isinstance(left, ir.Literal):
        return right() if left.value == (name == "and") else Scalar(left)
    with builder.collect() as effects:
        value = right()
    if (
        not effects
        and structure_of(value) is None
        and is_numeric(value)
        and natural_type(builder, value) is BOOL
    ):
        return Scalar(op(name, left, to_expr(builder, value)))

    def replay() -> Value:
        builder.extend(effects)
        return value

    return choose(builder, left if name == "and" else negate(left), replay, lambda: Static(name == "or"))


def _boolean(scope: Scope, node: ast.BoolOp, as_condition: bool) -> Value:
    """As in Python, the result is the operand that decided it."""
    builder, name = scope.builder, "and" if isinstance(node.op, ast.And) else "or"

    def operand(part: ast.expr) -> Value:
        return Scalar(condition(scope, part)) if as_condition else evaluate(scope, part)

    def combine(left: Value, right: Callable[[], Value]) -> Value:
        if isinstance(left, Scalar) and left.expr.type is BOOL:
            return _short_circuit(builder, name, left.expr, right)
        kept = builder.share(left)
        test = truth(builder, kept)
        return choose(builder, test if name == "and" else negate(test), right, lambda: kept)

    result = operand(node.values[0])
    for count, part in enumerate(node.values[1:], start=1):
        left = builder.share(result) if count % MAX_CHAIN == 0 else result
        result = combine(left, functools.partial(operand, part))
    return result


def _comparison(scope: Scope, left: Value, tests: Sequence[ast.cmpop], rights: Sequence[ast.expr]) -> Value:
    builder = scope.builder
    left, right = evaluate_all(scope, rights[:1], (left,))
    if len(tests) == 1:
        return _compare(builder, tests[0], left, right)
    right = builder.share(right)
    first = truth(builder, _compare(builder, tests[0], left, right))
    return _short_circuit(builder, "and", first, lambda: _comparison(scope, right, tests[1:], rights[1:]))


def _compare(builder: Builder, test: ast.cmpop, left: Value, right: Value) -> Value:
    if isinstance(test, ast.Is | ast.IsNot):
        objects = [
            value.value for value in (left, right) if isinstance(value, Static) and not is_numeric(value)
        ]
        if not objects:
            raise builder.error(
                "`is` only compares things known at compile time, such as types and None", "use =="
            )
        return Static((len(objects) == 2 and objects[0] is objects[1]) == isinstance(test, ast.Is))
    if isinstance(test, ast.In | ast.NotIn):
        left = builder.share(left)
        items = unpack(builder, right, None)
        missing = conjunction(builder, (negate(_equal(builder, left, item)) for item in items))
        return Scalar(missing if isinstance(test, ast.NotIn) else negate(missing))
    if isinstance(test, ast.Eq | ast.NotEq):
        equal = _equal(builder, left, right)
        return Scalar(equal if isinstance(test, ast.Eq) else negate(equal))
    if isinstance(left, Group) or isinstance(right, Group):
        raise builder.error("tuples and vectors have no order in a kernel", "compare their components")
    return apply(builder, _COMPARISONS[type(test)], (left, right))


def _equal(builder: Builder, left: Value, right: Value) -> ir.Expr:
    if isinstance(left, Static) and isinstance(right, Static):
        if mutable := [value for value in (left, right) if not is_immutable(value.value)]:
            raise builder.error(
                f"{describe(mutable[0])} from outside can't be compared here",
                "pass it in, or make it a tuple",
            )
        return truth(builder, Static(bool(left.value == right.value)))
    if structure_of(left) is None and structure_of(right) is None:
        return truth(builder, apply(builder, "eq", (left, right)))
    if not (isinstance(left, Group) and isinstance(right, Group) and len(left.items) == len(right.items)):
        raise builder.error(f"can't compare {describe(left)} with {describe(right)}")
    return conjunction(builder, map(functools.partial(_equal, builder), left.items, right.items))


def _attribute(scope: Scope, owner: Value, name: str) -> Value:
    builder = scope.builder
    if isinstance(owner, ArrayRef):
        if name == "shape":
            return ShapeOf(owner)
        if name == "dtype":
            return Static(spelling_of(owner.element))
        if name == "size":
            return arrays.element_count(builder, owner)
    elif isinstance(owner, Group):
        if name in owner.field_names:
            return owner.items[owner.field_names.index(name)]
        if owner.kind is Vector and 2 <= len(name) <= 4 and set(name) <= set(owner.field_names):
            return Group(Vector, tuple(owner.items["xyzw".index(letter)] for letter in name))
        if name == "_replace" and hasattr(owner.kind, name):
            return Method(builder.snapshot(owner), name)
    elif isinstance(owner, Scalar) and name == "T":
        return tiles.lower(builder, "transpose", {"value": owner})
    elif isinstance(owner, Static) and type(owner.value) is int and name == "bit_length":
        return Method(owner, name)
    elif isinstance(owner, Static):
        read = functools.partial(getattr, owner.value, name, MISSING)
        fixed = isinstance(owner.value, types.ModuleType) and is_fixed_module(owner.value.__name__)
        value = read() if fixed else scope.watch((id(owner.value), "." + name), read)
        if value is not MISSING:
            return from_python(value)
    raise builder.error(
        f"{describe(owner)} has no attribute '{name}' in a kernel", _attribute_hint(owner, name)
    )


def _attribute_hint(owner: Value, name: str) -> str:
    if isinstance(owner, ArrayRef):
        return "it has shape, size and dtype; compute anything else from its elements"
    if isinstance(owner, Group) and owner.kind is Vector and name in language.__all__:
        return f"write ff.{name}(v)"
    if isinstance(owner, Group) and owner.kind is not tuple:
        if callable(getattr(owner.kind, name, None)):
            return "a kernel can't call methods, so make it an @ff.func that takes the value"
        return f"it has {', '.join(owner.field_names)}"
    if isinstance(owner, Static):
        is_ours = getattr(owner.value, "__name__", None) == "fourfold"
        return (suggestions.equivalent(name) if is_ours else "") or suggestions.closest(
            name, dir(owner.value)
        )
    return _axis_hint(owner)


def _axis_hint(value: Value) -> str:
    is_id = isinstance(value, Scalar) and isinstance(value.expr, ir.Query)
    return "ask for one axis at a time, as in ff.global_id(0), ff.global_id(1)" if is_id else ""


def component_index(builder: Builder, group: Group, index: Value) -> int:
    fixed = constant_of(index)
    if not isinstance(fixed, int):
        raise builder.error("this index must be an integer known at compile time", "loop with ff.unroll")
    if not -len(group.items) <= fixed < len(group.items):
        raise builder.error(f"the index {describe(Static(fixed))} is out of range for {describe(group)}")
    return fixed % len(group.items)


def _subscript(scope: Scope, node: ast.Subscript) -> Value:
    builder = scope.builder
    owner = evaluate(scope, node.value)
    if isinstance(node.slice, ast.Slice) and isinstance(owner, Group) and owner.kind is not Vector:
        parts = (node.slice.lower, node.slice.upper, node.slice.step)
        start, stop, step = (
            calls.constant_integer(builder, evaluate(scope, part), "a slice's bound") if part else None
            for part in parts
        )
        if step == 0:
            raise builder.error("the step of a slice must not be zero")
        return Group(tuple, owner.items[start:stop:step])
    owner, index = evaluate_all(scope, (node.slice,), (owner,))
    if isinstance(owner, ArrayRef):
        return arrays.load(builder, owner, arrays.indices_of(builder, owner, index))
    if isinstance(owner, ShapeOf):
        return arrays.extent(builder, owner.array, calls.constant_integer(builder, index, "an axis"))
    if isinstance(owner, Group):
        if constant_of(index) is None:
            return _look_up(builder, owner, index)
        return owner.items[component_index(builder, owner, index)]
    if isinstance(owner, Static) and isinstance(owner.value, list | dict) and isinstance(index, Static):
        return _outer_item(scope, owner.value, index.value)
    if isinstance(owner, Static) and isinstance(owner.value, list | np.ndarray):
        raise builder.error(
            f"{describe(owner)} from outside can't be indexed here", "pass it in, or make it a tuple"
        )
    raise builder.error(f"{describe(owner)} can't be indexed", "index every axis at once, as in a[i, j]")


def _outer_item(scope: Scope, container: object, key: object) -> Value:
    def read() -> object:
        try:
            return operator.getitem(container, key)  # type: ignore[call-overload]
        except (LookupError, TypeError):
            return MISSING

    value = scope.watch((id(container), "[]", constant_key(key)), read)
    if value is MISSING:
        raise scope.builder.error(f"there is no item {key!r}")
    return from_python(value)


def _look_up(builder: Builder, table: Group, index: Value) -> Value:
    """A run-time index into a tuple or vector, through a local array so that bounds are checked alike."""
    if not table.items or any(isinstance(item, Group) or not is_numeric(item) for item in table.items):
        raise builder.error(
            "a run-time index needs a tuple of numbers",
            "loop with ff.unroll, or pass the table in as an array",
        )
    element = common_type(builder, table.items)
    array = arrays.declare_scratch(builder, "~table", "local", element, Static(len(table.items)))
    builder.charge(len(table.items))
    for position, item in enumerate(table.items):
        arrays.store(builder, array, arrays.indices_of(builder, array, Static(position)), item)
    return builder.share(arrays.load(builder, array, arrays.indices_of(builder, array, index)))
