"""Grids, arguments, indexing, and failures at run time."""

import numpy as np
import pytest
from conformance import check_rows, unless_missing

import fourfold as ff
from fourfold import Array, f32, i32, i64, u8, u32


@ff.kernel
def add_inplace(a: Array[f32], b: Array[f32]):
    a[ff.global_id()] += b[ff.global_id()]


def test_the_body_runs_once_for_each_thread(device):
    for count in (0, 1, 3, 255, 1025, 4096):
        a = np.zeros(4096, np.float32)
        add_inplace(a, np.ones_like(a), threads=count)
        np.testing.assert_array_equal(a, np.arange(4096) < count)


def test_one_array_passed_twice(device):
    a = np.float32([1, 4])
    add_inplace(a, a, threads=2)
    assert a.tolist() == [2, 8]


def test_a_write_is_seen_through_another_name_for_the_array(device):
    @ff.kernel
    def run(a: Array[i32], b: Array[i32], out: Array[i32]):
        i = ff.global_id()
        before = b[i]
        a[i] = 5
        out[i] = before * 10 + b[i]

    a, out = np.ones(70, np.int32), np.zeros(70, np.int32)
    run(a, a, out, threads=70)
    assert set(out) == {15}


def test_empty_arrays(device):
    @ff.kernel
    def total(x: Array[f32], out: Array[f32]):
        out[0] = len(x)
        for k in range(len(x)):
            out[0] += x[k]

    empty, out = np.zeros(0, np.float32), np.ones(1, np.float32)
    add_inplace(empty, empty, threads=0)
    total(empty, out, threads=1)
    assert out[0] == 0


def test_a_launch_past_the_end_is_refused_before_it_runs(device):
    a = np.zeros(8, np.float32)
    with pytest.raises(IndexError, match="'b'"):
        add_inplace(a, np.ones(7, np.float32), threads=8)
    assert not a.any()


def test_arguments_of_the_wrong_rank_or_type(device):
    a = np.zeros(8, np.float32)
    with pytest.raises(TypeError, match="'b' must have rank 1"):
        add_inplace(a, np.ones((8, 1), np.float32), threads=8)
    with pytest.raises(TypeError, match="'b' must hold f32"):
        add_inplace(a, np.ones(8, np.int32), threads=8)


@pytest.mark.parametrize("rank", [2, 3, 5])
def test_threads_on_several_axes(device, rank):
    @ff.kernel
    def run(visits: Array[i32], ids: Array[i32]):
        number = 0
        for axis in ff.unroll(range(rank)):
            number = number * ff.grid_size(axis) + ff.global_id(axis)
        visits[number] += 1
        for axis in ff.unroll(range(rank)):
            ids[axis, number] = ff.global_id(axis)

    for shape in ((2, 3, 5, 7, 11), (1, 2, 1, 70_001, 1), (1, 1, 2, 1, 1030)):
        shape = shape[-rank:]
        count = np.prod(shape)
        visits, ids = np.zeros(count + 9, np.int32), np.zeros((rank, count), np.int32)
        run(visits, ids, threads=shape)
        np.testing.assert_array_equal(visits, np.arange(count + 9) < count)
        check_rows(ids, np.indices(shape).reshape(rank, -1))


def test_blocks_on_several_axes(device):
    @ff.kernel(block=(2, 3, 4))
    def run(out: Array[i32]):
        z, y, x = ff.global_id(0), ff.global_id(1), ff.global_id(2)
        for axis in ff.unroll(range(3)):
            out[axis, z, y, x] = ff.block_id(axis) + 10 * ff.thread_id(axis) + 100 * ff.grid_size(axis)

    out = np.zeros((3, 10, 6, 12), np.int32)
    run(out, blocks=(5, 2, 3))
    blocks, threads = np.divmod(np.indices(out.shape[1:]).reshape(3, -1), [[2], [3], [4]])
    check_rows(out.reshape(3, -1), blocks + 10 * threads + [[500], [200], [300]])


def test_more_blocks_than_one_axis_of_a_dispatch_holds(device):
    @ff.kernel(block=2)
    def run(out: Array[i32]):
        total = ff.block_sum(ff.global_id())
        if ff.thread_id() == 0:
            ff.atomic_add(out, ff.block_id(), total + ff.grid_size())

    count = 2 * 65535 + 7
    out = np.zeros(count + 70_000, np.int32)
    run(out, blocks=count)
    np.testing.assert_array_equal(
        out, np.where(np.arange(len(out)) < count, 4 * np.arange(len(out)) + 1 + count, 0)
    )


