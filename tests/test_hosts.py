"""`fourfold compile --host`: the files, and the C and Rust ones through their own compilers."""

import json
import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
from browser.exporting import AWKWARD_TEXT, compile_to, example, export, kernels_named

from fourfold.codegen.manifest import Manifest

ONE = "@ff.kernel\ndef one(a: Array[f32]):\n    a[ff.global_id()] = 1.0\n"
KERNELS = """
@ff.kernel
def mixed(a: Array[f64], tiny: f32, big: f64, on: bool, pair: tuple[u32, ff.i64]):
    a[ff.global_id()] = big + tiny + pair[1] if on and pair[0] > 1 else 0.0

@ff.kernel
def add_rows(y: Array[f32], x: Array[f32]):
    row, col = ff.global_id(0), ff.global_id(1)
    y[row, col] += x[row, col]

@ff.kernel(block=64)
def total(x: Array[f32], out: Array[f32]):
    out[ff.global_id()] = ff.block_sum(x[ff.global_id()])
    if len(x) == 3:
        ff.fail(IndexError, "three")

@ff.kernel
def ten(
    out: Array[f32], a: Array[f32], b: Array[f32], c: Array[f32], d: Array[f32],
    e: Array[f32], f: Array[f32], g: Array[f32], h: Array[f32], j: Array[f32],
):
    i = ff.global_id()
    out[i] = a[i] + b[i] + c[i] + d[i] + e[i] + f[i] + g[i] + h[i] + j[i]

@ff.kernel
def nothing():
    pass
"""
GRIDS = {
    1: [(0,), (1,), (1025,), (2**24 + 3,), (2**31 - 1,), (-1,)],
    2: [(3, 5), (70_000, 999), (2**31 - 1, 0), (2**31 - 1, 2**31 - 1), (0, -1)],
}
STRICT = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")
STRUCT_CODES = {"i32": "i", "u32": "I", "f32": "f", "i64": "q", "u64": "Q", "f64": "d"}


def output_of(*command, status=0):
    assert shutil.which(command[0]), f"{command[0]} is missing; scripts/test says how to get it"
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def run_c(out, body, *compiler):
    source = out / "main.c"
    source.write_text(
        f'#include <stdio.h>\n#include "c/k.h"\n#include "c/k.h"\nint main(void) {{\n{body}\n}}\n'
    )
    output_of(*(compiler or ("clang", "-std=c11")), *STRICT, source, "-o", out / "main")
    return output_of(out / "main")


def run_rust(out, body):
    source = out / "main.rs"
    source.write_text(f'#![forbid(unsafe_code)]\n#[path = "rust/k.rs"]\nmod k;\nfn main() {{\n{body}\n}}\n')
    output_of("rustc", "--edition=2021", "-Dwarnings", source, "-o", out / "main")
    return output_of(out / "main")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return export(tmp_path_factory.mktemp("hosts"), KERNELS, "--host", "c,rust")


def entries(out):
    """Each entry point's kernel, label and manifest entry, and the names of its struct's members."""
    for kernel in Manifest.from_json((out / "manifest/k.json").read_text()).kernels:
        for target, points in kernel.entry_points.items():
            for label, entry in zip((target, f"{target}_wide_rows"), points, strict=False):
                names = [
                    "_".join(map(str, (f.argument, *f.path))) if f.holds == "scalar" else f.name
                    for f in entry.parameters
                ]
                yield kernel.signature, label, entry, names


def expected_groups(signature, entry):
    for grid in GRIDS[signature.grid_rank]:
        is_refused = min(grid) < 0 or np.prod(grid) > signature.max_grid
        yield grid, None if is_refused else (0, 0) if 0 in grid else entry.dispatch.groups(grid)


def binding_of(entry, kind):
    return next((binding.binding for binding in entry.bindings if binding.kind == kind), None)


def packed(entry):
    """The parameter block whose fields hold 1, 2, 3 and so on."""
    block = bytearray(entry.parameters_size)
    for value, field in enumerate(entry.parameters, 1):
        struct.pack_into(f"<{STRUCT_CODES[field.type]}", block, field.offset, value)
    return block


