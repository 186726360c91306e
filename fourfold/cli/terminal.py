"""What the commands print. Paths and messages are users' text, so nothing here reads markup."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import typer
from rich.console import Console
from rich.text import Text


class Failure(Exception):
    """What stops a command, in words for its user. Each argument is one error."""


def say(text: str = "") -> None:
    print(text, flush=True)


def report(label: str, text: str) -> None:
    """An "error" or a "warning", on standard error."""
    colour = "red" if label == "error" else "yellow"
    typer.echo(f"{typer.style(f'{label}:', fg=colour, bold=True)} {text}", err=True)


@contextlib.contextmanager
def working(text: str) -> Iterator[None]:
    """Show a spinner on a terminal, for the length of the block."""
    if not sys.stderr.isatty():
        yield
        return
    with Console(stderr=True).status(Text(text)):
        yield


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