def test_more_threads_than_one_axis_of_a_dispatch_holds(device):
    @ff.kernel
    def run(counts: Array[i32]):
        i = ff.global_id()
        if i % 4099 == 0 or i >= ff.grid_size() - 3:
            ff.atomic_add(counts, i // 4099, 1)

    count = 65535 * 256 + 1001
    counts = np.zeros(2 * count // 4099, np.int32)
    run(counts, threads=count)
    expected = np.union1d(np.arange(0, count, 4099), np.arange(count - 3, count)) // 4099
    np.testing.assert_array_equal(counts, np.bincount(expected, minlength=len(counts)))


def test_more_arrays_than_a_browser_has_bindings(device):
    @ff.kernel
    def run(
        a: Array[f32], b: Array[i32], c: Array[u8], d: Array[ff.f16], e: Array[f32], f: Array[u32],
        g: Array[f32], h: Array[bool], j: Array[f32], k: Array[ff.i16], m: Array[f32], counter: Array[i32],
        out: Array[f32],
    ):  # fmt: skip
        i = ff.global_id()
        out[i] = a[i] + b[i] + c[i] + d[i] + e[i] + f[i] + g[i] + h[i] + j[i] + k[i] + m[i]
        c[i], k[i], m[i] = i, -i, len(j)
        ff.atomic_add(counter, 0, 1)

    dtypes = ["f4", "i4", "u1", "f2", "f4", "u4", "f4", "?", "f4", "i2", "f4"]
    arrays = [(np.arange(37 + n) * n % 11).astype(dtype) for n, dtype in enumerate(dtypes)]
    expected = sum(array[:37].astype(np.float32) for array in arrays)
    counter, out, i = np.zeros(1, np.int32), np.zeros(37, np.float32), np.arange(37)
    run(*arrays, counter, out, threads=37)
    check_rows(
        np.array([out, arrays[2][:37], arrays[9][:37], arrays[10][:37]]), [expected, i, -i, np.full(37, 45)]
    )
    assert counter[0] == 37 and arrays[2][37] == 37 * 2 % 11


def test_unused_arguments_and_shapes(device):
    @ff.kernel
    def run(
        unused: Array[f32],
        ignored: f32,
        measured: Array[u8],
        x: Array[i32],
        out: Array[i32],
        last: Array[i32],
    ):
        rows, cols = x.shape
        results = (
            len(measured),
            measured.shape[-1],
            rows,
            cols,
            x.size,
            x[-1, -2],
            x[u32(1), -cols + 3],
            x[(0, 1)],
        )
        for k in ff.unroll(range(8)):
            out[k] = results[k]

    x, out = np.arange(6, dtype=np.int32).reshape(2, 3), np.zeros(8, np.int32)
    run(
        np.zeros((2, 2), np.float32),
        1.0,
        np.zeros((4, 5, 6), np.uint8),
        x,
        out,
        np.zeros(0, np.int32),
        threads=1,
    )
    assert out.tolist() == [4, 6, 2, 3, 6, 4, 3, 1]


def test_a_kernel_that_does_nothing(device):
    @ff.kernel
    def no_arguments():
        """Only a docstring."""

    @ff.kernel
    def scalar_array(x: Array[f32]):
        x[()] += 1

    x = np.ones((), np.float32)
    no_arguments(threads=5)
    scalar_array(x, threads=1)
    assert x == 2


@pytest.mark.parametrize(
    ("type", "index"), [(i32, -1), (i32, 4), (u32, 2**32 - 1), (i64, 2**32 + 1)], ids=str
)
def test_checking_finds_a_computed_index_out_of_bounds(device, monkeypatch, type, index):
    @ff.kernel
    def run(x: Array[f32], k: type):
        x[0] = x[k]

    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    with unless_missing(device, type), pytest.raises(IndexError, match="test_language_launches"):
        run(np.zeros(4, np.float32), index, threads=1)
        ff.synchronize()


@ff.func
def checked(value):
    if value < 0:
        ff.fail(ValueError, 'a "negative" value \\ {0} %s\n')
    return value


def test_fail_raises_on_the_host_and_the_thread_runs_on(device):
    @ff.kernel
    def run(x: Array[i32], out: Array[i32]):
        i = ff.global_id()
        if x[i] > 100:
            ff.fail(IndexError, "too large")
        out[i] = checked(x[i]) + 1

    out = ff.zeros(3, i32)
    for x, error, message in (
        ([1, -2, 3], ValueError, 'a "negative" value \\ {0} %s\n'),
        ([1, 2, 300], IndexError, "too large"),
    ):
        with pytest.raises(error) as raised:
            run(ff.asarray(np.int32(x)), out, threads=3)
            ff.synchronize()
        assert str(raised.value).startswith(message) and "test_language_launches.py:" in str(raised.value)
        assert out.numpy().tolist() == [n + 1 for n in x]
    run(ff.asarray(np.int32([1, 2, 3])), out, threads=3)
    assert out.numpy().tolist() == [2, 3, 4]


def test_assertions_are_on_only_when_checking(device, monkeypatch):
    @ff.kernel
    def run(x: Array[i32]):
        assert x[0] > 0, "must be positive"
        print("x is", x[0])
        x[0] += 1

    x = np.int32([-5])
    monkeypatch.delenv("FOURFOLD_CHECK", raising=False)
    run(x, threads=1)
    assert x[0] == -4
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    with pytest.raises(AssertionError, match="must be positive"):
        run(x, threads=1)
        ff.synchronize()


def test_print_on_the_interpreter(monkeypatch, capsys):
    @ff.kernel
    def run(x: Array[f32]):
        i = ff.global_id()
        if i:
            print("at", i, f"{x[i]=} {{}}", (i > 1, ff.vec2(i)), f32, 7 if i > 1 else 8)

    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    with ff.device("interpreter"):
        run(np.float32([0, 0.5, 2]), threads=3)
    assert capsys.readouterr().out.splitlines() == [
        "at 1 x[i]=0.5 {} (False, (1.0, 1.0)) f32 8",
        "at 2 x[i]=2.0 {} (True, (2.0, 2.0)) f32 7",
    ]
