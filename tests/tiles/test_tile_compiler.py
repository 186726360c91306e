"""Tiles in the compiler: errors, the text form, and each target's own forms."""

import dataclasses
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_tile_language import check_product, product, whole

import fourfold as ff
from fourfold import Array, bf16, f16, f32, i8, i32, tile
from fourfold.codegen.compiler import compile_module
from fourfold.codegen.targets import METAL, TARGETS, cuda_for
from fourfold.dsl.frontend.kernel import compile_kernel
from fourfold.dsl.text import format_kernels, parse_kernels

EXAMPLES = Path(__file__).parents[2] / "examples"


def ir_of(kernel):
    return compile_kernel(kernel.definition).kernel


def example(file, name):
    return runpy.run_path(str(EXAMPLES / file))[name]


@pytest.mark.parametrize("file", ["matmul.py", "attention.py"])
def test_the_examples_check_themselves(device, file, capsys):
    runpy.run_path(str(EXAMPLES / file), run_name="__main__")
    assert "matches NumPy's" in capsys.readouterr().out


def test_the_examples_fit_every_target():
    kernels = [ir_of(example("matmul.py", "matmul_f32")), ir_of(example("attention.py", "attention_f32"))]
    assert not any(compile_module(kernels, target, "k.py").unsupported for target in TARGETS.values())


def test_the_text_form_keeps_tiles():
    staged = product.specialize(T=f16, A=f32, SHAPE=(16, 16, 8), THREADS=16, FLIPS=(True, False), STAGES=3)
    for kernel in map(ir_of, (staged, example("attention.py", "attention_f32"))):
        assert parse_kernels(format_kernels([kernel]), "k.ffir") == [kernel]


@pytest.mark.parametrize(
    ("architecture", "wanted"),
    [
        (80, ["mma.sync", "ldmatrix", "cp.async.cg"]),
        (90, ["wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg"]),
    ],
)
@pytest.mark.parametrize("which", ["attention", "i8", "bf16"])
def test_nvrtc_compiles_each_architectures_form(architecture, wanted, which):
    from fourfold.runtime.drivers.nvrtc import compile_cubin

    if which == "attention":
        kernel = example("attention.py", "attention_bf16_hopper")
    else:
        types, flips = ((i8, i32), (False, True)) if which == "i8" else ((bf16, bf16), (True, False))
        kernel = product.specialize(T=types[0], A=types[1], SHAPE=(128, 64, 128), THREADS=256, FLIPS=flips)
    module = compile_module([ir_of(kernel)], cuda_for(architecture), "k.py")
    ((general, fast),) = module.entry_points.values()
    assert all(word in module.source for word in wanted)
    assert f"sm_{architecture}" in module.needs
    assert not general.tensor_maps and len(fast.tensor_maps) >= (3 if architecture == 90 else 0)
    assert compile_cubin(module.source, f"sm_{architecture}", fast.options)


def test_f32_stays_off_the_matrix_units():
    kernel = product.specialize(T=f32, A=f32, SHAPE=(128, 64, 16), THREADS=256)
    assert "mma" not in compile_module([ir_of(kernel)], cuda_for(90), "k.py").source


@pytest.fixture
def metal_with_matrices():
    from harness.devices import HostDevice

    with HostDevice("metal-host", dataclasses.replace(METAL, simdgroup_matrices=True), 32) as device:
        yield device
    assert any("simdgroup_multiply_accumulate" in source for source, _ in device.programs)


@pytest.mark.clang
@pytest.mark.parametrize("flips", [(False, False), (True, True)], ids=str)
def test_metals_matrices_give_the_same_product(metal_with_matrices, flips):
    for depth in (0, 16, 32, 83):
        check_product(40, 70, depth, (32, 48, 16), 128, f16, flips=flips)


@pytest.mark.clang
def test_attention_runs_on_metals_matrices(metal_with_matrices, capsys):
    runpy.run_path(str(EXAMPLES / "attention.py"), run_name="__main__")
    assert "matches NumPy's" in capsys.readouterr().out


