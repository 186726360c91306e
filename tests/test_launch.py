"""Calling kernels. Most tests make a call twice, as the second takes another way in."""

import gc
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pytest

import fourfold as ff
from fourfold import Array, Const, f32, i32, u32

T = TypeVar("T")
OFFSET = 1.0


@ff.kernel
def axpy(y: Array[f32], x: Array[f32], a: f32 = 1.0):
    i = ff.global_id()
    y[i] += a * x[i]


@ff.kernel
def fill_2d(out: Array[i32], value: i32):
    out[ff.global_id(0), ff.global_id(1)] = value


@ff.kernel
def fill_constant(out: Array[f32], VALUE: Const = 3):
    out[ff.global_id()] = f32(VALUE)


@ff.kernel
def third(out: Array[f32], value: T):
    out[ff.global_id()] = f32(value - value // 3 * 3)


@ff.kernel
def scalars(out: Array[f32], signed: i32, unsigned: u32, flag: bool, real: f32):
    out[ff.global_id()] = f32(signed) + f32(unsigned) + (real if flag else 0.0)


@ff.kernel
def write_then_read(a: Array[f32], b: Array[f32], out: Array[f32]):
    i = ff.global_id()
    a[i] = 7.0
    out[i] = b[i]


@ff.kernel
def gather(out: Array[f32], x: Array[f32], index: i32):
    out[ff.global_id()] = x[index]


@ff.kernel
def add_offset(out: Array[f32]):
    out[ff.global_id()] += OFFSET


@ff.kernel
def fail_if(out: Array[f32], failing: bool):
    if failing:
        ff.fail(ValueError, "asked to")
    out[ff.global_id()] = 1.0


def ones(n=4):
    return ff.asarray(np.ones(n, np.float32))


def values(array):
    return array.numpy().tolist()


def test_arguments_bind_as_in_python(device):
    y, x = ff.zeros(4), ones()
    for _ in range(2):
        axpy(y, x, threads=4)
        axpy(y, x, 2, threads=4)
        axpy(a=np.float32(4), x=x, y=y, threads=np.int64(4))
        axpy(y, x, 8.0, threads=[4])
    assert values(y) == [30] * 4
    with pytest.raises(TypeError, match=r"axpy\(\) missing 1 required positional argument: 'x'"):
        axpy(y, threads=4)
    with pytest.raises(TypeError, match="unexpected keyword argument 'b'"):
        axpy(y, x, b=1, threads=4)


def test_a_parameter_may_have_any_name(device):
    @ff.kernel
    def awkward(blocks: Array[f32], type: f32, /, _plans: f32, call: f32, *, _type: f32 = 8.0):
        blocks[ff.global_id()] += type + _plans + call + _type

    out = ff.zeros(1)
    for _ in range(2):
        awkward(out, 1, call=2, _plans=4, threads=1)
    assert values(out) == [30]


def test_a_warm_call_checks_nothing_again(device, monkeypatch):
    whole = ff.zeros(8)

    def calls():
        axpy(ones(), ones(), 2.0, threads=4)
        axpy(whole[:4], whole[4:], threads=4)
        axpy(whole, whole, threads=8)
        fill_2d(ff.empty((2, 3), i32), 1, threads=(2, 3))
        fill_constant(whole, VALUE=0.5, threads=8)

    calls()
    monkeypatch.setattr(ff.Kernel, "_first_call", None)
    calls()
    assert values(whole) == [0.5] * 8


def test_extents_that_only_equal_a_cached_one_are_refused(device):
    y, x, out = ones(1), ones(1), ff.zeros((1, 2), i32)
    axpy(y, x, threads=1)
    fill_2d(out, 1, threads=(1, 2))
    for threads in (1.0, True, np.float32(1), "1"):
        with pytest.raises(TypeError, match="threads must be an integer"):
            axpy(y, x, threads=threads)
    for threads in ((1.0, 2), (True, 2)):
        with pytest.raises(TypeError, match="threads must be an integer"):
            fill_2d(out, 1, threads=threads)
    assert values(y) == [2]


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        ({}, TypeError, "launch it with threads="),
        ({"blocks": 4}, TypeError, "launch it with threads="),
        ({"threads": 4, "blocks": 1}, TypeError, "launch it with threads="),
        ({"threads": -1}, ValueError, "negative"),
        ({"threads": (2, 2)}, ValueError, "one extent for each"),
        ({"threads": 2**31}, ValueError, "limit"),
        (
            {"threads": 5},
            IndexError,
            r"test_launch.py:\d+\): global_id reaches 4, but axis 0 of 'y' has only 4",
        ),
    ],
)
def test_a_bad_launch_runs_nothing(device, launch, error, message):
    y, x = ff.zeros(4), ones()
    axpy(y, x, threads=4)
    with pytest.raises(error, match=message):
        axpy(y, x, **launch)
    assert values(y) == [1] * 4


