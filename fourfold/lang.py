"""The public language and runtime, for code below the top layer: the op library imports this as `ff`.

What `fourfold` itself does not export, such as `Operands` and `Ufunc`, is for that library alone.
"""

import importlib as _importlib
import typing as _typing
from builtins import bool as bool

from .dsl import tile as tile
from .dsl.definitions import func as func
from .dsl.definitions import grad as grad
from .dsl.errors import CompileError as CompileError
from .dsl.language import *  # noqa: F403
from .dsl.types import Array as Array
from .dsl.types import Const as Const
from .dsl.vectors import vector as vector
from .runtime import copying as _copying  # noqa: F401  (it gives device arrays their copy)
from .runtime import views as views
from .runtime.array import DeviceArray as DeviceArray
from .runtime.array import broadcast_to as broadcast_to
from .runtime.array import element_dtype as element_dtype
from .runtime.array import empty as empty
from .runtime.array import spread_over as spread_over
from .runtime.array import zeros as zeros
from .runtime.discovery import device as device
from .runtime.discovery import devices as devices
from .runtime.discovery import synchronize as synchronize
from .runtime.errors import DeviceError as DeviceError
from .runtime.errors import RaceError as RaceError
from .runtime.fusion.elementwise import Elementwise as Elementwise
from .runtime.fusion.elementwise import elementwise as elementwise
from .runtime.fusion.reduction import reduction as reduction
from .runtime.fusion.reduction import scan as scan
from .runtime.graphs import capture as capture
from .runtime.groups import DeviceGroup as DeviceGroup
from .runtime.interop import asarray as asarray
from .runtime.kernel import Kernel as Kernel
from .runtime.kernel import kernel as kernel
from .runtime.operands import Operands as Operands
from .runtime.profiling import profile as profile
from .runtime.scalars import Scalar as Scalar
from .runtime.scalars import fresh_words as fresh_words
from .runtime.scalars import scalar as scalar
from .runtime.steps import recording as recording
from .runtime.tuning import autotune as autotune

if _typing.TYPE_CHECKING:
    from .runtime.fusion.ufunc import Loop as Loop
    from .runtime.fusion.ufunc import Ufunc as Ufunc
else:

    def __getattr__(name: str) -> object:
        # Loaded only now, to keep `import fourfold` quick.
        if name in ("Loop", "Ufunc"):
            return getattr(_importlib.import_module(".runtime.fusion.ufunc", __package__), name)
        raise AttributeError(f"module 'fourfold.lang' has no attribute '{name}'")
