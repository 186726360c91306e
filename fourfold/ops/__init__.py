"""The op library. Each family is imported when one of its ops is first used."""

import ast
import importlib as _importlib
from pathlib import Path

_IMPORTS = [
    node
    for node in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(node, ast.ImportFrom)
]
_MODULE_OF = {name.name: node.module for node in _IMPORTS if node.module for name in node.names}
# Families whose ops keep a prefix, as in `ops.fft.rfft`. Each is a module beside this one.
_NAMESPACES = tuple(name.name for node in _IMPORTS if not node.module for name in node.names)
__all__ = sorted([*_MODULE_OF, *_NAMESPACES])
del ast, Path, _IMPORTS


def __getattr__(name: str) -> object:
    if name in _NAMESPACES:
        return _importlib.import_module(f".{name}", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'fourfold.ops' has no attribute '{name}'")
    globals()[name] = op = getattr(_importlib.import_module(f"..{_MODULE_OF[name]}", __package__), name)
    return op


def __dir__() -> list[str]:
    return __all__
