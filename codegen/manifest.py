"""The manifest: all that a host needs to launch a kernel, as plain data. See docs/export.md."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from dataclasses import dataclass
from typing import Any, Literal

FORMAT_VERSION = 1

Access = Literal["none", "read", "write", "read_write"]


@dataclass(frozen=True)
class Coverage:
    """Every thread indexes this axis by its `global_id` or `block_id`, so the launch must not exceed it."""

    axis: int
    grid_axis: int
    by: str


@dataclass(frozen=True)
class ArrayArgument:
    name: str
    element: str
    rank: int
    access: Access
    any_rank: bool = False
    fields: tuple[str, ...] = ()
    covered: tuple[Coverage, ...] = ()
    kind: Literal["array"] = "array"

    @property
    def is_written(self) -> bool:
        return self.access in ("write", "read_write")


@dataclass(frozen=True)
class ScalarPart:
    type: str
    path: tuple[int, ...] = ()
    # Text, because JSON has no infinity.
    default: str | None = None


@dataclass(frozen=True)
class ScalarArgument:
    name: str
    parts: tuple[ScalarPart, ...]
    kind: Literal["scalar"] = "scalar"


@dataclass(frozen=True)
class Signature:
    """How a kernel is called, which is the same on every target."""

    name: str
    arguments: tuple[ArrayArgument | ScalarArgument, ...]
    launch: Literal["threads", "blocks"]
    grid_rank: int
    block: tuple[int, ...]
    # The most threads or blocks in one launch.
    max_grid: int
    # Whether it changes nothing to hand a read-only argument that overlaps a written one over as a copy.
    inputs_may_be_copied: bool
    source: str
    doc: str = ""

    @property
    def arrays(self) -> list[ArrayArgument]:
        return [argument for argument in self.arguments if isinstance(argument, ArrayArgument)]

    @property
    def scalars(self) -> list[ScalarArgument]:
        return [argument for argument in self.arguments if isinstance(argument, ScalarArgument)]


@dataclass(frozen=True)
class Binding:
    binding: int
    kind: Literal["array", "parameters", "status"]
    access: Access
    arrays: tuple[str, ...] = ()


@dataclass(frozen=True)
class Field:
    """One number of the parameter block. Extents, strides and offsets count elements."""

    name: str
    type: str
    offset: int
    holds: Literal["scalar", "grid", "extent", "stride", "offset"]
    argument: str = ""
    axis: int = 0
    path: tuple[int, ...] = ()


@dataclass(frozen=True)
class Dispatch:
    """The launch's grid makes `prod(grid[:-1]) * ceil(grid[-1] / lanes)` units, shared out among groups."""

    group_size: int
    units_per_group: int
    lanes: int = 1
    # Past this many groups, they are laid out in rows. 0 means that one row always does.
    max_groups_x: int = 0
    # If not 0, groups take unit after unit, so any number of them will do, and this many is best.
    resident_groups: int = 0

    def groups(self, grid: tuple[int, ...]) -> tuple[int, int]:
        units = math.prod(grid[:-1]) * -(-grid[-1] // self.lanes)
        count = -(-units // self.units_per_group)
        count = min(count, self.resident_groups or count)
        rows = -(-count // self.max_groups_x) if self.max_groups_x else 1
        return -(-count // rows), rows


@dataclass(frozen=True)
class Precondition:
    """What an entry point needs of one array. `alignment` and `padding` count bytes."""

    array: str
    contiguous: bool
    alignment: int
    # The buffer's size is a multiple of this.
    padding: int
    # The last extent is a multiple of this.
    row_multiple: int
    # It overlaps no other argument, unless neither is written.
    no_aliasing: bool


@dataclass(frozen=True)
class Failure:
    """What a status word of `code` means."""

    code: int
    error: str
    message: str
    source: str


@dataclass(frozen=True)
class TensorMap:
    """A CUDA tensor map of a whole array: tiled, with a 128-byte swizzle, and zeros outside it."""

    array: str
    box: tuple[int, ...]


@dataclass(frozen=True)
class EntryPoint:
    name: str
    bindings: tuple[Binding, ...]
    parameters: tuple[Field, ...]
    parameters_size: int
    dispatch: Dispatch
    preconditions: tuple[Precondition, ...]
    failures: tuple[Failure, ...] = ()
    shared_bytes: int = 0
    options: tuple[str, ...] = ()
    # Whether it has a loop that may make many passes.
    loops: bool = False
    # CUDA only: whether the launch has to ask for `shared_bytes`, and the arguments after the bindings.
    dynamic_shared: bool = False
    tensor_maps: tuple[TensorMap, ...] = ()
    # Whether it multiplies tiles in plain arithmetic, so that a form for matrix units would be faster.
    portable_dots: bool = False
    # CUDA only: whether it waits for the kernel before it, so that a launch need not.
    starts_early: bool = False


@dataclass(frozen=True)
class KernelManifest:
    """For each target, the first entry point takes any shape; later ones are faster and ask for more."""

    signature: Signature
    entry_points: dict[str, tuple[EntryPoint, ...]]
    unsupported: dict[str, str]


@dataclass(frozen=True)
class Manifest:
    format_version: int
    module: str
    files: dict[str, str]
    # By target: what a device must have to compile that file, whichever entry point is wanted.
    needs: dict[str, tuple[str, ...]]
    kernels: tuple[KernelManifest, ...]

    def to_json(self) -> str:
        return _format(dataclasses.asdict(self), "") + "\n"

    @classmethod
    def from_json(cls, text: str) -> Manifest:
        data = json.loads(text)
        version = data.get("format_version") if isinstance(data, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"this fourfold reads manifests of format {FORMAT_VERSION}, not {version!r}")
        try:
            manifest: Manifest = _build(cls, data)
        except (TypeError, KeyError, AttributeError, StopIteration) as error:
            raise ValueError(f"the manifest is damaged: {error}") from None
        return manifest


def _format(data: Any, indent: str) -> str:
    """JSON with one small record to a line."""
    compact = json.dumps(data)
    if len(compact) + len(indent) <= 150 or not isinstance(data, dict | list | tuple):
        return compact
    inner = indent + "  "
    if isinstance(data, dict):
        lines, brackets = [f"{json.dumps(key)}: {_format(item, inner)}" for key, item in data.items()], "{}"
    else:
        lines, brackets = [_format(item, inner) for item in data], "[]"
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{brackets[1]}"


_type_hints = functools.cache(typing.get_type_hints)


def _build(annotation: Any, data: Any) -> Any:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        return tuple(_build(args[0], item) for item in data)
    if origin is dict:
        return {key: _build(args[1], item) for key, item in data.items()}
    if origin is types.UnionType and isinstance(data, dict):
        return _build(next(option for option in args if option.kind == data["kind"]), data)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        hints = _type_hints(annotation)
        return annotation(**{name: _build(hints[name], item) for name, item in data.items() if name in hints})
    return data
