"""Every test that takes `device` runs under the checker on the interpreter."""

import pytest


@pytest.fixture
def device(device, monkeypatch):
    if device.backend == "interpreter":
        monkeypatch.setenv("FOURFOLD_CHECK", "1")
    return device
