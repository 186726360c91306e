import contextlib
import dataclasses

import pytest

import fourfold as ff


@pytest.fixture(autouse=True)
def _checked_on_the_interpreter(request, monkeypatch):
    if "device" in request.fixturenames and request.getfixturevalue("device").backend == "interpreter":
        monkeypatch.setenv("FOURFOLD_CHECK", "1")


@pytest.fixture
def cuda_as(monkeypatch):
    """The GPU, made to use no more than an older architecture has."""
    try:
        device = ff.device("cuda")
    except ff.DeviceError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")

    @contextlib.contextmanager
    def using(architecture):
        if (
            architecture not in (0, 80, device.target.architecture)
            or architecture > device.target.architecture
        ):
            pytest.skip(f"needs a GPU that runs sm_{architecture}")
        # A kernel keeps its plans by device, so this has to be another.
        other = type(device)(device.ordinal)
        other.target = dataclasses.replace(device.target, architecture=architecture)
        if not architecture:
            other.target = dataclasses.replace(other.target, max_shared_bytes=48 * 1024)
        with other:
            yield

    return using
