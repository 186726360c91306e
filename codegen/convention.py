"""The calling convention: which arrays go in which binding, and what the parameter block holds."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ..dsl import ir
from ..dsl.build import op
from ..dsl.errors import UnsupportedError
from ..dsl.traverse import expressions, substitute_block
from ..dsl.types import BOOL, U32
from .manifest import Field
from .targets import Target

PARAMETER_ALIGNMENT = 16
# Where an array lies once it has been copied into a buffer that it shares with others.
_PACKED = ir.Layout("dense", aligned=True, offset=True)


def assign_bindings(
    kernel: ir.Kernel, layouts: Sequence[ir.Layout], written: Collection[str], target: Target, reserved: int
) -> tuple[list[tuple[str, ...]], list[ir.Layout]]:
    """The arrays in each binding, and the layouts that they then have. `reserved` bindings are left free."""
    names = [param.name for param in kernel.params if isinstance(param, ir.ArrayDecl)]
    layout_of = dict(zip(names, layouts, strict=True))
    members: dict[object, list[str]] = {}
    for name, layout in layout_of.items():
        key = name if target.overlapping_bindings else layout.alias_group or name
        members.setdefault(key, []).append(name)
    for is_written in (False, True):
        excess = len(members) + reserved - target.max_buffers if target.max_buffers else 0
        free = [name for name in names if not layout_of[name].alias_group and (name in written) == is_written]
        if excess > 0 and len(packed := free[-excess - 1 :]) > 1:
            members[packed[0]] += (members.pop(name)[0] for name in packed[1:])
            layout_of |= dict.fromkeys(packed, _PACKED)
    if len(members) + reserved > target.max_buffers > 0:
        message = (
            f"the overlapping arguments of '{kernel.name}' need more buffers than {target.name} can bind"
        )
        raise UnsupportedError(message, kernel.span, "pass copies")
    return [tuple(group) for group in members.values()], list(layout_of.values())


@dataclass(frozen=True)
class Parameters:
    """The parameter block: for each expression that reads it, the field. The names are only hints."""

    fields: dict[ir.Expr, Field]
    size: int


def place_parameters(kernel: ir.Kernel) -> tuple[ir.Kernel, Parameters]:
    """Scalars, the grid and every extent come first, whatever the body uses, so that the layout is stable."""
    fields: dict[ir.Expr, Field] = {}
    flags: dict[ir.Expr, ir.Expr] = {}
    end = 0

    def add(expr: ir.Expr, field: Field) -> None:
        nonlocal end
        offset = -(-end // expr.type.size) * expr.type.size
        if expr not in fields:
            fields[expr], end = replace(field, type=expr.type.name, offset=offset), offset + expr.type.size

    for param in kernel.params:
        if isinstance(param, ir.ScalarParam):
            var = ir.Var(param.var.name, U32) if param.var.type is BOOL else param.var
            flags |= {param.var: op("ne", var, 0)} if var != param.var else {}
            add(var, Field(var.name, "", 0, "scalar", param.argument, path=param.path))
    launch = "blocks" if kernel.cooperative else "threads"
    for axis in range(kernel.grid_rank):
        name = f"{launch}_{axis}" if kernel.grid_rank > 1 else launch
        add(ir.Query("grid_size", axis), Field(name, "", 0, "grid", axis=axis))
    arguments = [param.name for param in kernel.params if isinstance(param, ir.ArrayDecl)]
    extents = (
        ir.Dimension("extent", array.name, axis)
        for array in map(kernel.arrays.__getitem__, arguments)
        for axis, extent in enumerate(array.shape)
        if extent is None and not array.any_rank
    )
    used = sorted(
        {expr for expr in expressions(kernel.body) if isinstance(expr, ir.Dimension)},
        key=lambda dimension: (arguments.index(dimension.array), dimension.what, dimension.axis),
    )
    for each in (*extents, *used):
        name = f"{each.array}_{each.what}" + ("" if each.what == "offset" else f"_{each.axis}")
        add(each, Field(name, "", 0, each.what, each.array, each.axis))
    body = substitute_block(kernel.body, flags) if flags else kernel.body
    return replace(kernel, body=body), Parameters(
        fields, -(-end // PARAMETER_ALIGNMENT) * PARAMETER_ALIGNMENT
    )
