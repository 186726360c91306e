#!/usr/bin/env python
"""Measure each maths builtin's greatest f32 error on each device, and keep the tables of docs/accuracy.md.

measure_accuracy.py --json FILE [--device cuda,opencl,webgpu]    measure; exit 1 if a bound is passed
measure_accuracy.py --table FILE...                              put those devices' columns in the page
"""

from __future__ import annotations

import argparse
import importlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import fourfold as ff
from fourfold import Array, Const, f32

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
# For each builtin and each of RANGES, the worst case.
Results = dict[str, dict[str, dict[str, Any]]]

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "accuracy.md"
RANGES = ("normal", "subnormal")
TEST_DEVICES = ("chromium", "cuda-host", "metal-host")
PER_BINADE = 256
DENSE = 2**16
TINY = 2.0**-126


def _each(function: Callable[[float], float]) -> Callable[[Doubles], Doubles]:
    return lambda x: np.fromiter(map(function, x.tolist()), np.float64, len(x))


# The reference in f64, and the interval where an implementation changes its method or meets a limit.
UNARY: dict[str, tuple[Callable[[Doubles], Doubles], float, float]] = {
    "sqrt": (np.sqrt, 0, 4),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 0, 4),
    "cbrt": (np.cbrt, -9, 9),
    "exp": (np.exp, -105, 90),
    "exp2": (np.exp2, -152, 129),
    "expm1": (np.expm1, -21, 90),
    "log": (np.log, 0, 4),
    "log2": (np.log2, 0, 4),
    "log10": (np.log10, 0, 4),
    "log1p": (np.log1p, -1, 4),
    "sin": (np.sin, -(2**20), 2**20),
    "cos": (np.cos, -(2**20), 2**20),
    "tan": (np.tan, -(2**20), 2**20),
    "asin": (np.arcsin, -1, 1),
    "acos": (np.arccos, -1, 1),
    "atan": (np.arctan, -9, 9),
    "sinh": (np.sinh, -91, 91),
    "cosh": (np.cosh, -91, 91),
    "tanh": (np.tanh, -11, 11),
    "asinh": (np.arcsinh, -9, 9),
    "acosh": (np.arccosh, 1, 9),
    "atanh": (np.arctanh, -1, 1),
    "erf": (_each(math.erf), -5, 5),
    "erfc": (_each(math.erfc), -5, 11),
}
BINARY = {"/": np.divide, "pow": np.power, "atan2": np.arctan2, "hypot": np.hypot}
# The f32 nearest to a multiple of pi / 2, from a search of them all.
CANCELLING = np.array([0x6F79BE45, 0x50A3E87F, 0x437CE5F1, 0x6A1976F1, 0x53B146A6], np.uint32)


@ff.func
def divide(x: f32, y: f32) -> f32:
    return x / y


@ff.kernel
def apply_unary(x: Array[f32], out: Array[f32], functions: Const[Any]) -> None:
    i = ff.global_id()
    for k in ff.unroll(range(len(functions))):
        out[k, i] = functions[k](x[k, i])


@ff.kernel
def apply_binary(x: Array[f32], y: Array[f32], out: Array[f32], functions: Const[Any]) -> None:
    i = ff.global_id()
    for k in ff.unroll(range(len(functions))):
        out[k, i] = functions[k](x[i], y[i])


def joined(*parts: ArrayLike) -> Floats:
    x = np.concatenate([np.ravel(part).astype(np.float32) for part in parts])
    # Signalling NaNs have special cases of their own in C's library.
    return np.where(np.isnan(x), np.float32("nan"), x)


def around(points: ArrayLike, reach: int) -> Floats:
    """The floats within `reach` steps of each point, with both signs."""
    bits = joined(points).view(np.int32)[:, None] + np.arange(-reach, reach + 1, dtype=np.int32)
    return joined(bits.view(np.float32), -bits.view(np.float32))


def every_binade(rng: np.random.Generator, count: int) -> Floats:
    """As many from each binade and sign, the subnormal binades included."""
    x = 2.0 ** np.arange(-149, 128)[:, None] * (1 + rng.integers(0, 2**23, (277, 2 * count)) / 2**23)
    return joined(x[:, :count], -x[:, count:])


