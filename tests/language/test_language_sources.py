"""Where kernels are written, how their files are saved, and what users call things."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from conformance import load_module

import fourfold as ff

RESERVED = {
    "C and C++": """
        auto case char const default do double enum extern float goto int long register short signed sizeof
        static struct switch typedef union unsigned void volatile new delete this template typename operator
        namespace using true false NULL nullptr xor bitand compl asm main printf errno linux unix
    """,
    "CUDA": """
        threadIdx blockIdx blockDim gridDim warpSize float4 make_float4 __syncthreads __global__ expf
        atomicAdd
    """,
    "WGSL": """
        fn let var loop alias override discard target filter self type set ref mod std shared storage
        uniform array atomic vec4 vec4f select bitcast workgroupBarrier _ __x enable
    """,
    "Metal": """
        thread device constant kernel fragment vertex threadgroup half metal simd_sum as_type uint ushort
    """,
    "OpenCL": """
        local private pipe read_only restrict get_global_id barrier vload4 uchar size_t M_PI INFINITY NAN
        FLT_MAX CLK_LOCAL_MEM_FENCE cl_khr_fp64 image2d_t
    """,
    "builtins and likely inventions": """
        abs min max exp sqrt floor clamp dot length fma round len params status gid i32 u32 f32 t result
        lane a_1 a__1 a_ x_shape_0 x_0 floordiv_i32 ff_params
    """,
    "not ASCII": """
        größe gr__e π λ_1 変数 变量 é e_ ñandú 𠮷
    """,
}
DOUBLE = """\
@ff.kernel
def double(x: Array[f32]):
    '''Größe: twice the value.'''
    if x[0] > 0:  # é
        x[0] = (
            x[0] * 2
        )
"""


def doubles(kernel):
    x = np.float32([21])
    kernel(x, threads=1)
    return x[0] == 42


def test_reserved_words_as_variables(device, tmp_path):
    names = [name for words in RESERVED.values() for name in words.split()]
    lines = ["@ff.kernel", "def main(x: Array[ff.i32], y: Array[ff.f32]):", "    i = ff.global_id()"]
    lines += [f"    {name} = x[i] + {number}" for number, name in enumerate(names)]
    # Assigned in a loop, so that each stays a variable while the target's own names are needed.
    lines += ["    for k in range(x[i]):", *(f"        {name} ^= {name} >> 1" for name in names)]
    lines += ["        y[i] = ff.max(ff.floor(ff.sqrt(y[i] * y[i])), ff.abs(ff.exp(y[i] - y[i])))"]
    lines += [f"    x[i] = ff.min(x[i] // 3, 0) + sum(({', '.join(names)}))"]
    x, y = np.int32([0, 1]), np.float32([0.5, 0.5])
    load_module(tmp_path / "names.py", "\n".join(lines)).main(x, y, threads=2)
    assert x.tolist() == [sum(range(len(names))), sum(n + 1 ^ n + 1 >> 1 for n in range(len(names)))]
    assert y.tolist() == pytest.approx([0.5, 1])


@pytest.mark.parametrize("group", RESERVED)
def test_reserved_words_as_kernels_functions_arguments_and_arrays(device, tmp_path, group):
    words = RESERVED[group].split()
    kernel, array, scalar, shared, local, function, parameter, field = words[:: len(words) // 8][:8]
    text = f"""
        import typing
        Struct = typing.NamedTuple("Struct", [("{field.lstrip("_")}", ff.i32)])

        @ff.func
        def {function}({parameter}):
            for _k in range(3):
                {parameter} += {parameter} // 2
            return {parameter}

        @ff.kernel(block=4)
        def {kernel}({array}: Array[ff.i32], {scalar}: ff.i32, s: Struct):
            {shared}, {local} = ff.shared(ff.i32, 4), ff.local(ff.i32, 4)
            {local}[{array}[ff.global_id()]] = {function}({scalar} + ff.thread_id())
            {shared}[ff.thread_id()] = {local}[1]
            ff.barrier()
            {array}[ff.global_id()] = {shared}[3 - ff.thread_id()] + ff.block_sum(s[0])
    """
    x = np.int32([1, 1, 0, 1])
    run = getattr(load_module(tmp_path / "names.py", textwrap.dedent(text)), kernel)
    run(**{array: x, scalar: 8}, s=(100,), blocks=1)
    assert x.tolist() == [436, 400, 428, 427]


def test_docstrings_and_file_names_stay_text(device, tmp_path):
    hostile = '*/ #error "x" /* {{ 1 }} {% if %} \0 \x0c \u2028 \x85 \r é \ud800 ??/\n#error y \\\n */ """ \\'
    text = f"""
        @ff.func
        def twice(v):
            {hostile!a}
            return v * 2  # */ #error \\

        @ff.kernel
        def double(x: Array[f32]):
            {hostile!a}
            if x[0] < 0:
                ff.fail(ValueError, {hostile!a})
            x[0] = twice(x[0])  # ??/
    """
    assert doubles(load_module(tmp_path / "my 'kernels' é #1 {{x}}.py", textwrap.dedent(text)).double)


