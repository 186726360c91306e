import numpy as np
import pytest
import torch
from ops_support import BF16, assert_close, each_float, exact, lacks, normal
from torch.nn import functional

import fourfold as ff
from fourfold import ops

LONG = 50257


def torch_softmax(x, axis=-1):
    return torch.softmax(torch.from_numpy(exact(x)), axis).numpy()


def tensors(*arrays):
    return [None if array is None else torch.from_numpy(exact(array)) for array in arrays]


def torch_rms_norm(x, weight=None, eps=1e-6):
    return functional.rms_norm(*tensors(x), x.shape[-1:], *tensors(weight), eps).numpy()


def torch_layer_norm(x, weight=None, bias=None, eps=1e-5):
    return functional.layer_norm(*tensors(x), x.shape[-1:], *tensors(weight, bias), eps).numpy()


class Case:
    def __init__(self, name, oracle, vectors, scale):
        self.name, self.oracle, self._vectors, self._scale = name, oracle, vectors, scale

    def __call__(self, *args, **options):
        return getattr(ops, self.name)(*args, **options)

    def vectors(self, x):
        return [normal(x.shape[-1], x.dtype, 1 + seed) for seed in range(self._vectors)]

    def assert_right(self, found, x):
        assert_close(np.asarray(found), self.oracle(x, *self.vectors(x)), x.dtype, self._scale)


CASES = [
    Case("softmax", torch_softmax, 0, 0.0),
    Case("rms_norm", torch_rms_norm, 1, 0.0),
    Case("layer_norm", torch_layer_norm, 2, 1.0),
]
each_op = pytest.mark.parametrize("op", CASES, ids=lambda case: case.name)


@each_op
@pytest.mark.parametrize(
    "shape", [(3, 1), (7,), (2, 3, 128), (37, 1000), (3, 4096), (2, 4097), (2, LONG)], ids=str
)
def test_rows_of_any_length(device, op, shape):
    x = 2 * normal(shape)
    op.assert_right(op(x, *op.vectors(x)), x)


@each_op
@each_float
@pytest.mark.parametrize("cols", [37, 1024])
def test_each_float_type(device, op, dtype, cols):
    x = normal((5, cols), dtype)
    if lacks(device, dtype):
        with pytest.raises(ff.DeviceError, match="f64"):
            op(x, *op.vectors(x))
    else:
        op.assert_right(op(x, *op.vectors(x)), x)


@each_op
def test_long_narrow_rows_accumulate_in_f32(device, op):
    x = (3 + normal((2, 70001))).astype(BF16)
    op.assert_right(op(x, *op.vectors(x)), x)


@each_op
def test_a_row_with_more_elements_than_a_driver_allows_passes(device, op):
    x = normal((1, 2**20 + 3))
    op.assert_right(op(x, *op.vectors(x)), x)


@each_op
def test_more_rows_than_one_axis_of_a_grid_holds(device, op):
    x = normal((70001, 7))
    op.assert_right(op(x, *op.vectors(x)), x)


VIEWS = {
    "columns": lambda x: x[:, :, 3:10],
    "transposed": lambda x: x.transpose(2, 0, 1),
    "reversed": lambda x: x[::2, ::-1, ::-2],
}


@each_op
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_inputs_and_outputs(device, op, view):
    x, around = normal((5, 7, 14)), ff.zeros((5, 7, 14))
    vectors = [ff.asarray(np.repeat(vector, 2))[::2] for vector in op.vectors(view(x))]
    out = view(around)
    assert op(view(ff.asarray(x)), *vectors, out=out) is out
    result = around.numpy()
    op.assert_right(view(result), view(x))
    view(result)[...] = 0
    assert not result.any()


