"""Input up to the limits compiles with linear work, and input past them is refused with little.

Work is counted in function calls, which no other load on the machine changes.
"""

import cProfile
import gc
import multiprocessing
import os
import runpy
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fourfold as ff
from fourfold.codegen.export import export_module
from fourfold.codegen.targets import TARGETS
from fourfold.dsl import limits
from fourfold.dsl.frontend.kernel import compile_kernel
from fourfold.dsl.text import parse_kernels
from fourfold.dsl.validate import MAX_DEPTH

HEADER = """
@ff.kernel
def k(x: ff.Array[ff.f32], y: ff.Array[ff.f32], a: ff.Array[ff.i8], n: ff.i32):
    i = ff.global_id()
    v = x[i]
"""


def define(path, body, prelude=""):
    path.write_text(f"import fourfold as ff\n{prelude}{HEADER}{textwrap.indent(body, '    ')}\n")
    return runpy.run_path(str(path))["k"]


def read_ir(body):
    return parse_kernels(f"ffir 1\nkernel k(a: i8[?], b: i32[?, ?, ?], n: i32) {{\n{body}\n}}\n")


def export(kernels):
    return export_module("k", "k.py", kernels, list(TARGETS.values()), {})


def calls_made_by(work):
    with cProfile.Profile(builtins=False) as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())


def test_the_manual_states_the_limits():
    manual = (Path(__file__).parents[1] / "docs/language.md").read_text(encoding="utf-8")
    rows = dict(
        line.strip("| ").split(" | ") for line in manual.split("## Limits")[1].splitlines() if " | " in line
    )
    stated = {
        "Nesting": str(limits.MAX_NESTING),
        "Depth of calls": str(limits.MAX_CALL_DEPTH),
        "Nodes that unrolling": f"{limits.MAX_EXPANSION:,}",
        "A source file": f"2^{limits.MAX_SOURCE_BYTES.bit_length() - 1} characters",
    }
    for start, limit in stated.items():
        assert [value for what, value in rows.items() if what.startswith(start)] == [limit]


# Long kernels


def repeated(count, *templates):
    return "".join(text.format(k=k, next=k + 1) + "\n" for text in templates for k in range(count))


