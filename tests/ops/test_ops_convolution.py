"""Convolution, against PyTorch in f64. Inputs are small whole numbers, so sums are exact in any order."""

import numpy as np
import pytest
from ops_support import BF16, each_float, exact, in_depth, lacks, normal

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.convolution import implicit_gemm, launches

torch = pytest.importorskip("torch")


def whole(shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def reference(x, w, bias=None, stride=1, sides=((0, 0), (0, 0)), dilation=1, groups=1):
    padded = np.pad(exact(x), ((0, 0), (0, 0), *sides))
    tensors = (a if a is None else torch.from_numpy(exact(a)) for a in (padded, w, bias))
    return torch.nn.functional.conv2d(*tensors, stride, 0, dilation, groups).numpy().astype(x.dtype)


def last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1))


def check(shape, kernel, dtype=np.float32, padding=0, sides=None, biased=True, layouts="both", **options):
    x, w, bias = whole(shape, dtype), whole(kernel, dtype), whole(kernel[:1], dtype) if biased else None
    expected = reference(x, w, bias, sides=sides or ((padding, padding),) * 2, **options)
    if layouts != "first":
        found = ops.conv2d_nhwc(last(x), w.transpose(2, 3, 1, 0), bias, padding=padding, **options)
        assert found.dtype == dtype
        np.testing.assert_array_equal(exact(found), exact(last(expected)), strict=True)
    if layouts != "last":
        found = ops.conv2d(x, w, bias, padding=padding, **options)
        np.testing.assert_array_equal(exact(found), exact(expected), strict=True)


@each_float
@in_depth
def test_each_type(device, dtype):
    if not lacks(device, dtype):
        check((2, 24, 7, 9), (40, 24, 2, 1), dtype, padding=1, layouts="last")


@in_depth
def test_strides_padding_and_dilation(device):
    shape, kernel = (3, 2, 9, 11), (5, 2, 3, 2)
    check(shape, kernel)
    check(shape, kernel, stride=2, padding=3, dilation=2)
    check(shape, kernel, stride=(1, 3), dilation=(3, 1), padding=(2, 0), sides=((2, 2), (0, 0)))
    check(shape, kernel, padding=((0, 2), (1, 0)), sides=((0, 2), (1, 0)))
    check(shape, kernel, padding="valid", sides=((0, 0), (0, 0)), stride=50)
    check(shape, kernel, padding="same", sides=((1, 1), (0, 1)))
    check(shape, kernel, padding="same", sides=((2, 2), (1, 1)), stride=2, dilation=2)
    check(shape, (5, 2, 1, 1), padding="same", sides=((0, 0), (0, 0)), stride=4)
    check((3, 2, 4, 5), (5, 2, 4, 5))


def test_groups_of_many_channels_and_of_one(device):
    check((2, 38, 5, 7), (10, 19, 2, 2), groups=2, padding=1, stride=(1, 2), dilation=(2, 1), layouts="last")
    check((2, 7, 5, 5), (21, 1, 3, 3), groups=7, stride=2, layouts="first")


@in_depth
def test_one_element_and_no_bias(device):
    check((1, 1, 1, 1), (1, 1, 1, 1), biased=False, layouts="last")


@in_depth
def test_an_infinity_reaches_only_its_own_windows_and_group(device):
    x, w = whole((1, 6, 9, 11)), abs(whole((10, 3, 3, 2))) + 1
    x[0, 0, 5, 4] = np.inf
    bias = whole((10,))
    np.testing.assert_array_equal(ops.conv2d(x, w, bias, groups=2), reference(x, w, bias, groups=2))


@in_depth
def test_fractions_are_summed_in_f32(device):
    x, w, bias = normal((2, 24, 7, 9)), normal((40, 24, 2, 1)), normal(40)
    found = ops.conv2d_nhwc(last(x), w.transpose(2, 3, 1, 0), bias)
    np.testing.assert_allclose(found, last(reference(x, w, bias)), atol=1e-4)


@in_depth
def test_views_an_output_that_is_an_input_and_an_empty_batch(device):
    x, w = whole((2, 5, 6, 14)), whole((5, 5, 3, 3))
    view = ff.asarray(x)[:, :, ::-1, ::2]
    assert ops.conv2d(view, w, padding=1, out=view) is view
    np.testing.assert_array_equal(view.numpy(), reference(x[:, :, ::-1, ::2], w, sides=((1, 1), (1, 1))))
    assert ops.conv2d(x[:0], w).shape == (0, 5, 4, 12)