@each_op
@pytest.mark.parametrize("cols", [128, LONG])
@pytest.mark.parametrize("shift", [0, 1])
def test_out_may_overlap_the_input(device, op, cols, shift, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", str(int(device.backend == "interpreter")))
    x = normal((3, cols))
    given = ff.asarray(x)
    out = op(given[:2], *map(ff.asarray, op.vectors(x)), out=given[shift : shift + 2])
    op.assert_right(out, x[:2])


@each_op
@pytest.mark.parametrize(
    ("kind", "returned"), [(np.array, np.ndarray), (ff.asarray, ff.DeviceArray), (torch.tensor, torch.Tensor)]
)
def test_the_kind_given_comes_back(device, op, kind, returned):
    x = normal((2, 3, 128))
    arguments = [kind(array) for array in (x, *op.vectors(x))]
    result, out = op(*arguments), kind(np.full_like(x, np.nan))
    assert type(result) is returned
    assert op(*arguments, out=out) is out
    for found in (result, out):
        op.assert_right(found if kind is np.array else found.numpy(), x)


@each_op
@pytest.mark.parametrize("shape", [(0,), (0, 5), (3, 0), (2, 0, 5)], ids=str)
def test_empty_inputs(device, op, shape):
    x = normal(shape)
    result = op(x, *op.vectors(x))
    assert (result.shape, result.dtype) == (shape, np.float32)


@pytest.mark.parametrize("axis", [0, 1, -2, 2])
def test_softmax_along_any_axis(device, axis):
    x = normal((5, 7, 14))
    assert_close(ops.softmax(x, axis), torch_softmax(x, axis))


@pytest.mark.parametrize("cols", [128, LONG])
def test_softmax_of_extreme_values(device, cols):
    x = normal((9, cols))
    x[0, ::2] = -np.inf
    x[1, :-1] = -np.inf
    x[2, 1:] = -np.inf
    x[3] = -np.inf
    x[4, cols // 2] = np.nan
    x[5, -1] = np.inf
    x[6] += 1e4
    x[7] = np.finfo(np.float32).min
    x[8] = -np.inf
    x[8, 0] = np.nan
    assert_close(ops.softmax(x), torch_softmax(x))


@pytest.mark.parametrize("cols", [128, LONG])
def test_softmax_whose_maximum_keeps_moving(device, cols):
    ramp = np.linspace(-10, 10, cols, dtype=np.float32)
    x = np.stack([ramp, -ramp])
    assert_close(ops.softmax(x), torch_softmax(x))


@pytest.mark.parametrize("cols", [1000, LONG])
def test_layer_norm_of_awkward_rows(device, cols):
    x = normal((6, cols))
    x[0] += 1e4
    x[1] -= 1e6
    x[2] = 12345.678
    x[3, 0] = 1e4
    x[4, : cols // 50] += 300
    x[5, 5] = np.nan
    weight, bias = normal(cols, seed=1), normal(cols, seed=2)
    assert_close(ops.layer_norm(x, weight, bias), torch_layer_norm(x, weight, bias), scale=1.0)


def test_weight_and_bias_are_optional(device):
    x, vector = normal((3, 128)), normal(128, seed=1)
    assert_close(ops.rms_norm(x), torch_rms_norm(x))
    for weight, bias in [(None, None), (vector, None), (None, vector)]:
        assert_close(ops.layer_norm(x, weight, bias), torch_layer_norm(x, weight, bias), scale=1.0)


@pytest.mark.parametrize("op", CASES[1:], ids=lambda case: case.name)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_eps_matters_for_tiny_rows(device, op, dtype):
    x = (1e-3 * normal((3, 1024))).astype(dtype)
    vectors = op.vectors(x)
    op.assert_right(op(x, *vectors), x)
    assert_close(op(x, *vectors, eps=1e-7), op.oracle(x, *vectors, eps=1e-7), dtype, scale=1.0)


def test_bad_arguments_are_named(device):
    x, vector, out = normal((3, 8)), normal(8), np.zeros((3, 8), np.float32)
    for error, message, call in [
        (TypeError, "softmax: 'x' .*not i32", lambda: ops.softmax(x.view(np.int32))),
        (ValueError, "softmax: 'axis'", lambda: ops.softmax(x, 2, out=out)),
        (TypeError, "softmax: 'axis'", lambda: ops.softmax(x, None, out=out)),
        (ValueError, "rms_norm: 'x' .*axis", lambda: ops.rms_norm(normal(()))),
        (ValueError, r"'out' .*\(3, 8\).*\(8, 3\)", lambda: ops.softmax(x, out=out.T)),
        (TypeError, "'out' .*f32.*f16", lambda: ops.softmax(x, out=out.astype(np.float16))),
        (ValueError, r"rms_norm: 'weight' .*\(8,\).*\(7,\)", lambda: ops.rms_norm(x, vector[1:], out=out)),
        (TypeError, "'weight' .*f32.*f16", lambda: ops.rms_norm(x, vector.astype(np.float16))),
        (ValueError, "layer_norm: 'bias'", lambda: ops.layer_norm(x, vector, x, out=out)),
        (ValueError, "layer_norm: 'eps'", lambda: ops.layer_norm(x, eps=0.0, out=out)),
        (ValueError, "rms_norm: 'eps'", lambda: ops.rms_norm(x, eps=np.nan, out=out)),
        (TypeError, "rms_norm: 'eps'", lambda: ops.rms_norm(x, vector, vector)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not out.any()
