"""`fourfold doctor`. This process loads no driver, so none can crash or hang it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.discovery import BACKENDS, HOW_TO_GET
from .terminal import Failure, count, say, working

_HOW_TO_FIX = {
    "cuda": "update NVIDIA's driver, and reinstall fourfold's `cuda` extra",
    "opencl": "update or reinstall the OpenCL driver; on Linux, /etc/OpenCL/vendors lists those that load",
    "webgpu": "update the GPU's driver, or Mesa for llvmpipe",
    "metal": "use webgpu, and report this output: fourfold's Metal driver is unproven",
    "interpreter": "reinstall fourfold and NumPy",
}
_LONG_LOOPS = "A kernel with such a loop raises this error. The lavapipe of Mesa 26 has no such limit."
_INDENT = " " * 15


@dataclass
class _Examination:
    backend: str
    index: int
    # The backend's devices, and why others can't be used.
    names: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    # Faults that fourfold knows of, and turns into errors.
    limits: list[str] = field(default_factory=list)

    @property
    def is_found(self) -> bool:
        return self.index < len(self.names)

    def __str__(self) -> str:
        return f"{self.backend}:{self.index}" if self.is_found else self.backend


def run_doctor(device: str | None, seconds: float) -> None:
    backends, index = list(BACKENDS), None
    if device is not None:
        match = re.fullmatch(r"(\w+)(?::(\d+))?", device.strip().lower())
        if match is None or match[1] not in _HOW_TO_FIX:
            raise Failure(f"there is no device {device!r}: name one of {', '.join(BACKENDS)}")
        backends, index = [match[1]], int(match[2] or 0)

    def examine_all(backend: str) -> list[_Examination]:
        first = _examine(backend, index or 0, seconds)
        others = range(1, len(first.names)) if index is None else ()
        return [first, *(_examine(backend, other, seconds) for other in others)]

    with working("Checking each device against NumPy"), ThreadPoolExecutor() as pool:
        results = [result for each in pool.map(examine_all, backends) for result in each]
    for result in results:
        _show(result)
    if faulty := [str(result) for result in results if result.faults]:
        raise Failure(
            f"faulty: {', '.join(faulty)}. Until that is fixed, choose another with FOURFOLD_DEVICE"
        )
    if not (passed := sum(result.is_found for result in results)):
        raise Failure(f"there is no device {device!r}")
    say(f"\nNo wrong answer from {count(passed, 'device')}.")


def _examine(backend: str, index: int, seconds: float) -> _Examination:
    result, step, finished = _Examination(backend, index), "looking for devices", False
    with tempfile.TemporaryDirectory(prefix="fourfold-doctor-", ignore_cleanup_errors=True) as scratch:
        events, output = Path(scratch, "events"), Path(scratch, "output")
        events.touch()
        # With an empty cache, the driver's compiler has to work today.
        environment = os.environ | {"FOURFOLD_CACHE_DIR": scratch, "FOURFOLD_CHECK": "0"}
        command = [sys.executable, "-P", "-m", "fourfold.doctor", backend, str(index), str(events)]
        status = _run(command, environment, output, seconds)
        # A line that lacks its end was cut short.
        for event in map(json.loads, events.read_text("utf-8").split("\n")[:-1]):
            step, finished = event.get("step", step), event.get("finished", False)
            result.names += event.get("names", [])
            result.problems += event.get("problems", [])
            result.faults += [event["fault"]] if "fault" in event else []
            result.limits += [event["limit"]] if "limit" in event else []
        if status != 0 or not finished:
            last_words = output.read_text("utf-8", "replace").strip().splitlines()[-3:]
            result.faults.append("\n".join([f"{_ending(status, seconds)} while {step}", *last_words]))
    return result


def _run(command: list[str], environment: dict[str, str], output: Path, seconds: float) -> int | None:
    """The exit status, or None if time ran out."""
    with output.open("wb") as file:
        child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        child.kill()
        # A process that is stuck inside the system's kernel does not die even now.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(2)
        return None


def _ending(status: int | None, seconds: float) -> str:
    if status is None:
        return f"gave no answer within {seconds:g} s"
    return f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"


def _show(result: _Examination) -> None:
    name = result.names[result.index] if result.is_found else ""
    verdict = "FAULTY" if result.faults else "limited" if result.limits else "ok" if name else "not found"
    say(f"{result!s:<15}{verdict:<11}{name}".rstrip())
    lines = [*result.faults, *result.limits, *(result.problems if result.index == 0 else ())]
    if result.faults:
        lines.append(f"To fix it: {_HOW_TO_FIX[result.backend]}.")
    elif result.limits:
        lines.append(_LONG_LOOPS)
    elif not result.names:
        lines.append(f"No {result.backend} device: {HOW_TO_GET[result.backend]}.")
    for line in lines:
        say(textwrap.indent(line, _INDENT))
