"""complex64 as the dtype of device arrays."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fourfold as ff
from fourfold.lang import Operands

Z = (np.arange(12) - 1j * np.arange(12) ** 2).astype(np.complex64).reshape(3, 4)


@ff.kernel
def times_i(z: ff.Array[ff.vec2]):
    i = ff.global_id()
    z[i] = ff.vec2(-z[i].y, z[i].x)


@ff.kernel
def clear(x: ff.Array[ff.f32]):
    x[ff.global_id()] = 0.0


@ff.elementwise
def double(x):
    return x + x


def reversed_copy(z, out=None):
    call = Operands("reversed_copy", z=z, out=out)
    (z,) = call.arrays
    call.output(z.shape, np.complex64)[...] = z[::-1]
    return call.finish()


def test_creation(device):
    assert_array_equal(ff.asarray(Z).numpy(), Z, strict=True)
    assert_array_equal(ff.asarray([1, 2j]).numpy(), np.complex64([1, 2j]), strict=True)
    assert_array_equal(ff.zeros(3, complex).numpy(), np.zeros(3, np.complex64), strict=True)
    assert complex(ff.asarray(1 + 2j)) == 1 + 2j
    with pytest.raises(TypeError, match="can't hold complex128"):
        ff.asarray(Z.astype(np.complex128))


def test_views_and_assignment(device):
    z, expected = ff.asarray(Z), Z.copy()
    for each in (z, expected):
        each[1:, ::-2] = each[:2, :2]
        each.imag[0] = 7
        each.real = each.real[::-1].copy()
        each[2, 0] = 1j
    assert_array_equal(z.numpy(), expected, strict=True)
    assert_array_equal(z.T.imag.numpy(), expected.T.imag, strict=True)
    assert_array_equal(z.view(ff.f32).numpy(), expected.view(np.float32), strict=True)
    assert_array_equal(z.view(ff.f32)[1:].view(np.complex64).numpy(), expected[1:], strict=True)
    assert z[:0].imag.shape == (0, 4)


def test_a_kernel_takes_complex_as_vec2(device):
    z, host = ff.asarray(Z), Z.copy()
    for _ in range(3):
        times_i(z[:, 1], threads=3)
    times_i(host[:, 1], threads=3)
    assert_array_equal(z.numpy(), Z * [1, -1j, 1, 1])
    assert_array_equal(host, Z * [1, 1j, 1, 1])


def test_a_second_launch_finds_its_plan(monkeypatch):
    z = ff.zeros(5, np.complex64, "interpreter")
    z[...] = 1
    times_i(z, threads=5)
    monkeypatch.setattr(times_i, "_first_call", None)
    times_i(z, threads=5)
    assert_array_equal(z.numpy(), -1)


def test_other_kernels_refuse_it():
    with ff.device("interpreter"):
        z = ff.asarray(Z[0])
        with pytest.raises(TypeError, match="'x' holds complex64"):
            clear(z, threads=4)
        with pytest.raises(TypeError, match="double: 'x' holds complex64"):
            double(z)
        with pytest.raises(TypeError, match="double: 'out' holds complex64"):
            double(z.real, out=z)


def test_ops_take_and_give_it(device):
    assert_array_equal(reversed_copy(Z), Z[::-1], strict=True)
    for out in (np.empty_like(Z), ff.empty((4, 3), complex).T):
        assert reversed_copy(ff.asarray(Z), out=out) is out
        assert_array_equal(np.asarray(out), Z[::-1], strict=True)
    with pytest.raises(TypeError, match="'out' must hold complex64, not f32"):
        reversed_copy(Z, out=Z.real.copy())


def test_tensors_and_dlpack():
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(Z.copy())
    with ff.device("interpreter"):
        assert_array_equal(reversed_copy(tensor).numpy(), Z[::-1], strict=True)
        assert_array_equal(torch.from_dlpack(ff.asarray(tensor)[1:]).numpy(), Z[1:], strict=True)
        times_i(tensor[0], threads=4)
        assert_array_equal(tensor[0].numpy(), Z[0] * 1j)
        with pytest.raises(TypeError, match="lazily conjugated"):
            ff.asarray(tensor.conj())
