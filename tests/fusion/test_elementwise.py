"""`@ff.elementwise` against NumPy."""

from typing import NamedTuple, TypeVar

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fourfold as ff
from fourfold import Array, Const, f16, f32, f64, i32
from fourfold.codegen.compiler import compile_variant
from fourfold.codegen.targets import CUDA
from fourfold.lang import broadcast_to
from fourfold.runtime.instance import Instance
from fourfold.runtime.plan import layout_of

T = TypeVar("T")
BF16 = np.dtype(ml_dtypes.bfloat16)
SHIFT = 1


@ff.elementwise
def axpy(x, y, scale=2):
    return scale * x + y


@ff.elementwise
def sum_and_order(x, y):
    return x + y, x > y


def whole(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, on which arithmetic is exact."""
    return np.random.default_rng(seed).integers(-20, 20, shape).astype(dtype)


@pytest.fixture
def interpreter():
    with ff.device("interpreter") as found:
        yield found


@pytest.mark.parametrize(
    ("a", "b"), [((1030,), (1030,)), ((2, 3, 16), (16,)), ((5, 1), (1, 7)), ((), ())], ids=str
)
def test_broadcasting(device, a, b):
    x, y = whole(*a), whole(*b, seed=1)
    assert_array_equal(axpy(x, y), 2 * x + y, strict=True)
    on_device = ff.asarray(x), ff.asarray(y)
    for scale in (3, 4):
        result = axpy(*on_device, scale=scale)
        assert type(result) is ff.DeviceArray
        assert_array_equal(result.numpy(), scale * x + y, strict=True)


def test_random_views_match_numpy(interpreter):
    random = np.random.default_rng(0)

    def view(shape, may_broadcast):
        if may_broadcast:
            shape = [n if random.random() < 0.7 else 1 for n in shape[random.integers(len(shape)) :]]
        order, steps = random.permutation(len(shape)), random.choice([1, 1, 1, 2, -1], len(shape))
        host = whole(*(shape[k] * abs(steps[k]) for k in order), seed=random.integers(99))
        key = tuple(slice(None, None, step) for step in steps)
        return [array.transpose(np.argsort(order))[key] for array in (host, ff.asarray(host))]

    for _ in range(60):
        shape = random.integers(1, 4, random.integers(1, 5)).tolist()
        (x, on_x), (y, on_y), (_, out) = view(shape, True), view(shape, True), view(shape, False)
        assert_array_equal(axpy(on_x, on_y).numpy(), 2 * x + y, strict=True)
        assert axpy(on_x, on_y, out=out) is out
        assert_array_equal(out.numpy(), np.broadcast_to(2 * x + y, shape), strict=True)


def test_strided_arrays_are_used_in_place(device, monkeypatch):
    x, y, out = whole(6, 8), whole(16, 6, seed=1), ff.zeros((6, 16))
    views = ff.asarray(x)[::-1], ff.asarray(y).T[:, ::2]
    with monkeypatch.context() as patch:
        patch.setattr(
            device.pool, "take", lambda size, take=device.pool.take: take(size) if size <= 16 else 1 / 0
        )
        axpy(*views, out=out[:, 1::2])
    assert_array_equal(out.numpy()[:, 1::2], 2 * x[::-1] + y.T[:, ::2])
    assert not out.numpy()[:, ::2].any()


def test_out_may_overlap_an_argument(device):
    host = whole(600)
    x = ff.asarray(host)
    assert axpy(x, x, out=x) is x
    # The same specs, first with no overlap.
    axpy(x[:-4], x[:-4], out=ff.empty(600)[4:])
    axpy(x[:-4], x[:-4], out=x[4:])
    axpy(x, x[7], out=x)
    expected = np.concatenate([3 * host[:4], 9 * host[:-4]])
    assert_array_equal(x.numpy(), 2 * expected + expected[7])
    expected = 2 * host + host[::-1]
    assert axpy(host, host[::-1], out=host) is host
    assert_array_equal(host, expected)


def test_several_results(device):
    x, y = whole(3, 40), whole(40, seed=1)
    for outs in (None, (ff.empty((3, 40)), np.zeros((3, 40), bool))):
        total, order = sum_and_order(x, y, out=outs)
        assert_array_equal(np.asarray(total), x + y, strict=True)
        assert_array_equal(order, x > y, strict=True)


def test_results_may_interleave_or_swap_but_not_overlap(interpreter):
    @ff.elementwise
    def swap(a, b):
        return b, a

    host = whole(9, 2)
    pairs = ff.asarray(host)
    swap(pairs[:, 0], pairs[:, 1], out=(pairs[:, 0], pairs[:, 1]))
    assert_array_equal(pairs.numpy(), host[:, ::-1])
    for array in (pairs, host):
        with pytest.raises(ValueError, match="overlap one another"):
            swap(1.0, 2.0, out=(array[1:], array[:-1]))


@pytest.mark.parametrize("dtype", [np.float16, BF16], ids=["f16", "bf16"])
def test_narrow_floats_are_computed_in_f32_and_rounded_once(device, dtype):
    x, y = np.random.default_rng(0).standard_normal((2, 4, 24)).astype(dtype)
    expected = (4 * x.astype(np.float32) + y[0].astype(np.float32)).astype(dtype)
    assert_array_equal(axpy(x, y[0], 4.0), expected, strict=True)


def test_python_numbers_follow_the_arrays(interpreter):
    @ff.elementwise
    def share(x, n):
        return x * (1 / n)

    x = whole(5, dtype=np.float64)
    assert_array_equal(axpy(x, 0.1), 2 * x + 0.1, strict=True)
    assert_array_equal(share(x, 3), x * (1 / 3), strict=True)
    big = np.array([3, 2**31], np.uint32)
    assert_array_equal(axpy(big, 2**32 - 1), 2 * big + (2**32 - 1), strict=True)
    with pytest.raises(OverflowError, match="'y'"):
        axpy(big, -1)


class Polar(NamedTuple):
    radius: f16
    sector: i32


def test_result_types():
    @ff.elementwise
    def declared(x: f32) -> f32:
        return x

    @ff.elementwise
    def alike(a: T, b: T) -> T:
        return a + b

    @ff.elementwise
    def polar(x, y) -> Polar:
        return Polar(ff.hypot(x, y), i32(x > 0))

    assert axpy.result_types(ff.bf16, 0.5) == (BF16,)
    assert axpy.result_types(f16, ff.i8) == (np.float16,)
    assert axpy.result_types(f16, ff.bf16) == axpy.result_types(i32, 0.5) == (np.float32,)
    assert axpy.result_types(np.zeros(1, np.float32), f64) == (np.float64,)
    assert axpy.result_types(ff.u8, ff.u8) == (np.int32,)
    assert sum_and_order.result_types(f16, f16) == (np.float16, np.bool_)
    assert sum_and_order.returns_tuple(f16, f16) and not axpy.returns_tuple(f16, f16)
    assert declared.result_types(f16) == (np.float32,)
    assert alike.result_types(ff.u8, 1) == (np.uint8,)
    assert polar.result_types(f32, f32) == (np.float16, np.int32)


def test_constants_tables_and_awkward_names(device):
    @ff.elementwise
    def look_up(i, table: Array[f32], out, threads=None, *, ff: Const[str] = "twice"):
        found = table[i] * 2 if ff == "twice" else table[i]
        return found + out if threads is None else found

    indices, table = np.array([[3, 0], [1, 3]], np.int32), whole(4)
    assert_array_equal(look_up(indices, table, 1.0), table[indices] * 2 + 1)
    on_device = ff.asarray(table)
    look_up(indices.ravel(), on_device, 0.0, 1, ff="once", out=on_device)
    assert_array_equal(on_device.numpy(), table[indices.ravel()])


def test_empty_arrays(device):
    assert_array_equal(axpy(whole(0, 3), whole(3)), whole(0, 3), strict=True)
    assert [each.shape for each in sum_and_order(ff.empty((2, 0)), 1.0)] == [(2, 0), (2, 0)]


def test_it_is_also_a_device_function(interpreter):
    @ff.kernel
    def apply(x: Array[f32]):
        x[ff.global_id()] = axpy(x[ff.global_id()], 1.0, scale=3)

    x = whole(5)
    apply(x, threads=5)
    assert_array_equal(x, 3 * whole(5) + 1)
    assert axpy(1.5, 1) == 4


def test_a_changed_global_is_noticed(interpreter, monkeypatch):
    @ff.elementwise
    def shifted(x):
        return x + SHIFT

    x = ff.asarray([1, 2])
    assert_array_equal(shifted(x).numpy(), np.int32([2, 3]), strict=True)
    monkeypatch.setitem(globals(), "SHIFT", 0.5)
    assert_array_equal(shifted(x).numpy(), np.float32([1.5, 2.5]), strict=True)


def test_a_graph_replays_it_with_a_new_scalar(device):
    x, scale = ff.asarray(whole(8)), ff.scalar(f32, 1.0)
    with ff.capture() as graph:
        result = axpy(x, x, scale)
    scale.set(5.0)
    graph.replay()
    assert_array_equal(result.numpy(), 6 * whole(8))


@pytest.mark.drivers_only
def test_tensors(device):
    torch = pytest.importorskip("torch")
    where = "cuda" if device.backend == "cuda" else "cpu"
    x, y = (torch.from_numpy(host).to(where) for host in (whole(8, 4), whole(8, seed=1)))
    for _ in range(2):
        assert torch.equal(axpy(x.T, y), 2 * x.T + y)
    expected, version = 2 * x + x, x._version
    assert axpy(x, x, out=x) is x
    assert torch.equal(x, expected) and x._version > version
    assert axpy.result_types(x.to("meta", torch.bfloat16), torch.bfloat16) == (BF16,)


def test_bad_calls_name_their_cause(interpreter):
    @ff.elementwise
    def single(x: f32, N: Const[int] = 1):
        return x * N

    @ff.elementwise
    def nothing(x):
        pass

    @ff.elementwise
    def cooperates(x):
        return ff.block_sum(x)

    @ff.elementwise
    def position(x):
        return ff.global_id()

    x, kept = whole(3), whole(3)
    read_only = np.broadcast_to(x, 3)
    for call, error, message in [
        (lambda: axpy(x, whole(4)), ValueError, r"'x' \(3,\) and 'y' \(4,\) don't broadcast"),
        (lambda: axpy(x, "1"), TypeError, "'y' must be an array or a number, not str"),
        (lambda: axpy([1.0], 2), TypeError, "'x' must be an array or a number, not list"),
        (lambda: axpy(x, f32), TypeError, "'y' must be an array or a number"),
        (lambda: axpy(x), TypeError, r"axpy\(\) missing 1 required .*'y'"),
        (lambda: axpy(x.astype(np.complex64), 1), TypeError, "complex64"),
        (lambda: axpy(x, x, out=x.astype(np.int32)), TypeError, "'out' must hold f32, not i32"),
        (lambda: axpy(x, whole(2, 3), out=x), ValueError, r"'out' must have shape \(2, 3\)"),
        (lambda: axpy(x, x, out=read_only), ValueError, "read-only"),
        (lambda: axpy(x, x, out=broadcast_to(ff.empty(1), (3,))), ValueError, "elements overlap"),
        (lambda: axpy(x, x, out=3), TypeError, "'out' must be"),
        (lambda: sum_and_order(x, x, out=x), ValueError, "each of 2 results"),
        (lambda: axpy(whole(*[2, 1] * 5), whole(*[1, 2] * 5)), ValueError, "limit is 8"),
        (lambda: axpy(whole(2**16, 1), whole(2**16)), ValueError, "limit"),
        (lambda: single(x.astype(np.float64)), TypeError, "'x' must hold f32, not f64"),
        (lambda: single(x, x), TypeError, "'N' must be a constant"),
        (lambda: single(x, 1.5), TypeError, "'N' must be a constant int"),
        (lambda: nothing(x), ff.CompileError, "must return a number"),
        (lambda: position(x), ff.CompileError, "nothing but compute"),
        (lambda: cooperates(x), ff.CompileError, "nothing but compute"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_array_equal(x, kept)


@ff.elementwise
def gated(x, gate, shift):
    return ff.sin(x) * gate + shift * shift


def summed_to(full, shape):
    padded = (1,) * (full.ndim - len(shape)) + shape
    return full.sum(tuple(k for k, n in enumerate(padded) if n == 1), keepdims=True).reshape(shape)


def check_gradients(shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    grad, *args = (random.standard_normal(s).astype(dtype) for s in (np.broadcast_shapes(*shapes), *shapes))
    g, x, gate, shift = (each.astype(np.float64) for each in (grad, *args))
    slopes = np.cos(x) * gate, np.sin(x), 2 * shift
    for found, slope, shape in zip(gated.backward(grad, *args), slopes, shapes, strict=True):
        expected, scale = summed_to(g * slope, shape), summed_to(abs(g * slope), shape)
        assert (found.dtype, found.shape) == (dtype, shape)
        assert (
            abs(found - expected) <= 2e-6 * scale + abs(expected) * float(ml_dtypes.finfo(dtype).eps) + 1e-7
        ).all()


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        (((70, 8), (70, 8), (70, 8)), np.float32),
        (((70, 128), (128,), (70, 1)), np.float32),
        (((3, 5, 64), (5, 1), ()), np.float16),
    ],
    ids=["none", "rows and columns", "channels"],
)
def test_backward_sums_over_broadcast_axes(device, shapes, dtype):
    check_gradients(shapes, dtype)


def test_backward_of_random_shapes(interpreter):
    random = np.random.default_rng(1)
    for _ in range(25):
        shape = random.choice([0, 1, 2, 3, 4, 12, 37], random.integers(4), p=[0.04, *[0.16] * 6]).tolist()
        check_gradients(
            [tuple(n if random.random() < 0.6 else 1 for n in shape[random.integers(2) :]) for _ in "xyz"]
        )


def test_backward_of_several_results_and_other_arguments(interpreter):
    @ff.elementwise
    def pair(x, y, count, scale, POWER: Const[int]):
        return x * y * count, scale * x**POWER, x > y

    x, y, g, count = whole(4, 3), whole(3, seed=1), whole(4, 3, seed=2), whole(4, 1, dtype=np.int32)
    dx, dy, *rest = pair.backward((g, 1.0, None), x, y, count, 0.5, POWER=2)
    assert_array_equal(dx, g * y * count + x)
    assert_array_equal(dy, (g * x * count).sum(0))
    assert rest == [None] * 3
    args, wanted = (x, y, count, 0.5, 2), [False] + [True] * 4
    for grads in ((None, g, None), (None, None, None)):
        dx, dy, *_ = pair.gradients(grads, args, wanted)
        assert dx is None
        assert_array_equal(dy, np.zeros(3, np.float32), strict=True)
    assert axpy.backward(count, count, count) == (None,) * 3
    with pytest.raises(ValueError, match="each of 3 results"):
        pair.backward(g, *args)
    with pytest.raises(ValueError, match=r"must have shape \(4, 3\)"):
        pair.backward((y, None, None), *args)


def test_backward_keeps_f64(interpreter):
    x = np.linspace(0.1, 1, 6)
    dx, dgate, _ = gated.backward(np.full(6, 0.1), x, np.array(1 / 3), 0.3)
    assert_allclose(dx, 0.1 * np.cos(x) / 3, 1e-14)
    assert_allclose(dgate, 0.1 * np.sin(x).sum(), 1e-14)


def test_backward_follows_a_custom_rule(interpreter):
    @ff.elementwise
    def stepped(x: f32) -> f32:
        return ff.floor(x)

    x = ff.asarray(whole(5))
    assert not stepped.backward(x, x)[0].numpy().any()

    @stepped.derivative
    def straight_through(x):
        return 1.0

    assert_array_equal(stepped.backward(x, x)[0].numpy(), whole(5))


def test_broadcasts_and_their_gradients_move_16_bytes_at_a_time(interpreter, monkeypatch):
    texts, plan = [], Instance.plan

    def with_cuda_text(instance, request):
        layouts = [layout_of(array._spec, 0, True, False) for array in request.arrays]
        texts.append(compile_variant(instance.kernel, CUDA, layouts, (), False)[0])
        return plan(instance, request)

    monkeypatch.setattr(Instance, "plan", with_cuda_text)
    op, x, bias = ff.elementwise(axpy.source.function), whole(16, 64), whole(64)
    op(x, bias)
    op.backward(x, x, bias)
    forward, backward, *_ = texts
    for text, arrays in ((forward, ("x", "y", "out")), (backward, ("grad_output", "dx", "dy"))):
        assert all(f"float4*)&{array}[" in text for array in arrays)
    assert "atomic" not in backward
