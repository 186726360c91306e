"""The committed WGSL must be valid in a browser, at WebGPU's default limits."""

from pathlib import Path

import pytest

import fourfold as ff
from fourfold.codegen.manifest import Binding, Dispatch, EntryPoint, Manifest

from .device import find

GENERATED = Path(__file__).parents[2] / "generated"
FILES = sorted(path.relative_to(GENERATED / "wgsl") for path in (GENERATED / "wgsl").rglob("*.wgsl"))


def limited_resources(entry):
    return len(entry.bindings), entry.shared_bytes, entry.dispatch.group_size


@pytest.mark.parametrize("file", FILES, ids=str)
def test_every_file_compiles_and_keeps_to_the_limits(file):
    """The browser checks a whole module at once, and then each pipeline's resources against its limits.

    SwiftShader is slow to make pipelines, so a file's entry points that use the same resources get one.
    """
    manifest = Manifest.from_json((GENERATED / "manifest" / file).with_suffix(".json").read_text("utf-8"))
    source = (GENERATED / "wgsl" / file).read_text("utf-8")
    entries = [entry for kernel in manifest.kernels for entry in kernel.entry_points.get("wgsl", ())]
    assert len(entries) == source.count("@compute")
    for entry in {limited_resources(entry): entry for entry in entries}.values():
        find().compile(source, entry)


@pytest.mark.parametrize(
    ("head", "body", "words"),
    [
        ("", "if (i == 0u) { workgroupBarrier(); }", "uniform control flow"),
        ("", "_ = i & 1u ^ i;", "parenthes"),
        ("enable subgroups;", "", "subgroups"),
        ("var<workgroup> big: array<u32, 4100>;", "big[i] = 1u;", "16384"),
    ],
)
def test_the_browser_refuses_what_wgpu_accepts(head, body, words):
    entry = EntryPoint("f", (Binding(0, "parameters", "read"),), (), 16, Dispatch(2, 2), ())
    source = f"{head} @compute @workgroup_size(2) fn f(@builtin(local_invocation_index) i: u32) {{ {body} }}"
    with pytest.raises(ff.DeviceError, match=words):
        find().compile(source, entry)
