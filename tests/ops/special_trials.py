"""Running the special functions on their cases and measuring the errors, for the tests and the script."""

import re
from pathlib import Path
from typing import Any, TypeVar

import mpmath as mp
import numpy as np
from special_cases import CASES, Draws

import fourfold as ff
from fourfold.ops import special

T = TypeVar("T")
PAGE = Path(__file__).parents[2] / "docs" / "special.md"
# A kernel for each, as drivers are slow both on many kernels and on a huge one.
_NAMES = list(CASES)
GROUPS = {"closed": _NAMES[:21], "iterated": _NAMES[21:29], "hypergeometric": _NAMES[29:]}


@ff.kernel
def call_each(x: ff.Array[T], out: ff.Array[T], calls: ff.Const[Any]):
    i = ff.global_id()
    for k in ff.unroll(range(len(calls))):
        function, arity = calls[k]
        out[k, i] = function(*(x[k, 0, i], x[k, 1, i], x[k, 2, i], x[k, 3, i])[:arity])


def evaluate(arguments):
    """The results for each name's arguments, from kernels that call the functions as a user's would."""
    results = {}
    for names in (group for group in GROUPS.values() if group[0] in arguments):
        given = [np.stack(arguments[name]) for name in names]
        length = max(each.shape[1] for each in given)
        x = np.stack([np.pad(each, [(0, 4 - len(each)), (0, length - each.shape[1])]) for each in given])
        out = np.empty((len(names), length), x.dtype)
        calls = tuple((getattr(special, name), len(arguments[name])) for name in names)
        call_each(x, out, calls, threads=length)
        results |= {name: row[: len(arguments[name][0])] for name, row in zip(names, out, strict=True)}
    return results


def stated_bounds():
    """For each function, the manual's bounds for f32 and f64, in epsilons."""
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \| (\d+) \|", PAGE.read_text("utf-8"), re.MULTILINE)
    return {name: {"float32": int(narrow), "float64": int(wide)} for name, narrow, wide in rows}


class Trial:
    """One function's arguments in one type, and the best values known for it there."""

    def __init__(self, name, dtype, count, reach=1):
        self.name, self.case, self.info = name, CASES[name], np.finfo(dtype)
        with np.errstate(all="ignore"):
            self.arguments = [each.astype(dtype) for each in self.case.draw(Draws(count, dtype, reach))]
            self.wide = [each.astype(np.float64) for each in self.arguments]
            self.expected = self.case.reference(*self.wide)
            self.scale = self.case.scale(self.case.reference, self.expected, *self.wide)
        self.is_settled = np.zeros(count, bool)

    def errors(self, found):
        """In epsilons of the scale. Infinity counts as the greatest float, and a subnormal as zero."""
        top, tiny = float(self.info.max), float(self.info.tiny)
        with np.errstate(all="ignore"):
            gap = abs(np.clip(found.astype(np.float64), -top, top) - np.clip(self.expected, -top, top))
            scale = np.minimum(
                np.where(np.isnan(self.scale), abs(self.expected), self.scale), np.finfo(self.scale.dtype).max
            )
            errors = np.where(gap <= 2 * tiny, 0, gap / scale / float(self.info.eps))
        is_excused = np.isnan(found) & (np.isnan(self.expected) | self.case.may_refuse)
        return np.where(is_excused, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))

    def settle(self, at, found):
        """Replace SciPy's value at one point with mpmath's."""

        def evaluate(*args):
            hint = [found[at]] * self.case.corrects
            with mp.workdps(40):
                return np.array(
                    [float(self.case.exact(*(mp.mpf(float(each)) for each in (*np.ravel(args), *hint))))]
                )

        point = [each[at : at + 1] for each in self.wide]
        with np.errstate(all="ignore"):
            value = evaluate(*point)
            self.expected[at], self.scale[at] = value[0], self.case.scale(evaluate, value, *point)[0]
        self.is_settled[at] = not self.case.corrects or found[at] == value[0]

    def worst(self, found, enough=0):
        """The greatest error and its arguments. Errors up to `enough` may be SciPy's."""
        errors, checked = self.errors(found), self.is_settled.copy()
        while errors[at := errors.argmax()] > enough and not checked[at]:
            self.settle(at, found)
            errors, checked[at] = self.errors(found), True
        where = ", ".join(repr(float(each[at])) for each in self.wide)
        return float(errors[at]), f"{self.name}({where}) = {found[at]!s}, not {self.expected[at]}"
