"""Storage types, casts, literals, and reading bits as another type."""

import math
from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest
from conformance import check_rows, edge_integers, saturate, tabulate, unless_missing, wrap

import fourfold as ff
from fourfold import Array, bf16, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64

T = TypeVar("T")
NARROW_INTEGERS = (i8, u8, i16, u16)
INTEGERS = (*NARROW_INTEGERS, i32, u32)
SIZES = (0.0, 0.5, 0.99, 1.5, 2.5, 127.9, 128, 129, 255.5, 260, 32768, 65535.5, 7e4, 2147483520, 2.0**31)
FLOATS = (
    math.nan,
    *(
        sign * float(np.float32(size))
        for size in (*SIZES, 4294967040, 2.0**32, 5e9, 2.0**63 - 2.0**39, 2.0**63, 2.0**64, 3e38, math.inf)
        for sign in (1, -1)
    ),
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_narrow_integers_load_as_i32_and_stores_wrap(device):
    @ff.kernel
    def run(a: Array[i8], b: Array[u8], c: Array[i16], d: Array[u16], x: Array[i32], loaded: Array[i32]):
        i = ff.global_id()
        loaded[0, i], loaded[1, i], loaded[2, i], loaded[3, i] = a[i] * 300, b[i] + b[i], c[i] - 1, -d[i]
        a[i] = x[i]
        b[i] = u32(x[i])
        c[i] += x[i] >> 1
        d[i] = 65536 + 7 if x[i] & 1 else x[i]
        loaded[4, i] = a[i] + b[i] + c[i] + d[i]

    rng = np.random.default_rng(0)
    x = rng.integers(-(2**31), 2**31, 1003, dtype=np.int32)
    arrays = [rng.integers(0, 2**16, len(x)).astype(type.dtype) for type in NARROW_INTEGERS]
    a, b, c, d = (array.astype(np.int32) for array in arrays)
    loaded = np.zeros((5, len(x)), np.int32)
    run(*arrays, x, loaded, threads=len(x))
    stored = [x, x, c + (x >> 1), np.where(x & 1, 7, x)]
    stored = [values.astype(type.dtype) for values, type in zip(stored, NARROW_INTEGERS, strict=True)]
    check_rows(np.array(arrays), stored)
    check_rows(loaded, [a * 300, b + b, c - 1, -d, np.sum(stored, axis=0)])


@pytest.mark.parametrize("type", [f16, bf16], ids=str)
def test_narrow_floats_load_exactly_and_stores_round_to_even(device, type):
    @ff.kernel
    def run(every: Array[type], loaded: Array[f32], x: Array[f32], stored: Array[type], cast: Array[f32]):
        i = ff.global_id()
        loaded[i] = every[i]
        stored[i] = x[i]
        cast[i] = type(x[i])

    every = np.arange(2**16, dtype=np.uint16).view(type.dtype).repeat(4)
    exact = every.astype(np.float32)
    # Each value, the tie above it, and the two f32 beside that tie.
    ties = (exact / 2 + np.roll(exact, -4) / 2).reshape(-1, 4)
    x = np.stack(
        [exact[::4], ties[:, 0], *(np.nextafter(ties[:, 0], to) for to in (-np.inf, np.inf))], 1
    ).ravel()
    x[:8] = 65519.99, 65520, -65520, 1e30, 3.39e38, 3.4e38, np.inf, -np.inf
    # A device may flush f32 subnormals.
    x[np.abs(x) < 2.0**-126] = 0
    normal = ~(np.abs(exact) < 2.0**-126) | (exact == 0)
    loaded, stored, cast = np.zeros_like(x), np.zeros_like(every), np.zeros_like(x)
    run(every, loaded, x, stored, cast, threads=len(x))
    rounded = x.astype(type.dtype).astype(np.float32)
    check_rows(loaded[None, normal], exact[None, normal])
    check_rows(np.array([stored.astype(np.float32), cast]), [rounded, rounded], x)
    assert np.array_equal(np.signbit(loaded[exact == 0]), np.signbit(exact[exact == 0]))


def test_neighbouring_narrow_stores_from_different_threads(device):
    @ff.kernel
    def scatter(to: Array[i32], a: Array[u8], b: Array[i16], c: Array[f16], d: Array[bf16], e: Array[bool]):
        j = to[ff.global_id()]
        a[j], b[j], c[j], d[j], e[j] = j, -j, j % 2048, j % 256, j % 3 == 0

    count = 40_001
    to = np.random.default_rng(1).permutation(count).astype(np.int32)[:-5000]
    arrays = [
        np.ones(count, dtype) for dtype in (np.uint8, np.int16, np.float16, ml_dtypes.bfloat16, np.bool_)
    ]
    expected = [array.copy() for array in arrays]
    for array, values in zip(expected, (to, -to, to % 2048, to % 256, to % 3 == 0), strict=True):
        array[to] = values.astype(array.dtype)
    scatter(to, *arrays, threads=len(to))
    check_rows(np.array(arrays, np.float32), np.array(expected, np.float32))


def test_narrow_stores_leave_the_rest_of_a_word_alone(device):
    @ff.kernel
    def fill(a: Array[u8], b: Array[f16]):
        i = ff.global_id()
        a[i], b[i] = i, i

    for count in (1, 3, 4, 5, 17, 250):
        a, b = np.full(count + 5, 255, np.uint8), np.full(count + 5, 255, np.float16)
        fill(a, b, threads=count)
        check_rows(np.array([a, b]), [[*range(count), *[255] * 5]] * 2)


def test_bool_arrays_and_arguments(device):
    @ff.kernel
    def run(p: Array[bool], x: Array[f32], q: Array[bool], count: Array[i32], flip: bool):
        i = ff.global_id()
        q[i] = (p[i] and x[i] > 0) != flip
        q[i] |= i == 5
        count[i] = p[i] + q[i]

    rng = np.random.default_rng(2)
    p, x = rng.random(1001) < 0.5, rng.normal(size=1001).astype(np.float32)
    for flip in (False, True):
        q, count = np.zeros_like(p), np.zeros(1001, np.int32)
        run(p, x, q, count, flip, threads=1001)
        expected = ((p & (x > 0)) != flip) | (np.arange(1001) == 5)
        check_rows(np.array([q.view(np.uint8), count]), [expected, p.astype(int) + expected])


@ff.func
def to_integers(x, _):
    return i8(x), u8(x), i16(x), u16(x), i32(x), i32(u32(x)), bool(x)


@ff.func
def to_wide_integers(x, _):
    return i64(x), i64(u64(x)), i32(x), i64(u32(x)), u8(x), i16(x)


WIDE_ROWS = (i64, u64, i32, u32, u8, i16)


def converted(x, types, dtype):
    convert = saturate if x.dtype.kind == "f" else wrap
    return [[wrap(convert(value, type.dtype), dtype) for value in x.tolist()] for type in types]


@pytest.mark.parametrize("type", [f32, i32, u32], ids=str)
def test_casts_to_integers_saturate_floats_and_wrap_integers(device, type):
    x = np.array(FLOATS if type is f32 else edge_integers(type.dtype), type.dtype)
    check_rows(tabulate(to_integers, x, x, 7, np.int32), [*converted(x, INTEGERS, np.int32), x != 0], x)


@pytest.mark.parametrize("type", [f32, f64, i32, u32, i64, u64], ids=str)
def test_casts_to_wide_integers(device, type):
    between = (2147483647.5, -2147483648.5, 4294967295.5, 2.0**63 - 1024, 2.0**64 - 2048, 1e300)
    x = np.array((*FLOATS, *between) if type.is_float else edge_integers(type.dtype), type.dtype)
    with unless_missing(device, type, i64):
        check_rows(tabulate(to_wide_integers, x, x, 6, np.int64), converted(x, WIDE_ROWS, np.int64), x)


def test_casts_of_literals(device):
    floats = (260.0, 5e9, -5e9, -1.5, 2.0**31, math.inf, math.nan)
    integers = (300, -129, 2**31, -1, 2**40 + 5)
    literals = (*floats, *integers)

    @ff.kernel
    def run(out: Array[i32]):
        for k in ff.unroll(range(len(literals))):
            weak = to_integers(literals[k], 0)
            typed = to_integers(f32(literals[k]) if k < len(floats) else u32(literals[k]), 0)
            for row in ff.unroll(range(6)):
                out[row, k], out[row + 6, k] = weak[row], typed[row]

    out = np.zeros((12, len(literals)), np.int32)
    run(out, threads=1)
    expected = np.hstack([converted(np.array(values), INTEGERS, np.int32) for values in (floats, integers)])
    check_rows(out, [*expected, *expected], np.array(literals))
    assert (out[1, 0], out[4, 1]) == (255, 2147483647)


def test_casts_to_floats_round_to_even(device):
    @ff.func
    def to_floats(a, b):
        return (
            f32(a),
            f32(b),
            float(a),
            f16(a),
            bf16(a >> 8),
            f32(a > 0),
            a * 1.0,
            f16(0.1),
            bf16(257),
            f32(1e39),
        )

    a = np.int32([*edge_integers(np.int32), 2**24 + 1, 2**24 + 3, -(2**24) - 1, 2049, 2051, 65519])
    b = a.astype(np.uint32)
    constants = np.ones(len(a)) * [[np.float16(0.1)], [256], [np.inf]]
    expected = [
        a,
        b,
        a,
        a.astype(np.float16),
        (a >> 8).astype(np.float32).astype(bf16.dtype),
        a > 0,
        a,
        *constants,
    ]
    check_rows(tabulate(to_floats, a, b, 10, np.float32), [row.astype(np.float32) for row in expected], a)


def test_casts_to_and_from_f64(device):
    @ff.func
    def conversions(x, n):
        return (
            f32(x),
            f64(f32(x)) + x,
            f64(n),
            f64(u64(n)),
            f32(n),
            f32(u64(n)),
            f64(i32(n)),
            float(x),
            float(n),
            n / 4,
        )

    n = np.int64(edge_integers(np.int64))
    x = np.random.default_rng(3).normal(size=len(n))
    single, unsigned = x.astype(np.float32), n.astype(np.uint64)
    expected = [
        single,
        single + x,
        n,
        unsigned,
        n.astype(np.float32),
        unsigned.astype(np.float32),
        n.astype(np.int32),
    ]
    with unless_missing(device, f64, i64):
        check_rows(tabulate(conversions, x, n, 10, np.float64), [*expected, x, n, n / 4], x, n)


def test_rounding_functions_give_integers_as_in_python(device):
    @ff.func
    def roundings(x, _):
        cell = math.floor(x)
        return (
            *(
                round(x),
                cell,
                math.ceil(x),
                math.trunc(x),
                int(x),
                round(x) % 3,
                round(2.5),
                round(-3.5),
                int(-2.7),
            ),
            *(i32(u32(math.floor(x))), i32(u32(cell)), i32(u32(int(x))), u8(round(x)), round(cell)),
        )

    x = np.float32([*np.arange(-4, 4.1, 0.25), 0.49999997, 8388607.5, -8388607.5, 1e9, -1e9])
    check_rows(tabulate(roundings, x, x, 14, np.int32), np.array([roundings(v, 0) for v in x.tolist()]).T, x)


def test_a_rounded_float_is_not_cut_to_32_bits_on_its_way_to_a_wider_type(device):
    @ff.func
    def roundings(x, _):
        return (
            i64(round(x)),
            math.floor(x) + i64(0),
            i64(int(x)),
            i64(math.ceil(x)),
            i64(x - int(x) < 1),
            i64(u64(round(x))),
        )

    x = np.float64([-5e12 - 0.5, -1.5, 0.5, 3e9 + 0.5, 2.0**62])
    with unless_missing(device, f64, i64):
        check_rows(
            tabulate(roundings, x, x, 6, np.int64), np.array([roundings(v, 0) for v in x.tolist()]).T, x
        )


@ff.func
def mix(h, word):
    return (h ^ word) * 16777619


@ff.func
def larger(a: T, b: T) -> T:
    return a if a > b else b


def test_a_variable_that_starts_as_a_literal_takes_the_type_of_its_assignments(device):
    @ff.func
    def unsigned(word, count):
        h, called, best, older, newer, total, squared = 2166136261, 2166136261, 0, 0, 0, 0, 3
        for k in range(count):
            h = (h ^ word) * 16777619
            called = mix(called, word)
            best = larger(best, word + u32(k))
            total += older ^ word
            older = newer
            newer = word >> k
            squared = squared**2 + word
        return h, called, best, total, squared, word + (4000000000 if count else 1)

    def oracle(word, count):
        h, best, older, newer, total, squared = 2166136261, 0, 0, 0, 0, 3
        for k in range(count):
            h, best, total = (h ^ word) * 16777619, max(best, (word + k) % 2**32), total + (older ^ word)
            older, newer, squared = newer, word >> k, (squared**2 + word) % 2**32
        return [n % 2**32 for n in (h, h, best, total, squared, word + (4000000000 if count else 1))]

    words = np.uint32(edge_integers(np.uint32))
    counts = np.arange(len(words), dtype=np.int32) % 6
    expected = np.array(list(map(oracle, words.tolist(), counts.tolist()))).T
    check_rows(tabulate(unsigned, words, counts, 6, np.uint32), expected, words, counts)


def test_literals_keep_their_precision_beside_f64(device):
    @ff.func
    def precise(x, count):
        total, from_integer, best, scale = 0.1, 0, 0.1, 0.1
        for _ in range(count):
            total += x
            from_integer += x
            best = larger(best, x)
        choice = 0.1 if count > 2 else 0.2 if x > 0 else 0.3
        nested = x * (0.1 if count > 2 else 0.2 if x > 0 else 0.3)
        if count == 99:
            choice = x
        return (
            total,
            from_integer,
            best,
            x * scale,
            x * math.pi,
            x * (1 / 3),
            x * math.sqrt(2),
            choice,
            nested,
        )

    x, counts = np.random.default_rng(4).normal(size=40), np.arange(40, dtype=np.int32) % 5
    expected = np.array(list(map(precise, x.tolist(), counts.tolist()))).T
    with unless_missing(device, f64):
        np.testing.assert_allclose(tabulate(precise, x, counts, 9, np.float64), expected, rtol=1e-14)


def test_scalar_arguments_of_every_32_bit_and_narrow_type(device):
    @ff.kernel
    def run(
        out: Array[f32], a: i32, b: u32, c: f32, d: bool, e: i8, f: u16, g: f16, h: bf16, j: int, k: float
    ):
        a += 1
        out[0], out[1], out[2], out[3], out[4] = a % 1000, b % 1000, c, d, e
        out[5], out[6], out[7], out[8], out[9] = f, g, h, j, k

    out = np.zeros(10, np.float32)
    run(out, -(2**31), 2**32 - 1, 0.1, True, -128, 65535, 0.1, 257.0, np.int64(7), 3, threads=1)
    check_rows(out[None], [[(1 - 2**31) % 1000, 295, 0.1, 1, -128, 65535, np.float16(0.1), 256, 7, 3]])


def test_wide_scalar_arguments(device):
    @ff.kernel
    def run(out: Array[u64], pad: i32, a: i64, flag: bool, b: u64, c: f64):
        out[0], out[1], out[2] = u64(a + pad + flag), b, ff.bitcast(c, u64)

    out = np.zeros(3, np.uint64)
    with unless_missing(device, i64, u64, f64):
        run(out, 1, -(2**63), True, 2**64 - 1, 0.1, threads=1)
        assert out.tolist() == [2**63 + 2, 2**64 - 1, np.float64(0.1).view(np.uint64)]


def test_bitcasts(device):
    @ff.func
    def bits(x, word):
        return (
            *(ff.bitcast(x, u32), u32(ff.bitcast(x, i32) >> 1), ff.bitcast(ff.bitcast(word, f32) * 2.0, u32)),
            *(ff.bitcast(ff.bitcast(word >> 16, bf16), u32), ff.bitcast(ff.bitcast(word & 0xBFFF, f16), u32)),
            *(u32(ff.bitcast(word, i8)), u32(ff.bitcast(word, u16)), ff.bitcast(ff.bitcast(word, i32), u32)),
            *(ff.bitcast(-0.0, u32), ff.bitcast(1.0, u32), ff.bitcast(ff.bitcast(u32(0xFF800000), f32), u32)),
        )

    x = np.random.default_rng(5).normal(size=300).astype(np.float32)
    word = x.view(np.uint32)
    half = (word & 0xBFFF).astype(np.uint16).view(np.float16).astype(np.float32)
    expected = [word, x.view(np.int32) >> 1, (x * 2).view(np.uint32), word & 0xFFFF0000, half.view(np.uint32)]
    expected += [word.astype(np.int8), word & 0xFFFF, word]
    expected += [np.full(300, n) for n in (0x80000000, 0x3F800000, 0xFF800000)]
    check_rows(tabulate(bits, x, word, 11, np.uint32), [row.astype(np.uint32) for row in expected], word)


def at_every_offset(data, dtype, count):
    return np.array([np.frombuffer(data, dtype, 1, offset)[0] for offset in range(count)])


def test_load_reads_any_type_at_any_byte_offset(device):
    @ff.kernel
    def run(data: Array[u8], rows: Array[u8], integers: Array[i32], floats: Array[f32]):
        i = ff.global_id()
        for row in ff.unroll(range(len(INTEGERS))):
            integers[row, i] = i32(ff.load(data, i, INTEGERS[row]))
        integers[6, i] = ff.load(data, i, bool)
        integers[7, i] = ff.load(rows, (i % 5, i % 7 * 2), i32)
        integers[8, i] = ff.load(data, i // 4 * 4, i32) ^ ff.load(data, -4, i32)
        floats[0, i], floats[1, i], floats[2, i] = (
            ff.load(data, i, f16),
            ff.load(data, i, bf16),
            ff.load(data, i, f32),
        )

    # These bytes make no f32 subnormal.
    data = np.random.default_rng(6).integers(1, 128, 90, dtype=np.uint8) | np.tile(
        np.uint8([0, 128, 128]), 30
    )
    integers, floats, i = np.zeros((9, 87), np.int32), np.zeros((3, 87), np.float32), np.arange(87)
    run(data, data.reshape(5, 18), integers, floats, threads=87)
    expected = [at_every_offset(data, type.dtype, 87).astype(np.int32) for type in INTEGERS]
    words = expected[4]
    check_rows(
        integers, [*expected, data[:87] != 0, words[i % 5 * 18 + i % 7 * 2], words[i // 4 * 4] ^ words[86]]
    )
    check_rows(
        floats, [at_every_offset(data, type.dtype, 87).astype(np.float32) for type in (f16, bf16, f32)]
    )


def test_load_and_bitcast_of_wide_types(device):
    @ff.kernel
    def run(data: Array[u8], out: Array[i64]):
        i = ff.global_id()
        out[0, i], out[1, i] = ff.load(data, i, i64), ff.bitcast(-ff.load(data, i, f64), i64)

    data, out = np.random.default_rng(7).integers(1, 112, 40, dtype=np.uint8), np.zeros((2, 33), np.int64)
    with unless_missing(device, i64, f64):
        run(data, out, threads=33)
        check_rows(
            out,
            [at_every_offset(data, np.int64, 33), (-at_every_offset(data, np.float64, 33)).view(np.int64)],
        )
