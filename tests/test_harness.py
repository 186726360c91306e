"""The CUDA and Metal harnesses must catch what they promise to, so these feed them faulty shaders."""

import re
from pathlib import Path

import harness
import numpy as np
import pytest

import fourfold as ff
from fourfold import Array, i32
from fourfold.codegen.manifest import Binding, Dispatch, EntryPoint

GENERATED = Path(__file__).parents[1] / "generated"
_SHADERS = {
    "cuda": """#define BARRIER __syncthreads()
#define SHARED __shared__
#define GLOBAL
extern "C" __global__ void __launch_bounds__(64) run(TYPE* x) {
    const int t = threadIdx.x;
BODY
}""",
    "metal": """#include <metal_stdlib>
using namespace metal;
#define BARRIER threadgroup_barrier(mem_flags::mem_threadgroup)
#define SHARED threadgroup
#define GLOBAL device
kernel void run(device TYPE* x [[buffer(0)]], uint index [[thread_index_in_threadgroup]]) {
    const int t = index;
BODY
}""",
}


def only(*names):
    return lambda test: pytest.mark.clang(pytest.mark.parametrize("host", names, indirect=True)(test))


on_both = only("cuda-host", "metal-host")


@pytest.fixture
def host(request, selected_devices):
    if re.sub(r"-\d+$", "", request.param) not in selected_devices:
        pytest.skip("FOURFOLD_TEST_DEVICES leaves it out")
    with harness.find(request.param) as found:
        yield found


def launch(host, source, x, groups=1, threads=64):
    entry = EntryPoint("run", (Binding(0, "array", "read_write"),), (), 0, Dispatch(threads, 1), ())
    array = ff.asarray(x)
    host.compile(source, entry).prepare((groups, 1))([array._handle], b"")
    return array.numpy()


def run(host, body, x=None, **shape):
    x = np.arange(64, dtype=np.int32) if x is None else x
    type = {"int32": "int", "float32": "float", "float16": "half"}[x.dtype.name]
    return launch(host, _SHADERS[host.target.name].replace("TYPE", type).replace("BODY", body), x, **shape)


@on_both
def test_a_barrier_orders_shared_memory_and_its_lack_shows(host):
    body = "SHARED int s[64]; s[t] = x[t]; BARRIER; x[t] = s[63 - t];"
    assert run(host, body).tolist() == list(range(64))[::-1]
    assert run(host, body.replace("BARRIER;", "")).tolist() != list(range(64))[::-1]


@on_both
def test_shared_memory_is_garbage_in_every_group(host):
    assert np.isnan(
        run(host, "SHARED float s[64]; x[t] = s[t]; s[t] = 1;", np.ones(64, "f4"), groups=2)
    ).all()


@on_both
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (t >= 5) return;\nBARRIER;", "divergent barrier: this thread ended"),
        ("if (t < 5) BARRIER;\nelse BARRIER;", "divergent barrier: this thread waits"),
        ("for (int k = 0; k <= t / 32; k++) BARRIER;", "divergent barrier"),
        ("const int4 v = *(GLOBAL const int4*)&x[1]; x[0] = v.x;", "misaligned"),
        ("int4 v; v = *(GLOBAL const int4*)&x[2]; x[0] = v.x;", "misaligned"),
        ("const int2 v = *(GLOBAL int2*)&x[0]; *(GLOBAL int2*)&x[1] = v;", "misaligned"),
        ("SHARED int s[8]; s[t] = 1;", "out of bounds"),
        ("x[t] = 1 / x[t];", "division by zero"),
        ("x[t] += 2147483647;", "signed overflow"),
        ("x[t] = int(1e9f * t);", "does not fit"),
    ],
)
def test_a_fault_is_an_error_and_leaves_the_device_usable(host, body, message):
    with pytest.raises(ff.DeviceError, match=rf"line \d+, group .*{message}"):
        run(host, body)
    assert run(host, "BARRIER; x[t] = 7;").tolist() == [7] * 64


@only("cuda-host")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (t < 16) x[t] = __shfl_sync(0xFFFFFFFFu, t, 0);", "needs lanes 0xffffffff, but lanes 0xffff "),
        ("x[t] = __ballot_sync(0xFFFFu, 1);", "needs lanes 0xffff, but"),
        ("if (t < 16) x[t] = __shfl_sync(0xFFFFu, t, 20);", "reads lane 20"),
    ],
)
def test_a_cuda_mask_names_the_lanes_that_take_part(host, body, message):
    with pytest.raises(ff.DeviceError, match=message):
        run(host, body)


