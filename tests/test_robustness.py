"""Threads, other processes, kills, damaged files and full memory."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pytest

import fourfold as ff
from fourfold import Array, Const, i32
from fourfold.runtime import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and resource limits")
T = TypeVar("T")


@pytest.fixture
def device(device):
    if device.backend not in ("interpreter", "opencl", "webgpu", "cuda"):
        pytest.skip("this is about the drivers that users have")
    return device


@ff.func
def triple(value):
    return 3 * value


@ff.kernel
def apply(x: Array[T], function: Const, OFFSET: Const[int] = 0):
    x[ff.global_id()] = function(x[ff.global_id()]) + OFFSET


def start(folder, code, *args, **environment):
    """A process that runs `code`, with its cache in `folder`."""
    script = folder / f"script_{abs(hash(code))}.py"
    if not script.exists():
        script.write_text(code)
    environment |= {"FOURFOLD_CACHE_DIR": str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, script, *args], cwd=folder, env=os.environ | environment, **pipes
    )


def output_of(process, status=0):
    output, errors = process.communicate(timeout=200)
    assert process.returncode == status, errors
    return output + errors


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# Notebooks, threads and pickles


def test_the_checker_quotes_the_cells_of_ipython(tmp_path):
    cells = [
        "import fourfold as ff",
        "@ff.func\ndef put(x):\n    x[0] = ff.global_id()",
        "@ff.kernel\ndef run(x: ff.Array[ff.i32]):\n    put(x)",
        "try:\n    run(ff.zeros(1, ff.i32), threads=2)\nexcept ff.RaceError as error:\n    print(error)",
    ]
    code = (
        "from IPython.core.interactiveshell import InteractiveShell\n"
        "shell = InteractiveShell.instance(ipython_dir='.')\n"
        f"for cell in {cells!r}: shell.run_cell(cell, store_history=True).raise_error()"
    )
    output = output_of(start(tmp_path, code, FOURFOLD_DEVICE="interpreter", FOURFOLD_CHECK="1"))
    assert ":3: thread 0 writes x[0]\n    x[0] = ff.global_id()\n" in output


@pytest.fixture
def _switch_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def in_threads(work, count=6):
    gate = threading.Barrier(count)

    def run(number):
        gate.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.usefixtures("_switch_often")
def test_threads_compile_one_new_kernel_at_once(device):
    kernel = apply.specialize(function=triple)

    def work(number):
        x = ff.asarray(np.int32([number, 10]), device=device)
        kernel(x, number % 2, threads=2)
        return x.numpy().tolist()

    assert in_threads(work) == [[3 * n + n % 2, 30 + n % 2] for n in range(6)]


@pytest.mark.usefixtures("_switch_often")
def test_threads_take_and_release_memory_at_once(device):
    def work(number):
        for step in range(60):
            host = np.full(64 * (1 + 6 * step + number), number, np.int32)
            array = ff.asarray(host, device=device)
            if step % 6 == number:
                device.pool.release()
            assert np.array_equal(array.numpy(), host)

    in_threads(work)


def test_a_threads_failure_is_raised_once(device):
    @ff.kernel
    def check(x: Array[i32]):
        if x[0] < 0:
            ff.fail(ValueError, "negative")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(check, ff.asarray([-1]), threads=1).result()
    with pytest.raises(ValueError, match="negative"):
        ff.synchronize()
    ff.synchronize()


def run_in_worker(kernel, x, *args):
    kernel(x, *args, threads=len(x))
    return x


def test_kernels_functions_and_arrays_go_to_a_spawned_process(device, monkeypatch):
    monkeypatch.setenv("FOURFOLD_DEVICE", str(device))
    bound = apply.specialize(T=i32, function=triple).specialize(OFFSET=1)
    bound(np.int32([0]), threads=1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(run_in_worker, apply, np.float32([0.5]), triple).result(200).tolist() == [1.5]
        assert pool.submit(run_in_worker, bound, np.int32([1, 2])).result(200).tolist() == [4, 7]
        with pytest.raises(ff.CompileError, match=r"test_robustness\.py:\d+: ") as raised:
            pool.submit(run_in_worker, apply, np.int32([1]), "no function").result(200)
    assert raised.value.span.text.strip().startswith("x[ff.global_id()] =")


# The cache

SCALE = """
import sys
import fourfold as ff

@ff.kernel
def scale(x: ff.Array[ff.i32]):
    x[ff.global_id()] *= 3

def main():
    x = ff.asarray([1, 2], device="opencl")
    scale(x, threads=2)
    print(x.numpy().sum())
"""
# The kernel ends a process that writes past this limit, there and then.
DIE_IN_MID_WRITE = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
"""
LIMIT_FILES = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))\n"


