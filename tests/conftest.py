"""Fixtures that run a test on every device.

`FOURFOLD_TEST_DEVICES=cuda,opencl` narrows the backends. A missing CPU driver is a failure, not a skip.
"""

import os

import pytest

import fourfold as ff

BACKENDS = os.environ.get("FOURFOLD_TEST_DEVICES", "interpreter,opencl,webgpu,cuda").split(",")


def _find(backend):
    try:
        return ff.device(backend)
    except ff.DeviceError as error:
        if backend == "cuda":
            pytest.skip(f"needs an NVIDIA GPU: {error}")
        raise


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOURFOLD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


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
