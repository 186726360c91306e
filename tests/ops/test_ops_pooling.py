"""Pooling and upsampling, with their gradients, against PyTorch in f64."""

import numpy as np
import pytest
from ops_support import BF16, FLOATS, assert_close, exact, in_depth, lacks, normal

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.pooling import windows

torch = pytest.importorskip("torch")
from gradient_support import check_backward, check_bridge  # noqa: E402

F = torch.nn.functional


def average(x, *options):
    return F.avg_pool2d(x, *options, count_include_pad=False)


def interpolate(x, scale, mode):
    return F.interpolate(x, scale_factor=scale, mode=mode)


AVERAGE = ops.avg_pool_2d, ops.avg_pool_2d_backward, average
MAXIMUM = ops.max_pool_2d, ops.max_pool_2d_backward, F.max_pool2d
ADAPTIVE = (
    ops.adaptive_avg_pool_2d,
    ops.adaptive_avg_pool_2d_backward,
    lambda x, *size: F.adaptive_avg_pool2d(x, size),
)
UPSAMPLE = ops.upsample_2d, ops.upsample_2d_backward, interpolate
ONE_OF_EACH = [(AVERAGE, (3, 2, 1)), (MAXIMUM, (3, 2, 1)), (ADAPTIVE, (5, 3)), (UPSAMPLE, (2, "bilinear"))]
each_op = pytest.mark.parametrize(("trio", "options"), ONE_OF_EACH, ids=["avg", "max", "adaptive", "up"])


@each_op
def test_odd_sizes_and_one_pixel(device, trio, options):
    for shape in (2, 3, 19, 13), (3, 5, 7, 9):
        check_backward(*trio, normal(shape), *options)
    if device.backend == "interpreter":
        check_backward(*trio, normal((1, 1, 1, 1)), *options)


@each_op
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@in_depth
def test_other_types_on_large_strided_values(device, dtype, trio, options):
    if not lacks(device, dtype):
        check_backward(*trio, (normal((2, 3, 9, 14)) * 15000).astype(dtype)[:, :, ::-1, ::2], *options)


@pytest.mark.parametrize("trio", [AVERAGE, MAXIMUM], ids=["avg", "max"])
@pytest.mark.parametrize(
    "options", [(2,), (1, 3), (2, 1, 1), ((2, 5), (3, 2), (0, 2)), (9, 9, 4), (10, 1), (2, 50)]
)
@in_depth
def test_windows_that_overlap_and_leave_gaps(device, trio, options):
    check_backward(*trio, normal((2, 2, 13, 11)), *options)


@pytest.fixture
def _patches(monkeypatch):
    monkeypatch.setattr(windows, "takes_patches", lambda _: True)


@pytest.mark.parametrize(
    ("trio", "width", "dtype", "options"),
    [
        (MAXIMUM, 8, np.float32, (3, 2, 1)),
        (AVERAGE, 7, np.float32, (3, 2, 1)),
        (AVERAGE, 12, BF16, ((1, 3),)),
        (UPSAMPLE, 4, np.float32, (2, "bilinear")),
    ],
)
@pytest.mark.usefixtures("_patches")
@in_depth
def test_patches_as_a_gpu_takes_them(device, trio, width, dtype, options):
    check_backward(*trio, normal((2, 2, 11, width), dtype), *options)


@in_depth
def test_bins_of_every_kind(device):
    for size in (1, 1), (6, 5), (7, 23), (2, 2):
        check_backward(*ADAPTIVE, normal((2, 3, 12, 10)), *size)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@in_depth
def test_each_scale(device, mode):
    for scale in 1, (4, 3), (9, 2):
        check_backward(*UPSAMPLE, normal((1, 2, 5, 3)), scale, mode)


