"""Write a GPU kernel once in Python. Get CUDA C, WGSL, Metal and OpenCL, and run it on any device."""

import importlib as _importlib
import typing as _typing

from .dsl import language as _language
from .dsl.language import *  # noqa: F403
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

if _typing.TYPE_CHECKING:
    from . import ops as ops
    from .pytorch import torch_op as torch_op
else:
    # `from fourfold import *` must not hide Python's own functions.
    __all__ = [
        *(name for name in _language.__all__ if name not in ("abs", "max", "min", "pow", "round")),
        *"Array Const CompileError DeviceArray DeviceError Kernel RaceError asarray device devices".split(),  # noqa: SIM905
        *("elementwise", "reduction", "scan"),
        *"empty func grad kernel ops synchronize tile vector zeros".split(),  # noqa: SIM905
        *("DeviceGroup", "autotune", "capture", "profile", "scalar"),
    ]

    def __getattr__(name: str) -> object:
        if name == "ops":
            return _importlib.import_module(".ops", __name__)
        if name == "torch_op":
            return _importlib.import_module(".pytorch", __name__).torch_op
        raise AttributeError(f"module 'fourfold' has no attribute '{name}'")


__version__ = "0.1.0"
