"""Plans: launches with everything worked out but the buffers and the scalars."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..codegen.manifest import EntryPoint, Field, Signature
from ..dsl.ir import Layout
from .array import DeviceArray, identical
from .checks import Grid, scalar_values
from .device import Device, StatusWord
from .interop import overlapping
from .spec import Spec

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
                same_as[i] = next(j for j in members if identical(arrays[i], arrays[j]))
    return Sharing(tuple(groups), tuple(same_as))


def _address_range(array: DeviceArray) -> tuple[int, int]:
    low, high = array._spec.reach
    return array._handle + low, array._handle + high


def layout_of(spec: Spec, group: int, offset_pointers: bool, cooperative: bool) -> Layout:
    """What a kernel may assume of an array. It tells few cases apart, as each costs a compilation."""
    last = spec.shape[-1] if spec.shape else 1
    combined = _MAX_ROW_MULTIPLE | last
    for stride in spec.strides[:-1]:
        combined |= stride
    # Hopper's copy engine can't describe an array that is empty, or that repeats or reverses its rows.
    if cooperative and (not spec.size or min(spec.strides, default=1) <= 0):
        combined = 1
    return Layout(
        order="dense" if spec.contiguous else "rows" if spec.strides[-1] == 1 else "strided",
        aligned=spec.offset * spec.dtype.itemsize % 16 == 0,
        row_multiple=combined & -combined if len(spec.shape) > 1 else 1,
        row_bound=next((bound for bound in _ROW_BOUNDS if last <= bound), 0) if cooperative else 0,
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


def _parameter_block(
    entry: EntryPoint, signature: Signature, specs: Sequence[Spec], grid: Grid
) -> tuple[Callable[..., bytes], Callable[[Sequence[Any]], bytes], bytes]:
    """Two ways to pack the scalars, and the rest of the block, which comes after them and never changes.

    The first way is quick, and raises if it meets anything but plain numbers that fit. The second takes
    tuples too, and its errors name the argument.
    """
    varying = [field for field in entry.parameters if field.holds == "scalar"]
    fixed = entry.parameters[len(varying) :]
    border = fixed[0].offset if fixed else entry.parameters_size
    named = {argument.name: spec for argument, spec in zip(signature.arrays, specs, strict=True)}
    tail = _packer(fixed, border, entry.parameters_size).pack(*(_field_value(f, grid, named) for f in fixed))
    pack, arguments = _packer(varying, 0, border).pack, signature.scalars

    def careful(scalars: Sequence[Any]) -> bytes:
        return pack(*scalar_values(signature.name, arguments, scalars))

    if any(part.path for argument in arguments for part in argument.parts):
        return lambda *scalars: careful(scalars), careful, tail
    flags = [position for position, argument in enumerate(arguments) if argument.parts[0].type == "bool"]

    def with_flags(*scalars: Any) -> bytes:
        for position in flags:
            if type(scalars[position]) is not bool:
                raise TypeError
        return pack(*scalars)

    return with_flags if flags else pack, careful, tail


@functools.cache
def _plan_maker(bound: tuple[int, ...], has_scalars: bool, has_status: bool) -> Callable[..., Plan]:
    """Writes out a plan's few lines, as a loop over the arrays would cost a fifth of a launch."""
    handles = "".join(f"arrays[{position}]._handle, " for position in bound) + "status_handle," * has_status
    packing = """
        try:
            block = quick(*scalars) + tail
        except Exception:
            block = None
        if block is None:
            block = careful(scalars) + tail"""
    text = f"""
def make(launch, quick, careful, tail, status, status_handle, unread):
    def plan(arrays, scalars):{packing * has_scalars}
        launch(({handles}), {"block" if has_scalars else "tail"})
        {"unread[status] = None" * has_status}
    return plan
"""
    names: dict[str, Callable[..., Plan]] = {}
    exec(compile(text, "<fourfold plan>", "exec"), names)
    return names["make"]


def shader_plan(
    device: Device, source: str, entry: EntryPoint, signature: Signature, specs: Sequence[Spec], grid: Grid
) -> Plan:
    if (program := device.programs.get((source, entry))) is None:
        program = device.programs[source, entry] = device.compile(source, entry)
    names, groups = [argument.name for argument in signature.arrays], entry.dispatch.groups(grid)
    mapped = [specs[names.index(each.array)] for each in entry.tensor_maps]
    launch = program.prepare_with_maps(groups, mapped) if mapped else program.prepare(groups)
    bound = tuple(names.index(binding.arrays[0]) for binding in entry.bindings if binding.kind == "array")
    status = handle = None
    if entry.failures:
        status = StatusWord(device.pool.take(4), signature.name, entry)
        device.clear(handle := status.buffer.handle, status.buffer.size)
    make = _plan_maker(bound, bool(signature.scalars), bool(entry.failures))
    quick, careful, tail = _parameter_block(entry, signature, specs, grid)

    def pack(scalars: Sequence[Any]) -> bytes:
        with contextlib.suppress(Exception):
            return quick(*scalars) + tail
        return careful(scalars) + tail

    plan = make(launch, quick, careful, tail, status, handle, device.unread_status)
    # For graphs. A plan stays a plain function, as nothing is quicker to call.
    vars(plan).update(entry=entry, status=status, pack=pack)
    return plan
