import numpy as np
import pytest
import torch

import fourfold as ff
from fourfold import ops


def numpy_unpack(words, count):
    """Through bits, which shares nothing with the kernels' shifts."""
    bits = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little")
    return (bits.reshape(*words.shape[:-1], 8 * words.shape[-1], 4) @ [1, 2, 4, -8])[..., :count]


def random_words(shape, seed=0):
    return np.random.default_rng(seed).integers(2**32, size=shape, dtype=np.uint32)


def operands(batch, rows, cols):
    """The nibbles past `cols` are random too."""
    random, words = np.random.default_rng(cols), -(-cols // 8)
    scales = [random.standard_normal(count).astype(np.float32) for count in (rows, batch)]
    return [random_words((rows, words)), random_words((batch, words), 1), *scales]


def numpy_matmul(weights, activations, row_scales, batch_scales, cols):
    sums = numpy_unpack(activations, cols) @ numpy_unpack(weights, cols).T
    return sums.astype(np.float32) * row_scales * batch_scales[:, None]


def matmul(*args, **options):
    return ops.i4x8_batched_matmul_f32_scaled(*args, **options)


def test_the_lowest_nibble_comes_first(device):
    values = np.array([-8, -7, -1, 0, 1, 2, 6, 7], np.int32)
    words = ops.pack_i4x8(values)
    assert (words.dtype, words.tolist()) == (np.uint32, [0x76210F98])
    np.testing.assert_array_equal(ops.unpack_i4x8(words, 8), values, strict=True)


@pytest.mark.parametrize("shape", [(1,), (9,), (1027,), (3, 64), (2, 3, 13), (0,), (3, 0), (0, 9)], ids=str)
def test_packing_saturates_and_pads_each_row_with_zeros(device, shape):
    values = np.random.default_rng(0).integers(-12, 12, shape, np.int32)
    words = ops.pack_i4x8(values)
    assert words.shape == (*shape[:-1], -(-shape[-1] // 8))
    nibbles = numpy_unpack(words, None)
    np.testing.assert_array_equal(nibbles[..., : shape[-1]], values.clip(-8, 7))
    assert not nibbles[..., shape[-1] :].any()
    np.testing.assert_array_equal(ops.unpack_i4x8(words, shape[-1]), values.clip(-8, 7), strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_packing_the_extremes_of_each_type(device, dtype):
    values = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, -3], dtype)
    if dtype is np.int64 and "i64" not in device.limits.wide_types:
        with pytest.raises(ff.DeviceError, match="i64"):
            ops.pack_i4x8(values)
    else:
        assert ops.pack_i4x8(values).tolist() == [0xD78]


def test_packing_between_strided_views(device):
    words, around = random_words((5, 6)), ff.zeros((20, 10), ff.i32)
    values = ops.unpack_i4x8(ff.asarray(words)[:, ::2], 20, out=around.T[::2])
    np.testing.assert_array_equal(around.numpy().T[::2], numpy_unpack(words[:, ::2], 20))
    assert not around.numpy().T[1::2].any()
    out = ff.empty((2, 5), ff.u32).T
    assert ops.pack_i4x8(values[:, :16], out=out) is out
    np.testing.assert_array_equal(out.numpy(), words[:, :4:2])


@pytest.mark.parametrize(
    "size",
    [(1, 1, 1), (2, 3, 7), (3, 5, 8), (2, 9, 13), (1, 33, 4096), (3, 4, 4093), (2, 3, 5000), (300, 250, 9)],
    ids=str,
)
def test_matmul_is_exact_and_ignores_padding(device, size):
    arrays = operands(*size)
    np.testing.assert_array_equal(matmul(*arrays, *size), numpy_matmul(*arrays, size[2]), strict=True)


def test_large_batches_are_exact_too(device):
    on_gpu = [(8, 1, 1), (65, 130, 797), (257, 132, 1024), (130, 128 * 131, 64)]
    for size in on_gpu if device.kind == "gpu" else [(35, 37, 197)]:
        arrays = operands(*size)
        np.testing.assert_array_equal(matmul(*arrays, *size), numpy_matmul(*arrays, size[2]), strict=True)


@pytest.mark.drivers_only
def test_a_large_batch_does_not_overflow(device):
    # The first is the longest row that tiles take, which is slow without a GPU.
    for cols in [2**21 - 1, 2**21] if device.kind == "gpu" else [2**21]:
        words, ones = np.full((8, 2**18), 0x88888888, np.uint32), np.ones(8, np.float32)
        assert matmul(words[:1], words, ones[:1], ones, 8, 1, cols).tolist() == [[64 * cols]] * 8


@pytest.mark.parametrize("size", [(0, 3, 9), (2, 0, 9), (2, 3, 0), (9, 0, 9), (9, 3, 0)], ids=str)
def test_matmul_of_nothing(device, size):
    np.testing.assert_array_equal(
        matmul(*operands(*size), *size), np.zeros(size[:2], np.float32), strict=True
    )


def test_matmul_keeps_what_an_f32_sum_would_lose(device):
    # The running sum passes 2^24, then cancels, and only the odd part is left.
    half = 2**16 * 7
    weights, activations = np.full((2, 1, 2 * half + 1), 0x88888888, np.uint32)
    weights[0, :half], activations[0, :half] = 0x77777777, 0x77777777
    weights[0, half:], activations[0, half:] = 0x77777777, 0x99999999
    weights[0, -1], activations[0, -1] = 0xFFFFFFF3, 0x88888885
    ones = np.ones(1, np.float32)
    assert matmul(weights, activations, ones, ones, 1, 1, 16 * half + 1).tolist() == [[15]]


def test_matmul_at_the_longest_row_and_past_it(device):
    cols, ones = 2**25 - 8, np.ones(1, np.float32)
    words = np.full(2**22, 0x88888888, np.uint32)
    assert matmul(words[1:], words[1:], ones, ones, 1, 1, cols).tolist() == [[64 * cols]]
    with pytest.raises(ValueError, match=f"'cols' .*{cols}"):
        matmul(words, words, ones, ones, 1, 1, cols + 1)


@pytest.mark.parametrize("kind", [np.array, ff.asarray, torch.tensor])
@pytest.mark.parametrize("shape", [(2, 9), (18,)], ids=str)
def test_matmul_takes_flat_words_and_out(device, kind, shape):
    arrays = operands(2, 9, 13)
    out = kind(np.full(shape, np.nan, np.float32))
    assert matmul(*(kind(array.ravel()) for array in arrays), 2, 9, 13, out) is out
    found = out if kind is np.array else out.numpy()
    np.testing.assert_array_equal(found.reshape(2, 9), numpy_matmul(*arrays, 13))


def test_matmul_of_strided_views(device):
    arrays = operands(3, 5, 100)
    views = [ff.asarray(np.repeat(array, 2, -1))[..., 1::2] for array in arrays]
    out = matmul(*views, 3, 5, 100, out=ff.empty((5, 3)).T)
    np.testing.assert_array_equal(out.numpy(), numpy_matmul(*arrays, 100))


def test_matmul_reuses_its_program(shader_device):
    matmul(*operands(2, 9, 13), 2, 9, 13)
    compiled = len(shader_device.programs)
    for size in [(2, 9, 13), (3, 11, 15)]:
        arrays = operands(*size)
        np.testing.assert_array_equal(matmul(*arrays, *size), numpy_matmul(*arrays, size[2]))
    assert len(shader_device.programs) == compiled


def test_matmul_names_the_first_bad_argument(device):
    names = ["weights", "activations", "row_scales", "batch_scales"]
    arrays, out = operands(2, 3, 13), np.zeros((2, 3), np.float32)
    for position, name in enumerate(names):
        for count in (1, 7):
            wrong = [np.resize(array, count) for array in arrays[position:]]
            with pytest.raises(ValueError, match=f"'{name}'"):
                matmul(*arrays[:position], *wrong, 2, 3, 13, out)
        with pytest.raises(TypeError, match=f"'{name}' .*not i32"):
            matmul(
                *arrays[:position], arrays[position].view(np.int32), *arrays[position + 1 :], 2, 3, 13, out
            )
    for error, message, call in [
        (
            ValueError,
            r"'weights' .*\(3, 2\).*\(2, 3\)",
            lambda: matmul(arrays[0].T, *arrays[1:], 2, 3, 13, out),
        ),
        (ValueError, "'batch'", lambda: matmul(*arrays, -2, 3, 13, out)),
        (TypeError, "'rows'", lambda: matmul(*arrays, 2, 3.0, 13, out)),
        (ValueError, "'out'", lambda: matmul(*arrays, 2, 3, 13, out.T)),
        (TypeError, "'out'", lambda: matmul(*arrays, 2, 3, 13, out.view(np.int32))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not out.any()


def test_matmul_refuses_a_result_past_the_limit(device):
    with pytest.raises(ValueError, match="limit"):
        matmul(*operands(2**16, 2**16, 1), 2**16, 2**16, 1)


def test_packing_names_bad_arguments(device):
    words = random_words(2)
    for error, message, call in [
        (TypeError, "pack_i4x8: 'values' .*not f32", lambda: ops.pack_i4x8(np.ones(8, np.float32))),
        (ValueError, "pack_i4x8: 'values' .*axis", lambda: ops.pack_i4x8(np.ones((), np.int32))),
        (ValueError, "'out'", lambda: ops.pack_i4x8(np.ones(8, np.int32), out=words)),
        (TypeError, "unpack_i4x8: 'words' .*not i32", lambda: ops.unpack_i4x8(words.view(np.int32), 8)),
        (ValueError, "unpack_i4x8: 'n' .*16", lambda: ops.unpack_i4x8(words, 17)),
        (ValueError, "unpack_i4x8: 'n'", lambda: ops.unpack_i4x8(words, -1)),
    ]:
        with pytest.raises(error, match=message):
            call()
