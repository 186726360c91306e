"""Generated Python modules, run on every device without the kernels' source."""

import dataclasses
import importlib.util
import inspect
import json
import math
import re
import shutil
import typing
from pathlib import Path

import numpy as np
import pytest

import fourfold as ff
from fourfold.cli import main
from fourfold.codegen import manifest

HEAD = "import math\nimport fourfold as ff\nfrom fourfold import Array, Const, f16, f32, i32, u32\n"
THIRD = "@ff.kernel\ndef third(a: Array[ff.f64]):\n    a[0] /= 3.0\n"
KERNELS = '''
@ff.kernel
def axpy(y: Array[f32], x: Array[f32], alpha: f32 = 0.1):
    """y += alpha * x"""
    i = ff.global_id()
    y[i] += alpha * x[i]

@ff.kernel
def add_halves(y: Array[f16], x: Array[f16]):
    i = ff.global_id()
    y[i] += x[i]

@ff.kernel
def write_then_read(y: Array[f32], x: Array[f32]):
    i = ff.global_id()
    y[i] = 10.0
    y[i] += x[i]

@ff.kernel
def write_both(a: Array[f32], b: Array[f32]):
    i = ff.global_id()
    a[i] += 1.0
    b[i] *= 2.0

@ff.kernel
def add_rows(y: Array[f32], x: Array[f32]):
    row, col = ff.global_id(0), ff.global_id(1)
    y[row, col] += x[row, col]

@ff.kernel(block=64)
def row_sum(x: Array[f32], out: Array[f32]):
    total = 0.0
    for col in range(ff.thread_id(), x.shape[1], 64):
        total += x[ff.block_id(), col]
    total = ff.block_sum(total)
    if ff.thread_id() == 0:
        out[ff.block_id()] = total

@ff.kernel
def gather(out: Array[f32], x: Array[f32], index: Array[i32]):
    i = ff.global_id()
    if index[i] < 0:
        ff.fail(ValueError, "a negative index")
    else:
        out[i] = x[index[i]]

@ff.kernel
def stir(out: Array[u32], passes: i32):
    state = u32(1)
    for _ in range(passes):
        state = state * 3 + 1
    out[0] = state

@ff.kernel
def ten(
    out: Array[f32], a: Array[f32], b: Array[f32], c: Array[f32], d: Array[f32],
    e: Array[f32], f: Array[f32], g: Array[f32], h: Array[f32], j: Array[f32],
):
    i = ff.global_id()
    out[i] = a[i] + 2 * b[i] + 3 * c[i] + 4 * d[i] + 5 * e[i] + 6 * f[i] + 7 * g[i] + 8 * h[i] + 9 * j[i]

@ff.kernel(block=4)
def options(
    out: Array[f32], pair: tuple[f32, i32] = (1e-5, -2), low: f32 = -math.inf, on: bool = True,
    N: Const[int] = 7, late: i32 = 3, *, needed: f32,
):
    if ff.global_id() == 0:
        out[0], out[1], out[2], out[3] = pair[0], f32(pair[1]), low, f32(on)
        out[4], out[5], out[6] = f32(N), f32(late), needed
'''


def export(folder, body, *flags):
    """Compile, then take the source away and move the output."""
    (folder / "k.py").write_text(HEAD + body, encoding="utf-8")
    with pytest.raises(SystemExit) as stop:
        main(["compile", str(folder / "k.py"), "--out", str(folder / "first"), *flags])
    assert stop.value.code == 0
    (folder / "k.py").unlink()
    return (folder / "first").rename(folder / "moved élsewhere")


def load(out):
    spec = importlib.util.spec_from_file_location("generated", out / "python" / "k.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def ramp(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).permutation(math.prod(shape)) % 251).reshape(shape).astype(dtype)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return export(tmp_path_factory.mktemp("export"), KERNELS)


@pytest.fixture(scope="module")
def k(out):
    return load(out)


@pytest.fixture
def copy(out, tmp_path):
    return shutil.copytree(out, tmp_path / "copy")


def pretend(monkeypatch, device, **target):
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, **target))


