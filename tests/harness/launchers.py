"""Reading a shader's entry points, and writing for each the function that calls it with its arguments.

What an entry point takes comes from its text and not from the manifest, so a mismatch between them shows.
"""

import re
from dataclasses import dataclass

from .toolchain import BuildError

_CUDA_ENTRY = re.compile(
    r'extern "C" __global__ void\s+(?:__launch_bounds__\((\d+)[^)]*\)\s+)?(\w+)\(([^{]*)\)\s*{'
)
_METAL_ENTRY = re.compile(
    r"(?:\[\[max_total_threads_per_threadgroup\((\d+)\)\]\]\s*)?\bkernel void (\w+)\(([^{]*)\)\s*{"
)
# Metal's kernel inputs, in the scheduler's queries. Those with three parts may be vectors.
_METAL_INPUTS = {
    "thread_index_in_threadgroup": ("{thread_index}",),
    "thread_index_in_simdgroup": ("{thread_index} % {subgroup_width}",),
    "simdgroup_index_in_threadgroup": ("{thread_index} / {subgroup_width}",),
    "simdgroups_per_threadgroup": ("({group_size} - 1) / {subgroup_width} + 1",),
    "threads_per_simdgroup": ("{subgroup_width}",),
    "thread_position_in_threadgroup": ("{thread_index}", "0", "0"),
    "thread_position_in_grid": ("{group_x} * {group_size} + {thread_index}", "{group_y}", "0"),
    "threadgroup_position_in_grid": ("{group_x}", "{group_y}", "0"),
    "threadgroups_per_grid": ("{groups_x}", "{groups_y}", "1"),
    "threads_per_threadgroup": ("{group_size}", "1", "1"),
}
_METAL_BUFFERS = 31


@dataclass(frozen=True)
class Launcher:
    text: str
    bindings: int
    max_threads: int


def _cuda_arguments(parameters):
    arguments = []
    for number, parameter in enumerate(parameters):
        type = re.sub(r"\w+$", "", parameter)
        arguments.append(f"({type})ff_bound[{number}]" if "*" in type else f"*({type}*)ff_bound[{number}]")
    return arguments, len(arguments)


def _metal_arguments(parameters):
    arguments, buffers, ranks = [], [], set()
    for parameter in parameters:
        buffer = re.fullmatch(r"(.*\b(?:device|constant)\b.*)([*&]) ?\w+ \[\[buffer\((\d+)\)\]\]", parameter)
        given = re.fullmatch(r"((?:uint|ushort)([23]?)) \w+ \[\[(\w+)\]\]", parameter)
        if buffer and int(buffer[3]) not in buffers and int(buffer[3]) < _METAL_BUFFERS:
            buffers.append(int(buffer[3]))
            arguments.append(f"{'*' * (buffer[2] == '&')}({buffer[1]}*)(ulong)ff_bound[{buffer[3]}]")
        elif given and (rank := int(given[2] or 1)) <= len(parts := _METAL_INPUTS.get(given[3], ())):
            ranks |= {rank} if len(parts) == 3 else set()
            value = re.sub(r"{(\w+)}", r"ff_host::ff_host_query(ff_host::\1)", ", ".join(parts[:rank]))
            arguments.append(f"{given[1]}({value})")
        else:
            raise BuildError(f"a Metal kernel can't take `{parameter}`")
    if len(ranks) > 1:
        raise BuildError("a Metal kernel's positions and sizes must all be scalars, or vectors of one length")
    return arguments, max(buffers, default=-1) + 1


def launchers(language, source):
    """By entry point. The function for `k` is `ff_launch_k`."""
    pattern, read = (_CUDA_ENTRY, _cuda_arguments) if language == "cuda" else (_METAL_ENTRY, _metal_arguments)
    found = {}
    for bound, name, parameters in pattern.findall(re.sub("//.*", "", source)):
        arguments, bindings = read([part.strip() for part in parameters.split(",") if parameters.strip()])
        text = (
            f'extern "C" void ff_launch_{name}(void* const* ff_bound) {{ ::{name}({", ".join(arguments)}); }}'
        )
        found[name] = Launcher(text, bindings, int(bound or 1024))
    return found
