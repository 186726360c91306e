"""Integer operators at edge values, against Python's own integers."""

import numpy as np
import pytest
from conformance import INTEGERS, check_rows, edge_integers, pairs, tabulate, unless_missing, wrap

import fourfold as ff
from fourfold import Array, f32, i32, i64, u32, u64

SHIFTS = (-2147483648, -33, -1, 0, 1, 5, 31, 32, 33, 63, 64, 65, 256, 2147483647)


def floordiv(a, b):
    return a // b if b else 0


def mod(a, b):
    return a % b if b else 0


def shl(a, count):
    return a << count if 0 <= count < 64 else 0


def shr(a, count):
    return a >> (count if 0 <= count < 64 else 64)


def columns(oracle, x, y, dtype):
    return np.array(
        [[wrap(int(v), dtype) for v in row] for row in map(oracle, x.tolist(), y.tolist())], dtype
    ).T


def check(function, oracle, x, y, dtype):
    expected = columns(oracle, x, y, dtype)
    check_rows(tabulate(function, x, y, len(expected), dtype), expected, x, y)


@ff.func
def as_in_python(a, b):
    return (
        *(a & b, a | b, a ^ b, a & b ^ a, a | b & a, ~a, +a, min(a, b), max(a, b), max(a, b, 3)),
        *(a == b, a != b, a < b, a <= b, a > b, a >= b, not a, bool(a), a and b, a or b, a if a < b else b),
    )


