"""Capturing launches and replaying them."""

import gc
import threading
from typing import TypeVar

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import fourfold as ff
from fourfold import Array, f32, i32, u32
from fourfold.bench.processes import load_module
from fourfold.cli.app import app

T = TypeVar("T")
SHIFTING = """
import fourfold as ff

@ff.kernel
def shift(x: ff.Array[ff.f32], amount: ff.f32):
    x[ff.global_id()] += amount
"""


@ff.kernel
def affine(x: Array[f32], scale: f32, shift: f32):
    i = ff.global_id()
    x[i] = x[i] * scale + shift


@ff.kernel
def append(cache: Array[f32], value: f32, position: u32):
    if position >= u32(len(cache)):
        ff.fail(IndexError, "the cache is full")
    else:
        cache[position] = value


def ramp(count=8):
    return np.arange(count, dtype=np.float32)


def test_nothing_runs_until_a_replay_and_launches_keep_their_order(device):
    x = ff.asarray(ramp())
    affine(x, 1.0, 0.0, threads=8)
    with ff.capture() as graph:
        affine(x, 2.0, 0.0, threads=8)
        affine(x, 1.0, 1.0, threads=8)
    assert_array_equal(x.numpy(), ramp())
    graph.replay()
    affine(x, -1.0, 0.0, threads=8)
    graph.replay()
    assert len(graph) == 2
    assert_array_equal(x.numpy(), -(2 * ramp() + 1) * 2 + 1)


def test_ops_clears_copies_and_uploads_are_all_repeated(device):
    x = ff.asarray(ramp())
    with ff.capture() as graph:
        total = ff.ops.add_inplace(ff.zeros(8), x)
        ff.ops.add_inplace(total, ff.ops.add_inplace(ff.asarray(ramp()), x.copy()))
        result = ff.ops.softmax(total)
    for values in (ramp() / 4, -ramp()):
        x[...] = values
        graph.replay()
        weights = np.exp(2 * values.astype(np.float64) + ramp())
        assert_allclose(result.numpy(), weights / weights.sum(), rtol=1e-5)


def test_a_graph_keeps_its_memory_from_later_arrays(device):
    launched, copied = ff.asarray(ramp()), ff.asarray(10 * ramp())
    with ff.capture() as graph:
        result = ff.ops.add_inplace(ff.ops.add_inplace(ff.zeros(8), launched), copied.copy())
    del launched, copied
    gc.collect()
    bystanders = [ff.asarray(np.full(8, -1, np.float32)) for _ in range(32)]
    graph.replay()
    assert_array_equal(result.numpy(), 11 * ramp())
    assert_array_equal([each.numpy() for each in bystanders], -1)


def test_temporaries_share_memory_which_returns_when_the_graph_goes(device):
    x = ff.zeros(3000)
    gc.collect()
    device.pool.release()
    with ff.capture() as graph:
        result = x
        for _ in range(20):
            result = result.copy()
            affine(result, 1.0, 1.0, threads=3000)
    graph.replay()
    del graph
    gc.collect()
    assert x.nbytes <= device.pool.idle_bytes < 2 * x.nbytes
    ff.zeros(3000)
    assert_array_equal(result.numpy(), 20)


def test_scalars_change_between_replays(device):
    cache, position, value = ff.zeros(6), ff.scalar(i32), ff.scalar(f32, 0.5)
    with ff.capture() as graph:
        append(cache, value, position, threads=1)
        ff.ops.scaled_add_inplace(cache, cache, value)
    expected = np.zeros(6)
    for at, number in [(0, 0.5), (3, 0.5), (3, 2.0), (5, -3.0)]:
        position.set(at)
        value.set(number)
        graph.replay()
        expected[at] = number
        expected *= 1 + number
    append(cache, value, position, threads=1)
    expected[5] = -3
    assert_array_equal(cache.numpy(), expected)


def test_a_value_that_does_not_fit_is_refused_before_anything_runs(device):
    cache, position = ff.zeros(8), ff.scalar(i32, 2)
    with ff.capture() as graph:
        affine(cache, 1.0, 1.0, threads=8)
        append(cache, 7.0, position, threads=1)
    position.set(-1)
    with pytest.raises(OverflowError, match="'position' is -1"):
        graph.replay()
    position.set(2)
    graph.replay()
    assert cache.numpy().tolist() == [1, 1, 7, 1, 1, 1, 1, 1]


def test_a_failure_is_raised_after_each_replay_that_reaches_it(device):
    cache, position = ff.zeros(5), ff.scalar(u32)
    with ff.capture() as graph:
        ff.zeros(4)
        append(cache, 1.0, position, threads=1)
    for _ in range(2):
        position.set(4)
        graph.replay()
        ff.synchronize()
        position.set(5)
        graph.replay()
        with pytest.raises(IndexError, match="the cache is full"):
            ff.synchronize()


def test_one_graph_is_replayed_inside_another(device):
    x, shift = ff.zeros(8), ff.scalar(f32)
    with ff.capture() as inner:
        affine(x, 2.0, shift, threads=8)
    with ff.capture() as outer:
        inner.replay()
        inner.replay()
    shift.set(1)
    outer.replay()
    inner.replay()
    assert_array_equal(x.numpy(), 7)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.numpy(),
        lambda x: float(x[0]),
        np.from_dlpack,
        lambda x: ff.ops.softmax(ramp()),
        lambda x: affine(ramp(), 1.0, 1.0, threads=8),
    ],
)
def test_reading_in_a_capture_is_an_error(read):
    with ff.device("interpreter"):
        x = ff.zeros(8)
        with pytest.raises(RuntimeError, match=r"inside ff\.capture"), ff.capture() as graph:
            read(x)
        with pytest.raises(RuntimeError, match="ended cleanly"):
            graph.replay()
        affine(x, 1.0, 1.0, threads=8)
        assert_array_equal(x.numpy(), 1)


