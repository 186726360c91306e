"""`fourfold compile` and `fourfold ir`."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from ..codegen.compiler import as_exported
from ..codegen.export import Export, export_module
from ..codegen.targets import Target
from ..dsl import ir
from ..dsl.errors import CompileError
from ..dsl.passes import Options, optimize, pipeline
from ..dsl.text import format_kernels
from .importing import shown
from .output import Drift, find_drift, is_generated, update
from .sources import Contents, describe, find_files, positional_count, read_files, unspecialised
from .terminal import Failure, count, report, say, working
from .tuning import apply_tuning


def compile_paths(
    paths: Sequence[Path],
    targets: Sequence[Target],
    out: Path,
    check: bool,
    hosts: Collection[str] = (),
    backward: bool = False,
    tuning: Path | None = None,
) -> list[str]:
    """Returns the paths of all the export's files in `out`."""
    own_ir = (out / "ir").resolve()
    sources = find_files(
        paths,
        lambda file: is_generated(file) and (file.suffix == ".py" or file.resolve().is_relative_to(own_ir)),
    )
    contents, errors = read_files(sources)
    if tuning and not errors:
        apply_tuning(contents, tuning, targets)
    exports = _export_all(contents, targets, hosts, backward, errors)
    files = {
        name: text.encode(errors="backslashreplace") for each in exports for name, text in each.files.items()
    }
    # A folder stands for all that `out` should hold; a file, only for its own outputs.
    modules = None if any(path.is_dir() for path in paths) else {source.module for source in sources}
    drift = find_drift(out, files, modules)
    if not files and not (drift.stale and sources):
        raise Failure(f"there is no kernel to export in {', '.join(map(str, paths))}")
    _refuse_to_overwrite(out, drift, [source.path for source in sources])
    if check:
        _report_drift(out, drift)
    else:
        update(out, files, drift)
        for name in drift.stale:
            say(f"Removed {out / name}")
    written = len(drift.missing) + len(drift.changed)
    say(f"{out} is up to date: {count(len(files), 'file')}" + ("" if check else f", {written} written"))
    return list(files)


def _export_all(
    contents: Sequence[Contents],
    targets: Sequence[Target],
    hosts: Collection[str],
    backward: bool,
    errors: list[str],
) -> list[Export]:
    """Raises a Failure with `errors` and every other that it finds."""
    # A file that could not be read may hold the specialisations.
    for warning in () if errors else unspecialised(contents):
        report("warning", warning)
    wanted = [each for each in contents if each.names]
    errors += _name_clashes(wanted)
    exports = []
    for number, each in enumerate(wanted, 1):
        label = f"[{number}/{len(wanted)}] {shown(each.file.path)}"
        try:
            with working(label):
                kernels = each.kernels()
                kernels += each.backward_kernels() if backward else []
                if errors:
                    continue
                exports.append(_export(each, kernels, targets, hosts))
        except CompileError as error:
            errors.append(describe(error))
        except Failure as failure:
            errors += failure.args
        else:
            say(f"{label}: {count(len(kernels), 'kernel')}")
            for kernel in exports[-1].manifest.kernels:
                for target, reason in kernel.unsupported.items():
                    report("warning", f"'{kernel.signature.name}' is not exported to {target}: {reason}")
    if errors:
        raise Failure(*errors)
    return exports


def _export(
    contents: Contents, kernels: Sequence[ir.Kernel], targets: Sequence[Target], hosts: Collection[str]
) -> Export:
    _refuse_lowered(contents, kernels)
    positional = {definition.name: positional_count(definition) for definition in contents.definitions}
    return export_module(contents.file.module, contents.file.path.name, kernels, targets, positional, hosts)


def _refuse_lowered(contents: Contents, kernels: Sequence[ir.Kernel]) -> None:
    """The passes build in assumptions about the arrays, which the Python module could not keep to."""
    for kernel in kernels:
        assumes = any(array.layout != ir.Layout(array.layout.order) for array in kernel.arrays.values())
        if kernel.flat or kernel.lanes > 1 or assumes:
            raise Failure(
                f"{shown(contents.file.path)}: '{kernel.name}' has been through the passes, "
                "or assumes a layout\n"
                "hint: use what `fourfold ir` prints without --after"
            )


def _name_clashes(contents: Sequence[Contents]) -> list[str]:
    # Many file systems ignore case, and an export should be usable on all.
    first: dict[str, Contents] = {}
    return [
        f"{shown(other.file.path)} and {shown(each.file.path)} share the output name '{each.file.module}'\n"
        "hint: rename one, or give a folder above both, whose subfolders are then mirrored"
        for each in contents
        if (other := first.setdefault(each.file.module.casefold(), each)) is not each
    ]


def _refuse_to_overwrite(out: Path, drift: Drift, inputs: Sequence[Path]) -> None:
    read = {os.path.realpath(path) for path in inputs}
    errors = [f"{out / name} is in the way, and fourfold did not write it" for name in drift.foreign]
    errors += [
        f"{out / name} is an input, and would be overwritten"
        for name in (*drift.changed, *drift.stale)
        if os.path.realpath(out / name) in read
    ]
    if errors:
        raise Failure(*errors[:-1], f"{errors[-1]}\nhint: move it, or choose another --out")


def _report_drift(out: Path, drift: Drift) -> None:
    kinds = {"missing": drift.missing, "changed": drift.changed, "stale": drift.stale}
    lines = [f"  {kind}: {out / name}" for kind, names in kinds.items() for name in names]
    if lines:
        raise Failure("\n".join([f"{out} is out of date", *lines, "hint: run this again without --check"]))


def ir_text(path: Path, only: str | None, after: str | None) -> str:
    options = Options()
    if after is not None and after not in pipeline(options):
        raise Failure(f"there is no pass '{after}'; the passes are {', '.join(pipeline(options))}")
    contents, errors = read_files(find_files([path], lambda _: False))
    if errors:
        raise Failure(*errors)
    (found,) = contents
    if only not in found.names:
        for warning in unspecialised(contents):
            report("warning", warning)
    if not found.names:
        raise Failure(f"there is no kernel to show in {path}")
    if only not in (None, *found.names):
        raise Failure(f"{path} exports no kernel '{only}', only {', '.join(found.names)}")
    kernels = found.kernels(only)
    if after is not None:
        _refuse_lowered(found, kernels)
        kernels = [optimize(as_exported(kernel), options, after) for kernel in kernels]
    return format_kernels(kernels)
