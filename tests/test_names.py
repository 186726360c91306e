"""Any legal Python name may name a kernel, an argument, a variable, a function or an array."""

import importlib.util
import keyword
import re
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from fourfold.codegen.export import export_module
from fourfold.codegen.namer import Namer
from fourfold.codegen.targets import CUDA, METAL, OPENCL, TARGETS
from fourfold.dsl.frontend.kernel import compile_kernel
from fourfold.dsl.text import format_kernels, parse_kernels

_RESERVED = """int float double half new this template main asm linux device thread kernel constant local
    target filter self type ref mod loop var let fn array atomic storage uint float4 vec4 f32 i32 u32"""
_BUILTIN = """min max abs select exp expf precise fast metal barrier get_local_id threadIdx make_float4
    as_type fract divide bias printf memcpy va_list cudaStreamDefault cles_khr_int64 NAN INFINITY M_PI
    NULL bitcast A7 function_name inlined_at"""
_OURS = """params local_index group_id group_count native_width status partials slots padding index tid lane
    threads_0 word attempt maximum floor_divide ff_exp ff_min run_Params args scalars stream grid"""
_ODD = "_ __ _x __x __x__ x x_ x_1 x__1 _1 v1 ä a á größe grösse α alpha 数 据 变量 𝐲 x·y"  # noqa: RUF001
_LONG = ["n" * 300, "n" * 300 + "2"]
# Every role gets these. One namer serves all roles, so the targets' own words are tried in only two.
CLASHING = _OURS.split() + _ODD.split() + _LONG
NAMES = _RESERVED.split() + _BUILTIN.split() + CLASHING
_HEADER = "import fourfold as FF\n"


