#!/usr/bin/env python
"""Fit the maths library's polynomials and write codegen/library/coefficients.py. Needs SciPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import special

Values = NDArray[np.float64]
Curve = Callable[[Values], Values]

OUTPUT = Path(__file__).resolve().parent.parent / "codegen" / "library" / "coefficients.py"
HEADER = '"""Written by scripts/fit_polynomials.py. Each polynomial P lists its constant term first."""\n'
SAMPLES = 2000
REWEIGHTINGS = 200
TABLE_WORDS = 8
TABLE_PADDING = 24
LN2 = math.log(2)


@dataclass(frozen=True)
class Fit:
    """Choose P so that `base(x) + factor(x) * P(variable(x))` is nearest to `exact(x)` on an interval.

    Errors count relative to `scale(x)`, which is the exact value unless given.
    """

    name: str
    formula: str
    terms: int
    interval: tuple[float, float]
    exact: Curve
    base: Curve = np.zeros_like
    factor: Curve = np.ones_like
    variable: Curve = np.positive
    scale: Curve | None = None


def odd(name: str, terms: int, limit: float, exact: Curve) -> Fit:
    formula = f"{name.lower()}(x) = x + x^3 P(x^2)"
    return Fit(name, formula, terms, (0, limit), exact, np.positive, lambda x: x**3, np.square)


FITS = (
    Fit("EXP", "exp(x) = 1 + x P(x)", 6, (-LN2 / 2, LN2 / 2), np.exp, np.ones_like, np.positive),
    Fit("EXP2", "2^x = 1 + x P(x)", 6, (-0.5, 0.5), np.exp2, np.ones_like, np.positive),
    Fit("EXPM1", "expm1(x) = x + x^2 P(x)", 6, (-0.5, 0.5), np.expm1, np.positive, np.square),
    odd("SINH", 3, 1, np.sinh),
    odd("TANH", 5, 0.625, np.tanh),
    Fit("ERF", "erf(x) = x + x P(x^2)", 7, (0, 1), special.erf, np.positive, np.positive, np.square),
    Fit(
        "ERF_TAIL",
        "log2(erfc(x)) = P(x - 1)",
        7,
        (1, 4),
        lambda x: np.log2(special.erfc(x)),
        variable=lambda x: x - 1,
        scale=lambda x: 1 / (LN2 * special.erfc(x)),
    ),
    Fit(
        "ERFC",
        "exp(-x^2) / erfc(x) = sqrt(pi) x + P((x - 0.5) / (x + 2))",
        9,
        (0.5, 10.5),
        lambda x: 1 / special.erfcx(x),
        base=lambda x: float(np.float32(math.sqrt(math.pi))) * x,
        variable=lambda x: (x - 0.5) / (x + 2),
    ),
    Fit("LOG1P", "log1p(x) = x + x^2 P(x)", 8, (0.5**0.5 - 1, 2**0.5 - 1), np.log1p, np.positive, np.square),
    Fit(
        "LOG2_RATIO",
        "log2((1 + x) / (1 - x)) = x (5909 / 2048 + P(x^2))",
        5,
        (0, 3 - 8**0.5),
        lambda x: 2 * np.arctanh(x) / LN2,
        base=lambda x: x * 5909 / 2048,
        factor=np.positive,
        variable=np.square,
    ),
    Fit("CBRT", "cbrt(x) = P(x)", 4, (1, 8), np.cbrt),
    odd("SIN", 3, math.pi / 4, np.sin),
    Fit("COS", "cos(x) = 1 + x^2 P(x^2)", 4, (0, math.pi / 4), np.cos, np.ones_like, np.square, np.square),
    odd("TAN", 6, math.pi / 4, np.tan),
    odd("ASIN", 5, 0.5, np.arcsin),
    odd("ATAN", 8, 1, np.arctan),
)


def minimax(columns: Values, target: Values) -> Values:
    """Least squares, reweighted towards the worst errors until they are level (Lawson's method)."""
    weights = np.ones_like(target)
    for _ in range(REWEIGHTINGS):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(columns * root[:, None], target * root)[0]
        weights *= np.abs(columns @ solution - target)
        weights /= weights.max()
    return solution


def solve(fit: Fit) -> tuple[list[np.float32], float]:
    """The coefficients and their worst error. Each is rounded to f32 before the rest are fitted again."""
    low, high = fit.interval
    x = low + (high - low) * (1 - np.cos(np.pi * (np.arange(SAMPLES) + 0.5) / SAMPLES)) / 2
    scale = np.abs((fit.scale or fit.exact)(x))
    columns = np.vander(fit.variable(x), fit.terms, increasing=True) * (fit.factor(x) / scale)[:, None]
    rest = (fit.exact(x) - fit.base(x)) / scale
    coefficients = []
    for term in range(fit.terms):
        coefficients.append(np.float32(minimax(columns[:, term:], rest)[0]))
        rest = rest - columns[:, term] * float(coefficients[-1])
    return coefficients, float(np.abs(rest).max())


def turns_per_radian() -> list[int]:
    """The binary digits of 1 / (2 pi) in words, from pi / 4 = atan(1/2) + atan(1/3) in integers."""
    bits = 32 * TABLE_WORDS
    one = 1 << (2 * bits)
    eighth_turn = sum(
        (-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for n in (2, 3) for k in range(bits)
    )
    digits = (one << (bits - TABLE_PADDING)) // (8 * eighth_turn)
    return [(digits >> shift) & 0xFFFFFFFF for shift in range(bits - 32, -1, -32)]


def entry(comment: str, name: str, items: list[str]) -> str:
    lines = "".join(f"    {item},\n" for item in items)
    return f"\n# {comment}\n{name} = (\n{lines})\n"


def main() -> None:
    text = HEADER
    for fit in FITS:
        coefficients, error = solve(fit)
        low, high = fit.interval
        comment = f"{fit.formula} on [{low:.3g}, {high:.3g}], to {error:.1e}"
        text += entry(comment, fit.name, [repr(float(str(number))) for number in coefficients])
    words = [f"0x{word:08X}" for word in turns_per_radian()]
    text += entry(f"The bits of 1 / (2 pi), after {TABLE_PADDING} zeros", "TURNS_PER_RADIAN", words)
    OUTPUT.write_text(text)


if __name__ == "__main__":
    main()
