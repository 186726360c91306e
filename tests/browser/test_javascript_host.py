"""`fourfold compile --host js`, run in Chromium."""

import base64

import numpy as np
import pytest

from .chromium import Page, ScriptError
from .exporting import AWKWARD_TEXT, export, kernels_named

KERNELS = """
class Pair(NamedTuple):
    a: f32
    b: f32

@ff.kernel
def axpy(y: Array[f32], x: Array[f32], alpha: f32 = 0.5):
    i = ff.global_id()
    y[i] += alpha * x[i]

@ff.kernel
def add_rows(y: Array[f16], x: Array[f16], unused: Array[u8]):
    row, col = ff.global_id(0), ff.global_id(1)
    y[row, col] += x[row, col]

@ff.kernel(block=64)
def row_sum(x: Array[f32], out: Array[f32]):
    total = 0.0
    for col in range(ff.thread_id(), x.shape[1], 64):
        total += x[ff.block_id(), col]
    total = ff.block_sum(total)
    if ff.thread_id() == 0:
        out[ff.block_id()] = total

@ff.kernel(block=1)
def number_blocks(out: Array[i32]):
    out[ff.block_id()] += ff.block_id()

@ff.kernel
def swap(pairs: Array[Pair]):
    pair = pairs[ff.global_id()]
    pairs[ff.global_id()] = Pair(pair.b, pair.a)

@ff.kernel
def fan_out(
    x: Array[f32], a: Array[f32], b: Array[f32], c: Array[f32], d: Array[f32], e: Array[f32],
    f: Array[f32], g: Array[f32], h: Array[f32], j: Array[u8], k: Array[f16], m: Array[f16],
):
    i = ff.global_id()
    a[i], b[i], c[i], d[i], e[i], f[i], g[i], h[i] = x[i], x[i], x[i], x[i], x[i], 2.0, 3.0, x[i] + m[i]
    j[i], k[i] = i32(x[i]), -x[i]

@ff.kernel
def scalars(out: Array[f32], big: u32, nest: tuple[f32, tuple[i32, bool]] = (-math.inf, (-2, True))):
    out[0], out[1], out[2], out[3] = f32(big >> 24), nest[0], f32(nest[1][0]), f32(nest[1][1])

@ff.kernel
def wide(a: Array[f64]):
    a[0] = 1.0
"""
RESERVED = ["delete", "default", "function", "then", "Math", "launch", "WGSL", "__proto__", "größe"]
ARGUMENTS = ["new", "toString", "constructor", "threads", "device", "__proto__", "λ"]
# Arrays come as {data, shape}, or as the name of another to share its buffer. Returns their contents.
_RUN = """async (name, pairs, grid, requiredFeatures) => {
  const module = await import("/js/k.js");
  const device = await (await navigator.gpu.requestAdapter()).requestDevice({ requiredFeatures });
  const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
  const args = new Map(pairs);
  for (const [key, value] of args) {
    if (value?.same) args.set(key, args.get(value.same));
    if (value?.data === undefined) continue;
    const data = Uint8Array.from(atob(value.data), (each) => each.charCodeAt(0));
    const usage = value.usage ?? STORAGE | COPY_SRC | COPY_DST;
    value.buffer = device.createBuffer({ size: data.length, usage });
    device.queue.writeBuffer(value.buffer, 0, data);
  }
  await module[name](device, Object.fromEntries(args), grid);
  const contents = [];
  for (const [key, { buffer }] of [...args].filter(([, value]) => value?.buffer)) {
    const copy = device.createBuffer({ size: buffer.size, usage: MAP_READ | COPY_DST });
    const encoder = device.createCommandEncoder();
    encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
    device.queue.submit([encoder.finish()]);
    await copy.mapAsync(GPUMapMode.READ);
    const bytes = new Uint8Array(copy.getMappedRange());
    contents.push([key, btoa(Array.from(bytes, (each) => String.fromCharCode(each)).join(""))]);
  }
  device.destroy();
  return contents;
}"""


def sent(array, **changes):
    data = array.tobytes() + bytes(-array.nbytes % 16)
    return {"data": base64.b64encode(data).decode(), "shape": array.shape, **changes}


def run(page, kernel, grid, arguments, features=()):
    """Launch a kernel, and update the NumPy arrays among its arguments."""
    pairs = [
        (key, sent(value) if isinstance(value, np.ndarray) else value) for key, value in arguments.items()
    ]
    for key, data in page.call(_RUN, kernel, pairs, grid, features):
        if isinstance(array := arguments[key], np.ndarray):
            array.flat = np.frombuffer(base64.b64decode(data), array.dtype, array.size)


