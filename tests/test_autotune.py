"""`ff.autotune`: defaults, the search, the file, and export."""

import json
import runpy
from pathlib import Path
from typing import TypeVar

import numpy as np
import pytest
import torch

import fourfold as ff
from fourfold import Array, Const, f16, f32, i32
from fourfold.cli import main

T = TypeVar("T")
pytestmark = pytest.mark.drivers_only


@ff.kernel(block="BLOCK")
def doubled(x: Array[T], out: Array[T], BLOCK: Const[int] = 16, FAULT: Const[str] = "", *, shift: f32 = 0.0):
    assert FAULT != "refused"
    i = ff.block_id() * BLOCK + ff.thread_id()
    if FAULT == "fails":
        ff.fail(IndexError, "out of luck")
    if FAULT == "huge":
        scratch = ff.shared(f32, 2**18)
        scratch[ff.thread_id()] = 0.0
        ff.barrier()
        shift += scratch[0]
    if i < len(x) - (FAULT == "short"):
        out[i] = x[i] * (2.01 if FAULT == "inexact" else 2.0) + shift


@ff.kernel
def accumulate(x: Array[i32], total: Array[i32], STEP: Const[int]):
    for k in ff.unroll(range(STEP)):
        total[STEP * ff.global_id() + k] += x[STEP * ff.global_id() + k]


