"""A C header and a Rust module: the manifest as structs and constants."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...dsl.types import TYPES
from ..manifest import EntryPoint, Field, KernelManifest, Manifest, Signature
from ..namer import TEMPLATES, comment_lines, identifier
from .text import Names, describe_argument, summary, template

_C_TYPES = {"f32": "float", "f64": "double"} | {
    f"{sign}{bits}": f"{word}{bits}_t" for sign, word in (("i", "int"), ("u", "uint")) for bits in (32, 64)
}
_SUFFIX_OF_LATER_ENTRIES = "_wide_rows"


@dataclass(frozen=True)
class _Member:
    """A member of a parameter struct. Padding has `words` and is spelled out, so no compiler adds any."""

    name: str
    type: str
    offset: int
    words: int = 0


@dataclass(frozen=True)
class _Entry:
    """An entry point of one target. `label` tells it from its kernel's others."""

    label: str
    point: EntryPoint
    members: tuple[_Member, ...]
    bindings: list[tuple[str, int]]
    row_multiples: list[tuple[str, int]]
    parameters_binding: int
    status_binding: int | None
    notes: list[str]


@functools.cache
def _reserved(host: str) -> re.Pattern[str]:
    text = (TEMPLATES / "hosts" / f"{host}_reserved.txt").read_text("utf-8")
    return re.compile("|".join(re.sub("#.*", "", text).split()))


def _field_hint(signature: Signature, field: Field) -> str:
    """Unlike the names in the shaders, these are the same for every target."""
    if field.holds == "scalar":
        return "_".join(map(str, (field.argument, *field.path)))
    if field.holds == "grid":
        return signature.launch + (f"_{field.axis}" if signature.grid_rank > 1 else "")
    axis = "" if field.holds == "offset" else f"_{field.axis}".replace("-", "minus_")
    return f"{field.argument}_{field.holds}{axis}"


def _members(signature: Signature, entry: EntryPoint, names: Names) -> tuple[_Member, ...]:
    members = [_Member(names.issue(_field_hint(signature, f)), f.type, f.offset) for f in entry.parameters]
    starts = [*(member.offset for member in members[1:]), entry.parameters_size]
    ends = [member.offset + TYPES[member.type].size for member in members]
    members += [
        _Member(names.issue("padding"), "u32", end, (start - end) // 4)
        for end, start in zip(ends, starts, strict=True)
        if end < start
    ]
    return tuple(sorted(members, key=lambda member: member.offset))


def _entries(kernel: KernelManifest, host: str) -> Iterator[_Entry]:
    for target, points in kernel.entry_points.items():
        for position, point in enumerate(points):
            numbers = {binding.kind: binding.binding for binding in point.bindings}
            shared = [", ".join(b.arrays) for b in point.bindings if len(b.arrays) > 1]
            rows = [(p.array, p.row_multiple) for p in point.preconditions if p.row_multiple > 1]
            notes = [f"These share a buffer, each at a multiple of 16 bytes: {names}." for names in shared]
            notes += [f"Faster, but the last extent of {name} must be a multiple of {n}." for name, n in rows]
            yield _Entry(
                target + _SUFFIX_OF_LATER_ENTRIES * bool(position),
                point,
                _members(kernel.signature, point, Names(_reserved(host))),
                [(name, binding.binding) for binding in point.bindings for name in binding.arrays],
                rows,
                numbers["parameters"],
                numbers.get("status"),
                comment_lines("\n".join(notes)),
            )


def _doc(kernel: KernelManifest) -> list[str]:
    signature = kernel.signature
    arguments = [f"{each.name}: {describe_argument(signature, each)}" for each in signature.arguments]
    missing = [f"Not exported to {target}: {reason}" for target, reason in kernel.unsupported.items()]
    lines = comment_lines("\n".join([*arguments, f"The grid counts {signature.launch}.", *missing]))
    return [*summary(signature), "", *lines]


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _c_string(text: str) -> str:
    # `?` could start a trigraph.
    spelled = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in _utf8(text))
    return f'"{"".join(spelled)}"'


def _rust_string(text: str) -> str:
    spelled = (
        c if c.isprintable() and c not in '"\\' else f"\\u{{{ord(c):x}}}" for c in _utf8(text).decode()
    )
    return f'"{"".join(spelled)}"'


def _fenced(lines: list[str]) -> list[str]:
    """rustdoc would read the lines as Markdown, and run any that are indented as tests."""
    fence = "`" * max([3, *(len(run) + 1 for line in lines for run in re.findall("`+", line))])
    return [f"{fence}text", *lines, fence]


def c_header(manifest: Manifest, header: str) -> str:
    prefix = identifier(manifest.module.replace(".", "_"))
    return template("header.h.j2").render(
        header=header,
        manifest=manifest,
        prefix=prefix,
        names=Names(_reserved("c")),
        kernels=[(k.signature, _doc(k), list(_entries(k, "c"))) for k in manifest.kernels],
        types=_C_TYPES,
        string=_c_string,
    )


def rust_module(manifest: Manifest, header: str) -> str:
    names = Names(_reserved("rust"))
    return template("module.rs.j2").render(
        header=header,
        manifest=manifest,
        kernels=[
            (names.issue(k.signature.name), k.signature, _fenced(_doc(k)), list(_entries(k, "rust")))
            for k in manifest.kernels
        ],
        new_scope=Names,
        sizes={name: TYPES[name].size for name in _C_TYPES},
        string=_rust_string,
    )
