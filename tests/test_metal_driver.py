"""The Metal driver, on a strict fake of PyObjC everywhere, and on the real thing on a Mac."""

import importlib.util
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fake_metal
import numpy as np
import pytest
from test_drivers import AXPY, get, operands, parameters

import fourfold as ff
from fourfold.doctor.checks import CHECKS, first_difference

SOURCE = """
#include <metal_stdlib>
using namespace metal;
struct P { int a; int n; int pad[2]; };
kernel void axpy(
    device int* y [[buffer(0)]],
    device const int* x [[buffer(1)]],
    constant P& p [[buffer(2)]],
    device uint* status [[buffer(3)]],
    uint i [[thread_position_in_grid]]
) {
    if (int(i) < p.n) y[i] += p.a * x[i]; else status[0] = 1;
}
"""


@pytest.fixture
def discover(monkeypatch):
    """Runs a fresh copy of the driver's module on these fake GPUs."""

    def run(*gpus, problems=None, options=fake_metal.Options):
        for name, module in fake_metal.modules(gpus, options).items():
            monkeypatch.setitem(sys.modules, name, module)
        spec = importlib.util.find_spec("fourfold.runtime.drivers.metal")
        spec.loader.exec_module(driver := importlib.util.module_from_spec(spec))
        return driver.discover([] if problems is None else problems)

    return run


@pytest.fixture
def gpu():
    return fake_metal.GPU()


@pytest.fixture
def fake(discover, gpu):
    return discover(gpu)[0]


@pytest.fixture(params=["fake", "real"])
def metal(request):
    if request.param == "real" and not (sys.platform == "darwin" and importlib.util.find_spec("Metal")):
        pytest.skip("needs a Mac, and the `metal` extra")
    with ff.device("metal") if request.param == "real" else request.getfixturevalue("fake") as device:
        yield device


def axpy(device, groups=1):
    return device.compile(SOURCE, AXPY).prepare((groups, 1))


@pytest.mark.parametrize("check", CHECKS)
def test_generated_kernels_conform(metal, check):
    assert first_difference(CHECKS[check]) is None


def test_a_failure_reaches_the_host_and_the_device_goes_on(metal):
    @ff.kernel
    def run(x: ff.Array[ff.i32]):
        x[ff.global_id()] += 1
        if x[ff.global_id()] == 1:
            ff.fail(ValueError, "the first time")

    x = ff.zeros(9, ff.i32)
    run(x[1::2], threads=4)
    with pytest.raises(ValueError, match="the first time"):
        metal.synchronize()
    run(x[1::2], threads=4)
    assert x.numpy().tolist() == [0, 2] * 4 + [0]


def test_launches_transfers_clears_and_copies_keep_their_order(metal):
    handles, launch, saved = operands(metal, 64), axpy(metal), metal.allocate(256)
    launch(handles, parameters(2, 64))
    metal.upload(handles[1], np.ones(64, np.int32).view(np.uint8))
    launch(handles, parameters(5, 64))
    metal.copy(saved, handles[0], 255)
    metal.clear(handles[0], 253)
    metal.clear(saved, 0)
    launch(handles, parameters(7, 64))
    metal.free(handles.pop(1))
    np.testing.assert_array_equal(get(metal, saved, 63, offset=4), 2 * np.arange(1, 64) + 5)
    np.testing.assert_array_equal(get(metal, handles[0], 64), 7)


@pytest.mark.parametrize("size", [16, 4080, 4096, 8192])
def test_each_launch_keeps_its_own_parameters(metal, size):
    handles, launch = operands(metal, 64), axpy(metal, 2)
    for a in range(200):
        launch(handles, struct.pack("<ii", a, 64).ljust(size, b"\0"))
    np.testing.assert_array_equal(get(metal, handles[0], 64), sum(range(200)) * np.arange(64))
    assert get(metal, handles[2], 1) == 1


def test_threads_share_a_launch(metal):
    launch = axpy(metal)

    def work(a):
        handles = operands(metal, 64)
        for _ in range(100):
            launch(handles, parameters(a, 64))
        return get(metal, handles[0], 64)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(work, range(4))), np.outer(range(4), range(64)) * 100)


