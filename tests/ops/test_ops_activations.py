import math

import numpy as np
import pytest
import torch
from gradient_support import check_backward, check_bridge
from ops_support import BF16, assert_close, exact, in_depth, lacks, normal
from scipy.special import expit, ndtr
from torch.nn import functional

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.activations import curves

EPS = float(np.finfo(np.float32).eps)
ALPHA = 0.3
OTHER_FLOATS = [np.dtype(np.float16), BF16, np.dtype(np.float64)]


def torch_gelu(x, approximate):
    return (
        x * torch.sigmoid(1.702 * x)
        if approximate == "sigmoid"
        else functional.gelu(x, approximate=approximate)
    )


# By curve: the op, its options, and PyTorch's function.
PLAIN = {
    "relu": ("relu", (), torch.relu),
    "leaky_relu": ("leaky_relu", (ALPHA,), functional.leaky_relu),
    "elu": ("elu", (ALPHA,), functional.elu),
    "sigmoid": ("sigmoid", (), torch.sigmoid),
    "tanh": ("tanh", (), torch.tanh),
    "exp": ("exp", (), torch.exp),
    "silu": ("silu", (), functional.silu),
    "softplus": ("softplus", (), lambda x: functional.softplus(x, threshold=100)),
    "mish": ("mish", (), functional.mish),
    "gelu": ("gelu", ("none",), torch_gelu),
    "gelu_tanh": ("gelu", ("tanh",), torch_gelu),
    "gelu_sigmoid": ("gelu", ("sigmoid",), torch_gelu),
}
GATES = {
    "swiglu": functional.silu,
    "silu_mul": functional.silu,
    "gelu_mul": lambda x: torch_gelu(x, "tanh"),
    "relu_mul": torch.relu,
    "sigmoid_mul": torch.sigmoid,
}


def both(name):
    return getattr(ops, name), getattr(ops, f"{name}_backward")


def gated_by(name):
    return lambda a, b=None: GATES[name](a) * b if b is not None else gated_by(name)(*a.chunk(2, -1))


def bell(x):
    return expit(x) * expit(-x)


def times_sigmoid(x, inner, slope):
    return x * expit(inner), expit(inner) + x * bell(inner) * slope


def mish(x):
    softplus = np.logaddexp(0, x)
    return x * np.tanh(softplus), np.tanh(softplus) + x * expit(x) * 4 * bell(2 * softplus)


