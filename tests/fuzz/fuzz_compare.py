"""Running a case on a device, and comparing its buffers with CPython's."""

import functools
import linecache
import os
import re
import traceback
from typing import NamedTuple
from unittest import mock

import numpy as np
from fuzz_numbers import TYPES, Undefined
from fuzz_python import HOST_NAMES, evaluate

import fourfold as ff
from fourfold.dsl.passes import Options, optimize
from fourfold.dsl.passes.specialize import specialize
from fourfold.dsl.validate import validate
from fourfold.runtime.instance import Instance
from fourfold.runtime.plan import layout_of

# Ways to use the interpreter: as it is, on optimised IR, and with FOURFOLD_CHECK=1, which must find nothing.
INTERPRETERS = ("interpreter", "optimized", "checked")
_FILE = "<fuzzed>"


class Difference(NamedTuple):
    # "wrong", or the name of the exception.
    kind: str
    detail: str


def open_device(name):
    if "-host" in name:
        import harness

        return harness.find(name)
    if name == "chromium":
        from browser.device import find

        return find()
    return ff.device("interpreter" if name in INTERPRETERS else name)


def can_run(text, name):
    wide = set(re.findall(r"\b[fiu]64\b", text))
    lacks_atomics = name.startswith("metal") and wide and re.search(r"total_\d+: Array\[.64", text)
    return wide <= open_device(name).limits.wide_types and not lacks_atomics


def is_promised(text, name):
    """WGSL lets a driver assume that there is no NaN or infinity."""
    return not (name.startswith(("webgpu", "chromium")) and re.search(r"\b(nan|inf)\b", text))


@functools.lru_cache(1)
def _load(text):
    linecache.cache[_FILE] = len(text), None, text.splitlines(keepends=True), _FILE
    names = {**HOST_NAMES, **{name: getattr(ff, name) for name in (*TYPES, "Array")}, "ff": ff}
    exec(compile(text, _FILE, "exec"), names)
    return names


def _plan_optimized(instance, request):
    layouts = [
        layout_of(array._spec, group, False, instance.kernel.cooperative)
        for array, group in zip(request.arrays, request.sharing.groups, strict=True)
    ]
    kernel = optimize(specialize(instance.kernel, layouts, request.sharing.same_as), Options())
    validate(kernel)
    return request.device.plan(kernel, instance.signature, request.grid, False)


def run(text, name):
    """A case's buffers after its launch on a device."""
    names = _load(text)
    # The interpreter's plans are kept by device, so the optimised one needs a kernel of its own.
    kernel = names["fuzzed"].specialize() if name == "optimized" else names["fuzzed"]
    with open_device(name) as device:
        buffers = {key: ff.asarray(data) for key, data in names["buffers"]().items()}
        with (
            mock.patch.dict(os.environ, FOURFOLD_CHECK=str(int(name == "checked"))),
            mock.patch.object(Instance, "plan", _plan_optimized if name == "optimized" else Instance.plan),
        ):
            names["launch"](kernel, **buffers)
        results = {key: array.numpy() for key, array in buffers.items()}
    # A campaign would otherwise keep thousands of programs that never run again.
    for key in [key for key in device.programs if key[1].name == "fuzzed"]:
        del device.programs[key]
    getattr(device, "_built", {}).clear()
    return results


def compare(text, name, programs=None):
    """How a device departs from CPython, if it does. Raises Undefined if the case has no right answer.

    `programs` are the case's programs by themselves, whose results CPython has at hand.
    """
    try:
        got = run(text, name)
    except Exception as error:
        detail = (
            str(error) if isinstance(error, ff.CompileError | ff.DeviceError) else traceback.format_exc(-3)
        )
        return Difference(type(error).__name__, detail)
    width = int(got["subgroup_size"][0]) if "subgroup_size" in got else 1
    if width not in (1, 2, 4, 8, 16, 32):
        return Difference("wrong", f"the subgroup size is {width}")
    for program in programs or (text,):
        for key, wanted in evaluate(program, width).items():
            ours, theirs = (x.astype(float) if x.dtype.kind in "fV" else x for x in (got[key], wanted))
            if len(wrong := np.flatnonzero((ours != theirs) & ((ours == ours) | (theirs == theirs)))):
                at = wrong[0]
                return Difference(
                    "wrong", f"{key}[{at}] is {ours[at]}, not {theirs[at]} ({len(wrong)} wrong)"
                )
    return None


def check(text, name):
    """The test of one case."""
    try:
        difference = compare(text, name)
    except Undefined as reason:
        raise AssertionError(f"the case has no right answer: {reason}") from reason
    assert difference is None, f"on {name}: {difference.detail}"
