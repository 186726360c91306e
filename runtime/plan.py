"""Plans: launches with everything worked out but the buffers and the scalars."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..codegen.manifest import EntryPoint, Field, Signature
from ..dsl.ir import Layout
from .array import DeviceArray, Spec
from .checks import Grid, scalar_values
from .device import Device, StatusWord
from .interop import overlapping

# Takes the array arguments and the scalar arguments, each in order.
Plan = Callable[[Sequence[DeviceArray], Sequence[Any]], None]

_STRUCT_CODES = {"i32": "i", "u32": "I", "f32": "f", "i64": "q", "u64": "Q", "f64": "d"}
_MAX_ROW_MULTIPLE = 16
# Bounds on a row's length help to keep it in registers, which longer rows don't fit anyway.
_ROW_BOUNDS = (64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)


@dataclass(frozen=True)
class Sharing:
    """For each array argument: its group of arrays that share memory (or 0), and the first identical one."""

    groups: tuple[int, ...]
    same_as: tuple[int, ...]


def find_sharing(arrays: Sequence[DeviceArray], written: Sequence[bool]) -> Sharing:
    if arrays and isinstance(arrays[0]._handle, int):
        # Memory from another library may come in two buffers, so only addresses can tell.
        together = overlapping({i: _address_range(array) for i, array in enumerate(arrays)})
    else:
        together = [
            [i for i, other in enumerate(arrays) if other._buffer is buffer]
            for buffer in {a._buffer: 0 for a in arrays}
        ]
    groups, same_as = [0] * len(arrays), list(range(len(arrays)))
    for members in map(sorted, together):
        if len(members) > 1 and any(written[i] for i in members):
            for i in members:
                groups[i] = members[0] + 1
                same_as[i] = next(j for j in members if _identical(arrays[i], arrays[j]))
    return Sharing(tuple(groups), tuple(same_as))


def _address_range(array: DeviceArray) -> tuple[int, int]:
    low, high = (array._buffer.handle + bound * array.dtype.itemsize for bound in array._spec.bounds)
    return low, high


def _identical(a: DeviceArray, b: DeviceArray) -> bool:
    same_start = a._handle == b._handle if isinstance(a._handle, int) else a._spec.offset == b._spec.offset
    return bool(same_start and (a.dtype, a.shape, a.strides) == (b.dtype, b.shape, b.strides))


def layout_of(spec: Spec, group: int, offset_pointers: bool, with_row_bound: bool) -> Layout:
    """What a kernel may assume of an array. It tells few cases apart, as each costs a compilation."""
    last = spec.shape[-1] if spec.shape else 1
    combined = _MAX_ROW_MULTIPLE | last
    for stride in spec.strides[:-1]:
        combined |= stride
    return Layout(
        order="dense" if spec.contiguous else "rows" if spec.strides[-1] == 1 else "strided",
        aligned=spec.offset * spec.dtype.itemsize % 16 == 0,
        row_multiple=combined & -combined if len(spec.shape) > 1 else 1,
        row_bound=next((bound for bound in _ROW_BOUNDS if last <= bound), 0) if with_row_bound else 0,
        offset=bool(spec.offset or group) and not offset_pointers,
        alias_group=group,
    )


def _field_value(field: Field, grid: Grid, specs: dict[str, Spec]) -> int:
    if field.holds == "grid":
        return grid[field.axis]
    spec = specs[field.argument]
    return (
        spec.offset
        if field.holds == "offset"
        else (spec.shape if field.holds == "extent" else spec.strides)[field.axis]
    )


def _packer(fields: Sequence[Field], start: int, end: int) -> struct.Struct:
    codes, position = ["<"], start
    for field in fields:
        codes += "x" * (field.offset - position), _STRUCT_CODES[field.type]
        position = field.offset + struct.calcsize(codes[-1])
    return struct.Struct("".join(codes) + "x" * (end - position))


def tuple_getter(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `itemgetter`, but always giving a sequence."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def shader_plan(
    device: Device, source: str, entry: EntryPoint, signature: Signature, specs: Sequence[Spec], grid: Grid
) -> Plan:
    key = source, entry.name
    if key not in device.programs:
        device.programs[key] = device.compile(source, entry)
    launch = device.programs[key].prepare(entry.dispatch.groups(grid))
    names = [argument.name for argument in signature.arrays]
    bound = tuple_getter([names.index(b.arrays[0]) for b in entry.bindings if b.kind == "array"])

    # The scalars come first in the parameter block, and the rest never changes.
    varying = [field for field in entry.parameters if field.holds == "scalar"]
    fixed = entry.parameters[len(varying) :]
    named_specs = dict(zip(names, specs, strict=True))
    tail = _packer(fixed, fixed[0].offset, entry.parameters_size).pack(
        *(_field_value(f, grid, named_specs) for f in fixed)
    )
    pack = _packer(varying, 0, fixed[0].offset).pack
    scalar_arguments = signature.scalars
    all_plain = all(not part.path and part.type != "bool" for a in scalar_arguments for part in a.parts)

    def parameters(scalars: Sequence[Any]) -> bytes:
        if all_plain:
            try:
                return pack(*scalars) + tail
            except (struct.error, OverflowError, TypeError):
                pass  # The checks below name the argument.
        return pack(*scalar_values(signature.name, scalar_arguments, scalars)) + tail

    def run(arrays: Sequence[DeviceArray], scalars: Sequence[Any]) -> None:
        launch([array._handle for array in bound(arrays)], parameters(scalars) if scalars else tail)

    if not entry.failures:
        return run
    status = StatusWord(device.pool.take(4), signature.name, entry)
    device.clear(status.buffer.handle, status.buffer.size)

    def run_with_status(arrays: Sequence[DeviceArray], scalars: Sequence[Any]) -> None:
        launch([*(array._handle for array in bound(arrays)), status.buffer.handle], parameters(scalars))
        device.unread_status[status] = None

    return run_with_status
