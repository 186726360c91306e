"""NumPy arrays, PyTorch tensors and DLPack as arguments and results."""

import gc
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest
import torch

import fourfold as ff
from fourfold import Array, f32, lang

T = TypeVar("T")
needs_cuda = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs an NVIDIA GPU and PyTorch for it"
)
SHARED_DTYPES = ["float32", "float16", "bfloat16", "float64", "int8", "uint8", "int32", "int64", "bool"]


@ff.kernel
def add(a: Array[T], b: Array[T]):
    i = ff.global_id()
    a[i] += b[i]


@ff.kernel
def add_2d(a: Array[f32], b: Array[f32]):
    i, j = ff.global_id(0), ff.global_id(1)
    a[i, j] += b[i, j]


@ff.kernel
def write_then_read(a: Array[f32], b: Array[f32], out: Array[f32]):
    i = ff.global_id()
    a[i] = 7.0
    out[i] = b[i]


@ff.kernel
def reverse_elements(x: Array[T], out: Array[T]):
    i = ff.global_id()
    out[i] = x[len(x) - 1 - i]


@ff.kernel
def add_then_fail(a: Array[f32]):
    a[ff.global_id()] += 1.0
    ff.fail(ValueError, "no good")


def reverse(x, unused=None, out=None):
    call = lang.Operands("reverse", x=x, unused=unused, out=out)
    x, _ = call.arrays
    result = call.output(x.shape, x.dtype)
    reverse_elements(x.reshape(-1), result.reshape(-1), threads=x.size)
    return call.finish()


def add_to(a, b):
    call = lang.Operands("add_to", a=a, b=b, updates="a")
    a, b = call.arrays
    add(a, lang.broadcast_to(b, a.shape), threads=len(a))
    return call.finish()


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def on_host(value):
    return value.cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


KINDS = {"numpy": np.array, "device": ff.asarray, "tensor": torch.tensor}


@pytest.mark.parametrize("view", [np.s_[:, :], np.s_[::2, 1::3], np.s_[::-1, ::-2]])
@pytest.mark.parametrize("order", "CF")
def test_numpy_arrays_of_any_strides_are_written_back(device, view, order):
    whole, b = np.array(floats(6, 9), order=order), floats(6, 9)[view] * 2
    expected = whole.copy()
    expected[view] += b
    add_2d(whole[view], b, threads=b.shape)
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_one_array_twice(device, kind):
    a = kind(np.float32([1, 4]))
    add(a, a, threads=2)
    np.testing.assert_array_equal(on_host(a), [2, 8])


def test_overlapping_host_views_see_each_others_writes(device):
    whole, out = floats(8), np.zeros(4, np.float32)
    write_then_read(whole[2:6], whole[2:8], out, threads=4)
    np.testing.assert_array_equal(out, 7)
    np.testing.assert_array_equal(whole, [0, 1, 7, 7, 7, 7, 6, 7])


def test_a_failure_leaves_host_arrays_whole(device):
    a = floats(4)
    with pytest.raises(ValueError, match=r"no good \(in add_then_fail, test_interop.py:\d+\)"):
        add_then_fail(a, threads=4)
    np.testing.assert_array_equal(a, floats(4))
    ff.synchronize()


def test_arrays_that_a_kernel_cannot_take(device):
    frozen = floats(4)
    frozen.flags.writeable = False
    add(floats(4), frozen, threads=4)
    for a, error, message in [
        (frozen, ValueError, "'a' is written, but it is a read-only"),
        (torch.ones(1).expand(4), ValueError, "'a' is written, but its elements overlap"),
        ([1.0] * 4, TypeError, "'a' must be a device array, NumPy array or PyTorch tensor, not list"),
        (np.ma.array(floats(4)), TypeError, "'a' is a MaskedArray"),
        (floats(4).astype(">f4"), TypeError, "'a' is a ndarray of >f4"),
        (torch.ones(4, dtype=torch.complex128), TypeError, "'a' is a tensor of torch.complex128"),
        (torch.ones(4, device="meta"), TypeError, "'a' is a tensor on meta"),
        (torch.ones(4).to_sparse(), TypeError, "'a' is a sparse"),
    ]:
        with pytest.raises(error, match=message):
            add(a, floats(4), threads=4)


def test_cpu_tensors_are_written_and_autograd_is_told(device):
    a, b = torch.arange(6, dtype=torch.bfloat16), torch.ones(6, dtype=torch.bfloat16, requires_grad=True)
    loss = (a * b).sum()
    add(a, b, threads=6)
    assert a.tolist() == [1, 2, 3, 4, 5, 6]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        c = torch.ones(2)
        add(c, c, threads=2)
    assert c.tolist() == [2, 2]


