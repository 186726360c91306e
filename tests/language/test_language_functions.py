"""Device functions, generics, and values fixed at compile time."""

import enum
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pytest
from conformance import case_in, check_like_python, check_rows, unless_missing

import fourfold as ff
from fourfold import Array, Const, f16, f32, i32, i64, u8, u32

T, U = TypeVar("T"), TypeVar("U")
CALLS = []
call_case = case_in(CALLS)


@ff.func
def affine(x: i32, /, scale: i32 = 3, *, offset: int = -1) -> i32:
    x *= scale
    return x + offset


@ff.func
def twice(function: Callable, x):
    return function(function(x))


@ff.func
def anything(x, y: Any = 2):
    return x * y


@ff.func
def combine(a: i32, b: i32, mode: str, repeats: Const[int] = 1, extra=None):
    for _ in ff.unroll(range(repeats)):
        a = a + b if mode == "add" else a - b
    if extra is not None:
        a += extra
    return a


@ff.func
def sign_of(x):
    if x > 0:
        return 1
    return -1 if x < 0 else 0


@ff.func
def ordered(a: T, b: T) -> tuple[T, T]:
    return (a, b) if a < b else (b, a)


@call_case
def defaults_and_keywords(a, b):
    return affine(a) + 100 * affine(a, offset=b) + 10000 * affine(b, scale=a, offset=2) + affine(*(a, b))


@call_case
def arguments_are_copies(a, b):
    return affine(a, b) + a


@call_case
def functions_as_values(a, b):
    chosen = affine
    return twice(chosen, a) + 1000 * twice(abs, b) + twice(anything, b)


@call_case
def one_function_at_several_types(a, b):
    return (
        anything(a, b)
        + int(anything(a * 0.5))
        + int(anything(f32(b), 0.5) * 4)
        + anything(3, 4)
        + anything(a > b)
    )


@call_case
def constants_as_arguments(a, b):
    return combine(a, b, "add") + 50 * combine(a, b, "sub", 3) + 2500 * combine(a, b, "add", extra=a * b)


@call_case
def literal_results(a, b):
    return sign_of(a) + 3 * sign_of(b * 0.5) + 9 * sign_of(-4)


@call_case
def tuples_in_and_out(a, b):
    low, high = ordered(a, b)
    small, large = ordered(1, b * 0.5)
    return low + 20 * high + int(800 * small + 16000 * large) + int(2 * ordered(1, 0.5)[0])


@call_case
def annotated_variables(a, b):
    half: f32 = a / 2
    pair: tuple[f32, i32] = (a, b)
    count: Const[int] = 2
    return int(half * 4 + pair[0]) + pair[1] * count


@call_case
def a_name_may_change_its_kind_in_straight_code(a, b):
    thing = None
    thing = (a, b)
    thing = thing[0] - thing[1]
    if b > 0:
        thing += 1
    result, thing = thing, affine
    return thing(result)


def test_calls_mean_what_they_do_in_python(device):
    check_like_python(CALLS)


@ff.func
def fill_row(out: Array[i32], row: i32, value: i32):
    if value < 0:
        return
    for col in range(out.shape[1]):
        if col > value:
            return
        out[row, col] = value


@ff.func
def scaled_by_length(array, x):
    return x * len(array)


@ff.func
def squares(count: Const[int], base):
    table = ff.local(i32, count)
    for k in range(count):
        table[k] += (base + k) ** 2
    return table


def test_functions_take_and_make_arrays(device):
    @ff.kernel
    def run(x: Array[i32], rows: Array[i32], out: Array[i32]):
        i = ff.global_id()
        fill_row(rows, i, x[i])
        short, long = squares(2, i), squares(5, -i)
        out[0, i], out[1, i], out[2, i] = (
            scaled_by_length(short, i),
            scaled_by_length(long, i),
            scaled_by_length(x, i),
        )
        out[3, i] = short[i % 2] + long[i % 5]
        for array in (short, long):
            array[-1] = 7
        out[4, i] = short[1] + long[4]

    x, i = np.arange(-2, 7, dtype=np.int32), np.arange(9)
    rows, out = np.zeros((9, 5), np.int32), np.zeros((5, 9), np.int32)
    run(x, rows, out, threads=9)
    check_rows(rows, np.where(np.arange(5) <= x[:, None], x[:, None], 0))
    check_rows(out, [2 * i, 5 * i, 9 * i, (i + i % 2) ** 2 + (i % 5 - i) ** 2, np.full(9, 14)])


@ff.func
def accumulate(x: Array[T], start: T) -> tuple[T, T]:
    total: T = start
    for k in range(len(x)):
        total += x[k]
    exact: T = total
    return exact, T(total)


@ff.kernel
def generic(x: Array[T], out: Array[U], start: T):
    out[0], out[1] = accumulate(x, start)
    out[2] = x.dtype is f16


def test_each_call_binds_type_variables(device):
    for dtype, result, expected in (
        (np.float16, np.float32, [2049, 2048, 1]),
        (np.uint8, np.int32, [2049, 1, 0]),
        (np.float16, np.float32, [2049, 2048, 1]),
    ):
        out = np.zeros(3, result)
        generic(np.full(16, 128, dtype), out, 1, threads=1)
        assert out.tolist() == expected


