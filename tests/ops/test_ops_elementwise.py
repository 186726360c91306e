"""The elementwise ops against NumPy. Sweeps run in depth, and every device runs each kind of kernel."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ops_support import BF16, assert_close, exact, in_depth, normal

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.elementwise import arithmetic, complex_maths, logic, unary

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ON_FLOATS = """sqrt rsqrt cbrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan
    sinh cosh tanh arcsinh arccosh arctanh angle""".split()  # noqa: SIM905
ON_ANY = "negative abs sign square floor ceil trunc isnan isinf logical_not conj real imag".split()  # noqa: SIM905
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]
ARITHMETIC = ["add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "arctan2"]
OPERATORS = "floor_divide remainder bitwise_and bitwise_or bitwise_xor left_shift right_shift".split()  # noqa: SIM905
ON_COMPLEX = "negative sign square reciprocal sqrt exp log sin cos sinh cosh conj".split()  # noqa: SIM905
ORACLES = {"rsqrt": lambda x: 1 / np.sqrt(x), "reciprocal": lambda x: 1 / x}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan]


def oracle(name):
    return ORACLES.get(name) or getattr(np, name)


def sample(dtype, seed=0):
    """Edge cases, and then random values."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.arange(24) % (2 + seed) == 0
    if dtype.kind == "c":
        return (3 * normal((24, 2), seed=seed)).view(dtype)[:, 0]
    if dtype.kind not in "iu":
        return np.concatenate([SPECIAL, 3 * normal(14, seed=seed)]).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = np.array([low, low + 1, high, high - 1, 0, 1, 2, 3, 7, 31, 32, -1 if low else 100], dtype)
    return np.concatenate([edges, np.random.default_rng(seed).integers(low, high, 12, dtype)])


def every_pair(first, second):
    return sample(first)[:, None], sample(second, 1)


def assert_like(found, expected):
    """Floats are compared with a result that NumPy computed in f64, or rounded to their own type."""
    if found.dtype.kind in "biu":
        assert_array_equal(found, expected, strict=True)
    else:
        overflowed = np.isinf(exact(expected.astype(found.dtype)))
        assert_close(found, np.where(overflowed, expected * np.inf, exact(expected)), found.dtype)


def assert_complex(found, expected, ulps=32):
    """The error is measured against the magnitude."""
    assert found.dtype == np.complex64
    assert_allclose(found, expected, ulps * 2.0**-23, 1e-37)


def narrow(dtype, *operands):
    is_wide = any(each.dtype.itemsize == 8 for each in operands)
    return np.dtype(np.float32) if dtype == np.float64 and not is_wide else dtype


@in_depth
@pytest.mark.parametrize("name", ON_FLOATS)
def test_functions_of_floats(device, name):
    types = {"f4": "f4", "f8": "f8", "f2": "f2", BF16: BF16, "i4": "f4", "u1": "f2"}
    for given, result in types.items() if name in ("sqrt", "reciprocal", "angle") else [("f4", "f4")]:
        found = getattr(ops, name)(x := sample(given))
        assert found.dtype == result
        assert_like(found, oracle(name)(exact(x)))


@in_depth
@pytest.mark.parametrize("name", ON_ANY)
def test_functions_of_any_type(device, name):
    for x in map(sample, ("f4", "i4", "u4", "i8", "i1", "u1", "?")):
        if x.dtype == bool and name in ("negative", "sign"):
            with pytest.raises(TypeError, match=f"{name}: it is not defined for bool"):
                getattr(ops, name)(x)
            continue
        expected = oracle(name)(x)
        # NumPy alone conjugates bools into i8.
        expected = expected.astype(bool) if (name, x.dtype) == ("conj", bool) else expected
        assert_array_equal(getattr(ops, name)(x), expected, strict=True)


