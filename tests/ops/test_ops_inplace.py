import numpy as np
import pytest
import torch
from ops_support import assert_close, each_float, exact, lacks, normal

import fourfold as ff
from fourfold import ops


def silu_mul(a, b):
    return torch.nn.functional.silu(torch.from_numpy(a).clamp(-80, 80)).numpy() * b


UPDATES = {
    "add": (lambda a, b: ops.add_inplace(a, b), np.add),
    "scaled_add": (lambda a, b: ops.scaled_add_inplace(a, b, -0.3), lambda a, b: a - 0.3 * b),
    "mul": (lambda a, b: ops.mul_inplace(a, b), np.multiply),
    "silu_mul": (lambda a, b: ops.silu_mul_inplace(a, b), silu_mul),
}
each_update = pytest.mark.parametrize(("update", "oracle"), UPDATES.values(), ids=UPDATES)


@each_update
@each_float
def test_updates_match_f64(device, update, oracle, dtype):
    for count in (1, 7, 1024, 4099):
        a, b = normal(count, dtype), normal(count, dtype, 1)
        if lacks(device, dtype):
            with pytest.raises(ff.DeviceError, match="f64"):
                update(a, b)
            continue
        target, source = ff.asarray(a), ff.asarray(b)
        assert update(target, source) is target
        assert_close(target.numpy(), oracle(exact(a), exact(b)), dtype, scale=0.1)
        assert source.numpy().tobytes() == b.tobytes()


def test_silu_mul_clamps_the_gate_in_the_numerator_too(device):
    a = np.array([100, np.inf, -100, -np.inf, np.nan], np.float32)
    ops.silu_mul_inplace(a, np.ones_like(a))
    np.testing.assert_allclose(a, [80, 80, -80 * np.exp(-80), -80 * np.exp(-80), np.nan], 3e-5)


def test_the_scale_is_not_rounded_to_the_storage_type(device):
    a = np.zeros(1, np.float16)
    ops.scaled_add_inplace(a, np.full(1, 1000, np.float16), 1e-8)
    assert a[0] == np.float16(1e-5)


@pytest.mark.parametrize("kind", [np.array, ff.asarray, torch.tensor])
def test_an_array_can_be_added_to_itself(device, kind):
    a = kind(np.array([1, 4], np.float32))
    assert ops.add_inplace(a, a) is a
    assert exact(a.numpy() if kind is torch.tensor else a).tolist() == [2, 8]


VIEWS = {
    "dense": (lambda x: x, lambda y: y),
    "misaligned": (lambda x: x.reshape(-1)[1:-2], lambda y: y.reshape(-1)[3:]),
    "stepped": (lambda x: x.reshape(-1)[::2], lambda y: y.reshape(-1)[::-2]),
    "columns": (lambda x: x[:, 2:9], lambda y: y[:, :7]),
    "transposed": (lambda x: x.T, lambda y: y),
    "one element": (lambda x: x[3, 4, ...], lambda y: y[5, 6, ...]),
    "empty": (lambda x: x[:0], lambda y: y[:0]),
}


@pytest.mark.parametrize(("of_a", "of_b"), VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("kind", [np.array, ff.asarray])
def test_only_the_view_changes(device, kind, of_a, of_b):
    a, b = normal((12, 12)), normal((12, 12), seed=1)
    given = kind(a)
    ops.add_inplace(of_a(given), of_b(kind(b)))
    of_a(a)[...] += of_b(b)
    np.testing.assert_array_equal(np.asarray(given), a)


OVERLAPS = {
    "shifted": (lambda x: x.reshape(-1)[1:], lambda x: x.reshape(-1)[:-1]),
    "reversed": (lambda x: x.reshape(-1), lambda x: x.reshape(-1)[::-1]),
    "transposed": (lambda x: x, lambda x: x.T),
    "halves": (lambda x: x[:, :32], lambda x: x[:, 32:]),
}


@pytest.mark.parametrize(("of_a", "of_b"), OVERLAPS.values(), ids=OVERLAPS)
@pytest.mark.parametrize("kind", [np.array, ff.asarray])
def test_overlapping_arguments_are_read_before_they_are_written(device, kind, of_a, of_b, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", str(int(device.backend == "interpreter")))
    x = normal((64, 64))
    given = kind(x)
    ops.add_inplace(of_a(given), of_b(given))
    of_a(x)[...] += of_b(x)
    np.testing.assert_array_equal(np.asarray(given), x)


def test_bad_arguments_change_nothing(device):
    a, b = normal(8), normal(8, seed=1)
    read_only = np.broadcast_to(b, 8)
    for error, message, call in [
        (ValueError, r"add_inplace: 'b' .*\(8,\).*\(9,\)", lambda: ops.add_inplace(a, normal(9))),
        (ValueError, "mul_inplace: 'b'", lambda: ops.mul_inplace(a, b.reshape(2, 4))),
        (TypeError, "'b' .*f32.*f16", lambda: ops.add_inplace(a, b.astype(np.float16))),
        (TypeError, "'a' .*not i32", lambda: ops.add_inplace(a.view(np.int32), b.view(np.int32))),
        (TypeError, "'b' .*list", lambda: ops.silu_mul_inplace(a, b.tolist())),
        (TypeError, "'b' .*None", lambda: ops.silu_mul_inplace(a, None)),
        (TypeError, "scaled_add_inplace: 'scale'", lambda: ops.scaled_add_inplace(a, b, "2")),
        (OverflowError, "'scale'", lambda: ops.scaled_add_inplace(a, b, 1e60)),
        (ValueError, "'a' .*read-only", lambda: ops.add_inplace(read_only, a)),
    ]:
        with pytest.raises(error, match=message):
            call()
    np.testing.assert_array_equal(a, normal(8))