@pytest.fixture
def shaders_only(device, copy, monkeypatch):
    """The module, which on a device that runs shaders has no IR to fall back on."""
    if device.target:
        shutil.rmtree(copy / "ir")
        # These tests make few passes, so even a driver that cuts loops short may run the files.
        pretend(monkeypatch, device, cuts_loops=False, cpu=False)
    return load(copy)


# Running


@pytest.mark.parametrize("size", [0, 1, 1027])
def test_numpy_arrays(shaders_only, size):
    y, x = ramp(size), ramp(size)[::-1]
    expected = y + 2 * x
    shaders_only.axpy(y, x, 2.0, threads=size)
    np.testing.assert_array_equal(y, expected)


def test_warm_launches_take_new_arrays_and_scalars(shaders_only):
    for alpha in (1.0, 2.0, 3.0):
        y = ff.asarray(ramp(100))
        shaders_only.axpy(y, ff.asarray(ramp(100) + alpha), alpha, threads=100)
        np.testing.assert_array_equal(y.numpy(), ramp(100) + alpha * (ramp(100) + alpha))


def test_tensors(device, k):
    import torch

    y = torch.ones(5)
    k.axpy(y, torch.arange(5.0), alpha=2.0, threads=5)
    assert y.tolist() == [1, 3, 5, 7, 9]


@pytest.mark.parametrize("view", [np.s_[:9], np.s_[1:10], np.s_[8:17], np.s_[::3], np.s_[8::-1]])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_views_are_staged_and_their_neighbours_kept(shaders_only, view, dtype):
    expected, x = ramp(27, dtype=dtype), ramp(27, dtype=dtype)[::-1].copy()
    y = ff.asarray(expected)
    for _ in range(2):
        if dtype is np.float32:
            shaders_only.axpy(y[view], ff.asarray(x)[view], 1.0, threads=9)
        else:
            shaders_only.add_halves(y[view], ff.asarray(x)[view], threads=9)
        expected[view] += x[view]
    np.testing.assert_array_equal(y.numpy(), expected)


@pytest.mark.parametrize("width", [1, 6, 8, 64])
def test_any_row_length(shaders_only, width):
    y, x = ramp(5, width), ramp(width, 5)
    expected = y + x.T
    shaders_only.add_rows(y, ff.asarray(x).T, threads=(5, width))
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("width", [1000, 1001])
def test_cooperating_threads(shaders_only, width):
    x, sums = ramp(3, width), np.zeros(3, np.float32)
    shaders_only.row_sum(x, sums, blocks=3)
    np.testing.assert_array_equal(sums, x.sum(axis=1))


def test_the_fastest_entry_point_that_suits_is_run(shader_device, k, out, monkeypatch):
    pretend(monkeypatch, shader_device, cuts_loops=False, cpu=False)
    kernels = manifest.Manifest.from_json((out / "manifest/k.json").read_text()).kernels
    (add_rows,) = (kernel for kernel in kernels if kernel.signature.name == "add_rows")
    general, faster = add_rows.entry_points[shader_device.target.name]
    for width, expected in ((7, general), (12, faster)):
        monkeypatch.setattr(shader_device, "programs", {})
        k.add_rows(ramp(2, width), ramp(2, width), threads=(2, width))
        assert [entry for _, entry in shader_device.programs] == [expected]


def test_a_read_only_alias_is_staged(shaders_only):
    a = ff.asarray(np.array([1, 4], np.float32))
    shaders_only.axpy(a, a, 1.0, threads=2)
    assert a.numpy().tolist() == [2, 8]


@pytest.mark.parametrize("wrap", [np.asarray, ff.asarray])
def test_aliases_that_a_copy_would_change(device, k, wrap):
    a, b = wrap(np.array([1, 4], np.float32)), wrap(np.array([1, 4], np.float32))
    k.write_then_read(a, a, threads=2)
    k.write_both(b, b, threads=2)
    assert (np.asarray(a).tolist(), np.asarray(b).tolist()) == ([20, 20], [4, 10])


