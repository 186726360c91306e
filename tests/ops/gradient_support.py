"""Checks of an op's backward against PyTorch's autograd in f64: directly, and as a custom op.

    check_backward(ops.rms_norm, ops.rms_norm_backward, reference, x, weight, eps=1e-3)   # on `device`
    check_bridge(ops.rms_norm, ops.rms_norm_backward, reference, x, weight, eps=1e-3)     # once for each op

`reference` takes what the op does, with f64 tensors for float arrays and i64 ones for integers. Arrays are
NumPy's, of any type and strides, and come by position. For an op with several float results, `dy` is a tuple.

The custom op needs these of an op. Several results are annotated `-> tuple[...]`. An array is annotated
`Any`, and has no default or None. An option is annotated with its types, as in `int | tuple[int, int]`.
"""

import functools

import ml_dtypes
import numpy as np
import torch
from ops_support import BF16, exact, normal

import fourfold as ff
from fourfold.pytorch.adapters import as_tuple


def _is_float(value):
    return isinstance(value, np.ndarray) and (value.dtype.kind == "f" or value.dtype == BF16)


def _wide(value):
    if _is_float(value):
        return torch.from_numpy(exact(value)).requires_grad_()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.astype(bool if value.dtype == bool else np.int64))
    return value


def _expected(reference, args, options, constant):
    """The reference's results, a `dy` for each float one, and the gradients by position."""
    wide = [_wide(each) for each in args]
    varied = [k for k, each in enumerate(args) if _is_float(each) and k not in constant]
    results = as_tuple(reference(*wide, **options))
    floats = [each for each in results if each.is_floating_point()]
    dys = [normal(each.shape, args[varied[0]].dtype, 100 + k) for k, each in enumerate(floats)]
    loss = sum((each * torch.from_numpy(exact(dy))).sum() for each, dy in zip(floats, dys, strict=True))
    gradients = torch.autograd.grad(loss, [wide[k] for k in varied], materialize_grads=True)
    return results, dys, dict(zip(varied, gradients, strict=True))


def _compare(found, expected, dtype, ulps, what):
    """Arithmetic may cost `ulps` of the largest element; a store, half an ulp of its own."""
    expected = expected.detach().double().numpy()
    arithmetic = ulps * float(np.finfo(np.float64 if dtype == np.float64 else np.float32).eps)
    stored, scale = ml_dtypes.finfo(dtype), np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    atol = arithmetic * scale + float(stored.smallest_subnormal)
    np.testing.assert_allclose(exact(found), expected, float(stored.eps) / 2, atol, err_msg=what, strict=True)


def _compare_results(found, expected, ulps):
    for k, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if theirs.is_floating_point():
            _compare(ours, theirs, ours.dtype, ulps, f"result {k}")
        else:
            np.testing.assert_array_equal(ours, theirs.numpy(), f"result {k}")


def check_backward(op, backward, reference, *args, constant=(), ulps=64, **options):
    """Check the results of `op`, unless it is None, and the gradients, on the current device.

    `constant` has the positions of float arrays with no gradient, such as a mask. `ulps` are of f32, or f64.
    """
    results, dys, expected = _expected(reference, args, options, constant)
    if op is not None:
        _compare_results(as_tuple(op(*args, **options)), results, ulps)
    found = backward(dys[0] if len(dys) == 1 else tuple(dys), *args, **options)
    found = [each for each in as_tuple(found) if each is not None]
    assert len(found) == len(expected), f"{len(found)} gradients for {len(expected)} arrays"
    for ours, (k, theirs) in zip(found, expected.items(), strict=True):
        assert ours.dtype == args[k].dtype, f"the gradient of argument {k} is {ours.dtype}"
        _compare(ours, theirs, ours.dtype, ulps, f"the gradient of argument {k}")


@functools.cache
def _custom_op(op, backward):
    return ff.torch_op(op, backward)


def check_bridge(op, backward, reference, *args, constant=(), ulps=64, thorough=False, **options):
    """As `check_backward` for f32, through autograd and the custom op, whose fake results are checked too.

    `thorough` adds all of `opcheck`, and `torch.compile`. That takes seconds, so ask it once for a family.
    """
    results, dys, expected = _expected(reference, args, options, constant)
    custom = _custom_op(op, backward)
    tensors = [torch.from_numpy(each.copy()) if isinstance(each, np.ndarray) else each for each in args]
    varied = [tensors[k].requires_grad_() for k in expected]

    def call(*values):
        return custom(*values, **options)

    ways = [call]
    if thorough:
        torch.compiler.reset()
        ways.append(torch.compile(call, fullgraph=True, backend="aot_eager"))
    chosen = {} if thorough else {"test_utils": ("test_faketensor", "test_autograd_registration")}
    assert set(torch.library.opcheck(custom, tuple(tensors), options, **chosen).values()) == {"SUCCESS"}
    for way in ways:
        found = as_tuple(way(*tensors))
        _compare_results([each.detach().numpy() for each in found], results, ulps)
        floats = [each for each in found if each.is_floating_point()]
        gradients = torch.autograd.grad(floats, varied, [torch.from_numpy(dy) for dy in dys])
        for ours, (k, theirs) in zip(gradients, expected.items(), strict=True):
            _compare(ours.numpy(), theirs, args[k].dtype, ulps, f"the gradient of argument {k}")
