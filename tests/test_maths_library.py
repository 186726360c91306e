"""The f32 stand-ins, run on the interpreter, against NumPy and SciPy in f64."""

import math

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import fourfold as ff
from fourfold import Array, f32, i32, u32
from fourfold.codegen.library import exponential, floats, logarithmic, powers, trigonometric
from fourfold.dsl import ir
from fourfold.dsl.definitions import KernelDefinition, Source
from fourfold.dsl.frontend.kernel import compile_kernel
from fourfold.dsl.traverse import expressions, statements

STAND_INS = {
    name: function
    for module in (exponential, floats, logarithmic, powers, trigonometric)
    for name, function in module.STAND_INS.items()
}
COUNT = 20_000
# The reference, the bound in ULP, and an interval that holds the function's seams.
UNARY = {
    "exp": (np.exp, 2, (-105, 90)),
    "exp2": (np.exp2, 2, (-152, 129)),
    "expm1": (np.expm1, 2, (-21, 90)),
    "sinh": (np.sinh, 3, (-91, 91)),
    "cosh": (np.cosh, 2, (-91, 91)),
    "tanh": (np.tanh, 2, (-11, 11)),
    "erf": (special.erf, 2, (-5, 5)),
    "erfc": (special.erfc, 4, (-5, 11)),
    "log": (np.log, 2, (0, 4)),
    "log2": (np.log2, 3, (0, 4)),
    "log10": (np.log10, 3, (0, 4)),
    "log1p": (np.log1p, 2, (-1, 4)),
    "asinh": (np.arcsinh, 3, (-9, 9)),
    "acosh": (np.arccosh, 3, (1, 9)),
    "atanh": (np.arctanh, 3, (-1, 1)),
    "cbrt": (np.cbrt, 1, (-9, 9)),
    "sin": (np.sin, 2, (-100, 100)),
    "cos": (np.cos, 2, (-100, 100)),
    "tan": (np.tan, 4, (-100, 100)),
    "asin": (np.arcsin, 3, (-1, 1)),
    "acos": (np.arccos, 2, (-1, 1)),
    "atan": (np.arctan, 3, (-9, 9)),
}
BINARY = {
    "pow": (np.power, 6),
    "atan2": (np.arctan2, 3),
    "hypot": (np.hypot, 2),
    "fmod": (np.fmod, 0),
    "copysign": (np.copysign, 0),
}
PREDICATES = ("isnan", "isinf", "isfinite")
NARROW = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def kernel_source(name):
    function = STAND_INS[name]
    argument = u32 if name.startswith("decode") else f32
    result = u32 if name.startswith("encode") else i32 if name in PREDICATES else f32

    def unary(x: Array[argument], out: Array[result]):
        out[ff.global_id()] = function(x[ff.global_id()])

    def binary(x: Array[f32], y: Array[f32], out: Array[f32]):
        out[ff.global_id()] = function(x[ff.global_id()], y[ff.global_id()])

    return binary if name in BINARY else unary


def run(name, *arguments, dtype=np.float32):
    out = np.zeros(len(arguments[0]), dtype)
    with ff.device("interpreter"):
        ff.kernel(kernel_source(name))(*arguments, out, threads=len(out))
    return out


def joined(*parts):
    return np.concatenate([np.ravel(part).astype(np.float32) for part in parts])


def around(points, reach):
    """The floats within `reach` steps of each point, with both signs."""
    bits = joined(points).view(np.int32)[:, None] + np.arange(-reach, reach + 1, dtype=np.int32)
    return joined(bits.view(np.float32), -bits.view(np.float32))


def any_floats(rng):
    return rng.integers(0, 2**32, COUNT, dtype=np.uint32).view(np.float32)


def unary_inputs(interval):
    rng = np.random.default_rng(1)
    seams = [0, 2.0**-126, 0.5, 0.625, 0.5**0.5, math.pi / 4, 1, 2**0.5, 4, 10, 2.0**26, math.inf]
    overflows = np.log([2.0**128, 2.0**129, 2.0**126, 2.0**150])
    return joined(
        any_floats(rng),
        rng.uniform(*interval, COUNT),
        rng.uniform(-2, 2, COUNT),
        around([*seams, *overflows], 100),
        around(2.0 ** np.arange(-149, 128), 1),
        around(np.arange(1, 500) * math.pi / 2, 1),
    )


def binary_inputs():
    rng = np.random.default_rng(2)
    specials = around([0, 2.0**-126, 0.5, 1, 2, 3, 24, 2.0**23, 2.0**24, 2.0**40, 2.0**127, math.inf], 1)
    wide, near_one = np.abs(any_floats(rng)), joined(1 + rng.normal(size=COUNT) * np.logspace(-7, -1, COUNT))
    moderate = joined(rng.uniform(0, 4, COUNT))
    pairs = [
        np.meshgrid(specials, specials),
        (any_floats(rng), any_floats(rng)),
        rng.uniform(-9, 9, (2, COUNT)),
        (wide, wide * rng.uniform(-3, 3, COUNT)),
        (rng.uniform(-9, 9, COUNT), rng.integers(-40, 40, COUNT)),
        # Powers that span the whole range of results.
        *((base, rng.uniform(-152, 130, COUNT) / np.log2(base)) for base in (wide, near_one, moderate)),
    ]
    return [joined(*side) for side in zip(*pairs, strict=True)]


