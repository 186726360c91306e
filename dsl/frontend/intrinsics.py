"""The meaning of each intrinsic that `language` declares."""

from __future__ import annotations

import functools
from collections.abc import Callable

from .. import ir, maths
from ..build import bitcast, cast, op
from ..errors import error_class
from ..limits import MAX_RANK
from ..types import BOOL, I32, U8, U32, Type
from . import arrays, calls, functions, tiles
from .builder import Builder
from .coercion import coerce, explicit_cast, resolve_type, to_expr, truth, wrap_to
from .scope import Scope
from .values import (
    NONE,
    ArrayRef,
    Scalar,
    Static,
    Value,
    ValueType,
    describe,
    is_none,
    leaves,
    map_leaves,
    with_leaves,
)

Handler = Callable[..., Value]
HANDLERS: dict[str, Handler] = {}


def lower(scope: Scope, name: str, arguments: dict[str, Value], name_hint: str) -> Value:
    if name in ("shared", "local"):
        scope.builder.cooperative |= name == "shared"
        element = _type_argument(scope.builder, arguments["type"])
        space: ir.Space = "shared" if name == "shared" else "local"
        return arrays.declare_scratch(scope.builder, name_hint, space, element, arguments["shape"])
    if name.startswith("tile."):
        return tiles.lower(scope.builder, name.removeprefix("tile."), arguments)
    return HANDLERS[name](scope.builder, *arguments.values())


def _type_argument(builder: Builder, value: Value) -> ValueType:
    if not isinstance(value, Static):
        raise builder.error(f"expected a type such as f32, not {describe(value)}")
    return resolve_type(builder, value.value, {})


def _scalar_type_argument(builder: Builder, value: Value) -> Type:
    found = _type_argument(builder, value)
    if not isinstance(found, Type):
        raise builder.error("expected a scalar type such as f32")
    return found


def _array_argument(builder: Builder, value: Value) -> ArrayRef:
    if not isinstance(value, ArrayRef):
        raise builder.error(f"expected an array, not {describe(value)}", "pass the array and the index apart")
    return value


def _position(what: str, builder: Builder, axis: Value) -> Value:
    number = calls.constant_integer(builder, axis, "an axis")
    within_block = what in ("thread_id", "block_size")
    rank = len(builder.block) if within_block else MAX_RANK
    if not 0 <= number < rank:
        hint = "give the block more axes, as in @ff.kernel(block=(16, 16))" if within_block else ""
        raise builder.error(
            f"ff.{what} takes an axis from 0 to {rank - 1} here, not {describe(Static(number))}", hint
        )
    builder.cooperative |= within_block or what == "block_id"
    return Static(builder.block[number]) if what == "block_size" else Scalar(ir.Query(what, number))


def _subgroup_query(what: str, builder: Builder) -> Value:
    builder.cooperative = True
    return Scalar(ir.Query(what))


def _barrier(orders_global: bool, builder: Builder) -> Value:
    builder.cooperative = True
    builder.emit(ir.Barrier, orders_global)
    return NONE


def _collective(
    builder: Builder,
    scope: str,
    name: str,
    args: list[ir.Expr],
    results: list[Type],
    combiner: str | None = None,
) -> list[Scalar]:
    builder.cooperative = True
    variables = tuple(builder.names.var(f"~{name}", type) for type in results)
    builder.emit(ir.Collective, variables, scope, name, tuple(args), combiner)
    return [Scalar(var) for var in variables]


def _countable(expr: ir.Expr) -> ir.Expr:
    return cast(expr, I32) if expr.type is BOOL else expr


def _reduce_each(scope: str, name: str, builder: Builder, value: Value) -> Value:
    def reduce(leaf: Value) -> Value:
        expr = to_expr(builder, leaf)
        number = _countable(expr)
        (result,) = _collective(builder, scope, name, [number], [number.type])
        return Scalar(op("ne", result.expr, 0)) if expr.type is BOOL and name != "sum" else result

    return map_leaves(value, reduce)


def _fold(name: str, builder: Builder, value: Value, func: Value) -> Value:
    if name == "scan" and is_none(func):
        add = Static(maths.builtin("add"))
        return map_leaves(
            value, lambda leaf: _fold(name, builder, Scalar(_countable(to_expr(builder, leaf))), add)
        )
    if not (args := [to_expr(builder, leaf) for leaf in leaves(value)]):
        return value
    combiner = functions.combiner(builder, func, with_leaves(value, map(Scalar, args)))
    return with_leaves(
        value, iter(_collective(builder, "block", name, args, [arg.type for arg in args], combiner))
    )