@pytest.mark.parametrize("compiler", [("clang", "-std=c11"), ("clang++", "-xc++", "-std=c++11")], ids=str)
def test_the_c_header_matches_the_manifest(out, compiler):
    lines = ["uint32_t groups[2];"]
    for signature, label, entry, members in entries(out):
        name, status = f"k_{signature.name}_{label}", binding_of(entry, "status")
        lines.append(
            f"{{ static {name}_params p; unsigned char want[] = {{{str(list(packed(entry)))[1:-1]}}};"
        )
        lines += [f"p.{member} = {value};" for value, member in enumerate(members, 1)]
        facts = [
            "sizeof p == sizeof want && !__builtin_memcmp(&p, want, sizeof p)",
            f'!__builtin_strcmp({name}.name, "{entry.name}")',
            f'!__builtin_strcmp({name}.options, "{" ".join(entry.options)}")',
            f"{name}.group_size == {entry.dispatch.group_size}",
            f"{name}.shared_bytes == {entry.shared_bytes}",
            f"{name}.parameters_binding == {binding_of(entry, 'parameters')}",
            f"{name}.status_binding == {-1 if status is None else status}",
            f"{name}.failure_count == {len(entry.failures)}",
            *(f"{name}_binding_{array} == {b.binding}" for b in entry.bindings for array in b.arrays),
        ]
        for number, (grid, groups) in enumerate(expected_groups(signature, entry)):
            lines.append(f"int32_t grid{number}[] = {{{', '.join(map(str, grid))}}};")
            call = f"fourfold_groups(&{name}, grid{number}, groups)"
            facts.append(
                f"{call} && groups[0] == {groups[0]} && groups[1] == {groups[1]}" if groups else f"!{call}"
            )
        lines += [*(f"assert({fact});" for fact in facts), "}"]
    lines.append('printf("%d", k_add_rows_wgsl_wide_rows_row_multiple_x);')
    assert run_c(out, "\n".join(lines), *compiler) == "4"


def test_the_rust_module_matches_the_manifest(out):
    lines = []
    for signature, label, entry, members in entries(out):
        status = binding_of(entry, "status")
        lines.append(f"{{ use k::{signature.name}::{label}::*; let mut p = Params::default();")
        equal = [("std::mem::size_of::<Params>()", entry.parameters_size)]
        for value, (member, field) in enumerate(zip(members, entry.parameters, strict=True), 1):
            lines.append(f"p.{member} = {value}{field.type};")
            equal.append((f"&p.{member} as *const _ as usize - &p as *const _ as usize", field.offset))
        equal += [
            ("p.to_bytes()", list(packed(entry))),
            ("ENTRY_POINT.name", json.dumps(entry.name)),
            ('ENTRY_POINT.options.join(" ")', json.dumps(" ".join(entry.options))),
            ("ENTRY_POINT.group_size", entry.dispatch.group_size),
            ("ENTRY_POINT.parameters_binding", binding_of(entry, "parameters")),
            ("ENTRY_POINT.status_binding", "None" if status is None else f"Some({status})"),
            ("ENTRY_POINT.failures.len()", len(entry.failures)),
            *((f"BINDING_{array.upper()}", b.binding) for b in entry.bindings for array in b.arrays),
            *(
                (f"ENTRY_POINT.groups({list(grid)})", f"Some({list(groups)})" if groups else "None")
                for grid, groups in expected_groups(signature, entry)
            ),
        ]
        lines += [*(f"assert_eq!({found}, {expected});" for found, expected in equal), "}"]
    lines.append('print!("{}", k::add_rows::wgsl_wide_rows::ROW_MULTIPLE_X);')
    assert run_rust(out, "\n".join(lines)) == "4"


def test_any_name_and_text_works_in_c_and_rust(tmp_path):
    names = [
        "self",
        "Self",
        "mod",
        "int",
        "std",
        "u32_",
        "EntryPoint",
        "_",
        "größe",
        "große",
        "gröse",
        "grose",
    ]
    arguments = ["type", "crate", "struct", "new", "errno", "NULL", "NULL_", "EOF", "threads", "padding", "λ"]
    out = export(tmp_path, kernels_named(names, arguments), "--host", "c", "--host", "rust")
    c = """k_self_wgsl_params p;
        p.struct_ = p.NULL_ = p.type = 0;
        puts(k_int_cuda.failures[p.type].message);"""
    assert run_c(out, c) == run_c(out, c, "clang++", "-xc++") == AWKWARD_TEXT.partition("\0")[0] + "\n"
    rust = """let zero = k::self_::wgsl::Params::default().type_;
        print!("{}{}", zero, k::mod_::cuda::ENTRY_POINT.failures[0].message);"""
    assert run_rust(out, rust) == f"0{AWKWARD_TEXT}"
    assert "running 0 tests" in output_of("rustdoc", "--test", "--edition=2021", out / "rust/k.rs")


