"""Custom ops, and DLPack with CuPy and JAX."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fourfold as ff
from fourfold import Array, Const, f32

needs_cuda = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs an NVIDIA GPU and PyTorch for it"
)


@ff.elementwise
def gated(x, gate, slope: float = 0.5):
    return (x if x > 0.0 else slope * x) / (1.0 + ff.exp(-gate))


@ff.elementwise
def polar(x, y):
    return ff.sqrt(x * x + y * y), x * y, x > y


@ff.kernel
def row_powers(x: Array[f32], weight: Array[f32], out: Array[f32], POWER: Const[int], bias: f32 = 1.0):
    row = ff.global_id()
    total = bias
    for column in range(x.shape[1]):
        total += weight[column] * x[row, column] ** POWER
    out[row] = total


@ff.kernel
def bump(x: Array[f32], amount: f32):
    x[ff.global_id()] += amount


def softmax_backward(grad, x, axis):
    y = ff.ops.softmax(x, axis)
    return y * (grad - (grad * y).sum(axis, keepdim=True))


gated_op = ff.torch_op(gated)
# Each op, what it means in PyTorch, the shapes of its tensors, and its other arguments.
OPS = {
    "elementwise": (
        gated_op,
        lambda x, gate, slope=0.5: torch.nn.functional.leaky_relu(x, slope) * gate.sigmoid(),
        [(6, 8), (8,)],
        (),
    ),
    "several results": (ff.torch_op(polar), lambda x, y: (x.hypot(y), x * y, x > y), [(6, 1), (6, 8)], ()),
    "kernel": (
        ff.torch_op(
            row_powers, outputs={"out": lambda x: x.new_empty(x.shape[0])}, threads=lambda out: len(out)
        ),
        lambda x, weight, power, bias: x**power @ weight + bias,
        [(6, 8), (8,)],
        (2, 0.25),
    ),
    "function": (ff.torch_op(ff.ops.softmax, softmax_backward), lambda x: x.softmax(-1), [(6, 8)], ()),
}
each_op = pytest.mark.parametrize(("op", "reference", "shapes", "numbers"), OPS.values(), ids=OPS)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def place(request):
    """Where tensors are. What this file tests does not depend on the device that runs CPU tensors."""
    torch.manual_seed(0)
    with ff.device("interpreter"):
        yield request.param


def tensors(shapes, place):
    return [torch.randn(shape, device=place, requires_grad=True) for shape in shapes]


def results_and_gradients(function, inputs, numbers):
    results = function(*inputs, *numbers)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum(result.sin().sum() for result in results if result.is_floating_point())
    return [each.detach() for each in (*results, *torch.autograd.grad(loss, inputs))]


def check(found, reference, inputs, numbers):
    wide = [each.detach().double().requires_grad_() for each in inputs]
    assert_close(
        found, results_and_gradients(reference, wide, numbers), check_dtype=False, rtol=1e-4, atol=1e-5
    )


@each_op
def test_results_and_gradients_match_pytorch(place, op, reference, shapes, numbers):
    inputs = tensors(shapes, place)
    check(results_and_gradients(op, inputs, numbers), reference, inputs, numbers)


@pytest.mark.drivers_only
def test_cpu_tensors_of_any_strides_run_on_any_device(device):
    torch.manual_seed(0)
    x, gate = tensors([(8, 6), (16,)], "cpu")
    inputs = x.T, gate[::2]
    check(results_and_gradients(gated_op, inputs, (0.1,)), OPS["elementwise"][1], inputs, (0.1,))


@each_op
def test_opcheck(place, op, reference, shapes, numbers):
    outcomes = torch.library.opcheck(op, (*tensors(shapes, place), *numbers))
    assert set(outcomes.values()) == {"SUCCESS"}


@each_op
def test_torch_compile_takes_the_whole_graph(place, op, reference, shapes, numbers):
    torch.compiler.reset()
    backend = "aot_eager" if place == "cpu" else "inductor"
    compiled = torch.compile(lambda x, *rest: op(2 * x, *rest), fullgraph=True, backend=backend)
    for rows in (6, 3):
        inputs = tensors([(rows, *shape[1:]) if len(shape) > 1 else shape for shape in shapes], place)
        found = results_and_gradients(compiled, inputs, numbers)
        check(found, lambda x, *rest: reference(2 * x, *rest), inputs, numbers)


@pytest.mark.parametrize("name", ["elementwise", "kernel"])
def test_only_wanted_gradients_are_given(place, name):
    op, reference, shapes, numbers = OPS[name]
    x, other = tensors(shapes, place)
    found = results_and_gradients(lambda other: op(x.detach(), other, *numbers), [other], ())
    check(found, lambda other: reference(x.detach().double(), other, *numbers), [other], ())


def test_narrow_floats_keep_their_type(place):
    x, gate = (each.bfloat16() for each in tensors([(6, 8), (6, 8)], place))
    torch.library.opcheck(gated_op, (x.detach(), gate.detach()), test_utils="test_faketensor")
    assert {each.dtype for each in results_and_gradients(gated_op, [x, gate], ())} == {torch.bfloat16}


def test_defaults_and_keywords(place):
    @ff.elementwise
    def capped(x: f32, cap: float = np.inf, *, TIMES: Const[int] = 2):
        return ff.min(x, cap) * TIMES

    op, x = ff.torch_op(capped), torch.tensor([1.0, 5.0], device=place, requires_grad=True)
    (op(x) + op(x, 3.0, TIMES=10)).sum().backward()
    assert (op(x, TIMES=3).tolist(), x.grad.tolist()) == ([3, 15], [12, 2])


def test_a_given_backward_replaces_the_derived_one(place):
    straight_through = ff.torch_op(gated, backward=lambda grad, x, gate, slope: (grad, None))
    x, gate = tensors([(4,), (4,)], place)
    straight_through(x, gate).sum().backward()
    assert (x.grad.tolist(), gate.grad.tolist()) == ([1] * 4, [0] * 4)
    gated_op(x, gate).sum().backward()
    assert gate.grad.abs().min() > 0


def test_a_kernel_may_mutate_what_it_declares(place):
    op, x = ff.torch_op(bump, mutates=["x"], threads=lambda x: len(x)), torch.zeros(4, device=place)
    torch.library.opcheck(op, (x, 1.0))
    torch.compile(lambda x: op(x, 2.0), fullgraph=True, backend="aot_eager")(x)
    assert x.tolist() == [2] * 4


def test_mistakes_are_explained(place):
    (x,) = tensors([(2, 2)], place)
    like_x = {"weight": lambda x: x.new_zeros(2)}
    with pytest.raises(TypeError, match="needs outputs= or mutates="):
        ff.torch_op(row_powers)
    with pytest.raises(TypeError, match="has no array called 'bias'"):
        ff.torch_op(row_powers, outputs={"bias": torch.empty_like})
    with pytest.raises(TypeError, match="threads asks for 'y'"):
        ff.torch_op(row_powers, outputs=like_x, threads=lambda y: 2)
    with pytest.raises(TypeError, match="writes 'out', so name it"):
        ff.torch_op(row_powers, outputs=like_x, threads=lambda: 2)(x, x[0].clone(), 1)
    with pytest.raises(ValueError, match=r"gradient of 'x' must have shape \(2, 2\)"):
        ff.torch_op(ff.ops.softmax, lambda grad, x, axis: grad[0])(x).sum().backward()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        ff.torch_op(ff.ops.cumsum)(x).sum().backward()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        torch.autograd.grad(gated_op(x, x).sum(), x, create_graph=True)[0].sum().backward()


def test_pytorch_is_loaded_only_for_torch_op(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; from fourfold import *; import fourfold; fourfold.torch_op"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "ff.torch_op needs PyTorch" in run.stderr.splitlines()[-1]


@needs_cuda
@each_op
def test_side_streams(op, reference, shapes, numbers):
    values = tensors(shapes, "cuda")
    results_and_gradients(op, values, numbers)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        inputs = [(each + 1).detach().requires_grad_() for each in values]
        check(results_and_gradients(op, inputs, numbers), reference, inputs, numbers)


@needs_cuda
@each_op
def test_cuda_graphs(op, reference, shapes, numbers):
    inputs, graph, stream = tensors(shapes, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        results_and_gradients(op, inputs, numbers)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        found = results_and_gradients(op, inputs, numbers)
    # These would take the place of any temporary that had gone back to the pool.
    bystanders = [ff.zeros(64, device="cuda") for _ in range(64)]
    ff.synchronize()
    for each in inputs:
        each.detach().normal_()
    graph.replay()
    check(found, reference, inputs, numbers)
    assert not any(each.numpy().any() for each in bystanders)


def test_ddp_on_two_processes_matches_one(tmp_path):
    import ddp_training

    command = [sys.executable, str(Path(ddp_training.__file__)), str(tmp_path)]
    workers = [subprocess.Popen([*command, str(rank)], cwd=tmp_path) for rank in range(2)]
    try:
        start = ddp_training.new_model().state_dict()
        expected = ddp_training.train(ddp_training.new_model(), slice(None))
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
    assert all((start[name] - expected[name]).abs().max() > 1e-3 for name in start)


@needs_cuda
def test_dlpack_both_ways_with_cupy():
    cupy = pytest.importorskip("cupy")
    theirs = cupy.arange(8, dtype="float32")
    bump(ff.asarray(theirs[::2]), 10.0, threads=4)
    ff.synchronize()
    assert theirs.tolist() == [10, 1, 12, 3, 14, 5, 16, 7]
    ours = ff.zeros(4, device="cuda")
    bump(ours, 1.0, threads=4)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.from_dlpack(ours)[1:] *= 3
        stream.synchronize()
    assert ours.numpy().tolist() == [1, 3, 3, 3]


@needs_cuda
def test_dlpack_both_ways_with_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for an NVIDIA GPU")
    ours = ff.asarray(jax.numpy.arange(8, dtype="float32") * 2).copy()
    bump(ours, 1.0, threads=8)
    theirs = jax.numpy.from_dlpack(ours)
    assert ours.device.backend == "cuda" and theirs.device.platform == "gpu"
    assert np.asarray(theirs + 1).tolist() == list(range(2, 18, 2))