def test_specialize_binds_in_steps(device):
    bytes_in = generic.specialize(T=u8)
    out = np.zeros(3, np.int32)
    bytes_in.specialize(U=i32)(np.uint8([200, 100]), out, 2, threads=1)
    assert out.tolist() == [302, 46, 0]
    with pytest.raises(TypeError, match="'x' must hold u8"):
        bytes_in(np.int32([1]), out, 2, threads=1)
    with pytest.raises(TypeError, match="has no 'V' to specialise"):
        generic.specialize(V=f32)


def test_one_type_variable_is_one_type(device):
    @ff.kernel
    def copy(x: Array[T], out: Array[T]):
        out[0] = x[0]

    with pytest.raises(TypeError, match="'out' must hold f32"):
        copy(np.zeros(1, np.float32), np.zeros(1, np.int32), threads=1)


class Mode(enum.Enum):
    PLAIN = 0
    NEGATED = 1


@ff.kernel(block="SHAPE")
def configured(
    out: Array[f32],
    COUNT: Const[int],
    SCALE: Const[float],
    FLAG: Const[bool],
    NAME: Const[str],
    FINISH: Const[Callable],
    TYPE: Const[type] = f16,
    MODE: Const[Mode] = Mode.PLAIN,
    WEIGHTS: Const[tuple] = (1, 2),
    MASK: Const[u32] = 7,
    SHAPE: Const[tuple] = (2, 1),
):
    assert COUNT > 0
    values = ff.local(TYPE, COUNT * 2)
    values[-1] = 0.1
    if FLAG:
        values[-1] += WEIGHTS[2]
    if ff.thread_id() == 0:
        out[0], out[1], out[2] = len(values) * SCALE, values[-1], NAME in ("a", "b")
        out[3] = FINISH(out[0]) if FINISH else -1
        out[4] = -sum(WEIGHTS) if MODE == Mode.NEGATED else sum(WEIGHTS)
        out[5], out[6], out[7] = (MASK - 8) >> 28, ff.block_size(), COUNT.bit_length()


def test_constants_of_every_kind(device):
    out = np.zeros(8, np.float32)
    configured(out, 3, 0.5, False, "b", anything, blocks=1)
    check_rows(out[None], [[3, np.float16(0.1), 1, 6, 3, 15, 2, 2]])
    other = configured.specialize(TYPE=f32, MODE=Mode.NEGATED, WEIGHTS=(1, 2.5, 4), MASK=9, SHAPE=(5,))
    other(out, np.int64(4), 2, FLAG=True, NAME="c", FINISH=None, blocks=1)
    check_rows(out[None], [[16, 4.1, 0, -1, -7.5, 0, 5, 3]])
    with pytest.raises(TypeError, match="'COUNT' must be a constant int"):
        configured(out, 1.5, 0.5, False, "b", None, blocks=1)
    with pytest.raises(ff.CompileError, match="assertion failed at compile time: COUNT > 0"):
        configured(out, 0, 0.5, False, "b", None, blocks=1)


def test_a_constant_with_a_width_keeps_it(device):
    @ff.kernel(block="SIZE")
    def run(out: Array[i64], ONE: Const[i64], SIZE: Const[i32]):
        out[ff.thread_id()] = ONE << ff.thread_id()

    out = np.zeros(40, np.int64)
    with unless_missing(device, i64):
        run(out, 1, 40, blocks=1)
        np.testing.assert_array_equal(out, 1 << np.arange(40))


def test_constants_that_compare_equal_are_told_apart(device):
    @ff.kernel
    def run(out: Array[u32], VALUE: Const):
        out[0] = ff.bitcast(VALUE, u32)

    out = ff.zeros(1, u32)
    for value, bits in ((0, 0), (-0.0, 2**31), (0.0, 0), (1, 1), (1.0, 0x3F800000)):
        run(out, value, threads=1)
        assert out.numpy()[0] == bits


GLOBAL = 1


@ff.func
def reads_a_global():
    return GLOBAL


@pytest.mark.parametrize("place", [np.asarray, ff.asarray], ids=["numpy", "device array"])
def test_a_kernel_never_runs_stale_code(device, monkeypatch, place):
    local, helper, listed, table = 2, anything, [3], {"key": 4}
    settings = types.SimpleNamespace(inner=types.SimpleNamespace(value=5))

    @ff.kernel
    def run(out: Array[i32]):
        out[0], out[1], out[2], out[3] = reads_a_global(), local, listed[0], table["key"]
        out[4], out[5], out[6] = settings.inner.value, helper(3), divmod(7, 2)[0]

    out, expected = place(np.zeros(7, np.int32)), [1, 2, 3, 4, 5, 6, 3]

    def check(position, value):
        expected[position] = value
        for _ in range(2):
            run(out, threads=1)
        assert ff.asarray(out).numpy().tolist() == expected

    check(0, 1)
    monkeypatch.setitem(globals(), "GLOBAL", 10)
    check(0, 10)
    local = 20
    check(1, 20)
    listed[0] = 30
    check(2, 30)
    table["key"] = 40
    check(3, 40)
    settings.inner.value = 50
    check(4, 50)
    helper = affine
    check(5, 8)
    monkeypatch.setitem(globals(), "divmod", ordered)
    check(6, 2)


def test_kernels_with_one_name_and_one_source_keep_their_own_constants(device):
    def make(value):
        @ff.kernel
        def run(out: Array[i32]):
            out[0] = value

        return run

    out, kernels = np.zeros(1, np.int32), [make(1), make(2)]
    for number in (1, 2, 1):
        kernels[number - 1](out, threads=1)
        assert out[0] == number
