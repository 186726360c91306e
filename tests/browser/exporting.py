"""What the tests of `--host` share."""

import shutil
from pathlib import Path

import pytest

from fourfold.cli import main

HEAD = """import math
from typing import NamedTuple

import fourfold as ff
from fourfold import Array, Const, f16, f32, f64, i32, u8, u32
"""
# Each piece of it ends a comment or a string in some host language, or is code to one of its tools.
AWKWARD_TEXT = 'a */ b ` ``` ${1} "q" \\n </script> @param ??/ {{ 1 }} é \u2028 \u202e \x00 \\'
AWKWARD_DOC = f"{AWKWARD_TEXT}\n```\n#error\n```\n\n    panic!()\nend"


def compile_to(out, source, *flags, status=0):
    with pytest.raises(SystemExit) as stop:
        main(["compile", str(source), "--out", str(out), *flags])
    assert stop.value.code == status


def export(folder, kernels, *flags):
    """The output folder of a file `k.py` with these kernels."""
    (folder / "k.py").write_text(HEAD + kernels, encoding="utf-8")
    compile_to(folder / "out", folder / "k.py", *flags)
    return folder / "out"


def example(name, folder):
    """A copy of one of the examples, to build in."""
    source = Path(__file__).parents[2] / "examples" / name
    return shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("shaders", "main"))


def kernels_named(names, arguments):
    """Each sets `out[0]` to the sum of its other `arguments`, and fails if that is negative."""
    return "".join(
        f"""
@ff.kernel
def {name}(out: Array[i32], {", ".join(f"{each}: i32 = 1" for each in arguments)}):
    {AWKWARD_DOC!r}
    out[0] = {" + ".join(arguments)}
    if out[0] < 0:
        ff.fail(ValueError, {AWKWARD_TEXT!r})
"""
        for name in names
    )
