"""Write a GPU kernel once in Python. Get CUDA C, WGSL, Metal and OpenCL, and run it on any device."""

import importlib as _importlib
import typing as _typing

from .dsl import language as _language
from .lang import *  # noqa: F403

if _typing.TYPE_CHECKING:
    from . import ops as ops
else:
    # `from fourfold import *` must not hide Python's own functions.
    __all__ = [
        *(name for name in _language.__all__ if name not in ("abs", "max", "min", "pow", "round")),
        *"Array Const CompileError DeviceArray DeviceError Kernel RaceError asarray device devices".split(),  # noqa: SIM905
        *"empty func kernel ops synchronize vector zeros".split(),  # noqa: SIM905
    ]

    def __getattr__(name: str) -> object:
        if name == "ops":
            return _importlib.import_module(".ops", __name__)
        raise AttributeError(f"module 'fourfold' has no attribute '{name}'")


__version__ = "0.1.0"
