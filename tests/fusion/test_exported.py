"""What `fourfold compile` makes of fused ops."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fourfold.cli import main

SOURCE = """
import fourfold as ff
from fourfold import Const, f16, f32

@ff.elementwise
def blend(a: f32, b: f16, weight: f32 = 0.5, *, N: Const[int] = 2):
    return a + weight * b * N, a > b

@ff.elementwise
def twice(x):
    return 2 * x

twice_f16 = twice.kernel(f16)

@ff.elementwise
def untyped(x):
    return x

@ff.func
def add(a, b):
    return a + b

total = ff.reduction(add)
"""


def compiled(path, out, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["compile", str(path), "--out", str(out), *flags])
    return stop.value.code


@pytest.mark.drivers_only
def test_each_op_is_exported_or_reported(device, tmp_path, capsys):
    (path := tmp_path / "fused.py").write_text(SOURCE)
    assert compiled(path, tmp_path / "out") == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "'untyped' leaves a type" in said and "'total' picks its kernels" in said
    assert "'twice'" not in said and "'blend'" not in said
    assert "(float4*)" in (tmp_path / "out/cuda/fused.cu").read_text()

    module = runpy.run_path(str(tmp_path / "out/python/fused.py"))
    a, b = np.arange(37, dtype=np.float32), np.full(37, 9, np.float16)
    total, order, doubled = np.zeros_like(a), np.zeros(37, bool), np.zeros_like(b)
    module["blend"](a, b, 3.0, total, order, threads=37)
    module["twice_f16"](b, doubled, threads=37)
    assert_array_equal(total, a + 54)
    assert_array_equal(order, a > 9)
    assert_array_equal(doubled, 2 * b)


def test_exports_repeat(tmp_path):
    (path := tmp_path / "fused.py").write_text(SOURCE)
    assert compiled(path, tmp_path / "out") == 0
    assert compiled(path, tmp_path / "out", "--check") == 0
    assert all("/<fused" not in each.read_text() for each in (tmp_path / "out").rglob("fused.*"))