@pytest.mark.parametrize("type", INTEGERS, ids=str)
def test_operators_on_run_time_values(device, type):
    dtype, bits = type.dtype, type.bits
    signed, (low, high) = dtype.kind == "i", type.bounds

    @ff.func
    def operators(a, b):
        # Signed overflow is a fault, so signed operands are kept small where it could happen.
        c, d = (a >> (bits // 2 + 1), b >> (bits // 2 + 1)) if signed else (a, b)
        safe = 1 if signed and a == low and b == type(-1) else b
        counts = ff.popcount(a), ff.clz(a), ff.ctz(a)
        return (
            *as_in_python(a, b),
            *(a // safe, a % b, *divmod(a, safe), a << b, a >> b),
            *(c + d, c - d, c * d, -c, abs(c), c**2, ff.sign(a), ff.clamp(a, 2, high - 2)),
            *(ff.mulhi(a, b), type(counts[0]), type(counts[1]), type(counts[2])),
        )

    def oracle(a, b):
        c, d = (a >> (bits // 2 + 1), b >> (bits // 2 + 1)) if signed else (a, b)
        safe = 1 if (a, b) == (low, -1) else b
        digits = format(a % 2**bits, f"0{bits}b")
        return (
            *as_in_python(a, b),
            *(floordiv(a, safe), mod(a, b), floordiv(a, safe), mod(a, safe), shl(a, b), shr(a, b)),
            *(c + d, c - d, c * d, -c, abs(c), c**2, (a > 0) - (a < 0), min(max(a, 2), high - 2)),
            *(
                a * b >> bits,
                digits.count("1"),
                bits - len(digits.lstrip("0")),
                bits - len(digits.rstrip("0")),
            ),
        )

    with unless_missing(device, type):
        check(operators, oracle, *pairs(edge_integers(dtype), edge_integers(dtype), dtype), dtype)


@pytest.mark.parametrize("type", INTEGERS, ids=str)
def test_operators_with_one_literal(device, type):
    dtype, (low, high) = type.dtype, type.bounds
    divisors = tuple(d for d in (0, 1, 2, 3, 4, 7, 256, high, -2, -3, -4, low) if d >= low)
    dividends = tuple(d for d in (0, 9, high, -9, -2, low + 1) if d >= low)

    @ff.kernel
    def run(x: Array[type], out: Array[type]):
        i = ff.global_id()
        row = 0
        for literal in divisors:
            out[row, i], out[row + 1, i] = x[i] // literal, x[i] % literal
            row += 2
        for literal in dividends:
            out[row, i], out[row + 1, i] = literal // x[i], literal % x[i]
            out[row + 2, i], out[row + 3, i] = literal << x[i], literal >> x[i]
            row += 4
        for literal in SHIFTS:
            out[row, i], out[row + 1, i] = x[i] << literal, x[i] >> literal
            row += 2
        out[row, i], out[row + 1, i], out[row + 2, i] = x[i] >= low, x[i] <= high, x[i] == low

    def oracle(a, _):
        return (
            *(f(a, d) for d in divisors for f in (floordiv, mod)),
            *(f(d, a) for d in dividends for f in (floordiv, mod, shl, shr)),
            *(f(a, count) for count in SHIFTS for f in (shl, shr)),
            *(True, True, a == low),
        )

    x = np.array(edge_integers(dtype), dtype)
    expected = columns(oracle, x, x, dtype)
    out = np.zeros_like(expected)
    with unless_missing(device, type):
        run(x, out, threads=len(x))
        check_rows(out, expected, x)


def test_operators_on_literals_alone(device):
    operands = (
        (-9, 4),
        (-2, 7),
        (9, -4),
        (-9, -4),
        (5, 0),
        (-5, 0),
        (-(2**31), 33),
        (2**31 - 1, -1),
        (-1, 31),
    )

    @ff.kernel
    def run(out: Array[i32]):
        for k in ff.unroll(range(len(operands))):
            a, b = operands[k]
            out[0, k], out[1, k], out[2, k], out[3, k] = a // b, a % b, i32(a << b % 64), a >> b
            c, d = i32(a), i32(b)
            out[4, k], out[5, k], out[6, k], out[7, k] = c // d, c % d, c << d % 64, c >> d
            e, f = u32(a), u32(b)
            out[8, k], out[9, k], out[10, k], out[11, k] = i32(e // f), i32(e * f), i32(e - f), i32(-e)

    def oracle(a, b):
        e, f = a % 2**32, b % 2**32
        return (*(floordiv(a, b), mod(a, b), a << b % 64, shr(a, b)) * 2, floordiv(e, f), e * f, e - f, -e)

    a, b = np.array(operands).T
    out = np.zeros((12, len(operands)), np.int32)
    run(out, threads=1)
    check_rows(out, columns(oracle, a, b, np.int32), a, b)
    assert (out[0, 0], out[1, 0], out[1, 1]) == (-3, 3, 5)


def test_range_analysis_keeps_the_fix_ups_that_matter(device):
    """Operands whose ranges only just include a negative number, zero, or a whole width."""

    @ff.func
    def operators(a, b):
        i = ff.global_id()
        return (
            *((i - 1) // 4, (i - 1) % 4, i // (i & 3), i % (b & 3), (a % 5) // 2, (a % -5) // 2, -i // 2),
            *(1 << (i & 32), a >> (i % 33), (a & 7) << (i % 32 - 1), (a >> 28) % 3, min(a, 9) // 2, i // -3),
            *(
                max(a, -1) % 8,
                (a | 1) // 7,
                ~i // 2,
                (i << 24) // 3,
                i32(u32(i) - 1) // 2,
                i32(u32(a) >> 0) % 4,
            ),
        )

    def oracle(a, b):
        i = next(ids)
        return (
            *(
                (i - 1) // 4,
                (i - 1) % 4,
                floordiv(i, i & 3),
                mod(i, b & 3),
                (a % 5) // 2,
                (a % -5) // 2,
                -i // 2,
            ),
            *(1 << (i & 32), a >> (i % 33), shl(a & 7, i % 32 - 1), (a >> 28) % 3, min(a, 9) // 2, i // -3),
            *(max(a, -1) % 8, (a | 1) // 7, ~i // 2, wrap(i << 24, np.int32) // 3, (i - 1) // 2, a % 4),
        )

    x, y = pairs(edge_integers(np.int32), edge_integers(np.int32), np.int32)
    ids = iter(range(len(x)))
    check(operators, oracle, x, y, np.int32)


def test_a_shift_count_may_be_any_integer(device):
    @ff.func
    def shifts(a, count):
        return a << count, a >> count, u32(i32(a) >> u32(count)), u32(1) << (count > 0)

    def oracle(a, count):
        return shl(a, count), shr(a, count), shr(wrap(a, np.int32), count), 1 << (count > 0)

    check(shifts, oracle, *pairs(edge_integers(np.uint32), SHIFTS, np.uint32, np.int32), np.uint32)


def test_narrower_integers_widen(device):
    @ff.func
    def mixed(a, b):
        return a + b, a * (b >> 32), a // (b | 2), a < b, a << b, b >> a, i64(u32(a) + u64(1)), a + i64(2**40)

    def oracle(a, b):
        shifted = wrap(shl(a, b), np.int32)
        return a + b, a * (b >> 32), a // (b | 2), a < b, shifted, shr(b, a), a % 2**32 + 1, a + 2**40

    x, y = pairs(edge_integers(np.int32), (-(2**40), -3, 0, 3, 2**32, 2**32 + 1, 2**62), np.int32, np.int64)
    with unless_missing(device, i64):
        check(mixed, oracle, x, y, np.int64)


def test_powers(device):
    @ff.func
    def powers(a, n):
        return a**n, 2**n, pow(a, 3), a**0, a**1, a**7, (-1) ** n, i32(u32(a) ** u32(n * 9)), 3**4, (-2) ** 31

    def oracle(a, n):
        return a**n, 2**n, a**3, 1, a, a**7, (-1) ** n, a ** (n * 9), 81, -(2**31)

    check(powers, oracle, *pairs(range(-8, 9), range(11), np.int32), np.int32)
    with pytest.raises(ValueError, match="an integer to a negative power"):
        tabulate(powers, np.int32([1]), np.int32([-1]), 10, np.int32)
        ff.synchronize()


def test_bools_count_as_integers(device):
    @ff.func
    def operators(p, q):
        return (
            *(
                p & q,
                p | q,
                p ^ q,
                p == q,
                p != q,
                p < q,
                p >= q,
                min(p, q),
                max(p, q),
                not p,
                p and q,
                p or q,
            ),
            *(p + q, p - q, p * q, -p, p << q, abs(p), p * 7, p & 3, sum((p, q, True)), int(p), p == 1),
            *(any((p, q)), all((p, q)), p if q else not p, p and 5, p or 5, True + True),
        )

    check(operators, operators, *pairs((False, True), (False, True), np.bool_), np.int32)


def test_true_division_gives_a_float(device):
    @ff.func
    def quotients(a, b):
        return a / b, a / 2, 1 / b, 7 / 2, u32(abs(a)) / 4, b**-1, a * 0.5, a + f32(b)

    x, y = pairs(range(-9, 10), (-8, -2, 1, 4), np.int32)
    expected = [x / y, x / 2, 1 / y, np.full(len(x), 3.5), abs(x) / 4, 1 / y, x / 2, x + y]
    np.testing.assert_allclose(tabulate(quotients, x, y, 8, np.float32), expected, rtol=2e-6)


def test_packed_dot(device):
    @ff.func
    def dots(a, b):
        return ff.dot4_i8(a, b, 0), ff.dot4_i8(a, 0x01FF807F, -5), ff.dot4_i8(0x80808080, 0x80808080, 1)

    x, y = np.random.default_rng(0).integers(-128, 128, (2, 500, 4), dtype=np.int8)
    x[:2], y[:2] = -128, [[-128], [127]]
    wide = x.astype(np.int32)
    expected = [(wide * y).sum(axis=1), wide @ [127, -128, -1, 1] - 5, np.full(500, 65537)]
    check_rows(tabulate(dots, x.view(np.uint32)[:, 0], y.view(np.uint32)[:, 0], 3, np.int32), expected)
