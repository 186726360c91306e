"""The `fourfold` command. docs/cli.md describes it."""

from .app import main

__all__ = ["main"]
