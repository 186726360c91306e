"""Vector quantisation, against NumPy in f64."""

import numpy as np
import pytest
from ops_support import assert_close, each_float, exact, in_depth, lacks, normal

import fourfold as ff
from fourfold import ops
from fourfold.kernels_src.codebooks import assignment


def check_assignment(z, codebook):
    expected = ((exact(z)[:, None] - exact(codebook)) ** 2).sum(-1).argmin(1).astype(np.int32)
    indices, quantized = ops.vq_assign(z, codebook)
    np.testing.assert_array_equal(indices, expected, strict=True)
    np.testing.assert_array_equal(quantized, codebook[expected], strict=True)


def whole_numbers(shape, seed):
    """Their distances are exact, and often tie."""
    return np.round(normal(shape, seed=seed))


def spare_row(code, seed, rows):
    bits = (2654435761 * (code + 1) ^ 2246822519 * seed ^ seed // 2**15) % 2**32
    bits = 3266489917 * (bits ^ bits // 2**13) % 2**32
    return (bits ^ bits // 2**16) % rows


def updated(
    z, indices, embed_sum, cluster_size, decay=0.99, eps=1e-5, dead_threshold=1, seed=0, normalize=False
):
    results = []
    for k, (old_sum, old_size) in enumerate(zip(embed_sum, cluster_size, strict=True)):
        size = decay * old_size + (1 - decay) * (indices == k).sum()
        total = decay * old_sum + (1 - decay) * z[indices == k].sum(0)
        code = total / max(size, eps)
        if normalize and (rms := np.sqrt(np.mean(code**2))) > eps:
            code = code / rms
        if size < dead_threshold:
            size, total, code = 1.0, *[z[spare_row(k, seed, len(z))]] * 2
        results.append((total, size, code))
    return map(np.array, zip(*results, strict=True))


def state(rows, codes, cols, dtype=np.float32):
    """The last code has no vectors."""
    indices = np.random.default_rng(0).integers(max(codes - 1, 1), size=rows, dtype=np.int32)
    sizes = abs(2 * normal((codes,), seed=2)).astype(dtype)
    return normal((rows, cols), dtype), indices, normal((codes, cols), dtype, 1), sizes


def check_update(z, indices, embed_sum, sizes, **options):
    found = ops.vq_ema_update(z, indices, embed_sum, sizes, np.zeros_like(embed_sum), **options)
    expected = updated(exact(z), indices, exact(embed_sum), exact(sizes), **options)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, z.dtype, scale=1.0)


def test_the_nearest_code_is_the_first_of_those_that_tie(device):
    for rows, codes, cols in (19, 71, 3), (5, 3, 37), (3, 1, 3):
        check_assignment(whole_numbers((rows, cols), 0), whole_numbers((codes, cols), 1))


@in_depth
def test_vectors_far_from_zero(device):
    z, codebook = normal((9, 5)), normal((7, 5), seed=1)
    check_assignment(z + 1e5, codebook + 1e5)
    # Zeros pad the codes, and would be nearest.
    check_assignment(z, codebook + 100)
    if device.backend != "webgpu":
        z[0], z[1], codebook[2, 0] = np.nan, np.inf, np.inf
        with np.errstate(invalid="ignore"):
            check_assignment(z, codebook)


@each_float
@in_depth
def test_each_type(device, dtype):
    if not lacks(device, dtype):
        check_assignment(normal((9, 8), dtype), normal((5, 8), dtype, 1))
        check_update(*state(9, 5, 8, dtype), decay=0.5, normalize=True)


@pytest.mark.parametrize("tiling", [assignment._GPU, assignment._GPU_FEW], ids=str)
@in_depth
def test_the_tiles_of_a_gpu(device, monkeypatch, tiling):
    monkeypatch.setattr(assignment, "_tiling", lambda *_: tiling)
    check_assignment(whole_numbers((tiling[0] + 1, 3), 0), whole_numbers((tiling[1] + 9, 3), 1))


@in_depth
def test_views_and_empty_arrays(device):
    z, codebook = normal((5, 18)), normal((7, 5), seed=1)
    indices, _ = ops.vq_assign(ff.asarray(z).T[::2], ff.asarray(codebook)[::-1])
    np.testing.assert_array_equal(indices.numpy(), ops.vq_assign(z.T[::2].copy(), codebook[::-1].copy())[0])
    check_assignment(normal((0, 5)), codebook)
    check_assignment(normal((2, 0)), codebook[:, :0])


def test_lookup(device):
    codebook = normal((7, 5))
    for indices in np.int32([[6, 0, 6], [1, 2, 3]]), np.array(3, np.int32), np.int32([]):
        np.testing.assert_array_equal(ops.vq_lookup(codebook, indices), codebook[indices], strict=True)
    for bad in 7, -1:
        with pytest.raises(IndexError, match="out of range"):
            ops.vq_lookup(codebook, np.int32([0, bad]))


def test_moving_averages(device):
    arrays = state(41, 7, 67)
    check_update(*arrays)
    check_update(*arrays, decay=0.5, dead_threshold=3, seed=2**32 - 5, normalize=True)


@in_depth
def test_moving_averages_at_their_limits(device):
    z, indices, embed_sum, sizes = state(9, 4, 3)
    for decay in 0, 1:
        check_update(z, indices, embed_sum, sizes, decay=decay, dead_threshold=0, normalize=True)
    check_update(z, indices, embed_sum, sizes * 0, eps=0.5, dead_threshold=0)
    check_update(*state(1, 1, 1))
    with pytest.raises(IndexError, match="out of range"):
        ops.vq_ema_update(z, indices + 3, embed_sum, sizes, embed_sum)


@in_depth
def test_a_code_with_one_vector_at_each_step_lives(device):
    z, _, embed_sum, _ = state(4, 4, 3)
    for decay in 0.99, 0.9, 0.8, 0.7, 0.999:
        check_update(z, np.arange(4, dtype=np.int32), embed_sum, np.ones(4, np.float32), decay=decay)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"z": normal((9,))}, ValueError, "'z' must have shape"),
        ({"z": normal((0, 3))}, ValueError, "'z' must have at least one row"),
        ({"codebook": normal((4, 2))}, ValueError, "'codebook' must have one or more rows of 3"),
        ({"codebook": normal((4, 3), np.float16)}, TypeError, "'codebook' must hold f32"),
        ({"indices": normal((9,))}, TypeError, "'indices' must hold i32"),
        ({"cluster_size": normal((3,))}, ValueError, "'cluster_size' must have shape"),
        ({"decay": 1.5}, ValueError, "'decay' must be from 0 to 1"),
        ({"eps": 0}, ValueError, "'eps' must be finite and above 0"),
        ({"dead_threshold": -1}, ValueError, "'dead_threshold' must be at least 0"),
        ({"seed": 2**32}, ValueError, "'seed' must be from 0"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("z", "indices", "embed_sum", "cluster_size"), state(9, 4, 3), strict=True))
    with ff.device("interpreter"), pytest.raises(error, match=f"vq_ema_update: {message}"):
        ops.vq_ema_update(**{"codebook": normal((4, 3)), **arguments, **change})
