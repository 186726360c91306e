"""What a type checker and an editor make of a user's program, with fourfold laid out as it is installed."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import jedi
import pytest
import typed_program

import fourfold as ff

ROOT = Path(__file__).parents[1]
# Each line that ends in an error's code must get that error, and no other line may get any.
MISTAKES = """
import fourfold as ff
from fourfold import Array, f32, i32, vec3

@ff.func
def half(x: f32) -> f32:
    return x / 2

@ff.kernel
def k(x: Array[f32], n: Array[i32], v: vec3) -> None:
    i = ff.global_id()
    x[i] = ff.sqr(x[i])  # attr-defined
    x[i] = ff.exp(x[i], 2)  # call-arg
    x[i] = ff.exp(x)  # type-var
    x[i] = half(v)  # arg-type
    x[i] = x[x[i]]  # call-overload
    n[i] = x[i] << 1  # operator
    ff.tile.lod(x, 0, (8, 8))  # attr-defined

k(1, threads=2.5)  # arg-type
ff.ops.sofmax(1)  # attr-defined
ff.ops.softmax(1, dim=0)  # call-arg
ff.ops.add(1)  # call-arg
ff.ops.fft.rfft(1, axis="last")  # arg-type
"""
SETTINGS = """
[mypy]
strict = true
[mypy-scipy.*,transformers.*,tokenizers.*,huggingface_hub.*]
ignore_missing_imports = true
follow_imports = skip
"""
KERNEL = (
    "@ff.kernel\ndef k(x: ff.Array[ff.f32], points: ff.Array[ff.vec3], p: ff.Array[Particle]) -> None:\n    "
)
HEAD = "import typing\nimport fourfold as ff\nclass Particle(typing.NamedTuple):\n    mass: ff.f32\n"
NAMESPACES = [
    "ff",
    "ff.ops",
    *(f"ff.ops.{name}" for name in ("fft", "linalg", "random", "sparse", "special")),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Neither tool can follow an editable install."""
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([ROOT / "scripts" / "linked-package", folder], check=True)
    return folder


def test_strict_mypy_passes_the_examples_and_finds_real_mistakes(site, tmp_path):
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    examples = [path for path in (ROOT / "examples").rglob("*.py") if "shaders" not in path.parts]
    command = [sys.executable, "-m", "mypy", "mistakes.py", typed_program.__file__, *examples]
    environment = os.environ | {"PYTHONPATH": str(site)}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    lines = enumerate(MISTAKES.splitlines(), 1)
    expected = {(f"mistakes.py:{number}", line.split("# ")[1]) for number, line in lines if "# " in line}
    assert set(re.findall(r"(?m)^(.*?): error: .*\[(.*)\]$", run.stdout)) == expected, run.stdout + run.stderr


def test_the_program_that_mypy_passes_also_compiles_and_runs():
    with ff.device("interpreter"):
        assert typed_program.launch_all().shape == (8,)


@pytest.fixture(scope="module")
def script(site):
    project, environment = jedi.Project(site, sys_path=[str(site), *sys.path]), jedi.InterpreterEnvironment()
    return lambda text: jedi.Script(HEAD + text, project=project, environment=environment)


def completions(script, text):
    return {each.name for each in script(text).complete() if not each.name.startswith("_")}


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_an_editor_completes_the_names_that_exist(script, namespace):
    module, found = eval(namespace), completions(script, f"{namespace}.")
    assert found >= set(module.__all__)
    # It also lists a package's modules, imported or not.
    folder = Path(module.__file__).parent
    folders = {"kernels_src", *(path.stem for path in folder.iterdir())}
    assert [name for name in found - folders if not hasattr(module, name)] == []


def test_the_top_level_has_the_whole_language():
    from fourfold.dsl import language, maths

    assert set(maths.__all__) <= set(language.__all__) <= {*ff.__all__, "abs", "max", "min", "pow", "round"}
    for name in language.__all__:
        assert getattr(ff, name) is getattr(language, name)


@pytest.mark.parametrize(
    ("call", "parameters"),
    [
        ("ff.exp", "x"),
        ("ff.clamp", "x low high"),
        ("ff.cross", "a b"),
        ("ff.shared", "type shape"),
        ("ff.tile.load", "array origin shape other"),
        ("ff.ops.tile", "x reps out"),
        ("ff.ops.add", "a b out"),
        ("ff.ops.less", "a b out"),
        ("ff.ops.fft.rfft", "a n axis norm out"),
    ],
)
def test_an_editor_shows_the_parameters(script, call, parameters):
    shown = [[each.name for each in found.params] for found in script(f"{call}(").get_signatures()]
    assert parameters.split() in shown
    assert list(inspect.signature(eval(call)).parameters) == parameters.split()


@pytest.mark.parametrize(
    ("value", "attribute"),
    [("x", "shape"), ("points[0]", "z"), ("q: Particle = p[0]\n    q", "mass"), ("ff.zeros(2)", "numpy")],
)
def test_an_editor_knows_the_attributes_of_values(script, value, attribute):
    assert attribute in completions(script, f"{KERNEL}{value}.")
