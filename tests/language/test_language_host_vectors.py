"""Outside a kernel, a vector computes what it does in one. Constants are often worked out there."""

import pickle

import numpy as np
import pytest
from conformance import load_module

import fourfold as ff

HEAD = """
v, n, u = ff.vec3(1.5, -4, 9), ff.vector(ff.i32, 3)(1, -7, 4), ff.vector(ff.u32, 3)(1, 2, 2**32 - 1)
"""
RESULTS = {
    "n * 0.5": np.float32([0.5, -3.5, 2]),
    "n / 2": np.float32([0.5, -3.5, 2]),
    "n + v": np.float32([2.5, -11, 13]),
    "ff.sqrt(abs(n) * 4 // 7 * 4 // 2)": np.float32([0, 8**0.5, 2]),
    "n // 2 + n % 3": np.int32([1, -2, 3]),
    "n**2": np.int32([1, 49, 16]),
    "n**-1": np.float32([1, -1 / 7, 0.25]),
    "2**v": np.float32([2**1.5, 1 / 16, 512]),
    "v % 2": np.float32([1.5, 0, 1]),
    "(1, 2, 3) - v": np.float32([-0.5, 6, -6]),
    "~n & 6 | 1": np.int32([7, 7, 3]),
    "u + 1": np.uint32([2, 3, 0]),
    "u << n": np.uint32([2, 0, 2**32 - 16]),
    "ff.popcount(u)": np.int32([1, 1, 32]),
    "ff.max(n, 0.5)": np.float32([1, 0.5, 4]),
    "ff.floor(n)": np.int32([1, -7, 4]),
    "ff.u8(v * 30)": np.int32([45, 0, 255]),
    "ff.vec3(v.zx, n.y)": np.float32([9, 1.5, -7]),
    "ff.normalize(n.zzz) * 3**0.5": np.float32([1, 1, 1]),
}


@pytest.mark.parametrize("expression", RESULTS)
def test_the_host_and_a_kernel_agree_with_the_stated_result(tmp_path, expression):
    expected = RESULTS[expression]
    source = f"""{HEAD}
on_host = {expression}

@ff.kernel
def k(out: Array[type(on_host)]):
    result = {expression}
    assert type(result) is type(on_host)
    out[0] = result
"""
    module, out = load_module(tmp_path / "k.py", source), np.zeros((1, 3), expected.dtype)
    with ff.device("interpreter"):
        module.k(out, threads=1)
    for found in np.array(module.on_host), out[0]:
        np.testing.assert_allclose(
            found, expected, rtol=2e-7 if expected.dtype.kind == "f" else 0, strict=True
        )


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("max(v, 2 * v)", TypeError, "no order.*ff.max"),
        ("n + u", TypeError, "i32 and u32 can't be mixed"),
        ("v & 1", TypeError, "needs integers"),
        ("v + v.xy", TypeError, "differ in length"),
        ("v * [1, 2, 3]", TypeError, "not list"),
        ("v.w", AttributeError, "vec3 has no attribute 'w'"),
        ("v.x = 1", AttributeError, "can't change"),
    ],
)
def test_what_the_host_cannot_match_is_refused(code, error, message):
    with pytest.raises(error, match=message):
        exec(HEAD + code, {"ff": ff})


def test_a_vector_prints_and_pickles_as_itself():
    assert repr(pickle.loads(pickle.dumps(ff.vec2(1, 2.5)))) == "vec2(1.0, 2.5)"
