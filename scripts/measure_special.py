#!/usr/bin/env python
"""Measure each special function's greatest error, and exit with 1 if one is past docs/special.md's bound."""

from __future__ import annotations

import argparse
import math
import re
import sys
from pathlib import Path

import numpy as np
from measure_accuracy import TEST_DEVICES, find

import fourfold as ff

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "ops"))
from special_cases import CASES
from special_trials import PAGE, Trial, evaluate, stated_bounds

# Ten times the tests' degrees and parameters.
REACH = 10
# Settling every smaller error with mpmath would take too long, so SciPy's may stand for ours.
SETTLED_ABOVE = 4


def measure(devices: list[str], dtype: np.dtype[np.floating], count: int) -> dict[str, float]:
    """Each function's worst over the devices that have the type."""
    trials = {name: Trial(name, dtype, count, REACH) for name in CASES}
    bounds, worst = stated_bounds(), {}
    for device_name in devices:
        with find(device_name) as device:
            if dtype == np.float64 and "f64" not in device.limits.wide_types:
                continue
            results = evaluate({name: trial.arguments for name, trial in trials.items()})
        for name, found in results.items():
            bound = bounds[name][dtype.name]
            error, where = trials[name].worst(found, min(SETTLED_ABOVE, bound / 2) * (dtype == np.float64))
            worst[name] = max(worst.get(name, 0), error)
            refused = np.isnan(found) & ~np.isnan(trials[name].expected)
            notes = " PAST ITS BOUND" * (error > bound) + f"; {refused.mean():.1%} NaN" * bool(refused.any())
            print(f"{device_name} {dtype} {error:6.1f} at {where}{notes}", flush=True)
    return worst


def with_figures(page: str, narrow: dict[str, float], wide: dict[str, float]) -> str:
    def rewrite(row: re.Match[str]) -> str:
        return f"{row[1]} {math.ceil(narrow[row[2]])} | {math.ceil(wide[row[2]])} |"

    return re.sub(r"(?m)^(\| `(\w+)` \| \d+ \| \d+ \|)[^|]*\|[^|]*\|", rewrite, page)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", metavar="NAMES", help=f"also {TEST_DEVICES}; default: all drivers")
    parser.add_argument("--count", type=int, default=5000, help="points for each function")
    parser.add_argument("--table", action="store_true", help="put the figures in the page")
    options = parser.parse_args()
    devices = options.device.split(",") if options.device else [str(one) for one in ff.devices()[:-1]]
    worst = {name: measure(devices, np.dtype(name), options.count) for name in ("float32", "float64")}
    if options.table:
        if not worst["float64"]:
            parser.error("--table needs a device that has f64")
        PAGE.write_text(with_figures(PAGE.read_text("utf-8"), *worst.values()), "utf-8")
    bounds = stated_bounds()
    return int(any(error > bounds[name][dtype] for dtype in worst for name, error in worst[dtype].items()))


if __name__ == "__main__":
    sys.exit(main())