def test_one_call_cannot_mix_devices(shader_device):
    a, b = ff.zeros(4), ff.zeros(4, device="interpreter")
    for call in (lambda: add(a, b, threads=4), lambda: add_to(a, b), lambda: reverse(a, out=b)):
        with pytest.raises(ff.DeviceError, match=f"is on {shader_device} and '.*' is on interpreter:0"):
            call()


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("shape", [(5,), (2, 3), (0,), ()])
def test_an_op_returns_the_kind_it_was_given(device, kind, shape):
    values = floats(int(np.prod(shape))).reshape(shape)
    result = reverse(x := kind(values))
    assert type(result) is type(x)
    np.testing.assert_array_equal(on_host(result), np.flip(values), strict=True)


def test_an_op_of_mixed_kinds_stays_on_the_device(device):
    assert isinstance(reverse(floats(3), ff.zeros(1)), ff.DeviceArray)
    assert isinstance(reverse(floats(3), torch.zeros(1)), torch.Tensor)


@pytest.mark.parametrize("given", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("step", [1, 2])
def test_an_op_fills_and_returns_out(device, given, kind, step):
    whole = kind(np.zeros(4 * step, np.float32))
    out = whole[::step]
    assert reverse(given(floats(4) + 1), out=out) is out
    expected = np.zeros(4 * step)
    expected[::step] = [4, 3, 2, 1]
    np.testing.assert_array_equal(on_host(whole), expected)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_an_op_reads_its_inputs_as_they_were(device, kind):
    x = kind(floats(3000))
    reverse(x, out=x)
    np.testing.assert_array_equal(on_host(x), floats(3000)[::-1])
    a, expected = kind(floats(3000)), floats(3000)
    tail = a[1:]
    assert add_to(tail, a[:-1]) is tail
    add_to(a, a[5:6])
    expected[1:] += expected[:-1]
    expected += expected[5:6]
    np.testing.assert_array_equal(on_host(a), expected)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_an_op_checks_out(device, kind):
    with pytest.raises(ValueError, match=r"reverse: 'out' must have shape \(4,\), not \(2, 2\)"):
        reverse(floats(4), out=kind(floats(2, 2)))
    with pytest.raises(TypeError, match="reverse: 'out' must hold f32, not i32"):
        reverse(floats(4), out=kind(np.zeros(4, np.int32)))
    with pytest.raises(ValueError, match="'out' is written, but it is a read-only"):
        reverse(kind(floats(4)), out=np.broadcast_to(np.float32(0), 4))
    with pytest.raises(TypeError, match="reverse: 'x' must be a device array"):
        reverse([1.0], out=kind(floats(1)))


def test_the_op_helpers_are_not_public():
    assert not hasattr(ff, "Operands") and not hasattr(ff, "broadcast_to")


class Foreign:
    """An array that is known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("name", SHARED_DTYPES)
def test_dlpack_carries_every_type_both_ways(device, name):
    tensor = torch.arange(12).reshape(3, 4).to(getattr(torch, name)).T
    array = ff.asarray(Foreign(tensor))
    assert array.device is device
    assert array.dtype == (ml_dtypes.bfloat16 if name == "bfloat16" else name)
    back = torch.from_dlpack(array.__dlpack__(dl_device=(1, 0), max_version=(1, 0)))
    assert back.dtype == tensor.dtype and torch.equal(back, tensor)


def test_dlpack_shares_the_interpreters_memory():
    array = ff.asarray(floats(4, 4), device="interpreter")
    shared, copied = torch.from_dlpack(array[1:, ::2]), np.from_dlpack(array, copy=True)
    shared += 100
    assert array[1, 2].item() == 106 and copied[1, 2] == 6
    assert torch.from_dlpack(array[0, ::-1]).tolist() == [3, 2, 1, 0]
    assert np.from_dlpack(array[:0]).shape == (0, 4)
    with pytest.raises(BufferError, match="negative stride"):
        array[::-1].__dlpack__(copy=False)
    # The consumer keeps the memory out of the pool.
    del array
    gc.collect()
    ff.zeros((4, 4), device="interpreter")
    assert shared[0].tolist() == [104, 106]


@pytest.mark.parametrize("backend", ["opencl", "webgpu"])
def test_dlpack_says_how_to_leave_a_device_that_cannot_share(backend):
    array = ff.asarray(floats(3), device=backend)
    with pytest.raises(BufferError, match="copy it to the host"):
        array.__dlpack__()
    with pytest.raises(BufferError, match="has to be copied"):
        np.from_dlpack(array, device="cpu", copy=False)
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), floats(3))


def busy():
    """Keeps the current stream from reaching what is queued next for some milliseconds."""
    torch.cuda._sleep(50_000_000)


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[1:], np.s_[3::2]])
def test_cuda_tensors_are_used_in_place(dtype, view):
    # Later rounds take the cached way in.
    for _ in range(3):
        a, b = (torch.randint(50, (1001,), device="cuda").to(dtype) for _ in range(2))
        expected, version = a.clone(), a._version
        expected[view] += b[view]
        add(a[view], b[view], threads=len(a[view]))
        assert torch.equal(a, expected) and a._version > version


@needs_cuda
def test_cuda_tensors_that_overlap_do_not_take_the_plan_of_those_that_do_not():
    for same in (False, True, False, True):
        a, other, out = (torch.ones(64, device="cuda") for _ in range(3))
        write_then_read(a, a.view(64) if same else other, out, threads=64)
        assert out.tolist() == [7 if same else 1] * 64


@needs_cuda
def test_cuda_tensors_mix_with_other_kinds():
    a = torch.ones(4, device="cuda")
    add(a, floats(4), threads=4)
    add(a, ff.asarray(floats(4), device="cuda"), threads=4)
    borrowed = ff.asarray(a)
    add(borrowed, a, threads=4)
    assert a.tolist() == borrowed.numpy().tolist() == [2, 6, 10, 14]


@needs_cuda
def test_an_op_gives_cuda_tensors():
    x = torch.randn(7, 5, device="cuda")
    for _ in range(2):
        result = reverse(x.T)
        assert result.is_cuda and torch.equal(result, x.T.flip(0, 1))
    out = torch.zeros(5, 7, device="cuda").T
    assert reverse(x, out=out) is out and torch.equal(out, x.flip(0, 1))
    assert reverse(x[:0]).shape == (0, 5)


@needs_cuda
def test_launches_follow_the_current_stream_and_stay_in_order():
    total = ff.zeros(256, device="cuda")
    streams = [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()]
    seen = []
    for stream in streams * 2:
        with torch.cuda.stream(stream):
            x = torch.zeros(256, device="cuda")
            busy()
            x += 1
            add(total, x, threads=256)
            add(x, total, threads=256)
            seen.append(x * 1)
    torch.cuda.synchronize()
    assert [x[0].item() for x in seen] == [2, 3, 4, 5, 6, 7]


@needs_cuda
def test_each_thread_keeps_its_own_stream():
    def work(step):
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b = torch.zeros(4096, device="cuda"), torch.zeros(4096, device="cuda")
            for _ in range(300):
                b.fill_(step)
                add(a, b, threads=4096)
                b.zero_()
            return a.unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 5))) == [[300], [600], [900], [1200]]


@needs_cuda
def test_a_warm_launch_can_be_captured_by_pytorch():
    a, b, graph = torch.zeros(64, device="cuda"), torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
    add(a, b, threads=64)
    with torch.cuda.graph(graph):
        add(a, b, threads=64)
    graph.replay()
    graph.replay()
    add(a, b, threads=64)
    assert a.tolist() == [4] * 64


@needs_cuda
@pytest.mark.parametrize("name", SHARED_DTYPES)
def test_dlpack_shares_cuda_memory(name):
    tensor = torch.arange(12, device="cuda").reshape(3, 4).to(getattr(torch, name))[:, 1:]
    back = torch.from_dlpack(ff.asarray(Foreign(tensor)))
    assert back.data_ptr() == tensor.data_ptr() and back.dtype == tensor.dtype and torch.equal(back, tensor)


@needs_cuda
def test_dlpack_orders_the_consumers_stream():
    array, ones = ff.zeros(256, device="cuda"), torch.ones(256, device="cuda")
    add(array, ones, threads=256)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        busy()
        add(array, ones, threads=256)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(array).tolist() == [2] * 256


def add_to_both(a, b, c):
    call = lang.Operands("add_to_both", a=a, b=b, c=c, updates=("a", "b"))
    a, b, c = call.arrays
    for updated in a, b:
        add(updated, c, threads=len(c))
    call.finish()


@pytest.mark.parametrize("kind", KINDS)
def test_an_op_updates_several_arrays(kind):
    with ff.device("interpreter"):
        both = KINDS[kind](floats(2, 3))
        add_to_both(both[0], both[1], both[0])
        with pytest.raises(ValueError, match="'a' and 'b' must not share memory"):
            add_to_both(both[0, :2], both[0, 1:], both[1, :2])
        with pytest.raises(TypeError, match="'b' must be an array"):
            add_to_both(both[0], None, both[1])
        assert on_host(both).tolist() == [[0, 2, 4], [3, 5, 7]]
