"""Timing kernels."""

import json

import numpy as np
import pytest

import fourfold as ff
from fourfold import Array, f32


@ff.kernel
def accumulate(total: Array[f32], x: Array[f32], passes: int):
    i = ff.global_id()
    for _ in range(passes):
        total[i] = 0.5 * total[i] + x[i]


def test_every_step_is_timed_once_with_its_bytes(device, capsys, tmp_path):
    x, path = ff.asarray(np.ones(256, np.float32)), tmp_path / "a folder" / "tracé.json"
    accumulate(ff.zeros(256), x, 1, threads=256)
    with ff.profile(path) as profile:
        total = ff.zeros(256)
        accumulate(total, x, 1, threads=256)
        accumulate(total, x, 1, threads=256)
        result = total.copy()
    accumulate(total, x, 1, threads=256)
    assert (result.numpy() == 1.5).all()
    steps = [("(clear)", 1024), ("accumulate", 3072), ("accumulate", 3072), ("(copy)", 2048)]
    assert [(event.name, event.bytes) for event in profile.events] == steps

    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    (row,) = (row for row in rows if row[0] == "accumulate")
    seconds = profile.events[1].seconds + profile.events[2].seconds
    assert header[-1] == "GB/s" and len(rows) == 3 and row[1:3] == [str(device), "2"] and seconds > 0
    assert [float(row[3]), float(row[-1])] == pytest.approx([seconds * 1e6, 6144e-9 / seconds], abs=0.06)

    track, *spans = json.loads(path.read_text())["traceEvents"]
    assert track["args"]["name"] == str(device)
    assert [(span["name"], span["args"]["bytes"]) for span in spans] == steps
    assert spans[1]["dur"] + spans[2]["dur"] == pytest.approx(seconds * 1e6)
    assert [span["ts"] for span in spans] == sorted(span["ts"] for span in spans)


def test_a_replay_is_timed_kernel_by_kernel_and_a_capture_is_not(device):
    total, x, passes = ff.zeros(256), ff.asarray(np.ones(256, np.float32)), ff.scalar(ff.i32, 1)
    with ff.profile(quiet=True) as profile:
        with ff.capture() as graph:
            accumulate(total, x, passes, threads=256)
        assert not profile.events
        passes.set(2)
        graph.replay()
    graph.replay()
    assert [event.name for event in profile.events] == ["accumulate"]
    assert (total.numpy() == 1.875).all()


def test_warm_launches_skip_the_checks_again_after_an_error_in_a_profile(monkeypatch):
    total, x = (ff.zeros(4, device="interpreter") for _ in range(2))
    accumulate(total, x, 1, threads=4)
    with pytest.raises(IndexError), ff.profile() as profile:
        accumulate(total, x, 1, threads=5)
    monkeypatch.setattr(accumulate, "_first_call", None)
    accumulate(total, x, 1, threads=4)
    assert profile.events == [] and len(profile.table().splitlines()) == 1
