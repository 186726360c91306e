"""Running exported kernels from their files.

Generated modules use `load_v1`, `Array` and `Extents`. Users keep such modules, so these three are a stored
format: a change needs a new name.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, TypeAlias

from ..codegen.manifest import EntryPoint, KernelManifest, Manifest, Precondition, Signature
from ..codegen.targets import TARGETS, Target, has_spare_lanes
from ..dsl import ir
from ..dsl.text import parse_kernels
from .array import DeviceArray
from .instance import Instance, Request
from .launcher import Launcher
from .plan import Plan

__all__ = ["Array", "Extents", "load_v1"]

Extents: TypeAlias = int | Sequence[int]


class Array(Protocol):
    """A device array, NumPy array or PyTorch tensor."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> Any: ...


def load_v1(python_file: str, module: str) -> dict[str, Callable[..., None]]:
    """The kernels of `DIR/python/<module>.py`, by name. Each takes all its arguments by position."""
    files = _Files(Path(python_file).resolve().parents[len(PurePosixPath(module).parts)], module)
    # An object's `__call__` is quicker to call than the object.
    return {kernel.signature.name: _Launcher(kernel, files).__call__ for kernel in files.manifest.kernels}


class _Files:
    """One module's files. All are read at once, so that a later compile can't pair old ones with new."""

    def __init__(self, folder: Path, module: str) -> None:
        self._folder = folder
        path = folder / "manifest" / f"{module}.json"
        try:
            self.manifest = Manifest.from_json(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ImportError(
                f"can't read {path}: {getattr(error, 'strerror', error)}. A generated module needs the whole "
                "folder that `fourfold compile` wrote"
            ) from None
        self._texts = {
            kind: (folder / name).read_text("utf-8-sig")
            for kind, name in self.manifest.files.items()
            if kind in ("ir", *TARGETS) and (folder / name).is_file()
        }

    def text(self, kind: str) -> str:
        if kind not in self._texts:
            raise FileNotFoundError(
                f"{self._folder / self.manifest.files[kind]} is missing; run `fourfold compile` again"
            )
        return self._texts[kind]

    def compile_on(self, target: Target) -> bool:
        """Whether a device has all that the target's file needs. One kernel's needs are the whole file's."""
        # Subgroups that were asked for with a flag come through the IR, as this device spells them.
        subgroups = {"subgroups"} if TARGETS[target.name].subgroups else set()
        wide_atomics = {"wide_atomics"} if "i64" in target.wide_types else set()
        units = {"sm_80": target.architecture >= 80, "sm_90": target.architecture == 90}
        units["simdgroup_matrices"] = target.simdgroup_matrices
        present = {*target.wide_types, *subgroups, *wide_atomics, *(name for name in units if units[name])}
        return present.issuperset(self.manifest.needs.get(target.name, ()))

    @cached_property
    def kernels(self) -> dict[str, ir.Kernel]:
        file = str(self._folder / self.manifest.files["ir"])
        return {kernel.name: kernel for kernel in parse_kernels(self.text("ir"), file)}


class _Launcher(Launcher):
    def __init__(self, manifest: KernelManifest, files: _Files) -> None:
        super().__init__(manifest.signature.name)
        self._only_instance = _Instance(manifest, files)

    def _describe(self) -> tuple[inspect.Signature, Mapping[str, str]]:
        arguments = self._only_instance.signature.arguments
        return (
            inspect.Signature(
                [inspect.Parameter(a.name, inspect.Parameter.POSITIONAL_ONLY) for a in arguments]
            ),
            {a.name: "array" if a.kind == "array" else "value" for a in arguments},
        )

    def _instance(self, arguments: Mapping[str, Any]) -> Instance:
        return self._only_instance


class _Instance(Instance):
    """Runs the exported shaders where they give the right answer, and the exported IR elsewhere."""

    def __init__(self, manifest: KernelManifest, files: _Files) -> None:
        super().__init__(manifest.signature, None)
        self._entry_points, self._files = manifest.entry_points, files

    @property
    def kernel(self) -> ir.Kernel:
        return self._files.kernels[self.signature.name]

    def plan(self, request: Request) -> Plan:
        target = request.device.target
        aliases = _aliases_to_copy(self.signature, request.sharing.groups)
        if target is None or request.checked or aliases is None or not self._files.compile_on(target):
            return super().plan(request)
        arrays = {a.name: array for a, array in zip(self.signature.arrays, request.arrays, strict=True)}
        for entry in reversed(self._entry_points.get(target.name, ())):
            if entry.tensor_maps and not all(array.size for array in request.arrays):
                continue
            suits = all(_shape_suits(p, arrays[p.array]) for p in entry.preconditions)
            if suits and _runs_on(entry, target, self.signature.launch == "blocks"):
                misplaced = {
                    p.array for p in entry.preconditions if not _layout_suits(p, arrays[p.array], target)
                }
                # Arrays that share a binding need the offsets that staging gives.
                misplaced.update(name for b in entry.bindings if len(b.arrays) > 1 for name in b.arrays)
                stage = [i for i, name in enumerate(arrays) if i in aliases or name in misplaced]
                return self.plan_shader(request, self._files.text(target.name), entry, stage)
        return super().plan(request)


def _aliases_to_copy(signature: Signature, groups: Sequence[int]) -> list[int] | None:
    """The read-only arrays that overlap a written one, or None if copies would change the result."""
    written = [
        group for group, array in zip(groups, signature.arrays, strict=True) if group and array.is_written
    ]
    if written and (len(set(written)) < len(written) or not signature.inputs_may_be_copied):
        return None
    return [i for i, array in enumerate(signature.arrays) if groups[i] and not array.is_written]


def _runs_on(entry: EntryPoint, target: Target, may_have_barriers: bool) -> bool:
    return (
        not (entry.loops and target.cuts_loops)
        and not (may_have_barriers and has_spare_lanes(entry.dispatch.group_size, target))
        # Code for a CPU is several times as fast, and works around faults of PoCL's compiler.
        and not target.cpu
        and not (entry.portable_dots and (target.architecture >= 80 or target.simdgroup_matrices))
        and entry.dispatch.group_size <= target.max_block
        and entry.shared_bytes <= target.max_shared_bytes
    )


def _shape_suits(needs: Precondition, array: DeviceArray) -> bool:
    return (array.shape[-1] if array.shape else 1) % needs.row_multiple == 0


def _layout_suits(needs: Precondition, array: DeviceArray, target: Target) -> bool:
    spec = array._spec
    if needs.contiguous and not spec.contiguous:
        return False
    if not target.offset_pointers:
        # The whole buffer is bound, and the pool pads every buffer.
        return spec.offset == 0
    return spec.offset * spec.dtype.itemsize % needs.alignment == 0 and array.nbytes % needs.padding == 0