def test_a_wrong_array_is_named(device):
    axpy(ones(), ones(), threads=4)
    with pytest.raises(TypeError, match=r"axpy: 'x' must hold f32 \(float32\), not i32"):
        axpy(ones(), ff.zeros(4, i32), threads=4)
    with pytest.raises(TypeError, match=r"axpy: 'y' must have rank 1, but its shape is \(4, 1\)"):
        axpy(ff.zeros((4, 1)), ones(), threads=4)


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ((2**31, 0, True, 0.0), OverflowError, "signed"),
        ((0, -1, True, 0.0), OverflowError, "unsigned"),
        ((1.0, 0, True, 0.0), TypeError, "signed"),
        ((0, 0, "no", 0.0), TypeError, "flag"),
        ((0, 0, True, 1e39), OverflowError, "real"),
        ((0, 0, True, 10**400), OverflowError, "real"),
        ((0, 0, True, None), TypeError, "real"),
        ((0, 0, True, (1.0,)), TypeError, "real"),
    ],
)
def test_a_wrong_scalar_is_named(device, arguments, error, name):
    out = ff.zeros(1)
    for flag, expected in ((True, 4.5), (False, 4), (np.True_, 4.5)):
        scalars(out, -1, 5, flag, 0.5, threads=1)
        assert values(out) == [expected]
    with pytest.raises(error, match=f"scalars: '{name}'"):
        scalars(out, *arguments, threads=1)


def test_constants_that_are_equal_but_not_the_same_get_their_own_code(device):
    out = ff.zeros(1)
    for value in (0, -0.0, 0.0, False, True, 2, 2.5) * 2:
        fill_constant(out, value, threads=1)
        assert out.numpy().tobytes() == np.float32(value).tobytes()
    for changeable in ([1], (1, [2])):
        with pytest.raises(TypeError, match="'VALUE' must be a constant"):
            fill_constant(out, changeable, threads=1)


def test_a_scalar_may_choose_the_type(device):
    out = ff.zeros(1)
    # As an f32, the integer would round to 2^24, which leaves 1.
    for value, expected in ((4.5, 1.5), (2**24 + 1, 2), (np.uint32(2**31), 2)) * 2:
        third(out, value, threads=1)
        assert values(out) == [expected]


def test_arrays_that_share_memory_do_not_take_the_plan_of_those_that_do_not(device):
    for shared in (False, True) * 2:
        a, out = ones(), ff.zeros(4)
        write_then_read(a, a[:] if shared else ones(), out, threads=4)
        assert values(out) == [7 if shared else 1] * 4
        whole = ones(8)
        write_then_read(whole[:4], ones(), whole[4:] if shared else ff.zeros(8)[4:], threads=4)
        assert values(whole) == [7] * 4 + [1] * 4


def test_strided_views_are_written_in_place(device):
    host = np.arange(40, dtype=np.float32)
    y, x = ff.asarray(host), ff.asarray(host)
    for _ in range(2):
        axpy(y[1::4], x[:29:-1], 2.0, threads=10)
    host[1::4] += 4 * host[:29:-1]
    assert values(y) == host.tolist()


def test_empty_launches_and_arrays(device):
    @ff.kernel
    def length(out: Array[i32], x: Array[f32]):
        out[ff.global_id()] = len(x) + 1

    out = ff.zeros(1, i32)
    for _ in range(2):
        axpy(ff.empty(0), np.float32([]), threads=0)
        length(out, ff.empty(0), threads=1)
    assert values(out) == [1]


