"""What `kernel.backward` refuses, and that a refusal changes nothing."""

import numpy as np
import pytest

import fourfold as ff
from fourfold import Array, f32, i32


@pytest.fixture(autouse=True)
def _on_the_interpreter():
    with ff.device("interpreter"):
        yield


def ones(*shape):
    return np.ones(shape or 4, np.float32)


@ff.kernel
def overwrites_its_input(x: Array[f32], out: Array[f32]):
    i = ff.global_id()
    out[i] = ff.sin(out[i]) * x[i]  # here


@ff.kernel
def multiplies_in_memory(x: Array[f32], out: Array[f32]):
    out[0] = 1.0
    for k in range(len(x)):
        out[0] *= x[k]  # here


@ff.kernel
def compacts(x: Array[f32], out: Array[f32]):
    slot = i32(ff.atomic_add(out, 3, 1.0))  # here
    out[slot] = x[0]


@ff.kernel
def takes_the_greatest(x: Array[f32], out: Array[f32]):
    ff.atomic_max(out, 0, x[0])  # here


@ff.kernel
def uses_bits(x: Array[f32], out: Array[f32]):
    bits = ff.bitcast(x[0], i32)  # here
    out[0] = ff.bitcast(bits & 0x7FFFFFFF, f32)


@ff.kernel(block=4)
def races(x: Array[f32], out: Array[f32]):
    out[ff.block_id()] = ff.block_sum(x[ff.thread_id()])  # here


@ff.kernel(block=32)
def uses_tiles(x: Array[f32], out: Array[f32]):
    ff.tile.store(out, (0, 0), ff.tile.load(x, (0, 0), (4, 4)))  # here


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (overwrites_its_input, r"what 'out' held before(.|\n)*before=\{'out': copy\}"),
        (multiplies_in_memory, "may have overwritten by then"),
        (compacts, "this atomic's result"),
        (takes_the_greatest, r"can't differentiate ff\.atomic_max"),
        (uses_bits, "the bits of a float"),
        (races, "data race"),
        (uses_tiles, "can't differentiate tiles"),
    ],
)
def test_an_error_at_the_line(kernel, message):
    x, out, dx, dout = (ones(4, 4) if kernel is uses_tiles else ones() for _ in range(4))
    launch = {"blocks" if kernel in (races, uses_tiles) else "threads": 1}
    with pytest.raises(ff.CompileError, match=message) as caught:
        kernel.backward(x, out, grads={"x": dx, "out": dout}, **launch)
    assert caught.value.span.text.endswith("# here")
    assert (dx == 1).all() and (dout == 1).all()


@ff.kernel
def square(x: Array[f32], out: Array[f32], shift: i32 = 0):
    i = ff.global_id()
    out[i] = x[i] * x[i] + shift


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        ({"x": ones()}, ValueError, "an argument that the kernel writes"),
        ({"out": ones(), "x": None}, ValueError, "an argument that the kernel reads"),
        ({"y": ones()}, ValueError, "'y' has no gradient; only x, out have"),
        ({"shift": ones(1)}, ValueError, "'shift' has no gradient"),
        ({"x": ones(3), "out": ones()}, ValueError, r"grads\['x'\] must have shape \(4,\), not \(3,\)"),
        ({"x": np.ones(4), "out": ones()}, TypeError, "must hold f32, not f64"),
        ({"x": [0.0] * 4, "out": ones()}, TypeError, "must be a device array"),
        ({"x": np.broadcast_to(ones(1), 4), "out": ones()}, ValueError, "read-only"),
        ([ones()], TypeError, "must be dicts"),
    ],
)
def test_bad_gradients(grads, error, message):
    with pytest.raises(error, match=message):
        square.backward(ones(), ones(), grads=grads, threads=4)


def test_bad_launches():
    grads = {"x": ones(), "out": ones()}
    with pytest.raises(IndexError, match="reaches 4"):
        square.backward(ones(), ones(), grads=grads, threads=5)
    with pytest.raises(TypeError, match="missing a required argument: 'out'"):
        square.backward(ones(), grads=grads, threads=4)
    for x in (ones(), ff.asarray(ones())):
        with pytest.raises(ValueError, match="'x' and 'out' share memory"):
            square.backward(x, x[::-1], grads=grads, threads=4)
    square.backward(ones(), ones(), grads=grads, threads=0)
    assert (grads["x"] == 1).all()


def test_a_gradient_may_be_another_argument():
    x, both = np.arange(4, dtype=np.float32), ones() * 3
    square.backward(x, ones(), grads={"x": both, "out": both}, threads=4)
    assert both.tolist() == [3, 9, 15, 21]


@ff.kernel
def accumulate(x: Array[f32], work: Array[f32], total: Array[f32]):
    i = ff.global_id()
    work[i] = x[i] * 3.0
    total[i] += work[i] * work[i]


def test_an_accumulator_needs_no_old_values_and_a_workspace_no_gradient():
    dx, dtotal, work = ones(), ones() * 2, ones()
    accumulate.backward(ones(), work, ones(), grads={"x": dx, "total": dtotal}, threads=4)
    assert (dx == 1 + 2 * 18).all() and (dtotal == 2).all() and (work == 1).all()
