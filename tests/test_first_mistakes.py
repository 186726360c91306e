"""What people write who come from NumPy, CUDA, Triton or GLSL, and what they are told."""

import re

import numpy as np
import pytest
import torch
from language.conformance import load_module

import fourfold as ff

HEAD = """import math
from typing import NamedTuple
import numpy as np
class P(NamedTuple):
    mass: f32
    def double(self): ...
@ff.kernel
def other(x: Array[f32]): ...
@ff.kernel
def k(x: {annotation}, p: P = P(1.0)):
    i, v, speed = ff.global_id(), ff.vec3(1.0), 1.0
    {line}
"""


@pytest.fixture(autouse=True)
def _on_the_interpreter():
    with ff.device("interpreter"):
        yield


def compile_error(folder, line="pass", annotation="Array[f32]"):
    with pytest.raises(ff.CompileError) as raised:
        load_module(folder / "k.py", HEAD.format(line=line, annotation=annotation)).k(None, threads=1)
    assert raised.value.span.file_name == "k.py"
    return str(raised.value)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("x[i] = ff.sqr(2.0)", "did you mean 'sqrt'?"),
        ("x[i] = math.sinn(2.0)", "did you mean 'sin"),
        ("x[i] = sped", "did you mean 'speed'?"),
        ("x[i] = rsqrt(2.0)", "write ff.rsqrt, or import it from fourfold"),
        ("x[threadIdx.x] = 0", "use ff.thread_id(axis)"),
        ("x[ff.program_id(0)] = 0", "use ff.block_id(axis)"),
        ("x[i] = ff.mix(0, 1, 0.5)", "use `a + t * (b - a)`"),
        ("x[i] = np.arcsin(x[i])", "use ff.asin"),
        ("x[i] = np.maximum(x[i], 0)", "use max(a, b)"),
        ("t = np.zeros(3)", "use a tuple, or ff.local"),
        ("x[i] = ff.ops.sum(x)", "an op takes whole arrays"),
        ("other(x)", "only the host launches kernels"),
        ("x[i] = x.sum()", "it has shape, size and dtype"),
        ("x[i] = sum(x)", "loop over its indices"),
        ("row, col = ff.global_id()", "ask for one axis at a time"),
        ("x[ff.global_id().x] = 0", "ask for one axis at a time"),
        ("x[ff.global_id] = 0", "call it: ff.global_id()"),
        ("x[i] = x[i] ^ 2", "a power is `**`"),
        ("x[i] = v.r", "it has x, y, z"),
        ("x[i] = v.length()", "write ff.length(v)"),
        ("x[i] = p.double()", "a kernel can't call methods"),
        ("x[i] = ff.length(x[i])", "it takes vectors"),
        ("x[i] = ff.dot(v, v.xy)", "differ in length"),
        ("ff.local(ff.u8, 1)[0] = x[i]", "cast it: u8(...)"),
    ],
)
def test_a_mistake_in_a_kernel_says_what_to_write(tmp_path, line, hint):
    message = compile_error(tmp_path, line)
    assert hint in message and line in message


@pytest.mark.parametrize("annotation", ["Array", "np.ndarray", "ff.DeviceArray", "list[float]"])
def test_another_annotation_for_an_array_points_to_ours(tmp_path, annotation):
    assert re.search(r"hint: .* Array\[f32\]$", compile_error(tmp_path, annotation=annotation))


@ff.kernel
def square(x: ff.Array[ff.f32], out: ff.Array[ff.f32]):
    out[ff.global_id()] = x[ff.global_id()] ** 2


@ff.func
def not_a_kernel(x): ...


def as_op(outputs):
    return ff.torch_op(square, outputs=outputs, threads=lambda x: len(x))(torch.ones(2))


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda: square(np.ones(2), np.ones(2), threads=2), TypeError, ".astype('float32')"),
        (lambda: square(*torch.ones(2, 2).double(), threads=2), TypeError, ".to(torch.float32)"),
        (lambda: square[1, 2], TypeError, "square(..., threads=n)"),
        (lambda: not_a_kernel(1, threads=2), TypeError, "decorate it with @ff.kernel"),
        (lambda: ff.kernel(64), TypeError, "@ff.kernel(block=64)"),
        (lambda: ff.Array[ff.f32, 2], TypeError, "the kernel's indices set its rank"),
        (lambda: ff.vector(ff.u8, 4), TypeError, "give an Array[u8] one more axis"),
        (lambda: ff.zeros(4, 4), TypeError, "ff.zeros((4, 4))"),
        (lambda: ff.softmax, AttributeError, "use ff.ops.softmax"),
        (lambda: ff.jit, AttributeError, "use @ff.kernel"),
        (lambda: as_op(["out"]), TypeError, "outputs= maps each name to a function"),
        (lambda: as_op({"out": torch.empty_like}), TypeError, "such as a lambda"),
        (lambda: as_op({"out": lambda x: x.shape}), TypeError, "must return a new tensor"),
    ],
)
def test_a_mistake_on_the_host_says_what_to_write(mistake, error, text):
    with pytest.raises(error, match=re.escape(text)):
        mistake()


def test_printing_an_array_shows_its_values():
    x = ff.asarray([[1, 2], [3, 4]])
    assert (str(x), f"{x[1, 0]}") == ("[[1 2]\n [3 4]]", "3")
    assert repr(x).startswith("DeviceArray(shape=(2, 2)")


def test_a_shader_has_only_the_users_lines_and_no_needless_work(tmp_path):
    from browser.exporting import export

    kernel = """
@ff.kernel
def k(x: Array[f32], v: ff.vec3):
    i = ff.global_id()
    x[i] = ff.normalize(ff.cross(v, v.zxy - ff.vec3(0, 1, 0)))[i % 3]
"""
    shader = (export(tmp_path, kernel) / "wgsl" / "k.wgsl").read_text()
    assert set(re.findall(r"(\w+\.py):\d", shader)) == {"k.py"}
    assert "- 0.0" not in shader and "] = 0.0" not in shader
