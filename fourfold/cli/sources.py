"""From the paths on a command line to kernels in IR."""

from __future__ import annotations

import dataclasses
import keyword
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from ..dsl import ir
from ..dsl.autodiff.kernels import backward_for_export
from ..dsl.definitions import KernelDefinition
from ..dsl.errors import CompileError
from ..dsl.frontend.kernel import compile_kernel
from ..dsl.text import parse_kernels
from ..runtime.fusion.elementwise import Elementwise
from ..runtime.fusion.reduction import Folding
from ..runtime.kernel import Kernel
from ..runtime.tuning import Tuned
from .importing import import_file, import_root, importing_from, shown
from .terminal import Failure, report, working

SUFFIXES = (".py", ".ffir")


@dataclass(frozen=True)
class SourceFile:
    """A file at an absolute `path`, in the `folder` that its outputs mirror."""

    path: Path
    folder: Path

    @property
    def module(self) -> str:
        return self.path.relative_to(self.folder).with_suffix("").as_posix()


@dataclass
class Contents:
    """What a file exports. A Python file has `definitions`, and an .ffir file has `parsed` kernels."""

    file: SourceFile
    definitions: list[KernelDefinition] = field(default_factory=list)
    parsed: list[ir.Kernel] = field(default_factory=list)
    generic: list[KernelDefinition] = field(default_factory=list)
    # Those of the definitions that have `ff.autotune`, by name.
    tuned: dict[str, Tuned] = field(default_factory=dict)
    # The ops that have no kernel until they are called, by name.
    fused: dict[str, Elementwise | Folding] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*(kernel.name for kernel in self.parsed), *(each.name for each in self.definitions)]

    def kernels(self, only: str | None = None) -> list[ir.Kernel]:
        """Raises a Failure with the error of each kernel that has one."""
        kernels, errors = [kernel for kernel in self.parsed if only in (None, kernel.name)], []
        for definition in self.definitions:
            try:
                if only in (None, definition.name):
                    kernels.append(self._compiled(definition))
            except CompileError as error:
                errors.append(describe(error, definition))
        if errors:
            raise Failure(*errors)
        return kernels

    def _compiled(self, definition: KernelDefinition) -> ir.Kernel:
        kernel = compile_kernel(definition).kernel
        if (tuned := self.tuned.get(definition.name)) is None:
            return kernel
        # Whoever launches it works the grid out from these.
        note = f"Compiled with {tuned._described(definition.bindings)}."
        return dataclasses.replace(kernel, doc=f"{kernel.doc}\n\n{note}".strip())

    def backward_kernels(self) -> list[ir.Kernel]:
        """The gradient of each kernel along all its float arrays. Raises a Failure as `kernels` does."""
        if self.parsed:
            raise Failure(
                f"{shown(self.file.path)}: --backward needs Python source, "
                "as IR keeps no custom derivative rules"
            )
        kernels, errors = [], []
        for definition in self.definitions:
            name = definition.name
            try:
                if f"{name}_backward" in self.names:
                    report("warning", f"'{name}' is not differentiated, as '{name}_backward' exists")
                elif backward := backward_for_export(compile_kernel(definition, differentiating=True).kernel):
                    kernels.append(backward)
                else:
                    report("warning", f"'{name}' has no gradient, as it does not both read and write floats")
            except CompileError as error:
                errors.append(describe(error, definition))
        if errors:
            raise Failure(*errors)
        return kernels


def describe(error: CompileError, definition: KernelDefinition | None = None) -> str:
    span = dataclasses.replace(error.span, file=error.span.file and shown(Path(error.span.file)))
    lines = [str(CompileError(error.message, span, error.hint)), *error.callers]
    if definition and definition.bindings:
        lines.append(f"in the specialisation '{definition.name}'")
    return "\n".join(lines)


def find_files(paths: Sequence[Path], is_output: Callable[[Path], bool]) -> list[SourceFile]:
    files: list[SourceFile] = []
    for given in paths:
        path = Path(os.path.abspath(given))
        if path.is_dir():
            files += (SourceFile(found, path) for found in _walk(path) if not is_output(found))
        elif path.suffix.lower() in SUFFIXES:
            files.append(SourceFile(path, path.parent))
        else:
            raise Failure(f"{given} is not a .py file, an .ffir file or a folder")
    return list(dict.fromkeys(files))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Leaves out hidden files, virtual environments, programs, and links that lead in a circle."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith(".") or path.name in ("__main__.py", "setup.py"):
            continue
        if path.is_dir():
            seen = (*above, folder.resolve())
            if path.resolve() not in seen and not (path / "pyvenv.cfg").exists():
                yield from _walk(path, seen)
        elif path.suffix.lower() in SUFFIXES:
            yield path


def read_files(files: Sequence[SourceFile]) -> tuple[list[Contents], list[str]]:
    """What is in each file that can be read, and the errors of the others."""
    # Files that see the same modules are read together, so that those modules run once.
    groups: dict[tuple[Path, Path, Path], list[SourceFile]] = {}
    for file in files:
        groups.setdefault((import_root(file.path), file.path.parent, file.folder), []).append(file)
    contents: list[Contents] = []
    errors: list[str] = []
    for (root, *others), members in groups.items():
        with importing_from(root, others):
            for file in members:
                try:
                    with working(f"Reading {shown(file.path)}"):
                        is_ir = file.path.suffix.lower() == ".ffir"
                        contents.append(_read_ir(file) if is_ir else _read_python(file))
                except CompileError as error:
                    errors.append(describe(error))
                except Failure as failure:
                    errors += failure.args
    return contents, errors


