"""What a user gets from `pip install`."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import fourfold as ff

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("fourfold", "dsl", "codegen", "runtime", "kernels_src")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, as a build leaves files behind and would pack those of an earlier one."""
    copy = tmp_path_factory.mktemp("checkout")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    return copy


def test_the_wheel_holds_every_source_file_under_one_name(checkout, tmp_path):
    files = (
        path.relative_to(checkout) for f in FOLDERS for path in (checkout / f).rglob("*") if path.is_file()
    )
    expected = {f"fourfold/{file.as_posix().removeprefix('fourfold/')}" for file in files}
    # This builds the source archive first and the wheel from that, so it tests both.
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout]
    subprocess.run(command, check=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        info = f"fourfold-{ff.__version__}.dist-info/"
        assert {name for name in wheel.namelist() if not name.startswith(info)} == expected
        assert "fourfold = fourfold.cli:main" in wheel.read(f"{info}entry_points.txt").decode()
        assert f"{info}licenses/LICENSE" in wheel.namelist()
    assert {"fourfold/py.typed", "fourfold/dsl/text/ffir.lark"} < expected


def test_the_version_is_the_same_in_both_places():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"] == ff.__version__