@in_depth
def test_boxes_plain_and_folded(device, monkeypatch):
    monkeypatch.setattr(launches, "copies_boxes", lambda *_: True)
    monkeypatch.setattr(launches, "convolve", None)
    check((3, 20, 5, 7), (12, 20, 2, 2), padding=1, dilation=(2, 1), layouts="last")
    check((2, 64, 4, 9), (6, 32, 2, 2), padding=1, dilation=(1, 2), stride=(2, 3), groups=2, layouts="last")


@in_depth
def test_the_exported_kernel_launches_as_it_says(device):
    x, w, bias = whole((3, 8, 5, 7)), whole((12, 8, 1, 2)), whole((12,))
    arrays = last(x)[:, :, :, None], w.transpose(2, 3, 1, 0).reshape(2, 8, 1, 12), bias[None]
    out = np.zeros((3, 5, 7, 1, 12), np.float32)
    implicit_gemm.conv2d_f32(*arrays, out, 2, 1, 1, 0, 1, 1, 1, blocks=(1, 1, 1))
    np.testing.assert_array_equal(out[:, :, :, 0], last(reference(x, w, bias, sides=((0, 0), (1, 0)))))


@pytest.mark.parametrize(
    ("shape", "kernel", "dtype", "options"),
    [
        ((9, 72, 55, 53), (128, 72, 3, 3), BF16, {"padding": 1, "layouts": "last"}),
        ((4, 96, 29, 31), (72, 32, 3, 3), BF16, {"groups": 3, "dilation": 2, "layouts": "first"}),
        (
            (8, 128, 28, 28),
            (272, 64, 3, 3),
            BF16,
            {"stride": 2, "padding": 1, "groups": 2, "layouts": "last"},
        ),
        ((8, 64, 27, 27), (48, 64, 3, 3), BF16, {"stride": 2, "layouts": "last"}),
        ((4, 3, 99, 99), (64, 3, 7, 7), BF16, {"stride": 2, "padding": 3, "layouts": "first"}),
        ((9, 40, 55, 53), (100, 40, 3, 3), np.float32, {"padding": 1, "layouts": "first"}),
    ],
)
def test_large_tiles_on_a_gpu(device, dtype, shape, kernel, options):
    if device.kind != "gpu":
        pytest.skip("needs a GPU, for which these tiles are chosen")
    check(shape, kernel, dtype, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": whole((4, 5, 5))}, ValueError, "'x' must have 4 axes"),
        ({"x": whole((1, 4, 5, 5), np.int32)}, TypeError, "'x' must hold"),
        ({"x": whole((1, 3, 5, 5))}, ValueError, "'x' must have 4 channels"),
        ({"x": whole((1, 4, 2, 5))}, ValueError, "reaches over 3 pixels, but 'x' has 2"),
        ({"weight": whole((6, 4, 0, 3))}, ValueError, "only the batch may be empty, but 'weight'"),
        ({"weight": whole((6, 4, 3, 3), np.float16)}, TypeError, "'weight' must hold f32"),
        ({"weight": whole((6, 1, 3, 3)), "groups": 4}, ValueError, "must divide the 6 filters"),
        ({"bias": whole((4,))}, ValueError, "'bias' must have shape"),
        ({"groups": 0}, ValueError, "'groups' must be at least 1"),
        ({"stride": 0}, ValueError, "'stride' must be from 1"),
        ({"stride": 1.5}, TypeError, "'stride' must be an integer"),
        ({"dilation": (1, 1, 1)}, ValueError, "'dilation' must be one value or a pair"),
        ({"padding": -1}, ValueError, "'padding' must be from 0"),
        ({"padding": "full"}, ValueError, "'padding' must be 'same', 'valid'"),
    ],
)
def test_bad_arguments(change, error, message):
    with ff.device("interpreter"), pytest.raises(error, match=message):
        ops.conv2d(**{"x": whole((1, 4, 5, 5)), "weight": whole((6, 4, 3, 3))} | change)
