"""The types that elementwise ops compute in. They are NumPy 2's, but 64 bits wide only if an operand is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fourfold import lang as ff
from fourfold.lang import Loop

BOOL, I32, F16, F32, F64, COMPLEX = (np.dtype(code) for code in ("?", "i4", "f2", "f4", "f8", "c8"))
BF16 = np.dtype(ff.bf16)
# A dtype; `int`, `float` or `complex` for one of Python's numbers; or None for what was left out.
Kinds = tuple[Any, ...]
# The names of the 64-bit types that the device has.
Wide = Collection[str]
Choose = Callable[[Kinds, Wide], Loop]


def is_integer(kind: Any) -> bool:
    """Bools count."""
    return kind is int or (isinstance(kind, np.dtype) and kind.kind in "biu")


def is_complex(kind: Any) -> bool:
    return kind is complex or (isinstance(kind, np.dtype) and kind == COMPLEX)


def names_of(kinds: Kinds) -> str:
    return " and ".join(f"a Python {each.__name__}" if type(each) is type else str(each) for each in kinds)


def check_present(kinds: Kinds) -> None:
    if any(kind is None for kind in kinds):
        raise TypeError("each operand must be an array or a number, not None")


def numpy_types(kinds: Kinds, model: np.ufunc | None = None) -> list[np.dtype[Any]]:
    """What NumPy gives the operands, and then the result, of `model`; with none, their common type."""
    check_present(kinds)
    dtypes = {kind for kind in kinds if isinstance(kind, np.dtype)}
    # NumPy has no rules for bf16, which takes those of f16. The two meet in f32.
    stand_in = F32 if F16 in dtypes else F16
    plain = [stand_in if isinstance(kind, np.dtype) and kind == BF16 else kind for kind in kinds]
    if model is None or not dtypes:
        plain = [np.result_type(*(kind() if type(kind) is type else kind for kind in plain))] * len(kinds)
    try:
        found = [*plain, plain[0]] if model is None else model.resolve_dtypes((*plain, None))
    except TypeError:
        raise TypeError(f"it is not defined for {names_of(kinds)}") from None
    return [BF16 if each == F16 == stand_in and BF16 in dtypes else each for each in found]


def narrowed(dtype: np.dtype[Any], kinds: Kinds, wide: Wide) -> np.dtype[Any]:
    if dtype.itemsize < 8 or dtype.kind == "c":
        return COMPLEX if dtype.kind == "c" else dtype
    dtypes = [kind for kind in kinds if isinstance(kind, np.dtype) and kind != COMPLEX]
    if dtype.kind == "f":
        return dtype if "f64" in wide and any(each.itemsize == 8 for each in dtypes) else F32
    if all(each == BOOL for each in dtypes):
        return I32
    # No narrower type holds both u32 and a signed integer.
    if (name := f"{dtype.kind}64") not in wide:
        raise TypeError(f"it needs {name} for {names_of(kinds)}, which this device lacks; cast to 32 bits")
    return dtype


def loop_types(kinds: Kinds, wide: Wide, model: np.ufunc | None = None) -> Sequence[np.dtype[Any]]:
    return [narrowed(dtype, kinds, wide) for dtype in numpy_types(kinds, model)]


def like(
    model: np.ufunc | None, real: Any, *, integer: Any = None, complex: Any = None, wraps: bool = False
) -> Choose:
    """An op with the types of `model`. Integers and bools take the function for floats, if they have none."""

    def choose(kinds: Kinds, wide: Wide) -> Loop:
        if complex is None and any(map(is_complex, kinds)):
            raise TypeError("it is not defined for complex64")
        *operands, result = loop_types(kinds, wide, model)
        function = complex if is_complex(operands[0]) else (is_integer(operands[0]) and integer) or real
        return Loop(function, tuple(operands), result, wraps)

    return choose


def f32_kernels(module: dict[str, Any]) -> dict[str, ff.Kernel]:
    """For export: a kernel on f32 arrays for each public op of a module that has not named its own."""
    ops = [op for op in module.values() if isinstance(op, ff.Ufunc) and op.__name__ in module["__all__"]]
    return {
        name: op.kernel(*[F32] * len(op.operands))
        for op in ops
        if (name := f"{op.__name__}_f32") not in module
    }