@in_depth
@pytest.mark.parametrize("name", ARITHMETIC + OPERATORS + COMPARISONS + LOGICAL)
def test_two_arrays(device, name):
    op = getattr(arithmetic if name in OPERATORS else ops, name)
    pairs = ["f4 f4", "i4 i4", "u1 u1", "? ?", "i4 u4", "u8 i8", "i1 u1", "i8 i8", "u4 i2", "i4 f4", "f2 f8"]
    for a, b in (every_pair(*pair.split()) for pair in pairs):
        if name == "power" and np.result_type(a, b).kind == "i":
            b = np.maximum(b, b.dtype.type(0))
        try:
            expected = oracle(name)(a, b)
        except TypeError:
            with pytest.raises(TypeError, match=f"{name}: it is not defined for"):
                op(a, b)
            continue
        found = op(a, b)
        assert found.dtype == narrow(expected.dtype, a, b)
        if found.dtype.kind == "f":
            expected = oracle(name)(exact(a.astype(found.dtype)), exact(b.astype(found.dtype)))
        if name == "floor_divide" and found.dtype == np.float32:
            expected = a.astype(np.float32) // b.astype(np.float32)
        assert_like(found, expected)


@in_depth
def test_result_types(device):
    cases = [
        ("u1", 3, "u1"), ("u1", 0.5, "f4"), ("?", 1, "i4"), ("?", True, "?"), ("f2", 0.1, "f2"),
        (BF16, 0.1, BF16), ("i8", 0.5, "f8"), ("f4", np.sqrt(2), "f4"), ("u1", np.int16(3), "i2"),
        ("f4", 1j, "c8"), ("i4", np.complex64(1j), "c8"), (BF16, np.float16(2), "f4"),
        ("f8", 1j, "c8"), ("f4", Fraction(1, 2), "f4"), ("f4", [2], "f4"), ("f2", ff.scalar(ff.f32, 2), "f2"),
        ("u1", ff.scalar(ff.i32, 2), "i4"), ("f2", ff.scalar(ff.i32, 2), "f2"), (BF16, np.uint8(2), BF16),
    ]  # fmt: skip
    for given, number, result in cases:
        found = ops.multiply(np.ones(2, given), number)
        assert found.dtype == result, (given, number)
        assert_array_equal(found, np.ones(2, result) * np.asarray(getattr(number, "_value", number), result))
    assert ops.where(sample("?"), 1.0, 0).dtype == np.float32


@in_depth
def test_numbers_on_either_side(device):
    for name, (x, number) in itertools.product(
        ["subtract", "divide", "less", "equal"], [(sample("u1"), 7), (sample("f2"), 0.1), (sample("f4"), 3)]
    ):
        x[-1] = number
        for operands in ((x, number), (number, x)):
            expected = oracle(name)(*operands)
            assert_like(getattr(ops, name)(*operands), expected)


@in_depth
def test_integers_that_do_not_fit(device):
    for dtype, number in [("u1", 256), ("u1", -1), ("i4", 2**31), ("u4", np.int64(-1)), ("u8", 2**64)]:
        x = ff.asarray(host := sample(dtype))
        ops.add(x, type(number)(1))
        for call in (lambda: ops.add(x, number, out=x), lambda: ops.where(x, x, number)):  # noqa: B023
            with pytest.raises(OverflowError, match=f"is {number}, which does not fit in"):
                call()
        for name in COMPARISONS[:3]:
            assert_array_equal(getattr(ops, name)(x, number), oracle(name)(host, int(number)))
        assert_array_equal(ops.greater_equal(number, x), int(number) >= host)
    assert_array_equal(ops.clip(sample("u1"), -5, 300), sample("u1"), strict=True)
    with pytest.raises(OverflowError, match="'low' is 300"):
        ops.clip(sample("u1"), 300)
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert_array_equal(ops.multiply(np.float32([1]), 1e39), [np.inf])


@in_depth
def test_three_operands(device):
    for dtype in ("f4", "i4", "u1"):
        a, b = every_pair(dtype, dtype)
        c = sample(dtype, 2)
        wide = [exact(each) if dtype == "f4" else each for each in (a, b, c)]
        for op, expected in [(ops.fma, wide[0] * wide[1] + wide[2]), (ops.add_mul, (a + b) * c)]:
            assert_allclose(op(a, b, c), expected.astype(dtype), 1e-6, 1e-5, strict=True)
        assert_allclose(ops.affine(c, 2, 3), c * 2 + 3, 1e-6, strict=True)
        assert_array_equal(ops.where(a, b, c), np.where(a, b, c), strict=True)
        for low, high in [(a, b), (1, 3), (None, 2), (2, None), (None, None)]:
            assert_array_equal(ops.clip(c, low, high), np.clip(c, low, high), strict=True)


