"""What `fourfold compile` makes of fused ops."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fourfold as ff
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
FOLDS = """
import fourfold as ff
from fourfold import i32, u32

@ff.func
def as_step(index, x, start, bonus):
    return u32(x) | 1, u32(x) + u32(start) + u32(index)

@ff.func
def then(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]

@ff.func
def offset(step, count, bonus):
    return step[1] + u32(count * bonus)

@ff.func
def add(a, b):
    return a + b

options = dict(map=as_step, finish=offset, indexed=True)
reduce, scan = ff.reduction(then, **options), ff.scan(then, **options)
reduce_rows = reduce.kernel(i32, i32, 1, per_row="start")
reduce_first, reduce_second = reduce.stages(i32, i32, 1, per_row="start")
scan_first, scan_second = scan.stages(i32, i32, 1, per_row="start")
earlier = ff.scan(add, identity=0, exclusive=True).kernel(i32)
total = ff.reduction(add, identity=0, commutative=True).kernel(i32)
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
    assert "'untyped' leaves a type" in said and "'total' has no named kernel" in said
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


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    (folder / "folds.py").write_text(FOLDS)
    assert compiled(folder / "folds.py", folder / "out") == 0
    return runpy.run_path(str(folder / "out/python/folds.py"))


@pytest.mark.drivers_only
def test_named_reductions_and_scans_fold_rows_in_order(device, folds):
    random = np.random.default_rng(0)
    # A chunk that is left with nothing; rows of whole vectors; more chunks than a block has threads.
    cases = [(1, 1), (2051, 2), (4101, 4)]
    cases += [(1024, 2)] * (device.backend in ("cuda", "interpreter"))
    cases += [(264_001, 259)] * (device.backend in ("cuda", "opencl"))
    for length, chunks in cases:
        x, start = random.integers(0, 999, (2, length), np.int32), np.array([5, 7], np.int32)
        expected = (x + start[:, None] + np.arange(length)).astype(np.uint32)
        for k in range(1, length):
            expected[:, k] += expected[:, k - 1] * (x[:, k] | 1).astype(np.uint32)
        expected += 3 * np.arange(1, length + 1, dtype=np.uint32)
        parts = [np.zeros((2, chunks), np.uint32) for _ in range(2)]
        whole, staged, prefixes = np.zeros(2, np.uint32), np.zeros(2, np.uint32), np.zeros_like(expected)
        folds["reduce_rows"](x, start, 3, whole, blocks=2)
        folds["reduce_first"](x, start, 3, *parts, blocks=(2, chunks))
        folds["reduce_second"](3, *parts, staged, length, blocks=2)
        assert_array_equal([whole, staged], [expected[:, -1]] * 2)
        folds["scan_first"](x, start, 3, *parts, blocks=(2, chunks))
        folds["scan_second"](x, start, 3, *parts, prefixes, blocks=(2, chunks))
        assert_array_equal(prefixes, expected)
        earlier, total = np.ones_like(x), np.ones(2, np.int32)
        folds["earlier"](x, earlier, blocks=2)
        folds["total"](x, total, blocks=2)
        assert_array_equal(earlier, x.cumsum(1) - x)
        assert_array_equal(total, x.sum(1))


@pytest.mark.drivers_only
def test_an_empty_row_gives_the_identity_or_fails(device, folds):
    x, total = np.zeros((2, 0), np.int32), np.ones(2, np.int32)
    folds["total"](x, total, blocks=2)
    assert_array_equal(total, 0)
    with pytest.raises(ValueError, match="nothing to reduce"):
        folds["reduce_rows"](x, total, 3, np.zeros(2, np.uint32), blocks=2)


def test_a_named_kernel_needs_a_matrix():
    @ff.func
    def add(a, b):
        return a + b

    with pytest.raises(ValueError, match="'per_row' names 'y'"):
        ff.reduction(add).kernel(ff.f32, per_row="y")
    with pytest.raises(TypeError, match="must be a matrix"):
        ff.scan(add).stages(ff.f32, per_row="x")


def test_exports_repeat(tmp_path):
    (path := tmp_path / "fused.py").write_text(SOURCE)
    assert compiled(path, tmp_path / "out") == 0
    assert compiled(path, tmp_path / "out", "--check") == 0
    assert all("/<fused" not in each.read_text() for each in (tmp_path / "out").rglob("fused.*"))
