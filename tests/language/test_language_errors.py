"""Whole compile errors, which are the same on every device.

Each case in compile_errors.txt has a name, source and the message. Source that defines no kernel `k` is
the rest of the one that `HEADER` starts, so its first line is line 4.
"""

import inspect
import os
import re
import textwrap
from pathlib import Path

import pytest
from conformance import load_module

import fourfold as ff

HEADER = "@ff.kernel\ndef k(x: Array[f32], n: Array[i32], u: Array[ff.u32]):\n    i = ff.global_id()\n"
CASES = re.findall(
    r"^=== ([^\n]*)\n(.*?)^---\n(.*?)\n(?:\n|\Z)",
    Path(__file__).with_name("compile_errors.txt").read_text(encoding="utf-8"),
    re.MULTILINE | re.DOTALL,
)


def message_of(folder, source):
    text = source if "def k(" in source else HEADER + textwrap.indent(source, "    ")
    kernel = load_module(folder / "k.py", text).k
    # A kernel is compiled before its arguments are looked at.
    with pytest.raises(ff.CompileError) as raised:
        kernel(*[None] * len(inspect.signature(kernel.__wrapped__).parameters), threads=1)
    return str(raised.value).replace(f"{folder}{os.sep}", "")


@pytest.mark.parametrize(("source", "message"), [pytest.param(*case, id=name) for name, *case in CASES])
def test_message(device, tmp_path, source, message):
    assert message_of(tmp_path, source) == message


def chain_of_calls(depth, calls):
    functions = ["@ff.func\ndef f0(x):\n    return x[0]\n"]
    functions += [
        f"@ff.func\ndef f{n + 1}(x):\n    return {' + '.join([f'f{n}(x)'] * calls)}\n" for n in range(depth)
    ]
    return "".join(functions) + f"@ff.kernel\ndef k(x: Array[f32]):\n    x[0] = f{depth}(x)\n"


TOO_LARGE = {
    "a long sum": ("x[i] = " + " + ".join(["x[i]"] * 200), "nested deeper than the limit of 100"),
    "many elifs": ("if i == 0: pass\n" + "elif i == 1: pass\n" * 120, "nested deeper than the limit of 100"),
    "a long comparison": ("n[i] = " + " < ".join(["i"] * 400), "too deeply|nested deeper"),
    "deep calls": (chain_of_calls(30, 1), "is called more than 24 deep"),
    "calls that double": (chain_of_calls(22, 2), "larger than the limit of 50000 nodes"),
    "tuples that double": ("t = (1, 1)\n" + "t = (t, t)\n" * 60, "larger than the limit of 50000 nodes"),
    "nested unrolling": (
        "for a in ff.unroll(range(9999)):\n    for b in ff.unroll(range(9999)):\n        pass",
        "larger than the limit of 50000 nodes",
    ),
    "a huge literal": ("x[i] = 0x" + "f" * 9000, "this number does not fit in f32"),
    "a huge file": ("pass\n#" + "x" * 2**21, "the source file is over the limit"),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_input_past_a_limit_is_refused(tmp_path, case):
    source, pattern = TOO_LARGE[case]
    with ff.device("interpreter"):
        assert re.search(pattern, message_of(tmp_path, source))