@pytest.mark.parametrize("alias", [None, 1, 8, 9])
def test_more_arrays_than_bindings(shaders_only, alias):
    hosts = [ramp(33) + n for n in range(10)]
    arrays = list(map(ff.asarray, hosts))
    if alias:
        arrays[0] = arrays[alias]
    shaders_only.ten(*arrays, threads=33)
    np.testing.assert_array_equal(arrays[0].numpy(), sum(n * hosts[n] for n in range(10)))


def test_a_long_loop_is_never_cut_short(device, k):
    passes, state = 70_000, np.zeros(1, np.uint32)
    try:
        k.stir(state, passes, threads=1)
    except ff.DeviceError:
        assert device.target.cuts_loops
    else:
        assert state[0] == (3 ** (passes + 1) - 1) // 2 % 2**32


def test_failures_are_raised(shaders_only):
    with pytest.raises(ValueError, match=r"a negative index \(in gather, k.py:\d+\)"):
        shaders_only.gather(ramp(2), ramp(2), np.array([0, -1], np.int32), threads=2)


def test_checking_goes_through_the_ir(device, out, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    with pytest.raises(IndexError, match=r"k.py:\d+"):
        load(out).gather(ramp(2), ramp(2), np.array([0, 2], np.int32), threads=2)


def test_a_target_that_was_not_exported_goes_through_the_ir(device, tmp_path):
    module = load(
        export(tmp_path, KERNELS[: KERNELS.index("@ff.kernel\ndef add_halves")], "--target", "metal")
    )
    y = ramp(9)
    module.axpy(y, ramp(9), 1.0, threads=9)
    np.testing.assert_array_equal(y, 2 * ramp(9))


def test_a_wide_type_runs_where_the_device_has_it(device, tmp_path):
    module = load(export(tmp_path, THIRD))
    a = np.ones(1)
    if "f64" in device.limits.wide_types:
        module.third(a, threads=1)
        assert a[0] == 1 / 3
    else:
        with pytest.raises(ff.DeviceError, match="f64"):
            module.third(a, threads=1)


def test_one_wide_kernel_does_not_stop_the_rest_of_its_file(shader_device, tmp_path, monkeypatch):
    module = load(export(tmp_path, THIRD + THIRD.replace("ff.f64", "f32").replace("third", "narrow")))
    pretend(monkeypatch, shader_device, wide_types=frozenset())
    monkeypatch.setattr(shader_device, "programs", {})
    a = np.array([6], np.float32)
    module.narrow(a, threads=1)
    assert a[0] == pytest.approx(2)
    assert not any("fp64" in source for source, _ in shader_device.programs)


def test_an_export_with_subgroups_runs_everywhere(device, tmp_path):
    moved = export(tmp_path, KERNELS, "--subgroups", "--target", "wgsl,opencl")
    assert "enable subgroups;" in (moved / "wgsl/k.wgsl").read_text()
    module, x, sums = load(moved), ramp(3, 500), np.zeros(3, np.float32)
    module.row_sum(x, sums, blocks=3)
    module.axpy(sums, sums, 1.0, threads=3)
    np.testing.assert_array_equal(sums, 2 * x.sum(axis=1))


# The files


def test_a_broken_shader_is_an_error(shader_device, copy, monkeypatch):
    pretend(monkeypatch, shader_device, cpu=False)
    target = shader_device.target
    with (copy / target.name / f"k.{target.extension}").open("a") as file:
        file.write("not a shader\n")
    with pytest.raises(ff.DeviceError, match="compile"):
        load(copy).options(ramp(7), needed=0, threads=1)


def test_a_missing_file_is_named(device, copy):
    folder = device.target.name if device.target and not device.target.cpu else "ir"
    shutil.rmtree(copy / folder)
    with pytest.raises(FileNotFoundError, match=f"{folder}/k"):
        load(copy).options(ramp(7), needed=0, threads=1)


def test_files_are_read_on_import_and_may_have_crlf_and_a_bom(device, copy):
    for file in copy.glob("*/k.*"):
        file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    module, y = load(copy), ramp(3)
    shutil.rmtree(copy)
    module.axpy(y, ramp(3), 1.0, threads=3)
    np.testing.assert_array_equal(y, 2 * ramp(3))


@pytest.mark.parametrize(("text", "words"), [(None, "whole folder"), ('{"format_version": 2}', "not 2")])
def test_a_manifest_that_cannot_be_read(copy, text, words):
    (copy / "manifest/k.json").unlink()
    if text:
        (copy / "manifest/k.json").write_text(text)
    with pytest.raises(ImportError, match=words):
        load(copy)


def test_the_docs_describe_every_field_of_the_manifest(out):
    page = (Path(__file__).parent.parent / "docs/export.md").read_text("utf-8")
    records = filter(dataclasses.is_dataclass, vars(manifest).values())
    assert {f.name for record in records for f in dataclasses.fields(record)} <= set(
        re.findall(r"`(\w+)`", page)
    )
    assert json.loads((out / "manifest/k.json").read_text())["format_version"] == 1


# The functions


def test_defaults_and_keywords(device, k):
    found = np.zeros(7, np.float32)
    k.options(found, needed=9, threads=1)
    np.testing.assert_array_equal(found, np.float32([1e-5, -2, -np.inf, 1, 7, 3, 9]))
    k.options(found, (2.5, 4), on=False, low=0, late=5, needed=6, blocks=1)
    assert found.tolist() == [2.5, 4, 0, 0, 7, 5, 6]


def test_a_constant_left_at_its_default_does_not_shift_later_arguments(k):
    with pytest.raises(TypeError, match="positional"):
        k.options(ramp(7), (1.0, 1), 0.0, True, 8, needed=1, threads=1)


def test_functions_are_typed_and_documented(k):
    assert inspect.signature(k.options).parameters["pair"].default == (1e-5, -2)
    assert typing.get_type_hints(k.options)["pair"] == tuple[float, int]
    assert list(inspect.signature(k.row_sum).parameters) == ["x", "out", "blocks"]
    assert inspect.getdoc(k.axpy).startswith("y += alpha * x\n\nArgs:\n    y: f32 array of rank 1, read and")


@pytest.mark.parametrize(
    ("arguments", "threads", "error", "words"),
    [
        ((ramp(2), ramp(2, dtype=np.int32)), 2, TypeError, "'x' must hold f32"),
        ((ramp(2), ramp(2, 2)), 2, TypeError, "'x' must have rank 1"),
        ((ramp(2), ramp(2), "1"), 2, TypeError, "'alpha'"),
        ((ramp(2), ramp(2)), 3, IndexError, "only 2 elements"),
    ],
)
def test_bad_calls_are_refused_as_by_the_kernel(device, k, arguments, threads, error, words):
    with pytest.raises(error, match=words):
        k.axpy(*arguments, threads=threads)


def test_names_and_docstrings_stay_text(device, tmp_path):
    doc = 'Ends """ \\N{x} \\ */ {{ 1 }}   \x00 é"'
    names = ["_launch", "_fourfold", "float", "annotations", "main", "__file__"]
    body = """
@ff.kernel
def {name}(_launch_: Array[f32], threads: i32, self: f32, blocks: f32 = 0.5, _builtins: f32 = math.inf):
    {doc!r}
    _launch_[0] = min(threads + self + blocks, _builtins)
"""
    module = load(export(tmp_path, "".join(body.format(name=name, doc=doc) for name in names)))
    assert set(module.__all__) == {*names[:-1], "__file___"}
    for function in map(vars(module).get, module.__all__):
        found = np.zeros(1, np.float32)
        function(found, 1, self=2.0, threads=1)
        assert found[0] == 3.5
        assert function.__doc__.startswith(doc + "\n")
        assert typing.get_type_hints(function)["self"] is float