def _exchange(scope: str, name: str, builder: Builder, value: Value, source: Value) -> Value:
    if not (args := [to_expr(builder, leaf) for leaf in leaves(value)]):
        return value
    if to_expr(builder, source).type.is_float:
        raise builder.error(f"ff.{scope}_{name} takes an integer to read from, not {describe(source)}")
    index = explicit_cast(builder, source, I32).expr
    return with_leaves(
        value, iter(_collective(builder, scope, name, [*args, index], [arg.type for arg in args]))
    )


def _ballot(builder: Builder, condition: Value) -> Value:
    return _collective(builder, "subgroup", "ballot", [truth(builder, condition)], [U32])[0]


def _atomic(name: str, builder: Builder, array: Value, index: Value, *operands: Value) -> Value:
    target = _array_argument(builder, array)
    element = target.element
    if builder.arrays[target.names[0]].decl.space == "local":
        raise builder.error(
            "a local array needs no atomics", "only this thread sees it, so use plain assignment"
        )
    if not isinstance(element, Type) or element.is_narrow:
        raise builder.error("atomics need an array of 32-bit or 64-bit numbers", "accumulate in i32 or f32")
    if element.is_float and name not in ir.FLOAT_ATOMICS:
        raise builder.error(f"ff.atomic_{name} needs an integer array, not {element}")
    indices = arrays.indices_of(builder, target, index)
    old = builder.names.var("~old", element)
    args = tuple(coerce(builder, operand, element) for operand in operands)
    builder.emit(ir.Atomic, (old,), name, target.names[0], indices, args)
    return Scalar(old)


def _from_bits(bits: ir.Expr, to: Type) -> Value:
    if not to.is_narrow or to is BOOL:
        return Scalar(bitcast(bits, to))
    return Scalar(op(f"decode_{to}", cast(bits, U32)) if to.is_float else wrap_to(cast(bits, I32), to))


def _load(builder: Builder, array: Value, offset: Value, type: Value) -> Value:
    source, to = _array_argument(builder, array), _scalar_type_argument(builder, type)
    if source.element is not U8:
        raise builder.error("ff.load reads from an Array[u8]", "pass the data as bytes: array.view(np.uint8)")
    return _from_bits(arrays.load_bytes(builder, source, offset, to), to)


def _bitcast(builder: Builder, value: Value, type: Value) -> Value:
    expr, to = to_expr(builder, value), _scalar_type_argument(builder, type)
    if BOOL in (expr.type, to) or not (expr.type.size == to.size or (to.is_narrow and expr.type.is_integer)):
        raise builder.error(
            f"can't take the bits of {expr.type} as {to}", "the two types must have the same size"
        )
    return _from_bits(expr, to)


def _fail(builder: Builder, error: Value, message: Value) -> Value:
    kind = error.value if isinstance(error, Static) else None
    name = kind.__name__ if isinstance(kind, type) else ""
    if not name or error_class(name) is not kind:
        raise builder.error("ff.fail takes one of Python's built-in errors", "try ValueError or IndexError")
    if not isinstance(message, Static) or not isinstance(message.value, str):
        raise builder.error("the message of ff.fail must be a constant string")
    builder.emit(ir.Fail, name, message.value)
    return NONE


for _what in ("global_id", "block_id", "thread_id", "block_size", "grid_size"):
    HANDLERS[_what] = functools.partial(_position, _what)
for _what in ("subgroup_size", "subgroup_id", "subgroup_lane"):
    HANDLERS[_what] = functools.partial(_subgroup_query, _what)
for _scope in ir.COLLECTIVES:
    for _name in ("sum", "min", "max"):
        HANDLERS[f"{_scope}_{_name}"] = functools.partial(_reduce_each, _scope, _name)
for _name in ir.ATOMICS:
    HANDLERS[f"atomic_{_name}"] = functools.partial(_atomic, _name)
HANDLERS.update(
    barrier=functools.partial(_barrier, True),
    shared_barrier=functools.partial(_barrier, False),
    block_reduce=functools.partial(_fold, "reduce"),
    block_scan=functools.partial(_fold, "scan"),
    block_broadcast=functools.partial(_exchange, "block", "broadcast"),
    subgroup_shuffle=functools.partial(_exchange, "subgroup", "shuffle"),
    subgroup_ballot=_ballot,
    load=_load,
    bitcast=_bitcast,
    fail=_fail,
)
