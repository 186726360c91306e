"""The op library, written in the language."""
