"""`kernel.backward` on every device, against PyTorch's autograd in f64."""

from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest
import torch

import fourfold as ff
from fourfold import Array, f32, i32

T = TypeVar("T")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def double(array):
    return torch.tensor(np.asarray(array, np.float64))


def check(kernel, reference, inputs, shape, *others, **launch):
    """For a kernel that takes `inputs`, then `out`, then `others`. The gradients start at one."""
    tensors = [double(value).requires_grad_() for value in inputs.values()]
    dout, out = normal(*shape, seed=9), np.zeros(shape, np.float32)
    expected = torch.autograd.grad(reference(*tensors), tensors, double(dout))
    grads = {name: np.ones_like(value) for name, value in inputs.items()}
    kernel.backward(*inputs.values(), out, *others, grads={**grads, "out": dout}, **launch)
    for name, wanted in zip(inputs, expected, strict=True):
        np.testing.assert_allclose(grads[name], 1 + wanted.numpy(), rtol=1e-4, atol=1e-4, err_msg=name)
    assert (dout == normal(*shape, seed=9)).all() and not out.any()


@ff.func
def leaky(x: f32, slope: f32) -> f32:
    if x < 0.0:
        return slope * x
    return x / (1.0 + ff.exp(-x))


@ff.kernel
def branching(x: Array[f32], w: Array[f32], out: Array[f32]):
    i = ff.global_id()
    v = leaky(x[i], w[0])
    out[i] = v * v
    if v > 1.0:
        return
    v = ff.sqrt(v) if v > 0.0 else v * w[i]
    out[i] = v + x[i]


def test_branches_calls_returns_and_overwritten_stores(device):
    def reference(x, w):
        v = torch.where(x < 0, w[0] * x, x * x.sigmoid())
        return torch.where(v > 1, v * v, torch.where(v > 0, v.abs().sqrt(), v * w) + x)

    check(branching, reference, {"x": normal(301), "w": normal(301, seed=1)}, (301,), threads=301)


@ff.kernel
def recurrence(x: Array[f32], w: Array[f32], out: Array[f32], lengths: Array[i32]):
    i = ff.global_id()
    h, g = x[i], 0.5
    for k in range(lengths[i]):
        if k % 3 == 1:
            continue
        h, g = ff.sin(g + h * w[k]), h
        if k == 2 * i:
            break
    while g < 20.0:
        g = g * g + 1.5
    out[i] = h + ff.log(g)


def test_loops_of_run_time_length(device):
    lengths = np.array([5, 0, 1, 2, 3, 40, 9, 8, 33, 16, 17, 40], np.int32)

    def reference(x, w):
        results = []
        for i, length in enumerate(lengths):
            h, g = x[i], double(0.5)
            for k in range(length):
                if k % 3 != 1:
                    h, g = (g + h * w[k]).sin(), h
                    if k == 2 * i:
                        break
            while g < 20:
                g = g * g + 1.5
            results.append(h + g.log())
        return torch.stack(results)

    check(recurrence, reference, {"x": normal(12), "w": normal(40)}, (12,), lengths, threads=12)


@ff.kernel
def compound(rate: Array[ff.f64], out: Array[ff.f64], periods: i32):
    total = 1.0
    for _ in range(periods):
        total *= 1.0 + rate[0]
    out[0] = total


def test_a_long_loop_needs_no_tape():
    rate, periods = np.array([1e-6]), 1_000_000
    gradient = np.zeros(1)
    with ff.device("opencl"):
        compound.backward(rate, np.zeros(1), periods, grads={"rate": gradient, "out": np.ones(1)}, threads=1)
    assert gradient[0] == pytest.approx(periods * (1 + 1e-6) ** (periods - 1), rel=1e-8)