def _read_ir(file: SourceFile) -> Contents:
    try:
        text = file.path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Failure(f"{shown(file.path)} is not UTF-8 text: {error}") from None
    return Contents(file, parsed=parse_kernels(text, str(file.path)))


def _read_python(file: SourceFile) -> Contents:
    contents = Contents(file)
    module, declared = import_file(file.path), {}
    for name, op in _own_fused(module).items():
        if isinstance(op, Elementwise) and (typed := op.declared_kernel()):
            declared[name] = typed
        else:
            contents.fused[name] = op
    for name, kernel in (_own_kernels(module) | declared).items():
        if not name.isidentifier() or keyword.iskeyword(name):
            raise Failure(f"{shown(file.path)}: {name!r} can't name a kernel; use a Python identifier")
        definition = dataclasses.replace(kernel.definition, name=name)
        (contents.generic if definition.unbound else contents.definitions).append(definition)
        if isinstance(kernel, Tuned):
            contents.tuned[name] = kernel
    return contents


def _own_fused(module: ModuleType) -> dict[str, Elementwise | Folding]:
    """The elementwise functions, reductions and scans that a module made, each under one name."""
    names: dict[Elementwise | Folding, str] = {}
    for name, value in vars(module).items():
        is_own = type(value) in (Elementwise, *Folding.__subclasses__()) and value.home is vars(module)
        if is_own and (value not in names or name == value.__name__):
            names[value] = name
    return {name: op for op, name in names.items()}


def _own_kernels(module: ModuleType) -> dict[str, Kernel | Tuned]:
    """The kernels that a module made, each under its function's name or else its first variable's."""
    names: dict[Kernel | Tuned, str] = {}
    for name, value in vars(module).items():
        if type(value) in (Kernel, Tuned) and (value not in names or name == value.definition.name):
            names[value] = name
    # A kernel belongs to the module of its `def` if that has it, and else to the first to finish with it.
    owners: dict[int, object] = {}
    defining = [kernel.definition.source.function.__globals__ for kernel in names]
    for kernel, scope in zip(names, defining, strict=True):
        if any(value is kernel for value in scope.values()):
            owners[id(kernel)] = scope
    undecided = {id(kernel) for kernel in names} - owners.keys()
    for other in list(sys.modules.values()) if undecided else ():
        scope = getattr(other, "__dict__", {})
        for held in undecided.intersection(map(id, scope.values())):
            owners.setdefault(held, scope)
    return {name: kernel for kernel, name in names.items() if owners.get(id(kernel)) is vars(module)}


def unspecialised(contents: Sequence[Contents]) -> list[str]:
    """A warning for each generic kernel of which no file exports an instance."""

    def place(definition: KernelDefinition) -> tuple[Path, int]:
        return Path(definition.source.file), definition.source.function.__code__.co_firstlineno

    exported = {place(definition) for each in contents for definition in each.definitions}
    warnings = []
    for definition in (generic for each in contents for generic in each.generic):
        if place(definition) not in exported:
            name, missing = definition.name, definition.unbound
            example = ", ".join(f"{variable}=..." for variable in missing)
            warnings.append(
                f"{shown(place(definition)[0])}:{definition.source.node.lineno}: '{name}' is generic in "
                f"{', '.join(missing)}, so it is not exported\n"
                f"hint: name an instance, as in {name}_1 = {name}.specialize({example})"
            )
    return warnings + _unexported_ops(contents)


def _unexported_ops(contents: Sequence[Contents]) -> list[str]:
    exported = {definition.source for each in contents for definition in each.definitions}
    warnings = []
    for path, name, op in ((each.file.path, *item) for each in contents for item in each.fused.items()):
        if not exported.isdisjoint(kernel.definition.source for kernel in op.named_kernels):
            continue
        if not isinstance(op, Elementwise):
            warnings.append(
                f"{shown(path)}: '{name}' has no named kernel, so it is not exported\n"
                f"hint: name one that folds rows, as in {name}_f32 = {name}.kernel(ff.f32)"
            )
        else:
            warnings.append(
                f"{shown(path)}:{op.source.node.lineno}: '{name}' leaves a type or constant open, so it is "
                "not exported\n"
                f"hint: annotate each argument, or name an instance: {name}_1 = {name}.kernel(...)"
            )
    return warnings


def positional_count(definition: KernelDefinition) -> int:
    """How many arguments keep their positions once the kernel is exported.

    A `Const` that is left at its default is no argument of the export, so those after it must be named.
    """
    count = 0
    for parameter in definition.source.parameters:
        declared = definition.source.signature.parameters[parameter.name]
        if parameter.kind == "const" and parameter.name in definition.bindings:
            continue
        if parameter.kind == "const" or declared.kind is declared.KEYWORD_ONLY:
            break
        count += 1
    return count