def tuned(candidates=None, **options):
    grid = lambda x, BLOCK: -(-len(x) // BLOCK)  # noqa: E731
    return ff.autotune(candidates or {"BLOCK": [8, 16, 32]}, blocks=grid, **options)(doubled)


def arrays(size=100):
    return np.arange(size, dtype=np.float32), np.zeros(size, np.float32)


def entry(device, /, **changes):
    usual = {
        "kernel": "doubled",
        "backend": device.backend,
        "device": device.name,
        "fixed": {"T": "f32", "FAULT": ""},
        "shapes": {"x": [100], "out": [100]},
        "constants": {"BLOCK": 8},
    }
    return usual | changes


def document(*entries, version=1):
    return json.dumps({"format": "fourfold tuning", "version": version, "entries": entries})


@pytest.fixture
def interpreter():
    with ff.device("interpreter") as device:
        yield device


@pytest.mark.parametrize("kind", [np.array, ff.asarray, torch.tensor])
def test_a_call_needs_no_tuning(device, kind):
    kernel = tuned()
    for size in (100, 17, 100, 0):
        x, out = map(kind, arrays(size))
        kernel(x, out, "", shift=1.0)
        np.testing.assert_array_equal(np.asarray(out), 2 * np.arange(size) + 1)


def test_where_defaults_come_from(interpreter):
    x, out = arrays()
    for options, block in [
        ({}, 16),
        ({"default": {"BLOCK": 4}}, 4),
        ({"default": {"BLOCK": 4}, "per_device": {"cpu": {"BLOCK": 2}, "gpu": {"BLOCK": 64}}}, 2),
        ({"per_device": {"interpreter": {"BLOCK": 1}, "cpu": {"BLOCK": 2}}}, 1),
    ]:
        assert tuned(**options).constants(x, out) == {"BLOCK": block}
    first = ff.autotune({"STEP": [2, 1]}, threads=lambda x, STEP: len(x) // STEP)(accumulate)
    assert first.constants(x, out) == {"STEP": 2}


def test_the_search_passes_over_every_kind_of_bad_candidate(device):
    faults = {
        "inexact": "wrong: 98 of",
        "short": "wrong: 1 of",
        "fails": "failed: out of luck",
        "refused": "skipped",
    }
    if device.limits.max_shared_bytes < 2**20:
        faults["huge"] = "skipped"
    kernel = tuned([{"BLOCK": 8}, {"BLOCK": 2048}, *({"FAULT": fault} for fault in faults)])
    x = ff.asarray(arrays()[0])
    # The answer is already there, and must not hide a candidate that leaves some of it unwritten.
    out = ff.asarray(2 * arrays()[0])
    trials = kernel.tune(x, out)
    assert {trial.constants["BLOCK"] for trial in trials[:2]} == {8, 16}
    assert 0 < trials[0].seconds <= trials[1].seconds
    assert len(trials) == 3 + len(faults)
    for trial in trials[2:]:
        assert trial.seconds is None
        assert trial.problem.startswith(faults.get(trial.constants["FAULT"], "skipped"))
    assert kernel.constants(x, out) == trials[0].constants
    ff.synchronize()


def test_the_quickest_wins_and_warm_calls_follow(interpreter, monkeypatch):
    seen = []
    kernel = ff.autotune({"BLOCK": [8, 16, 32]}, blocks=lambda BLOCK: seen.append(BLOCK) or 13)(doubled)
    x, out = map(ff.asarray, arrays())
    kernel(x, out)
    times = iter(np.repeat([3.0, 1.0, 2.0], 6))
    monkeypatch.setattr(interpreter, "time", lambda work: next(times))
    assert [trial.constants["BLOCK"] for trial in kernel.tune(x, out)] == [8, 32, 16]
    kernel(x, out)
    assert (seen[0], seen[-1]) == (16, 8)


@pytest.mark.parametrize("kind", [np.array, ff.asarray, torch.tensor])
def test_the_callers_arrays_are_kept_even_if_they_overlap(device, kind):
    kernel = ff.autotune({"STEP": [1, 2]}, threads=lambda x, STEP: len(x) // STEP)(accumulate)
    start = np.arange(17, dtype=np.int32)
    memory = kind(start)
    for x, total in [(memory[1::2], memory[2::2]), (memory[1:], memory[1:])]:
        trials = kernel.tune(x, total, reference=lambda x, total: total + x)
        assert [trial.problem for trial in trials] == ["", ""]
        np.testing.assert_array_equal(np.asarray(memory), start)


def test_a_reference_overrules_the_default(interpreter):
    kernel, (x, out) = tuned({"FAULT": [""], "BLOCK": [16]}, default={"FAULT": "inexact"}), arrays()
    best, default = kernel.tune(x, out, shift=3.0, reference=lambda x, out, shift: 2 * x + shift)
    assert (best.constants["FAULT"], default.seconds) == ("", None)
    assert all(trial.seconds for trial in kernel.tune(x, out, tolerance=0.01))
    with pytest.raises(ValueError, match=r"(?s)no candidate of doubled .*wrong"):
        kernel.tune(x, out, reference=lambda x, out, shift: 3 * x)
    with pytest.raises(ValueError, match=r"reference must return .*'out' of shape \(100,\)"):
        kernel.tune(x, out, reference=lambda x, out, shift: None)


def test_a_default_that_cannot_run_is_an_error(interpreter):
    with pytest.raises(ff.CompileError):
        tuned(default={"BLOCK": 2048}).tune(*arrays())
    with pytest.raises(ValueError, match="nothing to time"):
        tuned().tune(*arrays(0))


def test_saving_merges_and_loading_restores(interpreter, tmp_path):
    path, kernel = (
        tmp_path / "résultats 1.json",
        tuned({"BLOCK": [16, 32], "FAULT": [""]}, default={"BLOCK": 4}),
    )
    other = entry(interpreter, kernel="other")
    path.write_text(document(other).replace(", ", ",\r\n\t"), "utf-8-sig")
    best = kernel.specialize(T=f32).tune(*arrays())[0].constants
    kernel.save(path)
    kernel.save(path)
    assert json.loads(path.read_text())["entries"] == [
        entry(interpreter, fixed={"T": "f32"}, constants=best),
        other,
    ]
    fresh = tuned({"BLOCK": [16, 32], "FAULT": [""]}, default={"BLOCK": 4})
    fresh.load(path)
    assert fresh.constants(*arrays()) == best


def test_a_result_serves_only_its_device_types_and_sizes(interpreter, tmp_path):
    path, kernel = tmp_path / "tuning.json", tuned()
    larger = entry(interpreter, shapes={"x": [300], "out": [300]}, constants={"BLOCK": 32})
    elsewhere = entry(interpreter, device="another", shapes={"x": [10], "out": [10]})
    path.write_text(document(entry(interpreter), larger, elsewhere))
    kernel.load(path)
    found = {size: kernel.constants(*arrays(size))["BLOCK"] for size in (10, 49, 50, 160, 190, 600, 601)}
    assert found == {10: 16, 49: 16, 50: 8, 160: 8, 190: 32, 600: 32, 601: 16}
    assert kernel.constants(*(each.astype(f16.dtype) for each in arrays())) == {"BLOCK": 16}
    assert kernel.constants(*arrays(), FAULT="short") == {"BLOCK": 16}


def test_bad_files_are_refused_and_left_alone(interpreter, tmp_path):
    path, kernel = tmp_path / "tuning.json", tuned({"BLOCK": [8]})
    with pytest.raises(ValueError, match="no results to save"):
        kernel.save(path)
    kernel.tune(*arrays())
    for text, message in [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "not a tuning file"),
        (document(version=2), "version 2.*upgrade"),
        (document(version="1"), "damaged"),
        (document(3), 'entry 1 has no valid "kernel"'),
        (document(entry(interpreter, shapes={"x": [-1]})), '"shapes"'),
    ]:
        path.write_text(text)
        for action in (kernel.load, kernel.save):
            with pytest.raises(ValueError, match=f"tuning.json.*{message}"):
                action(path)
        assert path.read_text() == text
    fresh = tuned()
    for text, message in [
        (document(entry(interpreter, kernel="other")), "no results for a kernel called doubled"),
        (
            document(entry(interpreter), entry(interpreter, constants={"BLOCK": 7})),
            "not among its candidates",
        ),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            fresh.load(path)
    assert fresh.constants(*arrays()) == {"BLOCK": 16}


def test_misuse_is_named(interpreter):
    for error, message, action in [
        (TypeError, "no Const parameter 'shift'", lambda: tuned({"shift": [1.0]})),
        (TypeError, "'BLOCK' must be a constant int", lambda: tuned({"BLOCK": [8, "many"]})),
        (TypeError, "'BLOCK' must be a list", lambda: tuned({"BLOCK": 8})),
        (ValueError, "from 1 to 4096", lambda: tuned({"BLOCK": []})),
        (ValueError, "from 1 to 4096", lambda: tuned({"BLOCK": range(10**5), "FAULT": ["a"] * 10**5})),
        (ValueError, "not 'nvidia'", lambda: tuned(per_device={"nvidia": {}})),
        (TypeError, "one of blocks= and threads=", lambda: ff.autotune({"BLOCK": [8]}, blocks=4)),
        (TypeError, "takes 'n'", lambda: ff.autotune({"BLOCK": [8]}, blocks=lambda n: n)(doubled)),
        (TypeError, "above @ff.kernel", lambda: ff.autotune({"BLOCK": [8]}, blocks=len)(arrays)),
        (TypeError, "'BLOCK' is tuned", lambda: tuned().specialize(BLOCK=8)),
        (TypeError, "doubled: .*'blocks'", lambda: tuned()(*arrays(), blocks=4)),
        (TypeError, "'x' must be a device array", lambda: tuned()([1.0], arrays()[1])),
    ]:
        with pytest.raises(error, match=message):
            action()


def test_the_manuals_example(interpreter, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs" / "tuning.md").read_text("utf-8")
    (tmp_path / "example.py").write_text(manual.split("```python")[1].split("```")[0])
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path("example.py")
    np.testing.assert_array_equal(names["out"], names["x"] ** 2)
    for text in ((tmp_path / "tuning.json").read_text(), manual.split("```json")[1].split("```")[0]):
        (tmp_path / "shipped.json").write_text(text)
        names["square"].load("shipped.json")


SOURCE = """
import fourfold as ff

@ff.autotune({"BLOCK": [16, 8, 32]}, blocks=lambda out, BLOCK: len(out) // BLOCK)
@ff.kernel(block="BLOCK")
def sizes(out: ff.Array[ff.i32], BLOCK: ff.Const[int]):
    out[ff.block_id() * BLOCK + ff.thread_id()] = BLOCK
"""


def test_compile_takes_its_constants_from_a_file(interpreter, tmp_path, capsys):
    source, path = tmp_path / "k.py", tmp_path / "tuning.json"
    source.write_text(SOURCE)

    def compile(*flags):
        with pytest.raises(SystemExit) as stop:
            main(["compile", str(source), "--out", str(tmp_path / "out"), *flags])
        return stop.value.code, capsys.readouterr().err

    def exported_block():
        out = np.zeros(32, np.int32)
        function = runpy.run_path(str(tmp_path / "out/python/k.py"))["sizes"]
        function(out, blocks=1)
        assert f"BLOCK={out[0]}" in function.__doc__
        return out[0]

    def result(backend, size, block):
        changes = {"fixed": {}, "shapes": {"out": [size]}, "constants": {"BLOCK": block}}
        return entry(interpreter, kernel="sizes", backend=backend, **changes)

    assert compile() == (0, "")
    assert exported_block() == 16
    path.write_text(document(result("cuda", 640, 32), result("cuda", 64, 16), result("webgpu", 64, 8)))
    for target, block in [("cuda", 32), ("wgsl,metal", 8), ("metal", 16)]:
        status, errors = compile("--tuning", str(path), "--target", target)
        assert (status, exported_block(), "keeps its default" in errors) == (0, block, target == "metal")
    status, errors = compile("--tuning", str(path))
    assert status == 1
    assert "different constants" in errors
    path.write_text(document(version=9))
    status, errors = compile("--tuning", str(path))
    assert (status, exported_block()) == (1, 16)
    assert "upgrade fourfold" in errors
