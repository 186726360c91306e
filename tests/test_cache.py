"""The disk cache."""

import subprocess
import sys

import numpy as np
import pytest

import fourfold as ff
from fourfold.runtime import files


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CACHE_DIR", str(tmp_path / "caché dir"))
    return tmp_path / "caché dir"


def entries(folder):
    return {path: path.stat().st_ino for path in folder.rglob("*") if path.is_file()}


def test_an_entry_is_made_once_for_each_key():
    assert files.cached(("a", "b"), lambda: b"first") == b"first"
    assert files.cached(("a", "b"), lambda: b"second") == b"first"
    assert files.cached(("ab",), lambda: b"") == b""
    assert files.cached(("ab",), lambda: b"second") == b""


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(folder, damage):
    files.cached(("key",), lambda: b"content")
    (path,) = entries(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert files.cached(("key",), lambda: b"fresh") == b"fresh"
    assert files.cached(("key",), lambda: b"other") == b"fresh"


def test_a_failure_is_not_remembered(folder):
    with pytest.raises(ZeroDivisionError):
        files.cached(("key",), lambda: bytes(1 // 0))
    assert not entries(folder)


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("not a folder")
    assert files.cached(("key",), lambda: b"content") == b"content"


def test_replacing_files_changes_all_or_none(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    (tmp_path / "b").mkdir()
    with pytest.raises(IsADirectoryError):
        files.replace_files({tmp_path / "a": b"new", tmp_path / "b": b"new"})
    assert (tmp_path / "a").read_bytes() == b"old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_opencl_binaries_are_kept_for_drivers_other_than_pocl(folder, monkeypatch):
    from fourfold.runtime.drivers import opencl

    device, x = ff.device("opencl"), np.ones(2, np.int32)
    monkeypatch.setattr(opencl, "_POCL", "another driver")
    found = []
    for _ in range(2):
        monkeypatch.setattr(device, "_built", {})

        @ff.kernel
        def triple(x: ff.Array[ff.i32]):
            x[ff.global_id()] *= 3

        before = len(entries(folder))
        with device:
            triple(x, threads=2)
        found.append(len(entries(folder)) - before)
    assert (found, x.tolist()) == ([1, 0], [9, 9])


def test_processes_share_compiled_kernels_and_never_stale_ones(shader_device, folder, tmp_path):
    script = tmp_path / "script.py"

    def run(factor, processes):
        script.write_text(f"""
import fourfold as ff

@ff.kernel
def scale(x: ff.Array[ff.i32]):
    x[ff.global_id()] *= {factor}

x = ff.asarray([1, 2], device="{shader_device}")
scale(x, threads=2)
print(x.numpy().sum())
""")
        started = [
            subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) for _ in range(processes)
        ]
        return [int(process.communicate(timeout=120)[0]) for process in started]

    assert run(3, 2) == [9, 9]
    before = entries(folder)
    assert run(3, 1) == [9]
    assert entries(folder) == before
    assert not [path for path in before if path.suffix == ".tmp"]
    assert run(5, 1) == [15]
