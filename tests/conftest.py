"""Fixtures that run a test on every device. See docs/testing.md.

`FOURFOLD_TEST_DEVICES=cuda,opencl` names the devices. A missing CPU driver is a failure, not a skip.
"""

import gc
import os
from pathlib import Path

import harness
import pytest

import fourfold as ff

_DEFAULT = "interpreter,opencl,webgpu,cuda,cuda-host,metal-host,chromium"
BACKENDS = os.environ.get("FOURFOLD_TEST_DEVICES", _DEFAULT).split(",")
# These files test the drivers themselves, or start processes, which know no test device.
_DRIVERS_ONLY = {"test_bench", "test_cache", "test_cli", "test_drivers", "test_interop"}
_LANGUAGE = Path(__file__).parent / "language"
_OTHER_WIDTHS = (8, 64)


def _find(backend):
    if backend in harness.NAMES:
        return harness.find(backend)
    if backend == "chromium":
        from browser.device import find

        return find()
    try:
        return ff.device(backend)
    except ff.DeviceError as error:
        if backend == "cuda":
            pytest.skip(f"needs an NVIDIA GPU: {error}")
        raise


def _suits(backend, test):
    if backend not in (*harness.NAMES, "chromium"):
        return True
    if backend not in BACKENDS or test.path.stem in _DRIVERS_ONLY or test.get_closest_marker("drivers_only"):
        return False
    return backend != "chromium" or _LANGUAGE in test.path.parents


def pytest_configure(config):
    config.addinivalue_line("markers", "drivers_only: leave out the harnesses and Chromium")


def pytest_collection_modifyitems(items):
    def is_wanted(test):
        chosen = test.callspec.params if hasattr(test, "callspec") else {}
        return all(_suits(chosen.get(fixture), test) for fixture in ("device", "shader_device"))

    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    # Compiling makes millions of objects, and searching them all for cycles took a fifth of the tests' time.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def _can_be_repeated(test):
    """Not if it has a fixture that the first call may have used up."""
    info = test._fixtureinfo
    fixtures = set(info.argnames) - {*(test.callspec.params if hasattr(test, "callspec") else ()), "tmp_path"}
    return all(name != "request" and info.name2fixturedefs[name][-1].scope != "function" for name in fixtures)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test that turns out to use subgroups on metal-host is repeated at the other widths."""
    given = pyfuncitem.funcargs
    device = given.get("device") or given.get("shader_device")
    if getattr(device, "backend", None) != "metal-host" or not _can_be_repeated(pyfuncitem):
        return (yield)
    device.width_mattered, usual = False, device.width
    result = yield
    arguments = {name: given[name] for name in pyfuncitem._fixtureinfo.argnames}
    for width in _OTHER_WIDTHS if device.width_mattered else ():
        if "tmp_path" in arguments:
            arguments["tmp_path"] = given["tmp_path_factory"].mktemp(f"width{width}")
        device.width = width
        try:
            pyfuncitem.obj(**arguments)
        except BaseException as error:
            error.add_note(f"with subgroups of {width} lanes; it passed with {usual}")
            raise
        finally:
            device.width = usual
    return result


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """New for each run, and shared by its workers, whose own folders lie side by side."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOURFOLD_CACHE_DIR", str(run / "cache"))
        yield


@pytest.fixture(scope="module", autouse=True)
def _freeze_survivors():
    """Compiled kernels stay for good, and each later `gc.collect` would take seconds to search them."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def selected_devices():
    return BACKENDS


@pytest.fixture(params=BACKENDS)
def device(request):
    """Each backend's best device, chosen for the length of the test."""
    with _find(request.param) as found:
        yield found


@pytest.fixture(params=[backend for backend in BACKENDS if backend != "interpreter"])
def shader_device(request):
    """Like `device`, for those that run shader text."""
    with _find(request.param) as found:
        yield found