def ulp_errors(got, exact):
    """Infinity counts as the float after the greatest. NaNs, signs and true infinities must match."""
    clipped = np.clip(exact, -(2.0**128), 2.0**128)
    unit = 2.0 ** (np.clip(np.frexp(clipped)[1], -125, 128) - 24)
    errors = np.abs(np.clip(got.astype(np.float64), -(2.0**128), 2.0**128) - clipped) / unit
    wrong = np.isnan(got) | (np.signbit(got) != np.signbit(exact))
    wrong |= (np.isinf(exact) | (exact == 0)) & (got != exact)
    return np.where(np.isnan(exact), np.where(np.isnan(got), 0, np.inf), np.where(wrong, np.inf, errors))


def check(name, reference, bound, *arguments):
    got, exact = run(name, *arguments), reference(*(x.astype(np.float64) for x in arguments))
    errors = ulp_errors(got, exact)
    worst = errors.argmax()
    assert errors[worst] <= bound, f"{name}{[x[worst] for x in arguments]} = {got[worst]}, not {exact[worst]}"


def test_every_stand_in_is_tested():
    codecs = [f"{direction}_{narrow}" for direction in ("encode", "decode") for narrow in NARROW]
    assert set(STAND_INS) == {*UNARY, *BINARY, *PREDICATES, *codecs}


@pytest.mark.parametrize("name", UNARY)
def test_unary_accuracy(name):
    reference, bound, interval = UNARY[name]
    check(name, reference, bound, unary_inputs(interval))


@pytest.mark.parametrize("name", BINARY)
def test_binary_accuracy(name):
    reference, bound = BINARY[name]
    x, y = binary_inputs()
    # Signalling NaNs have special cases of their own in C's library.
    check(name, reference, bound, *(np.where(np.isnan(side), np.float32("nan"), side) for side in (x, y)))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_floats_nearest_to_multiples_of_a_right_angle(name):
    # The worst cancellations, from a search of every f32.
    hardest = np.array([0x6F79BE45, 0x50A3E87F, 0x437CE5F1, 0x6A1976F1, 0x53B146A6], np.uint32).view(
        np.float32
    )
    check(name, *UNARY[name][:2], around(hardest, 1))


@pytest.mark.parametrize("name", PREDICATES)
def test_predicates(name):
    x = unary_inputs((0, 1))
    np.testing.assert_array_equal(run(name, x, dtype=np.int32), getattr(np, name)(x))


def test_whole_powers_that_fit_are_exact():
    x, y = (joined(side) for side in np.meshgrid(np.arange(-300, 301), np.arange(0, 130)))
    exact = x.astype(np.float64) ** y
    fits = np.isfinite(exact) & (exact.astype(np.float32) == exact)
    np.testing.assert_array_equal(run("pow", x[fits], y[fits]), exact[fits])


def test_whole_logarithms_and_roots_are_exact():
    twos, tens, roots = np.arange(-149, 128), np.arange(0, 11), np.arange(-256, 257)
    np.testing.assert_array_equal(run("exp2", joined(twos)), 2.0**twos)
    np.testing.assert_array_equal(run("pow", joined(np.full(len(twos), 2)), joined(twos)), 2.0**twos)
    np.testing.assert_array_equal(run("log2", joined(2.0**twos)), twos)
    np.testing.assert_array_equal(run("log10", joined(10.0**tens)), tens)
    np.testing.assert_array_equal(run("cbrt", joined(roots**3)), roots)
    for name in ("exp", "cos", "cosh", "erfc"):
        assert run(name, joined(0))[0] == 1


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_stay_within_one(name):
    assert np.nanmax(np.abs(run(name, unary_inputs(UNARY[name][2])))) == 1


@pytest.mark.parametrize("narrow", NARROW)
def test_decoding_every_value_ignores_the_upper_bits(narrow):
    halves = np.arange(2**16, dtype=np.uint32)
    got = run(f"decode_{narrow}", halves | (halves[::-1] << 16))
    assert ulp_errors(got, halves.astype(np.uint16).view(NARROW[narrow]).astype(np.float64)).max() == 0


@pytest.mark.parametrize("narrow", NARROW)
def test_encoding_rounds_to_even(narrow):
    values = np.arange(2**15, dtype=np.uint16).view(NARROW[narrow]).astype(np.float64)
    ties = np.append((values[:-1] + values[1:]) / 2, 65520)
    x = joined(values, around(ties, 1), unary_inputs((0, 1)))
    got, nan = run(f"encode_{narrow}", x, dtype=np.uint32), np.isnan(x)
    np.testing.assert_array_equal(got[~nan], x[~nan].astype(NARROW[narrow]).view(np.uint16))
    assert got.max() < 2**16
    assert np.isnan(got[nan].astype(np.uint16).view(NARROW[narrow]).astype(np.float32)).all()


@pytest.fixture(scope="module")
def bodies():
    """The statements of each stand-in and its helpers."""
    kernels = {
        name: compile_kernel(KernelDefinition(Source(kernel_source(name)), name)) for name in STAND_INS
    }
    return {
        name: tuple(stmt for function in compiled.kernel.functions for stmt in function.body)
        for name, compiled in kernels.items()
    }


def test_no_stand_in_needs_itself(bodies):
    def needs(name):
        return {expr.op for expr in expressions(bodies[name]) if isinstance(expr, ir.Op)} & set(STAND_INS)

    for name in STAND_INS:
        assert bodies[name], f"{name} was inlined, so it is not pure"
        reached = needs(name)
        while more := set().union(*map(needs, reached)) - reached:
            reached |= more
        assert name not in reached


@pytest.mark.parametrize("name", ["exp", "exp2", "expm1", "tanh", "erf", "log", "log2", "log10", "log1p"])
def test_common_functions_have_no_branches(name, bodies):
    assert all(isinstance(stmt, ir.Assign | ir.Return) for stmt in statements(bodies[name]))
