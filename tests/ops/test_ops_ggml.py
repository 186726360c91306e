import numpy as np
import pytest
import torch
from ops_support import BF16, assert_close, exact, normal

import fourfold as ff
from fourfold import ops

BLOCK_BYTES = {"Q4_0": 18, "Q4_1": 20, "Q8_0": 34}
each_format = pytest.mark.parametrize("format", BLOCK_BYTES)


def gguf_package():
    return pytest.importorskip("gguf", reason="needs the gguf package, which the dev extra installs")


def gguf_quantize(x, format):
    gguf = gguf_package()
    with np.errstate(over="ignore"):
        return gguf.quantize(x.astype(np.float32), gguf.GGMLQuantizationType[format])


def decoded(data, format):
    """As `gguf_dequantize`, for machines without that package."""
    blocks = data.reshape(len(data), -1, BLOCK_BYTES[format])
    halves = blocks[..., :4].copy().view(np.float16).astype(np.float32)
    nibbles = np.concatenate([blocks[..., -16:] % 16, blocks[..., -16:] // 16], -1).astype(np.float32)
    codes = {"Q4_0": nibbles - 8, "Q4_1": nibbles, "Q8_0": blocks[..., 2:].view(np.int8)}[format]
    return (halves[..., :1] * codes + (halves[..., 1:] if format == "Q4_1" else 0)).reshape(len(data), -1)


def is_thorough(device):
    """A CPU's drivers take seconds over each variant of a kernel, so they get fewer."""
    return device.kind == "gpu" or device.backend == "interpreter"


def gguf_dequantize(data, format):
    gguf = gguf_package()
    return gguf.dequantize(data, gguf.GGMLQuantizationType[format])


def hard_blocks(format):
    """Blocks of every size, whose values lie within a few ulps of where the code changes."""
    random, count = np.random.default_rng(0), 1500
    steps = {"Q4_0": 8, "Q4_1": 7.5, "Q8_0": 127}[format]
    peaks = random.standard_normal((count, 1)) * 2.0 ** random.integers(-40, 24, (count, 1))
    edges = random.integers(-int(steps), int(steps), (count, 32)) + steps % 1 + 0.5 * (format != "Q4_1")
    edges -= 0.5 * (format == "Q4_1")
    edges[:, 5], edges[:, 20] = steps, -steps
    near = (edges * peaks).astype(np.float32)
    near += np.spacing(near) * random.integers(-1, 2, near.shape) * (near != 0)
    flat = np.repeat([[0.0], [-0.0], [1.0], [-3.3], [1e-30], [1e38], [65520 * 8]], 32, 1)
    return np.concatenate([near, flat, np.eye(32), -np.eye(32), normal((count, 32))]).astype(np.float32)


def random_weights(rows, cols, format):
    """Any codes, under scales of both signs."""
    random, header = np.random.default_rng(cols), 4 if format == "Q4_1" else 2
    data = random.integers(256, size=(rows, cols // 32, BLOCK_BYTES[format]), dtype=np.uint8)
    data[..., :header] = normal((rows, cols // 32, header // 2), np.float16, 1).view(np.uint8)
    return data.reshape(rows, cols // 32 * BLOCK_BYTES[format])


def check_product(found, x, weights):
    x, weights = exact(x), exact(weights)
    assert_close(found, x @ weights.T, found.dtype, scale=np.sqrt(x**2 @ weights.T**2).max())


@each_format
def test_quantize_matches_gguf_bit_for_bit(device, format):
    x = hard_blocks(format)
    np.testing.assert_array_equal(ops.quantize(x, format), gguf_quantize(x, format), strict=True)


@each_format
def test_dequantize_matches_gguf_for_every_kind_of_scale(device, format):
    data = np.random.default_rng(0).integers(256, size=(2000, BLOCK_BYTES[format]), dtype=np.uint8)
    halves = data[:, : 4 if format == "Q4_1" else 2].view(np.float16)
    halves[~np.isfinite(halves)] = 0
    np.testing.assert_array_equal(ops.dequantize(data, format), decoded(data, format), strict=True)
    np.testing.assert_array_equal(decoded(data, format), gguf_dequantize(data, format), strict=True)


@each_format
def test_a_block_that_is_not_finite_stays_so_and_a_tiny_one_is_zero(device, format):
    x = normal((4, 32))
    x[0, 7], x[1, 9], x[2] = np.nan, -np.inf, x[2] * 1e-39
    data = ops.quantize(x, format)
    with np.errstate(invalid="ignore"):
        values = gguf_dequantize(data, format)
    assert not np.isfinite(values[:2]).any()
    assert not values[2].any()
    np.testing.assert_array_equal(data[3], gguf_quantize(x[3], format))


@pytest.mark.drivers_only
@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BF16], ids=str)
def test_narrow_floats_with_leading_axes(device, dtype):
    x = normal((2, 3, 96), dtype)
    data = ops.quantize(x, "q4_0")
    np.testing.assert_array_equal(data, gguf_quantize(x, "Q4_0"), strict=True)
    expected = gguf_dequantize(data, "Q4_0").astype(dtype)
    np.testing.assert_array_equal(ops.dequantize(data, "Q4_0", dtype), expected, strict=True)


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 64)], ids=str)
def test_converting_nothing(device, shape):
    data = ops.quantize(np.zeros(shape, np.float32), "Q8_0")
    assert data.shape == (*shape[:-1], shape[-1] // 32 * 34)
    assert ops.dequantize(data, "Q8_0").shape == shape


@pytest.mark.drivers_only
def test_strided_views_and_an_out_at_an_odd_address(device):
    x, around = normal((64, 3)), ff.zeros(3 * 36 + 2, ff.u8)
    out = around[1:-1].reshape(3, 36)
    assert ops.quantize(ff.asarray(x).T, "Q4_0", out=out) is out
    expected = gguf_quantize(x.T, "Q4_0")
    np.testing.assert_array_equal(around.numpy(), np.pad(expected.ravel(), 1))
    values = gguf_dequantize(expected, "Q4_0")
    np.testing.assert_array_equal(ops.dequantize(out[::2], "Q4_0").numpy(), values[::2])
    if is_thorough(device):
        check_product(ops.quantized_matmul(ff.asarray(x).T, out, "Q4_0").numpy(), x.T, values)


def test_tensors_and_gguf_constants(device):
    x, gguf = normal((2, 64)), gguf_package()
    data = ops.quantize(torch.from_numpy(x), gguf.GGMLQuantizationType.Q4_1)
    assert torch.equal(data, torch.from_numpy(gguf_quantize(x, "Q4_1")))


@pytest.mark.drivers_only
@each_format
@pytest.mark.parametrize("batch", [3, 70])
def test_product(device, format, batch):
    # Rows of an odd number of blocks are read as bytes.
    sizes = [(1, 32), (37, 96), (13, 1088) if batch < 9 else (13, 64)]
    if device.kind == "gpu":
        sizes = [(1, 32), (37, 96), (5003, 4160)]
    elif not is_thorough(device):
        sizes = [(37, 96) if format == "Q4_0" else (37, 64)]
    for rows, cols in sizes:
        x, weights = normal((batch, cols)), random_weights(rows, cols, format)
        check_product(ops.quantized_matmul(x, weights, format), x, decoded(weights, format))


@pytest.mark.drivers_only
@pytest.mark.parametrize(
    ("dtype", "leading"), [(BF16, ()), (BF16, (3, 23)), (np.dtype(np.float16), (9,))], ids=str
)
def test_product_of_narrow_floats(device, dtype, leading):
    for rows, cols in [(72, 192), (9, 96)][: 1 + (device.kind == "gpu")]:
        x, weights = normal((*leading, cols), dtype), random_weights(rows, cols, "Q4_0")
        found, values = ops.quantized_matmul(x, weights, "Q4_0"), decoded(weights, "Q4_0")
        assert (found.shape, found.dtype) == ((*leading, rows), dtype)
        check_product(found, x, values.astype(dtype) if leading else values)


def test_a_vector_keeps_its_accuracy_at_any_size_and_spoils_only_its_own_result(device):
    x, weights = normal((7, 64)), random_weights(13, 64, "Q4_0")
    x[:4] *= np.float32([[1e-30], [1e33], [0], [1]])
    x[3, :4], x[4, 40], x[5, 3] = np.nextafter(np.float32([8, -8, 8, -8]), 0), np.nan, np.inf
    found = ops.quantized_matmul(x, weights, "Q4_0")
    assert not np.isfinite(found[4:6]).any()
    for item in (0, 1, 2, 3, 6):
        check_product(found[item], x[item], decoded(weights, "Q4_0"))


@pytest.mark.parametrize("size", [(0, 3, 32), (2, 0, 32), (2, 3, 0), (20, 3, 0)], ids=str)
def test_product_of_nothing(device, size):
    batch, rows, cols = size
    found = ops.quantized_matmul(normal((batch, cols)), random_weights(rows, cols, "Q4_0"), "Q4_0")
    np.testing.assert_array_equal(found, np.zeros((batch, rows), np.float32), strict=True)


def test_bad_arguments_are_named(device):
    x, data = normal((2, 64)), random_weights(3, 64, "Q4_0")
    for error, message, call in [
        (ValueError, "'format' .*Q8_0, not 'Q6_K'", lambda: ops.quantize(x, "Q6_K")),
        (TypeError, "'format' .*not int", lambda: ops.dequantize(data, 2)),
        (ValueError, "quantize: .*'x' .*32, not 33", lambda: ops.quantize(x[:, :33], "Q4_0")),
        (TypeError, "quantize: 'x' .*not u8", lambda: ops.quantize(data, "Q4_0")),
        (ValueError, "'out'", lambda: ops.quantize(x, "Q4_0", out=data)),
        (ValueError, "'data' .*Q4_1 .*20 bytes, not 36", lambda: ops.dequantize(data, "Q4_1")),
        (TypeError, "'data' .*u8, not f32", lambda: ops.dequantize(x, "Q4_0")),
        (TypeError, "'dtype'", lambda: ops.dequantize(data, "Q4_0", ff.i32)),
        (ValueError, "'x' has 32 .*'weights' has 64", lambda: ops.quantized_matmul(x[:, :32], data, "Q4_0")),
        (ValueError, "'weights' .*two axes", lambda: ops.quantized_matmul(x, data[0], "Q4_0")),
    ]:
        with pytest.raises(error, match=message):
            call()
