"""The meaning of each intrinsic of `ff.tile`. To the front end a tile is a number; shapes are found later."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from .. import ir
from ..analysis.shapes import Shapes, coordinate
from ..build import cast, literal, op
from ..limits import MAX_STAGES, MAX_TILE_EXTENT
from ..traverse import expand, statements
from ..types import BOOL, I32, U32, Type
from . import arrays, calls, expressions, functions
from .builder import Builder
from .coercion import coerce, common_type, for_store, resolve_type, to_expr
from .scope import Scope
from .values import ArrayRef, Group, Scalar, Static, Value, describe, is_none

# Stands for the coordinates of a stored tile until its shape is known.
_OWN_SHAPE = ir.Query("tile_row", 0), ir.Query("tile_col", 0)


def lower(builder: Builder, name: str, arguments: dict[str, Value]) -> Value:
    builder.cooperative = True
    return _HANDLERS[name](builder, *arguments.values())


def stages_of(scope: Scope, call: ast.Call) -> int:
    """The `stages=` of a loop's range."""
    for keyword in call.keywords:
        if keyword.arg != "stages":
            raise scope.builder.error("ff.tile.range takes no keyword but `stages`")
        stages = calls.constant_integer(scope.builder, expressions.evaluate(scope, keyword.value), "stages")
        if not 0 <= stages <= MAX_STAGES:
            raise scope.builder.error(f"stages must be from 0 to {MAX_STAGES}, not {stages}")
        return stages
    return 0


def resolve_stores(kernel: ir.Kernel) -> ir.Kernel:
    """Give each store that was written without a shape that of its value."""
    if not any(isinstance(stmt, ir.TileStore) for stmt in statements(kernel.body)):
        return kernel
    shapes = Shapes(
        replace(kernel, body=expand(kernel.body, lambda s: () if isinstance(s, ir.TileStore) else (s,)))
    )

    def resolved(index: ir.Expr, store: ir.TileStore) -> ir.Expr:
        if not isinstance(index, ir.Op) or index.args[-1] not in _OWN_SHAPE:
            return index
        axis = _OWN_SHAPE.index(index.args[-1])
        return op("add", index.args[0], coordinate(axis, shapes.at(store, store.value)[axis]))

    def rule(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.TileStore):
            return (replace(stmt, indices=tuple(resolved(index, stmt) for index in stmt.indices)),)
        return (stmt,)

    return replace(kernel, body=expand(kernel.body, rule))


def _extents(builder: Builder, shape: Value, count: int | None = None) -> list[int]:
    items = shape.items if isinstance(shape, Group) else (shape,)
    extents = [calls.constant_integer(builder, item, "a tile's extent") for item in items]
    if not extents or len(extents) != (count or len(extents)):
        raise builder.error(f"this takes {count or 'some'} extents, not {len(extents)}")
    if min(extents) < 1 or max(math.prod(extents[:-1]), extents[-1]) > MAX_TILE_EXTENT:
        raise builder.error(f"a tile has from 1 to {MAX_TILE_EXTENT} rows and columns, not {tuple(extents)}")
    return extents


def _count(axis: int, builder: Builder, count: Value) -> Value:
    return Scalar(coordinate(axis, *_extents(builder, count, 1)))


def _emit(builder: Builder, name: str, type: Type, *args: ir.Expr, combiner: str | None = None) -> Scalar:
    builder.emit(ir.TileOp, var := builder.names.var(f"~{name}", type), name, args, combiner)
    return Scalar(var)


def _full(builder: Builder, shape: Value, value: Value) -> Value:
    rows, cols = _extents(builder, shape, 2)
    expr = to_expr(builder, value)
    return _emit(builder, "spread", expr.type, expr, coordinate(0, rows), coordinate(1, cols))


def _zeros(builder: Builder, shape: Value, type: Value) -> Value:
    found = resolve_type(builder, type.value, {}) if isinstance(type, Static) else None
    if not isinstance(found, Type):
        raise builder.error(f"expected a type such as f32, not {describe(type)}")
    return _full(builder, shape, Scalar(literal(0, found.computed)))


def _array(builder: Builder, array: Value) -> tuple[ArrayRef, Type]:
    if not isinstance(array, ArrayRef) or not isinstance(array.element, Type):
        raise builder.error(f"a tile comes from, and goes to, an array of numbers, not {describe(array)}")
    return array, array.element


def _indices(builder: Builder, array: ArrayRef, given: Value) -> list[ir.Expr]:
    """Unlike a plain index, a negative one is just out of bounds."""
    items = given.items if isinstance(given, Group) else (given,)
    computed = [Scalar(builder.temporary(to_expr(builder, item), "~index")) for item in items]
    return list(arrays.indices_of(builder, array, Group(tuple, tuple(computed))))