def test_eight_processes_share_a_cache_that_is_damaged_and_deleted_under_them(tmp_path):
    code = """
import contextlib, random, shutil, sys
from fourfold.runtime import files

rng, hits = random.Random(sys.argv[1]), 300
print(flush=True)
sys.stdin.readline()
for _ in range(300):
    key, made = rng.randrange(4), []
    content = bytes([key]) * 200_000
    assert files.cached((str(key),), lambda: made.append(key) or content) == content
    hits -= len(made)
    with contextlib.suppress(OSError, IndexError):
        if rng.random() < 0.02:
            shutil.rmtree(files.cache_directory())
        elif rng.random() < 0.05:
            with rng.choice(list(files.cache_directory().glob("*/[!.]*"))).open("r+b") as entry:
                entry.write(b"damage")
print(hits)
"""
    processes = [start(tmp_path, code, str(seed)) for seed in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert 0 < sum(int(output_of(process)) for process in processes) < 8 * 300


def test_eight_processes_compile_one_kernel_and_then_find_it_corrupt(tmp_path):
    processes = [start(tmp_path, SCALE + "main()") for _ in range(8)]
    assert [output_of(process) for process in processes] == ["9\n"] * 8
    entries = tree(tmp_path / "cache")
    assert entries and not [path for path in entries if path.suffix == ".tmp"]
    for path, data in entries.items():
        path.write_bytes(data[: len(data) // 2] + bytes(len(data) - len(data) // 2))
    damaged = tree(tmp_path / "cache")
    assert output_of(start(tmp_path, SCALE + "main()")) == "9\n"
    assert tree(tmp_path / "cache") != damaged


def test_a_kill_in_mid_write_leaves_no_entry(tmp_path, monkeypatch):
    code = f"from fourfold.runtime import files\n{DIE_IN_MID_WRITE}{LIMIT_FILES}"
    output_of(start(tmp_path, code + "files.cached(('key',), lambda: bytes(9000))"), -signal.SIGXFSZ)
    assert [len(data) for data in tree(tmp_path / "cache").values()] == [2000]
    monkeypatch.setenv("FOURFOLD_CACHE_DIR", str(tmp_path / "cache"))
    assert files.cached(("key",), lambda: b"whole") == b"whole"
    assert files.cached(("key",), lambda: b"other") == b"whole"


def test_a_read_only_cache_is_read_and_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CACHE_DIR", str(cache := tmp_path / "cache"))
    files.cached(("old",), lambda: b"stored")
    for path in (cache, *cache.rglob("*")):
        path.chmod(0o555)
    before = tree(cache)
    code = """
import ctypes, os
from fourfold.runtime import files

# Root ignores permissions until it gives up its capabilities: version 3, this thread, three empty sets.
if os.geteuid() == 0:
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
try:
    open("cache/probe", "w")
except PermissionError:
    print(files.cached(("old",), lambda: b"made"), files.cached(("new",), lambda: b"made"))
    main()
"""
    assert output_of(start(tmp_path, SCALE + code)) == "b'stored' b'made'\n9\n"
    assert tree(cache) == before


def test_a_user_with_no_home_folder_needs_no_cache(monkeypatch):
    import platformdirs

    def homeless(name):
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("FOURFOLD_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_path", homeless)
    assert files.cached(("key",), lambda: b"made") == b"made"


# `fourfold compile`


@pytest.mark.parametrize(
    ("fault", "status"),
    [(LIMIT_FILES, 1), (DIE_IN_MID_WRITE + LIMIT_FILES, -signal.SIGXFSZ)],
    ids=["a full disk", "a kill"],
)
def test_a_compile_that_fails_in_mid_write_leaves_the_earlier_output(tmp_path, fault, status):
    def compile(prelude=""):
        code = f"import runpy\n{prelude}runpy.run_module('fourfold', run_name='__main__')"
        return start(tmp_path, code, "compile", "k.py", "--out", "out")

    (tmp_path / "k.py").write_text(SCALE)
    output_of(compile())
    before = tree(tmp_path / "out")
    (tmp_path / "k.py").write_text(SCALE.replace("x: ff.Array[ff.i32]", "x: ff.Array[ff.f32]"))
    assert "Traceback" not in output_of(compile(fault), status)
    after = tree(tmp_path / "out")
    assert {path: after[path] for path in before} == before
    assert status < 0 or after == before
    output_of(compile())
    assert all(path.read_bytes() != data for path, data in before.items())


def test_files_that_were_already_replaced_come_back_if_a_later_one_cannot_be(tmp_path, monkeypatch):
    old, new, locked = (tmp_path / name for name in ("old", "new", "locked"))
    old.write_bytes(b"old")
    locked.write_bytes(b"locked")
    replace = os.replace

    def as_if_open_on_windows(source, target):
        if target == locked:
            raise PermissionError(target)
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_if_open_on_windows)
    with pytest.raises(PermissionError):
        files.replace_files(dict.fromkeys((old, new, locked), b"changed"))
    assert tree(tmp_path) == {old: b"old", locked: b"locked"}


# Memory


def test_running_out_of_memory_leaves_the_device_usable(device, tmp_path):
    if device.kind != "cpu":
        pytest.skip("needs a driver whose memory is the process's own, so that a limit can make it scarce")
    code = SCALE.replace(', device="opencl"', "") + textwrap.dedent("""
        import gc, resource

        main()
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, resource.RLIM_INFINITY))
        held = [ff.asarray([5, 6])]
        try:
            while len(held) < 20:
                held.append(ff.empty(100 * 2**20, ff.u8))
        except MemoryError:
            # Only a reference cycle keeps them now, and the next array has another size.
            gc.disable()
            held.append(held)
            held = held[:1]
            print(len(ff.empty(120 * 2**20, ff.u8)) >> 20, held[0].numpy())
            main()
        """)
    assert output_of(start(tmp_path, code, FOURFOLD_DEVICE=str(device))) == "9\n120 [5 6]\n9\n"
