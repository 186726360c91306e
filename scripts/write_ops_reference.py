"""Write docs/reference.md from the ops' signatures and docstrings. A test checks that it is up to date."""

import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from fourfold import ops

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
_HEAD = """# Every op

<!-- Written by scripts/write_ops_reference.py from the docstrings. Change those, and run it. -->

[Ops](ops.md) has the rules that all of these follow, and leads to a page on each family.
"""


class _Shown(str):
    """A default value, as its user would write it."""

    def __repr__(self) -> str:
        return str(self)


def call_of(function: Any) -> str:
    """The parameters, with no annotations."""

    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str):
            default = _Shown(getattr(default, "__name__", default))
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([*map(bare, inspect.signature(function).parameters.values())]))


def _entries(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, type) and issubclass(value, Exception):
        return
    if not (doc := inspect.getdoc(value)):
        raise ValueError(f"{name} has no docstring")
    yield f"- `{name}{call_of(value) if callable(value) else ''}`: {' '.join(doc.split())}"


def _section(title: str, module: ModuleType, names: list[str]) -> list[str]:
    return [
        f"## {title}",
        "",
        *(line for name in names for line in _entries(name, getattr(module, name))),
        "",
    ]


def text() -> str:
    def family(name: str) -> str:
        return ops._MODULE_OF[name].split(".")[1]

    lines = [_HEAD]
    for folder, names in itertools.groupby(sorted(sorted(ops._MODULE_OF), key=family), family):
        lines += _section(f"ops: {folder}", ops, list(names))
    for name in sorted(ops._NAMESPACES):
        lines += _section(f"ops.{name}", module := getattr(ops, name), module.__all__)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