def test_a_kernel_never_runs_stale_code(device, monkeypatch):
    out = ff.zeros(1)
    for offset in (1.0, 1.0, 10.0, 10.0, 1.0):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        add_offset(out, threads=1)
    assert values(out) == [23]


def test_checking_can_be_turned_on_between_launches(device, monkeypatch):
    monkeypatch.delenv("FOURFOLD_CHECK", raising=False)
    out, x = ff.zeros(1), ones(8)[:4]
    for _ in range(2):
        gather(out, x, 3, threads=1)
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    with pytest.raises(IndexError, match=r"test_launch.py:\d+"):
        gather(out, x, 4, threads=1)
        ff.synchronize()


def test_a_failure_is_raised_once_at_the_next_wait(device):
    out = ff.zeros(1)
    for wait in (ff.synchronize, out.numpy):
        fail_if(out, True, threads=1)
        fail_if(out, False, threads=1)
        with pytest.raises(ValueError, match=r"asked to \(in fail_if, test_launch.py:\d+\)"):
            wait()
        fail_if(out, False, threads=1)
        assert values(out) == [1]


def test_threads_launch_at_once(device):
    def work(a):
        y = ff.zeros(64, device=device)
        for _ in range(100):
            axpy(y, ff.asarray(np.ones(64, np.float32), device=device), a, threads=64)
        return values(y)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[100 * a] * 64 for a in range(4)]


def test_launching_in_a_loop_holds_memory_flat(shader_device):
    y, x = ff.zeros(64), ones(64)

    def held_after(count):
        for step in range(count):
            axpy(y, x.copy() if step % 8 == 0 else x, float(step), threads=64)
        ff.synchronize()
        gc.collect()
        return tracemalloc.get_traced_memory()[0] + shader_device.pool.idle_bytes

    tracemalloc.start()
    try:
        before = held_after(1000)
        assert held_after(5000) - before < 20_000
    finally:
        tracemalloc.stop()


def test_the_largest_local_arrays_fit_a_cpu_drivers_stack():
    @ff.kernel(block=1024)
    def hoard(out: Array[i32], step: i32):
        table = ff.local(i32, 2048)
        for j in range(2048):
            table[j * step % 2048] = j
        ff.barrier()
        out[ff.thread_id()] = table[ff.thread_id() * step % 2048]

    out = ff.zeros(1024, i32, device="opencl")
    hoard(out, 7, blocks=1)
    assert values(out) == list(range(1024))


def test_ever_new_shapes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr("fourfold.runtime.launcher.MAX_PLANS", 8)
    kernel = fill_constant.specialize(VALUE=1)
    for n in range(1, 30):
        kernel(ff.empty(n, device="interpreter"), threads=n)
    assert 0 < len(kernel._plans) <= len(kernel._sites) <= 8


def test_kernels_pickle_after_use(device):
    out = ff.zeros(1)
    fill_constant(out, threads=1)
    pickle.loads(pickle.dumps(fill_constant.specialize(VALUE=5)))(out, threads=1)
    assert values(out) == [5]


def test_importing_loads_no_driver_and_no_compiler():
    code = "import sys, fourfold; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True)
    heavy = ("lark", "jinja2", "pyopencl", "wgpu", "cuda", "torch", "typer", "fourfold.dsl.passes")
    assert "fourfold" in loaded.stdout.split()
    assert not [name for name in loaded.stdout.split() if name.startswith(heavy)]


@pytest.mark.parametrize("widths", [(32, 30, 48, 1), (31, 16, 17, 64)])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_whole_and_ragged_grids_take_turns_on_the_same_arrays(device, widths, dtype):
    @ff.kernel
    def count(x: Array[T]):
        x[ff.global_id(0), ff.global_id(1)] += 1

    x, expected = ff.zeros((3, 64), dtype), np.zeros((3, 64), dtype)
    for width in widths:
        count(x, threads=(2, width))
        expected[:2, :width] += 1
        np.testing.assert_array_equal(x.numpy(), expected)