def ramp(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(0, 251, shape).astype(dtype)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    kernels = KERNELS + kernels_named(RESERVED, ARGUMENTS)
    with Page(export(tmp_path_factory.mktemp("js"), kernels, "--host", "js", "--target", "wgsl")) as opened:
        yield opened


@pytest.mark.parametrize("size", [0, 1, 1027])
def test_independent_threads(page, size):
    y, x = ramp(size), ramp(size)[::-1].copy()
    expected = y + 0.5 * x - 2 * x
    run(page, "axpy", {"threads": size}, {"y": y, "x": x})
    run(page, "axpy", {"threads": [size]}, {"y": y, "x": x, "alpha": -2})
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("width", [1, 12, 16])
def test_each_entry_point_gets_the_rows_that_suit_it(page, width):
    y, x = ramp(5, width, dtype=np.float16), ramp(width, 5, dtype=np.float16).T.copy()
    expected = y + x
    run(page, "add_rows", {"threads": [5, width]}, {"y": y, "x": x, "unused": ramp(0, dtype=np.uint8)})
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("width", [0, 1000, 1001])
def test_cooperating_threads(page, width):
    x, out = ramp(3, width), np.ones(3, np.float32)
    run(page, "row_sum", {"blocks": 3}, {"x": x, "out": out})
    np.testing.assert_array_equal(out, x.sum(axis=1))


def test_more_groups_than_one_axis_takes(page):
    out = np.zeros(70_001, np.int32)
    run(page, "number_blocks", {"blocks": len(out)}, {"out": out})
    np.testing.assert_array_equal(out, np.arange(len(out)))


def test_structs(page):
    pairs = ramp(5, 2)
    run(page, "swap", {"threads": 5}, {"pairs": pairs})
    np.testing.assert_array_equal(pairs, ramp(5, 2)[:, ::-1])


def test_more_arrays_than_bindings(page):
    x, m = ramp(33), ramp(35, dtype=np.float16)
    arrays = {name: np.full(35, 7, np.float32) for name in "abcdefgh"}
    arrays |= {"j": np.full(35, 7, np.uint8), "k": np.full(35, 7, np.float16)}
    run(page, "fan_out", {"threads": 33}, {"x": x, "m": m, **arrays})
    for found, expected in zip(arrays.values(), [x, x, x, x, x, 2, 3, x + m[:33], x, -x], strict=True):
        np.testing.assert_array_equal(found, [*np.broadcast_to(expected, 33), 7, 7])


def test_scalars_and_their_defaults(page):
    out = np.zeros(4, np.float32)
    run(page, "scalars", {"threads": 1}, {"out": out, "big": 2**32 - 1})
    assert out.tolist() == [255, -np.inf, -2, 1]
    run(page, "scalars", {"threads": 1}, {"out": out, "big": 0, "nest": [1.5, [-9, False]]})
    assert out.tolist() == [0, 1.5, -9, 0]


def test_any_name_works(page):
    exported = [name + "_" * (name == "then") for name in RESERVED]
    keys = page.call("async () => Object.keys(await import('/js/k.js'))")
    assert set(exported) < set(keys) and "wide" not in keys
    for position, name in enumerate(exported):
        out = np.zeros(1, np.int32)
        run(page, name, {"threads": 1}, {"out": out, ARGUMENTS[position % len(ARGUMENTS)]: 100})
        assert out[0] == 99 + len(ARGUMENTS)


def test_the_status_word_rejects_the_promise(page):
    with pytest.raises(ScriptError) as caught:
        run(page, "delete", {"threads": 1}, {"out": np.zeros(1, np.int32), "new": -99})
    assert f"ValueError: {AWKWARD_TEXT} (in delete, k.py:" in str(caught.value)


_AXPY = {"y": ramp(4), "x": ramp(4)}
_SCALARS = {"out": ramp(4), "big": 1}


@pytest.mark.parametrize(
    ("kernel", "grid", "arguments", "words"),
    [
        ("axpy", {"threads": 5}, _AXPY, "RangeError: axpy: 'y' has 4 elements"),
        ("axpy", {"threads": -1}, _AXPY, "TypeError: .*threads"),
        ("axpy", {"threads": [2, 2]}, _AXPY, "TypeError: .*a count"),
        ("axpy", {"blocks": 1}, _AXPY, "TypeError: .*threads"),
        ("add_rows", {"threads": [2**20, 2**20]}, {}, "RangeError: .*more than the limit"),
        ("axpy", {"threads": 4}, {"y": ramp(4)}, "TypeError: axpy: 'x' must be { buffer"),
        ("axpy", {"threads": 4}, _AXPY | {"x": ramp(4, 1)}, "TypeError: .*'x' must have rank 1"),
        ("axpy", {"threads": 4}, _AXPY | {"x": sent(ramp(4), shape=[5])}, "RangeError: .*buffer of 32 bytes"),
        ("axpy", {"threads": 4}, _AXPY | {"x": {"same": "y"}}, "TypeError: .*'x' needs another buffer"),
        ("axpy", {"threads": 4}, _AXPY | {"x": sent(ramp(4), usage=8)}, "Error: axpy: .*Storage"),
        ("axpy", {"threads": 4}, _AXPY | {"alhpa": 1}, "TypeError: axpy has no argument 'alhpa'"),
        ("axpy", {"threads": 4}, _AXPY | {"alpha": "1"}, "TypeError: .*'alpha' must be a number"),
        ("axpy", {"threads": 4}, _AXPY | {"alpha": 1e39}, "RangeError: .*fit in f32"),
        ("swap", {"threads": 2}, {"pairs": ramp(2, 3)}, "TypeError: .*2 fields"),
        ("scalars", {"threads": 1}, {"out": ramp(4)}, "TypeError: .*'big' must be a number"),
        ("scalars", {"threads": 1}, _SCALARS | {"big": -1}, "RangeError: .*fit in u32"),
        ("scalars", {"threads": 1}, _SCALARS | {"big": 0.5}, "RangeError: .*fit in u32"),
        ("scalars", {"threads": 1}, _SCALARS | {"nest": [1, 2, True]}, "TypeError: .*'nest'"),
    ],
)
def test_bad_calls_are_refused(page, kernel, grid, arguments, words):
    with pytest.raises(ScriptError, match=words):
        run(page, kernel, grid, arguments)


def test_an_export_with_subgroups(tmp_path):
    x, out = ramp(3, 500), np.zeros(3, np.float32)
    with Page(export(tmp_path, KERNELS, "--host", "js", "--target", "wgsl", "--subgroups")) as page:
        with pytest.raises(ScriptError, match='the feature "subgroups"'):
            run(page, "row_sum", {"blocks": 3}, {"x": x, "out": out})
        run(page, "row_sum", {"blocks": 3}, {"x": x, "out": out}, ["subgroups"])
    np.testing.assert_array_equal(out, x.sum(axis=1))
