"""Groups of devices, and copies between them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fourfold as ff
from fourfold import Array, f32


@ff.kernel
def product(x: Array[f32], weight: Array[f32], out: Array[f32]):
    row, column = ff.global_id(0), ff.global_id(1)
    total = 0.0
    for k in range(x.shape[1]):
        total += x[row, k] * weight[k, column]
    out[row, column] = total


def matmul(x, weight, out=None):
    out = ff.empty((len(x), weight.shape[1])) if out is None else out
    product(x, weight, out, threads=out.shape)
    return out


X, WEIGHT = np.random.default_rng(0).standard_normal((2, 7, 7), np.float32)
EXPECTED = X.astype(np.float64) @ WEIGHT


@pytest.fixture
def pair():
    """Two real drivers. With a GPU, CUDA is one of them."""
    has_cuda = any(device.backend == "cuda" for device in ff.devices())
    return ff.DeviceGroup(["cuda" if has_cuda else "opencl", "webgpu"])


def launches(profile):
    return [(event.device, event.bytes) for event in profile.events if event.name == "product"]


def traffic(rows):
    return 4 * 7 * (2 * rows + 7)


def test_round_robin_takes_each_device_in_turn(pair):
    x, weight = ff.asarray(X, device=pair[0]), pair.replicate(WEIGHT)
    with ff.profile(quiet=True) as profile:
        results = [pair.run(matmul, x, weight) for _ in range(3)]
    assert [result.device for result in results] == [pair[0], pair[1], pair[0]]
    assert launches(profile) == [(str(result.device), traffic(7)) for result in results]
    assert_allclose([result.numpy() for result in results], [EXPECTED] * 3, atol=1e-5)


def test_manual_scheduling_uses_one_device(pair):
    with ff.profile(quiet=True) as profile:
        results = [pair.with_strategy(1).run(matmul, X, weight=WEIGHT) for _ in range(2)]
    assert launches(profile) == [(str(pair[1]), traffic(7))] * 2
    assert_allclose(results, [EXPECTED] * 2, atol=1e-5)


@pytest.mark.parametrize("kind", [np.array, torch.tensor, lambda x: ff.asarray(x, device="webgpu")])
@pytest.mark.parametrize(("rows", "shares"), [(7, [3, 4]), (1, [1])])
def test_data_parallel_splits_rows_and_joins_results(pair, kind, rows, shares):
    x = kind(X[:rows])
    with ff.profile(quiet=True) as profile:
        result = pair.with_strategy("data_parallel").run(matmul, x, WEIGHT)
    assert launches(profile) == [(str(pair[n]), traffic(share)) for n, share in enumerate(shares)]
    assert (type(result), result.device) == (type(x), x.device)
    assert_allclose(result, EXPECTED[:rows], atol=1e-5)


@pytest.mark.parametrize("strategy", [0, 1, "data_parallel"])
@pytest.mark.parametrize("kind", [np.array, torch.tensor, lambda x: ff.asarray(x, device="webgpu")])
def test_writes_reach_the_callers_array(pair, strategy, kind):
    out = kind(np.zeros((7, 7), np.float32))
    pair.with_strategy(strategy).run(matmul, X, WEIGHT, out=out, split=(0, "out"))
    assert_allclose(out, EXPECTED, atol=1e-5)


def test_a_write_that_would_be_lost_is_refused_before_it_runs(pair):
    out, shared = ff.zeros((7, 7), device=pair[0]), np.ones(9, np.float32)
    with pytest.raises(ValueError, match="product writes argument 2, of which each device has its own copy"):
        pair.with_strategy("data_parallel").run(lambda x, w, out: matmul(x, w, out[: len(x)]), X, WEIGHT, out)
    with pytest.raises(ValueError, match="each device has its own copy"):
        pair.run(matmul, X, WEIGHT, pair.replicate(out))
    with pytest.raises(ValueError, match="writes argument 0, which overlaps 1"):
        pair.run(ff.ops.add_inplace, shared[1:], shared[:-1])
    assert not out.numpy().any() and (shared == 1).all()


def test_copies_between_devices_keep_values_and_follow_launches(pair):
    result = pair.run(matmul, ff.asarray(X, device=pair[0]), WEIGHT)
    there = ff.asarray(result.T[::-2], device=pair[1])
    assert there.device is pair[1]
    assert_array_equal(ff.asarray(there, device=pair[0]).numpy(), result.numpy().T[::-2])
    assert_allclose(there.numpy(), EXPECTED.T[::-2], atol=1e-5)


def test_one_call_cannot_mix_devices(pair):
    here, there = (ff.asarray(X, device=device) for device in pair)
    for call in (lambda: product(here, there, here, threads=(7, 7)), lambda: ff.ops.add_inplace(here, there)):
        with pytest.raises(ff.DeviceError, match=f"is on {pair[0]} and '\\w+' is on {pair[1]}; move one"):
            call()


def test_mistakes_are_explained(pair):
    assert ff.DeviceGroup()[0] is ff.devices()[0]
    for devices in ([], ["webgpu", "webgpu:0"]):
        with pytest.raises(ValueError, match="one or more different devices"):
            ff.DeviceGroup(devices)
    with pytest.raises(ff.DeviceError, match="no device 'webgpu:99'"):
        ff.DeviceGroup(["webgpu:99"])
    with pytest.raises(IndexError, match="no device 2 in a group of 2"):
        pair.with_strategy(2)
    with pytest.raises(ValueError, match="a strategy is"):
        pair.with_strategy("fastest")
    parallel = pair.with_strategy("data_parallel")
    with pytest.raises(ValueError, match=r"one length, not \[3, 7\]"):
        parallel.run(matmul, X[:3], WEIGHT, split=(0, 1))
    with pytest.raises(TypeError, match="argument 'y' is to be split"):
        parallel.run(matmul, X, WEIGHT, split=["y"])
    with pytest.raises(TypeError, match="device arrays to join, not int"):
        parallel.run(len, X)
