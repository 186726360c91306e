"""What each target can do. The defaults are the portable forms that are exported; a device may offer more."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..dsl.limits import MAX_SUBGROUP

WIDE_TYPES = frozenset({"f64", "i64", "u64"})


@dataclass(frozen=True)
class Target:
    name: str
    extension: str
    wide_types: frozenset[str]
    max_block: int
    max_shared_bytes: int
    # Groups along x before they have to be laid out in rows; 0 if they never have.
    max_groups_x: int = 0
    # Storage buffers that an entry point may bind; 0 if there is no practical limit.
    max_buffers: int = 0
    # All of a thread's local arrays together; 0 if there is no stated limit.
    max_local_bytes: int = 0
    # Whether memory that is written may be bound to two arguments.
    overlapping_bindings: bool = True
    # Whether the host can hand over a pointer into the middle of a buffer.
    offset_pointers: bool = False
    # Whether threads can exchange values without shared memory, and in what number if that is fixed.
    subgroups: bool = False
    subgroup_width: int = 0
    # Whether the shader must declare the extensions that it uses, as browsers demand and wgpu refuses.
    declares_extensions: bool = True
    # Whether OpenCL C may hold inline PTX, as on NVIDIA's driver, which offers subgroups in no other way.
    inline_ptx: bool = False
    # Whether WGSL may use wgpu's `u64` for the upper half of a product, which else takes four products.
    wide_products: bool = False
    # Whether one instruction can add to an f32 in global memory, where the language itself has none.
    global_float_add: bool = False
    # Whether a store to a vector's component leaves the others alone: so in SPIR-V, but not in WGSL at large.
    component_stores: bool = False
    # Whether the device is a CPU, which wants long simple loops instead of many threads.
    cpu: bool = False
    # Whether the driver ends long loops early without a word, so that kernels must notice it.
    cuts_loops: bool = False
    # Whether the spare lanes of a partly filled subgroup follow branches to barriers, as on lavapipe.
    runs_spare_lanes: bool = False
    # Whether a buffer can be addressed as any type. If not, it is an array of words of one type.
    pointers: bool = True
    # Whether the shader compiler refuses a barrier that depends on what shared memory holds.
    strict_uniformity: bool = False
    # Whether a loop can be marked for the driver to unroll.
    unroll_pragma: bool = True
    # For CUDA: the compute capability to use, such as 90, or 0 for code that any runs; and the card's size.
    architecture: int = 0
    multiprocessors: int = 0
    # For Metal: whether SIMD-groups are 32 wide and have matrices, as on Apple's own GPUs since the A14.
    simdgroup_matrices: bool = False
    # What a host passes to the shader compiler.
    options: tuple[str, ...] = ()


CUDA = Target(
    "cuda", "cu", WIDE_TYPES, 1024, 48 * 1024, offset_pointers=True, subgroups=True, subgroup_width=32
)
WGSL = Target(
    "wgsl",
    "wgsl",
    frozenset(),
    256,
    16 * 1024,
    max_groups_x=65535,
    max_buffers=8,
    max_local_bytes=8192,
    overlapping_bindings=False,
    pointers=False,
    strict_uniformity=True,
    unroll_pragma=False,
)
METAL = Target(
    "metal",
    "metal",
    frozenset({"i64", "u64"}),
    1024,
    32 * 1024,
    max_buffers=30,
    overlapping_bindings=False,
    subgroups=True,
    options=("-fno-fast-math",),
)
OPENCL = Target("opencl", "cl", WIDE_TYPES, 1024, 32 * 1024, options=("-cl-std=CL1.2",))

TARGETS = {target.name: target for target in (CUDA, WGSL, METAL, OPENCL)}

# For each CUDA architecture that can be exported for: the shared KiB that all its cards allow a block,
# and the multiprocessors of its largest.
CUDA_ARCHITECTURES = {80: (99, 108), 90: (227, 132)}


def cuda_for(architecture: int) -> Target:
    shared, count = CUDA_ARCHITECTURES[architecture]
    return replace(CUDA, architecture=architecture, max_shared_bytes=shared * 1024, multiprocessors=count)


def has_spare_lanes(block_size: int, target: Target) -> bool:
    """Whether lanes that are no threads of the block run beside them."""
    return target.runs_spare_lanes and block_size % (target.subgroup_width or MAX_SUBGROUP) != 0
