"""Issuing identifiers, and making users' text safe in comments."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..dsl.build import hint_of
from .spelling import spellings
from .targets import Target

TEMPLATES = Path(__file__).with_name("templates")
_MAX_LENGTH = 100


@dataclass(frozen=True)
class _Words:
    plain: frozenset[str]
    pattern: re.Pattern[str]

    @classmethod
    def of(cls, words: list[str]) -> _Words:
        patterns = [word for word in words if not word.isidentifier()]
        return cls(frozenset(words), re.compile("|".join(patterns) or "$^"))

    def __contains__(self, name: str) -> bool:
        return name in self.plain or self.pattern.fullmatch(name) is not None


@functools.cache
def _reserved(target: Target) -> tuple[_Words, _Words]:
    """What nothing may be called, and what nothing at the top level of a file may be called."""
    families = ("c", target.name) if target.pointers else (target.name,)
    sections: tuple[list[str], list[str]] = [], []
    for family in families:
        text = re.sub("#.*", "", (TEMPLATES / family / "reserved.txt").read_text("utf-8"))
        for words, part in zip(sections, text.split("[top level]"), strict=True):
            words += part.split()
    for spelling in (*spellings(target).values(), *spellings(target, fast_math=True).values()):
        for word in re.findall(r"(?<![\w.])[A-Za-z_][\w$]*", re.sub(r"\{.*?\}", " ", spelling or "")):
            sections[0].extend((word.replace("$", ""), word.replace("$", "f")))
    return _Words.of(sections[0]), _Words.of(sections[1])


def identifier(hint: str) -> str:
    """A name in ASCII, with none of the leading or doubled underscores that targets keep for themselves."""

    def spelled(character: str) -> str:
        return (
            character if character.isascii() else f"_{unicodedata.name(character, 'u').split()[-1].lower()}_"
        )

    letters = (c for c in unicodedata.normalize("NFKD", hint_of(hint)) if not unicodedata.combining(c))
    name = re.sub(r"[\W_]+", "_", "".join(map(spelled, letters)), flags=re.ASCII).strip("_")[:_MAX_LENGTH]
    return name if name[:1].isalpha() else f"v{name}"


def comment_lines(text: str) -> list[str]:
    """Lines that stay comments after `//`: nothing in them ends a line, or joins the next one to it."""
    lines = ("".join(c if c.isprintable() else " " for c in line).rstrip() for line in text.splitlines())
    return [re.sub(r"(\\|\?\?/)$", r"\1.", line) for line in lines]


class Namer:
    """The names of one scope. They differ from those of the scopes around it."""

    def __init__(self, target: Target, outer: Namer | None = None, top_level: bool = False) -> None:
        self._target, self._outer, self._top_level = target, outer, top_level
        self._taken: set[str] = set()
        self._last_number: dict[str, int] = {}

    def inner(self) -> Namer:
        return Namer(self._target, self)

    def take(self, name: str) -> None:
        self._taken.add(name)

    def _is_taken(self, name: str) -> bool:
        return name in self._taken or (self._outer is not None and self._outer._is_taken(name))

    def _last(self, stem: str) -> int:
        return self._last_number.get(stem) or (self._outer._last(stem) if self._outer else 0)

    def _is_reserved(self, name: str) -> bool:
        anywhere, at_top_level = _reserved(self._target)
        return name in anywhere or (self._top_level and name in at_top_level)

    def issue_all(self, hints: Iterable[str]) -> dict[str, str]:
        """A hint that is a fit name as it stands is never displaced by one that has to be changed."""
        ordered = sorted(hints, key=lambda hint: identifier(hint) != hint or self._is_reserved(hint))
        return {hint: self.issue(hint) for hint in ordered}

    def issue(self, hint: str) -> str:
        name = stem = identifier(hint)
        while True:
            if self._is_reserved(name):
                name = f"{name}_"
            if not self._is_taken(name):
                self.take(name)
                return name
            self._last_number[stem] = number = self._last(stem) + 1
            name = f"{stem}_{number}"
