"""`ff.reduction` and `ff.scan` against NumPy."""

import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fourfold as ff
from fourfold import f32, i32, u32
from fourfold.lang import broadcast_to
from fourfold.runtime.fusion import stages

# These reach several levels of chunks on small arrays, on any device.
WALKS = stages.Tuning(2**18, 4, 4, 4)
BLOCKS = stages.Tuning(
    2**18, 4, 4, 4, reduced_row=8, scanned_row=8, block=32, scan_block=32, depth=2, long_depth=2
)


@ff.func
def add(a, b):
    return a + b


@ff.func
def as_step(x):
    return u32(x) | 1, u32(x)


@ff.func
def then(first, second):
    """Composes maps x -> a * x + b. Any change of order, or any element lost or repeated, shows."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@ff.func
def offset(step):
    return step[1]


@ff.func
def with_index(index, x):
    return x, index


@ff.func
def first_greatest(a, b):
    return b if b[0] > a[0] or (b[0] == a[0] and b[1] < a[1]) else a


class Moments(NamedTuple):
    count: f32
    mean: f32
    squares: f32


@ff.func
def as_moments(x, ddof=0):
    return Moments(1, x, 0)


@ff.func
def merge(a, b):
    count, step = a.count + b.count, b.mean - a.mean
    share = b.count / count
    return Moments(count, a.mean + step * share, a.squares + b.squares + step * step * a.count * share)


@ff.func
def mean_and_variance(total, count, ddof):
    return total.mean, total.squares / (count - ddof)


def composed_prefixes(x, axis):
    x = np.moveaxis(x, axis, 0).astype(np.uint32)[..., None]
    prefixes = x.copy()
    for k in range(1, len(x)):
        prefixes[k] = prefixes[k - 1] * (x[k] | 1) + x[k]
    return np.moveaxis(prefixes[..., 0], 0, axis)


def with_axes_last(x, axes):
    moved = np.moveaxis(x, sorted(axes), range(-len(axes), 0)) if axes else x
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], -1)


def integers(*shape, high=2**31, seed=0):
    return np.random.default_rng(seed).integers(0, high, shape).astype(np.int32)


@pytest.fixture(params=[WALKS, BLOCKS], ids=["walks", "blocks"])
def small_chunks(request, monkeypatch):
    monkeypatch.setattr(stages, "TUNINGS", dict.fromkeys(("cpu", "gpu"), request.param))


@pytest.fixture
def interpreter(monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    with ff.device("interpreter") as found:
        yield found


def test_order_is_kept(device, small_chunks):
    reduce, scan = (make(then, map=as_step, finish=offset) for make in (ff.reduction, ff.scan))
    for length in (256, 1283) if device.backend != "interpreter" else (1, 9, 128, 257, 512, 1283):
        x = integers(length)
        expected = composed_prefixes(x, 0)
        assert_array_equal(scan(x), expected, strict=True)
        assert_array_equal(reduce(x), expected[-1], strict=True)


def test_exclusive_scans(interpreter, small_chunks):
    scan = ff.scan(then, map=as_step, finish=offset, identity=(1, 0), exclusive=True)
    for x in (integers(1), integers(259), integers(21, 4)):
        expected = np.insert(composed_prefixes(x, 0)[:-1], 0, 0, axis=0)
        assert_array_equal(scan(x, axis=0), expected, strict=True)


def test_sums_of_rows_and_columns(device):
    total, running = ff.reduction(add, commutative=True), ff.scan(add, commutative=True)
    x = integers(*((700, 20_004) if device.kind == "gpu" else (8, 24)), high=9).astype(np.float32)
    on_device = ff.asarray(x)
    for axis in (0, 1):
        assert_array_equal(total(on_device, axis=axis).numpy(), x.sum(axis), strict=True)
        assert_array_equal(running(on_device, axis=axis).numpy(), x.cumsum(axis), strict=True)


def random_view(random):
    shape = random.choice([1, 2, 3, 4, 8, 19, 300], random.integers(1, 4))
    while shape.prod() > 3000:
        shape[shape.argmax()] //= 5
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 1, 1, 2, -1], len(shape))
    host = integers(*(shape * abs(steps))[order], high=50, seed=random.integers(99))
    key = tuple(slice(None, None, step) for step in steps)
    return [array.transpose(np.argsort(order))[key] for array in (host, ff.asarray(host))]


def test_random_axes_and_strides(interpreter, small_chunks):
    random = np.random.default_rng(0)
    reduce, scan = (make(then, map=as_step, finish=offset) for make in (ff.reduction, ff.scan))
    argmax = ff.reduction(first_greatest, map=with_index, indexed=True, commutative=True)
    for _ in range(8):
        x, on_device = random_view(random)
        axes = tuple(int(k) for k in random.permutation(x.ndim) if random.random() < 0.6)
        rows, axis = with_axes_last(x, axes), int(random.integers(-x.ndim, x.ndim))
        assert_array_equal(
            reduce(on_device, axis=axes).numpy(), composed_prefixes(rows, -1)[..., -1], strict=True
        )
        assert_array_equal(scan(on_device, axis=axis).numpy(), composed_prefixes(x, axis), strict=True)
        greatest, index = argmax(on_device, axis=axes, keepdims=True)
        assert_array_equal(greatest.numpy(), x.max(axes, keepdims=True), strict=True)
        assert_array_equal(index.numpy().reshape(rows.shape[:-1]), rows.argmax(-1))


def test_variance_with_a_large_mean(device):
    moments = ff.reduction(merge, map=as_moments, finish=mean_and_variance)
    x = (1e4 + np.random.default_rng(0).standard_normal((3, 5000))).astype(np.float32)
    mean, variance = moments(x, ddof=1, axis=-1)
    assert_allclose(mean, x.mean(-1, np.float64), 1e-6)
    assert_allclose(variance, x.astype(np.float64).var(-1, ddof=1), 1e-3)


@pytest.mark.drivers_only
def test_long_sums_are_accurate_and_repeat(device):
    if device.backend == "interpreter":
        device = None
    length = (2**26 if device and device.kind == "gpu" else 2**21 if device else 2**14) + 3
    x = np.resize(np.random.default_rng(0).random(100_003, np.float32), length)
    total, running, on_device = ff.reduction(add, commutative=True), ff.scan(add), ff.asarray(x)
    prefixes, expected = running(on_device).numpy(), x.cumsum(dtype=np.float64)
    assert_allclose(prefixes[::61], expected[::61], 2e-6)
    assert_allclose([prefixes[-1], total(on_device).item()], expected[-1], 1e-6)
    assert np.array_equal(running(on_device).numpy(), prefixes)
    assert total(on_device).item() == total(on_device.copy()).item()


def test_the_map_broadcasts(interpreter, small_chunks):
    @ff.func
    def product(a, b, scale=1):
        return a * b * scale

    a, b = integers(5, 1, 12, high=9), integers(7, 12, high=9, seed=1)
    dot = ff.reduction(add, map=product)
    assert_array_equal(dot(a, b, 2, axis=-1), 2 * a[:, 0] @ b.T, strict=True)
    assert_array_equal(dot(a, b, axis=(0, 1)), (a * b).sum((0, 1)))
    assert_array_equal(dot(broadcast_to(ff.asarray(3), (40,)), 1).numpy(), 120)
    assert_array_equal(ff.scan(add, map=product)(a, b, axis=0), (a * b).cumsum(0))


def test_types(interpreter):
    @ff.func
    def either(a, b):
        return a or b

    @ff.func
    def as_vector(x):
        return ff.vec2(x, 1)

    @ff.func
    def mean(total, count):
        return total / count

    total, halves = ff.reduction(add), np.ones(3000, np.float16)
    assert_array_equal(total(halves), np.float16(3000), strict=True)
    assert_array_equal(total(halves > 0), np.int32(3000), strict=True)
    assert_array_equal(total(np.full(3000, 255, np.uint8)), np.int32(765_000), strict=True)
    assert_allclose(total(np.full(3000, 0.1)), 300, 1e-14)
    assert_array_equal(ff.scan(either)(np.arange(3000) == 2000), np.arange(3000) >= 2000, strict=True)
    assert_array_equal(ff.scan(add, finish=mean)(np.arange(3000, dtype=np.int32)), np.arange(3000) / 2)
    assert ff.reduction(add, map=as_vector)(np.full(3000, 2, np.float32)) == (6000, 3000)
    assert total.result_types(ff.bf16) == (ff.bf16.dtype,)
    assert pickle.loads(pickle.dumps(total))(halves) == 3000


def test_empty_arrays(device):
    argmax = ff.reduction(first_greatest, map=with_index, indexed=True, identity=(-math.inf, -1))
    greatest, index = argmax(np.zeros((0, 2), np.float32), axis=0)
    assert (greatest.tolist(), index.tolist()) == ([-math.inf] * 2, [-1] * 2)
    assert ff.reduction(add)(integers(0, 2), axis=1).shape == (0,)
    assert ff.scan(add)(integers(2, 0)).shape == (2, 0)


def test_out_may_be_strided_or_an_argument(interpreter):
    host = integers(4, 600, high=9)
    x, expected = ff.asarray(host), host.cumsum(-1)
    assert ff.scan(add)(x, out=x) is x
    ff.reduction(add)(x, axis=1, out=x[:, 0])
    expected[:, 0] = expected.sum(1)
    assert_array_equal(x.numpy(), expected)


def test_bad_calls_name_their_cause(interpreter):
    @ff.func
    def unpaired(a, b):
        return a[0]

    @ff.func
    def needs_more(total, missing):
        return total

    total, x = ff.reduction(add), integers(2, 3)
    for call, error, message in [
        (lambda: total(x, axis=2), np.exceptions.AxisError, "axis 2 is out of bounds"),
        (lambda: total(x, axis=(0, -2)), ValueError, "repeated axis"),
        (lambda: total(x, axis=1.0), TypeError, "an axis must be an integer"),
        (lambda: ff.scan(add)(x, axis=None), TypeError, "an axis must be an integer"),
        (lambda: total(x[:0]), ValueError, "no identity"),
        (lambda: total(1.0), TypeError, "must be an array"),
        (lambda: total(x, axis=0, out=ff.empty(2, i32)), ValueError, r"'out' must have shape \(3,\)"),
        (lambda: ff.reduction(add, identity=(0, 0))(x[:0]), TypeError, "identity"),
        (lambda: ff.reduction(max), TypeError, "'combine' must be a function decorated with @ff.func"),
        (lambda: ff.scan(add, indexed=True), TypeError, "needs a map"),
        (lambda: ff.scan(add, exclusive=True), TypeError, "needs an identity"),
        (lambda: ff.reduction(unpaired, map=as_step)(x), ff.CompileError, "but returns u32"),
        (lambda: ff.reduction(add, finish=needs_more)(x), ff.CompileError, "'missing'"),
    ]:
        with pytest.raises(error, match=message):
            call()