@in_depth
def test_powers(device):
    x = sample("f4")
    assert_array_equal(ops.power(x, 2), x * x, strict=True)
    assert_like(ops.power(x, 0.5), np.sqrt(exact(x)))
    assert_complex(ops.power(sample("c8"), 0.5), sample("c8").astype(complex) ** 0.5)
    assert_array_equal(ops.power(sample("i4"), 2), sample("i4") ** 2, strict=True)
    assert_array_equal(ops.power(np.int32([3]), 2.0), np.float32([9]), strict=True)
    with pytest.raises(ValueError, match="negative power -1"):
        ops.power(sample("i4"), -1)
    with pytest.raises(ValueError, match="negative power"):
        ops.power(2, np.int32([1, -1]))


@in_depth
def test_round(device):
    x = np.float32([*SPECIAL, 1.5, 2.5, -0.5, 0.49999997, 8388609, 0.125, -0.375, 3e38])
    assert_array_equal(ops.round(x), np.round(x), strict=True)
    assert_array_equal(ops.round(x, ties="away"), np.copysign(np.floor(np.abs(exact(x)) + 0.5), x))
    assert_like(ops.round(x, 2), np.round(exact(x), 2))
    assert_like(ops.round(np.float16([0.125, -0.375]), 2, ties="away"), np.array([0.13, -0.38]))
    assert_array_equal(ops.round(sample("i4"), 1), sample("i4"), strict=True)
    with pytest.raises(ValueError, match="'ties' must be"):
        ops.round(x, ties="up")
    with pytest.raises(ValueError, match="'decimals' must be from 0"):
        ops.round(x, -1)


@in_depth
def test_astype(device):
    types = ["?", "u1", "i2", "i4", "u8", "f2", BF16, "f4", "f8", "c8"]
    for x, to in itertools.product(map(sample, types), map(np.dtype, types)):
        if x.dtype.kind == "c" and to.kind not in "bc":
            with pytest.raises(TypeError, match="imaginary part"):
                ops.astype(x, to)
            continue
        expected = x.astype(to)
        if to.kind in "iu" and x.dtype.kind not in "biu":
            low, high = np.iinfo(to).min, np.iinfo(to).max
            expected = np.array([int(min(max(v, low), high)) if v == v else 0 for v in exact(x).tolist()], to)
        found = ops.astype(x, to)
        assert found.dtype == to
        assert_array_equal(*(exact(each) if to == BF16 else each for each in (found, expected)))
    # Rounding to f32 first would make ties of these.
    near_ties = np.array([1 + 2.0**-11 + 2.0**-40, -1 - 3 * 2.0**-11 + 2.0**-40, 1e-60, 1e60])
    assert_array_equal(ops.astype(near_ties, ff.f16), [1 + 2.0**-10, -1 - 2.0**-10, 0, np.inf])


@in_depth
def test_complex_functions(device):
    edges = [1, -1, 1j, -4, 1 + 1e-4j, 0.6 + 0.8j, 1e-20 - 1e-20j]
    z = np.concatenate([sample("c8"), np.complex64(edges)])
    for name in ON_COMPLEX:
        assert_complex(getattr(ops, name)(z), oracle(name)(z.astype(complex)))
    huge = np.complex64([3e38 + 3e38j, -3e38 + 1j, 0, complex(-4, -0.0)])
    for name in ("sqrt", "log", "sign"):
        assert_complex(getattr(ops, name)(huge), oracle(name)(huge.astype(complex)))
    large = np.complex64([88.9 + 0.8j, 100, -np.inf])
    assert_complex(ops.exp(large), np.exp(large))
    for name in ("abs", "angle", "real", "imag"):
        assert_close(getattr(ops, name)(z), oracle(name)(z.astype(complex)))
    odd = ops.complex(*every_pair("f4", "f4"))
    assert_array_equal(odd.imag, np.broadcast_to(sample("f4", 1), odd.shape))
    for name in ("isnan", "isinf", "logical_not"):
        assert_array_equal(getattr(ops, name)(odd), oracle(name)(odd), strict=True)


