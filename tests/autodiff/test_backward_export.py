"""`fourfold compile --backward`."""

import json
import runpy

import numpy as np
import pytest

from fourfold.cli.app import main

SOURCE = """
import fourfold as ff
from fourfold import Array, f32, i32

@ff.func
def snap(x: f32) -> f32:
    return ff.round(x)

@snap.derivative
def _(x):
    return 1.0

@ff.kernel
def product(x: Array[f32], out: Array[f32], scale: f32 = 1.0):
    i, total = ff.global_id(), scale
    for k in range(x.shape[1]):
        total *= snap(x[i, k])
    out[i] = total

@ff.kernel
def count(out: Array[i32]):
    out[ff.global_id()] = 1
"""


def compile_backward(path, out):
    with pytest.raises(SystemExit) as caught:
        main(["compile", str(path), "--backward", "--out", str(out)])
    return caught.value.code


@pytest.mark.drivers_only
def test_the_exported_gradient_runs(device, tmp_path, capsys):
    (tmp_path / "k.py").write_text(SOURCE)
    assert compile_backward(tmp_path / "k.py", tmp_path / "out") == 0
    assert "'count' has no gradient" in capsys.readouterr().err
    exported = json.loads((tmp_path / "out/manifest/k.json").read_text())
    for target in ("cuda", "wgsl", "metal", "opencl"):
        assert "product_backward" in (tmp_path / "out" / exported["files"][target]).read_text()
    backward = runpy.run_path(str(tmp_path / "out/python/k.py"))["product_backward"]
    x, dx = np.array([[2.1, 3.2, 3.9], [0.1, 5, 1]], np.float32), np.zeros((2, 3), np.float32)
    backward(x, np.zeros(2, np.float32), 2.0, dx, np.ones(2, np.float32), threads=2)
    assert dx.tolist() == [[24, 16, 12], [10, 0, 0]]


def test_nothing_is_written_if_a_kernel_has_no_derivative(tmp_path, capsys):
    (tmp_path / "k.py").write_text(SOURCE.replace("out[i] = total", "ff.atomic_min(out, i, total)"))
    assert compile_backward(tmp_path / "k.py", tmp_path / "out") == 1
    assert "k.py:18: can't differentiate ff.atomic_min" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