def unary_inputs() -> Floats:
    rng = np.random.default_rng(0)
    seams = [0, 0.5, 0.625, 0.5**0.5, math.pi / 4, 1, 2**0.5, 4, 10, 2.0**26, math.inf]
    limits = [126, 128, 129, 150]
    common = joined(
        every_binade(rng, PER_BINADE),
        rng.uniform(-2, 2, DENSE),
        around([*seams, *limits, *np.multiply(limits, math.log(2))], 200),
        around(2.0 ** np.arange(-149, 128), 2),
        around(np.arange(1, 1000) * math.pi / 2, 1),
        around(CANCELLING.view(np.float32), 1),
    )
    return np.stack([joined(common, rng.uniform(low, high, DENSE)) for _, low, high in UNARY.values()])


def binary_inputs() -> tuple[Floats, Floats]:
    rng = np.random.default_rng(1)
    special = around([0, TINY, 0.5, 1, 2, 3, 24, 2.0**23, 2.0**24, 2.0**40, 2.0**126, 2.0**127, math.inf], 1)
    spread = every_binade(rng, PER_BINADE // 2)
    bases = np.abs(spread), joined(1 + rng.normal(size=DENSE) * np.logspace(-7, -0.5, DENSE))
    pairs = [
        np.meshgrid(special, special),
        (spread, rng.permutation(spread)),
        (spread, spread * rng.uniform(-3, 3, len(spread))),
        rng.uniform(-9, 9, (2, DENSE)),
        (rng.uniform(-9, 9, DENSE), rng.integers(-40, 40, DENSE)),
        # Powers that span the whole range of results.
        *((base, rng.uniform(-152, 130, len(base)) / np.log2(base)) for base in bases),
    ]
    x, y = (joined(*side) for side in zip(*pairs, strict=True))
    return x, y


def ulp_errors(got: Floats, exact: Doubles) -> Doubles:
    """Infinity counts as the float after the greatest. NaNs and true infinities must match."""
    clipped = np.clip(exact, -(2.0**128), 2.0**128)
    exponent = np.where(clipped == 0, -125, np.clip(np.frexp(clipped)[1], -125, 128))
    errors = np.ldexp(np.abs(np.clip(got.astype(np.float64), -(2.0**128), 2.0**128) - clipped), 24 - exponent)
    errors[np.isnan(errors) | (np.isinf(exact) & (got != exact))] = math.inf
    errors[np.isnan(exact) & np.isnan(got)] = 0
    return errors


def is_subnormal(x: Floats | Doubles) -> NDArray[np.bool_]:
    return (np.abs(x) < TINY) & (x != 0)


class Case:
    """One builtin's arguments and exact results."""

    def __init__(self, reference: Callable[..., Doubles], *arguments: Floats) -> None:
        self.arguments, self.exact = arguments, reference(*(x.astype(np.float64) for x in arguments))
        # A result that is within its bound of the least normal may come out subnormal too.
        small = np.any([is_subnormal(x) for x in (*arguments, self.exact * (1 - 2.0**-19))], axis=0)
        self.places = dict(zip(RANGES, (np.flatnonzero(~small), np.flatnonzero(small)), strict=True))

    def worst(self, got: Floats) -> dict[str, dict[str, Any]]:
        errors = ulp_errors(got, self.exact)
        places = {name: among[errors[among].argmax()] for name, among in self.places.items()}
        # As text, because JSON has no infinity.
        return {
            name: {
                "ulp": str(errors[at]),
                "at": [str(x[at]) for x in self.arguments],
                "got": str(got[at]),
                "exact": str(self.exact[at]),
            }
            for name, at in places.items()
        }


def find(name: str) -> Any:
    """A device, or one of the tests' stand-ins for a device."""
    if name not in TEST_DEVICES:
        return ff.device(name)
    sys.path.append(str(ROOT / "tests"))
    if name == "chromium":
        return importlib.import_module("browser.device").find()
    return importlib.import_module("harness").find(name)


def measure(devices: list[str]) -> Iterator[tuple[str, Results]]:
    """Each device's column heading and results."""
    rows, (x, y) = unary_inputs(), binary_inputs()
    cases = {name: Case(UNARY[name][0], row) for name, row in zip(UNARY, rows, strict=True)}
    cases |= {name: Case(reference, x, y) for name, reference in BINARY.items()}
    unary, binary = (
        tuple(divide if name == "/" else getattr(ff, name) for name in names) for names in (UNARY, BINARY)
    )
    for name in devices:
        with find(name) as device:
            first, second = ff.empty(rows.shape, f32), ff.empty((len(BINARY), len(x)), f32)
            apply_unary(rows, first, unary, threads=rows.shape[1])
            apply_binary(x, y, second, binary, threads=len(x))
            got = zip(cases.items(), [*first.numpy(), *second.numpy()], strict=True)
        yield f"{device.backend}: {device.name}", {name: case.worst(row) for (name, case), row in got}


def stated_bounds() -> dict[str, int]:
    manual = (ROOT / "docs" / "language.md").read_text("utf-8")
    rows = re.findall(r"^\| (\d+) \| (.*) \|$", manual, re.MULTILINE)
    return {name: int(bound) for bound, names in rows for name in re.findall("`(.+?)`", names)}


def past_bounds(results: Results) -> list[str]:
    bounds = stated_bounds()
    return [
        f"{name}({', '.join(worst['at'])}) = {worst['got']}, not {worst['exact']}: "
        f"{float(worst['ulp']):.3g} ULP, where {bounds[name]} are allowed"
        for name, ranges in results.items()
        if float((worst := ranges["normal"])["ulp"]) > bounds[name]
    ]


def figure(ulp: str) -> str:
    """Rounded up. A dash stands for more than any bound, which is what flushing to zero gives."""
    return f"{math.ceil(float(ulp) * 10) / 10:.1f}" if float(ulp) < 100 else "-"


def with_columns(page: str, measured: dict[str, Results]) -> str:
    """The page's tables, one for each of RANGES, with these devices' columns added or replaced."""
    ranges = iter(RANGES)

    def rewrite(table: re.Match[str]) -> str:
        heading, _, *lines = (re.split(r"\s*\|\s*", line)[1:-1] for line in table[0].splitlines())
        columns = {label: {line[0]: line[k] for line in lines} for k, label in enumerate(heading) if k}
        which, names = next(ranges), [f"`{name}`" for name in (*UNARY, *BINARY)]
        for label, results in measured.items():
            columns[label.replace("|", " ")] = {
                f"`{name}`": figure(worst[which]["ulp"]) for name, worst in results.items()
            }
        body = ([name, *(column.get(name, "") for column in columns.values())] for name in names)
        rows = [[heading[0], *columns], ["---"] * (len(columns) + 1), *body]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows)

    return re.sub(r"(?m)^\| Builtin \|.*\n(?:\|.*\n)*", rewrite, page)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    parser.add_argument("--device", metavar="NAMES", help=f"also {TEST_DEVICES}; default: all drivers")
    parser.add_argument("--table", type=Path, nargs="+", metavar="FILE", help="results to put in the page")
    options = parser.parse_args()
    measured: dict[str, Results] = {}
    if options.table:
        for file in options.table:
            measured |= json.loads(file.read_text("utf-8"))
        PAGE.write_text(with_columns(PAGE.read_text("utf-8"), measured), "utf-8")
        return 0
    names = options.device.split(",") if options.device else [str(one) for one in ff.devices()[:-1]]
    with np.errstate(all="ignore"):
        for label, results in measure(names):
            measured[label] = results
            print(label, *(past_bounds(results) or ["within every bound"]), sep="\n    ", flush=True)
            if options.json:
                options.json.write_text(json.dumps(measured, indent=1) + "\n", "utf-8")
    return int(any(map(past_bounds, measured.values())))


if __name__ == "__main__":
    sys.exit(main())