# Values and slopes that keep their digits in the tails, as PyTorch's don't.
C = math.sqrt(8 / math.pi)
FORMULAS = {
    "relu": lambda x: (np.maximum(x, 0), 1.0 * (x > 0)),
    "leaky_relu": lambda x: (np.where(x > 0, x, ALPHA * x), np.where(x > 0, 1, ALPHA)),
    "elu": lambda x: (np.where(x > 0, x, ALPHA * np.expm1(x)), np.where(x > 0, 1, ALPHA * np.exp(x))),
    "sigmoid": lambda x: (expit(x), bell(x)),
    "tanh": lambda x: (np.tanh(x), 4 * bell(2 * x)),
    "silu": lambda x: times_sigmoid(x, x, 1),
    "softplus": lambda x: (np.logaddexp(0, x), expit(x)),
    "mish": mish,
    "gelu": lambda x: (x * ndtr(x), ndtr(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "gelu_tanh": lambda x: times_sigmoid(x, C * (x + 0.044715 * x**3), C * (1 + 0.134145 * x * x)),
    "gelu_sigmoid": lambda x: times_sigmoid(x, 1.702 * x, 1.702),
}
SIZES = np.concatenate([np.linspace(0, 16, 1500), np.geomspace(1e-30, 3e38, 300), np.linspace(16, 110, 200)])
# As long as the other tests' arrays, so that they share kernels.
SWEEP = np.concatenate([SIZES, -SIZES, [1.0]]).astype(np.float32)


def assert_follows_formula(name, value, slope, ulps):
    """Each is within `ulps` of the truth, but for what an error of 4 ulps in `x` would change."""
    with np.errstate(over="ignore"):
        truths, nearby = (FORMULAS[name](exact(SWEEP) * factor) for factor in (1, 1 + 4 * EPS))
    for what, found, truth, near in zip(("value", "slope"), (value, slope), truths, nearby, strict=True):
        allowed = ulps * EPS * np.abs(truth) + np.abs(near - truth) + 1e-35
        wrong = ~(np.abs(exact(found) - truth) <= allowed)
        assert not wrong.any(), f"the {what} of {name} at {SWEEP[wrong][:5]}"


@pytest.mark.parametrize("curve", PLAIN)
def test_activations_and_their_gradients(device, curve):
    name, options, reference = PLAIN[curve]
    op, backward = both(name)
    x = 3 * normal(SWEEP.shape)
    x[0] = 0
    check_backward(op, backward, reference, x, *options, ulps=8)
    if curve in FORMULAS:
        assert_follows_formula(curve, op(SWEEP, *options), backward(np.ones_like(x), SWEEP, *options), 16)


NARROW_CURVES = tuple(getattr(curves, name) for name in FORMULAS)


@ff.kernel
def narrow_curves(x: ff.Array[ff.f32], out: ff.Array[ff.f32]):
    i = ff.global_id()
    for k in ff.unroll(range(len(NARROW_CURVES))):
        out[k, 0, i], out[k, 1, i] = NARROW_CURVES[k](x[i], 1.0, ALPHA, True)


def test_the_formulas_for_16_bits_before_they_are_rounded(device):
    found = np.zeros((len(FORMULAS), 2, len(SWEEP)), np.float32)
    narrow_curves(SWEEP, found, threads=len(SWEEP))
    for name, (value, slope) in zip(FORMULAS, found, strict=True):
        assert_follows_formula(name, value, slope, 32)


@in_depth
@pytest.mark.parametrize("dtype", OTHER_FLOATS, ids=str)
def test_activations_of_other_types(device, dtype):
    if lacks(device, dtype):
        return
    x, other = (3 * normal((5, 37))).astype(dtype), normal((5, 37), dtype, 1)
    for name, options, reference in PLAIN.values():
        check_backward(*both(name), reference, x, *options, ulps=16)
    for name in GATES:
        check_backward(*both(name), gated_by(name), x, other, ulps=16)


@in_depth
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_nan_and_infinity_are_as_in_pytorch(device, dtype):
    x = np.array([np.nan, np.inf, -np.inf], dtype)
    for name, options, reference in PLAIN.values():
        assert_close(
            getattr(ops, name)(x, *options), reference(torch.tensor(exact(x)), *options).numpy(), dtype
        )


def test_default_options(device):
    x = normal(SWEEP.shape)
    for name in ("leaky_relu", "elu", "gelu"):
        check_backward(*both(name), getattr(functional, name), x)


@pytest.mark.parametrize("name", GATES)
def test_gated_activations(device, name):
    a, b = 3 * normal((7, 37)), normal((7, 37), seed=1)
    a[0, :4] = 0, 100, -100, -1e30
    check_backward(*both(name), gated_by(name), a, b, ulps=4)


def test_one_array_is_split_in_two(device):
    x = normal((2, 3, 32), BF16)
    check_backward(*both("silu_mul"), gated_by("silu_mul"), x)
    np.testing.assert_array_equal(ops.silu_mul(x, intermediate_size=16), ops.silu_mul(x))


@in_depth
def test_gated_options_and_odd_halves(device):
    for name in ("silu_mul", "gelu_mul", "relu_mul", "sigmoid_mul"):
        check_backward(*both(name), gated_by(name), normal((3, 14)))
    check_backward(*both("gelu_mul"), lambda a, b, form: torch_gelu(a, form) * b, *normal((2, 9)), "none")


@in_depth
@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2)], ids=str)
def test_tiny_and_empty_arrays(device, shape):
    x, other = normal(shape), normal(shape, seed=1)
    check_backward(*both("silu"), functional.silu, x)
    check_backward(*both("swiglu"), gated_by("swiglu"), x, other)
    assert ops.dropout(x, 0.5, 1).shape == shape


