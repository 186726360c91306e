"""Text to a syntax tree, with the source positions that its lines carry."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any, TypeAlias

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from ..errors import NOWHERE, CompileError, Span
from ..validate import MAX_DEPTH
from .syntax import RESERVED, VERSION, unquote


class Syntax(Tree[Any]):
    """A tree whose children are trees, tokens and None, as its rule says."""

    children: list[Any]

    def __init__(self, data: str, children: list[Any], meta: Any = None) -> None:
        super().__init__(data, children, meta)
        # Operators in a row nest to the left, which takes no parser states.
        self.chained: int = 1 + getattr(children[0], "chained", 0) if data == "binary" else 0


Node: TypeAlias = Syntax | Token

MAX_CHARACTERS = 2**23
TOO_DEEP = f"this is nested deeper than the limit of {MAX_DEPTH}"
# No level of nesting keeps more parser states than this, so deeper text is refused before it is all read.
_MAX_STATES = 8 * MAX_DEPTH
_HEADER = re.compile(r"[ \t]*ffir[ \t]+([0-9]{1,9})[ \t]*(?:#.*)?")
_POSITION = re.compile(r'#@\s*(?:-|(?:("[^"\\]*(?:\\.[^"\\]*)*")\s*)?(\d{1,9}):(\d{1,9})-(\d{1,9}))\s*')
_BRACKETS = {"(": 1, "[": 1, ")": -1, "]": -1}
_DESCRIPTIONS = {
    "_NL": "the end of the line",
    "$END": "the end of the text",
    "NAME": "a name",
    "NUMBER": "a number",
}


@functools.cache
def _grammar() -> Lark:
    text = (resources.files(__package__) / "ffir.lark").read_text(encoding="utf-8")
    return Lark(text, parser="lalr", lexer="basic", tree_class=Syntax)


def first_token(node: Node) -> Token:
    while isinstance(node, Syntax):
        node = node.children[0]
    return node


class Document:
    """A parsed text. `positions` holds the positions written in it, by the number of their line."""

    def __init__(self, text: str, file: str) -> None:
        if len(text) > MAX_CHARACTERS:
            where = Span(file, 1, 0, 0, text[:80].partition("\n")[0].rstrip())
            raise CompileError(f"this text is over the limit of {MAX_CHARACTERS} characters", where)
        text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        self._file, self._lines = file, text.split("\n")
        self._code_ends: dict[int, int] = {}
        self.positions: dict[int, Span] = {}
        self._check_version()
        self.kernels: list[Syntax] = self._parse(text + "\n").children[2:]

    def error(self, node: Node, message: str, hint: str = "") -> CompileError:
        token = first_token(node)
        start = (token.column or 1) - 1
        return CompileError(message, self._span(token.line or 1, start, start + len(token)), hint)

    def string(self, token: Token, spelling: str) -> str:
        try:
            return unquote(spelling)
        except ValueError as error:
            raise self.error(token, str(error)) from None

    def span_of(self, statement: Node) -> Span:
        """From the start of a statement to the end of the code on that line."""
        token = first_token(statement)
        line = token.line or 1
        return self._span(line, (token.column or 1) - 1, self._code_ends[line])

    def _span(self, line: int, start: int, end: int) -> Span:
        return Span(self._file, line, start, end, self._lines[line - 1])

    def _check_version(self) -> None:
        code = (n for n, line in enumerate(self._lines, 1) if line.strip()[:1] not in ("", "#"))
        line = self._lines[(number := next(code, 1)) - 1]
        where, match = self._span(number, 0, len(line)), _HEADER.fullmatch(line)
        if not match or int(match[1]) < 1:
            raise CompileError(f"an .ffir text starts with the line `ffir {VERSION}`", where)
        if int(match[1]) > VERSION:
            message = (
                f"this is version {match[1]} of the .ffir format, but this fourfold reads up to {VERSION}"
            )
            raise CompileError(message, where, "upgrade fourfold")

    def _parse(self, text: str) -> Syntax:
        parser = _grammar().parse_interactive(text)
        state, lexer = parser.parser_state, parser.lexer_thread
        token = Token("_NL", "")
        try:
            for token in self._significant(lexer.lex(state)):  # type: ignore[no-untyped-call]
                parser.feed_token(token)
                chained = any(getattr(value, "chained", 0) > MAX_DEPTH for value in state.value_stack[-2:])
                if chained or len(state.state_stack) > _MAX_STATES:
                    raise self.error(token, TOO_DEEP)
            tree: Syntax = parser.feed_eof(token)  # type: ignore[no-untyped-call]
        except UnexpectedCharacters as error:
            message = (
                "this string does not end on its line" if error.char == '"' else f"unexpected {error.char!r}"
            )
            raise CompileError(message, self._span(error.line, error.column - 1, error.column)) from None
        except UnexpectedToken as error:
            raise self._unexpected(error.token, error.expected) from None
        return tree

    def _unexpected(self, token: Token, expected: set[str]) -> CompileError:
        if token.type == "$END":
            return self.error(token, "the text ends inside a kernel", "close each bracket and block")
        hint = f"as a name, write `{token}` in backticks" if token in RESERVED and "NAME" in expected else ""
        found = _DESCRIPTIONS["_NL"] if token.type == "_NL" else repr(token[:40])
        if "FUNCTION" in expected:
            wanted = "a statement" if "WHILE" in expected else "an expression"
        elif len(expected) <= 3:
            spelled = (
                _DESCRIPTIONS.get(t) or repr(_grammar().get_terminal(t).pattern.value) for t in expected
            )
            wanted = " or ".join(sorted(spelled))
        else:
            return self.error(token, f"did not expect {found} here", hint)
        return self.error(token, f"expected {wanted}, not {found}", hint)

    def _significant(self, tokens: Iterable[Token]) -> Iterator[Token]:
        """The tokens without positions, blank lines, or line ends inside brackets."""
        brackets, line_is_blank, file = 0, True, ""
        for token in tokens:
            if token.type == "POSITION":
                self.positions[token.line or 1] = span = self._position(token, file)
                file = span.file if span.line else file
            elif token.type != "_NL":
                brackets += _BRACKETS.get(token, 0)
                self._code_ends[token.line or 1] = (token.end_column or 1) - 1
                line_is_blank = False
                yield token
            elif not brackets and not line_is_blank:
                line_is_blank = True
                yield token

    def _position(self, token: Token, file: str) -> Span:
        if not (match := _POSITION.fullmatch(token)):
            raise self.error(token, "this is not a source position", 'write #@ "file.py" 12:4-20')
        if not match[2] or not int(match[2]):
            return NOWHERE
        file = self.string(token, match[1]) if match[1] else file
        return Span(file, int(match[2]), int(match[3]), int(match[4]))
