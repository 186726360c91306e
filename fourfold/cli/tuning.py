"""`fourfold compile --tuning`: giving autotuned kernels the constants that a file has for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ..codegen.targets import Target
from ..runtime.tuning_file import read_entries
from .sources import Contents
from .terminal import Failure, report, say


def apply_tuning(contents: Sequence[Contents], path: Path, targets: Sequence[Target]) -> None:
    backends = {"webgpu" if target.name == "wgsl" else target.name for target in targets}
    if not any(each.tuned for each in contents):
        report("warning", f"{path} is not used, as no kernel here has @ff.autotune")
    try:
        entries = read_entries(path)
        for each in contents:
            for position, definition in enumerate(each.definitions):
                if (tuned := each.tuned.get(name := definition.name)) is None:
                    continue
                if (constants := tuned._exported(entries, backends, path)) is None:
                    report(
                        "warning", f"{path} has nothing for '{name}' on these targets; it keeps its default"
                    )
                    continue
                bindings = {**definition.bindings, **constants}
                each.definitions[position] = dataclasses.replace(definition, bindings=bindings)
                say(f"{name}: {tuned._described(bindings)}")
    except ValueError as error:
        raise Failure(str(error)) from None
