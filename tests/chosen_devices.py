"""Running a test on only some of the devices that `FOURFOLD_TEST_DEVICES` names."""

import os

import pytest


def on(*backends):
    named = ",".join(backends)
    chosen = os.environ.get("FOURFOLD_TEST_DEVICES", named).split(",")
    skipped = pytest.param(None, marks=pytest.mark.skip(f"FOURFOLD_TEST_DEVICES leaves out {named}"))
    wanted = [backend for backend in backends if backend in chosen]
    return pytest.mark.parametrize("device", wanted or [skipped], indirect=True)
