"""From a kernel's IR to shader text and its manifest entry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..dsl import ir
from ..dsl.analysis.usage import read_arrays, written_arrays
from ..dsl.collection import collector_paused
from ..dsl.errors import UnsupportedError
from ..dsl.limits import VECTOR_BYTES
from ..dsl.passes.specialize import specialize
from ..dsl.traverse import contains, statements
from .convention import assign_bindings
from .legalize import Legal, legalize, optimize_for
from .manifest import Binding, EntryPoint, Precondition
from .shader import Shader
from .signature import access_of
from .targets import Target
from .tiles import lower_tiles_for

_EXPORTED = ir.Layout("dense", aligned=True)
_WIDE_ROWS_NOTE = "A faster form, for rows whose length is a multiple of 16 bytes."


@dataclass(frozen=True)
class Module:
    """One shader file. Both tables are by kernel name."""

    source: str
    entry_points: dict[str, tuple[EntryPoint, ...]]
    unsupported: dict[str, str]
    needs: tuple[str, ...]


class _Variant:
    """A kernel optimised for one target and one layout of each array."""

    def __init__(
        self,
        kernel: ir.Kernel,
        target: Target,
        layouts: Sequence[ir.Layout],
        same_as: Sequence[int] = (),
        checked: bool = False,
        grid_multiple: int = 1,
    ) -> None:
        self._target, self._original = target, kernel
        may_fail = checked or target.cuts_loops or contains(kernel.body, ir.Fail)
        written = written_arrays(kernel.body)
        self._bindings, layouts = assign_bindings(kernel, layouts, written, target, int(may_fail))
        # IR that is already flat was optimised for the layouts that it states.
        kernel = kernel if kernel.flat else specialize(kernel, layouts, same_as)
        kernel, self.extras = lower_tiles_for(kernel, target, checked)
        self.kernel = optimize_for(kernel, target, checked, grid_multiple)

    def arrays_with_runs(self) -> set[str]:
        wide = ir.LoadRun, ir.StoreRun, ir.Instruction
        return {stmt.array for stmt in statements(self.kernel.body) if isinstance(stmt, wide)}

    def add_to(self, shader: Shader, name: str, note: str = "") -> EntryPoint:
        target = self._target
        legal = legalize(self.kernel, target, self._bindings, self.extras)
        name, parameters = shader.add(name, legal, self._bindings, note)
        bindings = [self._binding(number, names, legal) for number, names in enumerate(self._bindings)]
        bindings.append(Binding(len(bindings), "parameters", "read"))
        if legal.failures:
            bindings.append(Binding(len(bindings), "status", "read_write"))
        return EntryPoint(
            name,
            tuple(bindings),
            tuple(parameters.fields.values()),
            parameters.size,
            legal.dispatch,
            tuple(self._precondition(array) for array in _arguments(self.kernel)),
            legal.failures,
            legal.shared_bytes,
            _options(target, legal.uses_subgroups),
            legal.has_long_loops,
            legal.dynamic_shared,
            self.extras.tensor_maps,
            self.extras.portable_dots,
            legal.starts_early,
        )

    def _binding(self, number: int, names: tuple[str, ...], legal: Legal) -> Binding:
        is_written = any(legal.variables[name].writable for name in names if name in legal.variables)
        is_read = any(not read_arrays(k.body).isdisjoint(names) for k in (self._original, self.kernel))
        return Binding(number, "array", access_of(is_read, is_written), names)

    def _precondition(self, array: ir.ArrayDecl) -> Precondition:
        layout = array.layout
        return Precondition(
            array.name,
            contiguous=layout.order == "dense",
            alignment=VECTOR_BYTES if layout.aligned else array.element.size,
            padding=1 if self._target.pointers else VECTOR_BYTES,
            row_multiple=layout.row_multiple,
            no_aliasing=not layout.alias_group,
        )


def _options(target: Target, uses_subgroups: bool) -> tuple[str, ...]:
    if target.architecture == 90:
        # Code for any other runs on later ones too, so the host names its own.
        return ("--gpu-architecture=sm_90a",)
    if not uses_subgroups or target.inline_ptx:
        return target.options
    return {"wgsl": ("subgroups",), "opencl": ("-cl-std=CL3.0",)}.get(target.name, target.options)


def _arguments(kernel: ir.Kernel) -> list[ir.ArrayDecl]:
    return [param for param in kernel.params if isinstance(param, ir.ArrayDecl)]


@collector_paused()
def compile_variant(
    kernel: ir.Kernel,
    target: Target,
    layouts: Sequence[ir.Layout],
    same_as: Sequence[int],
    checked: bool,
    grid_multiple: int = 1,
) -> tuple[str, EntryPoint]:
    """A shader for one launch's arrays, and for grids whose last extent `grid_multiple` divides."""
    shader = Shader(target, [kernel.name])
    entry = _Variant(kernel, target, layouts, same_as, checked, grid_multiple).add_to(shader, kernel.name)
    return shader.render(kernel.span.file_name), entry


def as_exported(kernel: ir.Kernel) -> ir.Kernel:
    """The kernel with the layouts that its main exported entry point assumes."""
    return kernel if kernel.flat else specialize(kernel, [_EXPORTED] * len(_arguments(kernel)))


def _for_wide_rows(kernel: ir.Kernel, target: Target, general: _Variant) -> _Variant | None:
    """A variant that needs whole vectors in each row of some arrays, if that lets it use vectors."""
    arrays = _arguments(kernel)

    def assuming(names: set[str]) -> _Variant:
        layouts = [
            replace(_EXPORTED, row_multiple=VECTOR_BYTES // array.element.size)
            if array.name in names
            else _EXPORTED
            for array in arrays
        ]
        return _Variant(kernel, target, layouts)

    with_rows = {array.name for array in arrays if len(array.shape) > 1 and array.shape[-1] is None}
    gains = with_rows and (assuming(with_rows).arrays_with_runs() - general.arrays_with_runs()) & with_rows
    return assuming(gains) if gains else None


@collector_paused()
def compile_module(kernels: Sequence[ir.Kernel], target: Target, origin: str) -> Module:
    """One file with every kernel that the target can express. `origin` names their source."""
    shader = Shader(target, [kernel.name for kernel in kernels])
    entry_points: dict[str, tuple[EntryPoint, ...]] = {}
    unsupported: dict[str, str] = {}
    for kernel in kernels:
        try:
            general = _Variant(kernel, target, [_EXPORTED] * len(_arguments(kernel)))
            entry_points[kernel.name] = (general.add_to(shader, kernel.name),)
        except UnsupportedError as error:
            unsupported[kernel.name] = error.message
            continue
        if faster := _for_wide_rows(kernel, target, general):
            # The dot keeps this from being any kernel's name.
            entry_points[kernel.name] += (
                faster.add_to(shader, f"{kernel.name}_wide_rows.", _WIDE_ROWS_NOTE),
            )
    # A file is compiled as a whole.
    options = _options(target, "subgroups" in shader.needs)
    for name, entries in entry_points.items():
        entry_points[name] = tuple(replace(entry, options=options) for entry in entries)
    return Module(shader.render(origin), entry_points, unsupported, shader.needs)