@in_depth
def test_strides_and_overlapping_outputs(device, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    x = normal((6, 10))
    given, wide = ff.asarray(x), torch.tensor(exact(x))
    assert_close(ops.silu(given.T[::-2]).numpy(), functional.silu(wide).numpy().T[::-2])
    ops.silu_mul(given, out=given[:, 5:])
    assert_close(given.numpy()[:, 5:], gated_by("silu_mul")(wide).numpy())
    given = ff.asarray(x)
    assert ops.relu(given, out=given) is given
    ops.relu_backward(given[:-1], given[1:], out=given[1:])
    np.testing.assert_array_equal(given.numpy()[1:], np.maximum(x[:-1], 0) * (x[1:] > 0))


ARITHMETIC = {"add": torch.add, "subtract": torch.sub, "multiply": torch.mul}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_gradients_of_arithmetic(device, name):
    check_backward(None, both(name)[1], ARITHMETIC[name], normal((5, 7)), normal(7, seed=1))


@in_depth
@pytest.mark.parametrize("name", ARITHMETIC)
def test_gradients_of_arithmetic_on_other_operands(device, name):
    x = normal((5, 7))
    for a, b in [
        (x, normal((5, 7), seed=1)),
        (normal((3, 1, 7), BF16), normal((5, 1), BF16, 1)),
        (x, normal((), seed=1)),
        (x, normal((5, 7), np.float16)),
        (x, 2.5),
        (np.arange(7, dtype=np.int32), x),
        (normal((0, 7)), normal(7)),
    ]:
        check_backward(None, both(name)[1], ARITHMETIC[name], a, b)


def torch_sum(x, axis=None, keepdims=False):
    return x.sum(axis, keepdims)


def test_the_gradient_of_a_sum(device):
    check_backward(None, ops.sum_backward, torch_sum, normal((3, 5, 7)), 1)


@in_depth
@pytest.mark.parametrize("axis", [None, -1, (0, 2)], ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
def test_the_gradient_of_a_sum_over_any_axes(device, axis, keepdims):
    check_backward(None, ops.sum_backward, torch_sum, normal((3, 5, 7), BF16), axis, keepdims=keepdims)


def test_dropout_keeps_its_share_and_repeats(device):
    x, p = normal(40001), 0.3
    found = ops.dropout(x, p, 7)
    kept = found != 0
    assert_close(found, exact(x) * kept / (1 - p))
    assert abs(kept.mean() - (1 - p)) < 4 * math.sqrt(p * (1 - p) / len(x))
    for other in (np.roll(kept, 1), np.roll(kept, 4), ops.dropout(x, p, 7 + 2**32) != 0):
        assert abs(np.corrcoef(kept, other)[0, 1]) < 4 / math.sqrt(len(x))
    np.testing.assert_array_equal(ops.dropout(np.ones(1000, BF16), p, 7) != 0, kept[:1000])
    assert (ops.dropout(x, p) != ops.dropout(x, p)).any()


@in_depth
def test_the_gradient_of_dropout_has_its_mask(device):
    x = normal((5, 7))
    kept = torch.from_numpy(ops.dropout(x, 0.25, 3) != 0)
    check_backward(None, ops.dropout_backward, lambda x, *_: x * kept / 0.75, x, 0.25, 3)
    check_backward(None, ops.dropout_backward, lambda x, **_: 1 * x, x, training=False)
    check_bridge(ops.dropout, None, lambda x, *_: x * kept / 0.75, x, 0.25, 3)


def test_the_dropout_mask_is_philox(device):
    # Random123's known answer for a key and counter of zero.
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])
    for word in words:
        for least in (word, word + 1):
            found = ops.dropout(np.full(40001, np.inf, np.float32), least / 2**32, 0)
            np.testing.assert_array_equal(found[:4], np.where(words >= least, np.inf, 0))