LONG = {
    "straight": lambda n: repeated(n, "y[i + {k}] = x[i + {k}] * v"),
    # The barrier keeps the shorter kernel from being coarsened, which would flatter the ratio.
    "branches": lambda n: repeated(n // 2, "if v > {k}.5:\n    v = v * 0.5") + "y[i] = v\nff.barrier()",
    "loops": lambda n: repeated(n // 2, "for j in range(n):\n    v += x[j + {k}]") + "y[i] = v",
    "variables": lambda n: repeated(n // 2, "v{k} = v * {k}.5", "y[i] += v{k}"),
    "chain": lambda n: "c0 = i\n" + repeated(n, "c{next} = c{k} * n + 1") + f"a[i] = c{n}",
}


@pytest.mark.parametrize("shape", LONG)
def test_work_is_linear_in_the_number_of_statements(tmp_path, shape):
    """FOURFOLD_STATEMENTS=10000 measures the promise itself: at most 15 times the work of 1,000.

    A quadratic term that would break it takes the ratio past 10.5 at a tenth of those sizes.
    """

    def work(statements):
        kernel = define(tmp_path / f"k{statements}.py", LONG[shape](statements))
        return calls_made_by(lambda: export([compile_kernel(kernel.definition).kernel]))

    large = int(os.environ.get("FOURFOLD_STATEMENTS", 1000))
    # This loads templates and the library.
    work(2)
    ratio = work(large) / work(large // 10)
    print(f"{shape}: {ratio:.2f}")
    assert ratio <= (15 if large >= 10_000 else 10.5)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_compile_leaves_the_collector_as_it_was(tmp_path, enabled):
    good, bad = (define(tmp_path / f"{name}.py", f"y[i] = {name}") for name in ("v", "unknown"))
    (gc.enable if enabled else gc.disable)()
    try:
        export([compile_kernel(good.definition).kernel])
        with pytest.raises(ff.CompileError):
            compile_kernel(bad.definition)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


# Deep kernels

DEPTH = MAX_DEPTH - 4
DEEP_IR = {
    "clamps": "a[0] = " + "clamp(" * DEPTH + "n" + ", a[1], a[2])" * DEPTH,
    "packed loads": "a[0] = " + "a[" * DEPTH + "n" + "]" * DEPTH,
    "loads in temporaries": "~t0 = n\n" + repeated(60, "~t{next} = a[~t{k}]") + "a[0] = ~t60",
    "strided loads": "a[0] = " + "b[" * DEPTH + "n" + ", 1, 2]" * DEPTH,
    "a condition": "while n > 0 and " + "a[" * (DEPTH - 2) + "n" + "]" * (DEPTH - 2) + " > 0 {\na[0] = 0\n}",
    "choices": "a[0] = " + "".join(f"select(n == {k}, {k * k}, " for k in range(DEPTH)) + "n" + ")" * DEPTH,
}


@pytest.mark.parametrize("case", DEEP_IR)
def test_the_deepest_expressions_export_to_every_target(case):
    exported = export(read_ir(DEEP_IR[case]))
    assert set(exported.manifest.kernels[0].entry_points) == set(TARGETS)
    assert max(map(len, exported.files.values())) < 200_000


def test_the_deepest_blocks_export_or_are_reported():
    loops = repeated(DEPTH // 2, "for j{k} in unroll(4) {{\nif a[j{k}] > n {{") + "a[0] = 1\n" + "}\n" * DEPTH
    (kernel,) = export(read_ir(loops)).manifest.kernels
    assert set(kernel.entry_points) == {"cuda", "metal", "opencl"} and "nests" in kernel.unsupported["wgsl"]


@pytest.mark.parametrize("checked", ["0", "1"])
def test_deep_expressions_mean_what_they_do_in_python(device, tmp_path, monkeypatch, checked):
    def follow(start):
        return "a[" * 12 + start + "]" * 12

    # With checking on, a load that Python would skip is out of bounds.
    body = f"""
total = 0
while i + total < 8 and {follow("i + total")} != 3:
    total += 1
if i + 4 >= 8 or {follow("i + 4")} > 3:
    total += 10
y[i] = total + 100 * ({"".join(f"{k + 1} * i if i == {47 - k} else " for k in range(48))}0) + {follow("i")}
"""
    a, y = np.int8([3, 4, 5, 6, 7, 1, 0, 2]), np.zeros(8, np.float32)
    expected = [0] * 8
    for i in range(8):
        exec(body, {"a": a.tolist(), "y": expected, "i": i})
    monkeypatch.setenv("FOURFOLD_CHECK", checked)
    define(tmp_path / "k.py", body)(y * 0, y, a, 0, threads=8)
    assert y.tolist() == expected


# Refusals

CALLS_THAT_DOUBLE = "@ff.func\ndef f0(x):\n    return x[0]\n" + repeated(
    22, "@ff.func\ndef f{next}(x):\n    return f{k}(x) + f{k}(x)"
)
# A body, what comes before the kernel, and the message. A prelude of None marks IR.
TOO_MUCH = {
    "source": ("pass", "#" * limits.MAX_SOURCE_BYTES, "over the limit"),
    "nesting": ("y[i] = v" + " + v" * 900, "", "nested deeper"),
    "recursion": ("y[i] = f(v)", "@ff.func\ndef f(v):\n    return f(v) + f(v)", "calls itself"),
    "inlining": ("y[i] = f22(x)", CALLS_THAT_DOUBLE, "larger than the limit"),
    "unrolling": ("for j in ff.unroll(range(2**31 - 1)):\n    y[j] = v", "", "larger than the limit"),
    "nested unrolling": (
        "for j in ff.unroll(range(9999)):\n    for m in ff.unroll(range(9999)):\n        v += x[j + m]",
        "",
        "larger than the limit",
    ),
    "a power": ("a[i] = 9**9**9**9", "", "more than 4096 bits"),
    "a long tuple": ("y[i] = TABLE[i]", "TABLE = (0,) * 10**7", "tuple with more than the limit"),
    "a tuple that doubles": ("y[i] = T[i]", "T = 0\nfor _ in range(60): T = T, T", "tuple with more than"),
    "brackets in IR": ("x = " + "(" * 4_000_000, None, "nested deeper"),
    "operators in IR": ("x = 1" + "+1" * 2_000_000, None, "nested deeper"),
}
# About two seconds of Python.
MOST_CALLS = 7_000_000


def allow_another_gibibyte():
    import resource

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30, resource.RLIM_INFINITY))


@pytest.fixture(scope="module")
def worker():
    limit = allow_another_gibibyte if sys.platform == "linux" else None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), limit) as pool:
        yield pool


def calls_to_refuse(case, path):
    body, prelude, message = TOO_MUCH[case]

    def refuse():
        with pytest.raises(ff.CompileError, match=message) as raised:
            read_ir(body) if prelude is None else compile_kernel(define(path, body, prelude).definition)
        assert raised.value.span.line

    return calls_made_by(refuse)


@pytest.mark.parametrize("case", TOO_MUCH)
def test_refusing_takes_little_work_and_memory(worker, tmp_path, case):
    assert worker.submit(calls_to_refuse, case, tmp_path / "k.py").result() < MOST_CALLS
