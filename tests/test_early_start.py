"""CUDA kernels that start while the one before them is ending."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fourfold as ff
from fourfold import Array, i32
from fourfold.codegen.compiler import compile_variant
from fourfold.codegen.targets import CUDA, cuda_for
from fourfold.dsl.frontend.kernel import compile_kernel
from fourfold.dsl.ir import Layout


@ff.kernel
def shuffle_and_add(x: Array[i32], out: Array[i32], amount: i32):
    i = ff.global_id()
    out[i] = x[(i * 129 + 77) % len(x)] + amount


@ff.kernel
def in_place(x: Array[i32], out: Array[i32]):
    out[ff.global_id()] += x[ff.global_id()]


@ff.kernel
def stores_on_either_side(x: Array[i32], out: Array[i32]):
    if x[0] > 0:
        out[x[1]] = 1
    else:
        out[x[2]] = x[3]


@ff.kernel(block=64)
def sums_in_a_loop(x: Array[i32], out: Array[i32]):
    bins = ff.local(i32, 4)
    for k in range(ff.thread_id(), len(x), 64):
        bins[k & 3] += x[k]
    ff.atomic_add(out, 0, ff.block_sum(bins[1]))


@ff.kernel
def loads_after_a_store(x: Array[i32], out: Array[i32]):
    if x[0] > 0:
        out[0] = 1
    out[1] = x[1]


@ff.kernel
def stores_in_a_loop(x: Array[i32], out: Array[i32]):
    for k in range(len(x)):
        out[k * 3] = x[k]


@ff.kernel
def stores_until_a_zero(x: Array[i32], out: Array[i32]):
    k = 0
    while x[k] != 0:
        out[k] = k
        k += 1


@ff.kernel(block=64)
def loads_after_a_sum(x: Array[i32], out: Array[i32]):
    total = ff.block_sum(x[ff.thread_id()])
    out[ff.thread_id()] = x[total]


@ff.kernel
def gathers_in_a_loop(x: Array[i32], out: Array[i32]):
    total = 0
    for k in range(len(out)):
        total += x[x[k]]
    out[0] = total


@ff.kernel
def follows_links(x: Array[i32], out: Array[i32]):
    total = 0
    for k in range(len(out)):
        link = x[k]
        place = link * 2
        total += x[place] * link + place
    out[0] = total


def compiled(kernel, target):
    layouts = [Layout("dense", aligned=True)] * 2
    return compile_variant(compile_kernel(kernel.definition).kernel, target, layouts, (0, 1), False, 16)


def ptx_of(source, options):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", 0, [], [])
    assert not nvrtc.nvrtcCompileProgram(program, len(options), [flag.encode() for flag in options])[0]
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.decode()


@pytest.mark.parametrize("kernel", [shuffle_and_add, in_place, stores_on_either_side, sums_in_a_loop])
def test_it_waits_before_any_access_and_uses_no_read_only_cache(kernel):
    source, entry = compiled(kernel, cuda_for(90))
    before, after = ptx_of(source, entry.options).split("griddepcontrol.wait;")
    assert entry.starts_early and "__restrict__" not in source
    assert set(re.findall(r"\b(?:ld|st|atom|red)\.(\w+)", before)) <= {"param", "local"}
    assert not re.search(r"\b(bra|ret)\b", before)
    assert "ld.global" in after and ".nc" not in after


@pytest.mark.parametrize(
    ("kernel", "target"),
    [
        (loads_after_a_store, cuda_for(90)),
        (stores_in_a_loop, cuda_for(90)),
        (stores_until_a_zero, cuda_for(90)),
        (loads_after_a_sum, cuda_for(90)),
        (gathers_in_a_loop, cuda_for(90)),
        (follows_links, cuda_for(90)),
        (shuffle_and_add, cuda_for(80)),
        (shuffle_and_add, CUDA),
    ],
)
def test_others_keep_their_restricted_pointers_and_start_as_usual(kernel, target):
    source, entry = compiled(kernel, target)
    assert not entry.starts_early and "griddepcontrol" not in source and "__restrict__" in source


@pytest.mark.drivers_only
@pytest.mark.parametrize("size", [256, 2**15, 2**20])
@pytest.mark.parametrize("replayed", [False, True])
def test_each_launch_sees_all_that_came_before_it(shader_device, size, replayed):
    if shader_device.kind == "cpu" and size > 256:
        pytest.skip("only a GPU overlaps launches")
    x, y, sums = (ff.zeros(size, i32) for _ in range(3))
    expected, expected_sums = np.arange(size, dtype=np.int32), np.zeros(size, np.int32)
    order = (expected * 129 + 77) % size

    def work():
        for amount in range(20):
            shuffle_and_add(x, y, amount, threads=size)
            if amount % 3 == 0:
                # The driver's own clear and copy come between kernels too.
                in_place(ff.zeros(size, i32), y, threads=size)
                x[...] = y
                in_place(x, sums, threads=size)
            shuffle_and_add(y, x, 1, threads=size)
            in_place(x, sums, threads=size)

    work()
    with ff.capture() as graph:
        work()
    x[...], sums[...] = expected, expected_sums
    for _ in range(3):
        # A timer holds a GPU back until all is queued, so that the launches meet.
        shader_device.time(graph.replay if replayed else work)
        for amount in range(20):
            halfway = expected[order] + amount
            expected = halfway[order] + 1
            expected_sums += expected + halfway * (amount % 3 == 0)
    assert_array_equal(x.numpy(), expected)
    assert_array_equal(sums.numpy(), expected_sums)
