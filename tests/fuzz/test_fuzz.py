"""A short seeded campaign, the cases that longer ones found, and checks that the fuzzer can find anything."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from fuzz_compare import INTERPRETERS, can_run, check, compare, is_promised
from fuzz_numbers import Undefined
from fuzz_programs import FAMILIES, generate
from fuzz_python import evaluate
from fuzz_shrink import shrink

from fourfold.dsl.build import op
from fourfold.dsl.passes.rules import RULES

HERE = Path(__file__).parent
_SEED = 0
_PARTS = re.split(r"^# === (.*)\n", (HERE / "regressions.txt").read_text(), flags=re.MULTILINE)
REGRESSIONS = dict(zip(_PARTS[1::2], _PARTS[2::2], strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_random_programs_do_what_python_does(shader_device, family):
    cases = (generate(_SEED, number, family) for number in range(100))
    name = shader_device.backend
    case = next(case for case in cases if can_run(case.text, name) and is_promised(case.text, name))
    check(case.text, name)


@pytest.mark.parametrize("number", range(16))
def test_more_random_programs_on_the_interpreter(number):
    case = generate(_SEED + 1, number)
    for way in INTERPRETERS:
        assert compare(case.text, way, case.programs) is None, way


@pytest.mark.parametrize("title", REGRESSIONS)
def test_cases_that_once_failed(device, title):
    for name in INTERPRETERS if device.backend == "interpreter" else (device.backend,):
        if can_run(REGRESSIONS[title], name):
            check(REGRESSIONS[title], name)


_FAULTY = """
@ff.kernel(block=4)
def fuzzed(x: Array[i32]):
    t, s = ff.thread_id(), ff.shared(i32, 4)
    {}

def buffers():
    return dict(x=np.arange(8, dtype=np.int32))

def launch(kernel, x):
    kernel(x, blocks={})
"""


@pytest.mark.parametrize(
    ("statement", "blocks", "reason"),
    [
        ("x[t] = x[t + 5]", 1, "out of bounds"),
        ("x[t] = x[3 - t]", 1, "race"),
        ("x[t] = 1; ff.barrier()", 2, "race"),
        ("s[t] = t; ff.block_sum(t); x[t] = s[0]", 1, "race"),
        ("ff.atomic_add(x, 0, t); ff.atomic_max(x, 0, t)", 1, "race"),
        ("x[t] = s[t]", 1, "unwritten"),
        ("x[t] = t + 2147483645", 1, "overflow"),
        ("x[t] = i32(f32(t) / 3)", 1, "round"),
        ("if t: ff.barrier()", 1, "different places"),
    ],
)
def test_the_oracle_refuses_a_program_with_no_right_answer(statement, blocks, reason):
    with pytest.raises(Undefined, match=reason):
        evaluate(_FAULTY.format(statement, blocks), 4)


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setitem(RULES, "max", [lambda node, values: op("min", *node.args)])
    cases = (generate(_SEED, number, "threads") for number in range(10))
    case, difference = next((c, found) for c in cases if (found := compare(c.text, "optimized", c.programs)))
    small = shrink(case, lambda text: compare(text, "optimized"), difference, seconds=60)
    assert compare(small, "optimized").kind == difference.kind
    assert len(small.partition("def buffers")[0].splitlines()) < 12, small
    monkeypatch.undo()
    check(small, "optimized")


def test_the_script_runs_a_campaign(tmp_path):
    script = HERE.parents[1] / "scripts" / "fuzz"
    command = [sys.executable, script, "--programs", "20", "--devices", "checked", "--jobs", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert int(re.search(r"^checked +(\d+) +0 ", done.stdout, re.MULTILINE)[1]) >= 20