@ff.kernel
def embed(table: Array[f32], w: Array[f32], out: Array[f32], rows: Array[i32]):
    i, j = ff.global_id(0), ff.global_id(1)
    acc = 0.0
    for k in range(w.shape[0]):
        acc += table[rows[i], k] * w[k, j]
    ff.atomic_add(out, (i // 2, j), ff.tanh(acc))


def test_gathers_and_scatters(device):
    rows = np.array([3, 3, 0, 4, 3, 0], np.int32)

    def reference(table, w):
        return (table[rows.tolist()] @ w).tanh().reshape(3, 2, 5).sum(1)

    check(embed, reference, {"table": normal(5, 7), "w": normal(7, 5)}, (3, 5), rows, threads=(6, 5))


@ff.kernel(block=32)
def softmax(x: Array[f32], out: Array[f32]):
    row, top, total = ff.block_id(), -1e30, 0.0
    for col in range(ff.thread_id(), x.shape[1], 32):
        top = max(top, x[row, col])
    top = ff.block_max(top)
    for col in range(ff.thread_id(), x.shape[1], 32):
        out[row, col] = ff.exp(x[row, col] - top)
        total += out[row, col]
    total = ff.block_sum(total)
    for col in range(ff.thread_id(), x.shape[1], 32):
        out[row, col] /= total


def test_softmax_that_reads_its_output_back(device):
    x, dout, dx, out = normal(3, 70), normal(3, 70, seed=1), np.zeros((3, 70), "f"), np.zeros((3, 70), "f")
    tensor = double(x).requires_grad_()
    (expected,) = torch.autograd.grad(tensor.softmax(1), tensor, double(dout))
    softmax.backward(x, out, grads={"x": dx, "out": dout}, blocks=3)
    np.testing.assert_allclose(dx, expected, atol=1e-6)
    assert not dout.any() and not out.any()


@ff.kernel(block=32)
def layer_norm(x: Array[f32], w: Array[f32], b: Array[f32], out: Array[f32]):
    row, n = ff.block_id(), x.shape[1]
    total, squares = 0.0, 0.0
    for col in range(ff.thread_id(), n, 32):
        total += x[row, col]
    mean = ff.block_sum(total) / n
    for col in range(ff.thread_id(), n, 32):
        squares += (x[row, col] - mean) ** 2
    scale = ff.rsqrt(ff.block_sum(squares) / n + 1e-5)
    for col in range(ff.thread_id(), n, 32):
        out[row, col] = (x[row, col] - mean) * scale * w[col] + b[col]


def test_layer_norm(device):
    def reference(x, w, b):
        return torch.nn.functional.layer_norm(x, (75,), w, b)

    inputs = {"x": normal(4, 75), "w": normal(75), "b": normal(75, seed=1)}
    check(layer_norm, reference, inputs, (4, 75), blocks=4)


@ff.func
def compose(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


@ff.kernel(block=12)
def folds(x: Array[f32], out: Array[f32]):
    row, t = ff.block_id(), ff.thread_id()
    v = x[row, t]
    scale, shift = ff.block_reduce((ff.cos(v), v), compose)
    out[row, t] = (
        ff.block_scan(v) * ff.block_broadcast(v, 5) + scale + shift * ff.block_min(ff.round(v) + 0.1 * v)
    )


def test_scans_folds_and_broadcasts(device):
    def reference(x):
        shift = 0
        for t in range(12):
            shift = shift * x[:, t].cos() + x[:, t]
        least = (x.round() + 0.1 * x).amin(1)
        return x.cumsum(1) * x[:, 5:6] + (x.cos().prod(1) + shift * least)[:, None]

    x = normal(2, 12)
    x[1, [2, 7]] = -5
    check(folds, reference, {"x": x}, (2, 12), blocks=2)


@ff.kernel(block=32)
def lanes(x: Array[f32], out: Array[f32], size: Array[i32]):
    t = ff.thread_id()
    out[t] = ff.subgroup_sum(x[t] * x[t]) * ff.subgroup_shuffle(x[t], t // 2) + ff.subgroup_max(x[t])
    if t == 0:
        size[0] = ff.subgroup_size()


def test_subgroups(device):
    size = np.zeros(1, np.int32)
    lanes(normal(32), np.zeros(32, np.float32), size, blocks=1)
    width, t = int(size[0]), torch.arange(32)

    def reference(x):
        groups = x.reshape(-1, width)
        read = x[t // width * width + t // 2 % width]
        return (groups * groups).sum(1)[t // width] * read + groups.amax(1)[t // width]

    check(lanes, reference, {"x": normal(32)}, (32,), size, blocks=1)


@ff.kernel(block=16)
def tree(x: Array[f32], out: Array[f32]):
    row, t = ff.block_id(), ff.thread_id()
    sums, history = ff.shared(f32, 16), ff.local(f32, 40)
    for k in range(40):
        history[k] = ff.sin(x[row, t] * k)
    sums[t] = history[t] * history[39 - t]
    ff.barrier()
    step = 8
    while step > 0:
        if t < step:
            sums[t] += sums[t + step]
        ff.barrier()
        step //= 2
    out[row, t] = ff.sin(sums[0]) * x[row, t]


def test_shared_and_local_arrays(device):
    def reference(x):
        t = torch.arange(16)
        return ((x * t).sin() * (x * (39 - t)).sin()).sum(1, keepdim=True).sin() * x

    check(tree, reference, {"x": normal(2, 16) / 20}, (2, 16), blocks=2)


@ff.kernel(block=8)
def rotate_odd_passes(x: Array[f32], out: Array[f32], passes: i32):
    t, ring = ff.thread_id(), ff.shared(f32, 8)
    v = x[t]
    for k in range(passes):
        if k % 2 == 1:
            if t < 8 - k:
                v *= 2.0
            ring[t] = v
            ff.barrier()
            v += ring[(t + 1) % 8]
            ff.barrier()
    out[t] = v


def test_barriers_under_a_branch(device):
    def reference(v):
        for k in (1, 3):
            v = v * (1 + (torch.arange(8) < 8 - k))
            v = v + v.roll(-1)
        return v

    check(rotate_odd_passes, reference, {"x": normal(8)}, (8,), 5, blocks=1)


@ff.kernel
def scale_in_place(a: Array[T], b: Array[T], scale: f32 = 2.0):
    i = ff.global_id()
    a[i] = ff.sin(a[i]) * b[i // 64] * scale


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_in_place_narrow_floats_and_a_scalar(device, dtype):
    old, b, da = (normal(n, seed=seed).astype(dtype) for seed, n in enumerate((256, 4, 256)))
    tensors = [double(value).requires_grad_() for value in (old, b, [2.0])]
    new = tensors[0].sin() * tensors[1].repeat_interleave(64) * tensors[2]
    expected = torch.autograd.grad(new, tensors, double(da))
    grads = {"a": da, "b": np.zeros(4, dtype), "scale": np.zeros(1, np.float32)}
    scale_in_place.backward(np.zeros(256, dtype), b, grads=grads, before={"a": old}, threads=256)
    for found, wanted in zip(grads.values(), expected, strict=True):
        tolerance = max(1e-5, float(ml_dtypes.finfo(found.dtype).eps))
        np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=tolerance, atol=1e-5)


@ff.kernel
def directions(p: Array[ff.vec3], out: Array[ff.vec3]):
    i = ff.global_id()
    out[i] = ff.normalize(p[i]) * (1.0, 2.0, 3.0)[i % 3]


def test_vectors(device):
    def reference(p):
        return p / p.norm(dim=1, keepdim=True) * (1 + torch.arange(7) % 3)[:, None]

    check(directions, reference, {"p": normal(7, 3)}, (7, 3), threads=7)


@ff.kernel
def shifted_product(a: Array[f32], b: Array[f32], out: Array[f32]):
    i = ff.global_id()
    out[i] = a[i] * b[i + 1]


def test_one_array_and_one_gradient_for_two_arguments(device):
    host, dout = normal(100), normal(100, seed=1)
    x, dx = ff.asarray(host), ff.zeros(100)
    shifted_product.backward(x, x, ff.empty(100), grads={"a": dx, "b": dx, "out": dout}, threads=99)
    expected = np.r_[dout[:99] * host[1:], 0] + np.r_[0, dout[:99] * host[:99]]
    np.testing.assert_allclose(dx.numpy(), expected, atol=1e-6)