@pytest.mark.usefixtures("_patches")
def test_channels_last(device):
    x = normal((2, 7, 9, 12))
    expected = F.max_pool2d(torch.from_numpy(x).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    np.testing.assert_array_equal(ops.max_pool2d_nhwc(x, 2, 2), expected.numpy(), strict=True)


@pytest.mark.usefixtures("_patches")
@in_depth
def test_averages_and_views_with_channels_last(device):
    x = normal((2, 7, 9, 6), np.float16)
    expected = average(torch.from_numpy(exact(x)).permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)
    assert_close(ops.avg_pool2d_nhwc(x, 3, 2, 1), expected.numpy(), np.float16, 1.0)
    view, planes = ff.asarray(x).transpose(0, 3, 1, 2), x.transpose(0, 3, 1, 2)
    values, indices = (each.numpy() for each in ops.max_pool_2d(view, 2, return_indices=True))
    np.testing.assert_array_equal(values, F.max_pool2d(torch.from_numpy(exact(planes)), 2).numpy())
    np.testing.assert_array_equal(planes.ravel()[indices], values)


def test_ties_go_to_the_first_cell_and_padding_never_wins(device):
    x = np.random.default_rng(0).integers(-4, -1, (2, 3, 19, 13)).astype(np.float32)
    if device.backend != "webgpu":
        x[0, 0], x[1, 1, ::3, ::2] = -np.inf, np.nan
    values, places = F.max_pool2d(torch.from_numpy(x), 3, 2, 1, return_indices=True)
    found, indices = ops.max_pool_2d(x, 3, 2, 1, return_indices=True)
    np.testing.assert_array_equal(found, values.numpy())
    expected = places.numpy() + np.arange(6).reshape(2, 3, 1, 1) * 19 * 13
    np.testing.assert_array_equal(indices, expected.astype(np.int32), strict=True)
    dy = np.round(normal(found.shape) * 8)
    dx = np.bincount(expected.ravel(), dy.ravel(), x.size).reshape(x.shape)
    np.testing.assert_array_equal(ops.max_pool_2d_backward(dy, x, 3, 2, 1), dx)
    np.testing.assert_array_equal(ops.max_pool_2d_backward(dy, np.ones_like(x), 3, 2, 1, indices=indices), dx)


@in_depth
def test_an_infinity_reaches_only_its_own_windows(device):
    x = normal((1, 1, 8, 7))
    x[0, 0, 0, 0] = x[0, 0, -1, -1] = np.inf
    assert_close(ops.avg_pool_2d(x, 3, 2, 1), average(torch.from_numpy(exact(x)), 3, 2, 1).numpy(), scale=1.0)
    np.testing.assert_array_equal(ops.upsample_2d(x, 2), x.repeat(2, 2).repeat(2, 3))


@in_depth
def test_an_output_that_is_the_input_and_an_empty_batch(device):
    x = normal((2, 2, 13, 11))
    array = ff.asarray(x)
    assert ops.max_pool_2d(array, 3, 1, 1, out=array) is array
    np.testing.assert_array_equal(array.numpy(), F.max_pool2d(torch.from_numpy(x), 3, 1, 1).numpy())
    for trio, options in (*ONE_OF_EACH, (ADAPTIVE, (1, 1))):
        check_backward(*trio, x[:0], *options)


@each_op
def test_autograd(trio, options):
    with ff.device("interpreter"):
        check_bridge(*trio, normal((2, 3, 19, 13)), *options)


X = normal((1, 2, 4, 6))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.max_pool_2d(X[0], 2), ValueError, "'x' must have 4 axes"),
        (lambda: ops.max_pool_2d(X.astype(np.int32), 2), TypeError, "'x' must hold"),
        (lambda: ops.max_pool_2d(X[:, :, :0], 2, 2, 1), ValueError, "'x' must have rows and columns"),
        (lambda: ops.max_pool2d_nhwc(X, 3), ValueError, "'kernel_size' is 3, but 'x' has 2"),
        (lambda: ops.avg_pool_2d(X, 3, 1, 2), ValueError, "'padding' must be at most half"),
        (lambda: ops.avg_pool_2d(X, 2, 0), ValueError, "'stride' must be from 1"),
        (lambda: ops.avg_pool_2d(X, (2, 2, 2)), ValueError, "'kernel_size' must be one value or a pair"),
        (lambda: ops.avg_pool_2d_backward(X, X, 2), ValueError, "'dy' must have shape"),
        (lambda: ops.max_pool_2d_backward(X, X, 1, indices=X), TypeError, "'indices' must hold i32"),
        (lambda: ops.adaptive_avg_pool_2d(X, 0, 1), ValueError, "'out_h' must be from 1"),
        (lambda: ops.upsample_2d(X, 1.5), TypeError, "'scale_factor' must be an integer"),
        (lambda: ops.upsample_2d(X, 2, "cubic"), ValueError, "'mode' must be"),
    ],
)
def test_bad_arguments(call, error, message):
    with ff.device("interpreter"), pytest.raises(error, match=message):
        call()
