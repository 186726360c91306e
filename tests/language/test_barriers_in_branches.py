"""Threads may part ways after a barrier under a uniform branch. PoCL 3.1 gets that wrong unaided."""

import numpy as np
import pytest

import fourfold as ff
from fourfold import Array, Const, i32


@ff.kernel(block=16)
def count(out: Array[i32], n: i32, ENDING: Const[str]):
    t = ff.thread_id()
    for i in range(n):
        if i > 0:
            ff.barrier()
            if t < i:
                out[t] += 1
            if ENDING == "continue" and i == 2:
                continue
            if ENDING == "break" and i == 3:
                break
            if ENDING == "return" and i == 3:
                return
        out[t] += 100
    if n > 1:
        ff.barrier()
        if t % 3 == 0:
            return
        out[t] += 10000


@pytest.mark.parametrize(
    ("ending", "last_pass", "whole_passes"),
    [("", 4, 5), ("continue", 4, 4), ("break", 3, 3), ("return", 3, 3)],
)
def test_each_thread_takes_its_own_way(device, ending, last_pass, whole_passes):
    out, t = np.zeros(16, np.int32), np.arange(16)
    count(out, 5, ending, blocks=1)
    at_end = 10000 * (t % 3 > 0) * (ending != "return")
    np.testing.assert_array_equal(out, np.maximum(last_pass - t, 0) + 100 * whole_passes + at_end)