def test_the_headers_of_several_files_go_together(tmp_path):
    for name in ("k.py", "2nd é/k.v1.py", "2nd é/k.v2.py"):
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_text(f"import fourfold as ff\nfrom fourfold import Array, f32\n{ONE}")
    compile_to(tmp_path / "out", tmp_path / "src", "--host", "c")
    others = [flag for path in (tmp_path / "out/c").glob("*/*.h") for flag in ("-include", path)]
    body = "puts(k_one_cuda.name); puts(v2nd_e_k_v1_one_cuda.name); puts(v2nd_e_k_v2_one_cuda.name);"
    assert run_c(tmp_path / "out", body, "clang", *others).split() == ["one"] * 3


@pytest.mark.skipif("opencl" not in os.environ.get("FOURFOLD_TEST_DEVICES", "opencl"), reason="needs OpenCL")
def test_the_c_example_runs_opencl_without_python(tmp_path):
    folder = example("native", tmp_path)
    compile_to(folder / "shaders", folder / "stats.py", "--host", "c")
    library = ("-framework", "OpenCL", "-Wno-deprecated") if sys.platform == "darwin" else ("-lOpenCL",)
    output_of("clang", *STRICT, folder / "main.c", *library, "-o", folder / "main")
    x = np.random.default_rng(0).normal(size=(3, 101))
    command = (folder / "main", folder / "shaders/opencl/stats.cl", 101)
    np.testing.assert_allclose(
        np.float64(output_of(*command, *x.flat).split()), np.linalg.norm(x, axis=1), 1e-6
    )
    x[1, 70] = np.nan
    assert "ValueError: x holds a NaN (stats.py:" in output_of(*command, *x.flat, status=1)


def test_the_manifest_says_what_each_file_needs(out, tmp_path):
    needs = json.loads((out / "manifest/k.json").read_text())["needs"]
    assert (needs["opencl"], needs["wgsl"], needs["metal"]) == (["f64", "i64"], [], ["subgroups"])
    faster = export(tmp_path, KERNELS, "--subgroups", "--target", "wgsl")
    assert json.loads((faster / "manifest/k.json").read_text())["needs"] == {"wgsl": ["subgroups"]}
    assert {entry.options for _, _, entry, _ in entries(faster)} == {("subgroups",)}


@pytest.mark.parametrize(("host", "file"), [("js", "js/k.js"), ("c", "c/k.h"), ("rust", "rust/k.rs")])
def test_host_files_are_checked_and_removed_like_the_rest(tmp_path, capsys, host, file):
    out, source = export(tmp_path, ONE, "--host", "JS, c", "--host", "rust"), tmp_path / "k.py"
    compile_to(out, source, "--host", "js,c,rust", "--check")
    with (out / file).open("a") as stream:
        stream.write("// edited\n")
    compile_to(out, source, "--host", "js,c,rust", "--check", status=1)
    assert f"changed: {out / file}" in capsys.readouterr().err
    others = ",".join({"js", "c", "rust"} - {host})
    compile_to(out, source, "--host", others, "--check", status=1)
    assert f"stale: {out / file}" in capsys.readouterr().err
    compile_to(out, source, "--host", others)
    assert not (out / host).exists()
    (out / host).mkdir()
    (out / file).write_text("mine")
    compile_to(out, source, "--host", host, status=1)
    assert (out / file).read_text() == "mine"


def test_a_file_with_no_wgsl_gets_no_javascript(tmp_path):
    assert not (export(tmp_path, ONE.replace("f32", "f64"), "--host", "js") / "js").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [(("--host", "go"), "js, c, rust"), (("--host", "js", "--target", "cuda"), "add wgsl")],
)
def test_bad_hosts_are_refused(tmp_path, capsys, flags, words):
    compile_to(tmp_path / "out", tmp_path, *flags, status=2)
    assert words in capsys.readouterr().err
