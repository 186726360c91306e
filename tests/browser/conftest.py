import os

import pytest


@pytest.fixture(scope="package", autouse=True)
def _unless_left_out():
    if "chromium" not in os.environ.get("FOURFOLD_TEST_DEVICES", "chromium").split(","):
        pytest.skip("FOURFOLD_TEST_DEVICES leaves out chromium")