@in_depth
def test_complex_arithmetic(device):
    a, b = every_pair("c8", "c8")
    wide, x = a.astype(complex), normal(24)
    for name, other in itertools.product(ARITHMETIC[:4], (b, x, 2 - 1j)):
        assert_complex(getattr(ops, name)(a, other), oracle(name)(wide, other))
    assert_complex(ops.divide(a * 1e30, b * 1e30), wide / b)
    assert_complex(ops.power(a, b / 4), wide ** (b / 4))
    assert_array_equal(ops.power(np.complex64([1 + 1j, 0, 2j, 0]), [4, 0, -2, 0.5]), [-4, 1, -0.25, 0])
    assert_complex(ops.power(a, 2), wide**2)
    assert_complex(ops.fma(a, b, 100), wide * b + 100)
    assert_complex(ops.add_mul(a, b, x), (wide + b) * x)
    assert_array_equal(ops.equal(a, a.T), a == a.T)
    assert_array_equal(ops.not_equal(a, a.conj()), a != a.conj())
    assert_array_equal(ops.where(x > 0, a, 1), np.where(x > 0, a, 1), strict=True)


@in_depth
@pytest.mark.parametrize("seed", range(12))
def test_any_shapes_and_strides(device, seed):
    random = np.random.default_rng(seed)
    shape = random.choice([0, 1, 2, 3, 8], random.integers(4), p=[0.05, 0.15, 0.3, 0.3, 0.2]).tolist()
    dtype = ("f4", "u1", "c8")[seed % 3]

    def view(shape):
        order, steps = random.permutation(len(shape)), random.choice([1, 1, 2, -1], len(shape))
        host = random.integers(99, size=[2 * shape[axis] for axis in order]).astype(dtype)
        key = (*(slice(None, None, step) for step in steps), ...)
        cut = (*map(slice, shape), ...)
        return [each.transpose(np.argsort(order))[key][cut] for each in (host, ff.asarray(host))]

    a, out = view(shape), view(shape)
    b = view([extent if random.random() < 0.6 else 1 for extent in shape[random.integers(2) :]])
    for _ in range(2):
        assert_array_equal(ops.subtract(a[1], b[1]).numpy(), a[0] - b[0], strict=True)
        assert ops.subtract(b[1], a[1], out=out[1]) is out[1]
        assert_array_equal(out[1].numpy(), b[0] - a[0], strict=True)
        ops.add(a[1], b[1], out=a[1])
        a[0] += b[0]
        assert_array_equal(a[1].numpy(), a[0], strict=True)


def test_out_may_overlap(device):
    host = normal(1030)
    x, other = ff.asarray(host), ff.asarray(host)
    # The second pass meets the first one's plans, with arrays that share memory in another way.
    ops.subtract(other[1:], other[:-1], out=ff.empty(1030)[1:])
    for _ in range(2):
        ops.subtract(x[1:], x[:-1], out=x[1:])
        host[1:] = host[1:] - host[:-1]
        ops.subtract(x, other, out=x)
        host -= other.numpy()
    assert_array_equal(x.numpy(), host)


@in_depth
def test_out_of_other_types_and_kinds(device):
    x = normal(6)
    for out in (np.empty(6, "f2"), ff.empty(6, ff.f64), ff.empty(6, complex), np.empty((2, 6), "f4")):
        assert ops.add(x, x, out=out) is out
        assert_array_equal(out, np.broadcast_to(x + x, out.shape).astype(out.dtype))
    assert_array_equal(ops.add(np.uint8([200]), 100, out=np.empty(1, "f4")), [44])
    torch = pytest.importorskip("torch")
    assert torch.equal(ops.multiply(torch.from_numpy(x), 1j), torch.from_numpy(x) * 1j)