SAVED_AS = {
    "CRLF": DOUBLE.replace("\n", "\r\n").encode(),
    "BOM": DOUBLE.encode("utf-8-sig"),
    "Latin-1": ("# coding: latin-1\n" + DOUBLE).encode("latin-1"),
    "tabs": DOUBLE.replace("    ", "\t").encode(),
    "no final newline": DOUBLE.rstrip().encode(),
    "form feed": ("\x0c\n'\u2028'\n" + DOUBLE).encode(),
    "indented": (
        "if True:\n" + textwrap.indent(DOUBLE, "  ").replace("   x[0] * 2", "\n# left\nx[0] * 2")
    ).encode(),
    "postponed annotations": ("from __future__ import annotations\n" + DOUBLE).encode(),
    "one line": b"def double(x: 'Array[f32]'): x[0] *= 2; pass\ndouble = ff.kernel(double)",
    "redefined": (DOUBLE.replace("* 2", "* 3") + DOUBLE).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(tmp_path, form):
    with ff.device("interpreter"):
        assert doubles(load_module(tmp_path / "saved.py", SAVED_AS[form]).double)


def test_postponed_annotations_may_name_locals(tmp_path):
    text = """
        from __future__ import annotations

        def make(element, factor):
            @ff.kernel
            def double(x: Array[element]):
                x[0] *= factor
            return double
    """
    with ff.device("interpreter"):
        assert doubles(load_module(tmp_path / "factory.py", textwrap.dedent(text)).make(ff.f32, 2))


def test_a_kernel_keeps_the_source_that_it_was_defined_with(tmp_path):
    first = load_module(tmp_path / "edited.py", DOUBLE).double
    second = load_module(tmp_path / "edited.py", DOUBLE.replace("* 2", "* 2 + 1")).double
    with ff.device("interpreter"):
        assert doubles(first) and not doubles(second)


def test_a_file_that_changed_before_its_kernel_was_defined(tmp_path):
    text = "def make():\n" + textwrap.indent(DOUBLE, "    ") + "    return double\n"
    module = load_module(tmp_path / "edited.py", text)
    (tmp_path / "edited.py").write_text(
        text.replace("x: Array[f32]", "x: Array[f32], y: f32"), encoding="utf-8"
    )
    with pytest.raises(ff.CompileError, match="the file has changed since it was imported"):
        doubles(module.make())


@pytest.mark.drivers_only
def test_a_kernel_typed_in_ipython(device, tmp_path):
    cells = [
        "import numpy as np, fourfold as ff\nfrom fourfold import Array, f32",
        f"device = ff.device({str(device)!r})",
        "@ff.func\ndef step(v):\n    return v + 1",
        "%time pass\n@ff.kernel\ndef run(x: Array[f32]):\n    x[0] = step(x[0])",
        "x = np.float32([1])\nwith device: run(x, threads=1)",
        "@ff.func\ndef step(v):\n    return v * 21",
        "with device: run(x, threads=1)\nprint('result', x[0])",
    ]
    script = (
        "from IPython.core.interactiveshell import InteractiveShell\n"
        f"shell = InteractiveShell.instance(ipython_dir={str(tmp_path)!r})\n"
        f"for cell in {cells!r}: shell.run_cell(cell, store_history=True).raise_error()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert "result 42.0" in done.stdout, done.stdout + done.stderr


def test_a_kernel_with_no_source_says_what_to_do(device):
    names = {"ff": ff, "Array": ff.Array, "f32": ff.f32}
    exec(DOUBLE, names)
    with pytest.raises(ff.CompileError) as raised:
        doubles(names["double"])
    assert str(raised.value) == (
        "<string>:1: Python can't find the source of 'double'\n"
        "hint: define it with a plain `def` in a .py file, a notebook or IPython; "
        "code from exec() or an old interactive prompt keeps no source"
    )


def test_only_a_plain_function_can_be_decorated():
    for decorator in (ff.func, ff.kernel):
        for thing in (lambda x: x, print, "k"):
            with pytest.raises(TypeError, match="expected a function defined with `def`"):
                decorator(thing)


def test_the_manuals_examples_run(device, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert load_module(tmp_path / "manual.py", "\n".join(examples)).out.tolist() == [1000] * 4