def _box(builder: Builder, shape: Value) -> Iterator[ir.Expr]:
    """How far each element lies from the origin, along each axis of a box."""
    *leading, cols = _extents(builder, shape)
    row = coordinate(0, math.prod(leading))
    for axis, extent in enumerate(leading):
        step = math.prod(leading[axis + 1 :])
        position = op("floordiv", row, step) if step > 1 else row
        yield op("mod", position, extent) if axis else position
    yield coordinate(1, cols)


def _placed(builder: Builder, origin: list[ir.Expr], offsets: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
    if len(offsets) > len(origin):
        raise builder.error(
            f"the box has {len(offsets)} axes, but the origin has {len(origin)}",
            "for an array of one axis, give a shape of one extent",
        )
    fixed = len(origin) - len(offsets)
    return (*origin[:fixed], *map(functools.partial(op, "add"), origin[fixed:], offsets))


def _read(
    builder: Builder, array: ArrayRef, element: Type, indices: Sequence[ir.Expr], other: Value
) -> Value:
    var = builder.names.var(f"~{array.names[0].lstrip('~')}".partition(".")[0] + "_tile", element.computed)
    fill = literal(0, var.type) if other == Static(0) else coerce(builder, other, var.type)
    builder.emit(ir.TileLoad, var, array.names[0], tuple(indices), fill)
    return Scalar(var)


def _load(builder: Builder, array: Value, origin: Value, shape: Value, other: Value) -> Value:
    source, element = _array(builder, array)
    indices = _placed(builder, _indices(builder, source, origin), [*_box(builder, shape)])
    return _read(builder, source, element, indices, other)


def _gather(builder: Builder, array: Value, indices: Value, other: Value) -> Value:
    source, element = _array(builder, array)
    return _read(builder, source, element, _indices(builder, source, indices), other)


def _store(builder: Builder, array: Value, origin: Value, value: Value, shape: Value) -> Value:
    target, element = _array(builder, array)
    start = _indices(builder, target, origin)
    offsets = _OWN_SHAPE[-len(start) :] if is_none(shape) else [*_box(builder, shape)]
    builder.emit(
        ir.TileStore, target.names[0], _placed(builder, start, offsets), for_store(builder, value, element)
    )
    return Static(None)


def _scatter(builder: Builder, array: Value, indices: Value, value: Value) -> Value:
    target, element = _array(builder, array)
    at = tuple(_indices(builder, target, indices))
    builder.emit(ir.TileStore, target.names[0], at, for_store(builder, value, element))
    return Static(None)


def _product(builder: Builder, a: Value, b: Value, acc: Value, func: Value | None = None) -> Value:
    type = common_type(builder, (a, b, acc))
    args = [coerce(builder, value, type) for value in (a, b, acc)]
    step = None if func is None else functions.combiner(builder, func, Scalar(args[2]), ("total", "a", "b"))
    return _emit(builder, "dot", type, *args, combiner=step)


def _packed_product(builder: Builder, a: Value, b: Value, acc: Value) -> Value:
    return _emit(
        builder, "dot4", I32, coerce(builder, a, U32), coerce(builder, b, U32), coerce(builder, acc, I32)
    )


def _transpose(builder: Builder, value: Value) -> Value:
    expr = to_expr(builder, value)
    return _emit(builder, "transpose", expr.type, expr)


def _reduce(name: str, builder: Builder, value: Value, axis: Value) -> Value:
    expr = to_expr(builder, value)
    result = cast(expr, I32) if expr.type is BOOL else expr
    for number in (1, 0) if is_none(axis) else (calls.constant_integer(builder, axis, "an axis"),):
        if not -2 <= number < 2:
            raise builder.error(f"a tile has axes 0 and 1, not {number}")
        result = _emit(builder, name, result.type, result, literal(number % 2)).expr
    return Scalar(op("ne", result, 0) if expr.type is BOOL and name != "sum" else result)


_HANDLERS: dict[str, Callable[..., Value]] = {
    "rows": functools.partial(_count, 0),
    "cols": functools.partial(_count, 1),
    "zeros": _zeros,
    "full": _full,
    "load": _load,
    "store": _store,
    "gather": _gather,
    "scatter": _scatter,
    "dot": _product,
    "contract": _product,
    "dot4": _packed_product,
    "transpose": _transpose,
    **{name: functools.partial(_reduce, name) for name in ("sum", "min", "max")},
}