@only("metal-host-8", "metal-host", "metal-host-64")
def test_metal_subgroups_have_their_width_and_only_active_lanes(host):
    lanes = np.arange(64).reshape(-1, host.width)
    assert run(host, "x[t] = simd_sum(t);").tolist() == lanes.sum(1).repeat(host.width).tolist()
    assert run(host, "x[t] = simd_prefix_inclusive_sum(t);").tolist() == lanes.cumsum(1).ravel().tolist()
    odd = run(host, "if (t % 2) x[t] = popcount((simd_vote::vote_t)simd_ballot(true));")[1::2]
    assert set(odd) == {host.width // 2}
    with pytest.raises(ff.DeviceError, match="reads lane 0"):
        run(host, "if (t % 2) x[t] = simd_shuffle(t, 0);")


@only("metal-host")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("threadgroup int s[4]; *(device int*)&s[0] = 1;", "address space"),
        ("*(int*)x = 1;", "address space"),
        ("thread int* p = x;", "address space|cannot initialize"),
        ("x[t] = erf(1.0f);", "undeclared identifier"),
        ("x[t] = expf(1.0f);", "undeclared identifier"),
        ("x[t] = get_local_id(0);", "undeclared identifier"),
        ("x[t] = min(t, index);", "ambiguous"),
        ("x[t] = simd_shuffle(long(t), 0);", "ambiguous"),
        ("double d = 1;", "poisoned|cl_khr_fp64"),
        ("x[t] = as_type<short>(t);", "same size"),
        ("atomic_fetch_add_explicit(x, 1, memory_order_relaxed);", "no matching function"),
        ("atomic_load_explicit((device atomic_int*)x, memory_order_acquire);", "undeclared identifier"),
    ],
)
def test_what_metal_lacks_does_not_compile(host, body, message):
    with pytest.raises(ff.DeviceError, match=f"(?s)could not compile.*({message})"):
        run(host, body)


@only("metal-host")
@pytest.mark.parametrize(
    "parameters",
    [
        "uint t [[thread_id]]",
        "int t [[thread_index_in_threadgroup]]",
        "device int* y [[buffer(0)]]",
        "uint t [[thread_position_in_grid]], uint3 g [[threadgroup_position_in_grid]]",
    ],
)
def test_a_metal_kernel_takes_only_what_the_specification_offers(host, parameters):
    with pytest.raises(ff.DeviceError, match="a Metal kernel"):
        launch(host, f"kernel void run(device int* x [[buffer(0)]], {parameters}) {{}}", np.zeros(4, "i4"))


_PRODUCT = """
    simdgroup_matrix<TYPE, 8, 8> a, b, c = make_filled_simdgroup_matrix<TYPE, 8, 8>(TYPE(2));
    threadgroup TYPE staged[64];
    simdgroup_load(a, x, 24);
    simdgroup_load(b, x, 24, ulong2(8, 1), true);
    simdgroup_multiply_accumulate(c, a, b, c);
    simdgroup_store(c, staged);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    simdgroup_load(c, staged);
    simdgroup_store(c, x + 16, 24, ulong2(0), true);"""


@only("metal-host")
@pytest.mark.parametrize(("dtype", "type"), [("f4", "float"), ("f2", "half")])
def test_metal_multiplies_matrices(host, dtype, type):
    x = np.random.default_rng(0).integers(-4, 5, (9, 24)).astype(dtype)
    got = run(host, _PRODUCT.replace("TYPE", type), x, threads=32)
    np.testing.assert_array_equal(got[:8, 16:], (x[:8, :8] @ x[1:, 8:16].T + 2).T)


@only("metal-host")
@pytest.mark.parametrize(
    ("body", "message"),
    [("if (t) simdgroup_load(a, x);", "needs lanes"), ("simdgroup_load(a, x + t);", "must be uniform")],
)
def test_a_metal_matrix_needs_its_whole_subgroup(host, body, message):
    with pytest.raises(ff.DeviceError, match=message):
        run(host, f"simdgroup_float8x8 a; {body}", np.zeros(128, "f4"), threads=32)


@only("metal-host-8", "metal-host-64")
def test_metal_matrices_need_32_lanes(host):
    with pytest.raises(ff.DeviceError, match="needs lanes"):
        run(host, _PRODUCT.replace("TYPE", "float"), np.zeros((9, 24), "f4"))


@on_both
def test_every_generated_file_compiles_with_all_its_entry_points(host):
    paths = sorted((GENERATED / host.target.name).rglob(f"*.{host.target.extension}"))
    assert paths
    for path in paths:
        source = path.read_text("utf-8")
        expected = len(re.findall(r"^(kernel|extern \"C\" __global__) ", source, re.MULTILINE))
        assert len(host.load(source).launchers) == expected > 0


@ff.kernel(block=128)
def _sum_by_subgroups(x: Array[i32], out: Array[i32]):
    partial = ff.subgroup_sum(x[ff.thread_id()])
    if ff.subgroup_lane() == 0:
        ff.atomic_add(out, 0, partial)
    out[1 + ff.thread_id()] = ff.block_sum(x[ff.thread_id()])
    if ff.thread_id() == 0:
        out[129] = ff.subgroup_size()


@only(*harness.NAMES)
def test_128_ones_sum_to_128_at_every_width(host):
    out = np.zeros(130, np.int32)
    _sum_by_subgroups(np.ones(128, np.int32), out, blocks=1)
    assert out.tolist() == [128] * 129 + [min(host.width, 32)]
