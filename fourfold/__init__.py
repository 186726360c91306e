"""Write a GPU kernel once in Python. Get CUDA C, WGSL, Metal and OpenCL, and run it on any device."""

import importlib as _importlib
import typing as _typing

from .dsl import suggestions as _suggestions

# Editors complete every name that a `*` could bring, whatever `__all__` says.
from .dsl.language import (  # isort: skip
    acos, acosh, asin, asinh, atan, atan2, atanh, atomic_add, atomic_and, atomic_compare_exchange,
    atomic_exchange, atomic_max, atomic_min, atomic_or, atomic_xor, barrier, bf16, bitcast, block_broadcast,
    block_id, block_max, block_min, block_reduce, block_scan, block_size, block_sum, cbrt, ceil, clamp, clz,
    copysign, cos, cosh, cross, ctz, dot, dot4_i8, erf, erfc, exp, exp2, expm1, f16, f32, f64, fail, floor,
    fma, fmax, fmin, fmod, global_id, grid_size, hypot, i8, i16, i32, i64, isfinite, isinf, isnan, length,
    load, local, log, log1p, log2, log10, mulhi, normalize, popcount, rsqrt, shared, shared_barrier, sign,
    sin, sinh, sqrt, subgroup_ballot, subgroup_id, subgroup_lane, subgroup_max, subgroup_min,
    subgroup_shuffle, subgroup_size, subgroup_sum, tan, tanh, thread_id, trunc, u8, u16, u32, u64, unroll,
    vec2, vec3, vec4,
    abs as abs, max as max, min as min, pow as pow, round as round,
)  # fmt: skip
from .lang import Array as Array
from .lang import CompileError as CompileError
from .lang import Const as Const
from .lang import DeviceArray as DeviceArray
from .lang import DeviceError as DeviceError
from .lang import DeviceGroup as DeviceGroup
from .lang import Kernel as Kernel
from .lang import RaceError as RaceError
from .lang import asarray as asarray
from .lang import autotune as autotune
from .lang import bool as bool
from .lang import capture as capture
from .lang import device as device
from .lang import devices as devices
from .lang import elementwise as elementwise
from .lang import empty as empty
from .lang import func as func
from .lang import grad as grad
from .lang import kernel as kernel
from .lang import profile as profile
from .lang import reduction as reduction
from .lang import scalar as scalar
from .lang import scan as scan
from .lang import synchronize as synchronize
from .lang import tile as tile
from .lang import vector as vector
from .lang import zeros as zeros
from .runtime.operators import OPERATIONS as _OPERATIONS

# An operator of a device array loads its part of the op library when it is first used.
_OPERATIONS.find = lambda name: _importlib.import_module(".ops._operations", __name__).find(name)

# `from fourfold import *` must not hide Python's own functions.
__all__ = [
    "Array",
    "CompileError",
    "Const",
    "DeviceArray",
    "DeviceError",
    "DeviceGroup",
    "Kernel",
    "RaceError",
    "acos",
    "acosh",
    "asarray",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "atomic_add",
    "atomic_and",
    "atomic_compare_exchange",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "autotune",
    "barrier",
    "bf16",
    "bitcast",
    "block_broadcast",
    "block_id",
    "block_max",
    "block_min",
    "block_reduce",
    "block_scan",
    "block_size",
    "block_sum",
    "capture",
    "cbrt",
    "ceil",
    "clamp",
    "clz",
    "copysign",
    "cos",
    "cosh",
    "cross",
    "ctz",
    "device",
    "devices",
    "dot",
    "dot4_i8",
    "elementwise",
    "empty",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "f16",
    "f32",
    "f64",
    "fail",
    "floor",
    "fma",
    "fmax",
    "fmin",
    "fmod",
    "func",
    "global_id",
    "grad",
    "grid_size",
    "hypot",
    "i8",
    "i16",
    "i32",
    "i64",
    "isfinite",
    "isinf",
    "isnan",
    "kernel",
    "length",
    "load",
    "local",
    "log",
    "log1p",
    "log2",
    "log10",
    "mulhi",
    "normalize",
    "ops",
    "popcount",
    "profile",
    "reduction",
    "rsqrt",
    "scalar",
    "scan",
    "shared",
    "shared_barrier",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "subgroup_ballot",
    "subgroup_id",
    "subgroup_lane",
    "subgroup_max",
    "subgroup_min",
    "subgroup_shuffle",
    "subgroup_size",
    "subgroup_sum",
    "synchronize",
    "tan",
    "tanh",
    "thread_id",
    "tile",
    "trunc",
    "u8",
    "u16",
    "u32",
    "u64",
    "unroll",
    "vec2",
    "vec3",
    "vec4",
    "vector",
    "zeros",
]  # fmt: skip

if _typing.TYPE_CHECKING:
    from . import ops as ops
    from .pytorch import torch_op as torch_op
else:

    def __getattr__(name: str) -> object:
        if name == "ops":
            return _importlib.import_module(".ops", __name__)
        if name == "torch_op":
            return _importlib.import_module(".pytorch", __name__).torch_op
        is_op = not name.startswith("_") and name in __getattr__("ops").__all__
        hint = f"for arrays, use ff.ops.{name}" if is_op else _suggestions.equivalent(name)
        raise AttributeError(f"module 'fourfold' has no attribute '{name}'{f'; {hint}' if hint else ''}")


__version__ = "0.1.0"
