"""What the language's tests share.

A shader takes a good part of a second to compile, so each kernel here computes many results, one to a row.
"""

import contextlib
import importlib.util
import itertools
import math
from typing import TypeVar

import numpy as np
import pytest

import fourfold as ff
from fourfold import Array, Const, i32

X, Y, Result = TypeVar("X"), TypeVar("Y"), TypeVar("Result")
INTEGERS = (ff.i32, ff.u32, ff.i64, ff.u64)


@ff.kernel
def _tabulate(x: Array[X], y: Array[Y], out: Array[Result], function: Const):
    i = ff.global_id()
    results = function(x[i], y[i])
    for row in ff.unroll(range(len(results))):
        out[row, i] = results[row]


@ff.kernel
def _tabulate_each(x: Array[i32], y: Array[i32], out: Array[i32], functions: Const):
    i = ff.global_id()
    for row in ff.unroll(range(len(functions))):
        out[row, i] = functions[row](x[i], y[i])


def tabulate(function, x, y, rows, dtype):
    """A row for each item of the tuple `function(x[i], y[i])`."""
    out = np.zeros((rows, len(x)), dtype)
    _tabulate(x, y, out, function, threads=len(x))
    return out


def check_rows(got, expected, *inputs, names=None):
    """Exact equality, but any NaN matches any other. A failure lists the first wrong input of each row."""
    got, expected = np.asarray(got), np.asarray(expected, got.dtype)
    assert got.shape == expected.shape
    wrong = (got != expected) & ~((got != got) & (expected != expected))
    report = [
        f"{names[row] if names else f'row {row}'}{tuple(each[at].item() for each in inputs) or f'[{at}]'}"
        f" = {got[row, at]}, not {expected[row, at]} ({wrong[row].sum()} wrong)"
        for row in np.flatnonzero(wrong.any(axis=1))
        for at in [wrong[row].argmax()]
    ]
    assert not report, "\n".join(report)


def check_like_python(functions, xs=range(-6, 14), ys=range(-3, 8)):
    """Each device function of two i32 must give what Python gives when it runs the same text."""
    x, y = pairs(xs, ys, np.int32)
    out = np.zeros((len(functions), len(x)), np.int32)
    _tabulate_each(x, y, out, tuple(functions), threads=len(x))
    expected = [list(map(function, x.tolist(), y.tolist())) for function in functions]
    check_rows(out, expected, x, y, names=[function.__name__ for function in functions])


def case_in(cases):
    """A decorator that makes a device function and lists it."""

    def register(function):
        cases.append(ff.func(function))
        return cases[-1]

    return register


def pairs(xs, ys, dtype, y_dtype=None):
    x, y = zip(*itertools.product(xs, ys), strict=True)
    return np.array(x, dtype), np.array(y, y_dtype or dtype)


def wrap(value, dtype):
    info = np.iinfo(dtype)
    return (value - info.min) % 2**info.bits + info.min


def saturate(value, dtype):
    info = np.iinfo(dtype)
    return 0 if math.isnan(value) else int(min(max(value, info.min), info.max))


def edge_integers(dtype):
    info = np.iinfo(dtype)
    half = 2 ** (info.bits // 2)
    sizes = (0, 1, 2, 3, 4, 7, 9, 31, 32, 33, 64, 255, half - 1, half, info.max // 2 + 1, info.max - 1)
    signed = {sign * size for size in (*sizes, info.max, info.max + 1) for sign in (1, -1)}
    return sorted(value for value in signed if info.min <= value <= info.max)


def unless_missing(device, *types):
    """The block must pass on a device that has these types, and elsewhere raise an error that names one."""
    missing = {type.name for type in types if type.size == 8} - device.limits.wide_types
    if not missing:
        return contextlib.nullcontext()
    return pytest.raises((ff.CompileError, ff.DeviceError), match="|".join(missing))


def load_module(path, text, **names):
    """Save a module and run it, with `names` already defined."""
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    spec = importlib.util.spec_from_file_location("user_module", path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update({"ff": ff, "Array": Array, "Const": Const, "f32": ff.f32, "i32": i32, **names})
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module
