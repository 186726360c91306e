"""`python -m fourfold.doctor BACKEND INDEX FILE` checks one device, in a process that a driver may kill.

FILE gains a line of JSON as each step starts and ends, so it shows how far the process came.
"""

from __future__ import annotations

import json
import sys

from ..runtime import discovery
from ..runtime.errors import DeviceError
from .checks import CHECKS, first_difference, long_loops


def examine(backend: str, index: int, path: str) -> None:
    def note(**event: object) -> None:
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    found = discovery.devices_of(backend)
    note(names=[device.name for device in found], problems=discovery.problems[backend])
    for name, check in CHECKS.items() if index < len(found) else ():
        if check is long_loops and found[index].target is None:
            continue  # The interpreter has no driver to cut a loop, and would take seconds.
        note(step=f"checking {name}")
        with found[index] as device:
            try:
                if difference := first_difference(check):
                    note(fault=f"{name}: {difference}")
            except (DeviceError, MemoryError) as error:
                known = check is long_loops and device.target is not None and device.target.cuts_loops
                note(**{"limit" if known else "fault": f"{name}: {error}"})
    note(step="closing the driver", finished=True)


if __name__ == "__main__":
    examine(sys.argv[1], int(sys.argv[2]), sys.argv[3])