def load(tmp_path, text):
    path = tmp_path / "named.py"
    path.write_text(_HEADER + text, "utf-8")
    spec = importlib.util.spec_from_file_location("named", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return vars(module)


def lines(pattern, names):
    return "".join(pattern.format(name=name, k=k) + "\n" for k, name in enumerate(names))


def as_python_reads(name):
    return unicodedata.normalize("NFKC", name)


# It needs builtins, helpers, shared memory and a status word of the compiler's own, with the names in scope.
_BUSY = """    if IO[0] == -1:
        FF.fail(ValueError, "no")
    FF.atomic_add(IO, 1, FF.block_sum(FF.i32(FF.max(FF.exp(FF.f32(IO[0])), 0.5)) // (IO[0] + 1)))
"""
_BLOCK = 8


def as_scalars(names):
    head = f"def run(IO: FF.Array[FF.i32], {', '.join(f'{name}: FF.i32' for name in names)}):\n"
    return head + _BUSY + "    if FF.thread_id() == 0:\n" + lines("        IO[2 + {k}] = {name}", names)


def as_variables(names):
    first = (
        lines("    {name} = IO[0]", names) + "    if IO[0] == 0:\n" + lines("        {name} += {k}", names)
    )
    last = lines("        IO[2 + {k}] = {name}", names)
    return "def run(IO: FF.Array[FF.i32]):\n" + first + _BUSY + "    if FF.thread_id() == 0:\n" + last


def as_scratch(names):
    """Local and shared arrays take turns."""
    made = "".join(f"    {n} = FF.{('local', 'shared')[k % 2]}(FF.i32, 8)\n" for k, n in enumerate(names))
    first = lines("    {name}[FF.thread_id()] = {k}", names)
    last = "    if FF.thread_id() == 0:\n" + lines("        IO[2 + {k}] = {name}[IO[0]]", names)
    return "def run(IO: FF.Array[FF.i32]):\n" + made + first + _BUSY + last


def as_arrays(names):
    head = f"def run(IO: FF.Array[FF.i32], {', '.join(f'{name}: FF.Array[FF.i32]' for name in names)}):\n"
    return head + _BUSY + "    if FF.thread_id() == 0:\n" + lines("        IO[2 + {k}] = {name}[0]", names)


def as_functions(names):
    body = "    return (N ^ N >> 9) + {k}"
    functions = lines("@FF.func\ndef {name}(N: FF.i32) -> FF.i32:\n" + body, names)
    calls = lines("        IO[2 + {k}] = {name}({name}(IO[0])) - {k}", names)
    head = f"@FF.kernel(block={_BLOCK})\ndef run(IO: FF.Array[FF.i32]):\n"
    return functions + head + _BUSY + "    if FF.thread_id() == 0:\n" + calls


@pytest.mark.parametrize("role", [as_scalars, as_arrays, as_variables, as_scratch, as_functions])
def test_any_name_works_inside_a_kernel(device, tmp_path, role):
    names = NAMES if role is as_variables else CLASHING
    decorator = "" if role is as_functions else f"@FF.kernel(block={_BLOCK})\n"
    run, io = load(tmp_path, decorator + role(names))["run"], np.zeros(2 + len(names), np.int32)
    given = {as_scalars: range(len(names)), as_arrays: [np.int32([k]) for k in range(len(names))]}
    run(io, *given.get(role, ()), blocks=1)
    assert io[1] == _BLOCK**2
    assert dict(zip(names, io[2:], strict=True)) == {name: k for k, name in enumerate(names)}
    (kernel,) = parse_kernels(text := format_kernels([compile_kernel(run.definition).kernel]))
    assert format_kernels([kernel]) == text


_KERNEL = (
    "@FF.kernel\ndef {name}(IO: FF.Array[FF.f32]):\n    IO[FF.global_id()] = FF.max(FF.exp(IO[0]), {k}.0)"
)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    module = load(tmp_path_factory.mktemp("names"), lines(_KERNEL, NAMES))
    return {as_python_reads(name): module[as_python_reads(name)] for name in NAMES}


@pytest.fixture(scope="module")
def exported(kernels):
    compiled = [compile_kernel(kernel.definition).kernel for kernel in kernels.values()]
    return export_module("named", "named.py", compiled, list(TARGETS.values()), {})


def test_the_manifest_names_each_entry_point(exported, kernels):
    assert [kernel.signature.name for kernel in exported.manifest.kernels] == list(kernels)
    for target in TARGETS:
        entries = {k.signature.name: k.entry_points[target][0].name for k in exported.manifest.kernels}
        assert len(set(entries.values())) == len(kernels)
        source = exported.files[exported.manifest.files[target]]
        assert set(entries.values()) <= set(re.findall(r" (\w+)\(\n", source))
        # Those that need no change keep their names, though others would be spelled the same.
        assert all(entries[name] == name for name in ("x", "x_1", "v1", "a", "alpha", "params"))
    compile(exported.files["python/named.py"], "named.py", "exec")


def test_a_file_of_kernels_with_any_names_compiles(exported, shader_device):
    target = shader_device.target.name
    last = exported.manifest.kernels[-1].entry_points[target][0]
    assert shader_device.compile(exported.files[exported.manifest.files[target]], last)


def test_nvrtc_compiles_kernels_with_any_names(exported):
    from fourfold.runtime.drivers.nvrtc import compile_cubin

    cubin = compile_cubin(exported.files["cuda/named.cu"], "sm_90")
    assert all(f"\0{k.entry_points['cuda'][0].name}\0".encode() in cubin for k in exported.manifest.kernels)


@pytest.mark.parametrize("name", ["memcpy", "变量", _LONG[0]], ids=lambda name: name[:9])
def test_a_renamed_kernel_runs(device, kernels, name):
    io = np.zeros(1, np.float32)
    kernels[name](io, threads=1)
    assert io[0] == max(1, list(kernels).index(name))


def issued(target, text):
    """What the namer makes of every word in `text`, at the top level."""
    words = {word for word in re.findall(r"\b[A-Za-z]\w*", text, re.ASCII) if not keyword.iskeyword(word)}
    assert len(words) > 500
    return Namer(target, top_level=True).issue_all(sorted(words)).values()


def clang(*flags, text=""):
    done = subprocess.run(["clang", *flags, "-"], input=text, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


@pytest.mark.clang
def test_no_word_of_clangs_opencl_headers_is_issued():
    flags = "-x", "cl", "-cl-std=CL2.0", "-target", "spir64", "-cl-no-stdinc", "-include", "opencl-c.h"
    names = issued(OPENCL, clang(*flags, "-E", "-dD"))
    clang(*flags, "-fsyntax-only", "-ferror-limit=0", text=lines("__constant int {name} = {k};", names))


@pytest.mark.clang
def test_no_word_of_metals_library_is_issued():
    from harness import toolchain

    header = toolchain.HERE / "include" / "metal_stdlib"
    names = issued(METAL, clang("-x", "c++", "-E", "-dD", "-w", "-include", str(header)))
    uses = lines("constant int {name} = 0; static_assert(sizeof({name}) == 4);", names)
    assert toolchain.load_shader("metal", f"using namespace metal;\n{uses}")


def test_no_word_of_nvrtcs_builtins_is_issued():
    from fourfold.runtime.drivers.nvrtc import compile_cubin

    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    library = next(path for folder in folders for path in Path(folder).rglob("libnvrtc-builtins.so*"))
    names = issued(CUDA, library.read_bytes().decode("latin-1"))
    assert compile_cubin(lines("namespace {name} {{}}", names), "sm_90")