def mismatched(x: Array[f32]):
    tile.store(x, (0, 0), tile.zeros((4, 8)) + tile.zeros((8, 8)))


def shallow(x: Array[f32]):
    tile.store(x, (0, 0), tile.dot(tile.zeros((4, 8)), tile.zeros((4, 8))))


def private(x: Array[f32]):
    tile.store(x, (ff.thread_id(), 0), tile.zeros((4, 8)))


def divergent(x: Array[f32]):
    if ff.thread_id() == 0:
        tile.store(x, (0, 0), tile.zeros((4, 8)))


def leaving(x: Array[f32]):
    if tile.load(x, (0, 0), (4, 8)) > 0.0:
        return
    x[0, 0] = 1.0


def nested(x: Array[f32]):
    if tile.rows(4) > 1:
        x[0, 0] = tile.sum(tile.cols(4))


def ticketed(x: Array[f32]):
    x[1, tile.cols(4)] = ff.atomic_add(x, (0, 0), tile.zeros((1, 4)))


def crowded(x: Array[f32]):
    tile.store(x, 0, tile.zeros((4, 8)))


def huge(x: Array[f32]):
    tile.store(x, (0, 0), tile.zeros((512, 512)))


def unknown(x: Array[f32]):
    tile.store(x, (0, 0), tile.zeros((len(x), 8)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (mismatched, "tiles of shapes (4, 8) and (8, 8) don't go together"),
        (shallow, "can't add the product of tiles of shapes (4, 8) and (4, 8) to one of shape (1, 1)"),
        (private, "what goes into a tile must be the same for every thread of the block"),
        (divergent, "a tile must be reached by every thread of the block together"),
        (leaving, "the elements of a tile can't leave a loop or kernel one by one"),
        (nested, "this can't be done for each element of a tile"),
        (ticketed, "this can't be done for each element of a tile"),
        (crowded, "a tile of shape (4, 8) does not fit indices of shape (1, 8)"),
        (huge, "a tile of shape (512, 512) is over the limit of 65536 elements"),
        (unknown, "a tile's extent must be an integer known at compile time"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_misuse_is_an_error_at_its_line(function, message):
    with pytest.raises(ff.CompileError) as caught:
        ir_of(ff.kernel(function))
    assert caught.value.message == message
    assert 1 <= caught.value.span.line - function.__code__.co_firstlineno <= 2


def test_a_plain_gather_is_checked_on_the_interpreter():
    @ff.kernel(block=8)
    def run(x: Array[f32], out: Array[f32]):
        tile.store(out, 0, x[0, tile.cols(8)])

    with ff.device("interpreter"), pytest.raises(IndexError, match="'x' is out of bounds"):
        run(np.zeros((4, 4), np.float32), np.zeros(8, np.float32), blocks=1)


@pytest.mark.parametrize("flags", [[], ["--cuda-arch", "90", "--metal-matrices"]], ids=["portable", "flags"])
def test_an_exported_product_runs_from_its_module(device, flags, tmp_path_factory):
    out = tmp_path_factory.getbasetemp() / f"exported_matmul_{len(flags)}"
    if not out.exists():
        command = [
            sys.executable,
            "-m",
            "fourfold",
            "compile",
            str(EXAMPLES / "matmul.py"),
            "--out",
            str(out),
        ]
        subprocess.run([*command, *flags], check=True, capture_output=True, cwd=out.parent)
    assert ("wgmma" in (out / "cuda/matmul.cu").read_text()) == bool(flags)
    name, type = ("matmul_f16_hopper", f16) if device.backend == "cuda" and flags else ("matmul_f32", f32)
    a, b, result = (
        whole(64, 40, dtype=type.dtype),
        whole(40, 56, dtype=type.dtype),
        np.zeros((64, 56), type.dtype),
    )
    runpy.run_path(str(out / "python/matmul.py"))[name](a, b, result, blocks=(1, 1, 8))
    np.testing.assert_array_equal(result, a.astype(float) @ b.astype(float))
