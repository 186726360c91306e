"""Checking a call against a kernel's signature, before anything runs."""

from __future__ import annotations

import functools
import math
import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..codegen.manifest import ArrayArgument, ScalarArgument, Signature
from ..dsl.types import BOOL, TYPE_OF_DTYPE, TYPES
from .interop import dtype_of, struct_fields
from .scalars import Scalar

Grid = tuple[int, ...]


def check_array(kernel: str, argument: ArrayArgument, value: Any) -> None:
    name, dtype = argument.name, dtype_of(argument.name, value)
    if dtype != TYPES[argument.element].dtype:
        wanted = TYPES[argument.element]
        raise TypeError(
            f"{kernel}: '{name}' must hold {wanted} ({wanted.dtype}), not {TYPE_OF_DTYPE[dtype]} ({dtype}); "
            f"convert it, as with {_conversion(value, wanted.dtype)}"
        )
    shape = tuple(value.shape)
    if isinstance(value, np.ndarray) and value.dtype.names is not None:
        fields = tuple(str(TYPE_OF_DTYPE.get(field, field)) for field in struct_fields(value.dtype))
        if fields != argument.fields:
            raise TypeError(f"{kernel}: '{name}' must have fields {argument.fields}, not {fields}")
        shape = (*shape, len(fields))
    if len(shape) < argument.rank or (len(shape) > argument.rank and not argument.any_rank):
        wanted_rank = f"{'at least ' * argument.any_rank}{argument.rank}"
        raise TypeError(
            f"{kernel}: '{name}' must have rank {wanted_rank}, but its shape is {shape}; "
            "reshape it, or have the kernel give an index for each axis"
        )
    if argument.fields and shape[-1] != len(argument.fields):
        raise TypeError(
            f"{kernel}: the last axis of '{name}' must hold {len(argument.fields)} fields, not {shape[-1]}"
        )


def _conversion(array: Any, to: np.dtype[Any]) -> str:
    return f".astype('{to}')" if hasattr(array, "astype") else f".to(torch.{to})"


def scalar_values(kernel: str, arguments: Sequence[ScalarArgument], given: Sequence[Any]) -> list[Any]:
    """One checked Python number for each part of each scalar argument."""
    values = []
    for argument, value in zip(arguments, given, strict=True):
        where = f"{kernel}: '{argument.name}'"
        if argument.parts[0].path and list(_paths(value)) != [part.path for part in argument.parts]:
            raise TypeError(f"{where} must be a tuple of {len(argument.parts)} numbers, not {value!r}")
        for part in argument.parts:
            values.append(
                checked_number(where, part.type, functools.reduce(operator.getitem, part.path, value))
            )
    return values


def _paths(value: Any) -> Sequence[tuple[int, ...]]:
    if isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim):
        return [(position, *path) for position, item in enumerate(value) for path in _paths(item)]
    return [()]


def checked_number(where: str, type_name: str, value: Any) -> Any:
    scalar = TYPES[type_name]
    value = value._value if isinstance(value, Scalar) else value
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    kind: type = numbers.Real if scalar.is_float else numbers.Integral
    if not issubclass(type(value), kind):
        raise TypeError(
            f"{where} must be {'a bool' if scalar is BOOL else f'of type {scalar}'}, not {value!r}"
        )
    if scalar.is_float:
        fits = not sys.float_info.max < abs(value) < math.inf and (
            math.isinf(scalar(float(value))) == math.isinf(value)
        )
    else:
        fits = scalar is BOOL or scalar.bounds[0] <= int(value) <= scalar.bounds[1]
    if not fits:
        raise OverflowError(f"{where} is {value}, which does not fit in {scalar}")
    return bool(value) if scalar is BOOL else value


def extents_of(value: Any) -> Grid:
    items = value if isinstance(value, Sequence) else (value,)
    if bool in map(type, items):
        raise TypeError("a bool is not a count")
    return tuple(map(operator.index, items))


def launch_grid(signature: Signature, threads: Any, blocks: Any) -> Grid:
    """The extents that the kernel's own kind of launch would have."""
    name, wanted = signature.name, signature.launch
    given, value = ("threads", threads) if blocks is None else ("blocks", blocks)
    in_whole_blocks = given == "blocks" and wanted == "threads" and bool(signature.block)
    if (threads is None) == (blocks is None) or (given != wanted and not in_whole_blocks):
        why = "its threads cooperate" if wanted == "blocks" else "its threads are independent"
        raise TypeError(f"{name}: {why}, so launch it with {wanted}=...")
    try:
        grid = extents_of(value)
    except TypeError:
        raise TypeError(f"{name}: {given} must be an integer or a tuple of integers, not {value!r}") from None
    if len(grid) != signature.grid_rank or (in_whole_blocks and len(grid) != len(signature.block)):
        raise ValueError(
            f"{name}: {given}={value!r} must have one extent for each axis that the kernel's ids use, "
            f"which is {signature.grid_rank}"
        )
    if in_whole_blocks:
        grid = tuple(map(operator.mul, grid, signature.block))
    if min(grid) < 0:
        raise ValueError(f"{name}: {given}={value!r} is negative")
    if math.prod(grid) > signature.max_grid:
        raise ValueError(f"{name}: {given}={value!r} is more than the limit of {signature.max_grid} {wanted}")
    return grid


def check_coverage(signature: Signature, grid: Grid, shapes: Sequence[tuple[int, ...]]) -> None:
    for argument, shape in zip(signature.arrays, shapes, strict=True):
        for coverage in argument.covered:
            needed = grid[coverage.grid_axis]
            if coverage.by == "global_id" and signature.launch == "blocks":
                needed *= signature.block[coverage.grid_axis]
            if needed > shape[coverage.axis]:
                raise IndexError(
                    f"{signature.name} ({signature.source}): {coverage.by} reaches {needed - 1}, but axis "
                    f"{coverage.axis} of '{argument.name}' has only {shape[coverage.axis]} elements"
                )
