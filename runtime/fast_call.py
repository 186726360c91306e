"""Writes the Python function that a kernel is called through.

It has the kernel's own parameters, so that Python binds the arguments, and no loops over them. A call whose
arrays look like those of an earlier one finds its plan in a single dictionary look-up.
"""

from __future__ import annotations

import inspect
import itertools
import keyword
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..dsl.frontend.values import constant_key
from .array import DeviceArray
from .settings import check_setting

# Every `$` becomes a prefix that none of the kernel's parameters has.
_TEMPLATE = """
def call({parameters}):
    $extents = threads if blocks is None else blocks
    if (
        $type($extents) is $int or ($type($extents) is $tuple and $only_ints($map($type, $extents)))
    ) and {arrays_are_plain}:
        try:
            $plan, $watches = $plans[threads, blocks, ($check_setting(), {choices}), {specs}]
        except $LookupErrors:
            pass
        else:
            for $read, $value in $watches:
                if $read() is not $value:
                    break
            else:
                return $plan(({arrays}), ({scalars}))
    return $otherwise(({everything}), ({arrays}), ({scalars}), threads, blocks, ($check_setting(), {choices}))
"""
_HELPERS = {
    "type": type,
    "int": int,
    "tuple": tuple,
    "map": map,
    "len": len,
    "only_ints": frozenset({int}).issuperset,
    # Types whose equal values are interchangeable, which is not so of 0.0 and -0.0.
    "exact": frozenset({int, bool, str}),
    "LookupErrors": (KeyError, TypeError),
    "DeviceArray": DeviceArray,
    "constant_key": constant_key,
    "check_setting": check_setting,
}
_MAX_PAIRS = 10


def make_call(
    name: str,
    signature: inspect.Signature,
    kinds: Mapping[str, str],
    plans: Mapping[Hashable, Any],
    otherwise: Callable[..., None],
) -> Callable[..., None]:
    """`plans` holds a plan and its watches by `(threads, blocks, choices, *specs)`.

    It is used for arrays in buffers of their own. Any other call goes to `otherwise`.
    """
    prefix = "_"
    while any(each.startswith(prefix) for each in kinds):
        prefix += "_"
    declared, names = _parameters(signature)

    def listed(pattern: str, *wanted: str) -> list[str]:
        return [pattern.format(names[each]) for each, kind in kinds.items() if not wanted or kind in wanted]

    buffers = listed("{}._buffer", "array")
    distinct = [f"{a} is not {b}" for a, b in itertools.combinations(buffers, 2)]
    if len(distinct) > _MAX_PAIRS:
        distinct = [f"$len({{{', '.join(buffers)}}}) == {len(buffers)}"]
    plain = listed("$type({0}) is $DeviceArray and {0}._buffer.owner is None", "array") + distinct
    constants = listed("$type({0}), {0} if $type({0}) in $exact else $constant_key({0}),", "const")
    text = _TEMPLATE.format(
        parameters=declared,
        arrays_are_plain=" and ".join(plain) or "False",
        choices=" ".join(constants + listed("$type({}),", "generic")),
        specs=" ".join(listed("{}._spec,", "array")),
        arrays=" ".join(listed("{},", "array")),
        scalars=" ".join(listed("{},", "value", "generic")),
        everything=" ".join(listed("{},")),
    )
    defaults = {f"default{i}": p.default for i, p in enumerate(signature.parameters.values())}
    helpers = {**_HELPERS, **defaults, "plans": plans, "otherwise": otherwise}
    namespace: dict[str, Any] = {prefix + each: value for each, value in helpers.items()}
    exec(compile(text.replace("$", prefix), "<fourfold launch>", "exec"), namespace)
    call: Callable[..., None] = namespace["call"]
    call.__name__ = call.__qualname__ = name
    return call


def _parameters(signature: inspect.Signature) -> tuple[str, dict[str, str]]:
    """The parameter list, and what each parameter is called in it."""
    parameters = list(signature.parameters.values())
    # A parameter that is itself called `blocks` is renamed, and so can only be given by position.
    names = {
        p.name: f"$argument_{p.name}"
        if p.name in ("threads", "blocks") or keyword.iskeyword(p.name)
        else p.name
        for p in parameters
    }
    parts = [names[p.name] + f"=$default{i}" * (p.default is not p.empty) for i, p in enumerate(parameters)]
    kinds = [parameter.kind for parameter in parameters]
    parts.insert(len(kinds) - kinds.count(inspect.Parameter.KEYWORD_ONLY), "*")
    if by_position := kinds.count(inspect.Parameter.POSITIONAL_ONLY):
        parts.insert(by_position, "/")
    return ", ".join([*parts, "threads=None", "blocks=None"]), names