def test_misuse_is_explained():
    x, count = ff.zeros(8, device="interpreter"), ff.scalar(i32, 8)
    with pytest.raises(OverflowError, match="does not fit in i32"):
        count.set(2**31)
    with pytest.raises(TypeError, match="must be of type i32"):
        count.set(1.5)
    for read in (bool, float, int, lambda n: n == 8, lambda n: x[:n]):
        with pytest.raises(TypeError, match="only a kernel may read it"):
            read(count)
    with pytest.raises(TypeError, match="takes a type"):
        ff.scalar(3)
    with ff.capture() as graph:
        with pytest.raises(TypeError, match=r"threads must be an integer.*ff\.scalar\(i32, 8\)"):
            affine(x, 1.0, 1.0, threads=count)
        with pytest.raises(TypeError, match="'scale' must be of type f32"):
            affine(x, "1", 1.0, threads=8)
        with pytest.raises(RuntimeError, match="can't nest"), ff.capture():
            pass
    graph.replay()
    assert len(graph) == 0


def test_a_graph_stays_on_one_device(shader_device):
    here, there = ff.zeros(8), ff.zeros(8, device="interpreter")
    with pytest.raises(ff.DeviceError, match="a graph runs on one device"), ff.capture():
        affine(there, 1.0, 1.0, threads=8)
        here.copy()


def test_scalars_in_tuples_and_generic_parameters():
    @ff.kernel
    def mix(out: Array[f32], pair: tuple[f32, f32], number: T):
        out[0] = pair[0] + pair[1] + f32(number)

    out, first, plain = ff.zeros(1, device="interpreter"), ff.scalar(f32), [0.0, 10.0]
    mix(out, (0.0, 0.0), ff.scalar(i32, 3), threads=1)
    with ff.capture() as graph:
        plain[0] = first
        mix(out, plain, first, threads=1)
    plain[1] = 99.0
    first.set(0.25)
    graph.replay()
    assert out.item() == 10.5
    mix(out, (0.0, 0.0), first, threads=1)
    assert out.item() == 0.25


def test_warm_elementwise_functions_and_gradients_are_captured():
    @ff.elementwise
    def scaled(x, factor):
        return x * x * factor

    x, factor = ff.asarray(ramp(), device="interpreter"), ff.scalar(f32, 1.0)
    scaled.backward(scaled(x, factor), x, factor)
    with ff.capture() as graph:
        result = scaled(x, factor)
        slope, _ = scaled.backward(x, x, factor)
    factor.set(3)
    graph.replay()
    assert_array_equal([result.numpy(), slope.numpy()], [3 * ramp() ** 2, 6 * ramp() ** 2])


def test_an_exported_kernel_is_captured_with_the_copies_that_stage_its_arguments(shader_device, tmp_path):
    (tmp_path / "shifting.py").write_text(SHIFTING)
    result = CliRunner().invoke(
        app, ["compile", str(tmp_path / "shifting.py"), "--out", str(tmp_path / "out")]
    )
    assert result.exit_code == 0, result.output
    shift = load_module(tmp_path / "out" / "python" / "shifting.py").shift
    x, amount = ff.zeros(8), ff.scalar(f32)
    shift(x[::2], amount, threads=4)
    with ff.capture() as graph:
        shift(x[::2], amount, threads=4)
    for value in (1, 2):
        amount.set(value)
        graph.replay()
    # A CPU's OpenCL compiles the exported IR, for the strides as they are.
    takes_strides = (shader_device.backend, shader_device.kind) == ("opencl", "cpu")
    assert len(graph) == (1 if takes_strides else 3) and x.numpy().tolist() == [3, 0] * 4


def test_other_threads_run_as_usual_during_a_capture(device):
    x = ff.zeros(8)
    with ff.capture() as graph:
        worker = threading.Thread(target=lambda: affine(x, 1.0, 1.0, threads=8))
        worker.start()
        worker.join()
    assert len(graph) == 0
    assert_array_equal(x.numpy(), 1)


def test_a_long_graph_is_one_submission_on_webgpu(monkeypatch):
    x, batch = ff.zeros(8, device="webgpu"), ff.device("webgpu")._batch
    count = batch.ring.size // batch.alignment + 1
    with ff.capture() as graph:
        for step in range(count):
            affine(x, 1.0, float(step % 3), threads=8)
    ff.synchronize()
    submits, submit = [], batch.submit
    monkeypatch.setattr(batch, "submit", lambda: submits.append(submit()))
    graph.replay()
    assert len(submits) == 1
    assert_array_equal(x.numpy(), (np.arange(count) % 3).sum())


def test_cuda_tensors_in_a_graph_follow_the_current_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and PyTorch for it")
    x = torch.zeros(8, device="cuda")
    with ff.capture() as graph:
        affine(x, 2.0, 1.0, threads=8)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        version = x.fill_(3)._version
        graph.replay()
        assert x._version > version and x.tolist() == [7] * 8
