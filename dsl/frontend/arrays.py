"""Declaring, measuring, reading and writing arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .. import ir
from ..build import bitcast, cast, hint_of, literal, op, product
from ..limits import MAX_EXTENT, MAX_LOCAL_BYTES, MAX_RANK, MAX_SHARED_BYTES
from ..types import BOOL, I32, U32, Type
from .builder import ArrayState, Builder
from .coercion import check_structure, coerce, for_store, natural_type
from .values import (
    ArrayRef,
    Group,
    GroupType,
    Scalar,
    Static,
    Value,
    ValueType,
    blank,
    constant_of,
    describe,
    leaf_names,
    leaf_types,
    leaves,
    with_leaves,
)

Indices = tuple[ir.Expr, ...]


def declare_argument(builder: Builder, name: str, element: ValueType) -> ArrayRef:
    fields = tuple(leaf_types(element)) if isinstance(element, GroupType) else ()
    stored = leaf_types(element)[0]
    if len(set(fields)) > 1:
        if any(field.size != 4 for field in fields):
            raise builder.error(
                "the fields of an array's struct must share one type, or all be f32, i32 or u32",
                "pass the other fields as arrays of their own",
            )
        stored = U32
    builder.arrays[name] = ArrayState(ir.ArrayDecl(name, stored, (), fields=fields, any_rank=True))
    return ArrayRef((name,), element)


def declare_scratch(
    builder: Builder, hint: str, space: ir.Space, element: ValueType, shape: Value
) -> ArrayRef:
    extents = [constant_of(item) for item in (shape.items if isinstance(shape, Group) else (shape,))]
    sizes = tuple(int(extent) for extent in extents if isinstance(extent, int) and extent > 0)
    if not sizes or len(sizes) < len(extents):
        raise builder.error(
            f"the shape of a {space} array must be positive integers known at compile time",
            "use a literal, a constant from outside the kernel, or a Const[int] parameter",
        )
    if len(sizes) > MAX_RANK:
        raise builder.error(f"an array has {MAX_RANK} axes at most")
    size = math.prod(sizes) * sum(type.size for type in leaf_types(element))
    limit = MAX_LOCAL_BYTES if space == "local" else MAX_SHARED_BYTES
    if size > limit:
        raise builder.error(
            f"this {space} array takes more than the limit of {limit} bytes", "pass in a scratch array"
        )
    names = tuple(map(builder.names.fresh, leaf_names(hint, blank(element))))
    for name, type in zip(names, leaf_types(element), strict=True):
        builder.arrays[name] = ArrayState(ir.ArrayDecl(name, type, sizes, space), builder.span)
        if space == "local":
            builder.emit(ir.Clear, name)
    return ArrayRef(names, element)


def extent(builder: Builder, array: ArrayRef, axis: int) -> Value:
    name = array.names[0]
    builder.require_rank(name, axis + 1 if axis >= 0 else -axis, exact=False)
    decl = builder.arrays[name].decl
    return Scalar(ir.Dimension("extent", name, axis)) if decl.space == "global" else Static(decl.shape[axis])


def whole_shape(builder: Builder, array: ArrayRef, rank: int | None = None) -> Group:
    name = array.names[0]
    if rank is not None:
        builder.require_rank(name, rank, exact=True)
    decl = builder.arrays[name].decl
    if decl.any_rank:
        raise builder.error(
            f"the rank of '{name}' is not known yet",
            "index it first, or unpack its shape: `rows, cols = a.shape`",
        )
    return Group(tuple, tuple(extent(builder, array, axis) for axis in range(len(decl.shape))))


def element_count(builder: Builder, array: ArrayRef) -> Value:
    name = array.names[0]
    if builder.arrays[name].decl.space == "global":
        # The rank may not be known yet, so `finish` expands this.
        return Scalar(ir.Dimension("extent", name, ALL_AXES))
    return Static(math.prod(size or 0 for size in builder.arrays[name].decl.shape))


ALL_AXES = 2**31


def resolve_extent(builder: Builder, dimension: ir.Dimension) -> ir.Expr:
    """An extent in its final form, now that ranks are known."""
    decl = builder.arrays[dimension.array].decl
    if dimension.axis == ALL_AXES:
        return product(ir.Dimension("extent", decl.name, axis) for axis in range(len(decl.shape)))
    return dimension if decl.any_rank else ir.Dimension("extent", decl.name, dimension.axis % len(decl.shape))


def indices_of(builder: Builder, array: ArrayRef, index: Value) -> Indices:
    items = index.items if isinstance(index, Group) else (index,)
    builder.require_rank(array.names[0], len(items), exact=True)
    return tuple(_index(builder, array, axis, item) for axis, item in enumerate(items))


def _index(builder: Builder, array: ArrayRef, axis: int, value: Value) -> ir.Expr:
    type = natural_type(builder, value)
    if not type.is_integer:
        raise builder.error(f"an index must be an integer, not {describe(value)}", "use // or i32(...)")
    length = extent(builder, array, axis)
    if (fixed := constant_of(value)) is not None:
        known = constant_of(length) or MAX_EXTENT
        if not -known <= fixed < known:
            name = hint_of(array.names[0]).lstrip("~")
            raise builder.error(f"the index {describe(Static(fixed))} is out of bounds for '{name}'")
        return literal(fixed) if fixed >= 0 else op("sub", coerce(builder, length, I32), -fixed)
    expr = coerce(builder, value, type)
    # An index that i32 can't hold must stay out of bounds, not wrap into them.
    return cast(op("min", cast(expr, type.unsigned), MAX_EXTENT) if type.size == 8 else expr, I32)


def _places(builder: Builder, array: ArrayRef, indices: Indices) -> list[tuple[ir.ArrayDecl, Indices]]:
    """Where each scalar of an element lives."""
    decls = [builder.arrays[name].decl for name in array.names]
    if isinstance(array.element, GroupType):
        indices = tuple(
            i if isinstance(i, ir.Literal | ir.Var) else builder.temporary(i, "~index") for i in indices
        )
    if decls[0].fields:
        return [(decls[0], (*indices, literal(field))) for field in range(len(decls[0].fields))]
    return [(decl, indices) for decl in decls]


def load(builder: Builder, array: ArrayRef, indices: Indices) -> Value:
    scalars = (
        Scalar(bitcast(ir.Load(decl.name, at, decl.element.computed), type.computed))
        for (decl, at), type in zip(_places(builder, array, indices), leaf_types(array.element), strict=True)
    )
    return with_leaves(blank(array.element), scalars)


def store(
    builder: Builder, array: ArrayRef, indices: Indices, value: Value, path: Sequence[int] = ()
) -> None:
    """Write an element, or just the part of it at `path`."""
    part, first = array.element, 0
    for step in path:
        assert isinstance(part, GroupType)
        first += sum(len(leaf_types(item)) for item in part.items[:step])
        part = part.items[step]
    _check_fits(builder, value, part)
    if isinstance(part, GroupType):
        value = builder.read_now(value)
    places = _places(builder, array, indices)[first:]
    for (decl, at), leaf, type in zip(places, leaves(value), leaf_types(part), strict=False):
        builder.emit(ir.Store, decl.name, at, bitcast(for_store(builder, leaf, type), decl.element.computed))


def _check_fits(builder: Builder, value: Value, type: ValueType) -> None:
    if isinstance(type, GroupType):
        check_structure(builder, value, type)
        assert isinstance(value, Group)
        for item, item_type in zip(value.items, type.items, strict=True):
            _check_fits(builder, item, item_type)
    else:
        natural_type(builder, value)


def load_bytes(builder: Builder, array: ArrayRef, offset: Value, type: Type) -> ir.Expr:
    """`ff.load`: the bits of a `type`, put together from single bytes so that any offset works."""
    if not (indices := indices_of(builder, array, builder.share(offset))):
        raise builder.error("ff.load needs an offset in bytes")
    *leading, last = indices
    word = type.unsigned if type.size > 4 else U32
    parts = [
        op("shl", cast(ir.Load(array.names[0], (*leading, op("add", last, byte)), I32), word), 8 * byte)
        for byte in range(type.size)
    ]
    bits = parts[0]
    for part in parts[1:]:
        bits = op("bitor", bits, part)
    return op("ne", bits, 0) if type is BOOL else bits
