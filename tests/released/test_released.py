"""What users rely on: the public names, and files that version 1 wrote. Those are never regenerated."""

import inspect
import runpy
import shutil
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import typer
from write_ops_reference import call_of

import fourfold as ff
from fourfold import Array, Const, f32
from fourfold.cli import main
from fourfold.cli.app import app
from fourfold.dsl.definitions import Func
from fourfold.runtime.fusion.elementwise import Elementwise
from fourfold.runtime.fusion.reduction import Folding
from fourfold.runtime.graphs import Graph
from fourfold.runtime.profiling import Profile
from fourfold.runtime.scalars import Scalar
from fourfold.runtime.tuning import Tuned

HERE = Path(__file__).parent
VERSION1 = HERE / "version1"
# Users never name these classes, but are given their objects.
GIVEN = {
    Func: "derivative",
    Elementwise: "backward kernel result_types returns_tuple",
    Folding: "kernel result_types stages",
    Graph: "replay",
    Profile: "table write_trace",
    Scalar: "set",
    Tuned: "constants load save specialize tune",
}


def described(name, value):
    if isinstance(value, ModuleType):
        for member in value.__all__:
            yield from described(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, type) and issubclass(value, Exception | tuple):
        yield name
    elif isinstance(value, type):
        yield name
        for member in (each for each in dir(value) if not each.startswith("_")):
            yield from described(f"{name}.{member}", getattr(value, member))
    else:
        yield name + (
            call_of(value)
            if inspect.isfunction(value) or hasattr(value, "__wrapped__") or hasattr(value, "__signature__")
            else ""
        )


def public_names():
    yield from described("ff", ff)
    for name in "abs", "max", "min", "pow", "round", "torch_op":
        yield from described(f"ff.{name}", getattr(ff, name))
    for made in ff.DeviceGroup, ff.ops.sparse.coo_array, ff.ops.sparse.csr_array, ff.ops.sparse.csc_array:
        yield made.__name__ + call_of(made)
    for owner, members in GIVEN.items():
        for member in members.split():
            yield from described(f"{owner.__name__}.{member}", getattr(owner, member))
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(["fourfold", name, *(parameter.opts[0] for parameter in command.params)])


def test_the_public_names_are_those_pinned():
    """Add new names to the file. Change a line only in a way that keeps every existing call working."""
    assert sorted(public_names()) == (HERE / "names.txt").read_text("utf-8").splitlines()


def check_the_stored_kernels(module):
    names = runpy.run_path(str(module))
    x = np.random.default_rng(0).standard_normal((5, 24), np.float32)
    y = np.ones(120, np.float16)
    names["axpy"](y, x.ravel(), threads=120)
    np.testing.assert_allclose(y, 1 + 0.5 * x.ravel(), rtol=2**-10)
    picked, rows = np.zeros(2, np.float32), np.int32([4, 1])
    names["sum_rows"](x, rows, picked, blocks=2)
    np.testing.assert_allclose(picked, x[rows].sum(1, np.float64), atol=1e-5)
    with pytest.raises(IndexError, match="no such row"):
        names["sum_rows"](x, rows + 1, picked, blocks=2)
    gram = np.zeros((5, 5), np.float32)
    names["gram"](x, gram, blocks=1)
    np.testing.assert_allclose(gram, x.astype(float) @ x.T, atol=1e-5)


def test_a_version_1_export_runs(device):
    check_the_stored_kernels(VERSION1 / "python" / "stored.py")


def test_version_1_ir_compiles(tmp_path):
    with pytest.raises(SystemExit) as stopped:
        main(["compile", str(VERSION1 / "ir" / "stored.ffir"), "--out", str(tmp_path)])
    assert not stopped.value.code
    check_the_stored_kernels(tmp_path / "python" / "stored.py")


def test_a_version_1_tuning_file_is_used_and_kept_whole(tmp_path):
    @ff.autotune({"EACH": [1, 4]}, threads=lambda x, EACH: len(x) // EACH)
    @ff.kernel
    def fill(x: Array[f32], EACH: Const[int]):
        for k in range(EACH):
            x[ff.global_id() * EACH + k] = EACH

    path, x = Path(shutil.copy(VERSION1 / "tuning.json", tmp_path)), np.zeros(64, np.float32)
    fill.load(path)
    with ff.device("interpreter"):
        fill(x)
    assert (x == 4).all()
    fill.save(path)
    assert "NVIDIA H200" in path.read_text("utf-8")
