"""Checks on a kernel's name, launch and declarations."""

from __future__ import annotations

import keyword
import math
import typing
import unicodedata
from collections.abc import Iterable

from .. import ir
from ..limits import MAX_BLOCK, MAX_EXTENT, MAX_LOCAL_BYTES, MAX_NESTING, MAX_RANK, MAX_SHARED_BYTES
from ..types import TYPES, U32
from .checker import Checker, listed, within

MAX_LANES = 64
_STORED = frozenset(TYPES.values())
_ORDERS = typing.get_args(typing.get_type_hints(ir.Layout)["order"])


class Header(Checker):
    def check(self) -> None:
        kernel = self.kernel
        self._python_name(kernel.name, "a kernel")
        self._launch()
        self._arguments()
        for array in kernel.scratch:
            self._scratch(array)
        declared = [p.name if isinstance(p, ir.ArrayDecl) else p.var.name for p in kernel.params]
        self._unique([*declared, *(array.name for array in kernel.scratch)])
        names: set[str] = set()
        for function in kernel.functions:
            self.span = function.span if function.span.line else kernel.span
            self.name(function.name)
            if function.name in names:
                raise self.error(f"the function '{function.name}' is defined twice")
            names.add(function.name)

    def _unique(self, names: Iterable[str]) -> None:
        seen: set[str] = set()
        for name in names:
            if name in seen:
                raise self.error(f"'{name}' is declared twice")
            seen.add(name)

    def _python_name(self, name: str, what: str) -> None:
        reserved = keyword.iskeyword(name) or name == "__debug__"
        if reserved or not name.isidentifier() or not unicodedata.is_normalized("NFKC", name):
            raise self.error(f"{name!r} can't name {what}", "use a Python identifier that is not a keyword")

    def _launch(self) -> None:
        kernel, block = self.kernel, self.kernel.block
        sized = len(block) <= 3 and all(within(size, 1, MAX_BLOCK) for size in block)
        if not sized or math.prod(block) > MAX_BLOCK:
            raise self.error(f"a block has 1 to 3 positive extents and {MAX_BLOCK} threads at most")
        if kernel.cooperative and not block:
            raise self.error("a cooperative kernel needs a block shape")
        if not within(kernel.grid_rank, 1, MAX_RANK):
            raise self.error(f"grid_rank must be from 1 to {MAX_RANK}, not {kernel.grid_rank}")
        if not within(kernel.lanes, 1, MAX_LANES):
            raise self.error(f"lanes must be from 1 to {MAX_LANES}, not {kernel.lanes}")
        if kernel.cooperative and kernel.lanes > 1:
            raise self.error("a cooperative kernel has one lane")

    def _arguments(self) -> None:
        names: list[str] = []
        previous: ir.ArrayDecl | ir.ScalarParam | None = None
        for param in self.kernel.params:
            if isinstance(param, ir.ArrayDecl):
                self._global(param)
                names.append(param.name)
            else:
                self._scalar(param)
                if isinstance(previous, ir.ScalarParam) and previous.argument == param.argument:
                    self._next_part(previous, param)
                else:
                    names.append(param.argument)
            previous = param
        for name in names:
            self._python_name(name, "an argument")
        self._unique(names)

    def _scalar(self, param: ir.ScalarParam) -> None:
        if len(param.path) > MAX_NESTING or not all(within(step, 0, MAX_EXTENT) for step in param.path):
            raise self.error(f"the path of '{param.var.name}' must list positions, counted from 0")
        if param.default is not None:
            self.literal(param.default)
            if param.default.type is not param.var.type:
                raise self.error(f"'{param.var.name}' is {param.var.type}, but its default is not")

    def _next_part(self, previous: ir.ScalarParam, param: ir.ScalarParam) -> None:
        if param.path[: len(previous.path)] <= previous.path:
            raise self.error(f"the parts of the argument '{param.argument}' overlap or are out of order")
        if (previous.default is None) != (param.default is None):
            raise self.error(f"only some parts of the argument '{param.argument}' have a default")

    def _array(self, array: ir.ArrayDecl) -> None:
        self.name(array.name)
        if not _STORED.issuperset((array.element, *array.fields)):
            raise self.error(f"the elements of '{array.name}' must be scalars")
        if len(array.shape) - bool(array.fields) > MAX_RANK:
            raise self.error(f"'{array.name}' has more than the limit of {MAX_RANK} axes")

    def _global(self, array: ir.ArrayDecl) -> None:
        self._array(array)
        name, fields = array.name, array.fields
        if array.space != "global":
            raise self.error(f"the argument '{name}' must be a global array, not {array.space}")
        known = [size for size in array.shape if size is not None]
        if not all(within(size, 0, MAX_EXTENT) for size in known) or math.prod(known) > MAX_EXTENT:
            raise self.error(f"'{name}' must have from 0 to {MAX_EXTENT} elements")
        if array.any_rank and known:
            raise self.error(f"'{name}' has any rank, so none of its extents can be fixed")
        if fields and array.shape[-1:] != (len(fields),):
            raise self.error(f"the last extent of '{name}' must be {len(fields)}, the number of its fields")
        as_bits = array.element is U32 and len(set(fields)) > 1 and all(f.size == 4 for f in fields)
        if not as_bits and any(field is not array.element for field in fields):
            raise self.error(f"{array.element} elements can't hold the fields {listed(fields)} of '{name}'")
        self._layout(name, array.layout)

    def _layout(self, name: str, layout: ir.Layout) -> None:
        if layout.order not in _ORDERS:
            raise self.error(f"the order of '{name}' must be one of {', '.join(_ORDERS)}")
        for field, low in {"row_multiple": 1, "row_bound": 0, "alias_group": 0, "owned_run": 1}.items():
            if not within(getattr(layout, field), low, MAX_EXTENT):
                raise self.error(f"the {field} of '{name}' must be from {low} to {MAX_EXTENT}")
        if layout.row_multiple.bit_count() != 1:
            raise self.error(f"the row_multiple of '{name}' must be a power of two")

    def _scratch(self, array: ir.ArrayDecl) -> None:
        self._array(array)
        name, space = array.name, array.space
        if space not in ("shared", "local"):
            raise self.error(f"'{name}' is not an argument, so it must be shared or local")
        if space == "shared" and not self.kernel.cooperative:
            raise self.error(f"the shared array '{name}' needs a cooperative kernel")
        if array != ir.ArrayDecl(name, array.element, array.shape, space):
            raise self.error(f"the {space} array '{name}' can't have fields, any rank or a layout")
        if not array.shape or not all(within(size, 1, MAX_EXTENT) for size in array.shape):
            raise self.error(f"the shape of the {space} array '{name}' must be fixed and positive")
        size = math.prod(extent or 0 for extent in array.shape) * array.element.size
        limit = MAX_LOCAL_BYTES if space == "local" else MAX_SHARED_BYTES
        if size > limit:
            raise self.error(f"the {space} array '{name}' takes {size} bytes; the limit is {limit}")