@in_depth
def test_bad_arguments(device):
    x, z = ff.zeros(3), ff.zeros(3, complex)
    for error, message, call in [
        (ValueError, r"add: the shapes of 'a' \(3,\) and 'b' \(2,\)", lambda: ops.add(x, x[:2])),
        (TypeError, "add: 'b' must be an array or a number, not str", lambda: ops.add(x, "1")),
        (TypeError, "add: each operand .* not None", lambda: ops.add(x, None)),
        (TypeError, r"add takes \(a, b, /, \*, out=None\), not 3", lambda: ops.add(x, x, x)),
        (TypeError, "exp: one of the arguments must be an array", lambda: ops.exp(1.0)),
        (TypeError, "is f32, so 'out' can't hold i32", lambda: ops.exp(x, out=ff.empty(3, int))),
        (TypeError, "is complex64, so 'out' can't hold f32", lambda: ops.exp(z, out=x)),
        (ValueError, r"'out' must have shape \(3,\)", lambda: ops.exp(x, out=ff.empty(1))),
        (TypeError, "floor: it is not defined for complex64", lambda: ops.floor(z)),
        (TypeError, "less: complex64 numbers have no order", lambda: ops.less(x, 1j)),
        (TypeError, "clip: complex64 numbers have no order", lambda: ops.clip(z, 0, 1)),
        (TypeError, "complex: the two parts must be real", lambda: ops.complex(z, x)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_signed_with_unsigned_needs_64_bits(device):
    a, b = every_pair("i4", "u4")
    assert_array_equal(ops.less(a, b), a < b, strict=True)
    if "i64" in device.limits.wide_types:
        assert_array_equal(ops.add(a, b), a + b, strict=True)
    else:
        with pytest.raises(TypeError, match="add: it needs i64 for int32 and uint32"):
            ops.add(a, b)


def test_conversions_on_each_device(shader_device):
    x, small, z = np.resize(sample("f4"), 1027), np.resize(sample("u1"), 1027), sample("c8")
    assert_array_equal(ops.where(small > 9, x, -1), np.where(small > 9, x, -1), strict=True)
    assert_array_equal(ops.logical_xor(x, small), np.logical_xor(x, small), strict=True)
    assert_array_equal(ops.affine(small, 3, 200), small * 3 + 200, strict=True)
    assert_array_equal(ops.astype(x, ff.i8), np.nan_to_num(x).clip(-128, 127).astype("i1"), strict=True)
    assert_complex(ops.multiply(z[:, None], 2 - 1j), z[:, None] * (2 - 1j))


@ff.elementwise
def on_integers(a, b):
    signs = logic.is_equal(a, ff.u32(b)), logic.is_at_most(ff.u32(a), b)
    quotients = arithmetic.floored_quotient(a, b), arithmetic.modulo(a, b)
    return unary.integer_magnitude(a), ff.i32(arithmetic.integer_power(a, b & 63)), *quotients, *signs


@ff.kernel
def on_floats(a: ff.Array[ff.f32], b: ff.Array[ff.f32], out: ff.Array[ff.f32]):
    i = ff.global_id()
    out[i, 0] = unary.round_away(a[i])
    out[i, 1] = logic.clipped(a[i], b[i], 2.0)
    out[i, 2] = logic.is_unequal(a[i], b[i])
    out[i, 3] = logic.is_at_least(a[i], b[i])
    out[i, 4] = logic.is_greater(a[i], b[i])


@ff.kernel
def on_complex(a: ff.Array[ff.vec2], b: ff.Array[ff.vec2], out: ff.Array[ff.vec2]):
    i = ff.global_id()
    out[i, 0] = complex_maths.quotient(a[i], b[i])
    out[i, 1] = complex_maths.power(a[i], b[i])
    out[i, 2] = complex_maths.sqrt(a[i])
    out[i, 3] = complex_maths.direction(a[i])
    out[i, 4] = complex_maths.sin(a[i])


def test_scalar_functions_on_each_device(shader_device):
    a, b = np.broadcast_arrays(*every_pair("i4", "i4"))
    expected = abs(a), a ** (b & 63), a // b, a % b, a == b.astype("u4"), a.astype("u4") <= b
    assert_array_equal(on_integers(a, b), expected)

    a, b = (each.ravel() for each in np.broadcast_arrays(*every_pair("f4", "f4")))
    on_floats(a, b, out := np.empty((len(a), 5), "f4"), threads=len(a))
    away = np.copysign(np.floor(np.abs(exact(a)) + 0.5), a)
    assert_array_equal(out.T, [away, np.clip(a, b, 2), a != b, a >= b, a > b])

    a, b = sample("c8"), sample("c8", 1) / 4
    b[:3] = 3, -2, 0.5
    on_complex(a, b, out := np.empty((len(a), 5), "c8"), threads=len(a))
    a = a.astype(complex)
    assert_complex(out.T, np.array([a / b, a**b, np.sqrt(a), np.sign(a), np.sin(a)]))
