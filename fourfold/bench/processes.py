"""Running Python afresh, and loading files that a benchmark has written."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

_TIMEOUT_SECONDS = 120


def run_python(*arguments: str, **variables: str) -> str:
    """The output of a new interpreter that finds the same packages as this one."""
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", *arguments]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
    )
    if done.returncode:
        last_lines = " ".join(" ".join((done.stderr or done.stdout).splitlines()[-3:]).split())
        raise RuntimeError(f"Python exited with status {done.returncode}: {last_lines}")
    return done.stdout


def load_module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
