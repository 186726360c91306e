"""What the hosts share: templates, identifiers and the words that describe a kernel."""

from __future__ import annotations

import functools
import itertools
import re

import jinja2

from ..manifest import ArrayArgument, ScalarArgument, Signature
from ..namer import TEMPLATES, comment_lines, identifier
from ..python_module import describe


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    return environment.from_string((TEMPLATES / "hosts" / name).read_text("utf-8"))


class Names:
    """The identifiers of one scope. One that is `reserved` gets a `_` appended, and a repeat a number."""

    def __init__(self, reserved: re.Pattern[str] | None = None) -> None:
        self._reserved = reserved
        self._taken: set[str] = set()

    def issue(self, hint: str, upper: bool = False) -> str:
        stem = identifier(hint).upper() if upper else identifier(hint)
        numbered = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
        allowed = (f"{n}_" if self._reserved and self._reserved.fullmatch(n) else n for n in numbered)
        name = next(name for name in allowed if name not in self._taken)
        self._taken.add(name)
        return name


def summary(signature: Signature) -> list[str]:
    """Lines for a comment, with nothing in them that ends a line."""
    return [*comment_lines(signature.doc), *comment_lines(f"From {signature.source}")]


def describe_argument(signature: Signature, argument: ArrayArgument | ScalarArgument) -> str:
    text = describe(argument)
    for each in argument.covered if isinstance(argument, ArrayArgument) else ():
        in_threads = each.by == "global_id" and signature.launch == "blocks"
        factor = f"{signature.block[each.grid_axis]} * " if in_threads else ""
        text += f"; shape[{each.axis}] >= {factor}grid[{each.grid_axis}]"
    return text