@in_depth
def test_dropout_at_its_limits_and_in_place(device, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    x = normal((5, 7))
    for options in ({"p": 0.0}, {"p": -1}, {"training": False}):
        np.testing.assert_array_equal(ops.dropout(x, **options), x)
    np.testing.assert_array_equal(ops.dropout(x, 1.0), 0 * x)
    kept = ops.dropout(normal(40), 0.5, 3) != 0
    np.testing.assert_array_equal(ops.dropout(np.ones(35, BF16), 0.5, 3) != 0, kept[:35])
    given = ff.asarray(x.T.copy()).T
    ops.dropout(given, 0.5, 3, out=given)
    np.testing.assert_array_equal(given.numpy(), ops.dropout(x, 0.5, 3))
    if not lacks(device, np.float64):
        assert_close(
            ops.dropout(exact(x), 0.1, 3), exact(x) * (ops.dropout(x, 0.1, 3) != 0) / 0.9, np.float64
        )


@in_depth
def test_a_graph_draws_new_masks(device):
    x, seed = ff.asarray(normal(200)), ff.scalar(ff.u32)
    with ff.capture() as graph:
        seeded, fresh = ops.dropout(ops.elu(x), 0.5, seed), ops.dropout(x)
    masks = set()
    for value in (5, 6):
        seed.set(value)
        graph.replay()
        np.testing.assert_array_equal(seeded.numpy(), ops.dropout(ops.elu(x), 0.5, value).numpy())
        masks.add(fresh.numpy().tobytes())
    assert len(masks) == 2


@in_depth
def test_detach_shares_memory(device):
    tensor = torch.ones(3, requires_grad=True)
    cut = ops.detach(tensor)
    assert (cut.requires_grad, cut.data_ptr()) == (False, tensor.data_ptr())
    for array in (normal(3), ff.zeros(3)):
        assert ops.detach(array) is array


@in_depth
def test_through_pytorch(device):
    x, other = normal((3, 8)), normal((3, 8), seed=1)
    for name, options, reference in PLAIN.values():
        check_bridge(getattr(ops, name), None, reference, x, *options)
    for name in GATES:
        check_bridge(getattr(ops, name), None, gated_by(name), x, other)
    check_bridge(ops.silu_mul, None, gated_by("silu_mul"), x)
    for name, reference in ARITHMETIC.items():
        check_bridge(getattr(ops, name), None, reference, x, other[0])
    check_bridge(ops.sum, None, torch_sum, x)
    check_bridge(ops.sum, None, torch_sum, x, 1, keepdims=True)


@in_depth
def test_bad_arguments_are_named(device):
    x, out = normal((3, 8)), np.zeros((3, 8), np.float32)
    whole = x.view(np.int32)
    for error, message, call in [
        (TypeError, "relu: 'x' .*not i32", lambda: ops.relu(ff.asarray(whole))),
        (TypeError, "mish: 'x' must be an array", lambda: ops.mish(None, out=out)),
        (TypeError, "elu: 'alpha'", lambda: ops.elu(x, "1", out=out)),
        (ValueError, "gelu: 'approximate'", lambda: ops.gelu(x, "erf", out=out)),
        (ValueError, r"silu: 'out' .*\(2, 8\)", lambda: ops.silu(x[1:], out=out)),
        (ValueError, "silu_backward: 'dy'", lambda: ops.silu_backward(x[0], x, out=out)),
        (ValueError, "swiglu: 'up'", lambda: ops.swiglu(x, x[0], out=out)),
        (TypeError, "swiglu: 'up' must be an array", lambda: ops.swiglu(x, None)),
        (TypeError, "swiglu: .*'up'", lambda: ops.swiglu(x, "x")),
        (TypeError, "relu_mul: 'b' .*f16", lambda: ops.relu_mul(x, x.astype(np.float16), out=out)),
        (ValueError, "silu_mul: .*'a' must be even", lambda: ops.silu_mul(x[:, 1:])),
        (ValueError, "silu_mul: 'intermediate_size'", lambda: ops.silu_mul(x, intermediate_size=3)),
        (ValueError, r"silu_mul_backward: 'dy' .*\(3, 4\)", lambda: ops.silu_mul_backward(x, x)),
        (ValueError, "dropout_backward: .* 'seed'", lambda: ops.dropout_backward(x, x, out=out)),
        (ValueError, "dropout: 'p'", lambda: ops.dropout(x, np.nan, out=out)),
        (ValueError, "dropout: 'seed'", lambda: ops.dropout(x, 0.5, -1, out=out)),
        (ValueError, "add_backward: 'a' and 'b'", lambda: ops.add_backward(x, x, x.T)),
        (ValueError, "add_backward: 'dy'", lambda: ops.add_backward(x[0], x, x)),
        (TypeError, "add_backward: 'a' or 'b'", lambda: ops.add_backward(x, whole, 1.0)),
        (TypeError, "multiply_backward: 'b'", lambda: ops.multiply_backward(x, x, None)),
        (ValueError, r"sum_backward: 'dy' .*\(8,\)", lambda: ops.sum_backward(x, x, 0, out=out)),
        (TypeError, "detach: 'x'", lambda: ops.detach(1.0)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not out.any()