def test_what_cannot_compile_or_fit_is_an_error(metal):
    with pytest.raises(ff.DeviceError, match="no_such_name"):
        metal.compile(SOURCE.replace("p.a * x", "no_such_name * x"), AXPY)
    with pytest.raises(ff.DeviceError, match="no such entry point"):
        metal.compile(SOURCE.replace("axpy", "other"), AXPY)
    with pytest.raises(ff.DeviceError, match=r"2\^32 threads"):
        axpy(metal, 2**26)
    with pytest.raises(MemoryError):
        metal.pool.take(metal.limits.max_buffer_bytes + 1)


def test_launches_are_batched_and_the_queue_never_fills(fake, gpu):
    handles, launch = operands(fake, 64), axpy(fake)
    seconds = fake.time(lambda: [launch(handles, parameters(1, 64)) for _ in range(64 * 70)])
    assert (gpu.state.committed, seconds) == (70, 70 * 0.25)
    np.testing.assert_array_equal(get(fake, handles[0], 64), 64 * 70 * np.arange(64))


def test_limits_come_from_the_device_and_the_pipeline(fake, gpu):
    assert tuple(vars(fake.limits).values()) == (512, 2**14, 2**28, {"i64", "u64"})
    gpu.state.pipeline_threads = 32
    with pytest.raises(ff.DeviceError, match="only 32 of its threads"):
        axpy(fake)
    gpu.state.pipeline_threads = 0
    with pytest.raises(ff.DeviceError, match="too many registers"):
        axpy(fake)


@pytest.mark.parametrize(("code", "error"), [(8, MemoryError), (2, ff.DeviceError)])
def test_a_failed_command_buffer_raises_at_the_next_wait(fake, gpu, code, error):
    handles, launch = operands(fake, 64), axpy(fake)
    gpu.state.next_error = fake_metal.Error(code=code, text="it took too long")
    for _ in range(100):
        launch(handles, parameters(1, 64))
    with pytest.raises(error, match="out of memory" if code == 8 else "it took too long"):
        get(fake, handles[0], 64)
    fake.clear(handles[0], 256)
    launch(handles, parameters(3, 64))
    np.testing.assert_array_equal(get(fake, handles[0], 64), 3 * np.arange(64))


def test_no_memory_and_exceptions_become_pythons_errors(fake, gpu, monkeypatch):
    gpu.state.room = 2**10
    with pytest.raises(MemoryError, match="allocating 4096 bytes"):
        ff.empty(1024, ff.f32, fake)

    def throw(*arguments):
        raise fake_metal.ObjCError("NSInternalInconsistencyException")

    monkeypatch.setattr(fake_metal.BlitEncoder, "fillBuffer_range_value_", throw)
    fake.clear(fake.allocate(4), 4)
    with pytest.raises(ff.DeviceError, match="NSInternalInconsistencyException"):
        fake.finish()


def test_maths_is_safe_before_macos_15(discover, gpu):
    with discover(gpu, options=fake_metal.OldOptions)[0]:
        assert first_difference(CHECKS["NaN handling"]) is None


def test_discovery_puts_the_stronger_gpu_first_and_explains_the_rest(discover):
    gpus = [
        fake_metal.GPU(name="integrated", families={2002}, low_power=True),
        fake_metal.GPU(name="ancient", families={2001}),
        fake_metal.GPU(name="discrete", families={2002}),
    ]
    problems = []
    assert [one.name for one in discover(*gpus, problems=problems)] == ["discrete", "integrated"]
    assert discover(problems=problems) == []
    assert problems == ["ancient: it is too old for SIMD-group operations", "Metal lists no GPU"]


def test_on_a_mac_webgpu_is_the_default_and_metal_is_there_to_ask_for():
    code = """
import importlib, sys, types, fake_metal, fourfold as ff
from fourfold.runtime import discovery
sys.modules.update(fake_metal.modules([fake_metal.GPU()]))
platform, sys.platform = sys.platform, "darwin"
importlib.reload(discovery)
sys.platform = platform
discovery.register("webgpu", [types.SimpleNamespace(backend="webgpu", kind="gpu")])
print(discovery.device().backend, "fourfold.runtime.drivers.metal" in sys.modules, discovery.device("metal"))
"""
    path = os.pathsep.join(filter(None, (os.path.dirname(__file__), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "FOURFOLD_DEVICE": ""}
    result = subprocess.run(
        [sys.executable, "-P", "-c", code], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "webgpu False metal:0\n", result.stderr
